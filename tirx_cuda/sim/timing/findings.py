"""What an estimate says of the warps' roles, of what limits the kernel, and of single lines."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from .estimating import Estimate
from .trace import Accesses, Copy, Kind, WarpTrace

_SATURATED = 0.7  # a unit that is busy for this share of the time is the limit
_LONG_WAIT = 0.05  # of the time
_WASTEFUL = 1.5  # times the passes or sectors that an access needs


class Role(NamedTuple):
    """Warps of one CTA that do the same things."""

    name: str
    warps: list[int]  # their positions in the trace
    label: str  # such as "warps 0-3"
    busy: float  # shares of the CTA's life
    waiting: float


class Finding(NamedTuple):
    kind: str
    place: str
    text: str


def _activities(warp: WarpTrace, estimate: Estimate) -> str:
    code, sites = estimate.observed.machine_code.code, {event.site: event.work for event in warp.events}
    copies = {work.loads for work in sites.values() if isinstance(work, Copy)}
    names = {code[index].name for step in set(estimate.observed.walker.walk(warp)) for index in step.path}
    found = {
        "TMA loads": True in copies,
        "loads": not names.isdisjoint(("LDG", "LDGSTS", "LD")),
        "wgmma": any(name.endswith("GMMA") for name in names),
        "mma.sync": not names.isdisjoint(("HMMA", "IMMA", "QMMA")),
        "tcgen05": any(site.kind is Kind.TCGEN05 for site in sites),
        "tensor memory loads": "LDTM" in names,
        "stores": False in copies or not names.isdisjoint(("STG", "ST", "RED", "REDG")),
    }
    return ", ".join(name for name, does in found.items() if does) or "no work"


def roles_of(estimate: Estimate) -> list[Role]:
    """Those of the cluster's first CTA."""
    trace, times, members = estimate.observed.trace, estimate.replay.warps, defaultdict(list)
    for position, warp in enumerate(trace.warps):
        if warp.rank == 0:
            members[_activities(warp, estimate)].append(position)
    life, roles = max(each.now for each in times), []
    for name, positions in members.items():
        waiting = sum(wait.end - wait.start for at in positions for wait in times[at].waits) / len(positions) / life
        alive = sum(times[at].now for at in positions) / len(positions) / life
        roles.append(
            Role(name, positions, _label([trace.warps[at].index for at in positions]), alive - waiting, waiting)
        )
    return roles


def _label(indices: list[int]) -> str:
    starts = [index for index in indices if index - 1 not in indices]
    ends = [index for index in indices if index + 1 not in indices]
    spans = ", ".join(f"{start}-{end}" if end > start else str(start) for start, end in zip(starts, ends, strict=True))
    return f"warp{'s' * (len(indices) > 1)} {spans}"


def limit_of(estimate: Estimate) -> str:
    running = 1 - estimate.launch_seconds / estimate.seconds
    name, used = max(estimate.utilization().items(), key=lambda each: each[1])
    if running < 0.5:
        return f"the launch, which takes {1 - running:.0%} of the time"
    if used < _SATURATED:
        return f"latency: no unit is kept busy. The busiest, {name}, works {used:.0%} of the time"
    idle = f", while {1 - estimate.busy_share:.0%} of the SMs' time goes unused" * (estimate.busy_share < 0.9)
    return f"{name}, busy {used:.0%} of the time{idle * (name != 'DRAM')}"


def place_of(estimate: Estimate, line: int) -> str:
    """Of the lines that led to the instruction, the innermost in the file that has the kernel itself."""
    if not (source := estimate.observed.sources.get(line)):
        return f"PTX line {line}"
    places = source.split(" < ")
    return next(place for place in places if place.rpartition(":")[0] == places[-1].rpartition(":")[0])


def name_of_wait(what: str) -> str:
    """The stages of a pipeline count as one."""
    return "an mbarrier" if " at byte " in what else re.sub(r"^the mbarrier at | in the shared .*|\[\d+\]", "", what)


def findings_of(estimate: Estimate) -> list[Finding]:
    return [*_long_waits(estimate), *_wasteful_accesses(estimate), *_spills(estimate), *_serialised(estimate)]


def _long_waits(estimate: Estimate) -> Iterator[Finding]:
    times = estimate.replay.warps
    life = max(each.now for each in times)
    for role in roles_of(estimate):
        totals: dict[tuple[str, str], float] = defaultdict(float)
        for wait in (wait for at in role.warps for wait in times[at].waits):
            totals[place_of(estimate, wait.line), wait.what] += (wait.end - wait.start) / len(role.warps) / life
        merged: dict[tuple[str, str], float] = defaultdict(float)
        for (place, what), share in totals.items():
            merged[place, name_of_wait(what)] += share
        for (place, what), share in sorted(merged.items(), key=lambda each: -each[1]):
            if share >= _LONG_WAIT and role.name != "no work":
                yield Finding("wait", place, f"{role.label}: {share:.0%} of the time, for {what}")


def _wasteful_accesses(estimate: Estimate) -> Iterator[Finding]:
    by_line = defaultdict[int, list[Accesses]](list)
    for warp in estimate.observed.trace.warps:
        for line, sums in warp.accesses.items():
            by_line[line].append(sums)
    worst = dict[tuple[str, str], tuple[float, str]]()
    for line, all_sums in by_line.items():
        visits = max(1, sum(each.active for each in all_sums))
        counts = ((each.passes, each.least_passes, each.sectors, each.least_sectors) for each in all_sums)
        passes, least_passes, sectors, least_sectors = map(sum, zip(*counts, strict=True))
        for kind, unit, taken, least in (
            ("bank conflict", "passes", passes, least_passes),
            ("uncoalesced", "sectors", sectors, least_sectors),
        ):
            if least and taken >= _WASTEFUL * least:
                text = f"{taken / visits:.3g} {unit} for each access, where {least / visits:.3g} would do"
                key = kind, place_of(estimate, line)
                worst[key] = max(worst.get(key, (0, "")), (taken / least, text))
    for (kind, place), (_, text) in sorted(worst.items(), key=lambda each: -each[1][0]):
        yield Finding(kind, place, text)


def _spills(estimate: Estimate) -> Iterator[Finding]:
    counts = Counter(
        place_of(estimate, each.line) for each in estimate.observed.machine_code.code if each.name in ("LDL", "STL")
    )
    for place, count in counts.most_common():
        yield Finding("spill", place, f"{count} accesses to local memory")


def _serialised(estimate: Estimate) -> Iterator[Finding]:
    machine_code = estimate.observed.machine_code
    lines = [each.line for each in machine_code.code if each.name.endswith("GMMA") and machine_code.is_serialised]
    for place in dict.fromkeys(place_of(estimate, line) for line in lines):
        yield Finding("serialised wgmma", place, "each waits for the one before. The log of ptxas says why")
