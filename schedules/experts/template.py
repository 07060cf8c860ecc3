"""A layer of experts in four kernels: the sort, the up projections of gathered tokens, the down projection, the sum."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from ...backend.chips import Chip
from ...backend.rates import rates_of
from ...errors import InvalidArgumentError
from ...nvgpu.packing import load_global
from ...nvgpu.statements import Expr, cast
from ...nvgpu.tiles import size_of
from ..core.arguments import Arguments, Tensor
from ..core.checks import require_choice
from ..core.registry import remembered
from ..core.template import Template
from ..core.workspace import workspace
from ..gemm.problem import Gemm
from ..gemm.sm90.persistent import HopperConfig
from ..gemm.sm100.persistent import BlackwellConfig
from .combine import emit_combine
from .problem import Experts, Projection
from .routed import RoutedTemplate
from .routing import Routing, emit_sort, scratch_bytes
from .scheduler import RoutedArguments
from .sm90 import HopperGathered, HopperRouted
from .sm100 import BlackwellGathered, BlackwellRouted

_RUNNERS_UP = 7  # of each projection, among the candidates
_FEW_TOKENS = 16  # the config for so many also serves a single token


@dataclass(frozen=True, kw_only=True)
class ExpertsConfig:
    """A config of the chip's persistent GEMM for each projection."""

    kind: ClassVar[Any]
    up: Any
    down: Any
    dependent_launch: bool = True  # PDL, for all four kernels

    def __post_init__(self) -> None:
        require_choice("dependent_launch", self.dependent_launch, (False, True))
        for name in ("up", "down"):
            config = getattr(self, name)
            config = self.kind(**config) if isinstance(config, dict) else config  # as a tuning record has it
            if type(config) is not self.kind:
                raise InvalidArgumentError(f"{name} is {config!r}, but it must be a {self.kind.__name__}.")
            object.__setattr__(self, name, replace(config, dependent_launch=self.dependent_launch))


@dataclass(frozen=True, kw_only=True)
class HopperExpertsConfig(ExpertsConfig):
    kind = HopperConfig


@dataclass(frozen=True, kw_only=True)
class BlackwellExpertsConfig(ExpertsConfig):
    kind = BlackwellConfig


class ExpertsTemplate(Template[Experts, ExpertsConfig]):
    problem_type = Experts

    def __init__(self, config_type: type[ExpertsConfig], up: RoutedTemplate[Any], down: RoutedTemplate[Any]) -> None:
        self.config_type, self._up, self._down = config_type, up, down

    def runs_on(self, chip: Chip) -> bool:
        return self._up.runs_on(chip)

    def kernel_count(self, problem: Experts, config: ExpertsConfig) -> int:
        return 4

    def emit(self, arguments: Arguments[Experts], config: ExpertsConfig, chip: Chip) -> None:
        problem, x = arguments.problem, arguments.tensors["x"]
        _check_sizes(arguments)
        count, spans = arguments.extents["m"] * problem.top_k, (self._up.span(config.up), self._down.span(config.down))
        size = size_of(problem.dtype)
        widths = {"rows": 4, "activations": problem.intermediate * size, "results": problem.hidden * size}
        sizes = {name: cast(count, "int64") * width for name, width in widths.items()}

        def expert_of(number: Expr, inside: Expr) -> Expr:
            token, slot = cast(number, "uint32") // problem.top_k, cast(number, "uint32") % problem.top_k
            address = arguments.address(problem.operand("choices"), m=token, c=slot)
            return load_global(address, 1, problem.choices_dtype, inside)[0]

        with workspace(**scratch_bytes(count, problem.experts, spans), **sizes) as scratch:
            routing = Routing.within(scratch, count, problem.experts, spans)
            tokens = Tensor(x.value, {"m": x.strides["m"], "k": 1})
            activations = Tensor(scratch["activations"], {"m": problem.intermediate, "n": 1, "k": 1})
            results = Tensor(scratch["results"], {"m": problem.hidden, "n": 1})
            emit_sort(routing, expert_of, dependent_launch=config.dependent_launch)
            self._up.emit(_of_projection(arguments, problem.up, routing, tokens, activations), config.up, chip)
            self._down.emit(_of_projection(arguments, problem.down, routing, activations, results), config.down, chip)
            emit_combine(arguments, results.value, routing.rows, dependent_launch=config.dependent_launch)

    def objections(self, problem: Experts, config: ExpertsConfig, chip: Chip) -> Iterator[str]:
        up, down = _gemms(problem)
        yield from (f"in up, {reason}" for reason in self._up.objections(up, config.up, chip))
        yield from (f"in down, {reason}" for reason in self._down.objections(down, config.down, chip))

    def candidates(self, problem: Experts, chip: Chip) -> Iterator[ExpertsConfig]:
        """The projections do not affect each other, so each of the best of one goes with the very best of the other."""
        ups, downs = self.rankings(problem, chip)
        for config in ups[: 1 + _RUNNERS_UP]:
            yield self.config_type(up=config, down=downs[0])
        for config in downs[1 : 1 + _RUNNERS_UP]:
            yield self.config_type(up=ups[0], down=config)

    def rankings(self, problem: Experts, chip: Chip) -> tuple[list[Any], list[Any]]:
        """The legal configs of each projection, best first."""
        up, down = _gemms(problem)
        return self._up.ranking(up, chip), self._down.ranking(down, chip)

    def estimate(self, problem: Experts, config: ExpertsConfig, chip: Chip) -> float:
        problem, rates = problem.sample(), rates_of(chip)
        summed = (problem.tokens or 0) * (problem.top_k + 1) * problem.hidden * size_of(problem.dtype)
        seconds = 2 * (rates["launch_seconds"] + 2 * rates["dram_seconds"])
        seconds += summed / (chip.memory_bytes_per_second * rates["dram_efficiency"])
        sides = (self._up, self._down), (config.up, config.down), _gemms(problem), _gemms(problem.with_extents(m=1))
        for template, own, gemm, single in zip(*sides, strict=True):
            loss = 1.0
            if (problem.tokens or 0) <= _FEW_TOKENS:  # wide tiles would leave most SMs idle for a single token
                best = template.ranking(single, chip)[0]
                loss = template.estimate(single, own, chip) / template.estimate(single, best, chip)
            seconds += template.estimate(gemm, own, chip) * loss
        return float(seconds)


HOPPER_EXPERTS = ExpertsTemplate(HopperExpertsConfig, HopperGathered(), HopperRouted())
BLACKWELL_EXPERTS = ExpertsTemplate(BlackwellExpertsConfig, BlackwellGathered(), BlackwellRouted())


@remembered
def _gemms(problem: Experts) -> tuple[Gemm, Gemm]:
    return problem.up.gemm, problem.down.gemm


def _check_sizes(arguments: Arguments[Experts]) -> None:
    problem, tokens = arguments.problem, arguments.extents["m"]
    limit = problem.most_tokens
    arguments.require(tokens <= limit, f"This layer takes at most {limit} tokens. Split the call.")
    if problem.strided:
        pitch = cast(arguments.tensors["x"].strides["m"], "int64") * size_of(problem.dtype)
        fits = pitch * cast(cast(tokens, "int64") > 1, "int64") < cast(1 << 32, "int64")
        arguments.require(fits, "The rows of x lie 4 GiB or more apart. Pass a contiguous tensor.")


def _of_projection(
    arguments: Arguments[Experts], projection: Projection, routing: Routing, a: Tensor, out: Tensor
) -> RoutedArguments:
    gemm, tensors = projection.gemm, {"a": a, "out": out}
    for own, name in projection.parameters.items():
        given = arguments.tensors[name]
        tensors[own] = Tensor(given.value, {projection.axes[axis]: each for axis, each in given.strides.items()})
    extents, top_k = gemm.extents | {"m": routing.choices}, arguments.problem.top_k
    return RoutedArguments(gemm, extents, tensors, routing=routing, row_of_a=lambda number: number // top_k)
