"""Blackwell's GEMM for float8 with float32 block scales, such as DeepSeek's.

The tensor cores apply only MX and NVFP4 scales. So each stage's product goes into an accumulator of its own, and the
epilogue warps scale it and add it to their registers.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ....backend.chips import Chip
from ....nvgpu import Fragment, TmemPipeline
from ....nvgpu.statements import ceil_div, serial
from ....nvvm.tensor_core.tcgen05 import COLUMNS
from ...core.registry import remembered
from ...core.template import OutOfScope
from ..block_scales import BlockScales, GlobalScales
from ..cost import Effort, Model
from ..problem import Gemm
from ..stores import StagedStore
from ..tile_schedulers import TileScheduler
from .persistent import BlackwellConfig, BlackwellTemplate
from .tcgen05 import MainloopShape, Tcgen05Mma

_DEPTH, _MOST_SUMS, _MOST_ACCUMULATORS = 128, 128, 4
_PER_STEP, _PER_COLUMN = 200, 1.6  # fitted to the profiler: an epilogue warp's cycles


@dataclass(frozen=True, kw_only=True)
class BlackwellPromotedConfig(BlackwellConfig):
    tile_n: int = 128


class BlackwellPromotedTemplate(BlackwellTemplate):
    config_type = BlackwellPromotedConfig

    def accumulators(self, shape: MainloopShape) -> tuple[int, bool]:
        return min(_MOST_ACCUMULATORS, COLUMNS // shape.sum_columns), False

    def chunk(self, problem: Gemm, columns: int) -> int:
        return columns

    def mainloop(self, mma: Tcgen05Mma, accumulators: TmemPipeline, scheduler: TileScheduler) -> None:
        consumer, producer = mma.stages.pipeline.consumer(), accumulators.producer()
        for work in scheduler.tiles(whole_warp=False):
            for _ in serial(work.steps):
                with producer.next() as address:
                    mma.issue(consumer, address, work, 0)
                consumer.advance()

    def epilogue_warp(
        self, mma: Tcgen05Mma, accumulators: TmemPipeline, scheduler: TileScheduler, store: StagedStore
    ) -> None:
        cta, arguments, columns = mma.stages.cta, mma.stages.arguments, mma.shape.columns
        consumer, problem = accumulators.consumer(), arguments.problem
        store.start()
        for work in scheduler.tiles():
            totals = [
                Fragment(None, 2, columns, cta.lane, 32 * cta.warp, 16).like("float32", "totals")
                for _ in problem.weights
            ]
            scales = [
                BlockScales(GlobalScales(arguments, work), 0, problem.a, b, total, range(1), columns)
                for b, total in zip(problem.weights, totals, strict=True)
            ]
            for total, each in zip(totals, scales, strict=True):
                total.fill(0)
                each.fetch(0)
            for step in serial(work.steps):
                factors = [[each.factors(0, block, 0) for each in scales] for block in range(2)]
                for each in scales:
                    each.fetch((step + 1) * _DEPTH)
                products = mma.accumulators_at(consumer.wait())
                for block in range(2):
                    sums = [each.load(0, columns, range(block, block + 1)) for each in products]
                    if block:
                        consumer.loaded(columns, of=columns)
                    for each, own, factor in zip(scales, sums, factors[block], strict=True):
                        each.add(own, factor, step * _DEPTH, block, 0)
            self.finish_chunk(arguments, totals, work, store)
        store.finish()

    def objections(self, problem: Gemm, config: BlackwellConfig, chip: Chip) -> Iterator[str]:
        if not _has_float32_blocks(problem):
            yield OutOfScope("it is for float8 with scales of 1x128 or 128x128")
        if (
            config.tile_k not in (None, _DEPTH)
            or _DEPTH % config.tile_n
            or config.tile_n * len(problem.weights) > _MOST_SUMS
        ):
            yield f"tile_k must be {_DEPTH}, and tile_n must divide {_MOST_SUMS // len(problem.weights)}"
        yield from super().objections(_unscaled(problem), config, chip)

    def candidates(self, problem: Gemm, chip: Chip) -> Iterator[BlackwellConfig]:
        for config in super().candidates(problem, chip) if _has_float32_blocks(problem) else ():
            if _DEPTH % config.tile_n == 0 and config.tile_k is None:
                yield config

    def effort(self, model: Model, config: BlackwellConfig) -> Effort:
        """The warps that promote also store, so no tile's epilogue is hidden."""
        effort = super().effort(model, config)
        return effort._replace(cycles=effort.cycles + (math.ceil(effort.waves) - 1) * effort.ending)

    def loop_cycles(self, model: Model, config: BlackwellConfig) -> float:
        promotion = (_PER_STEP + _PER_COLUMN * model.products * config.tile_n) * ceil_div(model.sizes.k, _DEPTH)
        return model.overlapped(super().loop_cycles(model, config), promotion)


def _has_float32_blocks(problem: Gemm) -> bool:
    return bool(problem.scale_depth) and not (problem.scaling or problem.b.format.is_weight_only)


@remembered
def _unscaled(problem: Gemm) -> Gemm:
    return replace(problem, a_scale=None, b_scale=None)
