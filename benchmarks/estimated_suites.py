"""The profiler's estimate of each shape of the benchmark, against the least time that the chip allows. No GPU.

The floor is the launch, and then the longer of the MMAs at their published peak and of each operand moved once at the
rate that DRAM reaches in practice.
"""

import statistics
from collections import defaultdict
from typing import Annotated

import typer

import tirx_cuda
from tirx_cuda.backend.rates import rates_of
from tirx_cuda.backend.targets import CHIPS, target_of
from tirx_cuda.cli.options import brief
from tirx_cuda.planning.choice import shortlist
from tirx_cuda.suites.goals import shipped_shapes
from tirx_cuda.tuning.shapes import describe


def main(
    suites: Annotated[list[str] | None, typer.Argument(help="By default all.")] = None,
    target: str = "h100",
    top: Annotated[int, typer.Option(help="Also profile so many other configs, and compare with their best.")] = 0,
) -> None:
    chip, ratios = CHIPS[target], defaultdict(list)
    rates = rates_of(chip)
    for shape in (each for each in shipped_shapes(chip) if not suites or each.suite in suites):
        problem, arguments = shape.problem, shape.problem.placeholders()
        configs = [None, *(shortlist(problem, problem, chip, top) if top else ())]
        kernels = [tirx_cuda.compile(problem, target_of(chip), each) for each in configs]
        times, work = [each.profile(*arguments.values()).seconds for each in kernels], problem.work(chip, arguments)
        floor = rates["pdl_launch_seconds"] + max(work.compute_seconds, work.memory_seconds / rates["dram_efficiency"])
        ratios[shape.suite].append(times[0] / floor)
        print(f"{shape.suite} {describe(shape)}: {times[0] * 1e6:.1f} us, {times[0] / floor:.2f} of the floor")
        for seconds, kernel in sorted(zip(times, kernels, strict=True), key=lambda each: each[0]):
            print(f"    {seconds / times[0]:.2f} {brief(kernel.variants[-1].config)}", flush=True)
    for suite, each in ratios.items():
        print(f"{suite}: {statistics.geometric_mean(each):.2f} of the floor, and {max(each):.2f} at worst")


if __name__ == "__main__":
    typer.run(main)
