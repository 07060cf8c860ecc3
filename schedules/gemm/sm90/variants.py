"""Hopper's main kernel with stream-K, and after repacking its operands."""

from collections.abc import Iterator
from dataclasses import dataclass

from ....backend.chips import Chip
from ....nvgpu import Cta
from ..cost import Effort, Model
from ..problem import Gemm
from ..repacking import Repacking
from ..stream_k import StreamKScheduler, objections_to_stream_k, streamed, suits_stream_k
from ..tile_schedulers import Rasterization, StaticScheduler
from .persistent import ROOMY_PRODUCER, HopperConfig, HopperTemplate


@dataclass(frozen=True, kw_only=True)
class HopperStreamKConfig(HopperConfig):
    pass


@dataclass(frozen=True, kw_only=True)
class HopperRepackConfig(HopperConfig):
    pass


class HopperStreamKTemplate(HopperTemplate):
    config_type = HopperStreamKConfig

    def static_scheduler(self, cta: Cta, raster: Rasterization, *, persistent: bool = True) -> StaticScheduler:
        return StreamKScheduler(cta, raster, self.epilogue)

    def register_shares(self, problem: Gemm, consumers: int) -> tuple[int, ...]:
        return ROOMY_PRODUCER[consumers]

    def kernel_count(self, problem: Gemm, config: HopperConfig) -> int:
        return 2

    def objections(self, problem: Gemm, config: HopperConfig, chip: Chip) -> Iterator[str]:
        yield from super().objections(problem, config, chip)
        yield from objections_to_stream_k(problem, config.tile_n)
        if config.pingpong:
            yield "pingpong needs tiles of equal length, and stream-K cuts them"

    def candidates(self, problem: Gemm, chip: Chip) -> Iterator[HopperConfig]:
        """It fills the waves whatever the tile, so only the largest ones are worth a look."""
        shape = (64, 1, False) if (problem.m or 128) <= 64 else (128, 2, False)
        for config in self.configs(problem, chip, [shape], (256, 128, 64)) if suits_stream_k(problem, chip) else ():
            sides = (config.cluster_m, config.tile_m, problem.m), (config.cluster_n, config.tile_n, problem.n)
            if all(ctas == 1 or extent is None or extent > tile for ctas, tile, extent in sides):
                yield config

    def effort(self, model: Model, config: HopperConfig) -> Effort:
        span = config.tile_m * config.cluster_m, config.tile_n * config.cluster_n
        whole, loop = super().effort(model, config), self.loop_cycles(model, config)
        return streamed(model, whole, loop, span, config.cluster_m * config.cluster_n)


class HopperRepackTemplate(Repacking[HopperConfig], HopperTemplate):
    config_type = HopperRepackConfig
    needs_k_major = True
