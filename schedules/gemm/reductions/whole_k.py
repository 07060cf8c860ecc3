"""No reduction: a CTA sums all of K for each of its tiles, and stores them from its accumulators."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ....backend.chips import resident_clusters
from ....nvgpu import Cta, Fragment
from ....nvgpu.statements import Expr, ceil_div
from ...core.arguments import Arguments
from ..codegen.tile_schedulers import Rasterization, TileScheduler, WorkTile
from ..codegen.transposed_epilogue import TransposedEpilogue
from ..cost import CostBreakdown
from ..problem import Gemm
from ..spec import Ahead, GemmSpec, Reduction, Region, Staging, TileOutput, Write


@dataclass(frozen=True)
class WholeK(Reduction):
    def staging(self, spec: GemmSpec) -> Staging:
        return Staging(spec.mainloop.epilogue_warps(spec), spec.mainloop.store_columns(spec), spec.kernel.has_tma)

    def output(self, spec: GemmSpec, cta: Cta, arguments: Arguments[Gemm], first_stage: Expr) -> TileOutput:
        return DirectOutput(spec, cta, arguments, self.staging(spec))

    def objections(self, spec: GemmSpec) -> Iterator[str]:
        if spec.tiling.swap and not spec.store.is_elementwise:
            yield "these outputs need whole rows in each warp, and with swapped operands a warp has columns"
        if spec.tiling.swap and spec.tiling.m % 16:
            yield f"tile_m is {spec.tiling.m}, but here it must be a multiple of 16"

    def cost(self, spec: GemmSpec) -> CostBreakdown:
        model, span = spec.model, spec.tiling.span
        tiles, clusters = model.tiles(*span), max(1, resident_clusters(spec.chip.sms, spec.cluster_ctas))
        tiles_per_sm = ceil_div(tiles, clusters)
        concurrent = min(tiles_per_sm, spec.occupancy.concurrent) if spec.kernel.can_share_sm(spec) else 1
        mainloop, epilogue = spec.mainloop_cycles(concurrent), spec.mainloop.epilogue_cycles(spec)
        between = spec.mainloop.cycles_between_tiles(spec, mainloop, epilogue)
        between += 0 if spec.kernel.is_persistent else model.constants.restart
        cycles = tiles_per_sm * mainloop + (ceil_div(tiles_per_sm, concurrent) - 1) * between
        waves = tiles / (clusters * concurrent)
        ending = epilogue + model.constants.cluster_start * (spec.cluster_ctas > 1) + spec.scheduler.cycles(spec, waves)
        outputs = tiles * math.prod(span) * spec.mainloop.energy_share
        loaded = model.loaded_bytes(*span, spec.cluster_ctas)
        if spec.tiling.multicast != (1, 1):
            loaded += max(0, model.loaded_bytes(*spec.tiling.tile) - loaded) * model.constants.multicast_byte
        return CostBreakdown(cycles, ending, outputs, loaded, waves, tiles * spec.cluster_ctas)


class DirectOutput(TileOutput):
    def __init__(self, spec: GemmSpec, cta: Cta, arguments: Arguments[Gemm], staging: Staging) -> None:
        self.spec, self.cta, self.arguments = spec, cta, arguments
        self.stores = spec.store.stores(spec, cta, arguments, staging)
        self.scheduler = self.create_scheduler(spec.rasterization(arguments))

    def create_scheduler(self, raster: Rasterization) -> TileScheduler:
        return self.spec.scheduler.scheduler(self.spec, self.cta, raster, persistent=self.spec.kernel.is_persistent)

    def start(self) -> None:
        self.stores.start()

    def finish(self) -> None:
        self.stores.finish()

    def bind(self, work: WorkTile, region: Region, ahead: Ahead = "nothing") -> Write:
        if self.spec.tiling.swap:
            warp_work = work.moved(columns=region.row + region.layout.first_row)
            transposed = TransposedEpilogue(self.cta, self.arguments, warp_work, region.layout.blocks)
            return lambda accumulators, column=0: transposed.store(self.stores.store, accumulators, column)

        warp_work, epilogue_type = work.moved(region.row, region.column), self.spec.store.epilogue
        early = None if ahead == "nothing" else epilogue_type(self.arguments, warp_work)
        if early and ahead == "rows":
            early.fetch_ahead(region.layout)

        def write(accumulators: Sequence[Fragment], column: Expr = 0) -> None:
            place = warp_work.moved(columns=column)
            self.stores.store((early or epilogue_type(self.arguments, place)).fragment(accumulators), place)

        return write
