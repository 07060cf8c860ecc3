"""Runs one cluster of an instrumented kernel on the simulator."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..errors import DeadlockError
from ..launching import Argument, bind
from ..machine.scheduler import Scheduler
from ..machine.shape import Shape
from .instrumenting import Instrumented
from .recorder import LongEnoughError, Recorder
from .sampling import SECTOR_BYTES
from .trace import Trace

MOST_STEPS = 5_000_000
_LONG_TURN = 256  # instructions that a warp runs at a time
_NEIGHBOURS = 1 << 16  # of the traced cluster, which may start if it polls for them, or whose work it may take


@dataclass(frozen=True)
class Launch:
    shape: Shape
    args: Sequence[Argument]
    names: Sequence[str] | None
    max_steps: int


class _TracedError(Exception):
    """Ends the run when the traced cluster has exited."""


def record(
    kernel: Instrumented, launch: Launch, cluster: int, resident_clusters: int, *, may_cut: bool
) -> tuple[Trace, Recorder]:
    """The caller's arrays are not written."""
    try:
        return _record(kernel, launch, cluster, resident_clusters, may_cut, _LONG_TURN)
    except DeadlockError:
        # Some kernels hang only if a warp falls a whole phase behind, which a chip's even pace may never let happen.
        return _record(kernel, launch, cluster, resident_clusters, may_cut, 1)


def _record(
    kernel: Instrumented, launch: Launch, cluster: int, resident_clusters: int, may_cut: bool, turn: int
) -> tuple[Trace, Recorder]:
    memory, parameters = bind(kernel.program, launch.args, launch.names, checks=False)
    for window in memory.windows.values():
        window.memory.copies_on_write = True
    recorder = Recorder(
        cluster, resident_clusters, may_cut, kernel.program, launch.shape, memory, parameters,
        dependent=False, seed=0, max_steps=launch.max_steps, chip_rounding=False,
    )  # fmt: skip

    def stop_if_traced(done: int, total: int) -> None:
        if not any(warp.alive for warp in recorder.warps):
            raise _TracedError

    others = range(max(0, cluster - _NEIGHBOURS), min(cluster + _NEIGHBOURS, math.prod(launch.shape.clusters)))
    is_cut = False
    try:
        Scheduler(recorder, [turn]).run(sorted(others, key=lambda other: abs(other - cluster)), stop_if_traced)
    except (_TracedError, LongEnoughError) as end:
        is_cut = isinstance(end, LongEnoughError)
    warps = sorted(recorder.warps.values(), key=lambda warp: (warp.rank, warp.index))
    for warp in warps:
        for line, sums in warp.accesses.items():
            size = sums.fetched * SECTOR_BYTES * sums.visits / sums.sampled
            if sums.stores:
                warp.stored += size
            elif size:
                warp.loaded[line] += round(size)
    return Trace(recorder.clusters, warps, recorder.gates, recorder.tensor_columns, kernel.with_data, is_cut), recorder
