"""`PackedTemplate`: what the kernels for repacked weights share, on every chip."""

import functools
import itertools
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Protocol, TypeVar

from ....backend.chips import Chip
from ....nvgpu import Cta
from ....nvgpu.cta import registers_at_launch
from ....nvgpu.statements import Expr, ceil_div, nvvm, serial, when
from ...core.arguments import Arguments
from ...core.template import OutOfScope
from ...formats.packed import PackedFormat
from ..cost import Effort, Model, model_of, sizes_of
from ..partial_sums import partial_bytes
from ..problem import Gemm
from ..split_k import SplitTiling, split_effort
from ..stages import BARRIER_BYTES, Stages
from ..template import GemmTemplate
from ..tile_schedulers import Rasterization, StaticScheduler, TileScheduler, WorkTile
from .reordering import in_order, objections_to_reordering, reordered, reordering_seconds
from .stages import BlockShape, stage_bytes, weight_operands

_RESERVED_BYTES = 1024  # of an SM's shared memory, for each CTA on it
BAND_ROWS = 2048
_HEIGHTS = (8, 16, 32, 48, 64, 96, 128, 160, 192, 224, 256)
_SPLITS = (1, 2, 3, 4, 6, 8)


class PackedConfig(SplitTiling, Protocol):
    @property
    def tile_k(self) -> int: ...


PackedConfigT = TypeVar("PackedConfigT", bound=PackedConfig)


@dataclass(frozen=True)
class SplitRasterization(Rasterization):
    """The CTAs of a cluster share a tile, and each has an equal part of K. Steps past the end of K load zeros."""

    parts: int = 1

    def tile_in(self, batch: Expr, first_row: Expr, rows: Expr, index: Expr, rank: Expr) -> WorkTile:
        steps = ceil_div(self.steps, self.parts)
        return replace(super().tile_in(batch, first_row, rows, index, 0), first_step=rank * steps, steps=steps)


class PackedTemplate(GemmTemplate[PackedConfigT]):
    """A subclass writes the kernel. Where K is reordered, this one launches the copy of A before it."""

    format_type: type = PackedFormat
    always_reduces = False  # through partial sums, even in one CTA
    depths: tuple[int, ...] = (64, 128, 256)  # the values of `tile_k`

    @abstractmethod
    def emit_kernel(self, arguments: Arguments[Gemm], config: PackedConfigT, chip: Chip) -> None:
        """For an A whose columns are in the order of the weights."""

    @abstractmethod
    def objections_to_kernel(self, problem: Gemm, config: PackedConfigT, chip: Chip) -> Iterator[str]: ...

    @abstractmethod
    def configs(self, problem: Gemm, chip: Chip) -> Iterator[PackedConfigT]:
        """The candidates for a problem that has repacked weights."""

    def is_persistent(self, config: PackedConfigT) -> bool:
        """Or else a cluster takes one tile, and may add up partial sums."""
        return config.split_k == 1

    def stage_bytes(self, problem: Gemm, config: PackedConfigT) -> int:
        return stage_bytes(problem, tile_of(config), config.tile_k)

    def emit(self, arguments: Arguments[Gemm], config: PackedConfigT, chip: Chip) -> None:
        if not arguments.problem.reordered_k:
            self.emit_kernel(arguments, config, chip)
            return
        scheduler_for = functools.partial(self.static_scheduler, persistent=False)
        with reordered(arguments, scheduler_for, pdl=config.dependent_launch) as inner:
            self.emit_kernel(inner, config, chip)

    def kernel_count(self, problem: Gemm, config: PackedConfigT) -> int:
        return 1 + problem.reordered_k

    def estimate(self, problem: Gemm, config: PackedConfigT, chip: Chip) -> float:
        copy = reordering_seconds(model_of(problem, chip)) if problem.reordered_k else 0
        return copy + super().estimate(problem, config, chip)

    def candidates(self, problem: Gemm, chip: Chip) -> Iterator[PackedConfigT]:
        return self.configs(problem, chip) if isinstance(problem.b.format, self.format_type) else iter(())

    def objections(self, problem: Gemm, config: PackedConfigT, chip: Chip) -> Iterator[str]:
        if not isinstance(problem.b.format, self.format_type):
            yield OutOfScope(f"it is for other weights from tirx_cuda.repack, and b_dtype is {problem.b_dtype}")
        if config.tile_k not in self.depths:
            yield f"tile_k is {config.tile_k}, but it must be one of {', '.join(map(str, self.depths))}"
        if config.tile_m % (step := 16 if self.is_persistent(config) else 8) or config.tile_m > 256:
            yield f"tile_m is {config.tile_m}, but here it must be a multiple of {step}, up to 256"
        if config.split_k > 8:
            yield f"split_k is {config.split_k}, but a cluster has at most 8 CTAs"
        if config.stages < 2:
            yield "stages is 1, but one is filled while another is read"
        yield from objections_to_reordering(problem, chip)
        yield from self.objections_to_kernel(in_order(problem), config, chip)
        each, sums = self.stage_bytes(problem, config), partial_bytes(problem, tile_of(config))
        if (config.split_k > 1 or self.always_reduces) and sums > config.stages * each:
            yield f"the partial sums take {sums} bytes, but the stages, which they reuse, have {config.stages} x {each}"

    def scheduler(self, cta: Cta, arguments: Arguments[Gemm], config: PackedConfigT) -> StaticScheduler:
        band = ceil_div(BAND_ROWS, config.tile_m)
        raster = SplitRasterization(arguments, tile_of(config), config.tile_k, band, parts=cta.cluster)
        return self.static_scheduler(cta, raster, persistent=self.is_persistent(config))

    def start_dependent(self, stages: Stages, scheduler: StaticScheduler, config: PackedConfigT, warp: int) -> None:
        """The weights do not depend on the kernel before, so `warp` brings the first of them into L2 meanwhile."""
        if config.dependent_launch:
            stages.cta.pdl_launch_dependents()
            if self.has_one_row_of_tiles(stages.arguments.problem, config.tile_m):
                self.prefetch_first_weights(stages, scheduler.raster, warp)
            stages.cta.pdl_wait()

    def producer(self, stages: Stages, scheduler: TileScheduler) -> None:
        """The role of one warp."""
        with when(nvvm.elect_sync()):
            producer = stages.pipeline.producer()
            for work in scheduler.tiles(whole_warp=False, is_producer=True):
                for step in serial(work.steps):
                    stages.load(producer, work, step)
                    producer.advance()

    def with_stages(
        self, problem: Gemm, chip: Chip, config: PackedConfigT, other_bytes: int, most: int = 8
    ) -> Iterator[PackedConfigT]:
        """Candidates whose stages fill half of an SM's shared memory, and all of it."""
        each = self.stage_bytes(problem, config) + BARRIER_BYTES
        budgets = (chip.shared_bytes // share - other_bytes - _RESERVED_BYTES for share in (2, 1))
        counts = dict.fromkeys(min(most, budget // each) for budget in budgets)
        return (replace(config, stages=stages) for stages in counts if stages >= 3)

    def with_stages_and_splits(
        self, problem: Gemm, chip: Chip, config: PackedConfigT, other_bytes: int
    ) -> Iterator[PackedConfigT]:
        """K is split only where tiles are few."""
        splits = _SPLITS if model_of(problem, chip).tiles(*tile_of(config)) < 2 * chip.sms else (1,)
        for staged, split_k in itertools.product(self.with_stages(problem, chip, config, other_bytes), splits):
            yield replace(staged, split_k=split_k)

    def packed_effort(
        self, model: Model, config: PackedConfigT, resident: int, step: Callable[[int], float], overlaps: bool = False
    ) -> Effort:
        """`resident` CTAs fit an SM, and `step(together)` is a step while so many share each.

        If the kernel `overlaps`, one tile's epilogue runs beside the next one's mainloop.
        """
        problem, tile, tiles = model.problem, tile_of(config), model.tiles(*tile_of(config))
        weights = sum(BlockShape.of(each, tile[1], 256).size for each in weight_operands(problem.weights)) / 256
        across = ceil_div(model.sizes.n, tile[1])
        loaded = model.sizes.k * (tiles * weights + model.sizes.batch * model.sizes.m * problem.a.size * across)
        if not self.is_persistent(config):
            return split_effort(model, config, resident, step)._replace(loaded_bytes=loaded)
        each_sm = ceil_div(tiles, model.chip.sms)
        together = min(each_sm, resident)
        loop = step(together) * ceil_div(model.sizes.k, config.tile_k)
        epilogue = model.epilogue_cycles(min(tile[0], model.sizes.m) * tile[1], 2)
        between = max(0, epilogue - loop) if overlaps else epilogue
        cycles = each_sm * loop + (ceil_div(each_sm, together) - 1) * between
        return Effort(cycles, epilogue, tiles * math.prod(tile), loaded, tiles / (model.chip.sms * together))


def heights_for(problem: Gemm, most: int = 256) -> list[int]:
    """The values of `tile_m` that are worth a look. Groups are uneven, so some have twice the average."""
    rows = min(most, sizes_of(problem).m * (2 if problem.grouping else 1))
    fitting = max(16, next(size for size in _HEIGHTS if size >= rows))
    return [size for size in _HEIGHTS if rows // 4 <= size <= fitting]


def resident_ctas(chip: Chip, shared_bytes: int, threads: int, registers: int) -> int:
    """How many fit an SM. With two, under PDL the next kernel's CTA can start while this one's still runs."""
    by_memory = (chip.shared_bytes + _RESERVED_BYTES) // (shared_bytes + _RESERVED_BYTES)
    fitting = (count for count in (2, 3) if count <= by_memory and registers <= registers_at_launch(threads, count))
    return max(fitting, default=1)


def tile_of(config: PackedConfig) -> tuple[int, int]:
    return config.tile_m, config.tile_n
