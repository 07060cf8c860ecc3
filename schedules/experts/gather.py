"""Gathering the rows of A on their way into the stages.

TMA cannot follow a list of rows on Hopper, and takes an instruction for every four on Blackwell. So some warps copy
them with cp.async, and never wait for their copies. Another warp does, and relays each stage to the tensor cores.
"""

from typing import Any

from tvm.tirx.script import builder as T

from ...nvgpu import Barriers, Cta, fence_async_proxy
from ...nvgpu.statements import Expr, all_of, assign, cast, if_else, nvvm, registers, serial, variable
from ..core.arguments import Arguments
from ..gemm.loaders import MatrixLoader, TmaLoader
from ..gemm.operands import Matrix
from ..gemm.problem import Gemm
from ..gemm.stages import Stages
from ..gemm.tile_schedulers import TileScheduler, WorkTile
from .scheduler import routed

_COPY_BYTES = 16


class WeightLoader(TmaLoader):
    """TMA brings only B. A gets its tiles, and a `RowGather` fills them."""

    def __init__(
        self, cta: Cta, arguments: Arguments[Gemm], matrix: Matrix, stages: int, extent: int, depth: int, **options: Any
    ) -> None:
        if matrix.axis == "n":
            super().__init__(cta, arguments, matrix, stages, extent, depth, **options)
        else:
            MatrixLoader.__init__(self, cta, matrix, stages, extent, depth, k_major=True)

    def load(self, stage: Expr, barrier: Expr, work: WorkTile, k: Expr) -> None:
        if self.matrix.axis == "n":
            super().load(stage, barrier, work, k)


class RowGather:
    """The relay is `first_warp`, and the `warps` after it copy. The stages' pipeline needs one helper."""

    def __init__(self, stages: Stages, first_warp: int, warps: int) -> None:
        self._stages, self._first_warp, self._threads = stages, first_warp, 32 * warps
        self.landed = Barriers(stages.cta, stages.pipeline.stages, self._threads)

    def run(self, scheduler: TileScheduler) -> None:
        """For all those warps."""
        is_relay = self._stages.cta.warp == self._first_warp
        if_else(is_relay, lambda: self._relay(scheduler), lambda: self._copy(scheduler))

    def _relay(self, scheduler: TileScheduler) -> None:
        """cp.async writes through the generic proxy, and cannot arrive on the barrier of a pair's other CTA."""
        producer = self._stages.pipeline.producer()
        for work in scheduler.tiles():
            for _ in serial(work.steps):
                self.landed.wait(producer.stage, producer.parity)
                fence_async_proxy()
                producer.contribute()
                producer.advance()

    def _copy(self, scheduler: TileScheduler) -> None:
        """Adjacent threads take a line of the tile together. Each keeps to its column, in lines that lie `apart`."""
        stages, arguments = self._stages, routed(self._stages.arguments)
        a, k_end, producer = arguments.problem.a, arguments.extents["k"], stages.pipeline.producer()
        vector, thread = _COPY_BYTES // a.size, stages.cta.thread % self._threads
        per_line = stages.depth // vector
        apart, pitch = self._threads // per_line, cast(arguments.tensors[a.name].strides["m"] * a.size, "uint32")
        line, column = variable(thread // per_line, "line", "int32"), cast(thread % per_line * vector, "int32")
        rows = registers(stages.a.tiles[0].lines // apart, "uint32", "rows")
        own = [rows[at] for at in range(stages.a.tiles[0].lines // apart)]
        is_ragged = not isinstance(k_end, int) or k_end % stages.depth != 0
        for work in scheduler.tiles():
            lines = variable(work.row_end - work.row - line, "lines")  # of the group, from this thread's first on
            for at, row in enumerate(own):
                assign(row, arguments.row_of_a(arguments.number_of(work.row + line + at * apart, at * apart < lines)))
            for step in serial(work.steps):
                k = variable(step * stages.depth + column, "k")
                source = variable(arguments.address(a, k=T.min(k, k_end - vector) if is_ragged else k), "source")
                target = variable(stages.a.tiles[producer.stage].address_of(line, column), "target")
                nvvm.pin(own)  # or else each becomes a 64-bit offset outside the loop, which takes twice the registers
                producer.wait()
                for at, row in enumerate(own):
                    nvvm.cp_async(
                        target + at * apart * stages.a.tiles[0].swizzle,
                        source + cast(row, "uint64") * cast(pitch, "uint64"),
                        T.Select(all_of(at * apart < lines, not is_ragged or k < k_end), _COPY_BYTES, 0),
                    )
                nvvm.cp_async_mbarrier_arrive(self.landed[producer.stage], noinc=True)
                producer.advance()
        nvvm.cp_async_wait_all()
