"""`ReductionTemplate`: the limits and the cost model of the kernel of reductions, whatever its layout."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

from ....backend.chips import Chip
from ....nvgpu.statements import ceil_div
from ...core.arguments import Arguments
from ...core.template import OutOfScope, Template
from ...elementwise.indices import Atom
from ..codegen.expansion import Row
from ..problem import Rows
from ..program import Program
from . import common
from .reduction import SLOT_BYTES, ReductionConfig, ReductionKernel, ThreadLayout, levels_of, parts_of

MAX_HELD = 64  # the elements of a thread's tile
_MAX_SCANNED = 8  # the vectors of a thread that a scan takes at once, each with its own shuffles
_MAX_SHARED_BYTES = 48 << 10
_THREADS_PER_SM = 1024  # that are usually resident
_BARRIER_SECONDS, _CLUSTER_BARRIER_SECONDS = 0.1e-6, 0.4e-6
# As measured on an H100: the time for which a warp's load from another CTA occupies its SM, and the time in which a
# thread loads the partial results of one part of a split.
_REMOTE_LOAD_SECONDS, _PARTIAL_SECONDS = 5e-9, 0.35e-6


class Lanes(NamedTuple):
    """The adjacent rows and columns that a thread takes as one vector, and the axis of adjacent threads."""

    rows: int
    columns: int
    axis: Atom | None
    are_threads_on_rows: bool


def has_scan(program: Program) -> bool:
    return any(node.op == "scan" for node in program.collectives)


def passes_of(program: Program, *, is_shared: bool) -> tuple[int, int]:
    """Return the number of reduction levels, and of all passes. A scan adds a level if CTAs share its row."""
    levels = len(levels_of(program.stores, ["reduce", "scan"] if is_shared else ["reduce"]))
    return levels, levels + program.writes_elements


class ReductionTemplate(Template[Rows, ReductionConfig]):
    problem_type = Rows

    @abstractmethod
    def lanes(self, problem: Rows) -> Lanes: ...

    def emit(self, arguments: Arguments[Any], config: ReductionConfig, chip: Chip) -> None:
        program, lanes = arguments.problem.program, self.lanes(arguments.problem)
        writer = common.ProgramWriter(arguments, program)
        row, rows = writer.expansion.vectors("row", program.rows, lanes.rows)
        column, columns = writer.expansion.vectors("column", program.columns, lanes.columns)
        stride = config.rows_per_cta if lanes.are_threads_on_rows and config.threads_per_row > 1 else 1
        ReductionKernel(writer, ThreadLayout(row, list(map(Row, rows)), column, columns, stride), config, chip).emit()

    def kernel_count(self, problem: Rows, config: ReductionConfig) -> int:
        return passes_of(problem.program, is_shared=True)[0] + 1 if config.split else 1

    def objections(self, problem: Rows, config: ReductionConfig, chip: Chip) -> Iterator[str]:
        program, lanes = problem.program, self.lanes(problem)
        if not program.collectives:
            yield OutOfScope("it has no reduction or scan")
        yield from common.objections_to_types(program, chip)
        yield from common.objections_to_launch(config.threads, config, chip)
        adjacent = config.rows_per_cta if lanes.are_threads_on_rows else config.threads_per_row
        if 32 % adjacent and adjacent % 32:
            yield f"{adjacent} adjacent threads neither divide a warp nor fill whole ones"
        if config.cluster > (1 if config.split or chip.capability < 90 else 8):
            yield "a cluster has at most 8 CTAs, needs sm_90 or later, and does not go with a split"
        if (held := config.items * lanes.rows * lanes.columns) > MAX_HELD:
            yield f"a thread would hold {held} elements, but at most {MAX_HELD} fit its registers"
        if has_scan(program) and config.items > 1 and config.items * lanes.rows > _MAX_SCANNED:
            yield f"a thread would scan {config.items * lanes.rows} vectors at once, but may scan {_MAX_SCANNED}"
        if (shared := _shared_bytes(program, config, lanes)) > _MAX_SHARED_BYTES:
            yield f"its partial results may take {shared} bytes of shared memory, but {_MAX_SHARED_BYTES} are allowed"

    def estimate(self, problem: Rows, config: ReductionConfig, chip: Chip) -> float:
        program, lanes = problem.program, self.lanes(problem)
        rows, columns = problem.count(program.row_count), problem.count(program.column_count)
        blocks, vectors = ceil_div(ceil_div(rows, lanes.rows), config.rows_per_cta), ceil_div(columns, lanes.columns)
        parts = parts_of(blocks, vectors, config, chip)
        levels, passes = passes_of(program, is_shared=config.split or config.cluster > 1)
        tiles = max(1, ceil_div(vectors, parts * config.tile))
        adjacent = config.rows_per_cta if lanes.are_threads_on_rows else config.threads_per_row
        held = config.items * lanes.rows * lanes.columns
        moved = common.moved_bytes(problem, program, lanes.axis, adjacent) * _sector_waste(problem, lanes, adjacent)
        read = sum(program.footprint(access, problem.extents) for access in program.streams if not access.is_store)
        is_cached = min(blocks * parts, 4 * chip.sms) / max(1, blocks * parts) * read < chip.l2_bytes / 3
        reread = read * (passes - 1) * (1 if config.split else (tiles - 1) / tiles * (0.3 if is_cached else 1))
        exchanges = len(program.collectives) * lanes.rows * (config.threads_per_row.bit_length() - 1)
        launch = common.Launch(
            ctas=blocks * parts,
            threads=config.threads,
            registers=16 + int(held * 1.25)
            if passes > 1
            else 24 + held * common.bytes_per_point(program) // 4 + 2 * lanes.rows,
            bytes=moved + reread,
            instructions=blocks
            * parts
            * config.threads
            * (tiles * held * common.instructions_of(program) + 30 + 3 * exchanges),
            round_trips=1 + (tiles - 1) * passes,
            barrier_seconds=levels
            * ((config.threads_per_row > 32) * _BARRIER_SECONDS + (config.cluster > 1) * _CLUSTER_BARRIER_SECONDS),
        )
        nothing = common.Launch(1, 32, 32, 0, 0, 1).seconds(chip)
        combining = _combining_seconds(launch, config, parts, len(program.collectives) * lanes.rows, chip)
        return launch.seconds(chip) + combining + (self.kernel_count(problem, config) - 1) * nothing


def _combining_seconds(launch: common.Launch, config: ReductionConfig, parts: int, results: int, chip: Chip) -> float:
    """Return the time to combine the `results` of a thread over the CTAs that share its row, where nothing hides it."""
    if config.split:
        return float(ceil_div(parts, config.threads_per_row) * _PARTIAL_SECONDS)
    if config.cluster == 1 or not chip.has_wgmma:  # on Blackwell, the profiler finds clusters faster than a split
        return 0.0
    last_warps = min(ceil_div(launch.ctas, chip.sms) * config.threads, _THREADS_PER_SM) / 32
    return float(last_warps * results * config.cluster * _REMOTE_LOAD_SECONDS)


def _sector_waste(problem: Rows, lanes: Lanes, adjacent: int) -> float:
    """Return the factor by which short contiguous runs increase the traffic."""
    program = problem.program
    other = program.columns if lanes.are_threads_on_rows else program.rows
    run = adjacent * lanes.rows * lanes.columns
    if not other or abs(problem.count(program.streams[0].offset.stride(other[-1]))) <= run:
        return 1
    run_bytes = run * program.element_size(program.streams[0])
    return max(1, 32 / run_bytes) * (1 + 4 / max(32, run_bytes))


def _shared_bytes(program: Program, config: ReductionConfig, lanes: Lanes) -> int:
    """Return an upper bound of the shared memory. Each exchange between warps has its own scratch buffer."""
    in_warp = max(1, 32 // config.rows_per_cta) if lanes.are_threads_on_rows else 32
    warps = ceil_div(config.threads_per_row, in_warp)
    slots = config.rows_per_cta * (warps * (warps > 1) + (config.cluster > 1))
    _, passes = passes_of(program, is_shared=True)
    exchanges = sum(1 + 2 * passes * config.items * (node.op == "scan") for node in program.collectives)
    widest = SLOT_BYTES if any(node.dtype.endswith("64") for node in program.collectives) else 4
    return int(exchanges * lanes.rows * slots * widest)
