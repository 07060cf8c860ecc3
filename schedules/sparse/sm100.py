"""Blackwell's GEMM for sparse weights, on single CTAs or on pairs. The metadata goes to TMEM with each stage."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from ...backend.chips import Chip
from ...nvgpu import Cta, TensorMemory, TmemPipeline
from ...nvgpu.sm100.sparse import BLOCK_COLUMNS, BLOCK_DEPTH, SparseMetadata
from ...nvgpu.sm100.tmem import OVERLAP
from ...nvgpu.statements import nvvm, serial, when
from ...nvvm.tensor_core.tcgen05 import COLUMNS, LANES
from ..core.arguments import Arguments
from ..core.checks import require_plain_fields
from ..gemm.cost import SHARED_RATE, Effort, Model
from ..gemm.packed.template import heights_for
from ..gemm.partial_sums import PartialSums
from ..gemm.problem import Gemm
from ..gemm.sm100.tcgen05 import LOAD_WARP, MMA_WARP
from ..gemm.sm100.transposed import WARP_COLUMNS, products_at, transposed_epilogue_warp
from ..gemm.stores import staging_bytes
from ..gemm.tile_schedulers import TileScheduler
from .template import SparseStages, SparseTemplate, element_of

_PADDING_BYTES = 3072


@dataclass(frozen=True, kw_only=True)
class BlackwellSparseConfig:
    tile_m: int = 256
    tile_n: int = 256  # 128 for one CTA, or 256 for a pair that shares each MMA
    tile_k: int = 128
    stages: int = 4
    split_k: int = 1
    dependent_launch: bool = True  # PDL

    def __post_init__(self) -> None:
        require_plain_fields(self)


class BlackwellSparseTemplate(SparseTemplate[BlackwellSparseConfig]):
    config_type = BlackwellSparseConfig
    depths = (128, 256)

    def runs_on(self, chip: Chip) -> bool:
        return chip.has_tcgen05

    def sharers(self, config: BlackwellSparseConfig) -> int:
        return max(1, config.tile_n // LANES)

    def own_tile(self, config: BlackwellSparseConfig) -> tuple[int, int]:
        return config.tile_m, LANES

    def loaded_tile(self, config: BlackwellSparseConfig) -> tuple[int, int]:
        return config.tile_m // self.sharers(config), LANES

    def emit_kernel(self, arguments: Arguments[Gemm], config: BlackwellSparseConfig, chip: Chip) -> None:
        problem, pair, tile = arguments.problem, self.sharers(config) == 2, self.own_tile(config)
        count, overlap = _accumulators(problem, config)

        cta = Cta(32 * (MMA_WARP + 1), cluster=2 if pair else config.split_k)
        memory = TensorMemory(cta, pair=pair)
        accumulators = TmemPipeline(memory, count, len(problem.weights) * config.tile_m, overlap=overlap)
        metadata = [SparseMetadata(memory, config.tile_k) for _ in problem.weights]
        once = self.has_one_row_of_tiles(problem, config.tile_m)
        stages = SparseStages(
            cta, arguments, tile, config.tile_k, config.stages, consumers=1, pair=pair, b_is_read_once=once
        )
        store = self.store(cta, arguments, 4, WARP_COLUMNS, tma=True) if config.split_k == 1 else None
        partial_sums = PartialSums(cta, arguments, tile, stages.a.tiles[0].address, True, self.epilogue)
        scheduler = self.scheduler(cta, arguments, config)

        with cta.launch(scheduler.clusters * cta.cluster):
            with memory.allocated():
                self.start_dependent(stages, scheduler, config, LOAD_WARP)
                with when(cta.warp == LOAD_WARP):
                    self.producer(stages, scheduler)
                with when(cta.warp == MMA_WARP), when(not pair or cta.rank == 0), when(nvvm.elect_sync()):
                    self.mainloop(stages, metadata, accumulators, scheduler)
                with when(cta.warp < LOAD_WARP):
                    transposed_epilogue_warp(arguments, accumulators, scheduler, store or partial_sums)
            if not store:
                cta.sync_shared()
                for work in scheduler.tiles():
                    partial_sums.add_and_store(work)

    def mainloop(
        self, stages: SparseStages, metadata: list[SparseMetadata], accumulators: TmemPipeline, scheduler: TileScheduler
    ) -> None:
        problem, memory = stages.arguments.problem, accumulators.memory
        consumer, producer = stages.pipeline.consumer(), accumulators.producer()
        for work in scheduler.tiles(whole_warp=False):
            with producer.next() as address:
                products = products_at(memory, address, problem, accumulators.columns // len(problem.weights))
                for step in serial(work.steps):
                    memory.wait_for(consumer)
                    stage = consumer.stage
                    for sums, own, kept, places in zip(
                        products, metadata, stages.weights, stages.metadata, strict=True
                    ):
                        own.copy_from(places.address_of(stage, 0, 0))
                        own.multiply(
                            sums, kept.tile(stage), element_of(problem), stages.a.tile(stage).T, accumulate=step > 0
                        )
                    memory.signal(stages.pipeline.empty[stage])
                    consumer.advance()

    def objections_to_kernel(self, problem: Gemm, config: BlackwellSparseConfig, chip: Chip) -> Iterator[str]:
        if not chip.has_tcgen05:
            yield f"tcgen05 exists only on sm_100a, sm_103a and sm_110a, and the target is {chip.arch}"
        if problem.sum_dtype == "int32" and not chip.has_tcgen05_int8:
            yield f"{chip.arch} has no tcgen05.mma for 8-bit integers"
        if config.tile_n not in (LANES, 2 * LANES) or config.tile_m % (16 * self.sharers(config)):
            yield f"the tile is {config.tile_m} x {config.tile_n}, but it must be 16 i x 128, or 32 i x 256 for a pair"
        if len(problem.weights) * config.tile_m + _metadata_columns(problem, config) > COLUMNS:
            yield f"its sums and metadata need more than the {COLUMNS} columns of TMEM"
        yield from self.objections_to_stages(problem, config, chip, _other_bytes(problem))

    def configs(self, problem: Gemm, chip: Chip) -> Iterator[BlackwellSparseConfig]:
        for tile_m, tile_n in itertools.product(heights_for(problem), (LANES, 2 * LANES)):
            if tile_m % (tile_n // 8) == 0:
                config = self.config_type(tile_m=tile_m, tile_n=tile_n, tile_k=256 // problem.a.size)
                yield from self.with_stages_and_splits(problem, chip, config, _other_bytes(problem))

    def effort(self, model: Model, config: BlackwellSparseConfig) -> Effort:
        problem, constants = model.problem, model.constants
        count = model.products * config.tile_k * problem.a.size // 64  # of MMAs
        tensor = LANES * config.tile_m * 32 / problem.a.size / model.multiplies_per_cycle
        read = (LANES + 2 * self.loaded_tile(config)[0]) * 32 / SHARED_RATE
        busy = (
            count * max(tensor, read)
            + constants.scale_tile * _metadata_columns(problem, config)
            + constants.stage_barriers
        )

        def step(together: int) -> float:
            return model.step_cycles((busy,), self.stage_bytes(problem, config), config.stages, together)

        return self.sparse_effort(model, config, step, overlaps=_accumulators(problem, config)[0] == 2)


def _metadata_columns(problem: Gemm, config: BlackwellSparseConfig) -> int:
    return len(problem.weights) * config.tile_k // BLOCK_DEPTH * BLOCK_COLUMNS


def _accumulators(problem: Gemm, config: BlackwellSparseConfig) -> tuple[int, bool]:
    """How many fit beside the metadata, and whether they must overlap for that."""
    if config.split_k > 1:
        return 1, False
    if 2 * len(problem.weights) * config.tile_m + _metadata_columns(problem, config) <= COLUMNS:
        return 2, False
    return (2, True) if len(problem.weights) == 1 and config.tile_m % OVERLAP == 0 else (1, False)


def _other_bytes(problem: Gemm) -> int:
    return staging_bytes(problem, 4, WARP_COLUMNS, tma=True) + _PADDING_BYTES
