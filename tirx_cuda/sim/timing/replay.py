"""Replays a cluster's operations in time, on the SMs that it shares with copies of itself."""

import heapq
import itertools
import math
from collections import defaultdict, deque
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from .issue import SCHEDULERS, SHARED_RATE, GlobalAccess, GridWait, GroupCommit, GroupWait, Operation, Run, Unit, Wgmma
from .rates import Rates
from .sampling import GLOBAL_STORES
from .sass import SCOREBOARDS
from .trace import Copy, Event, Kind, Product, Trace
from .traffic import Misses

_SLACK = 24  # the cycles by which a warp may get ahead of the others, before they have their turn
_WGMMAS_AHEAD, _PRODUCTS_AHEAD, _LOADS_AHEAD = 2, 8, 512  # after which the issuing warp stalls. The last is in cycles.
_SHORTEST_WAIT = 16  # that is noted


class Memory(NamedTuple):
    """The cluster's fair share of the chip, in cycles."""

    l2_per_byte: float
    dram_per_byte: float
    dram_latency: float
    misses: Mapping[int, Misses]
    other_misses: Misses  # at the lines that were not surveyed
    crowding: Sequence[float]  # how many share the memory, over their average, in equal parts of the bytes loaded


class Waiting(NamedTuple):
    start: float
    end: float
    line: int
    what: str


@dataclass
class WarpTimes:
    end: float = 0
    prologue: float = math.inf  # when it came to `griddepcontrol.wait`
    waits: list[Waiting] = field(default_factory=list)


class Pipe:
    """Serves requests one after the other. It keeps the spans of time in which it was busy."""

    __slots__ = ("busy", "free", "spans")

    def __init__(self) -> None:
        self.free = self.busy = 0.0
        self.spans: list[list[float]] = []

    def reserve(self, now: float, cycles: float) -> float:
        """Returns the end."""
        if now > self.free or not self.spans:
            self.spans.append([now, now])
        self.free = self.spans[-1][1] = max(now, self.free) + cycles
        self.busy += cycles
        return self.free


class SM:
    def __init__(self, l2: Pipe, dram: Pipe) -> None:
        """A cluster's SMs pool their shares of the memory, since one may load for all."""
        self.tma, self.l1_fill, self.stores, self.l2, self.dram = Pipe(), Pipe(), Pipe(), l2, dram
        self.tensor = [Pipe() for _ in range(SCHEDULERS)]  # for wgmma. tcgen05 takes all four, and uses the first.
        self.free = [0.0] * (Unit.MEMORY * SCHEDULERS + 1)
        self.busy = self.free.copy()
        self.products = 0.0  # cycles of the tensor cores at their peak

    def utilization(self, unit: Unit) -> float:
        """The busy cycles of the busiest scheduler's unit."""
        return self.busy[-1] if unit is Unit.MEMORY else max(self.busy[unit : -1 : Unit.MEMORY])


class _Cluster:
    """One copy of the traced cluster."""

    def __init__(self, trace: Trace, start: float) -> None:
        self.lacking, self.opens = trace.gates.signals.copy(), [start] * len(trace.gates.signals)
        self.blocked = defaultdict[int, list["_Warp"]](list)
        self.running, self.end = len(trace.warps), start


_Warp = Generator[float | None, None, None]  # it yields the time at which to go on, or None to wait at a gate


class Replay:
    def __init__(self, trace: Trace, operations: Sequence[Sequence[Operation]], rates: Rates, memory: Memory) -> None:
        self._trace, self._operations, self._rates, self._memory = trace, operations, rates, memory
        l2, dram = Pipe(), Pipe()
        self.sms = [SM(l2, dram) for _ in range(1 + max(warp.rank for warp in trace.warps))]
        self.warps = [WarpTimes() for _ in trace.warps]  # of the first copy
        self.ends: list[float] = []  # of the copies, earliest first
        self._queue: list[tuple[float, int, _Warp]] = []
        self._order, self._unstarted, self._started_warps = itertools.count(), 0, 0
        self._loaded, self._all_loaded = 0.0, 1.0

    def run(self, copies: int, resident: int) -> None:
        self._unstarted, self._all_loaded = copies, max(1.0, copies * self._trace.loaded_bytes)
        for _ in range(min(copies, resident)):
            self._start(0)
        queue, order = self._queue, self._order
        while queue:
            warp = heapq.heappop(queue)[2]
            if (time := next(warp, None)) is not None:
                heapq.heappush(queue, (time, next(order), warp))
        assert len(self.ends) == copies, "the trace is one order in which every wait ends"
        self.ends.sort()

    def _start(self, time: float) -> None:
        cluster, is_first = _Cluster(self._trace, time), not self._started_warps
        for warp, operations, times in zip(self._trace.warps, self._operations, self.warps, strict=True):
            scheduler, itself = (self._started_warps + warp.index) % SCHEDULERS, list[_Warp]()
            times = times if is_first else WarpTimes()
            itself.append(self._run_warp(itself, cluster, warp.rank, scheduler, operations, time, times))
            heapq.heappush(self._queue, (time, next(self._order), itself[0]))
        self._started_warps += 1 + max(warp.index for warp in self._trace.warps)
        self._unstarted -= 1

    def _run_warp(
        self, itself: list[_Warp], cluster: _Cluster, rank: int, scheduler: int, operations: Sequence[Operation],
        now: float, times: WarpTimes,
    ) -> _Warp:  # fmt: skip
        rates, sm, queue, names = self._rates, self.sms[rank], self._queue, self._trace.gates.names
        free, busy, tensor = sm.free, sm.busy, sm.tensor[scheduler]
        units = [scheduler * Unit.MEMORY + unit for unit in range(Unit.MEMORY)] + [len(free) - 1]
        boards, board_lines = [0.0] * SCOREBOARDS, [0] * SCOREBOARDS
        groups = {board: deque[float](maxlen=64) for board in (None, *range(SCOREBOARDS))}
        issued = deque([0.0] * _PRODUCTS_AHEAD, maxlen=_PRODUCTS_AHEAD)  # when the latest MMAs end
        copied = stored = 0.0  # when the warp's cp.asyncs, and its bulk stores, are done

        def wait(until: float, line: int, what: str) -> float:
            if until - now >= _SHORTEST_WAIT:
                times.waits.append(Waiting(now, until, line, what))
            return max(now, until)

        for op in operations:
            if queue and now > queue[0][0] + _SLACK:
                yield now
            if type(op) is Run:
                waits, cycles, uses, sets, products = op
                for board in waits:
                    if boards[board] > now:
                        load = board_lines[board]
                        now = wait(boards[board], load, "global memory") if load else boards[board]
                        if queue and now > queue[0][0] + _SLACK:
                            yield now
                end = now + cycles
                for unit, use in uses:
                    index = units[unit]
                    free[index] = done = (free[index] if free[index] > now else now) + use
                    busy[index] += use
                    if done > end:
                        end = done
                for board, delay in sets:
                    if end + delay > boards[board]:
                        boards[board], board_lines[board] = end + delay, 0
                now = end
                sm.products += products / SCHEDULERS
            elif type(op) is Wgmma:
                now = wait(issued[-_WGMMAS_AHEAD], op.line, "the tensor cores")
                if queue and now > queue[0][0] + _SLACK:
                    yield now
                issued.append(tensor.reserve(now, op.cycles))
                sm.products += op.products / SCHEDULERS
                if op.commits:
                    groups[None].append(issued[-1] + rates.wgmma_latency)
            elif type(op) is Event:
                done, kind = now, op.site.kind
                if type(op.work) is Copy:
                    done = self._copy(sm, now, op.work, op.site.line, len(op.signals) > 1)
                    stored = stored if op.signals else done
                elif type(op.work) is Product:
                    now = wait(issued[0], op.site.line, "the tensor cores")
                    issued.append(self._product(rank, now, op.work))
                elif kind is Kind.COMMIT:
                    done = max(now, issued[-1]) + rates.tcgen05_latency
                elif kind is Kind.SIGNAL_AFTER_COPIES:
                    done = max(now, copied)
                elif kind is Kind.BARRIER:
                    done += rates.barrier_latency
                for gate, is_remote in op.signals:
                    delay = rates.remote_latency if op.work is None and kind is not Kind.COMMIT else rates.pair_latency
                    self._signal(cluster, gate, done + delay * is_remote)
                if op.awaits is not None:
                    if cluster.lacking[gate := op.awaits]:
                        cluster.blocked[gate] += itself
                        yield None
                    now = wait(cluster.opens[gate], op.site.line, names[gate])
            elif type(op) is GlobalAccess:
                sass = op.sass
                done, accepted = self._access(sm, now, op)
                now = wait(accepted, sass.line, "the queue to global memory")
                if sass.name == "LDGSTS":
                    copied = max(copied, done)
                elif (result := sass.result_scoreboard) is not None and done > boards[result]:
                    boards[result], board_lines[result] = done, sass.line
            elif type(op) is GroupCommit:
                groups[op.scoreboard].append(stored if op.of_bulk_copies else copied)
                if not op.of_bulk_copies:  # ptxas waits for all groups with the scoreboard alone
                    boards[op.scoreboard], board_lines[op.scoreboard] = max(boards[op.scoreboard], copied), 0
            elif type(op) is GridWait:
                times.prologue = now
            elif type(op) is GroupWait and len(group := groups[op.scoreboard]) > op.pending:
                what = "the tensor cores" if op.scoreboard is None else "its copies"
                now = wait(group[-1 - op.pending], op.line, what)
        times.end = now
        self._retire(cluster, max(now, stored))

    def _signal(self, cluster: _Cluster, gate: int, time: float) -> None:
        cluster.opens[gate] = max(cluster.opens[gate], time)
        cluster.lacking[gate] -= 1
        if not cluster.lacking[gate]:
            for warp in cluster.blocked.pop(gate, ()):
                heapq.heappush(self._queue, (cluster.opens[gate], next(self._order), warp))

    def _retire(self, cluster: _Cluster, time: float) -> None:
        cluster.running, cluster.end = cluster.running - 1, max(cluster.end, time)
        if not cluster.running:
            self.ends.append(cluster.end)
            if self._unstarted:
                self._start(cluster.end + self._rates.cta_launch)

    def _product(self, rank: int, now: float, product: Product) -> float:
        products = product.flops / self._rates.tensor_flops_per_cycle
        cycles, sms = max(products, product.shared_bytes / SHARED_RATE), self.sms[rank : rank + product.ctas]
        for sm in sms:
            sm.products += products
        return max(sm.tensor[0].reserve(now, cycles) for sm in sms)

    def _copy(self, sm: SM, now: float, copy: Copy, line: int, is_multicast: bool) -> float:
        """When a load has come, or a store has read its source."""
        rates, cycles = self._rates, self._rates.tma_issue + copy.rows
        start = sm.tma.reserve(now, cycles) - cycles
        if not copy.loads:
            return max(start + cycles, self._store(sm, start, copy.global_bytes)) + rates.shared_latency
        done = self._load(sm, start, start + cycles, copy.global_bytes, line, 1)
        return done + rates.tma_latency + rates.multicast_latency * is_multicast

    def _access(self, sm: SM, now: float, access: GlobalAccess) -> tuple[float, float]:
        """When its result has come, and when the warp may go on."""
        rates = self._rates
        if access.sass.name in GLOBAL_STORES:
            return now, self._store(sm, now, access.size) - _LOADS_AHEAD
        filled = sm.l1_fill.reserve(now, access.size / rates.load_rate)
        done = self._load(sm, now, filled, access.size, access.sass.line, access.slow)
        return done + rates.l1_latency + access.slow * (rates.l2_latency - rates.l1_latency), filled - _LOADS_AHEAD

    def _load(self, sm: SM, start: float, done: float, size: float, line: int, slow: float) -> float:
        """Delays a load for the L2 and for DRAM. Other SMs leave gaps, so it passes faster than at its fair share."""
        memory, spared = self._memory, 1 - self._rates.queueing
        misses = memory.misses.get(line, memory.other_misses)
        if size:
            part = min(int(self._loaded * len(memory.crowding) / self._all_loaded), len(memory.crowding) - 1)
            self._loaded += size
            shared = size * memory.crowding[part]
            l2, dram = shared * memory.l2_per_byte, shared * misses.from_dram * memory.dram_per_byte
            done = max(done, sm.l2.reserve(start, l2) - spared * l2, sm.dram.reserve(start, dram) - spared * dram)
        return done + slow * misses.delayed * memory.dram_latency * (size > 0 or slow < 1)

    def _store(self, sm: SM, now: float, size: float) -> float:
        l2_per_byte = self._memory.l2_per_byte * len(self.sms) / self._rates.l2_store_share
        return sm.stores.reserve(now, size * max(1 / self._rates.store_rate, l2_per_byte))
