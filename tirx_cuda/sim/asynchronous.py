"""Operations that take effect some time after their issue, and the groups in which warps wait for them."""

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from .accesses import observe
from .errors import SimulationError
from .lanes import Array
from .memory import Span
from .ordering import COMPLETION, Knowledge
from .program import Site
from .shadow import Access

if TYPE_CHECKING:
    from .machine import Machine
    from .threads import CTA, Warp

Stamp: TypeAlias = tuple[int, int]  # the agent that signals the completion of an access, and its time then


def blame(error: SimulationError, site: Site) -> None:
    """Adds to a report the instruction that caused it, unless it has one."""
    if "\n  in " not in error.args[0]:
        headline, newline, details = error.args[0].partition("\n")
        error.args = (f"{headline}\n  in {site}{newline}{details}",)


class Issue(NamedTuple):
    """Who issued an asynchronous operation, and what it is ordered after."""

    cta: "CTA"
    site: Site
    clock: Knowledge
    async_proxy: bool = True

    def read(self, span: Span, stamp: Stamp) -> Array:
        self._observe(span, stamp, None, None)
        return span.read()

    def write(self, span: Span, stamp: Stamp, rows: Array, scope: str | None = None) -> None:
        self._observe(span, stamp, rows, scope)
        span.write(rows)

    def _observe(self, span: Span, stamp: Stamp, rows: Array | None, scope: str | None) -> None:
        if self.cta.machine.checks and len(span.offsets):
            access = Access(self.site, *stamp, rows is not None, scope, self.async_proxy, asynchronous=True)
            observe(self.cta, span, access, self.clock, rows)


class Queue:
    """Operations that take effect in order, at times that the machine draws, or at the latest in a wait."""

    def __init__(self, machine: "Machine") -> None:
        self.machine = machine
        self.agent = machine.new_agent(COMPLETION)
        self.issued = 0
        self.landed = 0
        self.pending: deque[tuple[Site, Callable[[Stamp], None]]] = deque()

    def push(self, site: Site, effect: Callable[[Stamp], None]) -> None:
        """Queues an effect, which gets the stamp for its accesses."""
        self.issued += 1
        self.pending.append((site, effect))
        self.machine.in_flight[self] = None

    def land(self, count: int) -> None:
        """Lets the first `count` operations ever issued take effect."""
        while self.landed < count:
            site, effect = self.pending.popleft()
            self.landed += 1
            self.machine.changes += 1
            if not self.pending:
                del self.machine.in_flight[self]
            try:
                effect((self.agent, self.landed))
            except SimulationError as error:
                blame(error, site)
                raise

    def complete(self, warp: "Warp", count: int) -> None:
        """Orders a warp after the first `count` operations."""
        self.land(count)
        if count:
            warp.acquire({self.agent: count})


class Groups:
    """The `commit_group`s of a warp's lanes."""

    def __init__(self) -> None:
        self.commits: list[tuple[int, int]] = []

    def commit(self, lanes: int, issued: int) -> None:
        self.commits.append((lanes, issued))

    def covered(self, lanes: int, pending: int) -> int:
        """How many operations a `wait_group` covers that leaves each lane `pending` groups."""
        passed = [lanes] + [0] * pending  # passed[n]: the lanes that have n later groups, or more
        for committers, issued in reversed(self.commits):
            if passed[pending] & committers:
                return issued
            for n in range(pending, 0, -1):
                passed[n] |= passed[n - 1] & committers
        return 0
