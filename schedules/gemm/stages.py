"""The pipeline of shared-memory stages that a producer fills by TMA."""

from collections.abc import Iterator

from ...nvgpu import Cta, Pipeline
from ...nvgpu.barriers import PipelineProducer
from ...nvgpu.statements import Expr, minimum, serial
from ..core.arguments import Arguments
from .loaders import Loader, TmaLoader, stage_tiles, tile_bytes
from .problem import Gemm
from .tile_schedulers import WorkTile

BARRIER_BYTES = 16  # of a stage


class Stages:
    """`count` stages, each with `depth` of K of a `tile`'s A and of each B."""

    def __init__(
        self,
        cta: Cta,
        arguments: Arguments[Gemm],
        tile: tuple[int, int],
        depth: int,
        count: int,
        *,
        consumers: int,
        loader: type[TmaLoader] = TmaLoader,
        cluster: tuple[int, int] = (1, 1),
        b_is_read_once: bool = False,
        pair: bool = False,
        helpers: int = 0,
        joins_weights: bool = False,
    ) -> None:
        """CTAs along M share B, and those along N share A. `consumers`, `pair` and `helpers` go to the `Pipeline`.

        With `joins_weights`, the two Bs of a gated pair lie side by side in one tile.
        """
        problem, self.cta, self.arguments, self.depth = arguments.problem, cta, arguments, depth
        self.a = loader(cta, arguments, problem.a, count, tile[0], depth, sharers=cluster[1], pair=pair)
        self.joins_weights, b = joins_weights, problem.b
        joined = stage_tiles(cta, b, count, 2 * tile[1], depth, b.is_k_major) if joins_weights else None
        self.weights = [
            loader(
                cta, arguments, b, count, tile[1], depth, sharers=cluster[0], pair=pair, is_read_once=b_is_read_once,
                part_of=(joined, index * tile[1]) if joined else None,
            )
            for index, b in enumerate(problem.weights)
        ]  # fmt: skip
        self.loaders: list[Loader] = [*self.weights, self.a]  # more may be added, for what travels with each stage
        multicast = cluster != (1, 1)
        self.pipeline = Pipeline(cta, count, consumers=consumers, multicast=multicast, pair=pair, helpers=helpers)

    def load(self, producer: PipelineProducer, work: WorkTile, step: Expr) -> None:
        """One thread waits until the producer's stage is free, and starts all its copies."""
        barrier = producer.acquire(sum(loader.counted_bytes for loader in self.loaders))
        for loader in self.loaders:
            loader.load(producer.stage, barrier, work, (work.first_step + step) * self.depth)

    def prefetch_weights(self, work: WorkTile) -> None:
        """One thread brings B's first stages into L2. L2 is coherent, so under PDL this need not wait."""
        for step in serial(minimum(work.steps, self.pipeline.stages)):
            for loader in self.weights:
                loader.prefetch(work, (work.first_step + step) * self.depth)


def default_depth(problem: Gemm) -> int:
    """K in a stage: one line of the widest swizzle."""
    return 128 if problem.b.format.is_weight_only else 128 // problem.a.size * problem.a.as_loaded.block("k")


def stage_bytes(problem: Gemm, tile_m: int, tile_n: int, depth: int) -> int:
    a, b = problem.a.as_loaded, problem.b.as_loaded
    return tile_bytes(a, tile_m, depth) + len(problem.weights) * tile_bytes(b, tile_n, depth)


def objections_to_loads(
    problem: Gemm, tile: tuple[int, int], depth: int, cluster: tuple[int, int] = (1, 1)
) -> Iterator[str]:
    """Why TMA cannot bring tiles of this size."""
    if problem.k == 0:
        yield "K is 0, and a tensor map cannot be empty"
    if depth * problem.a.size % 32 or depth > 256:
        yield f"tile_k is {depth}, but it must be a multiple of the instruction's {32 // problem.a.size}, up to 256"
    for operand, extent, sharers in zip((problem.a, problem.b), tile, cluster[::-1], strict=True):
        name, tile_name = operand.name, f"tile_{operand.axis}"
        lines, width = (extent, depth) if operand.is_k_major else (depth, extent)
        if not problem.tma_can_read(operand):
            yield f"TMA needs the address and the rows of {name} to be aligned to 16 bytes"
        if extent > 256:
            yield f"{tile_name} is {extent}, but TMA's boxes go up to 256"
        if not operand.is_k_major and width * operand.size % 32:
            yield f"{tile_name} is {extent}, but with {name} stored {operand.axes} it must span a multiple of 32 bytes"
        if lines % (8 * sharers):
            yield f"a tile of {name} has {lines} lines, which {sharers} CTAs cannot split into multiples of 8"
