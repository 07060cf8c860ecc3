"""A machine that writes down what one of its clusters does."""

import math
from typing import Any

from ..machine.barriers import MBarrier
from ..machine.state import Machine
from ..machine.threads import Warp
from .trace import Gates, WarpTrace

_ENOUGH_GATES = 1024  # for each CTA: about 500 steps of a mainloop
_QUIET_GATES = 16  # with no store, which show that an epilogue is over


class LongEnoughError(Exception):
    """Cuts a trace short. What a persistent kernel does later repeats what it has done."""


class Recorder(Machine):
    def __init__(self, cluster: int, resident_clusters: int, may_cut: bool, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.stores, self._stores_checked, self._was_storing = 0, 0, False
        self._next_check = 0 if may_cut else math.inf
        self.clusters, self._resident = [cluster], resident_clusters
        self.gates, self.warps, self.tensor_columns = Gates(), dict[Warp, WarpTrace](), 0
        self._signalled: list[tuple[MBarrier, int, int]] = []
        self._unrecorded = WarpTrace(0, 0)

    def trace_of(self, warp: Warp) -> WarpTrace:
        """Other clusters run only if the traced one polls for them. What they do is thrown away."""
        if (trace := self.warps.get(warp)) is not None:
            return trace
        if warp.cta.cluster.index != self.clusters[0]:
            return self._unrecorded
        return self.warps.setdefault(warp, WarpTrace(warp.cta.rank, warp.index))

    def note_signal(self, barrier: MBarrier, rank: int) -> None:
        self._signalled.append((barrier, barrier.phase, rank))

    def take_signals(self, warp: Warp) -> tuple[tuple[int, bool], ...]:
        """Those of the instruction that has just run. Its asynchronous part takes effect now, so that it shows."""
        if len(self.gates.signals) >= self._next_check:
            self._cut_after_a_tile(len(warp.cta.cluster.ctas))
        for queue in list(self.in_flight):
            queue.land(queue.issued)
        signals = tuple(
            (self.gates.signal((barrier, phase), barrier.name), rank != warp.cta.rank)
            for barrier, phase, rank in dict.fromkeys(self._signalled)
        )
        self._signalled.clear()
        return signals

    def _cut_after_a_tile(self, ctas: int) -> None:
        """So the trace has whole tiles, each with its epilogue."""
        gates, is_storing = len(self.gates.signals) / ctas, self.stores > self._stores_checked
        if self._was_storing and gates >= _ENOUGH_GATES * (1 + is_storing):
            raise LongEnoughError
        self._stores_checked, self._was_storing, self._next_check = (
            self.stores,
            is_storing,
            (gates + _QUIET_GATES) * ctas,
        )

    def cancel_cluster(self, earlier: int) -> int | None:
        """Resident clusters that work at one pace take the waiting ones in turn."""
        index = self.clusters[-1] + self._resident
        if index not in self.waiting:
            return None
        self.waiting.remove(index)
        self.clusters.append(index)
        return index


def recorder_of(warp: Warp) -> Recorder:
    assert isinstance(warp.machine, Recorder)
    return warp.machine
