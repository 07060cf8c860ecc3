"""What became of each matmul of a module, and of each call that another family recognises."""

from collections import Counter
from dataclasses import dataclass

from ..schedules import Gemm
from ..schedules.core.problem import Problem
from ..schedules.core.template import Config
from ..schedules.experts.indexed.problem import IndexedGemm


@dataclass(frozen=True, kw_only=True)
class MatmulReport:
    """One such call."""

    function: str  # the Relax function that it stands in
    variable: str  # what it computes there
    kernel: str  # the `PrimFunc` that it calls now
    ops: tuple[str, ...]  # the functions that were fused into that
    problem: Problem | None  # None if no template took it
    configs: tuple[tuple[str, Config], ...]  # when each device kernel runs, and its config
    reason: str | None  # why no template took it, why the one that did is slow, or why its experts are copied


class Report(tuple[MatmulReport, ...]):
    """The calls in order. As text, it lists each kernel once."""

    def __str__(self) -> str:
        calls = Counter(each.kernel for each in self)
        kind = "matmul calls" if all(isinstance(each.problem, Gemm | IndexedGemm | None) for each in self) else "calls"
        lines = [f"Templates took {sum(each.problem is not None for each in self)} of {len(self)} {kind}."]
        for kernel, entry in {each.kernel: each for each in self}.items():
            problem = entry.problem.describe() if entry.problem else "left to TVM"
            lines.append(f"{kernel} (x{calls[kernel]}): {problem}; {' + '.join(entry.ops)}")
            lines += [f"    {when}: {config}" for when, config in entry.configs]
            lines += [f"    {'slow, ' * bool(entry.problem)}because {entry.reason}"] * bool(entry.reason)
        return "\n".join(lines)
