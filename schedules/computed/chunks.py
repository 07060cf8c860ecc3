"""A prologue for 16 bytes of an operand at once. Loads that coincide are made once, and adjacent ones as a vector."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import tvm

from ...nvgpu.statements import Expr
from ...nvgpu.tiles import size_of
from ..elementwise.expressions import dtype_of, nodes_of, substitute, variables_of
from .prologue import Prologue, Source

CHUNK_BYTES = 16


class Fetch(NamedTuple):
    """One access to global memory."""

    source: int
    offset: Expr
    variables: list[Any]  # for its elements
    is_guarded: bool
    axes: frozenset[str]  # those of "row" and "k" that it varies with
    is_late: bool  # it needs a value that is loaded in the same step, as a lookup in a table does


class Chunk(NamedTuple):
    """In its expressions, the prologue's index along `axis` counts chunks."""

    prologue: Prologue
    axis: str
    fetches: list[Fetch]
    values: list[Expr]
    words: dict[frozenset[str], int]  # the registers that the fetches which are not late fill, by their axes

    @property
    def instructions(self) -> float:
        """Roughly, for all its elements."""
        offsets = [each.offset for each in self.fetches if "k" in each.axes]
        return 0.5 * len(nodes_of(*self.values, *offsets)) + 4 * len(offsets) + len(self.values)


@functools.lru_cache(maxsize=256)
def chunk_of(prologue: Prologue, sources: tuple[Source, ...], dtype: str, axis: str, is_ragged: bool) -> Chunk:
    """If the axis `is_ragged`, the last chunk's elements may not exist, so each load is alone and guarded."""
    indices, analyzer = dict(zip(("batch", "row", "k"), prologue.indices, strict=True)), tvm.sym.Analyzer()
    for index in prologue.indices:
        analyzer.bind(
            index, tvm.ir.Range(0, (1 << 31) // CHUNK_BYTES if index.same_as(indices[axis]) else (1 << 31) - 1)
        )
    groups: list[tuple[int, bool, Expr, dict[int, Any]]] = []  # loads whose offsets differ by constants
    values, count = [], CHUNK_BYTES // size_of(dtype)
    for element in range(count):
        known = {indices[axis]: indices[axis] * count + element}
        for variable, source, offset, is_guarded in prologue.loads:
            offset = analyzer.simplify(substitute(offset, known))
            alike = (group for group in groups if group[:2] == (source, is_guarded))
            steps = ((group[3], analyzer.simplify(offset - group[2])) for group in alike)
            members, step = next(
                ((each, int(step)) for each, step in steps if isinstance(step, tvm.tirx.IntImm)), ({}, 0)
            )
            if not members:
                groups.append((source, is_guarded, offset, members))
            known[variable] = members.setdefault(step, tvm.tirx.Var("loaded", dtype_of(variable)))
        values.append(substitute(prologue.value, known))

    fetches, words = list[Fetch](), dict[frozenset[str], int]()
    for source, is_guarded, base, members in groups:
        used = set(variables_of(base))
        earlier = [each for each in fetches if used.intersection(each.variables)]
        axes = frozenset(name for name in ("row", "k") if indices[name] in used).union(*(each.axes for each in earlier))
        is_late, size = any("k" in each.axes for each in earlier), size_of(sources[source].dtype)
        most = 1 if is_ragged else max(1, sources[source].alignment // size)
        for start, length in _vectors(sorted(members), analyzer.modular_set(base), most):
            variables = [members[start + at] for at in range(length)]
            fetches.append(Fetch(source, base + start, variables, is_guarded or is_ragged, axes, is_late))
            words[axes] = words.get(axes, 0) + math.ceil(length * size / 4) * (not is_late)
    return Chunk(prologue, axis, fetches, values, words)


def _vectors(steps: list[int], base: Any, most: int) -> Iterator[tuple[int, int]]:
    """The start and the length of each aligned run of those offsets from a base, of which `base` is the modular set."""
    while steps:
        length = math.gcd(most, int(base.coeff), int(base.base) + steps[0])
        while steps[:length] != list(range(steps[0], steps[0] + length)):
            length //= 2
        yield steps[0], length
        steps = steps[length:]
