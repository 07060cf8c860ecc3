"""A warp's rows of a matrix, in the layout in which the tensor cores leave their sums."""

from dataclasses import dataclass, replace
from typing import Any, Self

from ..enums.nvvm import NVVMMemorySpace
from ..errors import InvalidArgumentError
from .packing import pack
from .statements import Expr, Piece, assign, nvvm, registers, unrolled
from .tiles import Tile, size_of


@dataclass(frozen=True)
class Fragment(Piece):
    """`blocks` of 16 rows by `columns`, which start at `first_row` and lie `block_stride` rows apart.

    A thread holds `fragment[block, group, half, pair]`: in each group of 8 columns, a pair in each half of the rows.
    """

    values: Any
    blocks: int
    columns: int
    lane: Expr
    first_row: Expr
    block_stride: int

    @property
    def groups(self) -> int:
        return self.columns // 8

    @property
    def dtype(self) -> str:
        return str(self.values.dtype)

    def __getitem__(self, at: tuple[Expr, Expr, Expr, Expr]) -> Expr:
        block, group, half, pair = at
        return self.values[(block * self.groups + group) * 4 + half * 2 + pair]

    def set(self, at: tuple[Expr, Expr, Expr, Expr], value: Expr) -> None:
        """`fragment[at] = value`, which TVMScript allows only for buffers."""
        assign(self[at], value)

    def row(self, block: Expr, half: Expr) -> Expr:
        return self.first_row + block * self.block_stride + half * 8 + self.lane // 4

    def column(self, group: Expr) -> Expr:
        """The first of the thread's pair."""
        return group * 8 + self.lane % 4 * 2

    def like(self, dtype: str, name: str = "values") -> Self:
        """New registers of the same layout."""
        return replace(self, values=registers(self.blocks * self.columns // 2, dtype, name))

    def fill(self, value: Expr) -> None:
        for index in unrolled(self.blocks * self.columns // 2):
            assign(self.values[index], value)

    def as_operand(self, block: Expr, step: Expr, dtype: str) -> list[Expr]:
        """Columns `16 * step` on, rounded to a 16-bit type, as the registers of A in the next MMA."""
        return self._packed(block, 2 * step, 2, dtype)

    def store(self, tile: Tile) -> None:
        """Write the warp's rows to their places in a tile of the whole matrix, converted to its type."""
        if tile.shape[1] != self.columns:
            raise InvalidArgumentError(f"The tile has {tile.shape[1]} columns, but the fragment has {self.columns}.")
        for block in range(self.blocks):
            self.store_block(block, 0, tile.rows(self.first_row + block * self.block_stride, 16))

    def store_block(self, block: Expr, first_column: Expr, tile: Tile, *, stmatrix: bool = True) -> None:
        """Fill a row-major tile of 16 rows with a block's columns from `first_column` on. `stmatrix` needs sm_90."""
        if tile.transposed or tile.lines != 16:
            raise InvalidArgumentError(f"The tile is {tile.shape}, but a block needs a row-major one of 16 rows.")
        first, groups = first_column // 8, tile.width // 8
        if size_of(tile.dtype) != 2 or not stmatrix:
            for group in unrolled(groups):
                for half in range(2):
                    pair = pack([self[block, first + group, half, at] for at in range(2)], tile.dtype)
                    address = tile.address_of(half * 8 + self.lane // 4, self.column(group))
                    nvvm.store(address, pair, space=NVVMMemorySpace.Shared)
            return
        together = 2 - groups % 2
        for step in unrolled(groups // together):
            address = tile.address_of(self.lane % 16, (step * together + self.lane // 16 % together) * 8)
            nvvm.stmatrix(address, self._packed(block, first + step * together, together, tile.dtype))

    def _packed(self, block: Expr, first_group: Expr, groups: int, dtype: str) -> list[Expr]:
        return [
            pack([self[block, first_group + group, half, at] for at in range(2)], dtype)[0]
            for group in range(groups)
            for half in range(2)
        ]
