"""`GemmTemplate`: the base of the GEMM kernels, which names the parts that they are made of."""

import math

from ...backend.chips import Chip
from ...nvgpu import Cta
from ..core.template import ConfigT, Template
from .cost import Effort, Model, model_of
from .fused_epilogue import FusedEpilogue
from .loaders import TmaLoader
from .problem import Gemm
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

    def estimate(self, problem: Gemm, config: ConfigT, chip: Chip) -> float:
        model = model_of(problem, chip)
        effort = self.effort(model, config)
        return math.inf if effort is None else model.seconds(effort)

    def effort(self, model: Model, config: ConfigT) -> Effort | None:
        return None
