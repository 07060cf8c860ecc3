"""Replays a cluster's operations in time, on the SMs that it shares with copies of itself."""

import heapq
import itertools
import math
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .issue import (
    SCHEDULERS,
    SHARED_RATE,
    GateWait,
    GlobalAccess,
    GridWait,
    GroupCommit,
    GroupWait,
    Operation,
    Run,
    Wgmma,
)
from .rates import Rates
from .sass import SCOREBOARDS
from .trace import Copy, Event, Kind, Product, Trace
from .units import SM, Memory, MemoryShare

_SLACK = 24  # the cycles by which a warp may get ahead of the others, before they have their turn
_WGMMAS_AHEAD, _PRODUCTS_AHEAD = 2, 8  # in flight, after which the issuing warp stalls
_SHORTEST_WAIT = 16  # that is noted
_TENSOR_CORES = "the tensor cores"


class Waiting(NamedTuple):
    start: float
    end: float
    line: int
    what: str


class Replay:
    def __init__(
        self, trace: Trace, operations: Sequence[Sequence[Operation]], rates: Rates, share: MemoryShare
    ) -> None:
        self.trace, self.rates, self._operations = trace, rates, operations
        ranks = range(1 + max(warp.rank for warp in trace.warps))
        self.memory = Memory(share, rates, len(ranks))
        self.sms = [SM(self.memory, rates) for _ in ranks]
        self.warps: list[TimedWarp] = []  # of the first copy
        self.ends: list[float] = []  # of the copies, earliest first
        self.ready: list[tuple[float, int, TimedWarp]] = []  # a heap
        self._order, self._unstarted, self._started_warps = itertools.count(), 0, 0

    def run(self, copies: int, resident: int) -> None:
        self._unstarted = copies
        for _ in range(min(copies, resident)):
            self._start(0)
        while self.ready:
            heapq.heappop(self.ready)[2].advance()
        assert len(self.ends) == copies, "the trace is one order in which every wait ends"
        self.ends.sort()

    def resume(self, warp: "TimedWarp", time: float) -> None:
        heapq.heappush(self.ready, (time, next(self._order), warp))

    def finish(self, time: float) -> None:
        """A copy has exited, and makes room for the next."""
        self.ends.append(time)
        if self._unstarted:
            self._start(time + self.rates.cta_launch)

    def _start(self, time: float) -> None:
        cluster, warps = _Cluster(self, time), []
        for warp, operations in zip(self.trace.warps, self._operations, strict=True):
            warps.append(
                TimedWarp(cluster, warp.rank, (self._started_warps + warp.index) % SCHEDULERS, operations, time)
            )
            self.resume(warps[-1], time)
        self.warps = self.warps or warps
        self._started_warps += 1 + max(warp.index for warp in self.trace.warps)
        self._unstarted -= 1


class _Cluster:
    """One copy of the traced cluster."""

    def __init__(self, replay: Replay, start: float) -> None:
        self.replay, signals = replay, replay.trace.gates.signals
        self.lacking, self.opens = signals.copy(), [start] * len(signals)
        self.blocked = defaultdict[int, list[TimedWarp]](list)
        self._running, self._end = len(replay.trace.warps), start

    def signal(self, gate: int, time: float) -> None:
        self.opens[gate] = max(self.opens[gate], time)
        self.lacking[gate] -= 1
        for warp in () if self.lacking[gate] else self.blocked.pop(gate, ()):
            self.replay.resume(warp, self.opens[gate])

    def retire(self, time: float) -> None:
        self._running, self._end = self._running - 1, max(self._end, time)
        if not self._running:
            self.replay.finish(self._end)


class TimedWarp:
    """Each of its methods for an operation returns True if the warp has paused, and must try that one again."""

    def __init__(
        self, cluster: _Cluster, rank: int, scheduler: int, operations: Sequence[Operation], start: float
    ) -> None:
        self.now = start  # and after the replay, its exit
        self.prologue = math.inf  # when it came to `griddepcontrol.wait`
        self.waits: list[Waiting] = []
        self._cluster, self._replay, self._rates, self._rank = cluster, cluster.replay, cluster.replay.rates, rank
        self._sm = cluster.replay.sms[rank]
        self._units, self._tensor = self._sm.units_of(scheduler), self._sm.tensor[scheduler]
        self._operations, self._next = operations, 0
        self._scoreboards, self._loads = (
            [0.0] * SCOREBOARDS,
            [0] * SCOREBOARDS,
        )  # and the line of each one's global load
        self._groups = {board: deque[float](maxlen=64) for board in (None, *range(SCOREBOARDS))}
        self._products = deque([0.0] * _PRODUCTS_AHEAD, maxlen=_PRODUCTS_AHEAD)  # when the latest MMAs end
        self._copied = self._stored = 0.0  # when its cp.asyncs, and its bulk stores, are done

    def advance(self) -> None:
        while self._next < len(self._operations):
            operation = self._operations[self._next]
            if self._lets_others_go() or _METHODS[type(operation)](self, operation):
                return
            self._next += 1
        self._cluster.retire(max(self.now, self._stored))

    def _lets_others_go(self) -> bool:
        """Units serve in the order of the requests, which must therefore come in the order of time."""
        if is_ahead := bool(ready := self._replay.ready) and self.now > ready[0][0] + _SLACK:
            self._replay.resume(self, self.now)
        return is_ahead

    def _wait(self, until: float, line: int, what: str) -> None:
        if until > self.now:
            if line and until - self.now >= _SHORTEST_WAIT:
                self.waits.append(Waiting(self.now, until, line, what))
            self.now = until

    def run(self, run: Run) -> bool:
        scoreboards, free, busy = self._scoreboards, self._sm.free, self._sm.busy
        for board in run.waits:
            self._wait(scoreboards[board], self._loads[board], "global memory")
        if run.waits and self._lets_others_go():
            return True
        now = self.now
        end = now + run.cycles
        for unit, cycles in run.uses:
            index = self._units[unit]
            free[index] = done = (free[index] if free[index] > now else now) + cycles
            busy[index] += cycles
            if done > end:
                end = done
        for board, delay in run.sets:
            if end + delay > scoreboards[board]:
                scoreboards[board], self._loads[board] = end + delay, 0
        self.now = end
        self._sm.products += run.products / SCHEDULERS
        return False

    def wgmma(self, wgmma: Wgmma) -> bool:
        self._wait(self._products[-_WGMMAS_AHEAD], wgmma.line, _TENSOR_CORES)
        if self._lets_others_go():
            return True
        self._products.append(self._tensor.reserve(self.now, wgmma.cycles))
        self._sm.products += wgmma.products / SCHEDULERS
        if wgmma.commits:
            self._groups[None].append(self._products[-1] + self._rates.wgmma_latency)
        return False

    def event(self, event: Event) -> None:
        rates, kind, done, remote = self._rates, event.site.kind, self.now, self._rates.remote_latency
        if isinstance(event.work, Copy):
            done, remote = self._sm.copy(done, event.work, event.site.line, len(event.signals) > 1), rates.pair_latency
            self._stored = self._stored if event.signals else done
        elif isinstance(event.work, Product):
            self._tcgen05(event.work, event.site.line)
        elif kind is Kind.COMMIT:
            done, remote = max(done, self._products[-1]) + rates.tcgen05_latency, rates.pair_latency
        elif kind is Kind.SIGNAL_AFTER_COPIES:
            done = max(done, self._copied)
        elif kind is Kind.BARRIER:
            done += rates.barrier_latency
        for gate, is_remote in event.signals:
            self._cluster.signal(gate, done + remote * is_remote)

    def _tcgen05(self, product: Product, line: int) -> None:
        self._wait(self._products[0], line, _TENSOR_CORES)
        at_peak, sms = (
            product.flops / self._rates.tensor_flops_per_cycle,
            self._replay.sms[self._rank :][: product.ctas],
        )
        for sm in sms:
            sm.products += at_peak
        cycles = max(at_peak, product.shared_bytes / SHARED_RATE)
        self._products.append(max(sm.tensor[0].reserve(self.now, cycles) for sm in sms))

    def wait_at_gate(self, wait: GateWait) -> bool:
        if self._cluster.lacking[wait.gate]:
            self._cluster.blocked[wait.gate].append(self)
            return True
        self._wait(self._cluster.opens[wait.gate], wait.line, self._replay.trace.gates.names[wait.gate])
        return False

    def access(self, access: GlobalAccess) -> None:
        (done, accepted), board = self._sm.access(self.now, access), access.sass.result_scoreboard
        self._wait(accepted, access.sass.line, "the queue to global memory")
        if access.sass.name == "LDGSTS":
            self._copied = max(self._copied, done)
        elif board is not None and done > self._scoreboards[board]:
            self._scoreboards[board], self._loads[board] = done, access.sass.line

    def commit_group(self, commit: GroupCommit) -> None:
        board = commit.scoreboard
        self._groups[board].append(self._stored if commit.of_bulk_copies else self._copied)
        if not commit.of_bulk_copies:  # ptxas waits for all groups with the scoreboard alone
            self._scoreboards[board], self._loads[board] = max(self._scoreboards[board], self._copied), commit.line

    def wait_for_group(self, wait: GroupWait) -> None:
        if len(ends := self._groups[wait.scoreboard]) > wait.pending:
            self._wait(ends[-1 - wait.pending], wait.line, _TENSOR_CORES if wait.scoreboard is None else "its copies")

    def wait_for_grid(self, wait: GridWait) -> None:
        self.prologue = self.now


_METHODS: dict[type, Callable[[TimedWarp, Any], bool | None]] = {
    Run: TimedWarp.run,
    Wgmma: TimedWarp.wgmma,
    Event: TimedWarp.event,
    GateWait: TimedWarp.wait_at_gate,
    GlobalAccess: TimedWarp.access,
    GroupCommit: TimedWarp.commit_group,
    GroupWait: TimedWarp.wait_for_group,
    GridWait: TimedWarp.wait_for_grid,
}
