"""The values that converters take and return. Indexing one gives the TIR expression of an element."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ...nvgpu.statements import Expr, cast
from ...schedules.elementwise.expressions import dtype_of, substitute
from .scalars import convert
from .symbols import Size, is_static

Indices = Sequence[Expr]
Shape = Sequence[Size]


@dataclass(frozen=True, eq=False)
class Tensor:
    shape: tuple[Size, ...]
    dtype: str

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, at: Indices) -> Expr:
        raise NotImplementedError

    def broadcast(self, at: Indices) -> Expr:
        """The element at the indices of a larger tensor, to whose shape this one is broadcast."""
        pairs = zip(self.shape, at[len(at) - self.ndim :], strict=True)
        return self[[0 if is_static(size, 1) else index for size, index in pairs]]


@dataclass(frozen=True, eq=False)
class Stored(Tensor):
    """Elements in memory, perhaps with their axes in another order, or in a narrower type.

    So a permutation or a widening cast takes no kernel, unless an operator needs its result in memory.
    """

    source: Any  # a te tensor: the placeholder of a Relax value, or a stage of the kernel that is being built
    axes: tuple[int, ...]  # for each axis, its position in `source`
    is_channels_last: bool = False  # it is an image in that memory format, which the operators after it keep

    def __getitem__(self, at: Indices) -> Expr:
        ordered = sorted(zip(self.axes, at, strict=True), key=lambda pair: pair[0])
        return convert(self.source(*(cast(index, "int64") for _, index in ordered)), self.dtype)

    @property
    def is_widened(self) -> bool:
        return self.dtype != str(self.source.dtype)


@dataclass(frozen=True, eq=False)
class Formula(Tensor):
    """Elements that follow from their indices and the sizes alone, such as positions and masks.

    Each reader evaluates the expression itself, so it takes no kernel, and attention can see that a mask is causal.
    """

    indices: tuple[Any, ...]
    value: Expr

    def __getitem__(self, at: Indices) -> Expr:
        return substitute(self.value, dict(zip(self.indices, at, strict=True)) if self.indices else {})


@dataclass(frozen=True)
class Complex:
    """A tensor of complex numbers."""

    real: Tensor
    imag: Tensor


def filled(shape: Shape, value: Expr) -> Formula:
    return Formula(tuple(shape), dtype_of(value), (), value)


def is_empty(shape: Shape) -> bool:
    return any(is_static(size, 0) for size in shape)


def replaced(values: Sequence[Any], axis: int, value: Any) -> list[Any]:
    """Indices or sizes, with another one on this axis."""
    return [*values[:axis], value, *values[axis + 1 :]]


def ravel(at: Indices, shape: Shape) -> Expr:
    offset: Expr = 0
    for index, size in zip(at, shape, strict=True):
        offset = offset * size + index
    return offset


def unravel(offset: Expr, shape: Shape) -> list[Expr]:
    at = []
    for size in reversed(shape[1:]):
        at.append(offset % size)
        offset = offset // size
    return [offset, *reversed(at)] if shape else []
