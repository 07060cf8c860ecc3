"""Scales that change along K. Each thread reads its own from global memory, where L1 keeps them for several steps."""

from collections.abc import Callable
from dataclasses import dataclass

from ..nvgpu import Fragment
from ..nvgpu.packing import load_global
from ..nvgpu.statements import Expr, all_of, assign, unrolled
from .arguments import Arguments
from .order import Place
from .problem import Operand
from .stages import own_axis


@dataclass(frozen=True)
class BlockScales:
    """Those of a product whose rows are `left`'s and whose columns are `right`'s, from `place` on."""

    arguments: Arguments
    place: Place
    left: Operand
    right: Operand

    def load(self, total: Fragment, block: int, first_column: int, k: Expr) -> Callable[[Fragment], None]:
        """Start to load the scales of one part of `total`. The result adds that part's sums to it, scaled."""
        right = self._scale(self.right)
        per_column = right is not None and right.block(own_axis(self.right)) == 1
        shared = None if per_column else self._load(self.right, first_column, k)
        of_rows = [self._load(self.left, total.row(block, half), k) for half in range(2)]

        def add(sums: Fragment) -> None:
            factors = [_product(of_row, shared) for of_row in of_rows]
            for group in unrolled(sums.groups):
                for at in range(2):
                    own = self._load(self.right, first_column + sums.column(group) + at, k) if per_column else None
                    for half in range(2):
                        target = total[block, first_column // 8 + group, half, at]
                        assign(target, target + _product(sums[0, group, half, at], _product(factors[half], own)))

        return add

    def _scale(self, operand: Operand) -> Operand | None:
        scale = self.arguments.problem.scale_of(operand)
        return scale if scale and scale.blocks else None

    def _load(self, operand: Operand, offset: Expr, k: Expr) -> Expr:
        """None where the operand has no such scales. Those of the padding are zero, since they do not exist."""
        if (scale := self._scale(operand)) is None:
            return None
        axis, place = own_axis(operand), self.place
        indices = {axis: (place.start(axis) + offset) // scale.block(axis), "k": k // scale.block("k")}
        inside = all_of(place.has(axis, offset), k < self.arguments.extents["k"])
        (value,) = load_global(self.arguments.address(scale, b=place.batch, **indices), 1, scale.dtype, inside)
        return value


def _product(first: Expr, second: Expr) -> Expr:
    return second if first is None else first if second is None else first * second
