"""Blackwell's main GEMM: persistent and warp-specialized, on single CTAs or on pairs.

One thread loads, one issues the MMAs, and four epilogue warps empty one TMEM accumulator while the next one fills.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ....backend.chips import Chip
from ....nvgpu import Cta, Fragment, TensorMemory, TmemPipeline
from ....nvgpu.sm100.tmem import OVERLAP
from ....nvgpu.statements import ceil_div, nvvm, serial, when
from ....nvvm.tensor_core.tcgen05 import COLUMNS, LANES
from ...core.arguments import Arguments
from ...core.checks import require_plain_fields
from ..cost import Effort, Model
from ..fused_epilogue import FusedEpilogue, PairedEpilogue
from ..problem import Gemm
from ..stages import Stages, default_depth
from ..stores import StagedStore, staging_bytes
from ..template import GemmTemplate
from ..tile_schedulers import ClcScheduler, TileScheduler, WorkTile
from .tcgen05 import FIRST_GATHERER, LOAD_WARP, MMA_WARP, MainloopShape, Tcgen05Mma

_PADDING_BYTES = 4096  # between the buffers, and the barriers of the accumulators and of the CLC queue
_CHUNK = 64  # columns of sums
_STAGES, _STAGES_BYTES = 5, 160 << 10  # small stages come in greater number, to have as much in flight


@dataclass(frozen=True, kw_only=True)
class BlackwellConfig:
    tile_m: int = 256  # 128 for one CTA, or 256 for a pair that shares each MMA
    tile_n: int = 256
    tile_k: int | None = None  # 128 bytes
    stages: int = 5
    band: int = 8  # of the rasterization
    launch_control: bool = False  # CLC: the chip hands out the tiles, which helps where other work holds some SMs
    dependent_launch: bool = True  # PDL

    def __post_init__(self) -> None:
        require_plain_fields(self)


class BlackwellTemplate(GemmTemplate[BlackwellConfig]):
    config_type = BlackwellConfig
    epilogue: type[FusedEpilogue] = PairedEpilogue
    shape_type = MainloopShape
    least_chunk = 1  # for a store that needs so many columns at once

    def runs_on(self, chip: Chip) -> bool:
        return chip.has_tcgen05

    def emit(self, arguments: Arguments[Gemm], config: BlackwellConfig, chip: Chip) -> None:
        shape, ctas = self.shape(arguments.problem, config), config.tile_m // LANES
        count, overlap = self.accumulators(shape)

        cta = Cta(shape.threads, cluster=ctas)
        memory = TensorMemory(cta, pair=shape.pair)
        accumulators = TmemPipeline(memory, count, shape.sum_columns, overlap=overlap)
        once = self.has_one_row_of_tiles(arguments.problem, config.tile_m)
        mma = Tcgen05Mma(memory, arguments, shape, loader=self.loader, b_is_read_once=once)
        store = self.store(cta, arguments, 4, self.chunk(shape.problem, shape.columns), tma=True)
        raster = self.rasterization(arguments, shape.tile, shape.depth, config.band, (ctas, 1))
        warps = ctas * (shape.threads // 32 - 1) + 1  # all walk the tiles, except the second CTA's MMA warp
        scheduler = ClcScheduler(cta, raster, warps) if config.launch_control else self.static_scheduler(cta, raster)

        with scheduler.around_launch(), cta.launch(scheduler.clusters * ctas), memory.allocated():
            if config.dependent_launch:
                cta.pdl_launch_dependents()
                if once:
                    self.prefetch_first_weights(mma.stages, raster, LOAD_WARP)
                cta.pdl_wait()
            with when(cta.warp == LOAD_WARP), when(nvvm.elect_sync()):
                self.producer(mma.stages, scheduler)
            with when(cta.warp == MMA_WARP), when(cta.rank == 0), when(nvvm.elect_sync()):
                self.mainloop(mma, accumulators, scheduler)
            if shape.helpers:
                with when(cta.warp >= FIRST_GATHERER):
                    self.helper_warps(mma, scheduler)
            with when(cta.warp < LOAD_WARP):
                self.epilogue_warp(mma, accumulators, scheduler, store)

    def producer(self, stages: Stages, scheduler: TileScheduler) -> None:
        producer = stages.pipeline.producer()
        for work in scheduler.tiles(whole_warp=False, is_producer=True):
            for step in serial(work.steps):
                stages.load(producer, work, step)
                producer.advance()

    def helper_warps(self, mma: Tcgen05Mma, scheduler: TileScheduler) -> None:
        """They fill what TMA cannot of each stage."""
        producer = mma.stages.pipeline.producer()
        for work in scheduler.tiles():
            mma.gather_scales(producer, work)

    def mainloop(self, mma: Tcgen05Mma, accumulators: TmemPipeline, scheduler: TileScheduler) -> None:
        """This thread consumes the stages, and produces the accumulators."""
        consumer, producer = mma.stages.pipeline.consumer(), accumulators.producer()
        for work in scheduler.tiles(whole_warp=False):
            with producer.next() as address:
                for step in serial(work.steps):
                    mma.issue(consumer, address, work, step)
                    consumer.advance()

    def epilogue_warp(
        self, mma: Tcgen05Mma, accumulators: TmemPipeline, scheduler: TileScheduler, store: StagedStore
    ) -> None:
        """It takes a chunk of columns at a time, and frees the accumulator when the last is in registers."""
        consumer, columns = accumulators.consumer(), mma.shape.columns
        chunk = self.chunk(mma.shape.problem, columns)
        # A wide chunk leaves registers for only 16 of the warp's rows.
        halves = [range(2)] if chunk * len(mma.shape.problem.weights) <= _CHUNK else [range(1), range(1, 2)]
        store.start()
        for work in scheduler.tiles():
            products = mma.accumulators_at(consumer.wait())
            for index in serial(columns // chunk):
                column = consumer.column(index * chunk)
                for blocks in halves:
                    sums, own = [each.load(column, chunk, blocks) for each in products], work.moved(columns=column)
                    if blocks.stop == 2:
                        consumer.loaded((index + 1) * chunk, of=columns)
                    finish = functools.partial(self.finish_chunk, mma.stages.arguments, sums, own, store)
                    scheduler.deliver(work, sums, (0, column), finish)
        store.finish()

    def finish_chunk(self, arguments: Arguments[Gemm], sums: list[Fragment], own: WorkTile, store: StagedStore) -> None:
        store.store(self.epilogue(arguments, own).fragment(sums), own)

    def shape(self, problem: Gemm, config: BlackwellConfig) -> MainloopShape:
        depth = config.tile_k or default_depth(problem)
        return self.shape_type(problem, (LANES, config.tile_n), depth, config.stages, pair=config.tile_m > LANES)

    def fitting_stages(self, problem: Gemm, config: BlackwellConfig, chip: Chip) -> int:
        shape = self.shape(problem, config)
        return (chip.shared_bytes - self._other_bytes(shape)) // shape.stage_bytes

    def accumulators(self, shape: MainloopShape) -> tuple[int, bool]:
        """How many fit beside the scales, and whether they must overlap for that."""
        missing = 2 * shape.sum_columns + shape.scale_columns - COLUMNS
        if missing <= 0:
            return 2, False
        can_overlap = missing <= OVERLAP and shape.sum_columns == shape.columns and shape.columns % OVERLAP == 0
        return (2, True) if can_overlap else (1, False)

    def chunk(self, problem: Gemm, columns: int) -> int:
        """The columns that the epilogue has in registers at a time."""
        return math.gcd(columns, max(_CHUNK // len(problem.weights), self.least_chunk))

    def _other_bytes(self, shape: MainloopShape) -> int:
        return staging_bytes(shape.problem, 4, self.chunk(shape.problem, shape.columns), tma=True) + _PADDING_BYTES

    def objections(self, problem: Gemm, config: BlackwellConfig, chip: Chip) -> Iterator[str]:
        shape = self.shape(problem, config)
        yield from shape.objections(chip)
        if config.tile_m not in (LANES, 2 * LANES) or config.tile_m > LANES * chip.sms:
            yield f"tile_m is {config.tile_m}, but it must be 128 for one CTA, or 256 for a pair on two SMs"
        if config.launch_control and problem.grouping:
            yield "launch control needs the number of tiles on the host, and group sizes are on the device"
        if shape.sum_columns + shape.scale_columns > COLUMNS:
            yield f"sums and scales need {shape.sum_columns} + {shape.scale_columns} columns of TMEM, of {COLUMNS}"
        if self.accumulators(shape)[1] and self.least_chunk > OVERLAP:
            yield f"the accumulators overlap, so the epilogue must take {OVERLAP} columns first"
        each, rest = shape.stage_bytes, self._other_bytes(shape)
        if (total := config.stages * each + rest) > chip.shared_bytes:
            yield f"it needs {config.stages} x {each} + {rest} = {total} bytes of shared memory, of {chip.shared_bytes}"

    def candidates(self, problem: Gemm, chip: Chip) -> Iterator[BlackwellConfig]:
        line, b = default_depth(problem), problem.b
        widths = range(256 // len(problem.weights), 31, -64 if problem.scaling else -32)
        for tile_m, tile_n, launch_control in itertools.product((256, 128), widths, (False, True)):
            if not b.is_k_major and tile_n * LANES // tile_m * b.size % 64:
                continue  # it would take a copy for each 32 bytes
            # A narrow tile has little work in a line of K, so it takes two for each pair of barriers.
            tile_k = 2 * line if tile_n * len(problem.weights) <= 64 and line <= 128 and tile_m == 256 else None
            config = self.config_type(
                tile_m=tile_m, tile_n=tile_n, tile_k=tile_k, band=2048 // tile_m, launch_control=launch_control
            )
            shape, fitting = self.shape(problem, config), self.fitting_stages(problem, config, chip)
            yield replace(config, stages=max(1, min(fitting, max(_STAGES, _STAGES_BYTES // shape.stage_bytes))))

    def loop_cycles(self, model: Model, config: BlackwellConfig) -> float:
        """The mainloop of one tile."""
        shape = self.shape(model.problem, config)
        return shape.step_cycles(model) * int(ceil_div(model.sizes.k, shape.depth))

    def effort(self, model: Model, config: BlackwellConfig) -> Effort:
        shape, constants, tile = self.shape(model.problem, config), model.constants, (config.tile_m, config.tile_n)
        tiles = model.tiles(*tile)
        waves = tiles / max(1, model.chip.sms // (1 + shape.pair))
        loop = self.loop_cycles(model, config)
        epilogue, (count, overlap) = model.epilogue_cycles(LANES * config.tile_n), self.accumulators(shape)
        each = loop + epilogue if count == 1 else model.overlapped(loop + constants.shared_columns * overlap, epilogue)
        cycles = loop + (math.ceil(waves) - 1) * each
        ending = (
            epilogue + constants.cluster_start * shape.pair + waves * constants.launch_control * config.launch_control
        )
        return Effort(cycles, ending, tiles * math.prod(tile), model.loaded_bytes(*tile), waves)
