"""The profiler's estimate of each shape of the benchmark, against the least time that the chip allows. No GPU.

The floor is the launch, and then the longer of the MMAs at their published peak and of each operand moved once at the
rate that DRAM reaches in practice. Narrow and sparse weights are also set beside our 16-bit kernel, and
Llama 3 8B's attention beside published times. Those are from ai-dynamo/aiconfigurator at 095f58a (Apache-2.0), which
timed SGLang's kernels.
"""

import csv
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Annotated

import typer

import tirx_cuda
from tirx_cuda.backend.rates import rates_of
from tirx_cuda.backend.targets import CHIPS, target_of
from tirx_cuda.cli.options import brief
from tirx_cuda.planning.choice import shortlist
from tirx_cuda.schedules import Problem
from tirx_cuda.suites.goals import shipped_shapes
from tirx_cuda.tuning.shapes import describe

with Path(__file__).with_name("published_attention.csv").open() as file:
    _PUBLISHED = {
        (row["chip"], *(int(row[name]) for name in ("batch", "queries", "keys"))): float(row["microseconds"]) / 1e6
        for row in csv.DictReader(file)
    }


def _peer_seconds(problem: Problem, target: str) -> float | None:
    if isinstance(problem, tirx_cuda.Attention) and problem.kv_heads == 8 and problem.depth == 128:
        return _PUBLISHED.get((target, problem.batch, problem.queries, problem.keys))
    if isinstance(problem, tirx_cuda.Gemm) and problem.b.format.is_weight_only:
        dense = tirx_cuda.Gemm(m=problem.m, n=problem.n, k=problem.k, b_layout="nk")
        return tirx_cuda.compile(dense, target_of(CHIPS[target])).profile(*dense.placeholders().values()).seconds
    return None


def main(
    suites: Annotated[list[str] | None, typer.Argument(help="By default all.")] = None,
    target: str = "h100",
    top: Annotated[int, typer.Option(help="Also profile so many other configs, and compare with their best.")] = 0,
) -> None:
    chip, ratios, speedups = CHIPS[target], defaultdict(list), defaultdict(list)
    rates = rates_of(chip)
    for shape in (each for each in shipped_shapes(chip) if not suites or each.suite in suites):
        if isinstance(shape.problem, tirx_cuda.Experts):  # its sort must really run: see tests/experts/estimates.py
            continue
        problem, arguments = shape.problem, shape.problem.placeholders()
        configs = [None, *(shortlist(problem, problem, chip, top) if top else ())]
        kernels = [tirx_cuda.compile(problem, target_of(chip), each) for each in configs]
        times, work = [each.profile(*arguments.values()).seconds for each in kernels], problem.work(chip, arguments)
        floor = rates["pdl_launch_seconds"] + max(work.compute_seconds, work.memory_seconds / rates["dram_efficiency"])
        ratios[shape.suite].append(times[0] / floor)
        print(f"{shape.suite} {describe(shape)}: {times[0] * 1e6:.1f} us, {times[0] / floor:.2f} of the floor")
        if peer := _peer_seconds(problem, target):
            speedups[shape.suite].append(peer / times[0])
            print(f"    {peer / times[0]:.2f} times as fast as its peer")
        for seconds, kernel in sorted(zip(times, kernels, strict=True), key=lambda each: each[0]):
            print(f"    {seconds / times[0]:.2f} {brief(kernel.variants[-1].config)}", flush=True)
    for suite, each in ratios.items():
        print(f"{suite}: {statistics.geometric_mean(each):.2f} of the floor, and {max(each):.2f} at worst")
        if own := speedups[suite]:
            print(f"    {statistics.geometric_mean(own):.2f} times as fast as its peers, and {min(own):.2f} at worst")


if __name__ == "__main__":
    typer.run(main)
