"""The reduction part of a chain: split-K, after which each projection has its own epilogue and its own steps."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from ...nvgpu import Cta
from ...nvgpu.addresses import address_bits
from ...nvgpu.packing import pack
from ...nvgpu.statements import Expr, all_of, cast, ceil_div, minimum, nvvm, select, serial, variable, when
from ..core.arguments import Arguments
from ..core.template import OutOfScope
from ..gemm.codegen.tile_schedulers import WorkTile
from ..gemm.problem import Gemm
from ..gemm.reductions.split_k import PartialSums, SplitK
from ..gemm.resources import Allocation, Resources
from ..gemm.spec import GemmSpec, TileOutput
from ..rows.codegen.emitter import Memory
from .inline_steps import SHARED, Runs, Team, copy_out, run_step, vector_lanes
from .joining import for_part_at
from .steps import Chain, Product

_TEAM_BARRIER, _STEP_THREADS, _STEP_REGISTERS = 10, 128, 64
_STATIC_BYTES = 1024  # the partial sums of the steps' reductions, rounded up to the alignment of the stages
_MAX_PREFETCH_BYTES = 32 << 10
_STEP_CYCLES = 500  # fitted to the profiler


@dataclass(frozen=True, eq=False)
class ChainEnding(SplitK):
    chain: Chain = field(kw_only=True)

    def output(self, spec: GemmSpec, cta: Cta, arguments: Arguments[Gemm], first_stage: Expr) -> TileOutput:
        return _ChainOutput(self.chain, spec, cta, arguments, first_stage)

    def resources(self, spec: GemmSpec) -> Resources:
        shared = tuple(Allocation(size, 16) for size in _shared_tensors(self.chain, spec).values())
        return Resources(shared + (Allocation(_STATIC_BYTES, 1),) * bool(shared), consumer_registers=_STEP_REGISTERS)

    def objections(self, spec: GemmSpec) -> Iterator[str]:
        chain, tiling = self.chain, spec.tiling
        if not (tiling.swap and spec.kernel.has_tma and tiling.m >= spec.model.sizes.m):
            yield OutOfScope("a chain needs TMA, swapped operands, and all rows in one tile")
        yield from super().objections(spec)
        if any(first % tiling.n for first in chain.first_columns):
            yield f"tile_n is {tiling.n}, but no tile may lie in two projections"
        if chain.is_one_tile and tiling.n < spec.model.sizes.n:
            yield f"tile_n is {tiling.n}, but the steps need all {spec.model.sizes.n} columns in one tile"
        for result in () if chain.is_one_tile else (product.placement("out").tensor for product in chain.products):
            for step in chain.readers(result):
                if tiling.n % (block := math.lcm(step.block_of(result), vector_lanes(step))):
                    yield f"tile_n is {tiling.n}, but a step needs whole runs of {block} columns"

    def other_seconds(self, spec: GemmSpec) -> float:
        steps = len(self.chain.after) if self.chain.is_one_tile else bool(self.chain.after)
        rounds = ceil_div(_rows_per_cta(self.chain, spec) * spec.tiling.n, 8 * _STEP_THREADS)
        return float(steps * rounds * _STEP_CYCLES / spec.model.rates["hertz"])


def _rows_per_cta(chain: Chain, spec: GemmSpec) -> int:
    """The CTAs of a cluster divide the rows, unless the steps need all of them."""
    return spec.model.sizes.m if chain.is_one_tile else int(ceil_div(spec.model.sizes.m, spec.reduction.splits))


def _shared_tensors(chain: Chain, spec: GemmSpec) -> dict[str, int]:
    """The bytes of what the steps read from shared memory. The projections share the tile named ""."""
    sizes = {"": _rows_per_cta(chain, spec) * spec.tiling.n * spec.problem.out.size} if chain.after else {}
    for step in chain.after:
        pairs = zip(step.tensors, step.problem.operands, strict=True)
        read = ((name, operand) for name, operand in pairs if operand.is_output and chain.readers(name))
        sizes |= {name: step.elements(name) * operand.size for name, operand in read}
    return sizes


@dataclass(frozen=True)
class _TileMemory(Memory):
    """A CTA's rows and columns of a matrix. `start` is where the matrix would begin if its rows were that short."""

    row_bytes: int = 0
    tile_bytes: int = 0

    def address(self, offset_bytes: Expr) -> Expr:
        offset = cast(offset_bytes, "uint32")
        return self.start + offset // self.row_bytes * self.tile_bytes + offset % self.row_bytes


class _ChainOutput(PartialSums):
    def __init__(self, chain: Chain, spec: GemmSpec, cta: Cta, arguments: Any, address: Expr) -> None:
        super().__init__(spec, cta, arguments, address)
        self._chain, self._parts, self._sizes = chain, arguments.parts, _shared_tensors(chain, spec)
        self._shared = {name: cta.allocate(size, 16) for name, size in self._sizes.items()}
        self._rows = _rows_per_cta(chain, spec)
        # One tile holds the whole result without padding, since a step's vectors may then cross its rows.
        self._pitch = spec.model.sizes.n if chain.is_one_tile else spec.tiling.n

    def before_wait(self) -> None:
        """Prefetch the small inputs of the steps, such as a norm's weights, which would otherwise come from DRAM."""
        inputs = {name for step in self._chain.steps for name in step.inputs}
        sizes = {operand.name: operand.shape({})[0] * operand.size // 16 * 16 for operand in self._chain.tensors}
        with when(all_of(self._cta.index == 0, self._cta.thread == 0)):
            for name in (name for name in sizes if name in inputs and 0 < sizes[name] <= _MAX_PREFETCH_BYTES):
                nvvm.bulk_prefetch(address_bits(self._arguments.tensors[name].value), sizes[name])

    def reduce(self) -> None:
        cta, widths = self._cta, [product.gemm.n or 0 for product in self._chain.products]
        cta.sync_shared()
        first_row = 0 if self._chain.is_one_tile and cta.cluster == 1 else variable(cta.rank * self._rows, "first_row")
        for work in self.scheduler.tiles():  # at most one

            def finish(part: int, column: Expr, work: WorkTile = work) -> None:
                is_ragged = widths[part] % self._spec.tiling.n != 0
                own = replace(work, column=column, column_end=widths[part], ragged_columns=is_ragged)
                self._finish(self._chain.products[part], self._parts[part], own, first_row)

            with when(first_row < self._spec.model.sizes.m):
                for_part_at(work.column, widths, finish)

    def _finish(self, product: Product, arguments: Arguments[Gemm], work: WorkTile, first_row: Expr) -> None:
        chain, cta, result = self._chain, self._cta, product.placement("out").tensor
        self._store_results(product, arguments, work, first_row)
        if not (steps := chain.after if chain.is_one_tile else chain.readers(result)):
            return
        cta.sync_threads()
        memories = {name: Memory(self._arguments.tensors[name].value) for name in self._arguments.tensors}
        memories |= {name: Memory(address, SHARED) for name, address in self._shared.items()}
        memories[result] = self._tile_memory(product.gemm, work, first_row)
        team = Team(cta.thread, _STEP_THREADS, _TEAM_BARRIER)
        with when(cta.warp < team.threads // 32):
            for step in steps:
                run_step(step, team, memories, None if chain.is_one_tile else self._runs(product.gemm, work, first_row))
                if chain.is_one_tile:
                    team.sync_threads()
            for name in filter(chain.is_operand, self._shared):
                copy_out(
                    self._shared[name], self._arguments.tensors[name].value, self._sizes[name], cta.thread, team.threads
                )

    def _store_results(self, product: Product, arguments: Arguments[Gemm], work: WorkTile, first_row: Expr) -> None:
        """Apply the epilogue, and store to global memory, to the tile that the steps read, or to both."""
        spec, cta, gemm, result = self._spec, self._cta, product.gemm, product.placement("out").tensor
        width, epilogue = min(4, gemm.vector(gemm.out)), spec.store.epilogue(arguments, work)
        per_row = spec.tiling.n // width
        for round_ in serial(ceil_div(self._rows * per_row, cta.threads)):
            item = variable(round_ * cta.threads + cta.thread, "item", "uint32")
            own_row, column = variable(item // per_row, "m", "int32"), variable(item % per_row * width, "n", "int32")
            row = first_row + own_row
            with when(all_of(own_row < self._rows, row < gemm.m, work.has("n", column))):
                inputs = epilogue.row_inputs(row, column, width)
                values = epilogue.row(self._totals(row, column, width), row, column, inputs)
                words = [variable(word, "result") for word in pack(values, gemm.out_dtype)]
                if self._chain.is_operand(result):
                    nvvm.store(spec.store.row_address(arguments, work, row, column), words)
                if self._chain.readers(result):
                    offset = (own_row * self._pitch + column) * gemm.out.size
                    nvvm.store(self._shared[""] + cast(offset, "uint32"), words, space=SHARED)

    def _tile_memory(self, gemm: Gemm, work: WorkTile, first_row: Expr) -> Memory:
        size, pitch = gemm.out.size, self._pitch
        start = self._shared[""] - cast((first_row * pitch + work.column) * size, "uint32")
        return _TileMemory(start, SHARED, row_bytes=(gemm.n or 0) * size, tile_bytes=pitch * size)

    def _runs(self, gemm: Gemm, work: WorkTile, first_row: Expr) -> Runs:
        def place(run: Expr) -> tuple[Expr, Expr]:
            length = minimum(self._spec.tiling.n, work.column_end - work.column)
            return (first_row + run) * gemm.n + work.column, select(first_row + run < gemm.m, length, 0)

        return Runs(self._rows, self._spec.tiling.n, place, math.gcd(gemm.n or 0, self._spec.tiling.n))
