"""`GemmTemplate`: the base of the GEMM kernels, which names the parts that they are made of."""

import math

from ...backend.chips import Chip
from ...nvgpu import Cta
from ...nvgpu.statements import nvvm, when
from ..core.template import ConfigT, Template
from .cost import Effort, Model, model_of
from .fused_epilogue import FusedEpilogue
from .loaders import TmaLoader
from .problem import Gemm
from .stages import Stages
from .stores import StagedStore
from .tile_schedulers import GroupedScheduler, Rasterization, StaticScheduler


class GemmTemplate(Template[Gemm, ConfigT]):
    """A subclass with a config class of its own may replace any one part, and keeps the rest of the kernel."""

    problem_type = Gemm
    loader: type[TmaLoader] = TmaLoader
    rasterization: type[Rasterization] = Rasterization
    epilogue: type[FusedEpilogue] = FusedEpilogue
    store: type[StagedStore] = StagedStore

    def static_scheduler(self, cta: Cta, raster: Rasterization, *, persistent: bool = True) -> StaticScheduler:
        kind = GroupedScheduler if raster.arguments.problem.grouping else StaticScheduler
        return kind(cta, raster, persistent=persistent)

    @staticmethod
    def has_one_row_of_tiles(problem: Gemm, rows: int) -> bool:
        """Then each weight is loaded once. Where a call gives M, a low tile shows that it is meant for few rows."""
        return not problem.batched and (rows <= 64 if problem.m is None else problem.m <= rows)

    @staticmethod
    def prefetch_first_weights(stages: Stages, raster: Rasterization, warp: int) -> None:
        """A cluster's first tile has its own index, whichever scheduler deals the rest."""
        cta = stages.cta
        with when(cta.warp == warp), when(nvvm.elect_sync()):
            stages.prefetch_weights(raster.tile_at(cta.index // cta.cluster, cta.rank))

    def estimate(self, problem: Gemm, config: ConfigT, chip: Chip) -> float:
        model = model_of(problem, chip)
        effort = self.effort(model, config)
        return math.inf if effort is None else model.seconds(effort)

    def effort(self, model: Model, config: ConfigT) -> Effort | None:
        return None
