"""What a traced cluster did, without any time: each warp's events in order, and which events wait for which."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from ..ptx.program import Reader


class Kind(Enum):
    """The value matches the opcodes that ptxas makes of such an instruction."""

    MARKER = r"."  # only tells which way the warp took through the code
    WGMMA = r"\w*GMMA"  # and so does this: the machine code has all that its time depends on
    WAIT = r"SYNCS\.PHASECHK"
    SIGNAL = r"SYNCS\.(ARRIVE|CCTL)|STAS|REDAS|UGETNEXTWORKID"
    SIGNAL_AFTER_COPIES = r"ARRIVES"
    BARRIER = r"BAR\."
    CLUSTER_ARRIVE = r"UCGABAR_ARV"
    CLUSTER_WAIT = r"UCGABAR_WAIT"
    COPY = r"UTMA(LDG|STG|REDG)|UBLK(CP|RED)"
    TCGEN05 = r"UTC\w*MMA|UTCCP"
    COMMIT = r"UTCBAR"


@dataclass(eq=False)
class Site:
    """An instruction that makes events."""

    kind: Kind
    line: int  # of the PTX

    @property
    def only_guides(self) -> bool:
        return self.kind in (Kind.MARKER, Kind.WGMMA)


class Copy(NamedTuple):
    loads: bool  # from global memory
    rows: int  # of up to 128 bytes, which the TMA unit takes one at a time
    global_bytes: int


class Product(NamedTuple):
    """A tcgen05.mma or tcgen05.cp, for each CTA of its group."""

    flops: int  # as if the elements had 16 bits
    shared_bytes: int
    ctas: int


class Event(NamedTuple):
    site: Site
    signals: tuple[tuple[int, bool], ...] = ()  # gates, and whether each is in another CTA
    awaits: int | None = None  # a gate
    work: Copy | Product | None = None


class Gates:
    """A gate is one phase of an mbarrier, or one round of a barrier. It opens when all its signals have come."""

    def __init__(self) -> None:
        self.signals: list[int] = []
        self.names: list[str] = []
        self._numbers: dict[Hashable, int] = {}

    def find(self, key: Hashable, name: str) -> int:
        if key not in self._numbers:
            self._numbers[key] = len(self.signals)
            self.signals.append(0)
            self.names.append(name)
        return self._numbers[key]

    def __getstate__(self) -> dict[str, object]:
        """The keys belong to the simulation, which is over."""
        return {"signals": self.signals, "names": self.names}

    def signal(self, key: Hashable, name: str) -> int:
        number = self.find(key, name)
        self.signals[number] += 1
        return number


@dataclass
class Accesses:
    """Sums over one warp's first visits to a load or a store. A visit may have no active lane."""

    stores: bool = False  # to global memory
    visits: int = 0  # all, also those that were not sampled
    sampled: int = 0
    active: int = 0
    passes: int = 0  # through the L1 or the banks of shared memory
    least_passes: int = 0
    sectors: int = 0  # of 32 bytes, in global memory
    least_sectors: int = 0
    fetched: int = 0  # the sectors that go to the L2
    slow: int = 0  # the visits that wait for the L2
    seen: set[int] = field(default_factory=set)  # sectors


@dataclass
class WarpTrace:
    rank: int  # of its CTA
    index: int
    events: list[Event] = field(default_factory=list)
    accesses: dict[int, Accesses] = field(default_factory=dict)  # by PTX line
    loaded: Counter[int] = field(default_factory=Counter)  # bytes from the L2, by PTX line
    reads: Counter[int] = field(default_factory=Counter)  # how often it ran each of those lines
    stored: float = 0


class Load(NamedTuple):
    """An instruction that reads global memory."""

    line: int
    identify: Reader  # gives equal numbers where two executions read the same bytes
    needs: frozenset[int]  # the registers that `identify` reads


@dataclass
class Trace:
    clusters: list[int]  # the one that ran, and then those whose work it took by launch control
    warps: list[WarpTrace]
    gates: Gates
    tensor_columns: int  # of tensor memory, that a CTA allocates
    used_data: bool  # control flow or addresses depend on what copies or MMAs gave
    is_cut: bool  # it ends before the cluster does

    @property
    def loaded_bytes(self) -> float:
        return sum(warp.loaded.total() for warp in self.warps)
