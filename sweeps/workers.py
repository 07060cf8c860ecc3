"""Runs a sweep on all cores. The work is done in worker processes, so that a crash or a hang costs only one job."""

import gc
import os
import queue
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tirx_cuda.tuning.worker import Worker

_ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
_JOBS_PER_PROCESS = 200  # a process keeps every kernel that it has loaded


def on_all_cores(run: Callable[[Worker, Any], Any], jobs: Iterable[Any], *, needs_torch: bool = False) -> Iterator[Any]:
    """Yield `run(worker, job)` for each job, in order. No two calls have the same worker at once."""
    idle, cores = queue.SimpleQueue(), len(os.sched_getaffinity(0))
    workers = [Worker(needs_torch=needs_torch, variables=_ONE_THREAD) for _ in range(cores)]
    for worker in workers:
        idle.put((worker, 0))

    def with_worker(job: Any) -> Any:
        worker, done = idle.get()
        try:
            if done % _JOBS_PER_PROCESS == 0:
                worker.stop()
            worker.call(0, gc.freeze)  # otherwise the garbage collector keeps rescanning TVM's modules
            return run(worker, job)
        finally:
            idle.put((worker, done + 1))

    try:
        with ThreadPoolExecutor(cores) as pool:
            yield from pool.map(with_worker, jobs)
    finally:
        for worker in workers:
            worker.stop()
