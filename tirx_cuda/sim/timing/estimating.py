"""From one cluster to the chip: occupancy, waves, each SM's share of the memory, and the clock under the power cap."""

import heapq
import math
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from ...errors import InvalidArgumentError
from ..lanes import WARP_SIZE
from ..machine.memory import SHARED_START
from ..machine.tensor_memory import COLUMNS
from .instrumenting import Instrumented, NeedsDataError, instrument
from .issue import SCHEDULERS, Unit, operations_of
from .rates import Rates
from .replay import Memory, Replay
from .sass import MachineCode
from .trace import Trace
from .tracing import Launch, record
from .traffic import Misses, Traffic, traffic_of
from .walking import Walker

_MOST_RESIDENT_CTAS = 32
_REGISTERS_PER_SCHEDULER = 16384
_L2_BUS = 64  # bytes in a cycle for each SM, which `l2_power` is given for
_PARTS = 60  # of the busiest SM's work, each with its own share of the memory
_LONGEST_NAME = 48
_HEAVIER = 1.02  # a cluster that loads this much more than the traced one is traced instead


class Occupancy(NamedTuple):
    ctas: int  # on an SM at once
    limit: str


@dataclass
class Observed:
    """All that is known of a launch before any time is put on it."""

    trace: Trace
    traffic: Traffic
    name: str
    machine_code: MachineCode
    walker: Walker
    sources: dict[int, str]
    occupancy: Occupancy
    cluster_size: int
    dependent: bool


def observe(
    ptx: str, kernel: str, machine_code: MachineCode, launch: Launch, rates: Rates,
    *, dependent: bool, warm: bool,
) -> Observed:  # fmt: skip
    sass, registers, _ = machine_code

    def observe_with(instrumented: Instrumented, may_cut: bool = True) -> Observed:
        size, capacity = math.prod(launch.shape.cluster), rates.l2_bytes * rates.l2_capacity_share

        def follow(cluster: int, occupancy: Occupancy) -> tuple[Trace, Traffic, Occupancy]:
            places = rates.resident_clusters(size)
            trace, recorder = record(instrumented, launch, cluster, occupancy.ctas * places, may_cut=may_cut)
            occupancy = _occupancy(instrumented, launch, registers, trace.tensor_columns, rates)
            resident = occupancy.ctas * places
            return trace, traffic_of(instrumented, trace, recorder, resident, capacity, warm=warm), occupancy

        assumed = _occupancy(instrumented, launch, registers, 0, rates)
        trace, traffic, occupancy = follow(0, assumed)
        if len(trace.clusters) > 1:
            if occupancy != assumed:  # so it took the work of the wrong clusters
                trace, traffic, _ = follow(0, occupancy)
        elif traffic.work.max() > _HEAVIER * traffic.work[0]:
            trace, traffic, occupancy = follow(int(traffic.work.argmax()), occupancy)
        if trace.is_cut and not (traffic.is_known and trace.loaded_bytes):
            return observe_with(instrumented, may_cut=False)
        walker, sources = Walker(sass, instrumented.sites), instrumented.sources
        name = kernel if len(kernel) <= _LONGEST_NAME else f"{kernel[:_LONGEST_NAME]}..."
        return Observed(trace, traffic, name, machine_code, walker, sources, occupancy, size, dependent)

    try:
        return observe_with(instrument(ptx, kernel, sass, with_data=False))
    except NeedsDataError:
        return observe_with(instrument(ptx, kernel, sass, with_data=True))


def _occupancy(kernel: Instrumented, launch: Launch, registers: int, tensor_columns: int, rates: Rates) -> Occupancy:
    warps, shared = launch.shape.warps, kernel.program.sizes["shared"] + launch.shape.shared_bytes
    warps_by_registers = _REGISTERS_PER_SCHEDULER // (WARP_SIZE * -(-max(registers, 1) // 8) * 8) * SCHEDULERS
    limits = {
        "shared memory": (rates.shared_bytes + SHARED_START) // (shared + SHARED_START),
        "registers": warps_by_registers // warps,
        "tensor memory": COLUMNS // max(tensor_columns, 1),
        "threads": int(rates.threads_per_sm) // (warps * WARP_SIZE),
        "the count of CTAs": _MOST_RESIDENT_CTAS,
    }
    limit = min(limits, key=limits.__getitem__)
    if not limits[limit]:
        raise InvalidArgumentError(
            f"No SM can hold a CTA of {warps * WARP_SIZE} threads with {registers} registers each. Launch fewer."
        )
    return Occupancy(limits[limit], limit)


class Estimate:
    """The busiest SM runs copies of the traced cluster, as many as give it its share of the grid's work."""

    def __init__(self, observed: Observed, rates: Rates) -> None:
        self.observed, self.rates = observed, rates
        trace, traffic = observed.trace, observed.traffic
        work = traffic.work if traffic.work[trace.clusters].sum() else traffic.work * 0 + 1
        own, places = float(work[trace.clusters].sum()), rates.resident_clusters(observed.cluster_size)
        most = max(_dealt(work.tolist(), places))
        self._crowding = _crowding(_dealt(work.tolist(), places * observed.occupancy.ctas))
        # A cluster that takes others' work stays for as long as there is any.
        resident = observed.occupancy.ctas
        self.ctas_in_turn = (
            resident if len(trace.clusters) > 1 else round(max(1, most / own))
        )
        own = trace.loaded_bytes if trace.is_cut else own
        self.copies_in_grid = float(work.sum() / own)
        self.copies = max(1, most / own)  # on the busiest SMs
        self.busy_share = self.copies_in_grid * observed.cluster_size / (self.copies * rates.sms)  # of the chip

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

        self._operations = [operations_of(warp, observed.walker, rates) for warp in trace.warps]
        self.hertz = rates.hertz
        self._replay()
        if (capped := self._capped_hertz()) < 0.99 * self.hertz:
            self.hertz = capped
            self._replay()
            # At the lower clock memory is faster in cycles, and the load a little higher.
            self.hertz = math.sqrt(self.hertz * self._capped_hertz())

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
            return max(sm.utilization(unit) for sm in sms)

        busy = {
            "the tensor cores": of_unit(Unit.TENSOR) + max(pipe.busy for sm in sms for pipe in sm.tensor),
            "DRAM": self.dram_bytes / self._dram_rate * cycles / self.cycles,
            "the L2": max(sm.l2.busy for sm in sms),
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
        sharers = self.copies_in_grid / self.copies
        memory = Memory(
            l2_per_byte=sharers * self.hertz / (rates.l2_bytes_per_second_per_sm * rates.sms),
            dram_per_byte=sharers / self._dram_rate * self.dram_bytes / max(self._missed_bytes, 1),
            dram_latency=rates.dram_seconds * self.hertz,
            misses=self.observed.traffic.misses,
            other_misses=self._other_misses,
            crowding=self._crowding,
        )
        # The first wave, a full one and the last are replayed. The others take as long as the full one.
        replayed = min(whole, 2 * resident + whole % resident)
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
