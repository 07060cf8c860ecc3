"""What the host code checks, besides the shapes, dtypes and devices that TVM checks.

Each check is about the whole call, and so comes before the first of its launches.
"""

import functools
from typing import Any

from tvm.tirx.script import builder as T

from ...nvgpu.statements import Expr, all_of, cast, when
from .arguments import Arguments
from .host_values import kept
from .operand import Operand
from .problem import MAX_EXTENT

Axes = dict[str | int, tuple[Expr, Expr]]
"""Extents, and strides in bytes: of the host's loops by number, and then of the operand's own axes."""


def check_arguments(arguments: Arguments[Any]) -> None:
    problem = arguments.problem
    for axis, extent in arguments.extents.items():
        arguments.require(extent <= MAX_EXTENT, f"{axis.upper()} is above the limit of {MAX_EXTENT}.")
    tensors = [each for each in problem.operands if not each.is_number]
    for out in problem.outputs:
        if problem.strided:
            _check_output_strides(arguments, out)
        tensors.remove(out)  # each pair of outputs is checked once
        for operand in tensors:
            _check_apart(arguments, operand, out)


def check_alignment(arguments: Arguments[Any]) -> None:
    problem = arguments.problem
    for operand in problem.operands:
        if not operand.is_number:
            step = operand.alignment if problem.strided else problem.vector(operand) * operand.size
            step = max(step, operand.size)
            _require_aligned(arguments, operand, step, "Use tirx_cuda.matmul, or compile for a smaller alignment.")
    for operand, step, reason in problem.stricter_alignments():
        _require_aligned(arguments, operand, step, reason)


def _require_aligned(arguments: Arguments[Any], operand: Operand, step: int, way_out: str) -> None:
    """The address and the strides that the problem leaves free must be multiples of `step` bytes."""
    name, own = operand.name, operand.axes[:-1] if arguments.problem.strided else ""
    message = f"The address of {name} must be a multiple of {step} bytes. {way_out}"
    arguments.require(_address(arguments, operand) % step == 0, message)
    for axis, (extent, stride) in _axes(arguments, operand).items() if step > operand.size else ():
        if isinstance(axis, int):
            message = f"The strides of {name} must be multiples of {step} bytes. {way_out}"
            arguments.require(T.Or(extent <= 1, stride % step == 0), message)
        elif axis in own:
            fits = all_of(stride % step == 0, stride >= 0, stride < cast(1 << 40, "int64"))
            message = f"The strides of {name} must be multiples of {step} bytes, and not negative. {way_out}"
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
    """Of any two axes, one must step over the whole of the other."""
    axes = [(extent, T.max(stride, -stride)) for extent, stride in _axes(arguments, out).values()]
    message = f"The elements of {out.name} overlap each other. Pass a tensor that is no broadcast view."
    for index, (extent, stride) in enumerate(axes):
        arguments.require(T.Or(extent <= 1, stride > 0), message)
        for other_extent, other_stride in axes[:index]:
            nested = T.Or(stride > (other_extent - 1) * other_stride, other_stride > (extent - 1) * stride)
            arguments.require(T.Or(T.min(extent, other_extent) <= 1, nested), message)


def _bounds(arguments: Arguments[Any], operand: Operand) -> tuple[Expr, Expr]:
    start, reaches = (
        _address(arguments, operand),
        [(extent - 1) * stride for extent, stride in _axes(arguments, operand).values()],
    )
    low, high = (start + sum(pick(reach, 0) for reach in reaches) for pick in (T.min, T.max))
    return kept(low), kept(high + operand.size)


def _check_apart(arguments: Arguments[Any], operand: Operand, out: Operand) -> None:
    """Tiles are written while others still read, so only an elementwise input may be the output itself."""
    problem = arguments.problem
    (low, high), (out_low, out_high) = _bounds(arguments, operand), _bounds(arguments, out)
    axes, out_axes = _axes(arguments, operand), _axes(arguments, out)
    with when(all_of(low < out_high, out_low < high, *(extent > 0 for extent, _ in axes.values()))):
        harmless = [T.bool(False)]
        if operand.may_be_output and not out.blocks and operand.size == out.size and axes.keys() <= out_axes.keys():
            same = (
                T.Or(extent <= 1, stride == axes.get(axis, (1, 0))[1]) for axis, (extent, stride) in out_axes.items()
            )
            harmless.append(all_of(low == out_low, *same))
        # Other parts of the same rows, or of the same matrices: within each `pitch`, the two keep to their own bytes.
        for _, stride in out_axes.values() if problem.strided or arguments.loops else ():
            pitch = cast(kept(T.max(T.max(stride, -stride), 1)), "int64")
            offset = cast(kept((low - out_low) % pitch), "int64")
            length, out_length = _reach_within(pitch, axes) + operand.size, _reach_within(pitch, out_axes) + out.size
            harmless.append(all_of(offset >= kept(out_length), offset + kept(length) <= pitch))
        arguments.require(
            functools.reduce(T.Or, harmless), f"{out.name} overlaps {operand.name}. Write to another tensor."
        )


def _reach_within(pitch: Expr, axes: Axes) -> Expr:
    """The bytes that a tensor spans along those axes whose stride is no multiple of the pitch."""
    return sum(
        T.Select(stride % pitch == 0, cast(0, "int64"), (extent - 1) * T.max(stride, -stride))
        for extent, stride in axes.values()
    )
