"""The kernel of reductions and scans, for any way in which a template lays its threads over rows and columns.

A group of threads shares a row, and makes one pass over it for each level of reductions and one for the stores. Its
first tile of the row stays in registers between the passes, so a row that fits one tile is read once. A long row is
cut into parts, for the CTAs of a cluster, or else for separate CTAs with one launch for each pass. Partial results
are always combined in the same order.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tvm import tirx

from ....backend.chips import Chip
from ....nvgpu import Cta
from ....nvgpu.addresses import offset_address
from ....nvgpu.collectives import ThreadGroup, fold, prefixes
from ....nvgpu.packing import load_global
from ....nvgpu.statements import (
    Expr,
    assign,
    cast,
    ceil_div,
    maximum,
    minimum,
    nvvm,
    select,
    serial,
    variable,
    when,
)
from ....nvgpu.tiles import size_of
from ...core.checks import require_plain_fields
from ...core.host_values import host_value
from ...core.workspace import workspace
from ...elementwise.indices import Atom
from ..codegen.emitter import Scope, Tile, hoist
from ..codegen.expansion import Point, Row
from ..codegen.vectors import index_type
from ..graph import Node, extent_of, walk
from . import common
from .scan import identity_of, scan_tile

SLOT_BYTES = 8  # of a partial result in the workspace
_MAX_EARLY_BYTES = 192  # of a thread's loads, up to which those of later passes start with those of the first


@dataclass(frozen=True, kw_only=True)
class ReductionConfig:
    threads_per_row: int = 128  # that share the columns of a row
    rows_per_cta: int = 1  # or vectors of rows, where those are adjacent in memory
    items: int = 4  # the columns, or vectors of columns, that a thread has in one tile
    cluster: int = 1  # the CTAs that share a row
    split: bool = False  # whether a row is shared by as many CTAs as fill the GPU, with a launch for each pass
    dependent_launch: bool = False

    def __post_init__(self) -> None:
        require_plain_fields(self)

    @property
    def threads(self) -> int:
        return self.threads_per_row * self.rows_per_cta

    @property
    def tile(self) -> int:
        return self.threads_per_row * self.items


class ThreadLayout(NamedTuple):
    """A thread computes `rows` at `columns`. Its place is a value of the axis `row`, and each item one of `column`."""

    row: Atom
    rows: Sequence[Row]
    column: Atom
    columns: Sequence[Point]
    stride: int  # between the threads that share a row


def wanted_ctas(config: ReductionConfig, chip: Chip) -> int:
    """Return the grid size that a split aims for, at which all CTAs are resident at once."""
    return chip.sms * max(1, 1024 // config.threads)


def parts_of(blocks: Expr, columns: Expr, config: ReductionConfig, chip: Chip) -> Expr:
    """Return how many CTAs share a row, if the rows alone need `blocks` CTAs."""
    if not config.split:
        return config.cluster
    return maximum(1, minimum(wanted_ctas(config, chip) // maximum(blocks, 1), ceil_div(columns, config.tile)))


def levels_of(roots: Sequence[Node], ops: Sequence[str]) -> list[list[Node]]:
    """Group the nodes with those ops into levels, each of which depends only on earlier levels."""
    depths, levels = dict[Node, int](), dict[int, list[Node]]()
    for node in walk(roots):
        depths[node] = max((depths[operand] for operand in node.operands), default=0) + (node.op in ops)
        if node.op in ops:
            levels.setdefault(depths[node], []).append(node)
    return [levels[depth] for depth in sorted(levels)]


class ReductionKernel:
    def __init__(self, writer: common.ProgramWriter, layout: ThreadLayout, config: ReductionConfig, chip: Chip) -> None:
        self._writer, self._layout, self._config, self._chip = writer, layout, config, chip
        writer.expansion.graph.columns = frozenset([layout.column])
        self._stores = writer.vectorize(writer.expansion.expand(writer.stores, layout.rows, layout.columns))
        self._element_stores = [store for store in self._stores if layout.column in store.axes]
        self._is_shared = config.split or config.cluster > 1
        self._levels = levels_of(self._stores, ["reduce", "prefix"] if self._is_shared else ["reduce"])
        self._rows, self._columns = writer.count(layout.row), writer.count(layout.column)
        self._blocks = ceil_div(self._rows, config.rows_per_cta)

    def emit(self) -> None:
        self._writer.require_alignment()
        with when(self._rows > 0):
            parts = parts_of(self._blocks, self._columns, self._config, self._chip)
            if self._config.split:
                self._launch_each_pass(host_value(parts))
            else:
                self._launch_once(parts)

    def _launch_once(self, parts: int) -> None:
        def all_passes(row: RowPart) -> None:
            for node in walk(self._stores) if not self._is_shared else ():
                if node.op == "prefix":
                    row.scope.define(node, identity_of(node))
            row.load_early(self._stores)
            for level in self._levels:
                totals = row.reduce(level)
                for node, own in zip(level, row.group.across_cluster(totals), strict=True):
                    row.scope.define(node, _combined_parts(node, own, row.part))
            row.store(self._stores)

        self._launch(all_passes, parts, passes=len(self._levels) + bool(self._element_stores))

    def _launch_each_pass(self, parts: Expr) -> None:
        nodes = [node for level in self._levels for node in level]
        most_ctas = self._blocks + wanted_ctas(self._config, self._chip)
        with workspace(partials=most_ctas * (self._config.rows_per_cta * len(nodes) * SLOT_BYTES)) as scratch:
            partials = _Partials(scratch["partials"], nodes, self._blocks * self._config.rows_per_cta, parts)

            def one_pass(number: int, row: RowPart) -> None:
                partials.gather(row, [node for earlier in self._levels[:number] for node in earlier])
                if number < len(self._levels):
                    partials.write(row, self._levels[number], row.reduce(self._levels[number]))
                else:
                    row.store(self._stores)

            for number in range(len(self._levels) + 1):
                is_shared = number < len(self._levels) or self._element_stores
                self._launch(functools.partial(one_pass, number), parts if is_shared else 1, passes=1)

    def _launch(self, body: Callable[["RowPart"], None], parts: Expr, passes: int) -> None:
        config, layout, writer = self._config, self._layout, self._writer
        cta = Cta(config.threads, cluster=config.cluster, resident=None)
        share = ceil_div(ceil_div(self._columns, parts), config.threads_per_row) * config.threads_per_row
        share = host_value(share) if config.split else share
        with cta.launch(common.grid(self._blocks * parts)):
            common.wait_for_inputs(cta, config)
            group, number = ThreadGroup(cta, config.threads_per_row, layout.stride), cast(cta.index, "uint32")
            block, part = (
                cast(value, "int32") for value in (number // cast(parts, "uint32"), number % cast(parts, "uint32"))
            )
            index = common.position(layout.row, block, config.rows_per_cta, group.index, "row")
            scope = writer.scope({layout.row: index}, common.is_below(index, self._rows, config.rows_per_cta))
            body(
                RowPart(
                    scope, group, layout, config, RowSpan(self._columns, parts, share, variable(part, "part")), passes
                )
            )


class RowSpan(NamedTuple):
    """The row's `columns` are cut into `parts` of `share` each, and the CTA has the one numbered `part`."""

    columns: Expr
    parts: Expr
    share: Expr
    part: Expr


class RowPart:
    """The part of a row that a group of threads has."""

    def __init__(
        self,
        scope: Scope,
        group: ThreadGroup,
        layout: ThreadLayout,
        config: ReductionConfig,
        span: RowSpan,
        passes: int,
    ) -> None:
        self.scope, self.group, self.part, self.row = scope, group, span.part, scope.variables[layout.row]
        self._axis, self._config, self._dtype = layout.column, config, index_type(extent_of(layout.column))
        self._first = common.position(self._axis, span.part, span.share, group.rank, "first")
        self._tiles, self._end = ceil_div(span.share, config.tile), None
        is_static = isinstance(span.share, int) and isinstance(span.columns, int)
        if not (is_static and span.share * span.parts == span.columns > 0 and span.share % config.tile == 0):
            end = (cast(span.part, self._dtype) + 1) * cast(span.share, self._dtype)
            self._end = variable(tirx.min(end, cast(span.columns, self._dtype)), "end")
        self._passes = passes
        self._is_one_tile = isinstance(self._tiles, int) and self._tiles <= 1
        self._resident = self._tile(scope, 0) if self._is_one_tile or passes > 1 else None
        self._resident_carries: dict[Node, Expr] = {}  # of each scan, its total up to the end of the resident tile

    def _tile(self, scope: Scope, number: Expr) -> Tile:
        config = self._config

        def place(item: Expr) -> tuple[list[Expr], Expr]:
            column = self._first + cast(number, self._dtype) * config.tile + item * config.threads_per_row
            return [column], True if self._end is None else column < self._end

        return Tile(scope, [self._axis], config.items, place)

    def load_early(self, stores: Sequence[Node]) -> None:
        """Start the loads of all passes at once, if they fit the registers, so that their latencies overlap."""
        loads = [node for node in walk(stores) if node.op == "load_vector" and self._axis in node.axes]
        held = self._config.items * sum(node.attr.lanes * size_of(node.dtype) for node in loads)
        if self._resident and held <= _MAX_EARLY_BYTES:
            self._resident.load(stores)
            if len(loads) > 1 and self._passes > 1:
                self._resident.join_loads(cast(self.group.cta.warp >> 5, "uint32"))  # no CTA has over 32 warps

    def _each_tile(self, roots: Sequence[Node]) -> Iterator[Tile]:
        """Emit one pass over the row, and yield each tile once the scans that the roots need are computed in it."""
        scans = [node for node in self.scope.missing(roots) if node.op == "scan"]
        carries = {scan: variable(self.scope.known[scan.operands[0]], "carry") for scan in scans}
        if self._resident:
            scan_tile(self._resident, self.group, roots, carries)
            self._resident_carries = carries | self._resident_carries
            yield self._resident
        if not self._is_one_tile:
            if self._resident:
                carries = {scan: variable(self._resident_carries[scan], "carry") for scan in scans}
            hoist(self.scope, [self._axis], roots, self.scope.missing(roots))
            for number in serial(cast(bool(self._resident) * 1, "int32"), cast(self._tiles, "int32")):
                scan_tile(tile := self._tile(self.scope.nested(), number), self.group, roots, carries)
                yield tile

    def reduce(self, level: Sequence[Node]) -> list[Expr]:
        """Reduce each node's terms over this part of the row."""
        totals = [variable(identity_of(node), "total") for node in level]
        terms = [term for node in level for term in node.operands]
        for tile in self._each_tile(terms):
            for _, scope in tile.each_item(terms):
                for node, total in zip(level, totals, strict=True):
                    own = fold([scope.known[term] for term in node.operands], node.attr.combine)
                    assign(total, node.attr.combine(total, select(scope.inside, own, identity_of(node))))
        return self.group.reduce(totals, [node.attr.combine for node in level])

    def store(self, stores: Sequence[Node]) -> None:
        of_elements = [store for store in stores if self._axis in store.axes]
        for tile in (
            self._each_tile([operand for store in of_elements for operand in store.operands]) if of_elements else ()
        ):
            tile.store(of_elements)
        if of_rows := [store for store in stores if store not in of_elements]:
            self.scope.store(of_rows, tirx.And(self.group.rank == 0, self.part == 0))


def _combined_parts(node: Node, parts: Sequence[Expr], own_part: Expr) -> Expr:
    if node.op == "prefix":
        return prefixes([parts], own_part, [node.attr.combine], [identity_of(node)])[0]
    return fold(parts, node.attr.combine)


class _Partials(NamedTuple):
    """The workspace of a split: for each part and each node, a result for each of the `rows` that the grid covers."""

    start: Expr
    nodes: Sequence[Node]
    rows: Expr
    parts: Expr

    def _address(self, row: RowPart, part: Expr, node: Node) -> Expr:
        line = cast(part, "int64") * len(self.nodes) + self.nodes.index(node)
        return offset_address(self.start, (line * self.rows + row.row) * SLOT_BYTES)

    def write(self, row: RowPart, level: Sequence[Node], totals: Sequence[Expr]) -> None:
        with when(row.group.rank == 0):
            for node, total in zip(level, totals, strict=True):
                nvvm.store(self._address(row, row.part, node), [total])

    def gather(self, row: RowPart, nodes: Sequence[Node]) -> None:
        if not nodes:
            return
        totals, group, parts = (
            [variable(identity_of(node), "total") for node in nodes],
            row.group,
            cast(self.parts, "int32"),
        )
        for step in serial(ceil_div(parts, group.size), unroll=4):
            part = step * group.size + group.rank
            counted = [part < (row.part if node.op == "prefix" else parts) for node in nodes]
            loaded = [
                load_global(self._address(row, part, node), 1, node.dtype, is_counted)[0]
                for node, is_counted in zip(nodes, counted, strict=True)
            ]
            for node, total, value, is_counted in zip(nodes, totals, loaded, counted, strict=True):
                assign(total, node.attr.combine(total, tirx.Select(is_counted, value, identity_of(node))))
        for node, total in zip(nodes, group.reduce(totals, [node.attr.combine for node in nodes]), strict=True):
            row.scope.define(node, total)
