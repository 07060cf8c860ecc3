"""The order in which CTAs take the tiles of the output."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from tvm.tirx.script import builder as T

from ..nvgpu.packing import load_global
from ..nvgpu.statements import Expr, assign, cast, ceil_div, minimum, repeat_while, serial, variable
from .arguments import Arguments
from .problem import Operand

MAX_TILES = 1 << 27  # so that a grid of clusters, and an index that has run past the end, fit int32


@dataclass(frozen=True)
class Place:
    """Where a tile starts in the output. The ends need checking only where they are `ragged`."""

    batch: Expr
    row: Expr
    column: Expr
    row_end: Expr
    column_end: Expr
    ragged_rows: bool
    ragged_columns: bool

    def moved(self, rows: Expr = 0, columns: Expr = 0) -> Self:
        return replace(self, row=self.row + rows, column=self.column + columns)

    def start(self, axis: str) -> Expr:
        return self.row if axis == "m" else self.column

    def has(self, axis: str, offset: Expr) -> Expr:
        """Whether the output goes on so far from here."""
        if axis == "m":
            return not self.ragged_rows or self.row + offset < self.row_end
        return not self.ragged_columns or self.column + offset < self.column_end


@dataclass(frozen=True)
class TileOrder:
    """Walks down bands of `band` tile rows, column by column, so that the tiles of a wave share operands in L2.

    Each index is one tile for each CTA of a cluster. Those past the edge are still visited, since they share loads.
    """

    arguments: Arguments
    tile: tuple[int, int]
    band: int
    cluster: tuple[int, int] = (1, 1)

    @property
    def count(self) -> Expr:
        """The number of indices, for the host. With groups it is an upper bound."""
        wide = {
            axis: size if isinstance(size, int) else cast(size, "int64")
            for axis, size in self.arguments.extents.items()
        }
        down, across = ceil_div(wide["m"], self._span(0)), ceil_div(wide["n"], self._span(1))
        contiguous = self.arguments.problem.grouping == "contiguous"
        count = (down + wide["b"] if contiguous else down * wide["b"]) * across
        self.arguments.require(count <= MAX_TILES, f"The output has more than {MAX_TILES} tiles. Split the call.")
        return count if isinstance(count, int) else cast(count, "int32")

    def place(self, index: Expr, rank: Expr = 0) -> Place:
        """The tile of one index, in a problem without groups."""
        rows, index = self.arguments.extents["m"], cast(index, "uint32")
        if not self.arguments.problem.batched:
            return self._place(index, rank, 0, 0, rows)
        tiles = self._tiles(rows)
        return self._place(variable(index % tiles, "inside"), rank, variable(index // tiles, "batch", "int32"), 0, rows)

    def places(self, first: Expr, stride: Expr, rank: Expr = 0) -> Iterator[Place]:
        """A loop over the tiles of the indices `first`, `first + stride` and so on."""
        extents, grouping = self.arguments.extents, self.arguments.problem.grouping
        index = variable(first, "tile", "uint32")
        if grouping is None:
            with repeat_while(index < self._tiles(extents["m"]) * _unsigned(extents["b"])):
                yield self.place(index, rank)
                assign(index, index + _unsigned(stride))
            return
        start = variable(0, "group_start")
        for group in serial(extents["b"]):
            (size,) = load_global(self.arguments.address(Operand("group_sizes", "int32", "b"), b=group), 1, "int32")
            # No size may lead out of the tensors.
            rows = variable(T.max(0, T.min(size, extents["m"] - start)), "group_rows")
            tiles = variable(self._tiles(rows), "group_tiles")
            with repeat_while(index < tiles):
                yield self._place(index, rank, group, start, rows)
                assign(index, index + _unsigned(stride))
            assign(index, index - tiles)
            if grouping == "contiguous":
                assign(start, start + rows)

    def _span(self, axis: int) -> int:
        return self.tile[axis] * self.cluster[axis]

    def _tiles(self, rows: Expr) -> Expr:
        return ceil_div(_unsigned(rows), self._span(0)) * self._across

    @property
    def _across(self) -> Expr:
        return ceil_div(_unsigned(self.arguments.extents["n"]), self._span(1))

    def _place(self, index: Expr, rank: Expr, batch: Expr, start: Expr, rows: Expr) -> Place:
        down, columns = ceil_div(_unsigned(rows), self._span(0)), self.arguments.extents["n"]
        band = min(self.band, down) if isinstance(down, int) else self.band
        number = variable(index // (band * self._across), "band")
        inside = variable(index - number * (band * self._across), "inside")
        height = band if isinstance(down, int) and down % band == 0 else minimum(down - number * band, band)
        # Every other band runs backwards, and so starts on the part of B that L2 still holds.
        step = variable(inside // height, "step")
        across = T.Select(number % 2 == 0, step, self._across - 1 - step)
        tile_row = cast(number * band + inside - step * height, "int32") * self.cluster[0] + rank % self.cluster[0]
        tile_column = cast(across, "int32") * self.cluster[1] + rank // self.cluster[0]
        return Place(
            batch,
            variable(start + tile_row * self.tile[0], "row"),
            variable(tile_column * self.tile[1], "column"),
            start + rows,
            columns,
            ragged_rows=not isinstance(rows, int) or rows % self._span(0) != 0,
            ragged_columns=not isinstance(columns, int) or columns % self._span(1) != 0,
        )


def _unsigned(value: Expr) -> Expr:
    """TIR's signed division rounds down, which takes several instructions more."""
    return value if isinstance(value, int) else cast(value, "uint32")
