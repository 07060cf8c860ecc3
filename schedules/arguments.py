"""A problem's operands as a function has them: addresses, extents and strides."""

from dataclasses import dataclass, field
from typing import Any

from tvm.tirx.script import builder as T

from ..errors import InvalidArgumentError
from ..nvgpu import Cta, TensorMap, Window
from ..nvgpu.addresses import offset_address
from ..nvgpu.statements import Expr, cast
from .problem import Gemm, Operand


@dataclass(frozen=True)
class Tensor:
    value: Expr  # a pointer, or the number itself
    strides: dict[str, Expr] = field(default_factory=dict)  # in elements, by axis


@dataclass(frozen=True)
class Arguments:
    problem: Gemm
    extents: dict[str, Expr]  # Python ints where the problem has them
    tensors: dict[str, Tensor]

    @staticmethod
    def require(condition: Expr, message: str) -> None:
        """Refuse the problem now, or else the call, unless `condition` holds."""
        if condition is False:
            raise InvalidArgumentError(message)
        if condition is not True:
            with T.Assert(condition, message, "ValueError"):
                pass

    def address(self, operand: Operand, **indices: Expr) -> Expr:
        """Where an element is. Indices count its own elements, and those of axes that it lacks are ignored."""
        tensor = self.tensors[operand.name]
        offset = sum(
            cast(indices[axis], "int64") * tensor.strides[axis] for axis in operand.axes or "" if axis in indices
        )
        return offset_address(tensor.value, offset * operand.size)

    def window(self, operand: Operand, batch: Expr, starts: dict[str, Expr], row_end: Expr) -> Window:
        """The operand's last two axes, from `starts` on. Its rows of M stop at `row_end`."""
        first, second = tuple(operand.axes or "")[-2:]
        ends, strides = self.extents | {"m": row_end}, self.tensors[operand.name].strides
        return Window(
            self.address(operand, b=batch, **starts),
            (strides[first], strides[second]),
            ends[first] - starts[first],
            ends[second] - starts[second],
            vector=self.problem.vector(operand),
        )

    def tensor_map(self, cta: Cta, operand: Operand, box: tuple[int, int], **options: Any) -> TensorMap:
        tensor = self.tensors[operand.name]
        shape, strides = operand.shape(self.extents), [tensor.strides[axis] for axis in operand.axes or ""]
        if self.problem.strided:  # an axis of one element may come with any stride
            outer = zip(shape[:-1], strides, strict=False)
            strides[:-1] = [
                T.Select(cast(size, "int64") == 1, cast(32, "int64"), cast(stride, "int64")) for size, stride in outer
            ]
        return TensorMap(
            cta,
            tensor.value,
            operand.dtype,
            shape,
            strides,
            box,
            tf32=self.problem.tf32 and operand is not self.problem.out,
            name=f"{operand.name}_map",
            **options,
        )


def coordinates(operand: Operand, **indices: Expr) -> list[Expr]:
    """The problem's indices as those of an operand's tensor map."""
    return [
        indices[axis] if (block := operand.block(axis)) == 1 else indices[axis] // block for axis in operand.axes or ""
    ]
