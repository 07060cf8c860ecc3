"""Reductions over sliding windows: depthwise and grouped convolutions, and pooling.

A thread computes a vector of outputs at each of a few neighbouring positions, with the innermost taps unrolled. Each
input that those share is then loaded and converted once.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ....backend.chips import Chip
from ....nvgpu.statements import ceil_div
from ...core.arguments import Arguments
from ...core.checks import require_plain_fields
from ...core.template import OutOfScope, Template
from ...elementwise.indices import Atom, Poly
from ..codegen.expansion import Expansion, Row
from ..graph import count_of, extent_of, product
from ..problem import Rows
from ..program import Access, Program, evaluate
from . import common
from .reduction import ReductionConfig, ReductionKernel, ThreadLayout
from .reduction_template import has_scan

_MAX_TERMS = 320  # that are written out, which bounds the compile time
_MIN_REUSE = 1.5  # the mean number of terms that use each element of an input
_MAX_COALESCED_STRIDE = 4  # in elements, between the loads of adjacent outputs
_SCATTERED_LOAD = 48  # the instructions that take as long as a load with a larger stride, as measured on an H100


@dataclass(frozen=True, kw_only=True)
class WindowConfig:
    positions: int = 1  # of a thread, along the axis on which neighbours share the most inputs
    taps: int = 1  # that are unrolled. It is the product of the innermost axes of the window.
    threads: int = 128
    dependent_launch: bool = False

    def __post_init__(self) -> None:
        require_plain_fields(self)


class _Tiling(NamedTuple):
    lanes: int
    position_axis: Atom | None
    taps: tuple[Atom, ...]
    loaded: float  # the elements that a thread loads for one step of its loop
    scattered: float  # those of them that adjacent threads load from different sectors


def _has_windows(program: Program) -> bool:
    terms = evaluate(program.row_count * program.column_count)
    loads = [access for access in program.accesses if not access.is_store]
    is_reused = all(terms >= _MIN_REUSE * program.footprint(load) / program.element_size(load) for load in loads)
    return (
        bool(program.rows and program.collectives) and is_reused and not (has_scan(program) or program.writes_elements)
    )


def _unrollable(program: Program) -> dict[int, tuple[Atom, ...]]:
    """Return each choice of innermost window axes to unroll, keyed by its number of taps."""
    suffixes = (program.columns[first:] for first in range(len(program.columns), -1, -1))
    return {count: axes for axes in suffixes if (count := count_of(axes).value) is not None}


def _distinct(access: Access, spans: Sequence[tuple[Atom, int]]) -> int:
    """Count the distinct elements that an access reads over the first few values of some axes."""
    offsets = {0}
    for axis, count in spans:
        stride = evaluate(access.offset.stride(axis))
        offsets = {offset + stride * step for offset in offsets for step in range(count)}
    return len(offsets)


def _tiling(problem: Rows, config: WindowConfig) -> _Tiling:
    program, taps = problem.program, _unrollable(problem.program)[config.taps]
    lanes = problem.width(program, program.rows[-1:], [access for access in program.accesses if access.is_store])
    loads = [access for access in program.accesses if not access.is_store]
    spans = [(program.rows[-1], lanes), *((axis, evaluate(extent_of(axis))) for axis in taps)]

    def loaded(axis: Atom | None, accesses: Sequence[Access] = loads) -> int:
        return sum(_distinct(load, [*spans, (axis, config.positions)] if axis else spans) for load in accesses)

    axis = min(reversed(program.rows[:-1]), key=loaded, default=None) if config.positions > 1 else None
    scattered = [load for load in loads if abs(evaluate(load.offset.stride(program.rows[-1]))) > _MAX_COALESCED_STRIDE]
    return _Tiling(lanes, axis, taps, loaded(axis), loaded(axis, scattered))


def _layout(expansion: Expansion, tiling: _Tiling, positions: int) -> ThreadLayout:
    program, graph, axis = expansion.program, expansion.graph, tiling.position_axis
    extents = {own: expansion.extent(own.extent) for own in program.rows}
    steps = dict.fromkeys(program.rows, 1) | {program.rows[-1]: tiling.lanes} | ({axis: positions} if axis else {})
    counts = []
    for own, step in steps.items():
        whole, left_over = extents[own].divide(Poly.of(step))
        counts.append(expansion.size(ceil_div(expansion.count(extents[own]), step)) if left_over else whole)
    row = Atom("row", product(counts))
    first = {own: index * steps[own] for own, index in zip(steps, graph.unravel(Poly.of(row), counts), strict=True)}
    rows = []
    for position, lane in itertools.product(range(positions if axis else 1), range(tiling.lanes)):
        point = (
            first
            | {program.rows[-1]: first[program.rows[-1]] + lane}
            | ({axis: first[axis] + position} if axis else {})
        )
        is_ragged = axis and position and extents[axis].divide(Poly.of(positions))[1]
        rows.append(Row(point, graph.is_negative(point[axis] - extents[axis]) if axis and is_ragged else None))
    looped = program.columns[: len(program.columns) - len(tiling.taps)]
    column, (start,) = expansion.vectors("column", looped, 1)
    columns = [
        {**start, **expansion.point(Poly.of(tap), tiling.taps)} for tap in range(evaluate(count_of(tiling.taps)))
    ]
    return ThreadLayout(row, rows, column, columns, 1)


class WindowTemplate(Template[Rows, WindowConfig]):
    problem_type, config_type = Rows, WindowConfig

    def emit(self, arguments: Arguments[Any], config: WindowConfig, chip: Chip) -> None:
        writer = common.ProgramWriter(arguments, arguments.problem.program)
        layout = _layout(writer.expansion, _tiling(arguments.problem, config), config.positions)
        own = ReductionConfig(
            threads_per_row=1, rows_per_cta=config.threads, items=1, dependent_launch=config.dependent_launch
        )
        ReductionKernel(writer, layout, own, chip).emit()

    def objections(self, problem: Rows, config: WindowConfig, chip: Chip) -> Iterator[str]:
        program = problem.program
        if not _has_windows(program):
            yield OutOfScope("it is no reduction over overlapping windows")
        yield from common.objections_to_types(program, chip)
        yield from common.objections_to_launch(config.threads, config, chip)
        if config.taps not in _unrollable(program):
            yield f"taps must be one of {', '.join(map(str, _unrollable(program)))}, to unroll whole axes"
        if config.positions > 1 and len(program.rows) == 1:
            yield "its outputs have only one axis, so positions must be 1"
        if (terms := _tiling(problem, config).lanes * config.positions * config.taps) > _MAX_TERMS:
            yield f"a thread would have {terms} terms written out, but may have {_MAX_TERMS}"

    def candidates(self, problem: Rows, chip: Chip) -> Iterator[WindowConfig]:
        program = problem.program
        for taps in _unrollable(program) if _has_windows(program) else ():
            for positions in (1, 2, 4, 8) if len(program.rows) > 1 else (1,):
                if taps * positions <= _MAX_TERMS:
                    yield WindowConfig(positions=positions, taps=taps, dependent_launch=chip.has_pdl)

    def estimate(self, problem: Rows, config: WindowConfig, chip: Chip) -> float:
        program, tiling = problem.program, _tiling(problem, config)
        outputs, steps = tiling.lanes * config.positions, problem.count(program.column_count) // config.taps
        threads = problem.count(program.row_count) / outputs
        if tiling.position_axis and (extent := problem.count(extent_of(tiling.position_axis))):
            threads *= ceil_div(extent, config.positions) * config.positions / extent
        size = program.element_size(program.streams[0])
        per_step = outputs * config.taps * len(program.collectives) + tiling.loaded * (1 + 12 / tiling.lanes)
        per_step += tiling.scattered * _SCATTERED_LOAD
        return common.Launch(
            ctas=math.ceil(threads / config.threads),
            threads=config.threads,
            registers=min(255, int(32 + outputs + tiling.loaded * size // 4)),
            bytes=problem.traffic(program),
            instructions=threads * (steps * per_step + outputs * common.instructions_of(program) / 2 + 60),
            round_trips=1 + (steps - 1) / 2,
        ).seconds(chip)
