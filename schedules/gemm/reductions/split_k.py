"""Split-K: the CTAs of a cluster divide K, and add their partial sums through each other's shared memory.

The order of the additions is fixed, so results are deterministic. It needs one launch and no workspace. With one split,
a CTA passes its tile through its own shared memory, which adds the partial sums of warps that split K and transposes a
swapped accumulator back.
"""

import functools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ....enums.nvvm import NVVMMemorySpace
from ....nvgpu import Cta, Fragment
from ....nvgpu.packing import load_shared
from ....nvgpu.statements import Expr, assign, cast, ceil_div, minimum, nvvm, repeat_while, unrolled, variable, when
from ...core.arguments import Arguments
from ..codegen.tile_schedulers import SingleTileScheduler, WorkTile
from ..cost import CostBreakdown
from ..problem import Gemm
from ..spec import Ahead, GemmSpec, Reduction, Region, Staging, TileOutput, Write
from .totals import BLOCK_ROWS, narrowest_block, store_block, store_row

_MAX_PADDING = 8
_SHARED_BYTES_PER_CYCLE = 64  # the rate at which partial sums are written and read back


def _partial_bytes(spec: GemmSpec) -> int:
    return len(spec.problem.weights) * spec.tiling.m * (spec.tiling.n + _MAX_PADDING) * 4


@dataclass(frozen=True)
class SplitK(Reduction):
    splits: int = 1
    has_one_tile_per_cta = True

    def staging(self, spec: GemmSpec) -> Staging | None:
        return (
            None
            if spec.store.is_elementwise
            else Staging(spec.mainloop.epilogue_warps(spec), narrowest_block(spec), tma=False)
        )

    def output(self, spec: GemmSpec, cta: Cta, arguments: Arguments[Gemm], first_stage: Expr) -> TileOutput:
        return PartialSums(spec, cta, arguments, first_stage)

    def objections(self, spec: GemmSpec) -> Iterator[str]:
        tiling = spec.tiling
        if self.splits > 8:
            yield f"split_k is {self.splits}, but a cluster has at most 8 CTAs"
        if tiling.cluster != (1, 1):
            yield "the CTAs of a cluster either share an operand or split K, and here they would do both"
        if not spec.store.is_elementwise and tiling.n % narrowest_block(spec):
            yield f"tile_n is {tiling.n}, but these outputs need a multiple of {narrowest_block(spec)}"
        needed, stage_bytes = spec.mainloop.k_parts(spec) * _partial_bytes(spec), spec.operand_buffers.stage_bytes
        if needed > tiling.stages * stage_bytes:
            available = f"{tiling.stages} x {stage_bytes}"
            yield f"the partial sums take {needed} bytes, but the stages that they reuse have {available}"

    def cost(self, spec: GemmSpec) -> CostBreakdown:
        model, constants, tiling = spec.model, spec.model.constants, spec.tiling
        tiles, sms, tile_outputs = model.tiles(*tiling.tile), model.usable_sms(self.ctas), tiling.m * tiling.n
        ctas_per_sm = ceil_div(tiles * self.splits, sms)
        concurrent = min(ctas_per_sm, spec.occupancy.concurrent)
        # Each thread takes four outputs at a time, and waits for their partial sums and the epilogue's inputs anew.
        rounds = ceil_div(min(tiling.m, model.sizes.m) * tiling.n, 4 * spec.occupancy.threads * self.splits)
        one_round = constants.exchange_round + constants.remote_sum * model.products * self.ctas * (self.ctas > 1)
        one_round += (
            constants.row_input * model.has_inputs + 4 * constants.row_instruction * model.instructions_per_output
        )
        ending = constants.exchange + constants.written_sum * model.products * tile_outputs + rounds * one_round
        ending += spec.mainloop.drain_cycles(spec) + constants.epilogue * (not spec.store.is_elementwise)
        ending += constants.cluster_exchange * (self.ctas > 1)
        cycles = ctas_per_sm * spec.mainloop_cycles(concurrent)
        cycles += (ceil_div(ctas_per_sm, concurrent) - 1) * (ending + constants.restart)
        ending += (spec.mainloop.k_parts(spec) - 1) * _partial_bytes(spec) / _SHARED_BYTES_PER_CYCLE
        computed, waves = tiles * tile_outputs * spec.mainloop.energy_share, tiles * self.splits / (sms * concurrent)
        ending += spec.scheduler.cycles(spec, waves)
        loaded = model.loaded_bytes(*tiling.tile, self.ctas) * (1 + constants.unshared * (1 - 1 / self.splits))
        return CostBreakdown(cycles, ending, computed, loaded, waves, tiles * self.splits)


class PartialSums(TileOutput):
    """Each CTA writes its partial sums over its stages, row-major. Warps that split K write consecutive copies."""

    overwrites_stages = True

    def __init__(self, spec: GemmSpec, cta: Cta, arguments: Arguments[Gemm], address: Expr) -> None:
        self._spec, self._cta, self._arguments, self._address = spec, cta, arguments, address
        self._staging = spec.reduction.staging(spec)
        self._stores = spec.store.stores(spec, cta, arguments, self._staging) if self._staging else None
        raster = spec.rasterization(arguments)
        self.scheduler = (
            spec.scheduler.scheduler(spec, cta, raster, persistent=False)
            if spec.scheduler.why_dynamic(spec.problem)
            else SingleTileScheduler(cta, raster)
        )

    def bind(self, work: WorkTile, region: Region, ahead: Ahead = "nothing") -> Write:
        def write(accumulators: Sequence[Fragment], column: Expr = 0) -> None:
            for product, fragment in enumerate(accumulators):
                for block in range(fragment.blocks):
                    self._write_block(region._replace(column=region.column + column), product, fragment, block)

        return write

    def reduce(self) -> None:
        self._cta.sync_shared()
        for work in self.scheduler.tiles():  # at most one
            if self._staging:
                with when(self._cta.warp < self._staging.warps):
                    self._store_blocks(work, self._staging)
            else:
                self._store_rows(work)

    def _write_block(self, region: Region, product: int, fragment: Fragment, block: int) -> None:
        start = cast(region.k_part * _partial_bytes(self._spec), "uint32")
        for group in unrolled(fragment.groups):
            for half in range(2):
                row, column = region.row + fragment.row(block, half), region.column + fragment.column(group)
                pair = [fragment[block, group, half, at] for at in range(2)]
                swapped = [(column + at, row, [pair[at]]) for at in range(2)]
                for m, n, values in swapped if self._spec.tiling.swap else [(row, column, pair)]:
                    nvvm.store(self._address_of(product, m, n) + start, values, space=NVVMMemorySpace.Shared)

    def _store_rows(self, work: WorkTile) -> None:
        """All threads of the cluster share the tile's outputs."""
        spec, cta, arguments = self._spec, self._cta, self._arguments
        width = min(4, arguments.problem.vector(arguments.problem.out))
        per_row, epilogue = spec.tiling.n // width, spec.store.epilogue(arguments, work)
        item = variable(cta.rank * cta.threads + cta.thread, "item", "uint32")
        with repeat_while(item < cast(minimum(spec.tiling.m, work.row_end - work.row) * per_row, "uint32")):
            row, column = variable(item // per_row, "m", "int32"), variable(item % per_row * width, "n", "int32")
            with when(work.has("n", column)):
                store_row(spec, arguments, epilogue, work, self._totals(row, column, width), row, column)
            assign(item, item + cta.cluster * cta.threads)

    def _store_blocks(self, work: WorkTile, staging: Staging) -> None:
        """The epilogue warps of the cluster share the tile's blocks."""
        spec, cta, across = self._spec, self._cta, self._spec.tiling.n // staging.columns
        assert self._stores
        self._stores.start()
        item = variable(cta.warp * cta.cluster + cta.rank, "block")
        with repeat_while(item // across * BLOCK_ROWS < minimum(spec.tiling.m, work.row_end - work.row)):
            origin = variable(item // across * BLOCK_ROWS, "m"), variable(item % across * staging.columns, "n")
            store_block(spec, self._arguments, self._stores, cta, work, self._totals, origin, staging.columns)
            assign(item, item + cta.cluster * staging.warps)
        self._stores.finish()

    def _totals(self, row: Expr, column: Expr, width: int) -> list[list[Expr]]:
        spec, totals = self._spec, []
        for product in range(len(spec.problem.weights)):
            starts = (part * _partial_bytes(spec) for part in range(spec.mainloop.k_parts(spec)))
            totals.append(
                _added([self._over_cluster(self._address_of(product, row, column) + start, width) for start in starts])
            )
        return totals

    def _over_cluster(self, address: Expr, width: int) -> list[Expr]:
        dtype, space = self._spec.problem.sum_dtype, NVVMMemorySpace.SharedCluster
        if self._cta.cluster == 1:
            return load_shared(address, width, dtype)
        return _added([load_shared(nvvm.mapa(address, rank), width, dtype, space) for rank in range(self._cta.cluster)])

    def _address_of(self, product: int, row: Expr, column: Expr) -> Expr:
        tiling = self._spec.tiling
        pitch = tiling.n + (4 if tiling.swap else _MAX_PADDING)  # padded to avoid bank conflicts
        return self._address + cast(((product * tiling.m + row) * pitch + column) * 4, "uint32")


def _added(parts: list[list[Expr]]) -> list[Expr]:
    if len(parts) == 1:
        return parts[0]
    return [variable(functools.reduce(operator.add, values), "total") for values in zip(*parts, strict=True)]
