"""How a block of a fragment is spread over a warp. Each layout is named after the shape of `tcgen05.ld` that has it."""

from collections.abc import Callable
from dataclasses import dataclass, field

from ..errors import InvalidArgumentError
from .statements import Expr


@dataclass(frozen=True)
class Layout:
    """In each group of columns, a thread holds `pairs` adjacent elements in each of `halves` rows, 8 apart."""

    name: str
    halves: int
    pairs: int
    sharers: tuple[int, ...]  # the bits in which the lanes that share a row differ
    row: Callable[[Expr], Expr] = field(repr=False)  # a lane's first
    column: Callable[[Expr, Expr, int], Expr] = field(repr=False)  # of a lane and a group, among so many columns

    @property
    def rows(self) -> int:
        return 32 * self.halves >> len(self.sharers)

    @property
    def group_columns(self) -> int:
        return self.pairs << len(self.sharers)


# That of the sums of mma.sync and of wgmma.
MMA = Layout("16x256b", 2, 2, (1, 2), lambda lane: lane // 4, lambda lane, group, _: group * 8 + lane % 4 * 2)
ROW_PER_LANE = Layout("32x32b", 1, 2, (), lambda lane: lane, lambda lane, group, _: group * 2)
# What `MMA` becomes when each pair is packed into one register.
PACKED_MMA = Layout("16x128b", 2, 1, (1, 2), lambda lane: lane // 4, lambda lane, group, _: group * 4 + lane % 4)
ALTERNATING = Layout(
    "16x64b", 1, 1, (2,), lambda lane: lane // 4 + lane % 2 * 8, lambda lane, group, _: group * 2 + lane // 2 % 2
)
# Each half of the warp has one half of the columns.
SPLIT = Layout(
    "16x32bx2",
    1,
    2,
    (16,),
    lambda lane: lane % 16,
    lambda lane, group, columns: group * 2 + lane // 16 * (columns // 2),
)
_LAYOUTS = {each.name: each for each in (MMA, ROW_PER_LANE, PACKED_MMA, ALTERNATING, SPLIT)}


def layout_named(name: str) -> Layout:
    if name not in _LAYOUTS:
        raise InvalidArgumentError(f"shape is {name!r}, but it must be one of {', '.join(map(repr, _LAYOUTS))}.")
    return _LAYOUTS[name]
