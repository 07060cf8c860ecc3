"""Blackwell's GEMM kernel, on single CTAs or on pairs.

One thread loads, one issues the MMAs, and four epilogue warps empty one TMEM accumulator while the next one fills.
"""

import functools
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, TypeAlias

from ....nvgpu import Cta, Fragment, TensorMemory, TmemAccumulator, TmemPipeline
from ....nvgpu.cta import registers_at_launch
from ....nvgpu.sm100.tmem import OVERLAP, TmemConsumer
from ....nvgpu.statements import Expr, nvvm, serial, when
from ....nvvm.tensor_core.tcgen05 import COLUMNS, LANES
from ...core.arguments import Arguments
from ..codegen.stages import Stages
from ..codegen.tile_schedulers import WorkTile
from ..problem import Gemm
from ..resources import PIPELINE, Allocation, Occupancy, Resources, barriers, ctas_in_shared_memory
from ..spec import GemmSpec, Kernel, Mainloop, Region, Role, Write
from .warps import create_stages, is_among, prefetch_weights, release_next_kernel, wait_for_previous_kernel

# Warps 0 to 3 have the epilogue, since each can reach only its own quarter of TMEM.
_EPILOGUE_WARPS, _LOAD_WARP, _MMA_WARP, _FIRST_PRODUCER = 4, 4, 5, 6
_CHUNK = 64  # the accumulator columns that a warp holds in registers at a time

Bind: TypeAlias = Callable[[WorkTile, Region], Write]
Drain: TypeAlias = Callable[[WorkTile, Bind], None]


class MmaRoles(NamedTuple):
    mma_thread: Role  # it consumes the stages, and produces the accumulators
    producer_role: Role | None = None  # the role of the mainloop's own producer warps
    create_drain: Callable[[TmemConsumer], Drain] | None = None  # replaces `drain`, if that needs state across tiles


class TmemMainloop(Mainloop):
    stage_consumers: ClassVar[int] = 1  # the arrivals that free a stage

    @abstractmethod
    def roles(self, spec: GemmSpec, stages: Stages, accumulators: TmemPipeline, first_warp: int) -> MmaRoles:
        """Create the roles, in the host code. The mainloop's own producer warps, if any, start at `first_warp`."""

    def accumulator_stages(self, spec: GemmSpec) -> tuple[int, bool]:
        """How many accumulators fit in TMEM beside the mainloop's other columns, and whether they must overlap."""
        columns, missing = (
            accumulator_columns(spec),
            2 * accumulator_columns(spec) + self.resources(spec).tmem_columns - COLUMNS,
        )
        if spec.reduction.has_one_tile_per_cta:
            return 1, False
        if missing <= 0:
            return 2, False
        can_overlap = missing <= OVERLAP and len(spec.problem.weights) == 1 and columns % OVERLAP == 0
        return (2, True) if can_overlap else (1, False)

    def chunk(self, spec: GemmSpec) -> int:
        """The columns of each accumulator that the epilogue has in registers at a time."""
        columns, products = spec.tiling.mma_columns, len(spec.problem.weights)
        registers = registers_at_launch(_threads(spec))
        if spec.reduction.has_one_tile_per_cta and products * columns <= registers:
            return columns  # partial sums only go to shared memory, and 16 rows of them take half of the registers
        if spec.tiling.swap:  # each column is a row of the output, with inputs of its own
            return math.gcd(columns, max(16, _CHUNK // 2 // products))
        needed = 136 if spec.store.is_elementwise else 176  # the registers for a full chunk
        max_chunk = _CHUNK if registers >= needed else _CHUNK // 2
        return math.gcd(columns, max(max_chunk // products, spec.store.column_step))

    def drain(self, spec: GemmSpec, stages: Stages, consumer: TmemConsumer, work: WorkTile, bind: Bind) -> None:
        """An epilogue warp loads one chunk of columns at a time, and releases the accumulator after the last load."""
        columns, chunk = spec.tiling.mma_columns, self.chunk(spec)
        # A wide chunk leaves registers for only 16 of the warp's rows.
        halves = [range(2)] if chunk * len(spec.problem.weights) <= _CHUNK else [range(1), range(1, 2)]
        write = bind(work, Region(warp_rows(stages.cta, chunk)))
        products = accumulators_at(spec, consumer.memory, consumer.wait())
        for index in serial(columns // chunk):
            column = consumer.column(index * chunk)
            for blocks in halves:
                loaded = [product.load(column, chunk, blocks) for product in products]
                if blocks.stop == 2 and not spec.reduction.has_one_tile_per_cta:
                    consumer.loaded((index + 1) * chunk, of=columns)
                write(loaded, column)

    def epilogue_warps(self, spec: GemmSpec) -> int:
        return _EPILOGUE_WARPS

    def store_columns(self, spec: GemmSpec) -> int:
        return LANES // _EPILOGUE_WARPS if spec.tiling.swap else self.chunk(spec)

    def result_registers(self, spec: GemmSpec) -> int:
        return min(self.chunk(spec), _CHUNK)

    def epilogue_cycles(self, spec: GemmSpec) -> float:
        return spec.model.epilogue_cycles(spec.tiling.m * spec.tiling.n)

    def cycles_between_tiles(self, spec: GemmSpec, mainloop: float, epilogue: float) -> float:
        (count, overlap), model = self.accumulator_stages(spec), spec.model
        return (
            epilogue
            if count == 1
            else model.overlapped(mainloop + model.constants.shared_columns * overlap, epilogue) - mainloop
        )

    def objections(self, spec: GemmSpec) -> Iterator[str]:
        chip, tiling = spec.chip, spec.tiling
        if not chip.has_tcgen05:
            yield f"tcgen05 exists only on sm_100a, sm_103a and sm_110a, and the target is {chip.arch}"
        if spec.problem.sum_dtype == "int32" and not chip.has_tcgen05_int8:
            yield f"{chip.arch} has no tcgen05.mma for 8-bit integers"
        if tiling.mma_rows != LANES or (tiling.pair and chip.sms < 2):
            name, rows = tiling.sides("tile_m", "tile_n")[0], tiling.sides(*tiling.span)[0]
            context = "with swap=True " * tiling.swap
            yield f"{name} is {rows}, but {context}it must be 128 for one CTA, or 256 for a pair on two SMs"


@dataclass(frozen=True)
class Sm100Kernel(Kernel):
    mainloop: TmemMainloop
    has_tmem = True

    def emit(self, spec: GemmSpec, arguments: Arguments[Gemm]) -> None:
        mainloop, cta = self.mainloop, spec.cta()
        (count, overlap), own_warps = mainloop.accumulator_stages(spec), mainloop.resources(spec).producer_warps
        loader_warp = _FIRST_PRODUCER + own_warps

        memory = TensorMemory(cta, pair=spec.tiling.pair)
        accumulators = TmemPipeline(memory, count, accumulator_columns(spec), overlap=overlap)
        stages = create_stages(spec, cta, arguments, consumers=mainloop.stage_consumers)
        roles = mainloop.roles(spec, stages, accumulators, _FIRST_PRODUCER)
        loader_role = spec.loader.role(spec, stages, loader_warp, starts_tma=False)
        output = spec.reduction.output(spec, cta, arguments, stages.a.tiles[0].address)
        scheduler = output.scheduler
        # Partial sums overwrite the stages, and the MMA's commit orders only the MMA's own accesses to them.
        needs_barrier = output.overwrites_stages and (loader_role or mainloop.stage_consumers > 1)
        barrier_threads = cta.threads - 32 * (loader_warp - _EPILOGUE_WARPS) if needs_barrier else 0

        def bind(work: WorkTile, region: Region) -> Write:
            if barrier_threads:
                cta.named_barrier(barrier_threads)
            return output.bind(work, region)

        with output.around_launch(), cta.launch(scheduler.clusters * cta.cluster):
            scheduler.start()
            prefetch_weights(spec, stages, scheduler, _LOAD_WARP)
            with memory.allocated():
                wait_for_previous_kernel(spec, cta, output)
                with when(cta.warp == _LOAD_WARP), when(nvvm.elect_sync()):
                    stages.produce(scheduler)
                    release_next_kernel(spec, cta)
                with when(cta.warp == _MMA_WARP), when(not memory.pair or cta.rank == 0), when(nvvm.elect_sync()):
                    roles.mma_thread(scheduler)
                if roles.producer_role:
                    with when(is_among(cta, _FIRST_PRODUCER, own_warps)):
                        roles.producer_role(scheduler)
                if loader_role:
                    with when(cta.warp >= loader_warp):
                        loader_role(scheduler)
                        for _ in scheduler.tiles() if barrier_threads else ():
                            cta.named_barrier(barrier_threads)
                with when(cta.warp < _EPILOGUE_WARPS):
                    consumer = accumulators.consumer()
                    default_drain = functools.partial(mainloop.drain, spec, stages, consumer)
                    drain = roles.create_drain(consumer) if roles.create_drain else default_drain
                    output.start()
                    for work in scheduler.tiles():
                        drain(work, bind)
                    output.finish()
            output.reduce()

    def resources(self, spec: GemmSpec) -> Resources:
        count, overlap = self.mainloop.accumulator_stages(spec)
        tmem_address, accumulator_pipeline = Allocation(4, 4), barriers(2 * (1 if overlap else count))
        own = Resources((tmem_address, accumulator_pipeline))
        return Resources.total((own, spec.operand_buffers, Resources((PIPELINE,)), spec.part_resources))

    def occupancy(self, spec: GemmSpec) -> Occupancy:
        threads, registers = _threads(spec), max(96, spec.resources.consumer_registers)
        columns = self.mainloop.accumulator_stages(spec)[0] * accumulator_columns(spec) + spec.resources.tmem_columns
        shares_sm = self.can_share_sm(spec) and registers_at_launch(threads, 2) >= registers
        concurrent = min(ctas_in_shared_memory(spec.chip, spec.shared_bytes), COLUMNS // columns) if shares_sm else 1
        return Occupancy(threads, registers_at_launch(threads), registers_at_launch(threads), max(1, concurrent))

    def can_share_sm(self, spec: GemmSpec) -> bool:
        return spec.reduction.has_one_tile_per_cta

    def objections(self, spec: GemmSpec) -> Iterator[str]:
        columns, others, limit = (
            accumulator_columns(spec),
            spec.resources.tmem_columns,
            spec.occupancy.consumer_registers,
        )
        if columns + others > COLUMNS:
            yield f"the accumulators and the other operands need {columns} + {others} columns of TMEM, of {COLUMNS}"
        if self.mainloop.accumulator_stages(spec)[1] and self.mainloop.chunk(spec) > OVERLAP:
            yield f"the accumulators overlap, so the epilogue must take {OVERLAP} columns first"
        if (needed := spec.resources.consumer_registers) > limit:
            yield f"the epilogue needs about {needed} registers in each thread, but it has {limit}"


def _threads(spec: GemmSpec) -> int:
    return 32 * (_FIRST_PRODUCER + sum(part.resources(spec).producer_warps for part in (spec.mainloop, spec.loader)))


def accumulator_columns(spec: GemmSpec) -> int:
    """The TMEM columns of the accumulators of all Bs."""
    return len(spec.problem.weights) * spec.tiling.mma_columns


def accumulators_at(spec: GemmSpec, memory: TensorMemory, address: Expr) -> list[TmemAccumulator]:
    """The accumulators at a TMEM address, one per B."""
    columns, dtype = spec.tiling.mma_columns, spec.problem.sum_dtype
    return [
        TmemAccumulator(memory, address + start, columns, dtype)
        for start in range(0, accumulator_columns(spec), columns)
    ]


def warp_rows(cta: Cta, columns: int) -> Fragment:
    """The layout of an epilogue warp's 32 lanes of TMEM."""
    return Fragment(None, 2, columns, cta.lane, 32 * cta.warp, 16)
