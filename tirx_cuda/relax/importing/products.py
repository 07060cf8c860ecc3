"""Converters for matmuls and convolutions. Operands keep their types, accumulate in float32, and are not copied."""

from collections.abc import Sequence
from typing import Any

from tvm import tirx

from ...nvgpu.statements import Expr, cast
from ...schedules.elementwise.precision import HALVES
from .builder import SUM, Builder, channels_last, has_channels_last
from .call import Call, converts
from .pooling import per_axis
from .scalars import compute_type, convert, multiply, widen
from .symbols import is_static
from .tensors import Indices, Shape, Stored, Tensor
from .views import padded


def matmul(builder: Builder, a: Tensor, b: Tensor, shape: Shape) -> Tensor:
    """`a @ b` as in `torch.matmul`, not yet rounded. A B that is the transpose of a stored matrix is read in place.

    Any other permutation is a call of its own, which the pipeline fuses where the product stays as fast.
    """
    is_linear = isinstance(b, Stored) and b.axes == (1, 0) and not b.is_widened
    a, b = builder.contiguous(a), b if is_linear else builder.contiguous(b)

    def term(at: Indices, k: Indices) -> Expr:
        batch = list(at)
        column = [batch.pop()] if b.ndim > 1 else []
        row = [batch.pop()] if a.ndim > 1 else []
        return widen(a.broadcast([*batch, *row, *k])) * widen(b.broadcast([*batch, *k, *column]))

    return builder.emit(builder.reduction("linear" if is_linear else "matmul", SUM, shape, a.shape[-1:], term))


def plus(call: Call, accumulator: Tensor, addend: Tensor | None, dtype: str | None = None) -> Tensor:
    """Add a bias or a residual before the accumulator is rounded to `dtype`."""
    if addend is None:
        return call.builder.cast(accumulator, dtype or accumulator.dtype)

    def element(at: Indices) -> Expr:
        return convert(accumulator[at] + convert(addend.broadcast(at), accumulator.dtype), dtype or accumulator.dtype)

    return call.builder.compute("add", accumulator.shape, element, [accumulator])


@converts("matmul", "mm", "mm.dtype", "bmm", "bmm.dtype", "mv", "dot", "vdot", "_int_mm")
def _matmul(call: Call, a: Tensor, b: Tensor) -> Tensor:
    return matmul(call.builder, a, b, call.shape)


@converts("linear")
def _linear(call: Call, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    matrix = call.builder.transpose(call.builder.contiguous(weight)) if weight.ndim == 2 else weight
    return plus(call, matmul(call.builder, x, matrix, call.shape), bias, call.dtype)


@converts("addmm", "addmv", "baddbmm", "addbmm")
def _scaled_sum(call: Call, addend: Tensor, a: Tensor, b: Tensor, beta: Any, alpha: Any) -> Tensor:
    builder, dtype = call.builder, compute_type(call.dtype)
    if call.name == "addbmm":  # the batch is a part of K
        k = a.shape[0] * a.shape[2]
        a, b = (
            builder.reshape(builder.permute(a, (1, 0, 2)), [a.shape[1], k]),
            builder.reshape(b, [k, b.shape[2]]),
        )
    accumulator = matmul(builder, a, b, call.shape)

    def element(at: Indices) -> Expr:
        """With a beta of 0, PyTorch ignores even NaN in the addend."""
        product = multiply(accumulator[at], convert(alpha, dtype))
        ignores_addend = isinstance(beta, int | float) and beta == 0
        return (
            product
            if ignores_addend
            else product + multiply(convert(addend.broadcast(at), dtype), convert(beta, dtype))
        )

    return call.compute(element)


@converts("convolution")
def _convolution(
    call: Call,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Shape,
    padding: Shape,
    dilation: Shape,
    transposed: bool,
    _output_padding: Shape,
    groups: int,
) -> Tensor:
    """A 16-bit convolution is channels-last, which is how TMA reads images. Its result stays so for the next one."""
    builder, count = call.builder, x.ndim - 2
    stride, padding, dilation = (per_axis(values, count) for values in (stride, padding, dilation))
    for size in call.shape[2:]:
        call.require(size > 0)
    if transposed:  # it is a convolution with the flipped filters, of an image with zeros between its pixels
        weight = _as_forward_filters(builder, weight, groups)
        padding = [
            spacing * (taps - 1) - margin
            for spacing, taps, margin in zip(dilation, weight.shape[2:], padding, strict=True)
        ]
    if x.dtype in HALVES and groups == 1:
        x, weight = _stored_channels_last(builder, x), _stored_channels_last(builder, weight)
    elif groups != 1 and has_channels_last(x):
        x, weight = channels_last(x), _stored_filters_last(builder, weight)
    (filters, channels, *kernel), zero = weight.shape, convert(0, x.dtype)

    def term(at: Indices, steps: Indices) -> Expr:
        (image, filter_, *pixel), (*taps, channel) = at, steps
        source = channel if groups == 1 else filter_ // (filters // groups) * channels + channel
        offsets = [tap * spacing - margin for tap, spacing, margin in zip(taps, dilation, padding, strict=True)]
        if transposed:
            value = _spread(
                x,
                [image, source],
                [index + offset for index, offset in zip(pixel, offsets, strict=True)],
                stride,
                padding,
            )
        else:
            place = [index * step + offset for index, step, offset in zip(pixel, stride, offsets, strict=True)]
            value = padded(x, [image, source, *place], [(margin, margin) for margin in padding], zero)
        return widen(value) * widen(weight[[filter_, channel, *taps]])

    accumulator = builder.emit(builder.reduction(f"conv{count}d", SUM, call.shape, [*kernel, channels], term, [x]))
    return plus(call, accumulator, bias and builder.reshape(bias, [filters, *[1] * count]), call.dtype)


def _stored_in_order(builder: Builder, x: Tensor, order: Sequence[int]) -> Tensor:
    """The same tensor, with its axes in that order in memory."""
    stored = builder.contiguous(builder.permute(x, order))
    return builder.permute(stored, [order.index(axis) for axis in range(x.ndim)])


def _stored_channels_last(builder: Builder, x: Tensor) -> Tensor:
    return channels_last(_stored_in_order(builder, x, [0, *range(2, x.ndim), 1]))


def _stored_filters_last(builder: Builder, weight: Tensor) -> Tensor:
    """Adjacent threads of a grouped, channels-last convolution have adjacent filters, and so load these coalesced."""
    return _stored_in_order(builder, weight, [*range(2, weight.ndim), 1, 0])


def _as_forward_filters(builder: Builder, weight: Tensor, groups: int) -> Tensor:
    channels, filters, kernel = weight.shape[0] // groups, weight.shape[1], weight.shape[2:]

    def element(at: Indices) -> Expr:
        filter_, channel, *taps = at
        flipped = [size - 1 - tap for size, tap in zip(kernel, taps, strict=True)]
        return weight[[filter_ // filters * channels + channel, filter_ % filters, *flipped]]

    return builder.compute("flip", [filters * groups, channels, *kernel], element)


def _spread(x: Tensor, leading: Indices, pixel: Indices, stride: Shape, padding: Sequence[int]) -> Expr:
    """An element of the image whose pixels lie `stride` apart. Indices are shifted so that none divided is negative."""
    place, conditions = [], []
    for index, step, margin in zip(pixel, stride, padding, strict=True):
        shifted = index + max(margin, 0) * step
        place.append(index if is_static(step, 1) else shifted // step - max(margin, 0))
        conditions += [] if is_static(step, 1) else [tirx.EQ(shifted % step, cast(0, "int64"))]
    value = padded(x, [*leading, *place], [(1, 1)] * len(place), zero := convert(0, x.dtype))
    return tirx.if_then_else(tirx.all(*conditions), value, zero) if conditions else value
