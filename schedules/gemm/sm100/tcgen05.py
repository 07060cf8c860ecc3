"""tcgen05.mma on the stages: the steps that Blackwell's mainloops are written from, and their limits."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeVar

from ....backend.chips import Chip
from ....nvgpu import TensorMemory, TmemAccumulator, fence_async_proxy
from ....nvgpu.barriers import PipelineConsumer, PipelineProducer
from ....nvgpu.statements import Expr, cast, ceil_div, serial, when
from ...core.arguments import Arguments
from ...core.template import OutOfScope
from ...formats.block_scaled import PADDED_DEPTH, SUB_BYTE, TILE_BYTES, TILE_COLUMNS
from ...formats.dense import INT8
from ..cost import SHARED_RATE, Model
from ..loaders import TmaLoader
from ..operands import Matrix
from ..problem import Gemm
from ..stages import BARRIER_BYTES, Stages, objections_to_loads, stage_bytes
from ..tile_schedulers import WorkTile
from .scale_loader import ScaleLoader, goes_by_tma, tile_counts
from .short_step import ShortStepLoader, has_short_step, read_tile
from .transposed import products_at

# Warp specialization. Warps 0 to 3 have the epilogue, since each can reach only its own quarter of TMEM.
LOAD_WARP, MMA_WARP, FIRST_GATHERER = 4, 5, 6
_GATHERERS = 4  # each waits for the scales of one stage at a time

_T = TypeVar("_T")


@dataclass(frozen=True)
class MainloopShape:
    """A CTA's stages, for its `tile` of the output. With `swap`, B has the MMA's 128 rows, and A its columns."""

    problem: Gemm
    tile: tuple[int, int]
    depth: int
    stages: int
    pair: bool = False
    swap: bool = False

    def sides(self, of_a: _T, of_b: _T) -> tuple[_T, _T]:
        """Those of the MMA's left and right."""
        return (of_b, of_a) if self.swap else (of_a, of_b)

    @property
    def columns(self) -> int:
        """Of one MMA."""
        return self.sides(*self.tile)[1]

    @property
    def loaded(self) -> tuple[int, int]:
        return self.tile[0], self.tile[1] // (1 + self.pair)

    @property
    def sum_columns(self) -> int:
        return len(self.problem.weights) * self.columns

    @property
    def scaled(self) -> list[tuple[Matrix, int]]:
        """The operands that have block scales, and their extents in the tile."""
        problem = self.problem
        return [(problem.a, self.tile[0]), *((b, self.tile[1]) for b in problem.weights)] if problem.scaling else []

    @property
    def scale_tiles(self) -> int:
        counts = (tile_counts(self.problem, extent, self.depth) for _, extent in self.scaled)
        return sum(down * across for down, across in counts)

    @property
    def scale_columns(self) -> int:
        return 4 * self.scale_tiles

    @property
    def gatherers(self) -> int:
        is_needed = not all(goes_by_tma(self.problem, *each) for each in self.scaled)
        return min(_GATHERERS, self.stages) if is_needed else 0

    @property
    def helpers(self) -> int:
        """The warps that add to each stage."""
        return min(1, self.gatherers)

    @property
    def threads(self) -> int:
        return 32 * (FIRST_GATHERER + self.gatherers)

    @property
    def stage_bytes(self) -> int:
        return stage_bytes(self.problem, *self.loaded, self.depth) + self.scale_tiles * TILE_BYTES + BARRIER_BYTES

    def objections(self, chip: Chip) -> Iterator[str]:
        problem, name = self.problem, "tile_m" if self.swap else "tile_n"
        if not chip.has_tcgen05:
            yield f"tcgen05 exists only on sm_100a, sm_103a and sm_110a, and the target is {chip.arch}"
        if problem.dtype in INT8 and not chip.has_tcgen05_int8:
            yield f"{chip.arch} has no tcgen05.mma for 8-bit integers"
        if problem.b.format.is_weight_only:
            yield OutOfScope(f"beside {problem.dtype}, tcgen05 takes {problem.b_dtype} only from tirx_cuda.repack")
        if problem.scale_depth and not problem.scaling:
            yield OutOfScope("float32 scales of 1x128 and 128x128 need a BlackwellPromotedConfig")
        _, right = self.sides(problem.a, problem.b)
        step = max(32 if problem.dtype in INT8 and self.pair else 16, _line_step(right) * (1 + self.pair))
        if self.columns % step or self.columns > 256:
            yield f"{name} is {self.columns}, but this tcgen05.mma takes multiples of {step} up to 256"
        if problem.scaling and self.depth not in (128, 256):
            yield f"tile_k is {self.depth}, but with block scales it must be 128 or 256"
        if has_short_step(problem):
            if self.depth != PADDED_DEPTH:
                yield f"tile_k is {self.depth}, but with mixed widths and a K of {problem.k} it must be {PADDED_DEPTH}"
        elif any(each.is_padded for each in problem.matrices) and (problem.k or 0) % PADDED_DEPTH:
            yield (
                f"K is {problem.k}, but 6-bit operands need a multiple of {PADDED_DEPTH}, and 4-bit ones beside wider "
                f"ones a multiple of {PADDED_DEPTH // 2} from {PADDED_DEPTH} on"
            )
        if problem.dtype in SUB_BYTE and (problem.k or 0) % 32:
            yield f"K is {problem.k}, but rows of 4-bit values need a multiple of 32"
        yield from objections_to_loads(problem, self.loaded, self.depth)

    def step_cycles(self, model: Model, together: int = 1) -> float:
        problem, constants = model.problem, model.constants
        line = self.depth * problem.a.size // problem.a.as_loaded.block("k")
        tensor = 128 * self.sum_columns * line / problem.a.size / model.multiplies_per_cycle
        read = model.products * line * (128 + self.columns / (1 + self.pair)) / SHARED_RATE
        busy = max(tensor, read) + constants.scale_tile * self.scale_tiles + constants.stage_barriers
        return model.step_cycles((busy,), self.stage_bytes, self.gatherers or self.stages, together)


def _line_step(operand: Matrix) -> int:
    """A transposed tile's lines are whole swizzles, and tf32 has only the widest."""
    return 8 if operand.is_k_major else 32 if operand.size != 2 else 16


def _require_whole_instructions(arguments: Arguments[Gemm]) -> None:
    """Of a K that the call gives."""
    problem = arguments.problem
    step = PADDED_DEPTH if any(each.is_padded for each in problem.matrices) else 64 if problem.dtype in SUB_BYTE else 32
    arguments.require(arguments.extents["k"] % step == 0, f"This kernel needs K to be a multiple of {step}.")


class Tcgen05Mma:
    """The stages of a `MainloopShape`, with their scales, and the MMAs on them."""

    def __init__(
        self,
        memory: TensorMemory,
        arguments: Arguments[Gemm],
        shape: MainloopShape,
        *,
        loader: type[TmaLoader] = TmaLoader,
        b_is_read_once: bool = False,
    ) -> None:
        self.memory, self.shape, self._problem = memory, shape, arguments.problem
        if shape.scaled and self._problem.k is None:
            _require_whole_instructions(arguments)
        self.stages = Stages(
            memory.cta,
            arguments,
            shape.loaded,
            shape.depth,
            shape.stages,
            consumers=1,
            loader=ShortStepLoader if has_short_step(self._problem) else loader,
            b_is_read_once=b_is_read_once,
            pair=shape.pair,
            helpers=shape.helpers,
        )
        self._scales = [
            ScaleLoader(memory, arguments, matrix, shape.stages, extent, shape.depth) for matrix, extent in shape.scaled
        ]
        self.stages.loaders += [each for each in self._scales if each.by_tma]

    def issue(self, consumer: PipelineConsumer, address: Expr, work: WorkTile, step: Expr) -> None:
        """One thread waits until the stage is full, and starts its MMAs into the accumulator at `address`.

        The tensor cores free the stage themselves, when they have read it.
        """
        problem, sides = self._problem, self.shape.sides
        self.memory.wait_for(consumer)
        scales = [each.copy(consumer.stage, work) for each in self._scales]
        for index, (accumulator, b) in enumerate(zip(self.accumulators_at(address), self.stages.weights, strict=True)):
            left, right = (
                read_tile(problem, each, consumer.stage, work.first_step + step) for each in sides(self.stages.a, b)
            )
            accumulator.multiply(
                left,
                right.T,
                accumulate=step > 0,
                dtypes=sides(problem.dtype, problem.b_dtype),
                scales=sides(scales[0], scales[1 + index]) if scales else None,
                wanted=functools.partial(self._has_no_padding, work.first_step + step),
            )
        self.memory.signal(self.stages.pipeline.empty[consumer.stage])

    def gather_scales(self, producer: PipelineProducer, work: WorkTile) -> None:
        """The role of the warps that bring those scales which TMA cannot.

        Each warp keeps to its own stages of the pipeline, so that it misses no phase of their barriers.
        """
        loaders, own = [each for each in self._scales if not each.by_tma], self.memory.cta.warp - FIRST_GATHERER
        for step in serial(work.steps):
            with when(producer.stage % self.shape.gatherers == cast(own, "uint32")):
                gathered = [each.gather(work, (work.first_step + step) * self.shape.depth) for each in loaders]
                producer.wait()
                for each, rows in zip(loaders, gathered, strict=True):
                    each.write(producer.stage, rows)
                fence_async_proxy()
                producer.contribute()
            producer.advance()

    def accumulators_at(self, address: Expr) -> list[TmemAccumulator]:
        """One for each B."""
        return products_at(self.memory, address, self._problem, self.shape.columns)

    def _has_no_padding(self, step: Expr, k: int) -> Expr:
        """The blocked layout's last tile may be padded with NaN, which the zeros past K's end would not cancel."""
        if not self._problem.scaling:
            return True
        if self._problem.k is None:
            return step * self.shape.depth + k < self.stages.arguments.extents["k"] if k else True
        last, end = divmod(self._problem.k, self.shape.depth)
        span = TILE_COLUMNS * self._problem.scaling.block
        return step != last if end <= k < ceil_div(end, span) * span else True
