"""Blackwell's persistent GEMM on routed groups: with the rows of A sorted already, or gathered.

A `tile_m` under the MMA's 128 rows swaps the sides, so that the weights take those rows. Small groups then spend
neither the tensor cores nor the stages on padding.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from ...backend.chips import Chip
from ...nvgpu import Cta, TensorMemory, TmemPipeline
from ...nvgpu.statements import ceil_div, nvvm, when
from ...nvvm.tensor_core.tcgen05 import LANES
from ..core.arguments import Arguments
from ..gemm.cost import Effort, Model
from ..gemm.problem import Gemm
from ..gemm.sm100.persistent import BlackwellConfig, BlackwellTemplate
from ..gemm.sm100.tcgen05 import FIRST_GATHERER, LOAD_WARP, MMA_WARP, MainloopShape, Tcgen05Mma
from ..gemm.sm100.transposed import WARP_COLUMNS, transposed_epilogue_warp
from ..gemm.stages import default_depth
from ..gemm.stores import staging_bytes
from .gather import RowGather, WeightLoader
from .routed import RoutedTemplate

_GATHER_WARPS = 4
_LOW_TILES = (16, 32, 64)
_PADDING_BYTES, _MOST_STAGES = 4096, 10


class _GatheringShape(MainloopShape):
    @property
    def gatherers(self) -> int:
        return 1 + _GATHER_WARPS


class BlackwellRouted(RoutedTemplate[BlackwellConfig], BlackwellTemplate):
    gathers = False

    def span(self, config: BlackwellConfig) -> int:
        return config.tile_m

    def emit(self, arguments: Arguments[Gemm], config: BlackwellConfig, chip: Chip) -> None:
        shape = _shape_of(arguments.problem, config)
        shape, ctas = _GatheringShape(**vars(shape)) if self.gathers else shape, 1 + shape.pair
        count, overlap = self.accumulators(shape)

        cta = Cta(shape.threads, cluster=ctas)
        memory = TensorMemory(cta, pair=shape.pair)
        accumulators = TmemPipeline(memory, count, shape.sum_columns, overlap=overlap)
        mma = Tcgen05Mma(memory, arguments, shape, loader=self.loader)
        gather = RowGather(mma.stages, FIRST_GATHERER, _GATHER_WARPS) if self.gathers else None
        store = self.store(
            cta, arguments, 4, WARP_COLUMNS if shape.swap else self.chunk(shape.problem, shape.columns), tma=True
        )
        raster = self.rasterization(arguments, shape.tile, shape.depth, config.band, (ctas, 1))
        scheduler = self.static_scheduler(cta, raster)

        with cta.launch(scheduler.clusters * ctas), memory.allocated():
            if config.dependent_launch:
                cta.pdl_launch_dependents()
                cta.pdl_wait()
            with when(cta.warp == LOAD_WARP), when(nvvm.elect_sync()):
                self.producer(mma.stages, scheduler)
            with when(cta.warp == MMA_WARP), when(cta.rank == 0), when(nvvm.elect_sync()):
                self.mainloop(mma, accumulators, scheduler)
            if gather:
                with when(cta.warp >= FIRST_GATHERER):
                    gather.run(scheduler)
            with when(cta.warp < LOAD_WARP):
                if shape.swap:
                    transposed_epilogue_warp(arguments, accumulators, scheduler, store)
                else:
                    self.epilogue_warp(mma, accumulators, scheduler, store)

    def objections(self, problem: Gemm, config: BlackwellConfig, chip: Chip) -> Iterator[str]:
        shape = _shape_of(problem, config)
        if config.tile_k is not None and self.gathers:
            yield "the gather takes no tile_k"
        if not shape.swap:
            yield from super().objections(problem, config, chip)
            return
        if config.tile_m not in _LOW_TILES or config.tile_n != LANES or config.launch_control:
            yield f"a tile_m under {LANES} must be one of {_LOW_TILES}, with a tile_n of {LANES} and no launch control"
        yield from shape.objections(chip)
        if config.stages > (fitting := _fitting_stages(shape, chip)):
            yield f"stages is {config.stages}, but shared memory holds {fitting}"

    def candidates(self, problem: Gemm, chip: Chip) -> Iterator[BlackwellConfig]:
        yield from super().candidates(problem, chip)
        for tile_m in _LOW_TILES:
            config = self.config_type(tile_m=tile_m, tile_n=LANES, band=2048 // tile_m)
            yield replace(config, stages=min(_MOST_STAGES, _fitting_stages(_shape_of(problem, config), chip)))

    def effort(self, model: Model, config: BlackwellConfig) -> Effort:
        shape = _shape_of(model.problem, config)
        if not shape.swap:
            return super().effort(model, config)
        tiles, outputs = model.tiles(*shape.tile), math.prod(shape.tile)
        waves, epilogue = tiles / model.chip.sms, model.epilogue_cycles(outputs)
        loop = shape.step_cycles(model) * ceil_div(model.sizes.k, shape.depth)
        cycles = loop + (math.ceil(waves) - 1) * model.overlapped(loop, epilogue)
        return Effort(cycles, epilogue, tiles * outputs, model.loaded_bytes(*shape.tile), waves)


class BlackwellGathered(BlackwellRouted):
    gathers, loader = True, WeightLoader


def _shape_of(problem: Gemm, config: BlackwellConfig) -> MainloopShape:
    if config.tile_m >= LANES:
        return BlackwellTemplate().shape(problem, config)
    depth = config.tile_k or default_depth(problem)
    return MainloopShape(problem, (config.tile_m, config.tile_n), depth, config.stages, swap=True)


def _fitting_stages(shape: MainloopShape, chip: Chip) -> int:
    other_bytes = staging_bytes(shape.problem, 4, WARP_COLUMNS, tma=True) + _PADDING_BYTES
    return (chip.shared_bytes - other_bytes) // shape.stage_bytes
