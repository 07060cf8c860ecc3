"""Stream-K: all SMs share the tiles that would leave the last wave partly empty.

The steps of those tiles are laid end to end, and each cluster takes an equal range. It leaves its partial sums in a
workspace, and a fix-up kernel adds them in a fixed order. No CTA waits for another, so other work on the GPU cannot
make it hang, and the bits are the same on every run.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from ....nvgpu import Cta, Fragment
from ....nvgpu.addresses import offset_address
from ....nvgpu.packing import load_global
from ....nvgpu.statements import (
    Expr,
    all_of,
    assign,
    cast,
    ceil_div,
    if_else,
    minimum,
    nvvm,
    repeat_while,
    serial,
    unrolled,
    variable,
    when,
)
from ...core.arguments import Arguments
from ...core.host_values import host_value
from ...core.template import OutOfScope
from ...core.workspace import Bounded, workspace
from ..codegen.tile_schedulers import Rasterization, TileScheduler, WorkTile
from ..cost import CostBreakdown
from ..problem import Gemm
from ..resources import Resources
from ..schedulers import SCHEDULER_REGISTERS
from ..spec import Ahead, GemmSpec, Lowering, Region, Staging, TileOutput, Write
from ..tiling import default_tile_k
from .totals import BLOCK_ROWS, store_block, store_row
from .whole_k import DirectOutput, WholeK

_MIN_SHARE = 4  # the minimum steps per range, since each range costs a tile of partial sums
_MAX_WAVES = 6
_MAX_SMS = 160  # the most SMs of any Hopper or Blackwell GPU with these kernels. It bounds the workspace.
_MIN_STEPS = 32  # stream-K is a candidate only if K has at least this many steps
_MAX_STEPS = 1 << 22  # with more steps, tiles are not split, so that the steps of a wave fit 32 bits
# Partial sums are stored in patches of whole sectors, so both a fragment's stores and a warp's loads of four values per
# thread are coalesced.
_PATCH_ROWS, _PATCH_COLUMNS = 8, 16
_FIXUP_WARPS, _IN_FLIGHT = 4, 8


def suits_stream_k(lowering: Lowering) -> bool:
    """With a short K, the partial sums cost more than a wave does. Among many waves, the last one matters little."""
    problem = lowering.problem
    has_few_waves = lowering.model.tiles(128, 256) <= _MAX_WAVES * lowering.chip.sms
    is_long = problem.k is None or problem.k >= _MIN_STEPS * default_tile_k(problem)
    return has_few_waves and is_long and not lowering.scheduler.why_dynamic(problem)


@dataclass(frozen=True)
class StreamK(WholeK):
    has_equal_steps = False

    def output(self, spec: GemmSpec, cta: Cta, arguments: Arguments[Gemm], first_stage: Expr) -> TileOutput:
        return _StreamedOutput(spec, cta, arguments, self.staging(spec))

    def resources(self, spec: GemmSpec) -> Resources:
        return Resources(kernels=1, producer_registers=SCHEDULER_REGISTERS)

    def objections(self, spec: GemmSpec) -> Iterator[str]:
        if reason := spec.scheduler.why_dynamic(spec.problem):
            yield OutOfScope(f"stream-K divides the tiles on the host, and {reason}")
        if spec.tiling.swap:
            yield OutOfScope(
                "stream-K's workspace holds rows of the output, and with swapped operands a warp has columns"
            )
        if spec.tiling.n % _PATCH_COLUMNS:
            yield f"tile_n is {spec.tiling.n}, but stream-K needs a multiple of {_PATCH_COLUMNS}"

    def cost(self, spec: GemmSpec) -> CostBreakdown:
        model, whole, (rows, columns) = spec.model, super().cost(spec), spec.tiling.span
        constants, last_wave = model.constants, whole.waves % 1
        partial_bytes = 4 * model.products * min(rows, model.sizes.m) * columns
        ranges = model.usable_sms(spec.cluster_ctas) // spec.cluster_ctas * (1 + last_wave) * bool(last_wave)
        fixup = constants.fixup + constants.partial_byte * partial_bytes * ranges / spec.chip.sms
        cycles = whole.cycles - spec.mainloop_cycles() * (1 - last_wave * constants.skew) * bool(last_wave)
        loaded = whole.loaded_bytes * (1 + constants.unshared * last_wave / whole.waves)
        return CostBreakdown(cycles, whole.ending + fixup, whole.outputs, loaded, 1, max(whole.ctas, spec.chip.sms))


class _StreamKScheduler(TileScheduler):
    """The last `split` tiles are divided into ranges of `share` steps. Each piece of a tile has a slot."""

    def __init__(self, cta: Cta, raster: Rasterization) -> None:
        self.cta, self.raster, count, steps = cta, raster, raster.count(), raster.steps
        max_clusters = minimum(
            minimum(count, 1024) * ceil_div(minimum(steps, 4096), _MIN_SHARE), _MAX_SMS // cta.cluster
        )
        self.clusters = cta.persistent_clusters(max_clusters)
        # If TVM could prove that this is 0, it would drop the fix-up kernel and fail on unsigned differences of
        # constants.
        self.split = host_value(T.Select(cast(steps, "int32") <= _MAX_STEPS, count % self.clusters, 0), "int32")
        self.whole = _bound("whole_tiles", count - self.split)
        self.share = _bound("share", T.max(ceil_div(self.split * steps, self.clusters), _MIN_SHARE))
        self.slots = Bounded(
            T.Select(self.split > 0, self.clusters + self.split, 0), max_clusters + minimum(count, max_clusters)
        )

    def tiles(self, *, whole_warp: bool = True, is_producer: bool = False) -> Iterator[WorkTile]:
        """`position` counts the cluster's whole tiles, and then goes on through the steps of the split ones."""
        cluster, whole, share, steps, stride = (
            cast(value, "uint32")
            for value in (self.cta.index // self.cta.cluster, self.whole, self.share, self.raster.steps, self.clusters)
        )
        start = whole + cluster * share
        end = whole + T.min((cluster + 1) * share, cast(self.split, "uint32") * steps)
        position = variable(T.Select(whole > 0, cluster, start), "position")
        with repeat_while(T.Or(position < whole, position < end)):
            is_whole, passed = position < whole, position - whole
            tile = variable(T.Select(is_whole, position, whole + passed // steps), "tile")
            first = variable(T.Select(is_whole, cast(0, "uint32"), passed % steps), "first_step")
            count = variable(T.Select(is_whole, steps, T.min(steps - first, end - position)), "steps", "int32")
            slot = variable(T.Select(is_whole, -1, cast(cluster + tile - whole, "int32")), "slot")
            yield replace(
                self.raster.tile_at(tile, self.cta.rank), first_step=cast(first, "int32"), steps=count, slot=slot
            )
            following = T.Select(position + stride < whole, position + stride, start)
            assign(position, T.Select(is_whole, following, position + cast(count, "uint32")))

    def slots_of(self, split_tile: Expr) -> tuple[Expr, Expr]:
        """The first and last workspace slots that hold partial sums of this tile."""
        steps, share = cast(split_tile * self.raster.steps, "uint32"), cast(self.share, "uint32")
        first, last = (
            variable(split_tile + cast(step // share, "int32"), "slot")
            for step in (steps, steps + cast(self.raster.steps - 1, "uint32"))
        )
        return first, last


class _StreamedOutput(DirectOutput):
    scheduler: _StreamKScheduler

    def create_scheduler(self, raster: Rasterization) -> TileScheduler:
        return _StreamKScheduler(self.cta, raster)

    @contextlib.contextmanager
    def around_launch(self) -> Iterator[None]:
        size = Bounded(*(cast(count, "int64") * self._slot_bytes for count in self.scheduler.slots))
        with workspace(partial_sums=size) as pointers:
            self._workspace = pointers["partial_sums"]
            yield
            with when(self.scheduler.split > 0):
                self._launch_fixup()

    def bind(self, work: WorkTile, region: Region, ahead: Ahead = "nothing") -> Write:
        store = super().bind(work, region, ahead)

        def write(accumulators: Sequence[Fragment], column: Expr = 0) -> None:
            origin = region.row, region.column + column
            if_else(work.slot < 0, lambda: store(accumulators, column), lambda: self._write(work, accumulators, origin))

        return write

    def _write(self, work: WorkTile, accumulators: Sequence[Fragment], origin: tuple[Expr, Expr]) -> None:
        for product, fragment in enumerate(accumulators):
            for block, half in itertools.product(range(fragment.blocks), range(2)):
                row = origin[0] + fragment.row(block, half)
                first = variable(self._address(work.slot, self.cta.rank, product, row, origin[1] + fragment.column(0)))
                with when(work.has("m", row)):
                    for group in unrolled(fragment.groups):
                        pair = [fragment[block, group, half, at] for at in range(2)]
                        nvvm.store(offset_address(first, 4 * self._index(0, 8 * group)), pair)

    def _launch_fixup(self) -> None:
        """Each warp takes one patch of a split tile, or for a store that needs fragments, one block."""
        spec, arguments, scheduler, ctas = self.spec, self.arguments, self.scheduler, self.cta.cluster
        cta, stores, (rows, columns) = Cta(32 * _FIXUP_WARPS), None, (_PATCH_ROWS, _PATCH_COLUMNS)
        if not spec.store.is_elementwise:
            rows, columns = BLOCK_ROWS, spec.store.subtile_columns(spec.mainloop.store_columns(spec))
            stores = spec.store.stores(spec, cta, arguments, Staging(_FIXUP_WARPS, columns, tma=False))
        across = spec.tiling.n // columns
        patches = spec.tiling.m // rows * across
        with cta.launch(scheduler.split * (ctas * patches // _FIXUP_WARPS)):
            cta.pdl_launch_dependents()
            number = variable(cta.index * _FIXUP_WARPS + cta.warp, "patch")
            tile, rank, patch = number // (ctas * patches), number // patches % ctas, number % patches
            work = scheduler.raster.tile_at(scheduler.whole + tile, rank)
            row = variable(patch // across * rows + (0 if stores else cta.lane // 4), "row")
            column = variable(patch % across * columns + (0 if stores else cta.lane % 4 * 4), "column")
            first, last = scheduler.slots_of(tile)
            cta.pdl_wait()
            with when(all_of(work.has("m", row), work.has("n", column))):
                if stores:

                    def totals(row: Expr, column: Expr, width: int) -> list[list[Expr]]:
                        """Rows past the edge were not written, so they take no slot."""
                        last_written = T.Select(work.has("m", row), last, first - 1)
                        return self._totals(first, last_written, rank, row, column, width)

                    stores.start()
                    store_block(spec, arguments, stores, cta, work, totals, (row, column), columns)
                else:
                    self._store_patch(work, self._totals(first, last, rank, row, column, 4), row, column)

    def _store_patch(self, work: WorkTile, totals: list[list[Expr]], row: Expr, column: Expr) -> None:
        spec, arguments = self.spec, self.arguments
        epilogue, width = spec.store.epilogue(arguments, work), min(4, spec.problem.vector(spec.problem.out))
        for at in range(0, 4, width):
            with when(not at or work.has("n", column + at)):
                store_row(
                    spec, arguments, epilogue, work, [total[at : at + width] for total in totals], row, column + at
                )

    def _totals(self, first: Expr, last: Expr, rank: Expr, row: Expr, column: Expr, width: int) -> list[list[Expr]]:
        """Sum `width` adjacent partial sums of each B over the slots from `first` to `last`."""
        dtype = self.spec.problem.sum_dtype
        totals = [[variable(0, "total", dtype) for _ in range(width)] for _ in self.spec.problem.weights]
        for batch in serial(ceil_div(last + 1 - first, _IN_FLIGHT)):
            loaded = [
                (b_totals, load_global(self._address(slot, rank, product, row, column), width, dtype, slot <= last))
                for slot in (first + batch * _IN_FLIGHT + at for at in range(_IN_FLIGHT))
                for product, b_totals in enumerate(totals)
            ]
            for b_totals, values in loaded:
                for total, value in zip(b_totals, values, strict=True):
                    assign(total, total + value)
        return totals

    @property
    def _slot_bytes(self) -> int:
        return 4 * math.prod(self.spec.tiling.span) * len(self.spec.problem.weights)

    def _address(self, slot: Expr, rank: Expr, product: int, row: Expr, column: Expr) -> Expr:
        inside = (product * self.cta.cluster + rank) * (4 * math.prod(self.spec.tiling.tile)) + 4 * self._index(
            row, column
        )
        return offset_address(self._workspace, cast(slot, "int64") * self._slot_bytes + inside)

    def _index(self, row: Expr, column: Expr) -> Expr:
        patch = row // _PATCH_ROWS * (self.spec.tiling.n // _PATCH_COLUMNS) + column // _PATCH_COLUMNS
        return (patch * _PATCH_ROWS + row % _PATCH_ROWS) * _PATCH_COLUMNS + column % _PATCH_COLUMNS


def _bound(name: str, value: Expr) -> Expr:
    return IRBuilder.name(name, T.Bind(value))
