"""The GEMM kernels, with eight more warps that evaluate the prologues. They take `ComputedArguments`."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from tvm.tirx.script import builder as T

from ...backend.chips import Chip
from ...nvgpu import Cta, RegisterShares
from ...nvvm.tensor_core.tcgen05 import LANES
from ..core.arguments import Arguments
from ..gemm.problem import Gemm
from ..gemm.sm80.portable import PortableConfig, PortableTemplate
from ..gemm.sm90.persistent import HopperConfig, HopperTemplate, shared_bytes
from ..gemm.sm90.wgmma import WarpgroupMma
from ..gemm.sm100.persistent import BlackwellConfig, BlackwellTemplate
from ..gemm.sm100.tcgen05 import FIRST_GATHERER, MainloopShape, Tcgen05Mma
from ..gemm.stages import Stages, default_depth
from ..gemm.tile_schedulers import TileScheduler
from .loaders import WARPS, EvaluatingLoader, PartialTmaLoader, evaluate

_SHARES = {1: (168, 168, 168), 2: (168, 168, 88, 88)}  # the consumers' registers, and then the evaluators'
_WIDTHS, _MOST_STAGES = (16, 32, 64, 128, 192, 256), 5


def _depths(problem: Gemm) -> list[int]:
    """A narrow tile takes more of K, so that its threads have enough loads in flight."""
    return [depth for depth in (64, 128, 256) if depth >= default_depth(problem)]


class HopperEvaluating(HopperTemplate):
    loader = PartialTmaLoader

    def emit(self, arguments: Arguments[Gemm], config: HopperConfig, chip: Chip) -> None:
        consumers, tile, depth = (
            config.consumers,
            (config.tile_m, config.tile_n),
            config.tile_k or default_depth(arguments.problem),
        )

        cta = Cta(128 * consumers + 32 * WARPS)
        stages = Stages(
            cta, arguments, tile, depth, config.stages, consumers=4 * consumers, loader=self.loader, helpers=WARPS
        )
        store = self.store(cta, arguments, 4 * consumers, config.tile_n, tma=True)
        shares = RegisterShares(cta, _SHARES[consumers])
        scheduler = self.static_scheduler(cta, self.rasterization(arguments, tile, depth, config.band))

        with cta.launch(scheduler.clusters):
            if config.dependent_launch:
                cta.pdl_launch_dependents()
                cta.pdl_wait()
            with T.If(cta.warpgroup >= consumers):
                with T.Then():
                    shares.claim(consumers)
                    evaluate(stages, scheduler, 4 * consumers, starts_tma=True)
                with T.Else():
                    shares.claim(0)
                    rows = config.tile_m // consumers
                    store.start()
                    mma = WarpgroupMma(stages, cta.warpgroup * rows, rows)
                    self.cooperative_consumer(mma, stages.pipeline.consumer(), scheduler, store)
                    store.finish()

    def register_shares(self, problem: Gemm, consumers: int) -> tuple[int, ...]:
        return _SHARES[consumers]

    def objections(self, problem: Gemm, config: HopperConfig, chip: Chip) -> Iterator[str]:
        if config.consumers > 2 or config.pingpong or config.cluster_m * config.cluster_n > 1 or config.tile_n > 192:
            yield "with computed operands there are 1 or 2 consumers of up to 192 columns, no pingpong and no cluster"
        yield from super().objections(problem, config, chip)

    def candidates(self, problem: Gemm, chip: Chip) -> Iterator[HopperConfig]:
        for (tile_m, consumers), tile_n, depth in itertools.product(
            ((64, 1), (128, 2), (256, 2)), _WIDTHS[:-1], _depths(problem)
        ):
            each, rest = shared_bytes(problem, tile_m, tile_n, depth, consumers)
            if (stages := min(_MOST_STAGES, (chip.shared_bytes - rest) // each)) >= 3:
                tile = {"tile_m": tile_m, "tile_n": tile_n, "tile_k": depth}
                yield self.config_type(**tile, stages=stages, consumers=consumers, band=2048 // tile_m)

    def evaluators(self, problem: Gemm, config: HopperConfig) -> tuple[tuple[int, int], int, int, int]:
        """A CTA's rows of A and of B, the K of a stage, and the threads that evaluate and their registers."""
        depth = config.tile_k or default_depth(problem)
        return (config.tile_m, config.tile_n), depth, 32 * WARPS, _SHARES[min(2, config.consumers)][-1]


class _EvaluatingShape(MainloopShape):
    @property
    def helpers(self) -> int:
        return WARPS

    @property
    def threads(self) -> int:
        return 32 * (FIRST_GATHERER + WARPS)


class BlackwellEvaluating(BlackwellTemplate):
    loader, shape_type = PartialTmaLoader, _EvaluatingShape

    def helper_warps(self, mma: Tcgen05Mma, scheduler: TileScheduler) -> None:
        evaluate(mma.stages, scheduler, FIRST_GATHERER, starts_tma=False)

    def chunk(self, problem: Gemm, columns: int) -> int:
        """So many warps leave the epilogue fewer registers."""
        return min(32 // len(problem.weights), super().chunk(problem, columns))

    def candidates(self, problem: Gemm, chip: Chip) -> Iterator[BlackwellConfig]:
        for tile_m, tile_n, depth in itertools.product((LANES, 2 * LANES), _WIDTHS, _depths(problem)):
            config = self.config_type(tile_m=tile_m, tile_n=tile_n, tile_k=depth, band=2048 // tile_m)
            if (stages := min(_MOST_STAGES, self.fitting_stages(problem, config, chip))) >= 2:
                yield replace(config, stages=stages)

    def evaluators(self, problem: Gemm, config: BlackwellConfig) -> tuple[tuple[int, int], int, int, int]:
        shape = self.shape(problem, config)
        return shape.loaded, shape.depth, 32 * WARPS, 128


class PortableEvaluating(PortableTemplate):
    async_loader = EvaluatingLoader

    def resident_ctas(self, problem: Gemm, config: PortableConfig, chip: Chip) -> int:
        return 1

    def evaluators(self, problem: Gemm, config: PortableConfig) -> tuple[tuple[int, int], int, int, None]:
        """It takes any prologue, even if that spills."""
        depth = config.tile_k or 64 // problem.a.size
        return (config.tile_m, config.tile_n), depth, 32 * config.warps_m * config.warps_n, None
