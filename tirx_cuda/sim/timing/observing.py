"""All that the profiler learns of a launch before it puts time on it: a trace, the grid's traffic, the occupancy."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from ...errors import InvalidArgumentError
from ..lanes import WARP_SIZE
from ..machine.memory import SHARED_START
from ..machine.tensor_memory import COLUMNS
from .instrumenting import Instrumented, NeedsDataError, instrument
from .issue import SCHEDULERS
from .rates import Rates
from .sass import MachineCode
from .trace import Trace
from .tracing import Launch, record
from .traffic import Traffic, traffic_of
from .walking import Walker

_MOST_RESIDENT_CTAS = 32
_REGISTERS_PER_SCHEDULER = 16384
_LONGEST_NAME = 48
_HEAVIER = 1.02  # a cluster that loads this much more than the traced one is traced instead


class Occupancy(NamedTuple):
    ctas: int  # on an SM at once
    limit: str


@dataclass
class Observed:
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
