"""The host code's checks of alignment and aliasing. TVM itself checks shapes, dtypes and devices.

Each check covers the whole call, and so runs before its first launch.
"""

import functools
from typing import Any

from tvm.tirx.script import builder as T

from ...nvgpu.statements import Expr, all_of, cast, when
from .arguments import Arguments
from .host_values import host_value
from .operand import Operand
from .problem import MAX_EXTENT

Axes = dict[str | int, tuple[Expr, Expr]]
"""The extent and the byte stride of each axis. Host loops are keyed by number, and the operand's own axes by letter."""


def check_arguments(arguments: Arguments[Any]) -> None:
    problem = arguments.problem
    for axis, extent in arguments.extents.items():
        arguments.require(extent <= MAX_EXTENT, f"{axis.upper()} is above the limit of {MAX_EXTENT}.")
    tensors = [operand for operand in problem.operands if not operand.is_number]
    for out in problem.outputs:
        if problem.strided:
            _check_output_strides(arguments, out)
        tensors.remove(out)  # each pair of outputs is checked once
        for operand in tensors:
            _check_no_alias(arguments, operand, out)


def check_alignment(arguments: Arguments[Any]) -> None:
    problem = arguments.problem
    for operand in problem.operands:
        if not operand.is_number:
            step = operand.alignment if problem.strided else problem.vector(operand) * operand.size
            step = max(step, operand.size)
            _require_aligned(arguments, operand, step, "Use tirx_cuda.matmul, or compile for a smaller alignment.")
    for operand, step, reason in problem.stricter_alignments():
        _require_aligned(arguments, operand, step, reason)


def _require_aligned(arguments: Arguments[Any], operand: Operand, step: int, advice: str) -> None:
    """Require that the address and the run-time strides are multiples of `step` bytes."""
    name, strided_axes = operand.name, operand.axes[:-1] if arguments.problem.strided else ""
    message = f"The address of {name} must be a multiple of {step} bytes. {advice}"
    arguments.require(_address(arguments, operand) % step == 0, message)
    for axis, (extent, stride) in _axes(arguments, operand).items() if step > operand.size else ():
        if isinstance(axis, int):
            message = f"The strides of {name} must be multiples of {step} bytes. {advice}"
            arguments.require(T.Or(extent <= 1, stride % step == 0), message)
        elif axis in strided_axes:
            fits = all_of(stride % step == 0, stride >= 0, stride < cast(1 << 40, "int64"))
            message = f"The strides of {name} must be multiples of {step} bytes, and not negative. {advice}"
            arguments.require(T.Or(extent <= 1, fits), message)


def _address(arguments: Arguments[Any], operand: Operand) -> Expr:
    return cast(arguments.address(operand), "int64")


def _axes(arguments: Arguments[Any], operand: Operand) -> Axes:
    strides, shape = arguments.tensors[operand.name].strides, operand.shape(arguments.extents)
    axes: Axes = {number: (loop.extent, loop.byte_strides[operand.name]) for number, loop in enumerate(arguments.loops)}
    for axis, extent in zip(operand.axes, shape, strict=False):
        axes[axis] = extent, cast(strides[axis], "int64") * operand.size
    return {axis: (cast(extent, "int64"), cast(stride, "int64")) for axis, (extent, stride) in axes.items()}


def _check_output_strides(arguments: Arguments[Any], out: Operand) -> None:
    """Require that an output does not overlap itself: of any two axes, one's stride must exceed the other's span."""
    axes = [(extent, T.max(stride, -stride)) for extent, stride in _axes(arguments, out).values()]
    message = f"The elements of {out.name} overlap each other. Pass a tensor that is no broadcast view."
    for index, (extent, stride) in enumerate(axes):
        arguments.require(T.Or(extent <= 1, stride > 0), message)
        for other_extent, other_stride in axes[:index]:
            nested = T.Or(stride > (other_extent - 1) * other_stride, other_stride > (extent - 1) * stride)
            arguments.require(T.Or(T.min(extent, other_extent) <= 1, nested), message)


def _bounds(arguments: Arguments[Any], operand: Operand) -> tuple[Expr, Expr]:
    start = _address(arguments, operand)
    spans = [(extent - 1) * stride for extent, stride in _axes(arguments, operand).values()]
    low, high = (start + sum(pick(span, 0) for span in spans) for pick in (T.min, T.max))
    return host_value(low), host_value(high + operand.size)


def _check_no_alias(arguments: Arguments[Any], operand: Operand, out: Operand) -> None:
    """Require that an operand does not alias an output.

    Some CTAs write while others still read, so only an elementwise input may be the output itself.
    """
    problem = arguments.problem
    (low, high), (out_low, out_high) = _bounds(arguments, operand), _bounds(arguments, out)
    axes, out_axes = _axes(arguments, operand), _axes(arguments, out)
    have_elements = (extent > 0 for extent, _ in (*axes.values(), *out_axes.values()))
    with when(all_of(low < out_high, out_low < high, *have_elements)):
        harmless = [T.bool(False)]
        if operand.may_be_output and not out.blocks and operand.size == out.size and axes.keys() <= out_axes.keys():
            same = (
                T.Or(extent <= 1, stride == axes.get(axis, (1, 0))[1]) for axis, (extent, stride) in out_axes.items()
            )
            harmless.append(all_of(low == out_low, *same))
        # Disjoint slices of the same rows or matrices are also safe: within each `pitch`, the two tensors occupy
        # different bytes.
        for _, stride in out_axes.values() if problem.strided or arguments.loops else ():
            pitch = cast(host_value(T.max(T.max(stride, -stride), 1)), "int64")
            offset = cast(host_value((low - out_low) % pitch), "int64")
            length, out_length = _span_within(pitch, axes) + operand.size, _span_within(pitch, out_axes) + out.size
            harmless.append(all_of(offset >= host_value(out_length), offset + host_value(length) <= pitch))
        arguments.require(
            functools.reduce(T.Or, harmless), f"{out.name} overlaps {operand.name}. Write to another tensor."
        )


def _span_within(pitch: Expr, axes: Axes) -> Expr:
    """Return the bytes that a tensor spans along the axes whose stride is not a multiple of `pitch`."""
    return sum(
        T.Select(stride % pitch == 0, cast(0, "int64"), (extent - 1) * T.max(stride, -stride))
        for extent, stride in axes.values()
    )
