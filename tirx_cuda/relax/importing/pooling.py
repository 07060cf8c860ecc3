"""Converters for average and max pooling, with fixed and with adaptive windows."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tvm import tirx

from ...nvgpu.statements import Expr, ceil_div
from ...schedules.elementwise.expressions import dtype_of
from .builder import MAXIMUM, SUM, Reducer
from .call import Call, converts
from .scalars import convert, divide, from_order_key, is_float, is_nan, order_key, widen
from .symbols import Size
from .tensors import Indices, Shape, Tensor, ravel


class Window(NamedTuple):
    """Along one axis, an output reads `first(output) + tap * dilation` for its taps, as far as that is below `end`."""

    size: Size
    taps: Size
    first: Callable[[Expr], Expr]
    end: Callable[[Expr], Expr]
    dilation: int = 1

    def length(self, output: Expr) -> Expr:
        """Without the padding."""
        return tirx.min(self.end(output), self.size) - tirx.max(self.first(output), 0)


def per_axis(values: Sequence[Any], count: int) -> list[Any]:
    """PyTorch takes one value for all axes too."""
    return list(values) * count if len(values) == 1 else list(values)


def _fixed_windows(
    call: Call, x: Tensor, kernel: Shape, stride: Shape, padding: Shape, dilation: Shape = (1,)
) -> list[Window]:
    count = 3 if "3d" in call.name else 2

    def window(size: Size, outputs: Size, taps: Size, step: Size, margin: Size, spacing: int) -> Window:
        call.require(outputs > 0)
        reach = (taps - 1) * spacing + 1
        if all(isinstance(value, int) for value in (size, taps, margin)):
            taps = min(taps, ceil_div(size + margin, spacing))  # with `ceil_mode`, a window may exceed the image
        return Window(
            size,
            taps,
            lambda at: at * step - margin,
            lambda at: tirx.min(at * step - margin + reach, size + margin),
            spacing,
        )

    options = (per_axis(values, count) for values in (kernel, stride or kernel, padding, dilation))
    return list(map(window, x.shape[-count:], call.shape[-count:], *options))


def _adaptive_windows(call: Call, x: Tensor, outputs: Shape) -> list[Window]:
    def window(size: Size, count: Size) -> Window:
        call.require(size > 0)
        divides = isinstance(size, int) and isinstance(count, int) and size % count == 0
        taps = size // count if divides else size // count + 2
        return Window(size, taps, lambda at: at * size // count, lambda at: ((at + 1) * size + count - 1) // count)

    return list(map(window, x.shape[-len(outputs) :], outputs))


def _pooled(
    call: Call, reducer: Reducer, x: Tensor, windows: Sequence[Window], term: Callable[[Indices, Indices], Expr]
) -> Tensor:
    """A stage that reduces `term(indices of the output, indices of the input)` over each window."""

    def tap(at: Indices, taps: Indices) -> Expr:
        source, conditions = list(at[: -len(windows)]), []
        for window, output, step in zip(windows, at[-len(windows) :], taps, strict=True):
            source.append(index := window.first(output) + step * window.dilation)
            conditions += [index >= 0, index < window.size, index < window.end(output)]
        value = term(at, source)
        return tirx.if_then_else(tirx.all(*conditions), value, reducer.identity(dtype_of(value)))

    return call.builder.reduction("window", reducer, call.shape, [window.taps for window in windows], tap, [x])


def _average(
    call: Call,
    x: Tensor,
    windows: Sequence[Window],
    divisor: Callable[[Window, Expr], Expr],
    override: int | None = None,
) -> Tensor:
    sums = _pooled(call, SUM, x, windows, lambda _, source: widen(x[source]))

    def element(at: Indices) -> Expr:
        count = convert(override or math.prod(map(divisor, windows, at[-len(windows) :])), sums.dtype)
        return divide(sums[at], count) if is_float(x.dtype) else tirx.truncdiv(sums[at], count)

    return call.compute(element, [x])


def _maximum(call: Call, x: Tensor, windows: Sequence[Window]) -> list[Callable[[], Tensor]]:
    """As in PyTorch, the index is that of the first of the greatest elements, or of the last NaN."""
    best = _pooled(call, MAXIMUM, x, windows, lambda _, source: order_key(x[source]))

    def signed_index(at: Indices, source: Indices) -> Expr:
        index = ravel(source[-len(windows) :], x.shape[-len(windows) :])
        signed = tirx.Select(is_nan(widen(x[source])), index, -index)
        return tirx.Select(tirx.EQ(order_key(x[source]), best[at]), signed, tirx.min_value("int64"))

    def indices() -> Tensor:
        found = _pooled(call, MAXIMUM, x, windows, signed_index)
        return call.builder.compute("pool_indices", call.shape, lambda at: tirx.max(found[at], -found[at]), [x])

    return [lambda: call.compute(lambda at: from_order_key(best[at], x.dtype), [x]), indices]


@converts("avg_pool2d", "avg_pool3d")
def _average_pool(
    call: Call,
    x: Tensor,
    kernel: Shape,
    stride: Shape,
    padding: Shape,
    _ceil_mode: bool,
    counts_padding: bool,
    override: int | None,
) -> Tensor:
    def divisor(window: Window, output: Expr) -> Expr:
        return window.end(output) - window.first(output) if counts_padding else window.length(output)

    return _average(call, x, _fixed_windows(call, x, kernel, stride, padding), divisor, override)


@converts("_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def _adaptive_average_pool(call: Call, x: Tensor, outputs: Shape) -> Tensor:
    return _average(call, x, _adaptive_windows(call, x, outputs), Window.length)


@converts("max_pool2d_with_indices", "max_pool3d_with_indices")
def _max_pool(
    call: Call, x: Tensor, kernel: Shape, stride: Shape, padding: Shape, dilation: Shape, _ceil_mode: bool
) -> list[Callable[[], Tensor]]:
    return _maximum(call, x, _fixed_windows(call, x, kernel, stride, padding, dilation))


@converts("adaptive_max_pool2d", "adaptive_max_pool3d")
def _adaptive_max_pool(call: Call, x: Tensor, outputs: Shape) -> list[Callable[[], Tensor]]:
    return _maximum(call, x, _adaptive_windows(call, x, outputs))
