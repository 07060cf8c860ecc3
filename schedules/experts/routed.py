"""What turns a persistent GEMM template into one for a routing's groups."""

from abc import abstractmethod
from dataclasses import replace

from ...backend.chips import Chip
from ...nvgpu import Cta
from ..core.registry import remembered
from ..core.template import ConfigT
from ..gemm.problem import Gemm
from ..gemm.template import GemmTemplate
from ..gemm.tile_schedulers import Rasterization, StaticScheduler
from .scheduler import RoutedScheduler


class RoutedTemplate(GemmTemplate[ConfigT]):
    """It goes before that template among the bases, and takes `RoutedArguments`. It is not registered by itself."""

    @abstractmethod
    def span(self, config: ConfigT) -> int:
        """The rows of a cluster's tile, which an entry of the routing's table stands for."""

    def static_scheduler(self, cta: Cta, raster: Rasterization, *, persistent: bool = True) -> StaticScheduler:
        return RoutedScheduler(cta, raster, persistent=persistent)

    def estimate(self, problem: Gemm, config: ConfigT, chip: Chip) -> float:
        """Few rows leave most experts out, and those cost nothing."""
        if problem.m and problem.batch:
            problem = _with_batch(problem, round(problem.batch * (1 - (1 - 1 / problem.batch) ** problem.m)))
        return super().estimate(problem, config, chip)

    @remembered
    def ranking(self, problem: Gemm, chip: Chip) -> list[ConfigT]:
        """The legal configs, best first."""
        legal = (each for each in self.candidates(problem, chip) if not any(self.objections(problem, each, chip)))
        return sorted(legal, key=lambda config: self.estimate(problem, config, chip))


@remembered
def _with_batch(problem: Gemm, batch: int) -> Gemm:
    return replace(problem, batch=batch)
