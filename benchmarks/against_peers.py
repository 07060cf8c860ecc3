"""The profiler's estimate of our kernel, against its estimate of the best open kernel for the same problem.

FOLDER is that of profiler_accuracy.py. Both kernels get the same chip and the same state of the L2. It needs no GPU.
"""

import statistics
from collections import defaultdict
from pathlib import Path

import typer
from profiler_accuracy import Record, estimate, observed, read_records

import tirx_cuda
from tirx_cuda.backend.chips import PARTS
from tirx_cuda.backend.targets import target_of
from tirx_cuda.cli.options import brief

_FEW_ROWS, _CONTENDERS = 128, 3  # the peers with the least published times are profiled


def main(folder: Path) -> None:
    cases, ratios = defaultdict[tuple[str, tirx_cuda.Gemm], list[Record]](list), defaultdict(list)
    for record in sorted(read_records(folder), key=lambda each: each["measured_us"]):
        if "gemm" in record:
            cases[record["part"], tirx_cuda.Gemm(**record["gemm"])].append(record)
    for (part, problem), records in cases.items():
        times = [(estimate(each, observed(each, folder), {}).seconds, each) for each in records[:_CONTENDERS]]
        (theirs, best), kernel = (
            min(times, key=lambda each: each[0]),
            tirx_cuda.compile(problem, target_of(PARTS[part])),
        )
        ours = kernel.profile(*problem.placeholders().values(), warm_l2=best["warm_l2"]).seconds
        ratios[part, best["source"], "few rows" if (problem.m or 0) <= _FEW_ROWS else "large"].append(theirs / ours)
        print(f"{part} {best['label']}: {theirs * 1e6:.1f} / {ours * 1e6:.1f} us = {theirs / ours:.2f}")
        print(f"    {brief(kernel.variants[0].config)}", flush=True)
    for kind, each in sorted(ratios.items()):
        print(f"{', '.join(kind)}: {len(each)} shapes, {statistics.geometric_mean(each):.2f}, at worst {min(each):.2f}")


if __name__ == "__main__":
    typer.run(main)
