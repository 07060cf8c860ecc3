"""The GEMM templates, with the parts for a `GroupedGradient`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from ....backend.chips import Chip
from ....nvgpu import Cta
from ....nvgpu.statements import ceil_div, minimum
from ...core.arguments import Arguments
from ...core.problem import USUAL_EXTENT
from ...core.registry import remembered
from ...core.template import ConfigT
from ...gemm.on_gemm import OnGemm
from ...gemm.problem import Gemm
from ...gemm.sm80.portable import PortableConfig, PortableTemplate
from ...gemm.sm90.persistent import ROOMY_PRODUCER, HopperConfig, HopperTemplate
from ...gemm.sm100.persistent import BlackwellConfig, BlackwellTemplate
from ...gemm.stages import default_depth
from ...gemm.template import GemmTemplate
from ...gemm.tile_schedulers import Rasterization, StaticScheduler
from .parts import RaggedArguments, RaggedLoader, RaggedScheduler
from .problem import GroupedGradient


@dataclass(frozen=True, kw_only=True)
class HopperGradientConfig(HopperConfig):
    pass


@dataclass(frozen=True, kw_only=True)
class BlackwellGradientConfig(BlackwellConfig):
    pass


@dataclass(frozen=True, kw_only=True)
class PortableGradientConfig(PortableConfig):
    pass


class _Ragged(GemmTemplate[ConfigT]):
    loader = RaggedLoader

    def static_scheduler(self, cta: Cta, raster: Rasterization, *, persistent: bool = True) -> StaticScheduler:
        return RaggedScheduler(cta, raster, persistent=persistent)


class _HopperRagged(_Ragged[HopperConfig], HopperTemplate):
    def register_shares(self, problem: Gemm, consumers: int) -> tuple[int, ...]:
        return ROOMY_PRODUCER[consumers]

    def objections(self, problem: Gemm, config: HopperConfig, chip: Chip) -> Iterator[str]:
        yield from super().objections(problem, config, chip)
        if config.pingpong:
            yield "pingpong needs tiles of equal length, and the groups differ"


class _BlackwellRagged(_Ragged[BlackwellConfig], BlackwellTemplate):
    def objections(self, problem: Gemm, config: BlackwellConfig, chip: Chip) -> Iterator[str]:
        yield from super().objections(problem, config, chip)
        if config.launch_control:
            yield "launch control gives tiles in any order, and a group starts where the one before it ends"


class _PortableRagged(_Ragged[PortableConfig], PortableTemplate):
    pass


class GradientTemplate(OnGemm[GroupedGradient]):
    problem_type = GroupedGradient

    def gemm(self, problem: GroupedGradient) -> Gemm:
        return _with_equal_groups(problem)

    def objections(self, problem: GroupedGradient, config: Any, chip: Chip) -> Iterator[str]:
        if problem.k == 0:
            yield "there are no rows, so the result is all zeros"
        yield from super().objections(problem, config, chip)

    def emit(self, arguments: Arguments[GroupedGradient], config: Any, chip: Chip) -> None:
        problem, tensors = arguments.problem, dict(arguments.tensors)
        gemm = problem.as_batch(problem.k)
        for name in "ab":
            tensors[name] = replace(tensors[name], strides={"b": 0} | tensors[name].strides)
        window = None  # cp.async needs none
        if not isinstance(config, PortableConfig):
            window = minimum(ceil_div(arguments.extents["k"], 2), config.tile_k or default_depth(gemm))
        ragged = RaggedArguments(
            gemm, arguments.extents, tensors, is_masked=problem.grouping == "masked", window=window
        )
        self.kernel.emit(ragged, config, chip)


GRADIENT_TEMPLATES = (
    GradientTemplate(HopperGradientConfig, _HopperRagged()),
    GradientTemplate(BlackwellGradientConfig, _BlackwellRagged()),
    GradientTemplate(PortableGradientConfig, _PortableRagged()),
)


@remembered
def _with_equal_groups(problem: GroupedGradient) -> Gemm:
    """Masked groups are half full."""
    sharers = 2 if problem.grouping == "masked" else max(1, problem.groups)
    return problem.as_batch(ceil_div(problem.k or 2 * USUAL_EXTENT, sharers))
