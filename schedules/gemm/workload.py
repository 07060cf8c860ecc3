"""The data on which a GEMM is checked and timed."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ...backend.chips import Chip
from ..core.operand import Array, Operand
from ..core.workload import Work, Workload
from ..formats.block_scaled import FLOAT4
from . import reference
from .operands import GemmOperands

_DISTINCT_ROWS = 251


class GemmWorkload(Workload):
    """Normal random operands, and their float64 product.

    The rows of A are drawn from a few hundred, so every element of a huge output is checked at a small cost.
    """

    def __init__(self, problem: GemmOperands, chip: Chip, *, exact: bool = False) -> None:
        """The problem has all its extents. With `exact` the operands are small integers, whose sums have no error."""
        rows, random = problem.m or 0, np.random.default_rng(0)
        self.problem, self._exact = problem, exact and problem.epilogue is None
        distinct = min(rows, _DISTINCT_ROWS) if _rows_are_independent(problem) else rows
        self._rows = np.concatenate([np.arange(distinct), random.integers(0, distinct, rows - distinct)])
        few = reference.make_arguments(replace(problem, m=distinct), exact=exact)
        if problem.grouping == "masked":  # groups that are nearly empty would tune for no work
            few["group_sizes"][:] = (
                random.integers(rows // 4, rows * 3 // 4, len(few["group_sizes"]), endpoint=True) + 1
            )
        self._expected = reference.expected(replace(problem, m=distinct), few)
        self.arguments = {each.name: self._with_all_rows(each, few[each.name]) for each in problem.operands}
        self.outputs = problem.output_positions
        self.work = work_of(problem, chip, self.arguments)
        self.least_seconds = self.work.least_seconds(chip)

    def _with_all_rows(self, operand: Operand, array: Any) -> Any:
        axis = operand.axes.find("m")
        return array if axis < 0 or self._expected.shape[-2] == len(self._rows) else array.take(self._rows, axis)

    def error(self, *outputs: Array) -> float:
        (out,) = outputs
        distinct, bits = self._expected.shape[-2], out.view(f"u{out.itemsize}")
        # A row with the same bits as the first of its kind needs no check of its own.
        differs = (bits != bits.take(self._rows, -2)).any(-1).reshape(-1, len(self._rows)).any(0)
        differs[:distinct] = True
        rows = np.flatnonzero(differs)
        return reference.error_in_tolerances(
            self.problem, out.take(rows, -2), self._expected.take(self._rows[rows], -2), exact=self._exact
        )


def _rows_are_independent(problem: GemmOperands) -> bool:
    if problem.grouping or (problem.epilogue and problem.epilogue.indexed):
        return False
    return all(each.block("m") == 1 for each in problem.operands if "m" in each.axes)


def work_of(problem: GemmOperands, chip: Chip, arguments: Mapping[str, Any]) -> Work:
    """Rows that no group has, and the weights of empty groups, do not count."""
    extents = reference.concrete_extents(problem)
    shares = {"m": 1.0, "b": 1.0}
    rows = extents["m"] * (1 if problem.grouping == "contiguous" else extents["b"])
    if problem.grouping:
        sizes = arguments["group_sizes"]
        shares = {"m": int(sizes.sum()) / rows, "b": np.count_nonzero(sizes) / len(sizes)}
    flops = 2.0 * rows * shares["m"] * extents["n"] * extents["k"] * len(problem.weights)
    moved = sum(
        math.prod(each.shape(extents)) * each.size * next((shares[x] for x in "mb" if x in each.axes), 1.0)
        for each in problem.operands
    )
    peak = chip.flops_per_second * 2 / problem.a.size
    if problem.dtype == problem.b_dtype == FLOAT4:
        peak *= chip.float4_speedup
    if problem.b.metadata:
        peak *= 2
    return Work(flops, moved, flops / peak, moved / chip.memory_bytes_per_second)
