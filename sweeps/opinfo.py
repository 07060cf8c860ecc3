"""PyTorch's own operator samples (OpInfo) through `from_torch`, compared with eager PyTorch.

    python sweeps/opinfo.py                                   # every sample, built with LLVM
    tirx-cuda simulate sweeps/opinfo.py --draw 2000           # a seeded draw, through our pipeline on tvm.cuda()
    python sweeps/opinfo.py --operator cumsum --variant nan   # one operator, with NaN and infinities among its inputs

It lists the samples that are wrong or crash, and fails if there is one.
"""

import collections
import random
import sys
from pathlib import Path
from typing import Annotated

import typer
from workers import on_all_cores

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.opinfo_samples import DTYPES, OPERATORS, Case, Outcome, cases_of, core_operators, drawn, run_if_accepted

from tirx_cuda.tuning.worker import Failure, Worker

SECONDS_PER_SAMPLE = 60


def run_isolated(worker: Worker, cases: list[Case]) -> list[Outcome]:
    """Run the samples of one operator. A hang, or a fault in native code, counts as a crash of one sample."""
    try:
        outcomes = worker.call(SECONDS_PER_SAMPLE * len(cases), run_if_accepted, cases)
    except Failure as failure:
        if len(cases) == 1:
            return [Outcome(cases[0], "crashed", str(failure))]
        return run_isolated(worker, cases[: len(cases) // 2]) + run_isolated(worker, cases[len(cases) // 2 :])
    if any(outcome.verdict == "crashed" for outcome in outcomes):
        worker.stop()  # a fault on the GPU ruins the process's context
    return outcomes


def summary(outcomes: list[Outcome]) -> str:
    counts = collections.Counter(outcome.verdict for outcome in outcomes)
    text = ", ".join(f"{counts[verdict]} {verdict}" for verdict in ("right", "refused", "wrong", "crashed", "skipped"))
    return f"{text}. {counts['right'] / max(1, len(outcomes) - counts['skipped']):.1%} of those that ran are right."


def main(
    operator: Annotated[list[str] | None, typer.Option(help="An OpInfo's name. All by default.")] = None,
    dtype: Annotated[list[str] | None, typer.Option(help=f"By default {', '.join(DTYPES)}.")] = None,
    variant: Annotated[str, typer.Option(help="plain, nan or symbolic.")] = "plain",
    core: Annotated[bool, typer.Option(help="Only the operators of Core ATen.")] = False,
    draw: Annotated[int, typer.Option(help="Run only this many samples.")] = 0,
    per_operator: Annotated[int, typer.Option(help="Run at most this many samples of each operator.")] = 0,
    seed: int = 0,
    verbose: Annotated[bool, typer.Option(help="List the refused and the skipped samples too.")] = False,
) -> None:
    in_core, outcomes = core_operators(), list[Outcome]()
    groups = cases_of(operator or sorted(in_core if core else OPERATORS), dtype or list(DTYPES), variant)
    if per_operator:
        groups = (sorted(random.Random(seed).sample(group, min(len(group), per_operator))) for group in groups)
    jobs = drawn(list(groups), draw, seed) if draw else filter(None, groups)
    for own in on_all_cores(run_isolated, jobs, needs_torch=True):
        for outcome in own:
            outcomes.append(outcome)
            if outcome.verdict in ("wrong", "crashed") or (verbose and outcome.verdict != "right"):
                print(outcome.verdict, *outcome.case, outcome.detail, flush=True)
        if verbose:
            print("done", own[0].case.operator, flush=True)
    accepted = {outcome.case.operator for outcome in outcomes if outcome.verdict == "right"}
    print("All operators:", summary(outcomes))
    print(
        f"The {len(accepted)} with a right sample:",
        summary([found for found in outcomes if found.case.operator in accepted]),
    )
    print("Core ATen:", summary([found for found in outcomes if found.case.operator in in_core]))
    raise typer.Exit(any(outcome.verdict in ("wrong", "crashed") for outcome in outcomes))


if __name__ == "__main__":
    typer.run(main)
