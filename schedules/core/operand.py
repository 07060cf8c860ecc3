"""`Operand`: one argument of a built function."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from numpy.typing import NDArray

from ...nvgpu.statements import Expr, ceil_div
from ...nvgpu.tiles import size_of

Array = NDArray[Any]


@dataclass(frozen=True)
class Operand:
    """`axes` has a letter of the problem's `extents` for each of its own, outermost first. With none it is [1]."""

    name: str
    dtype: str
    axes: str
    alignment: int = 1  # in bytes: of its address and, where they are free, its strides
    blocks: tuple[int, ...] = ()  # how much of each axis an element covers, where that is not 1
    per_block: int = 1  # the elements that a block of the last axis takes
    _: KW_ONLY
    is_output: bool = False
    is_number: bool = False  # it is passed by value
    may_be_output: bool = False  # each element is read only by the thread that writes the output's

    @property
    def size(self) -> int:
        """The bytes of an element."""
        return size_of(self.dtype)

    def block(self, axis: str) -> int:
        return self.blocks[self.axes.index(axis)] if self.blocks else 1

    def shape(self, extents: Mapping[str, Expr]) -> tuple[Expr, ...]:
        """None stands for an extent that is None."""
        sizes = [(extents[axis], self.block(axis)) for axis in self.axes]
        shape = [size if block == 1 or size is None else ceil_div(size, block) for size, block in sizes] or [1]
        return tuple(shape) if self.per_block == 1 or shape[-1] is None else (*shape[:-1], shape[-1] * self.per_block)

    def coordinates(self, **indices: Expr) -> list[Expr]:
        """The problem's indices as those of this operand's tensor map."""
        return [indices[axis] if self.block(axis) == 1 else indices[axis] // self.block(axis) for axis in self.axes]
