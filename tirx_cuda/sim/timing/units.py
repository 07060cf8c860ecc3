"""What warps compete for: an SM's units, and its cluster's share of the L2 and of DRAM. Times are in cycles."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .issue import SCHEDULERS, GlobalAccess, Unit
from .rates import Rates
from .sampling import GLOBAL_STORES
from .trace import Copy
from .traffic import Misses

_QUEUED_ACCESSES = 512  # the cycles of loads or stores that may wait, before the warp that issues more stalls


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


class MemoryShare(NamedTuple):
    """A cluster's SMs pool theirs, since one may load for all."""

    l2_per_byte: float
    dram_per_byte: float
    dram_latency: float
    misses: Mapping[int, Misses]
    other_misses: Misses  # at the lines that were not surveyed
    crowding: Sequence[float]  # how many share the memory, over their average, in equal parts of `total_bytes`
    total_bytes: float


class Memory:
    def __init__(self, share: MemoryShare, rates: Rates, sms: int) -> None:
        self.l2, self.dram, self._share, self._loaded = Pipe(), Pipe(), share, 0.0
        self._spared = 1 - rates.queueing
        self.cycles_per_stored_byte = max(1 / rates.store_rate, share.l2_per_byte * sms / rates.l2_store_share)

    def load(self, start: float, done: float, size: float, line: int, slow: float) -> float:
        """Delays a load that would be `done`. Other SMs leave gaps, so it passes faster than at its fair share."""
        share = self._share
        misses = share.misses.get(line, share.other_misses)
        if size:
            part = min(int(self._loaded * len(share.crowding) / max(share.total_bytes, 1)), len(share.crowding) - 1)
            self._loaded += size
            l2 = size * share.crowding[part] * share.l2_per_byte
            dram = size * share.crowding[part] * share.dram_per_byte * misses.from_dram
            done = max(done, self.l2.reserve(start, l2) - self._spared * l2)
            done = max(done, self.dram.reserve(start, dram) - self._spared * dram)
        return done + slow * misses.delayed * share.dram_latency * (size > 0 or slow < 1)


class SM:
    def __init__(self, memory: Memory, rates: Rates) -> None:
        self.memory, self._rates = memory, rates
        self.tma, self.l1_fill, self.stores = Pipe(), Pipe(), Pipe()
        self.tensor = [Pipe() for _ in range(SCHEDULERS)]  # for wgmma. tcgen05 takes all four, and uses the first.
        self.products = 0.0  # cycles of the tensor cores at their peak
        # When each scheduler's units are free, and last the one that they share. These are too busy for a `Pipe`.
        self.free = [0.0] * (Unit.MEMORY * SCHEDULERS + 1)
        self.busy = self.free.copy()

    def units_of(self, scheduler: int) -> list[int]:
        """The positions in `free` and `busy`, by `Unit`."""
        return [scheduler * Unit.MEMORY + unit for unit in range(Unit.MEMORY)] + [len(self.free) - 1]

    def busy_cycles(self, unit: Unit) -> float:
        return max(self.busy[self.units_of(scheduler)[unit]] for scheduler in range(SCHEDULERS))

    def copy(self, now: float, copy: Copy, line: int, is_multicast: bool) -> float:
        """When a load has come, or a store has read its source."""
        rates, cycles = self._rates, self._rates.tma_issue + copy.rows
        start = self.tma.reserve(now, cycles) - cycles
        if not copy.loads:
            return max(start + cycles, self._store(start, copy.global_bytes)) + rates.shared_latency
        done = self.memory.load(start, start + cycles, copy.global_bytes, line, 1)
        return done + rates.tma_latency + rates.multicast_latency * is_multicast

    def access(self, now: float, access: GlobalAccess) -> tuple[float, float]:
        """When its result has come, and when the warp may go on."""
        rates = self._rates
        if access.sass.name in GLOBAL_STORES:
            return now, self._store(now, access.size) - _QUEUED_ACCESSES
        filled = self.l1_fill.reserve(now, access.size / rates.load_rate)
        done = self.memory.load(now, filled, access.size, access.sass.line, access.slow)
        return done + rates.l1_latency + access.slow * (rates.l2_latency - rates.l1_latency), filled - _QUEUED_ACCESSES

    def _store(self, now: float, size: float) -> float:
        return self.stores.reserve(now, size * self.memory.cycles_per_stored_byte)
