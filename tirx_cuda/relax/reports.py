"""What became of each matmul of a module."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from ..schedules import Gemm


@dataclass(frozen=True, kw_only=True)
class MatmulReport:
    """One call of a matmul."""

    function: str  # the Relax function that it stands in
    variable: str  # what it computes there
    kernel: str  # the `PrimFunc` that it calls now
    ops: tuple[str, ...]  # the functions that were fused into that
    problem: Gemm | None  # None if no template took it
    configs: tuple[tuple[str, Any], ...]  # when each device kernel runs, and its config
    reason: str | None  # why no template took it, or why the one that did is slow


class Report(tuple[MatmulReport, ...]):
    """The calls in order. As text, it lists each kernel once."""

    def __str__(self) -> str:
        calls = Counter(each.kernel for each in self)
        lines = [f"Templates took {sum(each.problem is not None for each in self)} of {len(self)} matmul calls."]
        for kernel, entry in {each.kernel: each for each in self}.items():
            lines.append(f"{kernel} (x{calls[kernel]}): {_describe(entry.problem)}; {' + '.join(entry.ops)}")
            lines += [f"    {when}: {config}" for when, config in entry.configs]
            lines += [f"    {'slow, ' * bool(entry.problem)}because {entry.reason}"] * bool(entry.reason)
        return "\n".join(lines)


def _describe(problem: Gemm | None) -> str:
    if problem is None:
        return "left to TVM"
    sizes = (f"{axis}={'any' if size is None else size}" for axis, size in problem.extents.items())
    operands = f"{problem.dtype} {problem.a_layout} x {problem.b_dtype} {problem.b_layout}"
    return f"{' '.join(list(sizes)[not problem.batched :])}, {operands}"
