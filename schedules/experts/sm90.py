"""Hopper's persistent GEMM on routed groups: with the rows of A sorted already, or gathered."""

from collections.abc import Iterator

from tvm.tirx.script import builder as T

from ...backend.chips import Chip
from ...nvgpu import Cta, OrderedBarrier, RegisterShares
from ...nvgpu.statements import nvvm, when
from ..core.arguments import Arguments
from ..gemm.problem import Gemm
from ..gemm.sm90.persistent import HopperConfig, HopperTemplate, _joins_weights
from ..gemm.sm90.wgmma import WarpgroupMma
from ..gemm.stages import Stages, default_depth
from .gather import RowGather, WeightLoader
from .routed import RoutedTemplate

_GATHER_WARPS = 2  # the rest of the producer's warpgroup


class HopperRouted(RoutedTemplate[HopperConfig], HopperTemplate):
    def span(self, config: HopperConfig) -> int:
        return config.tile_m * config.cluster_m


class HopperGathered(HopperRouted):
    loader = WeightLoader

    def emit(self, arguments: Arguments[Gemm], config: HopperConfig, chip: Chip) -> None:
        consumers, tile, cluster = config.consumers, (config.tile_m, config.tile_n), (config.cluster_m, 1)
        depth, sharing = default_depth(arguments.problem), 1 if config.pingpong else consumers

        cta = Cta(128 * (consumers + 1), cluster=config.cluster_m)
        stages = Stages(
            cta, arguments, tile, depth, config.stages,
            consumers=4 * sharing, loader=self.loader, cluster=cluster,
            helpers=1, joins_weights=_joins_weights(arguments.problem, config),
        )  # fmt: skip
        gather = RowGather(stages, 4 * consumers + 1, _GATHER_WARPS)
        store = self.store(cta, arguments, 4 * consumers, config.tile_n, tma=True)
        order = OrderedBarrier(cta, consumers) if config.pingpong else None
        shares = RegisterShares(cta, self.register_shares(arguments.problem, consumers))
        scheduler = self.static_scheduler(cta, self.rasterization(arguments, tile, depth, config.band, cluster))

        with cta.launch(scheduler.clusters * cta.cluster):
            if config.dependent_launch:
                cta.pdl_launch_dependents()
                cta.pdl_wait()
            with T.If(cta.warpgroup == consumers):
                with T.Then():
                    shares.claim(consumers)
                    with when(cta.warp == 4 * consumers), when(nvvm.elect_sync()):
                        self.producer(stages, scheduler)
                    with when(cta.warp > 4 * consumers):
                        gather.run(scheduler)
                with T.Else():
                    shares.claim(0)
                    consumer, rows = stages.pipeline.consumer(), config.tile_m // sharing
                    store.start()
                    if order:
                        self.pingpong_consumer(WarpgroupMma(stages, 0, rows), consumer, scheduler, store, order)
                    else:
                        mma = WarpgroupMma(stages, cta.warpgroup * rows, rows)
                        self.cooperative_consumer(mma, consumer, scheduler, store)
                    store.finish()

    def register_shares(self, problem: Gemm, consumers: int) -> tuple[int, ...]:
        """The copying threads hold the numbers of their rows."""
        return (224, 224, 56) if consumers == 2 else super().register_shares(problem, consumers)

    def objections(self, problem: Gemm, config: HopperConfig, chip: Chip) -> Iterator[str]:
        if config.tile_m > 128 or config.consumers > 2:
            yield "the gather's registers allow a tile_m of up to 128, and up to 2 consumers"
        if config.tile_k is not None or config.cluster_n > 1:
            yield "the gather takes no tile_k and no cluster_n"
        yield from super().objections(problem, config, chip)
