"""`Plan`: the kernels of one function, and when each of them runs."""

from dataclasses import dataclass
from typing import TypeAlias

from .problem import Problem
from .registry import slow_path_of, template_of
from .template import Config

Ranges: TypeAlias = tuple[tuple[int | None, Config], ...]
"""Each config, after the largest extent of the dispatch axis that it takes. The last has None, and takes the rest.

A config may stand more than once, since which one fills its waves best changes back and forth.
"""


Choices: TypeAlias = list[tuple[str, Config]]
"""When each kernel runs, in words, and its config."""


@dataclass(frozen=True)
class Plan:
    """`general` is for calls that break `usual_extents`. Without it, such a call is refused."""

    ranges: Ranges
    general: Config | None = None

    @property
    def slow_path(self) -> str | None:
        """That of any kernel for the usual calls."""
        return next(filter(None, (slow_path_of(config) for _, config in self.ranges)), None)

    def choices(self, problem: Problem) -> Choices:
        choices = []
        if self.general:
            rules = [f"{axis} % {step} != 0" if step else f"{axis} == 0" for axis, step in usual_extents(problem)]
            choices.append((" or ".join(rules), self.general))
        for config, spans in spans_by_config(self.ranges).items():
            rule = " or ".join(f"{f'{low} < ' if low else ''}{problem.dispatch_axis} <= {high}" for low, high in spans)
            choices.append((rule or ("otherwise" if choices else "always"), config))
        return choices

    def launches(self, problem: Problem) -> Choices:
        """The same, with an entry for each device kernel."""
        general = problem.for_any_length() if self.general else None
        return [
            (rule, config)
            for index, (rule, config) in enumerate(self.choices(problem))
            for _ in range(template_of(config).kernel_count(general if general and not index else problem, config))
        ]


def spans_by_config(ranges: Ranges) -> dict[Config, list[tuple[int, int]]]:
    """Each config once, in the order of the host code's tests, with its extents: above `low`, and up to `high`.

    A `low` is 0 where earlier tests have taken all below it. The last config takes the rest, and has no spans.
    """
    result, limits = dict[Config, list[tuple[int, int]]](), [limit or 0 for limit, _ in ranges]
    for index, (_, config) in enumerate(ranges):
        if config != ranges[-1][1]:
            is_lowest = config not in result and all(each in result for _, each in ranges[:index])
            result.setdefault(config, []).append((0 if is_lowest else limits[index - 1], limits[index]))
    return result | {ranges[-1][1]: []} if ranges else {}


def usual_extents(problem: Problem) -> list[tuple[str, int]]:
    """What the fast kernels assume of each extent that the call gives: a multiple of the step, or for 0, positive."""
    steps: dict[str, int] = {}
    for operand in problem.ragged_operands():
        axis = operand.axes[-1]
        steps[axis] = max(steps.get(axis, 1), problem.vector(operand) * operand.block(axis))
    positive = "" if problem.takes_empty_reductions else problem.reduction_axes
    return [*steps.items(), *((axis, 0) for axis in positive if problem.extents[axis] is None)]
