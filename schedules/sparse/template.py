"""What the kernels for sparse weights share: their stages, their tiles and their limits."""

import math
from collections.abc import Callable, Iterator
from typing import cast

from ...backend.chips import Chip, resident_clusters
from ...nvgpu import Cta, Pipeline
from ...nvgpu.statements import Expr, ceil_div
from ..core.arguments import Arguments
from ..core.operand import Operand
from ..formats.sparse import SparseFormat
from ..gemm.cost import Effort, Model
from ..gemm.loaders import TmaLoader
from ..gemm.packed.stages import BlockShape, TmaBlockLoader
from ..gemm.packed.template import BAND_ROWS, PackedConfigT, PackedTemplate, tile_of
from ..gemm.problem import Gemm
from ..gemm.split_k import split_effort
from ..gemm.stages import BARRIER_BYTES, Stages, objections_to_loads, stage_bytes
from ..gemm.tile_schedulers import Rasterization, StaticScheduler, WorkTile


def element_of(problem: Gemm) -> str:
    return cast(SparseFormat, problem.b.format).element.name


def _metadata_of(problem: Gemm) -> list[Operand]:
    return [each.metadata for each in problem.weights if each.metadata]


class _PairLoader(TmaLoader):
    """In a pair each CTA has its own columns of the output, and half of its rows."""

    def _origin(self, work: WorkTile, k: Expr, first_line: Expr) -> list[Expr]:
        own_rows = self._own_columns if self.matrix.axis == "m" else 0
        return self.matrix.coordinates(b=work.batch, m=work.row + own_rows, n=work.column, k=k)


class SparseStages(Stages):
    """The CTAs of a cluster that does not split K share A: by multicast, or as a `pair`."""

    def __init__(
        self, cta: Cta, arguments: Arguments[Gemm], tile: tuple[int, int], depth: int, count: int,
        *, consumers: int, sharers: int = 1, pair: bool = False, b_is_read_once: bool,
    ) -> None:  # fmt: skip
        problem, self.cta, self.arguments, self.depth = arguments.problem, cta, arguments, depth
        loader, once = _PairLoader if pair else TmaLoader, b_is_read_once
        self.a = loader(cta, arguments, problem.a, count, tile[0] // (1 + pair), depth, sharers=sharers, pair=pair)
        self.weights = [
            loader(cta, arguments, each, count, tile[1], depth, pair=pair, is_read_once=once)
            for each in problem.weights
        ]
        self.metadata = [
            TmaBlockLoader(cta, arguments, each, count, tile[1], depth, once=False, pair=pair)
            for each in _metadata_of(problem)
        ]
        self.loaders = [*self.weights, *self.metadata, self.a]
        self.pipeline = Pipeline(cta, count, consumers=consumers, multicast=sharers > 1, pair=pair)


class SparseTemplate(PackedTemplate[PackedConfigT]):
    format_type = SparseFormat

    def sharers(self, config: PackedConfigT) -> int:
        """The CTAs side by side along N that share A."""
        raise NotImplementedError

    def own_tile(self, config: PackedConfigT) -> tuple[int, int]:
        """A CTA's part of the output."""
        return tile_of(config)

    def loaded_tile(self, config: PackedConfigT) -> tuple[int, int]:
        """The rows of A and of B in a CTA's stage."""
        return tile_of(config)

    def stage_bytes(self, problem: Gemm, config: PackedConfigT) -> int:
        rows, columns = self.loaded_tile(config)
        metadata = sum(BlockShape.of(each, columns, config.tile_k).size for each in _metadata_of(problem))
        return stage_bytes(problem, rows, columns, config.tile_k) + metadata

    def scheduler(self, cta: Cta, arguments: Arguments[Gemm], config: PackedConfigT) -> StaticScheduler:
        if config.split_k > 1:
            return super().scheduler(cta, arguments, config)
        band, cluster = ceil_div(BAND_ROWS, config.tile_m), (1, cta.cluster)
        return self.static_scheduler(cta, Rasterization(arguments, self.own_tile(config), config.tile_k, band, cluster))

    def objections_to_stages(self, problem: Gemm, config: PackedConfigT, chip: Chip, rest: int) -> Iterator[str]:
        """The kernel takes `rest` bytes of shared memory besides them."""
        if (sharers := self.sharers(config)) > 1 and (config.split_k > 1 or sharers > chip.sms):
            yield f"{sharers} CTAs share a, which takes an SM for each, and a split_k of 1"
        if config.tile_k * problem.a.size < 128:
            yield f"tile_k is {config.tile_k}, but it must span 128 bytes of a"
        if not problem.a.is_k_major:
            yield "sparse weights need an a that is stored [M, K]"
        yield from objections_to_loads(problem, self.loaded_tile(config), config.tile_k)
        each = self.stage_bytes(problem, config) + BARRIER_BYTES
        if (total := config.stages * each + rest) > chip.shared_bytes:
            yield f"it needs {config.stages} x {each} + {rest} = {total} bytes of shared memory, of {chip.shared_bytes}"

    def sparse_effort(
        self, model: Model, config: PackedConfigT, step: Callable[[int], float], overlaps: bool
    ) -> Effort:
        """As `packed_effort`. A sparse product takes about half the energy of a dense one."""
        sharers, (rows, columns) = self.sharers(config), self.own_tile(config)
        tiles, outputs = model.tiles(rows, columns * sharers), rows * columns
        if config.split_k > 1:
            effort = split_effort(model, config, 1, step)
        else:
            waves, epilogue = (
                tiles / max(1, resident_clusters(model.chip.sms, sharers)),
                model.epilogue_cycles(outputs, 2),
            )
            loop = step(1) * ceil_div(model.sizes.k, config.tile_k)
            each = max(loop, epilogue) if overlaps else loop + epilogue
            effort = Effort(loop + (math.ceil(waves) - 1) * each, epilogue, 0, 0, waves)
        return effort._replace(
            outputs=tiles * sharers * outputs / 2, loaded_bytes=model.loaded_bytes(rows, columns * sharers)
        )
