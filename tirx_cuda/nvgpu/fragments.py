"""A warp's rows of a matrix, in the layout in which the tensor cores leave their sums."""

import functools
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

from tvm.tirx.script import builder as T

from ..enums.nvvm import FPRoundingMode, NVVMMemorySpace, ShflKind
from ..errors import InvalidArgumentError
from ..workarounds import Piece
from .bounds import checked_index
from .packing import pack
from .statements import Expr, assign, cast, nvvm, registers, unrolled, variable
from .tiles import Tile, size_of
from .watching import watch_element

_OPERAND_TYPES = ("float16", "bfloat16", "float32", "float8_e4m3fn", "float8_e5m2", "int8", "uint8")


class OperandRegisters(list[Expr]):
    """The four registers of A for one step. They remember what they hold, so that the MMA can check it."""

    def __init__(self, words: Iterable[Expr], dtype: str) -> None:
        super().__init__(words)
        self.dtype = dtype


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
    skipped: tuple[int, int] = (0, 0)  # the groups of each block that `values` has before and after these

    @property
    def groups(self) -> int:
        return self.columns // 8

    @property
    def dtype(self) -> str:
        return str(self.values.dtype)

    def __getitem__(self, at: tuple[Expr, Expr, Expr, Expr]) -> Expr:
        return self._element(at, is_written=False)

    def set(self, at: tuple[Expr, Expr, Expr, Expr], value: Expr) -> None:
        """`fragment[at] = value`, which TVMScript allows only for buffers."""
        assign(self._element(at, is_written=True), value)

    def _element(self, at: tuple[Expr, Expr, Expr, Expr], *, is_written: bool) -> Expr:
        if not isinstance(at, tuple | list) or len(at) != 4:
            raise InvalidArgumentError("A fragment takes four indices: the block, the group, the half and the pair.")
        extents = {"block": self.blocks, "group": self.groups, "half": 2, "pair": 2}
        block, group, half, pair = (
            checked_index(f"The fragment's {name}", index, extent, is_statement=is_written)
            for (name, extent), index in zip(extents.items(), at, strict=True)
        )
        return self.values[self._first_of(block) + group * 4 + half * 2 + pair]

    def _first_of(self, block: Expr) -> Expr:
        return (block * (self.groups + sum(self.skipped)) + self.skipped[0]) * 4

    def row(self, block: Expr, half: Expr) -> Expr:
        return self.first_row + block * self.block_stride + half * 8 + self.lane // 4

    def column(self, group: Expr) -> Expr:
        """The first of the thread's pair."""
        return group * 8 + self.lane % 4 * 2

    def like(self, dtype: str, name: str = "values") -> Self:
        """New registers of the same layout."""
        return replace(self, values=registers(self.blocks * self.columns // 2, dtype, name), skipped=(0, 0))

    def halves(self) -> list[Self]:
        """Its left and its right columns, in the same registers."""
        groups, (before, after) = self.groups // 2, self.skipped
        sides = (before, after + groups), (before + groups, after)
        return [replace(self, columns=8 * groups, skipped=skipped) for skipped in sides]

    def fill(self, value: Expr) -> None:
        for block in range(self.blocks):
            for index in unrolled(self.columns // 2):
                assign(self.values[self._first_of(block) + index], value)

    def watch(self, name: str) -> None:
        """From here on, the simulator's `State` has a copy of the warp's rows under this name."""
        for block in range(self.blocks):
            for group in unrolled(self.groups):
                for half, pair in itertools.product(range(2), range(2)):
                    row, column = 16 * block + 8 * half + self.lane // 4, self.column(group) + pair
                    watch_element(name, (16 * self.blocks, self.columns), row, column, self[block, group, half, pair])

    def as_operand(self, block: Expr, step: Expr, dtype: str) -> list[Expr]:
        """The columns of the next MMA's `step`, 32 bytes of them once rounded to `dtype`, as the registers of its A.

        For 16 bits each thread has them already. For other types the lanes of each row exchange theirs.
        """
        dtype = str(dtype)
        if dtype not in _OPERAND_TYPES:
            raise InvalidArgumentError(f"dtype is {dtype}, but an MMA's A is one of {', '.join(_OPERAND_TYPES)}.")
        if size_of(dtype) == 2:
            return OperandRegisters(self._packed(block, 2 * step, 2, dtype), dtype)
        word = self._tf32_word if dtype == "float32" else functools.partial(self._byte_word, dtype)
        return OperandRegisters([word(block, step, side, half) for side in range(2) for half in range(2)], dtype)

    def _tf32_word(self, block: Expr, step: Expr, side: int, half: int) -> Expr:
        """Lane t of a row needs column 4 * side + t."""
        pair = [
            nvvm.cvt(cast(self[block, step, half, at], "float32"), dtype="tf32", rounding=FPRoundingMode.RNA)
            for at in range(2)
        ]
        first, second = (self._from_lane(2 * side + self.lane % 4 // 2, word) for word in pair)
        return T.Select(self.lane % 2 == 0, first, second)

    def _byte_word(self, dtype: str, block: Expr, step: Expr, side: int, half: int) -> Expr:
        """Lane t of a row needs four columns from 16 * side + 4 * t on. Two lanes have them, in one of two groups."""
        (both,) = pack(
            [self[block, 4 * step + 2 * side + group, half, at] for group in range(2) for at in range(2)], dtype
        )
        first, second = (self._from_lane(self.lane % 2 * 2 + lane, both) for lane in range(2))
        return nvvm.prmt(first, second, cast(T.Select(self.lane % 4 < 2, 0x5410, 0x7632), "uint32"))

    def _from_lane(self, lane_of_row: Expr, word: Expr) -> Expr:
        return variable(nvvm.shfl_sync(word, self.lane // 4 * 4 + lane_of_row, kind=ShflKind.idx), "exchanged")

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
