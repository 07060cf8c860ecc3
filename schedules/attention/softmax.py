"""The online softmax: each row's weights are relative to its peak so far."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tvm.tirx.script import builder as T

from ...nvgpu import Fragment
from ...nvgpu.statements import Expr, cast, nvvm, unrolled, variable
from ..core.arguments import Arguments
from ..elementwise.pairs import emit_pair
from .operands import AttentionOperands

_LOG2_E = math.log2(math.e)
# 2 ** x from -0.5 to 0.5, from the constant term up. It errs by 1.0e-4, a fifth of float16's rounding.
_EXP2 = (1.0, 0.693282949, 0.242211254, 0.055009031)
_ROUNDER = 1.5 * 2**23 + 127  # added to a float32, it leaves the nearest integer's biased exponent in the lowest bits
_POLYNOMIAL_PERIOD = 4


def exp2(x: Expr) -> Expr:
    return nvvm.ex2_approx(x, ftz=True)


def peak_unit(problem: AttentionOperands) -> float:
    """What a peak of 1 is as an exponent of 2.

    Scores that a mask has added to may be as low as float32 goes. So they stay as they are until the peak is taken off.
    """
    return _LOG2_E if problem.changes_scores else 1.0


def finite(peak: Expr) -> Expr:
    """A row that has seen no key takes 0 off its scores, since it would get NaN from its peak."""
    return T.Select(peak == T.float32(-math.inf), T.float32(0), peak)


def inverse(total: Expr) -> Expr:
    """Zero for a row that has seen no key."""
    return T.Select(total == 0.0, T.float32(0), variable(nvvm.rcp_approx(total, ftz=True), "inverse"))


def log_sum_exp(problem: AttentionOperands, peak: Expr, total: Expr) -> Expr:
    return peak * (peak_unit(problem) / _LOG2_E) + nvvm.lg2_approx(total, ftz=True) * math.log(2)


class OnlineSoftmax:
    """For the rows of `layout`. A peak stays until a score is 2 ** `slack` times its weight, so few steps decay."""

    def __init__(self, arguments: Arguments[Any], layout: Fragment, *, slack: float = 0) -> None:
        problem = arguments.problem
        self._unit, self._slack = peak_unit(problem), slack
        self._factor = None if problem.changes_scores else problem.scale_of(arguments) * _LOG2_E
        self.peaks = replace(layout, spans="rows").like("float32", "peaks")
        self._totals = replace(layout, columns=layout.layout.group_columns).like("float32", "totals")
        self.peaks.fill(-math.inf)
        self._totals.fill(0.0)

    def raise_peaks(self, scores: Fragment) -> Fragment:
        """Returns the factor by which each row's earlier sums decay."""
        greatest = scores.row_max() if self._factor is None else scores.row_max() * self._factor
        peaks = self.peaks.map(self._raised, greatest)
        self._offsets = -peaks.map(finite)
        decay = ((self.peaks + self._offsets) * self._unit).map(exp2)
        self.peaks.assign(peaks)
        self._totals.assign(self._totals * decay)
        return decay

    def _raised(self, peak: Expr, score: Expr) -> Expr:
        return T.Select(score > peak + self._slack / self._unit, score, peak) if self._slack else T.max(peak, score)

    def _exponent(self, score: Expr, offset: Expr) -> Expr:
        return (score + offset) * self._unit if self._factor is None else score * self._factor + offset

    def weigh(self, scores: Fragment) -> None:
        """Turns scores, of which `raise_peaks` knows, into their weights."""
        scores.assign(scores.map(self._exponent, self._offsets).map(exp2))
        self._totals.assign(self._totals + scores.row_sum(partial=True))

    def weigh_in_pairs(self, scores: Fragment, *, polynomials: bool) -> None:
        """The same in Blackwell's instructions. With `polynomials`, the adders relieve the exponential unit of some."""
        rows = list(itertools.product(range(scores.blocks), range(scores.layout.halves)))
        period = _POLYNOMIAL_PERIOD // math.gcd(_POLYNOMIAL_PERIOD, len(rows))
        for turn in unrolled(scores.groups // period):
            for count, (group, (block, half)) in enumerate(itertools.product(range(period), rows), 1):
                places = [(block, turn * period + group, half, at) for at in range(2)]
                sums = [(block, 0, half, at) for at in range(2)]
                exponents = emit_pair([self._exponent(scores[at], self._offsets[at]) for at in places])
                is_polynomial = polynomials and count % _POLYNOMIAL_PERIOD == 0
                for at, weight in zip(
                    places, _powers(exponents) if is_polynomial else map(exp2, exponents), strict=True
                ):
                    scores.set(at, weight)
                added = emit_pair([self._totals[total] + scores[at] for total, at in zip(sums, places, strict=True)])
                for total, value in zip(sums, added, strict=True):
                    self._totals.set(total, value)

    def totals(self) -> Fragment:
        return self._totals.row_sum()


def _powers(exponents: Sequence[Expr]) -> list[Expr]:
    """2 ** x of a pair, as 2 ** round(x) times a polynomial. Minus infinity gives 0, and a NaN stays."""

    def paired(function: Any, *operands: Sequence[Expr]) -> list[Expr]:
        return [variable(each) for each in emit_pair([*map(function, *operands)])]

    def polynomial(x: Expr) -> Expr:
        return functools.reduce(lambda value, each: value * x + each, _EXP2[-2::-1], T.float32(_EXP2[-1]))

    held = [variable(nvvm.fmax(each, T.float32(-127), propagate_nan=True)) for each in exponents]
    rounded = paired(lambda x: x + _ROUNDER, held)
    nvvm.pin(rounded)  # or the shifts below would be of 64 bits, which takes more instructions
    fractions = paired(lambda x, whole: x - (whole - _ROUNDER), held, rounded)
    scales = [
        variable(T.reinterpret("float32", T.reinterpret("uint32", each) << cast(23, "uint32"))) for each in rounded
    ]
    return paired(lambda x, scale: polynomial(x) * scale, fractions, scales)
