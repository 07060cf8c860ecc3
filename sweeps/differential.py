"""Runs many drawn cases on all cores, and lists those that fail. docs/architecture.md has the commands."""

import functools
import sys
from pathlib import Path
from typing import Annotated

import typer
from workers import on_all_cores

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import drawn_calls, drawn_kernels, drawn_programs, drawn_rows, machines

from tirx_cuda.backend import driver
from tirx_cuda.tuning.worker import Failure

KINDS = {
    "te": drawn_programs.check_te,
    "call": drawn_calls.check_call,
    "relax": drawn_programs.check_relax,
    "kernel": drawn_kernels.check_kernel,
    "rows": drawn_rows.check_te,
    "relax-rows": drawn_rows.check_relax,
    "sort": drawn_rows.check_sort,
    "scatter": drawn_rows.check_scatter,
}
TURNS = ("te", "call", "te", "call", "relax", "rows", "rows", "relax-rows", "sort", "scatter")
TIMEOUT = 300


def has_failed(only, machine, worker, seed):
    kind = only or TURNS[seed % len(TURNS)]
    try:
        worker.call(TIMEOUT, KINDS[kind], seed, machine)
    except Failure as failure:
        print(f"{kind} {seed}: {failure}", flush=True)
        worker.stop()  # a fault on the GPU ruins the process's context
        return True
    finally:
        if seed % 200 == 0:
            print(f"At seed {seed}.", file=sys.stderr, flush=True)
    return False


def main(
    count: int,
    first: Annotated[int, typer.Argument(help="The first seed.")] = 0,
    kind: Annotated[str | None, typer.Argument(help=f"One of {', '.join(KINDS)}.")] = None,
    gpu: Annotated[bool, typer.Option(help="Run every case on the local GPU, whatever chip it drew.")] = False,
) -> None:
    if kind not in (None, *KINDS):
        raise typer.BadParameter(f"The kind is {kind}, but it must be one of {', '.join(KINDS)}.")
    if gpu:
        driver.require_gpu("Leave out --gpu, and run the sweep under `tirx-cuda simulate`.")
    machine = machines.LocalGpu() if gpu else machines.SIMULATOR
    failed = sum(on_all_cores(functools.partial(has_failed, kind, machine), range(first, first + count)))
    print(f"{failed} of {count} cases failed.")
    raise typer.Exit(failed > 0)


if __name__ == "__main__":
    typer.run(main)
