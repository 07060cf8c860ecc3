"""Runs a step's row kernel inside the GEMM's kernel, on some of its warps, with any tensor in shared memory."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from tvm import tirx

from ...enums.nvvm import NVVMMemorySpace
from ...nvgpu.addresses import offset_address
from ...nvgpu.collectives import ThreadGroup
from ...nvgpu.packing import load_shared
from ...nvgpu.statements import Expr, assign, cast, ceil_div, nvvm, serial, variable, when
from ..core.arguments import Arguments, Tensor
from ..rows import Sort
from ..rows.codegen.emitter import Memory, Tile
from ..rows.codegen.expansion import Row
from ..rows.kernels.common import ProgramWriter, bytes_per_point, next_power_of_two
from ..rows.kernels.reduction import ReductionConfig, RowPart, RowSpan, ThreadLayout, levels_of
from ..rows.kernels.sorted_rows import SortedRows
from .steps import Step

SHARED = NVVMMemorySpace.Shared
_HELD_BYTES = 128  # of a thread's loads at a time


@dataclass(frozen=True)
class Team:
    """Adjacent warps of a CTA that have their own barrier. It stands in for the `Cta` of a `ThreadGroup`."""

    thread: Expr
    threads: int
    barrier: int
    cluster = 1

    @property
    def warp(self) -> Expr:
        return self.thread // 32

    def sync_threads(self) -> None:
        nvvm.warp_sync()
        nvvm.barrier(self.barrier, self.threads)


class Runs(NamedTuple):
    """Some of a step's elements: `number` runs of `length`, of which `place(run)` gives the start and what exists."""

    number: int
    length: int
    place: Callable[[Expr], tuple[Expr, Expr]]
    alignment: int  # it divides every run's start and length, so a vector of this many elements stays in one run


def run_step(step: Step, team: Team, memories: Mapping[str, Memory], runs: Runs | None = None) -> None:
    """Emit the step for those elements, or else for all. The whole team must call this."""
    tensors = {operand.name: Tensor(None) for operand in step.problem.operands}
    arguments, own = Arguments(step.problem, {}, tensors), [memories[name] for name in step.tensors]
    if isinstance(step.problem, Sort):
        _rank(SortedRows(arguments, own), team)
        return
    writer = ProgramWriter(arguments, step.problem.program)
    writer.parameters = own
    total = step.problem.count(step.problem.program.row_count * step.problem.program.column_count)
    runs = runs or Runs(1, total, lambda _: (0, total), total)
    (_reduce_rows if step.problem.program.collectives else _map_vectors)(step, writer, team, runs)


def vector_lanes(step: Step) -> int:
    program = step.problem.program
    return step.problem.width(program, program.columns if program.collectives else program.rows)


def _unit_at(runs: Runs, size: int, index: Expr) -> tuple[Expr, Expr]:
    """The runs consist of units of `size` elements. Returns the step's number for one of those, and if it exists."""
    per_run, index = runs.length // size, cast(index, "uint32")
    run, inside = cast(index // per_run, "int32"), cast(index % per_run, "int32")
    start, length = runs.place(run)
    return variable(start // size + inside, "unit"), tirx.And(run < runs.number, inside * size < length)


def _items(step: Step, wanted: int) -> int:
    return max(1, min(wanted, _HELD_BYTES // (vector_lanes(step) * bytes_per_point(step.problem.program))))


def _map_vectors(step: Step, writer: ProgramWriter, team: Team, runs: Runs) -> None:
    lanes = math.gcd(vector_lanes(step), runs.alignment)
    vector, points = writer.expansion.vectors("vector", step.problem.program.rows, lanes)
    stores = writer.vectorize(writer.expansion.expand(writer.stores, list(map(Row, points))))
    rounds = ceil_div(runs.number * runs.length // lanes, team.threads)
    items = _items(step, rounds)
    for first in serial(ceil_div(rounds, items)):

        def place(item: Expr, first: Expr = first) -> tuple[list[Expr], Expr]:
            index, exists = _unit_at(runs, lanes, (first * items + item) * team.threads + team.thread)
            return [index], exists

        Tile(writer.scope(), [vector], items, place).store(stores)


def threads_per_row(step: Step, threads: int, rows: int) -> int:
    vectors = step.problem.count(step.problem.program.column_count) // vector_lanes(step)
    return min(max(32, threads // next_power_of_two(rows)), next_power_of_two(vectors))


def _reduce_rows(step: Step, writer: ProgramWriter, team: Any, runs: Runs) -> None:
    program, expansion, lanes = step.problem.program, writer.expansion, vector_lanes(step)
    length = step.problem.count(program.column_count)
    row, (point,) = expansion.vectors("row", program.rows, 1)
    column, columns = expansion.vectors("column", program.columns, lanes)
    expansion.graph.columns = frozenset([column])
    stores = writer.vectorize(expansion.expand(writer.stores, [Row(point)], columns))
    rows, levels, vectors = runs.number * runs.length // length, levels_of(stores, ["reduce"]), length // lanes
    group = ThreadGroup(team, threads_per_row(step, team.threads, rows))
    config = ReductionConfig(threads_per_row=group.size, items=_items(step, ceil_div(vectors, group.size)))
    layout, span = ThreadLayout(row, [Row(point)], column, columns, 1), RowSpan(vectors, 1, vectors, 0)
    rounds = ceil_div(rows, group.count)
    for round_ in serial(rounds) if rounds > 1 else [0]:
        index, exists = _unit_at(runs, length, round_ * group.count + group.index)
        part = RowPart(writer.scope({row: index}, exists), group, layout, config, span, len(levels) + 1)
        part.load_early(stores)
        for level in levels:
            for node, total in zip(level, part.reduce(level), strict=True):
                part.scope.define(node, total)
        part.store(stores)


def _rank(rows: SortedRows, team: Team) -> None:
    """Each thread counts the elements that come before its own, which is where a stable sort puts it."""
    for round_ in serial(ceil_div(rows.count * rows.length, team.threads)):
        number = variable(round_ * team.threads + team.thread, "element", "uint32")
        with when(number < rows.count * rows.length):
            row, index = (variable(value, "place", "int32") for value in (number // rows.length, number % rows.length))
            key, rank = rows.key(rows.load(row, index, True)), variable(0, "rank")
            for other in serial(rows.length, unroll=min(32, rows.length)):
                theirs = rows.key(rows.load(row, other, True))
                assign(rank, rank + cast(tirx.Or(theirs < key, tirx.And(theirs == key, other < index)), "int32"))
            with when(rank < rows.kept):
                rows.write(row, rank, index)


def copy_out(source: Expr, target: Expr, size: int, thread: Expr, threads: int) -> None:
    """Copy `size` bytes from shared to global memory."""
    width = math.gcd(size, 16)
    for round_ in serial(ceil_div(size // width, threads)):
        offset = variable((round_ * threads + thread) * width, "offset")
        with when(offset < size):
            nvvm.store(offset_address(target, offset), load_shared(source + cast(offset, "uint32"), width, "uint8"))
