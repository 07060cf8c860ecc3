"""Loaders: what brings each operand's part of a stage from global to shared memory."""

from abc import ABC, abstractmethod
from dataclasses import replace

from ... import nvgpu
from ...enums.intrinsics import CTAGroupKind
from ...nvgpu import Cta, Tile, Tiles
from ...nvgpu.statements import Expr, cast
from ...nvgpu.tiles import atom_bytes
from ..core.arguments import Arguments
from .operands import Matrix
from .problem import Gemm
from .tile_schedulers import WorkTile

EVICT_FIRST = 0x12F0000000000000  # the cache policy that createpolicy gives for it


class Loader(ABC):
    """It is made in the host code, where it takes its shared memory."""

    counted_bytes = 0  # what the copies of one stage count on its barrier

    @abstractmethod
    def load(self, stage: Expr, barrier: Expr, work: WorkTile, k: Expr) -> None:
        """Start to fill a stage with the part of `work` that begins at `k`."""


class MatrixLoader(Loader):
    """That of A or of a B."""

    def __init__(
        self, cta: Cta, matrix: Matrix, stages: int, extent: int, depth: int, *, k_major: bool,
        part_of: tuple[Tiles, int] | None = None,
    ) -> None:  # fmt: skip
        """With `part_of`, it fills `extent` of those wider tiles, from that index of N on."""
        self.cta, self.matrix, self._k_major, self._extent = cta, matrix, k_major, extent
        self.tiles, self._first = part_of or (stage_tiles(cta, matrix, stages, extent, depth, k_major), 0)

    def whole_tile(self, stage: Expr) -> Tile:
        """As [M or N, K], with the parts that other loaders fill."""
        return self.tiles[stage] if self._k_major else self.tiles[stage].T

    def tile(self, stage: Expr) -> Tile:
        """As [M or N, K]."""
        whole = self.whole_tile(stage)
        return whole if whole.shape[0] == self._extent else whole.rows(self._first, self._extent)

    def stored_tile(self, stage: Expr) -> Tile:
        return self.tile(stage) if self._k_major else self.tile(stage).T


class TmaLoader(MatrixLoader):
    """One thread starts a tiled TMA copy."""

    def __init__(
        self,
        cta: Cta,
        arguments: Arguments[Gemm],
        matrix: Matrix,
        stages: int,
        extent: int,
        depth: int,
        *,
        sharers: int = 1,
        pair: bool = False,
        is_read_once: bool = False,
        part_of: tuple[Tiles, int] | None = None,
    ) -> None:
        """Each of `sharers` CTAs loads a part of the tile, and multicasts it. In a `pair`, each has a B of its own."""
        super().__init__(cta, matrix.as_loaded, stages, extent, depth, k_major=matrix.is_k_major, part_of=part_of)
        self.counted_bytes = tile_bytes(matrix, extent, depth)  # a barrier counts no padding
        lines, width = self.stored_tile(0).shape
        self._sharers, self._lines, self._pair, self._is_read_once = sharers, lines // sharers, pair, is_read_once
        self._own_columns = cta.rank * extent if pair else 0
        atom, box = atom_bytes(self.matrix.dtype, transposed=not matrix.is_k_major), (self._lines, width)
        self._map = arguments.tensor_map(cta, self.matrix, box, atom_bytes=atom, tf32=arguments.problem.tf32)

    def load(self, stage: Expr, barrier: Expr, work: WorkTile, k: Expr) -> None:
        first = self.cta.rank * self._lines if self._sharers > 1 else 0
        self._map.load(
            self.stored_tile(stage).rows(first, self._lines),
            self._origin(work, k, first),
            barrier,
            multicast=cast((1 << self._sharers) - 1, "uint16") if self._sharers > 1 else None,
            cache_policy=cast(EVICT_FIRST, "uint64") if self._is_read_once else None,
            cta_group=CTAGroupKind.CG_2 if self._pair else CTAGroupKind.CG_NONE,
        )

    def prefetch(self, work: WorkTile, k: Expr) -> None:
        """Into L2 only."""
        self._map.prefetch(self.stored_tile(0), self._origin(work, k, 0))

    def _origin(self, work: WorkTile, k: Expr, first_line: Expr) -> list[Expr]:
        origin = self.matrix.coordinates(b=work.batch, m=work.row, n=work.column + self._own_columns, k=k)
        origin[-2] += first_line
        return origin


class CpAsyncLoader(MatrixLoader):
    """All threads copy, with predicates, so any strides will do. They wait by commit groups, and use no barrier."""

    def __init__(
        self, cta: Cta, arguments: Arguments[Gemm], matrix: Matrix, stages: int, extent: int, depth: int
    ) -> None:
        # ldmatrix transposes only 16-bit types, so others are transposed on their way in.
        super().__init__(cta, matrix, stages, extent, depth, k_major=matrix.is_k_major or matrix.size != 2)
        self._arguments = arguments

    def load(self, stage: Expr, barrier: Expr, work: WorkTile, k: Expr) -> None:
        window = work.window(self._arguments, self.matrix, k)
        tile = self.tile(stage) if self.matrix.is_k_major else self.tile(stage).T
        window = replace(window, vector=1) if tile.transposed else window
        nvgpu.copy_async(window, tile, self.cta.thread, self.cta.threads)


def stage_tiles(cta: Cta, matrix: Matrix, stages: int, extent: int, depth: int, k_major: bool) -> Tiles:
    return Tiles(cta, stages, (extent, depth // matrix.block("k")) if k_major else (depth, extent), matrix.dtype)


def tile_bytes(matrix: Matrix, extent: int, depth: int) -> int:
    return extent * depth * matrix.size * matrix.per_block // matrix.block("k")
