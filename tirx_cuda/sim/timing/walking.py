"""Finds the way through the machine code that a warp's events imply.

ptxas unrolls, predicates and moves the PTX, but keeps the order of the instructions that make events. So between
two events a warp took the shortest way that passes no other such instruction.
"""

import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .sass import SassInstruction
from .trace import Kind, Site, WarpTrace

_NEAR_LINES = 8


class Position(NamedTuple):
    last: int  # the instruction that ran last
    marked: frozenset[int]  # those in its basic block that markers have stood for, since the warp entered it


@dataclass(frozen=True, eq=False)
class Step:
    path: tuple[int, ...]  # the instructions to run. For an event, the last is its own, if it has one.
    is_found: bool
    position: Position


START = Position(-1, frozenset())


class Walker:
    def __init__(self, code: Sequence[SassInstruction], sites: Sequence[Site]) -> None:
        self.code, self._steps = code, dict[tuple[Position, Site | None, Site | None], Step]()
        targets = {to for index, each in enumerate(code) for to in each.successors if to != index + 1}
        self._block_starts = [0]
        for index in range(1, len(code)):
            is_start = index in targets or code[index - 1].successors != (index,)
            self._block_starts.append(index if is_start else self._block_starts[-1])
        self._of_kind = {
            kind: {index for index, each in enumerate(code) if re.match(kind.value, each.opcode)}
            for kind in {site.kind for site in sites} - {Kind.MARKER}
        }
        self._instances = {site: set[int]() for site in sites}
        for kind, indices in self._of_kind.items():
            alike = [site for site in sites if site.kind is kind]
            for index in indices:
                self._assign(index, alike)
        self._barriers = {index for each in self._instances.values() for index in each if not code[index].is_guarded}
        self._landmarks, by_line = set[int](), defaultdict(list)
        for index, each in enumerate(code):
            by_line[each.line].append(index)
        for site in (site for site in sites if site.kind is Kind.MARKER):
            made = [index for index in by_line[site.line] if not code[index].name.endswith("GMMA")]
            made = [index for index in made if code[index].has_effect] or made
            self._instances[site] = own = {index for index in made if code[index].name == code[made[-1]].name}
            self._landmarks |= {index for index in own if code[index].has_effect and not code[index].is_guarded}
        self._exits = {index for index, each in enumerate(code) if each.name == "EXIT"}

    def _assign(self, index: int, sites: list[Site]) -> None:
        """The line table sometimes gives an instruction the line of a neighbour."""
        distances = [abs(site.line - self.code[index].line) for site in sites]
        for site, distance in zip(sites, distances, strict=True):
            if distance == min(distances) and (distance <= _NEAR_LINES or site.kind is Kind.WGMMA):
                self._instances[site].add(index)

    def walk(self, warp: WarpTrace) -> Iterator[Step]:
        """A step to each event, and one to the exit."""
        sites = [*(event.site for event in warp.events), None]
        doubtful = {
            site for site, own in self._instances.items() if site.kind is Kind.MARKER and not self._effects_in(own)
        }
        position, ahead = START, 0
        for index, site in enumerate(sites):
            while ahead <= index < len(sites) - 1 or sites[ahead] in doubtful:
                ahead += 1
            key = position, site, sites[ahead] if site in doubtful else site
            if (step := self._steps.get(key)) is None:
                step = self._steps[key] = self._step(*key)
            position = step.position
            yield step

    def _effects_in(self, indices: Iterable[int]) -> int:
        return sum(self.code[index].has_effect for index in indices)

    def _step(self, position: Position, site: Site | None, certain: Site | None) -> Step:
        """ptxas may move arithmetic anywhere. Its marker is dropped if it is a detour to the next `certain` site."""
        if site is None or site.kind is not Kind.MARKER:
            return self._to_event(position, site)
        step = self._to_marker(position, site)
        if certain is not site and step.path:
            targets = self._instances[certain] if certain else self._exits
            direct, onward = (self._nearest(last, targets) for last in (position.last, step.path[-1]))
            if direct and (not onward or self._effects_in(step.path + onward) > self._effects_in(direct)):
                return Step((), False, position)
        return step

    def _passes_a_landmark(self, last: int, path: tuple[int, ...]) -> bool:
        ends = self._block_starts[last] if last >= 0 else -1, self._block_starts[path[-1]]
        return any(index in self._landmarks and self._block_starts[index] not in ends for index in path)

    def _to_event(self, position: Position, site: Site | None) -> Step:
        own = self._instances[site] if site else self._exits
        path = self._nearest(position.last, own) or (site and self._nearest(position.last, self._of_kind[site.kind]))
        if not path and own and site:
            # Lanes that diverged come back, or an unrolled loop is left in the middle of its body.
            target = min(own, key=lambda index: (index - position.last) % len(self.code))
            first = max([self._block_starts[target] - 1, *(index for index in self._barriers if index < target)])
            path = tuple(range(first + 1, target + 1))
        return Step(path, True, self._after(position, path)) if path else Step((), False, position)

    def _to_marker(self, position: Position, site: Site) -> Step:
        own, last = self._instances[site], position.last
        block = self._block_starts[last] if last >= 0 else -1
        if behind := [index for index in own - position.marked if block <= index <= last]:
            return Step((), True, Position(last, position.marked | {min(behind)}))
        # Prefer the body of an unrolled loop to the loop for its remainder.
        copies = Counter(self._block_starts[index] for index in own)
        unrolled = {index for index in own if copies[self._block_starts[index]] == max(copies.values())}
        ahead = {index for index in own if index > last and self._block_starts[index] == block}
        path = self._nearest(last, ahead) or self._nearest(last, unrolled) or self._nearest(last, own)
        if not path or self._passes_a_landmark(last, path):  # ptxas has moved it past what the warp must do first
            return Step((), False, position)
        return Step(path, True, Position(path[-1], self._after(position, path).marked | {path[-1]}))

    def _after(self, position: Position, path: tuple[int, ...]) -> Position:
        stays = all(self._block_starts[index] != index for index in path)
        return Position(path[-1], position.marked if stays else frozenset())

    def _nearest(self, last: int, targets: set[int]) -> tuple[int, ...]:
        frontier = deque(self.code[last].successors if last >= 0 else (0,))
        came_from: dict[int, int | None] = dict.fromkeys(frontier)
        while frontier and targets:
            if (index := frontier.popleft()) in targets:
                path = [index]
                while (before := came_from[path[-1]]) is not None:
                    path.append(before)
                return tuple(reversed(path))
            for following in () if index in self._barriers else self.code[index].successors:
                if following not in came_from:
                    came_from[following] = index
                    frontier.append(following)
        return ()
