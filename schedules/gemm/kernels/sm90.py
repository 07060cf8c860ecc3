"""The GEMM kernel in which TMA fills the stages, and consumer warps hold the accumulators in registers.

It is Hopper's kernel. With a mainloop on `mma.sync`, Blackwell runs it too.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, TypeAlias

from ....nvgpu import Cta, Fragment, OrderedBarrier, RegisterShares
from ....nvgpu.barriers import PipelineConsumer
from ....nvgpu.cta import registers_at_launch
from ....nvgpu.statements import if_else, nvvm, when
from ...core.arguments import Arguments
from ..codegen.stages import Stages
from ..codegen.tile_schedulers import StaticScheduler, TileScheduler, WorkTile
from ..problem import Gemm
from ..resources import PIPELINE, Occupancy, Resources, barriers, resident_ctas
from ..spec import Ahead, GemmSpec, Kernel, Mainloop, Region, TileOutput
from .warps import create_stages, is_among, prefetch_weights, release_next_kernel, wait_for_previous_kernel

WIDEST_IN_128_REGISTERS = 200  # columns of a wgmma
_MIN_REGISTERS = 24  # the minimum registers of a producer thread


Multiply: TypeAlias = Callable[
    [PipelineConsumer, WorkTile, Sequence[Region], OrderedBarrier | None], list[list[Fragment]]
]
"""Multiplies one tile. It returns, for each region, the accumulator of each B.

With an ordered barrier, it arrives there as soon as its last MMA is issued.
"""


class Consumer(NamedTuple):
    start: Callable[[], Multiply]  # each consumer warp calls it before its first tile
    producer_role: Callable[[int, TileScheduler], None] | None = None  # it is given its first warp's index


class ConsumerMainloop(Mainloop):
    pingpong = False  # two warpgroups take whole tiles in turn, so one's epilogue hides under the other's mainloop
    prefers_small_ctas: ClassVar[bool] = False  # so that several share an SM, if it needs no `setmaxnreg`
    # The margin over its register estimate that is needed before several CTAs share an SM.
    spare_registers: ClassVar[int] = 0

    @abstractmethod
    def regions(self, spec: GemmSpec, cta: Cta) -> list[Region]:
        """Where a warp's accumulators lie in the tile."""

    @abstractmethod
    def consumer(self, spec: GemmSpec, stages: Stages) -> Consumer:
        """Create the consumer role, in the host code."""

    def loads_ahead(self, spec: GemmSpec) -> Ahead:
        return "scalars"

    def tile_warps(self, spec: GemmSpec) -> int:
        """The warps that work on one tile."""
        return 4 if self.pingpong else self.epilogue_warps(spec)

    def result_registers(self, spec: GemmSpec) -> int:
        return spec.tiling.m * spec.tiling.n // (32 * self.tile_warps(spec))


@dataclass(frozen=True)
class Sm90Kernel(Kernel):
    mainloop: ConsumerMainloop

    def emit(self, spec: GemmSpec, arguments: Arguments[Gemm]) -> None:
        mainloop, cta = self.mainloop, spec.cta()
        load_warp, starts_tma = mainloop.epilogue_warps(spec), _loader_starts_tma(spec)
        own_warp, own_warps = load_warp + (not starts_tma), mainloop.resources(spec).producer_warps
        loader_warp = own_warp + own_warps

        stages = create_stages(spec, cta, arguments, mainloop.tile_warps(spec))
        consumer = mainloop.consumer(spec, stages)
        loader_role = spec.loader.role(spec, stages, loader_warp, starts_tma=starts_tma)
        output = spec.reduction.output(spec, cta, arguments, stages.a.tiles[0].address)
        order = OrderedBarrier(cta, 2) if mainloop.pingpong else None
        shares = spec.occupancy.register_shares and RegisterShares(cta, spec.occupancy.register_shares)
        scheduler = output.scheduler

        def produce() -> None:
            if shares:
                shares.claim(load_warp // 4)
            if not starts_tma:
                with when(cta.warp == load_warp), when(nvvm.elect_sync()):
                    stages.produce(scheduler)
                    release_next_kernel(spec, cta)
            if consumer.producer_role:
                with when(is_among(cta, own_warp, own_warps)):
                    consumer.producer_role(own_warp, scheduler)
            if loader_role:
                with when(loader_warp == load_warp or cta.warp >= loader_warp):
                    loader_role(scheduler)
                    if starts_tma:
                        release_next_kernel(spec, cta)

        def consume() -> None:
            if shares:
                shares.claim(0)
            self._consume(spec, stages, consumer, output, order)

        with output.around_launch(), cta.launch(scheduler.clusters * cta.cluster):
            scheduler.start()
            prefetch_weights(spec, stages, scheduler, load_warp)
            wait_for_previous_kernel(spec, cta, output)
            if_else(is_among(cta, load_warp, cta.threads // 32 - load_warp), produce, consume)
            output.reduce()

    def _consume(
        self, spec: GemmSpec, stages: Stages, consumer: Consumer, output: TileOutput, order: OrderedBarrier | None
    ) -> None:
        """With an `order`, each of two warpgroups takes every other tile, and skips the stages of the tiles between."""
        cta, scheduler, state = stages.cta, output.scheduler, stages.pipeline.consumer()
        multiply = consumer.start()
        output.start()
        if order:
            assert isinstance(scheduler, StaticScheduler)
            turn = order.join()
            state.skip(cta.warpgroup * scheduler.raster.steps)
            scheduler = scheduler.interleaved(cta.warpgroup, 2)
        for work in scheduler.tiles():
            regions = self.mainloop.regions(spec, cta)
            writes = [output.bind(work, region, self.mainloop.loads_ahead(spec)) for region in regions]
            # A phase bit tells apart only consecutive passes of the ring, so no consumer may run further ahead.
            if order:
                order.wait(turn)
            results = multiply(state, work, regions, order)
            if order:
                state.skip(work.steps)
            if output.overwrites_stages:
                cta.named_barrier(32 * self.mainloop.epilogue_warps(spec))
            for write, accumulators in zip(writes, results, strict=True):
                write(accumulators)
        output.finish()

    def resources(self, spec: GemmSpec) -> Resources:
        order = Resources((barriers(2),) * self.mainloop.pingpong)
        return Resources.total((spec.operand_buffers, Resources((PIPELINE,)), spec.part_resources, order))

    def occupancy(self, spec: GemmSpec) -> Occupancy:
        """Producers give registers to the consumers by `setmaxnreg`, unless all threads must later add partial sums."""
        mainloop, resources = self.mainloop, spec.resources
        consumer_warps, producer_warps = (
            mainloop.epilogue_warps(spec),
            resources.producer_warps + (not _loader_starts_tma(spec)),
        )
        threads = 32 * (consumer_warps + producer_warps)
        limit = registers_at_launch(threads)
        if spec.reduction.has_one_tile_per_cta or (
            mainloop.prefers_small_ctas and resources.consumer_registers <= limit
        ):
            needed = max(resources.consumer_registers + mainloop.spare_registers, resources.producer_registers)
            resident = resident_ctas(spec.chip, spec.shared_bytes, threads, needed)
            return Occupancy(threads, limit, limit, resident, resident)

        consumers, producers = consumer_warps // 4, -(-producer_warps // 4)
        threads = 128 * (consumers + producers)
        limit = registers_at_launch(threads)
        if consumers == 1:
            return Occupancy(threads, limit, limit)
        producer_share = max(_MIN_REGISTERS, resources.producer_registers) if consumers == 2 else 32
        consumer_share = (limit * (consumers + producers) - producers * producer_share) // consumers // 8 * 8
        return Occupancy(
            threads,
            consumer_share,
            producer_share,
            register_shares=(consumer_share,) * consumers + (producer_share,) * producers,
        )

    def can_share_sm(self, spec: GemmSpec) -> bool:
        return spec.reduction.has_one_tile_per_cta or self.mainloop.prefers_small_ctas

    def objections(self, spec: GemmSpec) -> Iterator[str]:
        cluster, occupancy = spec.tiling.cluster, spec.occupancy
        if min(cluster) > 1 or max(cluster) not in (1, 2, 4) or max(cluster) > spec.chip.sms:
            yield f"the cluster is {cluster[0]} x {cluster[1]}, but must be 1, 2 or 4 CTAs on one axis, an SM each"
        if self.mainloop.pingpong and not (spec.scheduler.has_equal_steps and spec.reduction.has_equal_steps):
            yield "pingpong needs tiles of equal length along K, and here they differ"
        if (needed := spec.resources.consumer_registers) > occupancy.consumer_registers:
            yield f"a consumer needs about {needed} registers in each thread, but it has {occupancy.consumer_registers}"
        if registers_at_launch(occupancy.threads) <= 128 and spec.tiling.mma_columns > WIDEST_IN_128_REGISTERS:
            columns, threads = spec.tiling.mma_columns, occupancy.threads
            yield f"an MMA of {columns} columns must fit the 128 registers that {threads} threads start with"


def _loader_starts_tma(spec: GemmSpec) -> bool:
    """True if the loader fills whole warpgroups. A separate load warp would then cost a warpgroup's registers."""
    warps = spec.loader.resources(spec).producer_warps
    return warps > 0 and warps % 4 == 0 and not spec.mainloop.resources(spec).producer_warps
