"""Hopper's mainloop with promotion: each short run of K is summed by wgmma, then scaled and added in float32."""

import itertools

from ....nvgpu import Accumulator, Fragment
from ....nvgpu.barriers import PipelineConsumer
from ....nvgpu.sm90.wgmma import zeroed_fragment
from ....nvgpu.statements import Expr, serial
from ..tile_schedulers import WorkTile
from .block_scales import BlockScales
from .wgmma import PROMOTION_DEPTH, WarpgroupMma, promoted_columns


def promoted_mainloop(mma: WarpgroupMma, consumer: PipelineConsumer, work: WorkTile) -> list[Fragment]:
    cta, arguments, depth = mma.stages.cta, mma.stages.arguments, mma.stages.depth
    piece, runs = promoted_columns(mma.columns), range(0, depth, arguments.problem.scale_depth or PROMOTION_DEPTH)
    totals = [zeroed_fragment(cta, mma.rows, mma.columns) for _ in mma.pairs]
    own = work.moved(columns=mma.first_row) if mma.swap else work.moved(rows=mma.first_row)
    scales = [
        BlockScales(arguments, own, left.matrix, right.matrix, total, runs, piece)
        for (left, right), total in zip(mma.pairs, totals, strict=True)
    ]
    # One wgmma group for each: a B, a run of K, a block of 64 rows and a piece of the columns.
    parts = list(itertools.product(range(len(totals)), runs, range(mma.rows // 64), range(0, mma.columns, piece)))

    def fetch_scales(k: Expr) -> None:
        for each in scales:
            each.fetch(k)

    # Decoding hides the loads of the next scales. Without it they come late, or ptxas would wait for them at once.
    is_decoded = arguments.problem.b.format.is_weight_only
    fetch_scales(work.first_step * depth)
    for step in serial(work.steps):
        k = (work.first_step + step) * depth
        factors = [scales[index].factors(*rest) for index, *rest in parts]
        if is_decoded:
            fetch_scales(k + depth)
        consumer.wait()
        partial = Accumulator(cta, 64, piece)
        for number, (index, run, block, column) in enumerate(parts):
            (left, right), length = mma.pairs[index], min(runs.step, depth - run)
            b = right.tile(consumer.stage).rows(column, piece).columns(run, length).T
            rows = left.tile(consumer.stage).rows(mma.first_row + 64 * block, 64)
            a = left.matrix.format.transform(rows, cta, run, length, arguments.problem.dtype)
            # Always false. If ptxas knew that, it would start this product early in other registers, and spill.
            partial.multiply(a, b, accumulate=number > 0 and cta.warp < 0)
            if number == len(parts) - 1 and not is_decoded:
                fetch_scales(k + depth)
            sums = partial.result()
            if number == len(parts) - 1:
                consumer.release()
            scales[index].add(sums, factors[number], k + run, block, column)
        consumer.advance()
    return totals
