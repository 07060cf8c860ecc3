"""Blackwell's main kernel with stream-K, and after repacking its operands."""

from collections.abc import Iterator
from dataclasses import dataclass

from ....backend.chips import Chip
from ....nvgpu import Cta
from ....nvvm.tensor_core.tcgen05 import LANES
from ..cost import Effort, Model
from ..problem import Gemm
from ..repacking import Repacking
from ..stream_k import StreamKScheduler, objections_to_stream_k, streamed, suits_stream_k
from ..tile_schedulers import Rasterization, StaticScheduler
from .persistent import BlackwellConfig, BlackwellTemplate


@dataclass(frozen=True, kw_only=True)
class BlackwellStreamKConfig(BlackwellConfig):
    pass


@dataclass(frozen=True, kw_only=True)
class BlackwellRepackConfig(BlackwellConfig):
    pass


class BlackwellStreamKTemplate(BlackwellTemplate):
    config_type = BlackwellStreamKConfig

    def static_scheduler(self, cta: Cta, raster: Rasterization, *, persistent: bool = True) -> StaticScheduler:
        return StreamKScheduler(cta, raster, self.epilogue)

    def kernel_count(self, problem: Gemm, config: BlackwellConfig) -> int:
        return 2

    def objections(self, problem: Gemm, config: BlackwellConfig, chip: Chip) -> Iterator[str]:
        yield from super().objections(problem, config, chip)
        yield from objections_to_stream_k(problem, config.tile_n)
        if config.launch_control:
            yield "launch control hands out whole tiles, and stream-K cuts them"

    def candidates(self, problem: Gemm, chip: Chip) -> Iterator[BlackwellConfig]:
        """It fills the waves whatever the tile, so only the largest ones are worth a look."""
        for config in super().candidates(problem, chip) if suits_stream_k(problem, chip) else ():
            if config.tile_n in (256, 128, 64) and not config.launch_control:
                yield config

    def effort(self, model: Model, config: BlackwellConfig) -> Effort:
        whole, loop = super().effort(model, config), self.loop_cycles(model, config)
        return streamed(model, whole, loop, (config.tile_m, config.tile_n), config.tile_m // LANES)


class BlackwellRepackTemplate(Repacking[BlackwellConfig], BlackwellTemplate):
    config_type = BlackwellRepackConfig
