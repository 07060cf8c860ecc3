"""From a problem to the configs of its kernels."""

import functools
import itertools
from dataclasses import replace
from typing import Any

from ..backend.targets import Chip
from ..errors import InvalidArgumentError
from ..schedules import Gemm, PortableConfig
from ..schedules.host import Plan, has_unusual_calls
from ..schedules.templates import TEMPLATES, legal_configs, require_legal, why_not
from .cost import Model

_SAMPLED_ROWS = (16, 32, 64, 128, 256, 512, 1024, 2048, 8192)
_MAX_RANGES = 4
_WORTH_A_KERNEL = 0.1  # the least that another kernel must save, as a share of one sample's time


def ranking(problem: Gemm, chip: Chip) -> list[tuple[float, Any]]:
    """The legal configs with their estimated seconds, best first. `mma.sync` comes in only where nothing else can."""
    configs = list(legal_configs(problem, chip))
    if not configs:
        raise InvalidArgumentError(
            f"No kernel for {chip.name} can take this problem: {'; '.join(objections(problem, chip))}."
        )
    model = Model(problem, chip)
    configs = [config for config in configs if not isinstance(config, PortableConfig)] or configs
    return sorted(((model.seconds(config), config) for config in configs), key=lambda entry: entry[0])


def objections(problem: Gemm, chip: Chip) -> list[str]:
    """Why each template refuses the problem, where it does: the reason that most of its candidates meet."""
    reasons = []
    for template in TEMPLATES.values():
        found = [why_not(problem, config, chip) for config in template.candidates(problem, chip)]
        if found and all(found):
            reasons.append(max(dict.fromkeys(found), key=found.count))
    return [reason for reason in dict.fromkeys(reasons) if reason]


@functools.lru_cache(maxsize=4096)
def best_config(problem: Gemm, chip: Chip) -> Any:
    return ranking(problem, chip)[0][1]


def plan(problem: Gemm, chip: Chip, config: Any = None) -> Plan:
    """With a `config` that is the only kernel, and it refuses the calls that it cannot take."""
    if problem.is_empty:
        return Plan(())
    if config is not None:
        require_legal(problem, config, chip)
        return Plan(((None, config),))
    ranges = _ranges(problem, chip) if problem.m is None else ((None, best_config(problem, chip)),)
    return Plan(ranges, _general(problem, chip) if has_unusual_calls(problem) else None)


def _general(problem: Gemm, chip: Chip) -> Any:
    problem = problem.for_any_length()
    if problem.k is None:  # it may be 0, which only this template takes
        configs = [config for config in legal_configs(problem, chip) if isinstance(config, PortableConfig)]
        return min(configs, key=Model(problem, chip).seconds, default=None)
    return best_config(problem, chip) if any(legal_configs(problem, chip)) else None


@functools.lru_cache(maxsize=256)
def _ranges(problem: Gemm, chip: Chip) -> tuple[tuple[int | None, Any], ...]:
    """A few ranges of M, which together lose least against the best config for each of the samples."""
    samples = [replace(problem, m=rows) for rows in _SAMPLED_ROWS]
    winners = [best_config(sample, chip) for sample in samples]
    models = [Model(sample, chip) for sample in samples]
    losses = {
        config: [model.seconds(config) / model.seconds(winner) for model, winner in zip(models, winners, strict=True)]
        for config in winners
    }

    @functools.cache
    def best_for(start: int, stop: int) -> tuple[float, Any]:
        # The last range has no end, so it takes what is best for the most rows.
        choices = winners[-1:] if stop == len(samples) else losses
        return min(((sum(losses[config][start:stop]), config) for config in choices), key=lambda entry: entry[0])

    def spans(cuts: tuple[int, ...]) -> list[tuple[int, int]]:
        return list(itertools.pairwise((0, *cuts, len(samples))))

    cuts = min(
        (cuts for count in range(_MAX_RANGES) for cuts in itertools.combinations(range(1, len(samples)), count)),
        key=lambda cuts: sum(best_for(*span)[0] + _WORTH_A_KERNEL for span in spans(cuts)),
    )
    return tuple(
        (_SAMPLED_ROWS[stop - 1] if stop < len(samples) else None, best_for(start, stop)[1])
        for start, stop in spans(cuts)
    )
