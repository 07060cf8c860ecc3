"""Times many configs of GEMMs on the local GPU, or with `--target` on the profiler, for cost_model_fit.py.

Each problem gets the tuner's shortlist and a random draw of other configs, so that the fit also sees what the cost
model overlooks. Results are not checked here. `tirx-cuda selftest` does that.
"""

import contextlib
import functools
import itertools
import random
import statistics
from pathlib import Path
from typing import Annotated

import typer
from drawn_gemms import Times, append_times, drawn_problems, read_times, suite_problems

from tirx_cuda.backend.chips import Chip
from tirx_cuda.backend.driver import local_chip
from tirx_cuda.backend.targets import CHIPS
from tirx_cuda.planning.choice import ranking, shortlist
from tirx_cuda.schedules.core.problem import Problem
from tirx_cuda.schedules.core.template import Config
from tirx_cuda.tuning import timing
from tirx_cuda.tuning.builders import Builders
from tirx_cuda.tuning.builds import Compilation, Profiling, WorkloadOf, run_on_gpu
from tirx_cuda.tuning.worker import Failure, Worker

_USUAL_RANK = 6
_WITHIN = 1.4  # a drawn config's estimate over the best one's
_TIMEOUT = 30


def configs_to_time(problem: Problem, chip: Chip, count: int) -> list[Config]:
    """The templates take turns in the draw, which prefers a template's better configs."""
    draw, ranked, queues = random.Random(problem.describe()), ranking(problem, chip), {}
    for seconds, config in ranked:
        if seconds < _WITHIN * ranked[0][0]:
            queues.setdefault(type(config), []).append(config)
    chosen = dict.fromkeys(shortlist(problem, problem, chip, count // 3))
    while len(chosen) < count and any(queues.values()):
        for queue in filter(None, queues.values()):
            chosen[queue.pop(min(len(queue) - 1, int(draw.expovariate(1 / _USUAL_RANK))))] = None
    return list(chosen)


def measure(make_workload, builds: list[Compilation]) -> Times:
    workload = make_workload()
    runs = {build.config: build.start(run_on_gpu, workload).seconds for build in builds}
    return {config: statistics.fmean(samples) for config, samples in timing.compare(runs, 2).items()}


def main(
    file: Path,
    target: Annotated[str | None, typer.Option(help="Profile for this chip, such as b200.")] = None,
    shapes: Annotated[int, typer.Option(help="The first so many of the draw.")] = 100,
    configs: Annotated[int, typer.Option(help="For each shape. Those that the file has are skipped.")] = 18,
    suites: Annotated[bool, typer.Option(help="Also time the GEMMs of the benchmark suites.")] = False,
) -> None:
    chip, planned = CHIPS[target] if target else local_chip(), []
    known = read_times(file, chip) if file.exists() else {}
    with contextlib.closing(Builders()) as builders, contextlib.ExitStack() as stack:
        stack.callback((gpu := Worker()).stop)
        for problem in [*itertools.islice(drawn_problems(chip), shapes), *(suite_problems(chip) if suites else ())]:
            new = (config for config in configs_to_time(problem, chip, configs) if config not in known.get(problem, ()))
            if builds := [Compilation(problem, chip, config) for config in new]:
                jobs = [Profiling(build, problem.placeholders) for build in builds] if target else builds
                builders.submit(jobs if target else [WorkloadOf(problem, chip), *jobs])
                planned.append((problem, dict(zip(builds, jobs, strict=True))))
        for problem, jobs in planned:
            try:
                times = {build.config: builders.wait_for(job) for build, job in jobs.items()}
                if not target:
                    workload = builders.ready_workload(WorkloadOf(problem, chip))
                    times = gpu.call(_TIMEOUT, functools.partial(measure, workload, list(jobs)))
                append_times(file, chip, problem, times)
            except Failure as failure:
                print(f"{problem.describe()}: {failure}", flush=True)


if __name__ == "__main__":
    typer.run(main)
