"""Compares the cost model with the times in FILE, which config_times.py wrote. No GPU is needed.

`--fit` prints rows for schedules/gemm/cost.csv. Every fourth random problem is held out of the fit.
"""

import itertools
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from drawn_gemms import read_times, suite_problems

from tirx_cuda.backend.chips import Chip
from tirx_cuda.backend.targets import CHIPS
from tirx_cuda.schedules.core.problem import Problem
from tirx_cuda.schedules.core.registry import template_of
from tirx_cuda.schedules.gemm.cost import Constants, constants_of
from tirx_cuda.schedules.gemm.presets.template import Preset
from tirx_cuda.schedules.gemm.spec import GemmSpec

Case = dict[GemmSpec, float]  # the seconds of one problem's kernels
_HELD_OUT = 4
_SHARED_WEIGHT = 0.5
_SOFTNESS = 0.02  # estimates that differ by this fraction count as nearly tied
# Regularization: the error for moving a constant by a factor of e. It pins the constants that the shapes do not
# constrain.
_DRIFT = 0.005
_NEWTON_STEPS, _DAMPINGS, _STEPS = 6, (0, 1e-4, 1e-3), (0.3, 0.15, 0.05)


def cases_in(file: Path, chip: Chip) -> dict[Problem, Case]:
    cases = dict[Problem, Case]()
    for problem, times in read_times(file, chip).items():
        for config, seconds in times.items():
            if isinstance(preset := template_of(config), Preset):
                cases.setdefault(problem, {})[preset.spec(problem, config, chip)] = seconds
    return cases


def estimates(case: Case, constants: Constants) -> list[float]:
    for spec in case:
        spec.model.constants = constants
    return [spec.seconds() for spec in case]


def regret(case: Case, constants: Constants) -> float:
    """The time of the config with the best estimate, over the best time."""
    return min(zip(estimates(case, constants), case.values(), strict=True))[1] / min(case.values())


def residuals(case: Case, constants: Constants) -> np.ndarray:
    """The errors of the estimates' logarithms. The error that all configs share counts less, as do slow configs."""
    times = np.array(list(case.values()))
    errors, weights = np.log(estimates(case, constants) / times), (times.min() / times) ** 2
    shared = np.average(errors, weights=weights)
    return (errors - shared * (1 - _SHARED_WEIGHT)) * np.sqrt(weights / weights.sum())


def smoothed_regret(case: Case, constants: Constants) -> float:
    estimated, times = np.array(estimates(case, constants)), np.array(list(case.values()))
    return np.average(np.log(times / times.min()), weights=(estimated.min() / estimated) ** (1 / _SOFTNESS))


def fit(cases: Sequence[Case], start: Constants) -> Constants:
    """Fit the constants' logarithms to the times by damped Gauss-Newton steps, and then one by one to the choices."""

    def at(point: np.ndarray) -> Constants:
        return Constants(*(np.array(start) * np.exp(point)).tolist())

    def errors(point: np.ndarray) -> np.ndarray:
        stacked = np.concatenate([residuals(case, at(point)) for case in cases]) / np.sqrt(len(cases))
        return np.concatenate([stacked, _DRIFT * point])

    def loss(point: np.ndarray) -> float:
        regrets = statistics.fmean(smoothed_regret(case, at(point)) for case in cases)
        return np.linalg.norm(errors(point)) + regrets

    point, axes = np.zeros(len(start)), np.eye(len(start))
    for _ in range(_NEWTON_STEPS):
        here = errors(point)
        slopes = np.stack([(errors(point + 0.03 * axis) - here) / 0.03 for axis in axes], 1)
        trials = (point - np.linalg.solve(slopes.T @ slopes + damping * axes, slopes.T @ here) for damping in _DAMPINGS)
        point = min([point, *trials], key=lambda trial: np.linalg.norm(errors(trial)))
    least = loss(point)
    for step, axis, sign in itertools.product(_STEPS, axes, (1, -1)):
        while (value := loss(trial := point + sign * step * axis)) < least:
            point, least = trial, value
    return at(point)


def main(
    file: Path,
    target: Annotated[str, typer.Option(help="h100, b200 or a100.")] = "h100",
    fits: Annotated[bool, typer.Option("--fit")] = False,
) -> None:
    chip = CHIPS[target]
    cases, shipped, suites = cases_in(file, chip), constants_of(chip)[0], suite_problems(chip)
    held_out = [case for problem, case in cases.items() if problem not in suites][_HELD_OUT - 1 :: _HELD_OUT]
    fitted = [case for case in cases.values() if case not in held_out]
    constants = fit(fitted, shipped) if fits else shipped
    for name, part in (("fitted", fitted), ("held-out", held_out)):
        regrets = [regret(case, constants) for case in part]
        errors = [
            abs(estimate / seconds - 1)
            for case in part
            for estimate, seconds in zip(estimates(case, constants), case.values(), strict=True)
        ]
        print(
            f"On {len(part)} {name} problems, the first choice takes {statistics.geometric_mean(regrets):.3f} of the "
            f"best, and {max(regrets):.2f} at worst. {len(errors)} estimates err by {statistics.fmean(errors):.1%}."
        )
    for name, old, new in zip(shipped._fields, shipped, constants, strict=True):
        if new != old:
            print(f"{name},{chip.arch},{new:.3g}")


if __name__ == "__main__":
    typer.run(main)
