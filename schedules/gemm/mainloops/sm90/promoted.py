"""Hopper's mainloop with promotion. wgmma accumulates a short run of K, which is then scaled and added in float32."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from .....nvgpu import Accumulator, Fragment, OrderedBarrier
from .....nvgpu.barriers import PipelineConsumer
from .....nvgpu.sm90.wgmma import zeroed_fragment
from .....nvgpu.statements import Expr, nvvm, serial
from ...codegen.block_scales import BlockScales, GlobalScales
from ...codegen.staged_scales import StagedScales, scale_allocations
from ...codegen.stages import Stages
from ...codegen.tile_schedulers import WorkTile
from ...kernels.sm90 import Consumer
from ...resources import Resources
from ...schedulers import SCHEDULER_REGISTERS
from ...spec import Ahead, GemmSpec, Region
from .dense import DenseWgmma
from .wgmma import WarpgroupMma, promoted_columns

_PROMOTION_K = 128


@dataclass(frozen=True)
class PromotedWgmma(DenseWgmma):
    stages_scales: bool = False  # block scales are staged in shared memory. Otherwise each thread loads its own.

    def consumer(self, spec: GemmSpec, stages: Stages) -> Consumer:
        scales = StagedScales(stages) if self.stages_scales else None
        return Consumer(
            lambda: functools.partial(self._promote, spec, stages, scales), scales.produce if scales else None
        )

    def _promote(
        self, spec: GemmSpec, stages: Stages, staged: StagedScales | None, state: PipelineConsumer, work: WorkTile,
        regions: Sequence[Region], order: OrderedBarrier | None,
    ) -> list[list[Fragment]]:  # fmt: skip
        cta, problem, tile_k, columns = stages.cta, spec.problem, spec.tiling.k, spec.tiling.mma_columns
        mma = WarpgroupMma(stages, regions[0].row, self.rows(spec))
        piece, runs = promoted_columns(columns), range(0, tile_k, problem.scale_depth or _PROMOTION_K)
        totals = [zeroed_fragment(cta, mma.rows, columns) for _ in mma.pairs]
        source = staged or GlobalScales(stages.arguments, work)
        scales = [
            BlockScales(source, mma.first_row, left.matrix, right.matrix, total, runs, piece)
            for (left, right), total in zip(mma.pairs, totals, strict=True)
        ]
        # There is one wgmma group per combination of B, run of K, block of 64 rows and slice of the columns.
        groups = list(itertools.product(range(len(totals)), runs, range(mma.rows // 64), range(0, columns, piece)))

        def fetch_scales(step: Expr) -> None:
            for product_scales in scales:
                product_scales.fetch(step)

        def release() -> None:
            if staged:  # cp.async writes the scales through the generic proxy, so the lanes only need to converge
                nvvm.warp_sync()
            state.release(fence=is_decoded)

        # Scales from global memory are loaded one step ahead. With decoding, they are issued early and the decoding
        # hides them. Otherwise they are issued late, because ptxas would wait for them at once.
        is_decoded = problem.b.format.is_weight_only
        holds_stage = bool(staged) and scales[0].reads_while_adding
        if not staged:
            fetch_scales(work.first_step * tile_k)
        for step in serial(work.steps):
            k = (work.first_step + step) * tile_k
            if staged:
                state.wait()
                fetch_scales(state.stage)
            factors = [scales[product].factors(*place) for product, *place in groups]
            if is_decoded:
                fetch_scales(k + tile_k)
            if not staged:
                state.wait()
            partial = Accumulator(cta, 64, piece)
            for number, (product, run, block, column) in enumerate(groups):
                (left, right), length, is_last = (
                    mma.pairs[product],
                    min(runs.step, tile_k - run),
                    number == len(groups) - 1,
                )
                b = right.tile(state.stage).rows(column, piece).columns(run, length).T
                rows = left.tile(state.stage).rows(mma.first_row + 64 * block, 64)
                a = left.matrix.format.transform(rows, cta, run, length, problem.dtype)
                # Always false. If ptxas knew that, it would start this product early in other registers, and spill.
                partial.multiply(a, b, accumulate=number > 0 and cta.warp < 0)
                if is_last and not staged and not is_decoded:
                    fetch_scales(k + tile_k)
                result = partial.result()
                if is_last and not holds_stage:
                    release()
                scales[product].add(result, factors[number], state.stage if staged else k + run, block, column)
            if holds_stage:
                release()
            state.advance()
        if order:
            order.arrive()
        return [totals]

    def loads_ahead(self, spec: GemmSpec) -> Ahead:
        """This mainloop has no spare registers to prefetch the per-row inputs."""
        return "scalars"

    def resources(self, spec: GemmSpec) -> Resources:
        resources = super().resources(spec)
        if not self.stages_scales:
            return resources
        return resources._replace(
            shared=scale_allocations(spec.problem, spec.tiling.tile),
            producer_warps=1,
            stage_arrivals=StagedScales.ARRIVALS,
            producer_registers=SCHEDULER_REGISTERS,
        )

    def unit_cycles(self, spec: GemmSpec, warpgroups: int) -> tuple[float, ...]:
        """A warpgroup waits for each of its wgmmas, so only another warpgroup can fill the gap."""
        constants, tiling, is_decoded = spec.model.constants, spec.tiling, spec.problem.b.format.is_weight_only
        tensor, blocks = self.tensor_cycles(spec), spec.model.products * tiling.mma_rows // 64
        issue = blocks * (constants.promoted_column * tiling.mma_columns + constants.decode * tiling.k * is_decoded)
        waits = blocks * (constants.promotion + constants.decode_wait * is_decoded)
        if spec.problem.scale_depth and not (self.stages_scales or is_decoded):
            waits += blocks * constants.loaded_scale * (tiling.mma_columns if tiling.swap else 8)
        return tensor, issue, (tensor + issue + waits) / warpgroups
