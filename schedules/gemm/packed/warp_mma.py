"""`mma.sync` on stages of repacked weights. The warps of a CTA divide its N and its K, and each has all of its M."""

import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from .... import nvgpu
from ....enums.nvvm import MMALayout
from ....nvgpu import Cta, Fragment, Tile, Vector
from ....nvgpu.statements import Expr, cast, nvvm, registers, variable
from ...formats.fragment_order import BLOCK_DEPTH, BLOCK_ROWS, STEP_DEPTH
from ..cost import SHARED_RATE, Model
from ..fused_epilogue import epilogue_operands
from ..partial_sums import PartialSums, partial_bytes
from ..problem import Gemm
from .stages import BlockLoader, Decoder, decode_instructions, stage_bytes
from .template import PackedConfig, tile_of

_LOADED_DEPTH = 2 * STEP_DEPTH  # of the activations, by one ldmatrix
_SCHEDULERS = 4


class WarpConfig(PackedConfig, Protocol):
    @property
    def warps_n(self) -> int: ...
    @property
    def warps_k(self) -> int: ...


@dataclass(frozen=True)
class WarpShape:
    """A warp's share of a stage."""

    problem: Gemm
    config: WarpConfig

    @property
    def warps(self) -> int:
        return self.config.warps_n * self.config.warps_k

    @property
    def blocks(self) -> int:
        return self.config.tile_n // (BLOCK_ROWS * self.config.warps_n)

    @property
    def depth(self) -> int:
        return self.config.tile_k // self.config.warps_k

    @property
    def groups(self) -> int:
        """Of 8 rows of A."""
        return self.config.tile_m // 8

    @property
    def holds_activations(self) -> bool:
        """Of the two operands, it keeps in registers the one that takes fewer."""
        return self.groups * self.depth <= 64 * self.blocks * len(self.problem.weights)

    @property
    def registers(self) -> int:
        blocks, codes = self.blocks * len(self.problem.weights), self.depth * self.problem.b.format.bits // 64
        held = self.groups * self.depth // 8 + 2 * codes if self.holds_activations else blocks * (codes + 14)
        held += 7 * self.groups * (not self.holds_activations)  # ptxas loads them far ahead
        return 4 * blocks * self.groups + held + 2 * self.blocks * len(epilogue_operands(self.problem)) + 44

    def objections(self, most_registers: int) -> Iterator[str]:
        config, problem = self.config, self.problem
        if config.tile_n % (BLOCK_ROWS * config.warps_n) or config.tile_k % (BLOCK_DEPTH * config.warps_k):
            yield f"{config.warps_n} x {config.warps_k} warps must cut tile_n and tile_k into multiples of 16 and of 64"
        if self.warps > 16:
            yield f"it has {self.warps} warps, but at most 16 multiply"
        if self.registers > most_registers:
            yield f"its sums and operands need about {self.registers} registers, but a thread has {most_registers}"
        each, sums = stage_bytes(problem, tile_of(config), config.tile_k), partial_bytes(problem, tile_of(config))
        if config.warps_k * sums > config.stages * each and (config.warps_k > 1 or config.tile_m % 16):
            yield f"{config.warps_k} partial sums of {sums} bytes do not fit the {config.stages} stages of {each}"

    def cycles(self, model: Model, besides: float) -> tuple[float, float, float]:
        """What a stage takes of the tensor cores, of shared memory and of issue, with instructions `besides`."""
        words, steps = model.products * self.blocks * self.depth // STEP_DEPTH, self.depth // _LOADED_DEPTH
        each = BLOCK_ROWS * 8 * STEP_DEPTH * _SCHEDULERS / (model.multiplies_per_cycle * model.rates["mma_sync_share"])
        issue = (
            words * (decode_instructions(self.problem, self.depth) + self.groups) + 2 * steps * self.groups + besides
        )
        read = self.warps * (words * 32 * self.problem.b.format.bits + steps * self.groups * 512) / SHARED_RATE
        turns = -(-self.warps // _SCHEDULERS)
        return turns * words * self.groups * each, read, turns * issue


class WarpMma:
    """A warp's `sums` with each B, which start at zero."""

    def __init__(self, cta: Cta, shape: WarpShape) -> None:
        self._cta, self._shape, config, warp = cta, shape, shape.config, cast(cta.warp, "uint32")
        self.part = variable(warp % config.warps_k, "part", "int32") if config.warps_k > 1 else 0
        self.first_block = variable(warp // config.warps_k * shape.blocks, "first_block", "int32")
        layout = Fragment(None, shape.blocks, config.tile_m, cta.lane, BLOCK_ROWS * self.first_block, BLOCK_ROWS)
        self.sums = [layout.like("float32", "sums") for _ in shape.problem.weights]
        for each in self.sums:
            each.fill(0)

    def multiply(self, activations: Tile, loaders: Sequence[BlockLoader], stage: Expr) -> None:
        shape, first = self._shape, self.part * self._shape.depth
        blocks = itertools.product(range(len(self.sums)), range(shape.blocks))
        parts = itertools.product(range(0, shape.depth, _LOADED_DEPTH), range(shape.groups))

        @functools.cache
        def decoder(product: int, block: int) -> Decoder:
            return Decoder(shape.problem, loaders, product, stage, self.first_block + block, shape.depth, first)

        @functools.cache
        def weights(product: int, block: int, step: int) -> Vector:
            words = [variable(word, "weights") for word in decoder(product, block).operand(step)]
            return Vector(words, (4, 2), activations.dtype)

        @functools.cache
        def rows(k: int, group: int) -> Vector:
            return self._load(activations, 8 * group, first + k)

        pairs = list(itertools.product(blocks, parts))
        for (product, block), (k, group) in pairs if shape.holds_activations else sorted(pairs, key=lambda at: at[1]):
            sums = self.sums[product]
            c = Vector([sums[block, group, half, at] for half in range(2) for at in range(2)], (2, 2), sums.dtype)
            for at in range(2):
                nvgpu.mma_sync(weights(product, block, k // STEP_DEPTH + at), rows(k, group).rows(2 * at, 2), c, out=c)

    def _load(self, tile: Tile, row: int, k: Expr) -> Vector:
        """8 rows, as the B of two MMAs."""
        lane, words = self._cta.lane, registers(4, "uint32", "activations")
        address = (
            tile.address_of(row, k + lane) if tile.transposed else tile.address_of(row + lane % 8, k + lane // 8 * 8)
        )
        nvvm.ldmatrix(words, address, layout=MMALayout.col if tile.transposed else MMALayout.row)
        return Vector([words[at] for at in range(4)], (4, 2), tile.dtype)


@dataclass(frozen=True)
class WarpSums(PartialSums):
    """Each CTA has `parts` of them, one after the other."""

    parts: int = 1

    def part(self, index: Expr) -> PartialSums:
        return replace(self, address=self.address + cast(index * self._part_bytes, "uint32"))

    def _total(self, address: Expr, width: int) -> list[Expr]:
        parts = [PartialSums._total(self, address + part * self._part_bytes, width) for part in range(self.parts)]
        return [variable(functools.reduce(operator.add, values), "total") for values in zip(*parts, strict=True)]

    @property
    def _part_bytes(self) -> int:
        return partial_bytes(self.arguments.problem, self.tile)
