"""Blackwell's persistent GEMM on routed groups: with the rows of A sorted already, or gathered."""

from collections.abc import Iterator

from ...backend.chips import Chip
from ...nvgpu import Cta, TensorMemory, TmemPipeline
from ...nvgpu.statements import nvvm, when
from ...nvvm.tensor_core.tcgen05 import LANES
from ..core.arguments import Arguments
from ..gemm.problem import Gemm
from ..gemm.sm100.persistent import BlackwellConfig, BlackwellTemplate, _accumulators, _chunk
from ..gemm.sm100.tcgen05 import FIRST_GATHERER, LOAD_WARP, MMA_WARP, MainloopShape, Tcgen05Mma
from ..gemm.stages import default_depth
from .gather import RowGather, WeightLoader
from .routed import RoutedTemplate

_GATHER_WARPS = 4


class _GatheringShape(MainloopShape):
    @property
    def gatherers(self) -> int:
        return 1 + _GATHER_WARPS


class BlackwellRouted(RoutedTemplate[BlackwellConfig], BlackwellTemplate):
    def span(self, config: BlackwellConfig) -> int:
        return config.tile_m


class BlackwellGathered(BlackwellRouted):
    loader = WeightLoader

    def emit(self, arguments: Arguments[Gemm], config: BlackwellConfig, chip: Chip) -> None:
        problem, ctas = arguments.problem, config.tile_m // LANES
        shape = _GatheringShape(problem, (LANES, config.tile_n), default_depth(problem), config.stages, pair=ctas > 1)
        count, overlap = _accumulators(shape)

        cta = Cta(shape.threads, cluster=ctas)
        memory = TensorMemory(cta, pair=shape.pair)
        accumulators = TmemPipeline(memory, count, shape.sum_columns, overlap=overlap)
        mma = Tcgen05Mma(memory, arguments, shape, loader=self.loader)
        gather = RowGather(mma.stages, FIRST_GATHERER, _GATHER_WARPS)
        store = self.store(cta, arguments, 4, _chunk(shape), tma=True)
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
            with when(cta.warp >= FIRST_GATHERER):
                gather.run(scheduler)
            with when(cta.warp < LOAD_WARP):
                self.epilogue_warp(mma, accumulators, scheduler, store)

    def objections(self, problem: Gemm, config: BlackwellConfig, chip: Chip) -> Iterator[str]:
        if config.tile_k is not None:
            yield "the gather takes no tile_k"
        yield from super().objections(problem, config, chip)
