"""From one cluster to the chip: waves, each SM's share of the memory, and the clock under the power cap."""

import heapq
import math
from collections import Counter

import numpy as np

from .issue import Unit, operations_of
from .observing import Observed
from .rates import Rates
from .replay import Replay
from .traffic import Misses
from .units import MemoryShare

_L2_BUS = 64  # bytes in a cycle for each SM, which `l2_power` is given for
_PARTS = 60  # of the busiest SM's work, each with its own share of the memory


class Estimate:
    """The busiest SM runs copies of the traced cluster, as many as give it its share of the grid's work."""

    def __init__(self, observed: Observed, rates: Rates) -> None:
        self.observed, self.rates = observed, rates
        self._deal_the_grid()
        self._count_bytes()
        self._operations = [operations_of(warp, observed.walker, rates) for warp in observed.trace.warps]
        self.hertz = rates.hertz
        self._replay()
        if (capped := self._capped_hertz()) < 0.99 * self.hertz:
            self.hertz = capped
            self._replay()
            # At the lower clock memory is faster in cycles, and the load a little higher.
            self.hertz = math.sqrt(self.hertz * self._capped_hertz())

    def _deal_the_grid(self) -> None:
        """Work is counted in copies of the trace, by the bytes that they load."""
        observed, trace, resident = self.observed, self.observed.trace, self.observed.occupancy.ctas
        work = observed.traffic.work if trace.loaded_bytes else np.ones_like(observed.traffic.work)
        own, places = float(work[trace.clusters].sum()), self.rates.resident_clusters(observed.cluster_size)
        most = max(_dealt(work.tolist(), places))
        self._crowding = _crowding(_dealt(work.tolist(), places * resident))
        # A cluster that takes others' work stays for as long as there is any.
        self.ctas_in_turn = resident if len(trace.clusters) > 1 else round(max(1, most / own))
        traced = trace.loaded_bytes if trace.is_cut else own
        self.copies_in_grid, self.copies = float(work.sum() / traced), max(1, most / traced)  # on the busiest SMs
        self.busy_share = self.copies_in_grid * observed.cluster_size / (self.copies * self.rates.sms)  # of the chip

    def _count_bytes(self) -> None:
        trace, traffic = self.observed.trace, self.observed.traffic
        loaded = sum((warp.loaded for warp in trace.warps), Counter[int]())
        surveyed = {line: size for line, size in loaded.items() if line in traffic.misses}
        from_dram = sum(size * traffic.misses[line].from_dram for line, size in surveyed.items())
        self._other_misses = Misses(from_dram / sum(surveyed.values()) if surveyed else 1, 1)
        self.l2_bytes = loaded.total() * self.copies_in_grid
        self.stored_bytes = sum(warp.stored for warp in trace.warps) * self.copies_in_grid
        self._missed_bytes = self.l2_bytes * self._other_misses.from_dram
        # What a launch stores pushes as much out of the L2, unless all that it touches stays there.
        self.dram_bytes = self._missed_bytes + self.stored_bytes * (self._missed_bytes > 0 or not self.l2_bytes)
        self.distinct_bytes = self.l2_bytes * traffic.distinct_share + self.stored_bytes

    @property
    def launch_seconds(self) -> float:
        """A dependent launch runs its prologue beside the same kernel before it, if the SMs have room for both."""
        if not self.observed.dependent:
            return self.rates.launch_seconds
        prologue = min(warp.prologue for warp in self.replay.warps)
        is_hidden = self.observed.occupancy.ctas > self.ctas_in_turn and prologue < math.inf
        return max(0, self.rates.pdl_launch_seconds - (prologue / self.hertz if is_hidden else 0))

    @property
    def seconds(self) -> float:
        return self.launch_seconds + self.cycles / self.hertz

    @property
    def product_cycles(self) -> float:
        """Of the tensor cores at their peak, summed over all SMs."""
        return sum(sm.products for sm in self.replay.sms) / len(self.replay.ends) * self.copies_in_grid

    def utilization(self) -> dict[str, float]:
        """Of the busiest SM's units, and of its share of the memory, from the first warp's start to the last exit."""
        sms, cycles = self.replay.sms, self.cycles * len(self.replay.ends) / self.copies

        def of_unit(unit: Unit) -> float:
            return max(sm.busy_cycles(unit) for sm in sms)

        busy = {
            "the tensor cores": of_unit(Unit.TENSOR) + max(pipe.busy for sm in sms for pipe in sm.tensor),
            "DRAM": self.dram_bytes / self._dram_rate * cycles / self.cycles,
            "the L2": self.replay.memory.l2.busy,
            "TMA": max(sm.tma.busy for sm in sms),
            "stores": max(sm.stores.busy for sm in sms),
            "shared memory and the L1": of_unit(Unit.MEMORY),
            "tensor memory": of_unit(Unit.TMEM),
            "instruction issue": of_unit(Unit.ISSUE),
            "arithmetic": max(map(of_unit, (Unit.ALU, Unit.FMA, Unit.SPECIAL))),
        }
        return {name: min(1, each / cycles) for name, each in busy.items()}

    @property
    def _dram_rate(self) -> float:
        return self.rates.peak_bytes_per_second * self.rates.dram_efficiency / self.hertz

    def _replay(self) -> None:
        rates, resident, whole = self.rates, self.observed.occupancy.ctas, self.ctas_in_turn
        # The first wave, a full one and the last are replayed. The others take as long as the full one.
        replayed = min(whole, 2 * resident + whole % resident)
        sharers = self.copies_in_grid / self.copies
        memory = MemoryShare(
            l2_per_byte=sharers * self.hertz / (rates.l2_bytes_per_second_per_sm * rates.sms),
            dram_per_byte=sharers / self._dram_rate * self.dram_bytes / max(self._missed_bytes, 1),
            dram_latency=rates.dram_seconds * self.hertz,
            misses=self.observed.traffic.misses,
            other_misses=self._other_misses,
            crowding=self._crowding,
            total_bytes=replayed * self.observed.trace.loaded_bytes,
        )
        self.replay = Replay(self.observed.trace, self._operations, rates, memory)
        self.replay.run(replayed, resident)
        ends, cycles = self.replay.ends, self.replay.ends[-1]
        if self.observed.trace.is_cut:  # an epilogue that the next tile would have hidden does not count
            cycles = max(pipe.free for sm in self.replay.sms for pipe in sm.tensor) or cycles
        if whole > replayed:
            cycles += (whole - replayed) * (sum(ends[resident : 2 * resident]) - sum(ends[:resident])) / resident**2
        cycles *= self.copies / whole
        self.cycles = max(cycles + rates.l2_latency * (self.stored_bytes > 0), self.dram_bytes / self._dram_rate)

    def _capped_hertz(self) -> float:
        rates, used = self.rates, self.utilization()
        load = (
            self.product_cycles / self.cycles / rates.sms
            + rates.l2_power * (self.l2_bytes + self.stored_bytes) / self.cycles / rates.sms / _L2_BUS
            + rates.dram_power * used["DRAM"]
            + rates.issue_power * used["instruction issue"] * self.busy_share
        ) * (1 - self.launch_seconds / self.seconds)
        return min(rates.hertz, rates.capped_hertz * max(load, 1e-9) ** (-1 / rates.power_exponent))


def _dealt(work: list[float], places: int) -> list[float]:
    """The work of each place, when each piece in turn goes to the one that has the least."""
    if len(set(work)) == 1:
        rounds, rest = divmod(len(work), places)
        return [work[0] * (rounds + (place < rest)) for place in range(places)]
    loads = [0.0] * places
    for each in work:
        heapq.heapreplace(loads, loads[0] + each)
    return loads


def _crowding(loads: list[float]) -> list[float]:
    """How many places still have work, over their average, as the busiest goes through its own. A last wave has few."""
    most = max(loads)
    counts = [sum(load > most * (part + 0.5) / _PARTS for load in loads) for part in range(_PARTS)]
    return [count * _PARTS / sum(counts) for count in counts]
