"""The epilogue of Blackwell's kernels in which B takes the MMA's rows, so that the sums are transposed."""

from ....nvgpu import TensorMemory, TmemAccumulator, TmemPipeline
from ....nvgpu.statements import Expr, serial
from ...core.arguments import Arguments
from ..partial_sums import PartialSums
from ..problem import Gemm
from ..stores import StagedStore
from ..tile_schedulers import TileScheduler
from ..transposed_epilogue import PIECE, TransposedEpilogue

WARP_COLUMNS = 32  # of the output, which are a warp's lanes of TMEM


def products_at(memory: TensorMemory, address: Expr, problem: Gemm, columns: int) -> list[TmemAccumulator]:
    """An accumulator of so many columns for each B."""
    starts = range(0, len(problem.weights) * columns, columns)
    return [TmemAccumulator(memory, address + start, columns, problem.sum_dtype) for start in starts]


def transposed_epilogue_warp(
    arguments: Arguments[Gemm], accumulators: TmemPipeline, scheduler: TileScheduler, target: StagedStore | PartialSums
) -> None:
    """It takes a chunk of M at a time. By then no MMA reads the stages, which partial sums overwrite."""
    problem, memory, consumer = arguments.problem, accumulators.memory, accumulators.consumer()
    rows = accumulators.columns // len(problem.weights)
    chunk = next(size for size in (PIECE // 2 // len(problem.weights), 16) if rows % size == 0)
    if isinstance(target, StagedStore):
        target.start()
    for work in scheduler.tiles():
        if isinstance(target, StagedStore):
            own = work.moved(columns=WARP_COLUMNS * memory.cta.warp)
            epilogue = TransposedEpilogue(memory.cta, arguments, own, WARP_COLUMNS // 16)
        products = products_at(memory, consumer.wait(), problem, rows)
        for index in serial(rows // chunk):
            first = consumer.column(index * chunk)
            sums = [each.load(first, chunk) for each in products]
            consumer.loaded((index + 1) * chunk, of=rows)
            if isinstance(target, StagedStore):
                epilogue.store(target, sums, first)
            else:
                target.write(sums, 0, first)
    if isinstance(target, StagedStore):
        target.finish()
