"""Blackwell's split-K GEMM, for few rows or few tiles: a load thread, an MMA thread, and four warps that read TMEM."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

from ....backend.chips import Chip
from ....nvgpu import Cta, TensorMemory, TmemPipeline
from ....nvgpu.statements import Expr, ceil_div, nvvm, serial, when
from ....nvvm.tensor_core.tcgen05 import COLUMNS, LANES
from ...core.arguments import Arguments
from ...core.checks import require_plain_fields
from ..cost import Effort, Model
from ..problem import Gemm
from ..split_k import SplitKTemplate, split_effort
from ..stages import Stages, default_depth
from ..tile_schedulers import WorkTile
from .tcgen05 import FIRST_GATHERER, LOAD_WARP, MMA_WARP, MainloopShape, Tcgen05Mma

_PADDING_BYTES = 3072  # between the buffers
_MOST_COLUMNS = 256  # the epilogue holds 16 rows of them in registers


@dataclass(frozen=True, kw_only=True)
class BlackwellSplitConfig:
    tile_m: int = 16
    tile_n: int = 128
    tile_k: int | None = None  # 128 bytes
    stages: int = 5
    split_k: int = 4
    swap: bool = True  # B takes the MMA's 128 rows, so that tile_m can go down to 16
    dependent_launch: bool = True  # PDL

    def __post_init__(self) -> None:
        require_plain_fields(self)


class BlackwellSplitKTemplate(SplitKTemplate[BlackwellSplitConfig]):
    config_type = BlackwellSplitConfig

    def runs_on(self, chip: Chip) -> bool:
        return chip.has_tcgen05

    def emit(self, arguments: Arguments[Gemm], config: BlackwellSplitConfig, chip: Chip) -> None:
        shape, once = _shape(arguments.problem, config), self.reads_b_once(arguments.problem, config)

        cta = Cta(shape.threads, cluster=config.split_k)
        memory = TensorMemory(cta)
        accumulator = TmemPipeline(memory, 1, shape.sum_columns)
        mma = Tcgen05Mma(memory, arguments, shape, loader=self.loader, b_is_read_once=once)
        scheduler, partial_sums = self.scheduler_and_sums(cta, mma.stages, config)

        with cta.launch(scheduler.clusters * cta.cluster):
            (work,) = scheduler.tiles()
            with when(cta.warp == LOAD_WARP), when(nvvm.elect_sync()):
                mma.stages.prefetch_weights(work)
            with memory.allocated():
                if config.dependent_launch:
                    cta.pdl_launch_dependents()
                    cta.pdl_wait()
                with when(cta.warp == LOAD_WARP), when(nvvm.elect_sync()):
                    self.producer(mma.stages, work)
                with when(cta.warp == MMA_WARP), when(nvvm.elect_sync()), accumulator.producer().next() as address:
                    self.mainloop(mma, address, work)
                if shape.gatherers:
                    with when(cta.warp >= FIRST_GATHERER):
                        mma.gather_scales(mma.stages.pipeline.producer(), work)
                with when(cta.warp < LOAD_WARP):
                    # Once the accumulator is full, no MMA still reads the stages, which the sums overwrite.
                    products = mma.accumulators_at(accumulator.consumer().wait())
                    for block in range(2):
                        sums = [each.load(0, shape.columns, range(block, block + 1)) for each in products]
                        partial_sums.write(sums, 0)
            cta.sync_shared()
            partial_sums.add_and_store(work)

    def producer(self, stages: Stages, work: WorkTile) -> None:
        producer = stages.pipeline.producer()
        for step in serial(work.steps):
            stages.load(producer, work, step)
            producer.advance()

    def mainloop(self, mma: Tcgen05Mma, address: Expr, work: WorkTile) -> None:
        consumer = mma.stages.pipeline.consumer()
        for step in serial(work.steps):
            mma.issue(consumer, address, work, step)
            consumer.advance()

    def objections_to_mainloop(self, problem: Gemm, config: BlackwellSplitConfig, chip: Chip) -> Iterator[str]:
        shape = _shape(problem, config)
        name, rows = ("tile_n", config.tile_n) if config.swap else ("tile_m", config.tile_m)
        yield from shape.objections(chip)
        if rows != LANES:
            yield f"{name} is {rows}, but with swap={config.swap} it is the MMA's rows, and must be {LANES}"
        if shape.sum_columns > _MOST_COLUMNS:
            yield f"the sums have {shape.sum_columns} columns, but the registers hold {_MOST_COLUMNS}"
        if (total := _shared_bytes(shape)) > (limit := chip.shared_bytes):
            yield f"{config.stages} stages of {shape.stage_bytes} need {total} bytes of shared memory, of {limit}"

    def candidates(self, problem: Gemm, chip: Chip) -> Iterator[BlackwellSplitConfig]:
        fitting = next((size for size in (16, 32, 48, 64, 96) if size >= (problem.m or 128)), 128)
        # Block scales go by TMA only in steps of 64 rows, and a transposed A may need 32.
        heights = sorted({fitting, ceil_div(fitting, 32) * 32, 64})
        shapes = [(tile_m, LANES, True) for tile_m in heights if tile_m < LANES]
        shapes += [(LANES, tile_n, False) for tile_n in (64, 128, 256) if fitting > 32]
        for tile_m, tile_n, swap in shapes:
            config = self.config_type(tile_m=tile_m, tile_n=tile_n, swap=swap)
            # Within the smaller budget, PDL can start the next kernel's CTA while this one's still runs.
            yield from self.with_stages_and_splits(config, _shape(problem, config).stage_bytes, (108 << 10, 216 << 10))

    def effort(self, model: Model, config: BlackwellSplitConfig) -> Effort:
        shape = _shape(model.problem, config)
        resident = min(
            model.chip.shared_bytes // _shared_bytes(shape), COLUMNS // (shape.sum_columns + shape.scale_columns)
        )
        return split_effort(model, config, resident, functools.partial(shape.step_cycles, model))


def _shape(problem: Gemm, config: BlackwellSplitConfig) -> MainloopShape:
    depth = config.tile_k or default_depth(problem)
    return MainloopShape(problem, (config.tile_m, config.tile_n), depth, config.stages, swap=config.swap)


def _shared_bytes(shape: MainloopShape) -> int:
    return shape.stages * shape.stage_bytes + _PADDING_BYTES
