"""The `mma.sync` mainloop for repacked weights. A CTA's warps split its N and K, and each covers all of its M.

The sm80 kernel runs it on any GPU. The sm90 kernel runs it with TMA loads for up to 16 rows. So few rows need little
tensor-core throughput, and since `tile_n` can be any multiple of 16, one tile per SM can cover N evenly, often without
split-K.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from ..... import nvgpu
from .....enums.nvvm import MMALayout
from .....nvgpu import Cta, Fragment, OrderedBarrier, Tile, Vector
from .....nvgpu.barriers import PipelineConsumer
from .....nvgpu.statements import Expr, cast, nvvm, registers, serial, variable
from ....formats.fragment_order import BLOCK_K, BLOCK_ROWS, MMA_K
from ...codegen.decoder import Decoder, decode_instructions
from ...codegen.fused_epilogue import epilogue_operands
from ...codegen.stages import StageBuffers, Stages
from ...codegen.tile_schedulers import WorkTile
from ...cost import SHARED_RATE
from ...kernels.sm80 import StepMainloop
from ...kernels.sm90 import Consumer, ConsumerMainloop
from ...resources import Resources, resident_ctas
from ...spec import GemmSpec, Mainloop, Region
from ..weights import objections_to_repacked, transposed_epilogue_cycles
from .dense import accumulator_vector

TILE_K_CHOICES = (64, 128, 256, 512, 1024)
_LOADED_K = 2 * MMA_K  # the K of the activations that one ldmatrix loads
_SCHEDULERS = 4


@dataclass(frozen=True)
class _DecodedMmaSync(Mainloop):
    warps_n: int
    warps_k: int

    def region(self, spec: GemmSpec, cta: Cta) -> Region:
        warp, blocks = cast(cta.warp, "uint32"), self._blocks(spec)
        k_part = variable(warp % self.warps_k, "k_part", "int32") if self.warps_k > 1 else 0
        first_block = variable(warp // self.warps_k * blocks, "first_block", "int32")
        return Region(
            Fragment(None, blocks, spec.tiling.m, cta.lane, 0, BLOCK_ROWS), BLOCK_ROWS * first_block, k_part=k_part
        )

    def multiply_stage(
        self, spec: GemmSpec, stages: StageBuffers, region: Region, accumulators: list[Fragment], stage: Expr
    ) -> None:
        warp_k, activations, first_block = self.warp_k(spec), stages.a.tile(stage), region.row // BLOCK_ROWS
        first_k = region.k_part * warp_k

        @functools.cache
        def decoder(product: int, block: int) -> Decoder:
            return Decoder(stages, product, stage, first_block + block, warp_k, first_k)

        @functools.cache
        def weights(product: int, block: int, step: int) -> Vector:
            words = [variable(word, "weights") for word in decoder(product, block).operand(step)]
            return Vector(words, (4, 2), activations.dtype)

        @functools.cache
        def rows(k: int, group: int) -> Vector:
            return _load_rows(activations, stages.cta.lane, 8 * group, first_k + k)

        blocks = itertools.product(range(len(accumulators)), range(self._blocks(spec)))
        pieces = itertools.product(range(0, warp_k, _LOADED_K), range(spec.tiling.m // 8))
        order = list(itertools.product(blocks, pieces))
        for (product, block), (k, group) in (
            order if self._holds_activations(spec) else sorted(order, key=lambda at: at[1])
        ):
            c = accumulator_vector(accumulators[product], block, group)
            for at in range(2):
                nvgpu.mma_sync(weights(product, block, k // MMA_K + at), rows(k, group).rows(2 * at, 2), c, out=c)

    def warp_k(self, spec: GemmSpec) -> int:
        return spec.tiling.k // self.warps_k

    def k_parts(self, spec: GemmSpec) -> int:
        return self.warps_k

    def epilogue_warps(self, spec: GemmSpec) -> int:
        return self.warps_n * self.warps_k

    def store_columns(self, spec: GemmSpec) -> int:
        return BLOCK_ROWS * self._blocks(spec)

    def result_registers(self, spec: GemmSpec) -> int:
        return self._blocks(spec) * spec.tiling.m // 2

    def resources(self, spec: GemmSpec) -> Resources:
        problem, groups, warp_k = spec.problem, spec.tiling.m // 8, self.warp_k(spec)
        blocks, codes = self._blocks(spec) * len(problem.weights), warp_k * problem.b.format.bits // 64
        # Even when the activations are not kept in registers, ptxas loads them far ahead.
        held = groups * warp_k // 8 + 2 * codes if self._holds_activations(spec) else blocks * (codes + 14) + 7 * groups
        return Resources(
            consumer_registers=4 * blocks * groups
            + held
            + 2 * self._blocks(spec) * len(epilogue_operands(problem))
            + 44
        )

    def objections(self, spec: GemmSpec) -> Iterator[str]:
        yield from objections_to_repacked(spec, TILE_K_CHOICES)
        if spec.tiling.n % (BLOCK_ROWS * self.warps_n) or spec.tiling.k % (BLOCK_K * self.warps_k):
            yield f"{self.warps_n} x {self.warps_k} warps must cut tile_n and tile_k into multiples of 16 and of 64"
        if self.epilogue_warps(spec) > 16:
            yield f"it has {self.epilogue_warps(spec)} warps, but at most 16 multiply"

    def unit_cycles(self, spec: GemmSpec, other_instructions: float) -> tuple[float, float, float]:
        """The cycles that a stage takes on the tensor cores, in shared memory and in instruction issue."""
        model, warps, groups, warp_k = spec.model, self.epilogue_warps(spec), spec.tiling.m // 8, self.warp_k(spec)
        operands, loads = model.products * self._blocks(spec) * warp_k // MMA_K, warp_k // _LOADED_K * groups
        per_mma = BLOCK_ROWS * 8 * MMA_K * _SCHEDULERS / (model.multiplies_per_cycle * model.rates["mma_sync_share"])
        issue = operands * (decode_instructions(spec.problem, warp_k) + groups) + 2 * loads + other_instructions
        read = warps * (operands * 32 * spec.problem.b.format.bits + loads * 512) / SHARED_RATE
        turns = -(-warps // _SCHEDULERS)
        return turns * operands * groups * per_mma, read, turns * issue

    def epilogue_cycles(self, spec: GemmSpec) -> float:
        return transposed_epilogue_cycles(spec)

    def _blocks(self, spec: GemmSpec) -> int:
        return spec.tiling.n // (BLOCK_ROWS * self.warps_n)

    def _holds_activations(self, spec: GemmSpec) -> bool:
        """True if a warp keeps the activations in registers. It keeps whichever operand needs fewer."""
        return spec.tiling.m // 8 * self.warp_k(spec) <= 64 * self._blocks(spec) * len(spec.problem.weights)


@dataclass(frozen=True)
class DecodedStep(_DecodedMmaSync, StepMainloop):
    """The variant for the sm80 kernel, in which the same warps also issue the copies."""

    # Fitted to the profiler: a warp's other instructions in a stage, the instructions of a copy of 16 bytes,
    # and the cycles of an instruction.
    _PER_STAGE, _PER_COPY, _STALLS = 40, 8, 1.3

    def step(
        self, spec: GemmSpec, stages: StageBuffers, work: WorkTile, region: Region, accumulators: list[Fragment]
    ) -> Callable[[Expr], None]:
        return functools.partial(self.multiply_stage, spec, stages, region, accumulators)

    def resources(self, spec: GemmSpec) -> Resources:
        """ptxas keeps each copy's addresses in registers."""
        copying = 8 + 4 * min(16, math.ceil(self._copies(spec)))
        return Resources(consumer_registers=super().resources(spec).consumer_registers + copying)

    def ctas_per_sm(self, spec: GemmSpec) -> tuple[int, int]:
        needed = spec.resources.consumer_registers + spec.resources.producer_registers
        count = resident_ctas(spec.chip, spec.shared_bytes, 32 * self.epilogue_warps(spec), needed)
        return count, count

    def step_cycles(self, spec: GemmSpec, concurrent: int) -> float:
        warps, copying = self.epilogue_warps(spec), self._PER_COPY * self._copies(spec)
        tensor, read, issue = self.unit_cycles(spec, self._PER_STAGE + copying)
        # All warps of a CTA copy at the same time, so only another CTA keeps the tensor cores busy meanwhile.
        alone = (tensor + issue * (self._STALLS - 1) + copying * warps / 2) * (1 + 4 / warps**2)
        units = tensor, read, issue * self._STALLS, alone / concurrent
        return spec.model.step_cycles(units, spec.operand_buffers.stage_bytes, spec.tiling.stages - 1, concurrent)

    def _copies(self, spec: GemmSpec) -> float:
        """The number of copies per thread per stage."""
        a, activations = spec.problem.a, spec.tiling.m * spec.tiling.k
        weight_bytes = spec.operand_buffers.stage_bytes - activations * a.size
        return (weight_bytes / 16 + activations / spec.problem.vector(a)) / (32 * self.epilogue_warps(spec))


@dataclass(frozen=True)
class DecodedFewRows(_DecodedMmaSync, ConsumerMainloop):
    """The variant for the sm90 kernel."""

    _PER_STAGE = 25  # as above

    def regions(self, spec: GemmSpec, cta: Cta) -> list[Region]:
        return [self.region(spec, cta)]

    def consumer(self, spec: GemmSpec, stages: Stages) -> Consumer:
        def multiply(
            state: PipelineConsumer, work: WorkTile, regions: Sequence[Region], order: OrderedBarrier | None
        ) -> list[list[Fragment]]:
            accumulators = [regions[0].layout.like("float32", "accumulator") for _ in spec.problem.weights]
            for accumulator in accumulators:
                accumulator.fill(0)
            for _ in serial(work.steps):
                state.wait()
                self.multiply_stage(spec, stages, regions[0], accumulators, state.stage)
                state.release()
                state.advance()
            return [accumulators]

        return Consumer(lambda: multiply)

    def step_cycles(self, spec: GemmSpec, concurrent: int) -> float:
        tensor, read, issue = self.unit_cycles(spec, self._PER_STAGE)
        units = tensor, read, issue * spec.model.constants.mma_sync_stalls
        return spec.model.step_cycles(units, spec.operand_buffers.stage_bytes, spec.tiling.stages - 1, concurrent)


def _load_rows(tile: Tile, lane: Expr, row: int, k: Expr) -> Vector:
    """Load 8 rows of activations as the B operands of two MMAs."""
    words = registers(4, "uint32", "activations")
    address = tile.address_of(row, k + lane) if tile.transposed else tile.address_of(row + lane % 8, k + lane // 8 * 8)
    nvvm.ldmatrix(words, address, layout=MMALayout.col if tile.transposed else MMALayout.row)
    return Vector([words[at] for at in range(4)], (4, 2), tile.dtype)
