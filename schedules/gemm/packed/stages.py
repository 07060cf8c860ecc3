"""The stages of repacked weights: how their blocks get to shared memory, and from there into a warp's registers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast as as_type

from ....enums.intrinsics import CTAGroupKind
from ....nvgpu import Cta, Pipeline, Tile, Window, copy_async
from ....nvgpu.packing import load_shared
from ....nvgpu.statements import Expr, cast, ceil_div, minimum, serial
from ....nvgpu.tiles import size_of
from ...core.arguments import Arguments
from ...core.operand import Operand
from ...formats.fragment_order import BLOCK_DEPTH, STEP_DEPTH
from ...formats.packed import PackedFormat
from ..loaders import EVICT_FIRST, Loader, TmaLoader
from ..operands import Matrix
from ..problem import Gemm
from ..stages import Stages
from ..tile_schedulers import WorkTile

_BOX_WORDS = 256  # the most in a row of TMA's box
_ALIGNMENT = 128  # of where TMA writes


def format_of(problem: Gemm) -> PackedFormat:
    return as_type(PackedFormat, problem.b.format)


def decode_instructions(problem: Gemm, depth: int) -> float:
    """Of a warp for each MMA's weights, with the loads and the scales, if it takes `depth` of K at a time."""
    format = format_of(problem)
    groups = STEP_DEPTH / min(problem.scale_depth, depth) if problem.scale_depth else 0
    return format.decode_instructions(problem.dtype) + format.bits / 16 + groups * format.group_instructions


@dataclass(frozen=True)
class BlockShape:
    """What a stage has of the codes or of the scales: `panels` of `lines` rows of blocks, each `width` words wide."""

    lines: int
    width: int
    panels: int

    @classmethod
    def of(cls, operand: Operand, columns: int, depth: int) -> "BlockShape":
        words = ceil_div(depth, operand.block("k")) * operand.per_block
        panels = 1 << (ceil_div(words, _BOX_WORDS) - 1).bit_length()  # so that no block is cut
        return cls(columns // operand.block("n"), words // panels, panels)

    @property
    def panel_bytes(self) -> int:
        return int(ceil_div(self.lines * self.width * 4, _ALIGNMENT) * _ALIGNMENT)

    @property
    def size(self) -> int:
        return self.panels * self.panel_bytes


def weight_operands(matrices: Sequence[Matrix]) -> list[Operand]:
    return [operand for matrix in matrices for operand in (matrix, matrix.block_scale) if operand]


def stage_bytes(problem: Gemm, tile: tuple[int, int], depth: int) -> int:
    weights = sum(BlockShape.of(each, tile[1], depth).size for each in weight_operands(problem.weights))
    return tile[0] * depth * problem.a.size + weights


class _Unswizzled(Tile):
    def address_of(self, row: Expr, column: Expr) -> Expr:
        return self.address + cast((row * self.width + column) * 4, "uint32")


class BlockLoader(Loader):
    """That of the codes, or of the scales, of one B. They are not swizzled, since a warp reads them in order."""

    def __init__(self, cta: Cta, operand: Operand, stages: int, columns: int, depth: int) -> None:
        self.cta, self.operand, self.shape = cta, operand, BlockShape.of(operand, columns, depth)
        self._address = cta.allocate_items(self, stages, self.shape.size, _ALIGNMENT)

    def address_of(self, stage: Expr, line: Expr, word: Expr) -> Expr:
        shape = self.shape
        inside = word // shape.width * shape.panel_bytes + (line * shape.width + word % shape.width) * 4
        return self._address + cast(stage * shape.size, "uint32") + cast(inside, "uint32")

    def panel(self, stage: Expr, word: int) -> Tile:
        shape = self.shape
        return _Unswizzled(self.address_of(stage, 0, word), "int32", shape.lines, shape.width, 4 * shape.width, 0)

    def origin(self, work: WorkTile, k: Expr) -> list[Expr]:
        """The coordinates of a stage's first word."""
        *outer, block = self.operand.coordinates(b=work.batch, n=work.column, k=k)
        return [*outer, block * self.operand.per_block]


class TmaBlockLoader(BlockLoader):
    def __init__(
        self, cta: Cta, arguments: Arguments[Gemm], operand: Operand, stages: int, columns: int, depth: int,
        once: bool, pair: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(cta, operand, stages, columns, depth)
        self._group = CTAGroupKind.CG_2 if pair else CTAGroupKind.CG_NONE
        shape, self._policy = self.shape, cast(EVICT_FIRST, "uint64") if once else None
        self.counted_bytes = shape.panels * shape.lines * shape.width * 4
        self._map = arguments.tensor_map(cta, operand, (shape.lines, shape.width), swizzled=False)

    def load(self, stage: Expr, barrier: Expr, work: WorkTile, k: Expr) -> None:
        for tile, origin in self._panels(stage, work, k):
            self._map.load(tile, origin, barrier, cache_policy=self._policy, cta_group=self._group)

    def prefetch(self, work: WorkTile, k: Expr) -> None:
        for tile, origin in self._panels(0, work, k):
            self._map.prefetch(tile, origin)

    def _panels(self, stage: Expr, work: WorkTile, k: Expr) -> Iterator[tuple[Tile, list[Expr]]]:
        shape, (*outer, first) = self.shape, self.origin(work, k)
        for word in range(0, shape.panels * shape.width, shape.width):
            yield self.panel(stage, word), [*outer, first + word]


class AsyncBlockLoader(BlockLoader):
    """All threads copy, by `cp.async`."""

    def __init__(
        self, cta: Cta, arguments: Arguments[Gemm], operand: Operand, stages: int, columns: int, depth: int
    ) -> None:
        super().__init__(cta, operand, stages, columns, depth)
        self._arguments = arguments

    def load(self, stage: Expr, barrier: Expr, work: WorkTile, k: Expr) -> None:
        arguments, operand, shape, origin = self._arguments, self.operand, self.shape, self.origin(work, k)
        (*_, lines, words), strides = operand.shape(arguments.extents), arguments.tensors[operand.name].strides
        for word in range(0, shape.panels * shape.width, shape.width):
            start = dict(zip(operand.axes, origin, strict=True)) | {"k": origin[-1] + word}
            address = arguments.address(operand, **start)
            window = Window(address, (strides["n"], 1), lines - start["n"], words - start["k"], vector=4)
            copy_async(window, self.panel(stage, word), self.cta.thread, self.cta.threads)


class PackedStages(Stages):
    """TMA brings the activations, and the codes and the scales of each B. Past an edge it gives zeros of all three."""

    def __init__(
        self,
        cta: Cta,
        arguments: Arguments[Gemm],
        tile: tuple[int, int],
        depth: int,
        count: int,
        *,
        consumers: int,
        loader: type[TmaLoader],
        b_is_read_once: bool,
    ) -> None:
        problem, self.cta, self.arguments, self.depth = arguments.problem, cta, arguments, depth
        self.a = loader(cta, arguments, problem.a, count, tile[0], depth)
        # A line of the L2 holds the scales of several steps, so those should stay there.
        self.blocks = [
            TmaBlockLoader(cta, arguments, each, count, tile[1], depth, b_is_read_once and each in problem.weights)
            for each in weight_operands(problem.weights)
        ]
        self.loaders = [*self.blocks, self.a]
        self.pipeline = Pipeline(cta, count, consumers=consumers)

    def prefetch_weights(self, work: WorkTile) -> None:
        for step in serial(minimum(work.steps, self.pipeline.stages)):
            for loader in self.blocks:
                loader.prefetch(work, (work.first_step + step) * self.depth)


class Decoder:
    """A warp's 16 rows of one B in one stage, from the row of blocks `line`. It loads them when it is made.

    It takes `depth` of K from `first` on. If that is no int, it is a multiple of `depth`.
    """

    def __init__(
        self,
        problem: Gemm,
        loaders: Sequence[BlockLoader],
        product: int,
        stage: Expr,
        line: Expr,
        depth: int,
        first: Expr = 0,
    ) -> None:
        self._format, self._dtype, self._group = format_of(problem), problem.dtype, problem.scale_depth
        codes, *scales = (each for each in loaders if each.operand in weight_operands([problem.weights[product]]))
        lane, words = codes.cta.lane, self._format.block_words
        self._words = [
            word
            for at in range(0, depth // BLOCK_DEPTH * words, 128)
            for word in load_shared(
                codes.address_of(stage, line, first // BLOCK_DEPTH * words + at) + cast(lane * 16, "uint32"),
                4,
                "uint32",
            )
        ]
        self._span = scales[0].operand.block("k") if scales else depth
        self._groups = [
            self._load_groups(scales[0], stage, line, (first + k) // self._span) if scales else []
            for k in range(0, depth, self._span)
        ]
        self._factors: dict[int, Sequence[Sequence[Expr]]] = {}

    def operand(self, step: int) -> list[Expr]:
        """The four registers of A for that step of 16 along K."""
        format, (block, inside) = self._format, divmod(step * STEP_DEPTH, self._span)
        group = self._group or self._span
        if (key := step * STEP_DEPTH // group) not in self._factors:
            self._factors[key] = format.factors(self._groups[block], inside // group, self._dtype)
        return [
            format.decode(
                self._words[pair // format.fields], pair % format.fields, self._factors[key][pair % 2], self._dtype
            )
            for pair in range(4 * step, 4 * step + 4)
        ]

    def _load_groups(self, loader: BlockLoader, stage: Expr, line: Expr, block: Expr) -> list[list[Expr]]:
        """The thread's scales, and then its zero points: of two rows, for each group of the block."""
        address, parts = loader.address_of(stage, line, block * loader.operand.per_block), []
        count = 2 * self._span // (self._group or self._span)
        for dtype in self._format.group_dtypes(self._dtype):
            size = count * size_of(dtype)
            parts.append(load_shared(address + cast(loader.cta.lane // 4 * size, "uint32"), count, dtype))
            address += 8 * size
        return parts
