"""What the host code checks before a launch, besides the shapes, dtypes and devices that TVM checks."""

from tvm.tirx.script import builder as T

from ..nvgpu.statements import Expr, all_of, cast, when
from .arguments import Arguments
from .problem import MAX_EXTENT, Operand


def check_arguments(arguments: Arguments) -> None:
    problem = arguments.problem
    for axis, extent in arguments.extents.items():
        arguments.require(extent <= MAX_EXTENT, f"{axis.upper()} is above the limit of {MAX_EXTENT}.")
    for operand in problem.operands:
        if operand.axes is not None:
            _check_alignment(arguments, operand)
    if problem.strided:
        _check_output_strides(arguments)
    for operand in problem.operands[:-1]:
        if operand.axes is not None:
            _check_apart(arguments, operand)


def _address(arguments: Arguments, operand: Operand) -> Expr:
    return cast(arguments.address(operand), "int64")


def _axes(arguments: Arguments, operand: Operand) -> list[tuple[Expr, Expr]]:
    """Extents, and strides in bytes."""
    strides, shape = arguments.tensors[operand.name].strides, operand.shape(arguments.extents)
    return [
        (cast(extent, "int64"), cast(strides[axis], "int64") * operand.size)
        for axis, extent in zip(operand.axes or "", shape, strict=False)
    ]


def _check_alignment(arguments: Arguments, operand: Operand) -> None:
    problem, name = arguments.problem, operand.name
    step = max(operand.size, operand.alignment if problem.strided else problem.vector(operand) * operand.size)
    way_out = "Use tirx_cuda.matmul, or compile for a smaller alignment."
    arguments.require(
        _address(arguments, operand) % step == 0, f"The address of {name} must be a multiple of {step} bytes. {way_out}"
    )
    if problem.strided and step > operand.size:
        for extent, stride in _axes(arguments, operand)[:-1]:
            fits = T.Or(extent <= 1, all_of(stride % step == 0, stride >= 0, stride < cast(1 << 40, "int64")))
            arguments.require(
                fits, f"The strides of {name} must be multiples of {step} bytes, and not negative. {way_out}"
            )


def _check_output_strides(arguments: Arguments) -> None:
    """Of any two axes, one must step over the whole of the other."""
    axes = [(extent, T.max(stride, -stride)) for extent, stride in _axes(arguments, arguments.problem.out)]
    message = "The elements of out overlap each other. Pass a tensor that is no broadcast view."
    for index, (extent, stride) in enumerate(axes):
        arguments.require(T.Or(extent <= 1, stride > 0), message)
        for other_extent, other_stride in axes[:index]:
            nested = T.Or(stride > (other_extent - 1) * other_stride, other_stride > (extent - 1) * stride)
            arguments.require(T.Or(T.min(extent, other_extent) <= 1, nested), message)


def _bounds(arguments: Arguments, operand: Operand) -> tuple[Expr, Expr]:
    start, reaches = (
        _address(arguments, operand),
        [(extent - 1) * stride for extent, stride in _axes(arguments, operand)],
    )
    return start + sum(T.min(reach, 0) for reach in reaches), start + sum(
        T.max(reach, 0) for reach in reaches
    ) + operand.size


def _check_apart(arguments: Arguments, operand: Operand) -> None:
    """Tiles are written while others still read, so only an elementwise input may be the output itself."""
    problem, out = arguments.problem, arguments.problem.out
    (low, high), (out_low, out_high) = _bounds(arguments, operand), _bounds(arguments, out)
    axes, out_axes = _axes(arguments, operand), _axes(arguments, out)
    with when(all_of(low < out_high, out_low < high, *(extent > 0 for extent, _ in axes))):
        harmless = T.bool(False)
        if operand in problem.epilogue_inputs and (operand.axes, operand.size) == (out.axes, out.size):
            same = (
                T.Or(extent <= 1, ours == theirs) for (extent, ours), (_, theirs) in zip(axes, out_axes, strict=True)
            )
            harmless = all_of(low == out_low, *same)
        if problem.strided and axes:
            # Other columns of the same rows.
            pitch = T.max(out_axes[-2][1], 1)
            offset, lengths = (low - out_low) % pitch, [extent * stride for extent, stride in (axes[-1], out_axes[-1])]
            in_step = (stride % pitch == 0 for _, stride in axes[:-1] + out_axes[:-1])
            harmless = T.Or(
                harmless, all_of(*in_step, T.min(*lengths) > 0, offset >= lengths[1], offset + lengths[0] <= pitch)
            )
        arguments.require(harmless, f"out overlaps {operand.name}. Write to another tensor.")
