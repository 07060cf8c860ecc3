"""Hopper's dense mainloop. wgmma reads both operands from shared memory, with one step in flight."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from .....nvgpu import Cta, Fragment, OrderedBarrier, wait_for_products
from .....nvgpu.barriers import PipelineConsumer
from .....nvgpu.sm90.wgmma import accumulator_layout
from .....nvgpu.statements import serial, variable
from ....core.template import OutOfScope
from ...codegen.loaders import tile_bytes
from ...codegen.stages import Stages
from ...codegen.tile_schedulers import WorkTile
from ...cost import SHARED_RATE
from ...kernels.sm90 import Consumer, ConsumerMainloop
from ...resources import Resources
from ...spec import Ahead, GemmSpec, Region
from .wgmma import WarpgroupMma, objections_to_chip, objections_to_wgmma, registers_needed


@dataclass(frozen=True)
class DenseWgmma(ConsumerMainloop):
    consumers: int  # the number of consumer warpgroups. Without ping-pong, they split the MMA's rows.
    pingpong: bool = False
    spare_registers = 16

    def consumer(self, spec: GemmSpec, stages: Stages) -> Consumer:
        return Consumer(lambda: functools.partial(self._multiply, spec, stages))

    def _multiply(
        self, spec: GemmSpec, stages: Stages, state: PipelineConsumer, work: WorkTile, regions: Sequence[Region],
        order: OrderedBarrier | None,
    ) -> list[list[Fragment]]:  # fmt: skip
        mma = WarpgroupMma(stages, regions[0].row, self.rows(spec))
        accumulators = mma.accumulators()
        mma.issue(accumulators, state, accumulate=False)
        for _ in serial(1, work.steps):
            previous = variable(state.stage, "previous")
            state.advance()
            mma.issue(accumulators, state)
            wait_for_products(pending=len(accumulators))  # this step's wgmmas still run, but the last step's are done
            state.release(previous, fence=False)
        if order:
            order.arrive()
        return [mma.drain(accumulators, state)]

    def rows(self, spec: GemmSpec) -> int:
        """The number of the MMA's rows per warpgroup."""
        return spec.tiling.mma_rows // (1 if self.pingpong else self.consumers)

    def regions(self, spec: GemmSpec, cta: Cta) -> list[Region]:
        rows = self.rows(spec)
        return [
            Region(accumulator_layout(cta, rows, spec.tiling.mma_columns), 0 if self.pingpong else cta.warpgroup * rows)
        ]

    def loads_ahead(self, spec: GemmSpec) -> Ahead:
        return "rows"

    def epilogue_warps(self, spec: GemmSpec) -> int:
        return 4 * self.consumers

    def store_columns(self, spec: GemmSpec) -> int:
        return spec.tiling.n

    def resources(self, spec: GemmSpec) -> Resources:
        return Resources(consumer_registers=registers_needed(spec.problem, self.rows(spec), spec.tiling.mma_columns))

    def objections(self, spec: GemmSpec) -> Iterator[str]:
        problem, tiling, max_consumers = spec.problem, spec.tiling, 2 if spec.reduction.has_one_tile_per_cta else 3
        yield from objections_to_chip(spec)
        if problem.has_repacked_weights or problem.sparse_element:
            yield OutOfScope(f"{problem.b_dtype} weights have templates of their own")
        if self.consumers > max_consumers or (self.pingpong and self.consumers != 2):
            yield f"consumers is {self.consumers}, but it must be from 1 to {max_consumers}, and 2 with pingpong"
        if tiling.mma_rows % (step := 64 if self.pingpong else 64 * self.consumers):
            name = tiling.sides("tile_m", "tile_n")[0]
            rows = tiling.mma_rows
            yield f"{name} is {rows}, but consumers take blocks of 64 rows, so it must be a multiple of {step}"
        registers = spec.occupancy.consumer_registers
        yield from objections_to_wgmma(
            problem, self.rows(spec), tiling.mma_columns, tiling.k, registers, swap=tiling.swap
        )

    def tensor_cycles(self, spec: GemmSpec) -> float:
        """The cycles of a stage's wgmmas, limited by the tensor cores or by their shared-memory reads."""
        model, tiling, reads_a = spec.model, spec.tiling, not spec.problem.b.format.is_weight_only
        read = tiling.k * spec.problem.a.size * (tiling.mma_columns + 64 * reads_a) / SHARED_RATE
        return (
            model.products
            * tiling.mma_rows
            // 64
            * max(64 * tiling.mma_columns * tiling.k / model.multiplies_per_cycle, read)
        )

    def unit_cycles(self, spec: GemmSpec, warpgroups: int) -> tuple[float, ...]:
        """The cycles that a stage takes on each unit that may limit it, with `warpgroups` running concurrently."""
        return (self.tensor_cycles(spec) + spec.model.constants.stage_barriers,)

    def step_cycles(self, spec: GemmSpec, concurrent: int) -> float:
        problem, tiling, (along_m, along_n) = spec.problem, spec.tiling, spec.tiling.multicast
        issued = tile_bytes(problem.a, tiling.m // along_n, tiling.k)
        issued += len(problem.weights) * tile_bytes(problem.b, tiling.n // along_m, tiling.k)
        units = self.unit_cycles(spec, self.tile_warps(spec) // 4 * concurrent)
        step = spec.model.step_cycles(units, issued, tiling.stages - 1, concurrent, multicast=along_m * along_n > 1)
        # The profiler has no jitter, but on hardware one slow load stalls a short pipeline, and a late ping-pong
        # handoff stalls the other consumer.
        is_short = tiling.stages < 4 and not spec.reduction.has_one_tile_per_cta
        return step * (1.05 if is_short else 1) * (1.01 if self.pingpong else 1)

    def epilogue_cycles(self, spec: GemmSpec) -> float:
        return spec.model.epilogue_cycles(spec.tiling.m * spec.tiling.n, self.tile_warps(spec) // 4)

    def cycles_between_tiles(self, spec: GemmSpec, mainloop: float, epilogue: float) -> float:
        return max(0, (epilogue - mainloop) / 2) if self.pingpong else epilogue
