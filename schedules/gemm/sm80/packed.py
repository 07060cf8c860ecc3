"""The GEMM for repacked weights on any chip from sm_80 on, and with any strides of A: `cp.async` and `mma.sync`."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from .... import nvgpu
from ....backend.chips import Chip
from ....nvgpu import Cta
from ....nvgpu.barriers import PipelineState
from ....nvgpu.cta import registers_at_launch
from ....nvgpu.statements import serial, when
from ...core.arguments import Arguments
from ...core.checks import require_plain_fields
from ...formats.block_scaled import FLOAT8
from ...formats.fragment_order import BLOCK_ROWS
from ..cost import Effort, Model
from ..loaders import CpAsyncLoader
from ..packed.stages import AsyncBlockLoader, stage_bytes, weight_operands
from ..packed.template import PackedTemplate, heights_for, resident_ctas, tile_of
from ..packed.warp_mma import WarpMma, WarpShape, WarpSums
from ..problem import Gemm
from ..stores import staging_bytes
from ..tile_schedulers import WorkTile
from ..transposed_epilogue import TransposedEpilogue

_PADDING_BYTES, _STAGE_BYTES, _MOST_ROWS = 2048, 32 << 10, 128
# Fitted to the profiler: a warp's instructions in a stage, those of a copy of 16 bytes, and the cycles of each.
_PER_STAGE, _PER_COPY, _STALLS = 40, 8, 1.3


@dataclass(frozen=True, kw_only=True)
class PortablePackedConfig:
    tile_m: int = 64
    tile_n: int = 128
    tile_k: int = 64
    stages: int = 4
    warps_n: int = 4
    warps_k: int = 1
    dependent_launch: bool = False  # PDL
    split_k: ClassVar[int] = 1  # it would take a cluster

    def __post_init__(self) -> None:
        require_plain_fields(self)


class PortablePackedTemplate(PackedTemplate[PortablePackedConfig]):
    config_type = PortablePackedConfig
    slow_path = "mma.sync"
    depths = (64, 128, 256, 512, 1024)

    def is_persistent(self, config: PortablePackedConfig) -> bool:
        return False

    def emit_kernel(self, arguments: Arguments[Gemm], config: PortablePackedConfig, chip: Chip) -> None:
        problem, shape = arguments.problem, WarpShape(arguments.problem, config)

        cta = Cta(32 * shape.warps, resident=_resident_ctas(shape, chip))
        a = CpAsyncLoader(cta, arguments, problem.a, config.stages, config.tile_m, config.tile_k)
        blocks = [
            AsyncBlockLoader(cta, arguments, each, config.stages, config.tile_n, config.tile_k)
            for each in weight_operands(problem.weights)
        ]
        store = self.store(cta, arguments, shape.warps, 16 * shape.blocks, tma=False) if _stores(shape) else None
        sums = WarpSums(cta, arguments, tile_of(config), a.tiles[0].address, True, self.epilogue, config.warps_k)
        scheduler = self.scheduler(cta, arguments, config)

        with cta.launch(scheduler.clusters):
            if config.dependent_launch:
                cta.pdl_launch_dependents()
                cta.pdl_wait()
            for work in scheduler.tiles():  # at most one
                mma = WarpMma(cta, shape)
                self.mainloop(mma, a, blocks, work, config)
                if store:
                    own = work.moved(columns=BLOCK_ROWS * mma.first_block)
                    store.start()
                    TransposedEpilogue(cta, arguments, own, shape.blocks).store(store, mma.sums)
                else:
                    cta.sync()  # no warp still reads the stages, which the sums overwrite
                    sums.part(mma.part).write(mma.sums, 0)
                    cta.sync()
                    sums.add_and_store(work)

    def mainloop(
        self,
        mma: WarpMma,
        a: CpAsyncLoader,
        blocks: list[AsyncBlockLoader],
        work: WorkTile,
        config: PortablePackedConfig,
    ) -> None:
        """The copies run `stages - 1` steps ahead of the products, so the first iterations only copy."""
        producer, consumer = PipelineState(config.stages), PipelineState(config.stages)
        for step in serial(1 - config.stages, work.steps):
            nvgpu.wait_for_copies(pending=config.stages - 2)
            a.cta.sync()  # all copies for this step have come, and no warp still reads the last step's stage
            with when((ahead := step + (config.stages - 1)) < work.steps):
                for loader in (*blocks, a):
                    loader.load(producer.stage, None, work, ahead * config.tile_k)
            nvgpu.commit_copies()
            producer.advance()
            with when(step >= 0):
                mma.multiply(a.tile(consumer.stage), blocks, consumer.stage)
                consumer.advance()

    def objections_to_kernel(self, problem: Gemm, config: PortablePackedConfig, chip: Chip) -> Iterator[str]:
        shape = WarpShape(problem, config)
        if not chip.has_float8 and any(each.dtype in FLOAT8 for each in problem.operands):
            yield f"float8 needs sm_89 or later, and the target is {chip.arch}"
        if not chip.has_pdl and config.dependent_launch:
            yield f"dependent launch needs sm_90 or later, and the target is {chip.arch}"
        yield from shape.objections(registers_at_launch(32 * shape.warps) - _copy_registers(shape))
        if (total := _shared_bytes(shape)) > chip.shared_bytes:
            yield f"it needs {total} bytes of shared memory, of {chip.shared_bytes}"

    def configs(self, problem: Gemm, chip: Chip) -> Iterator[PortablePackedConfig]:
        """Eight warps, which split K where the tile is narrow."""
        widths = ((32, 1), (48, 1), (64, 2), (96, 2), (128, 4), (192, 4), (128, 8), (256, 8))
        for tile_m, (tile_n, warps_n) in itertools.product(heights_for(problem, _MOST_ROWS), widths):
            sizes = ((depth, stage_bytes(problem, (tile_m, tile_n), depth)) for depth in self.depths[::-1])
            tile_k = next((depth for depth, size in sizes if size <= _STAGE_BYTES and depth * warps_n <= 1024), 64)
            config = self.config_type(
                tile_m=tile_m,
                tile_n=tile_n,
                tile_k=tile_k,
                warps_n=warps_n,
                warps_k=min(8 // warps_n, tile_k // 64),
                dependent_launch=chip.has_pdl,
            )
            yield from self.with_stages(problem, chip, config, _other_bytes(WarpShape(problem, config)), most=5)

    def effort(self, model: Model, config: PortablePackedConfig) -> Effort:
        problem, shape = model.problem, WarpShape(model.problem, config)
        stage, copying = stage_bytes(problem, tile_of(config), config.tile_k), _PER_COPY * _copies(shape)
        tensor, read, issue = shape.cycles(model, _PER_STAGE + copying)

        def step(together: int) -> float:
            # All warps of a CTA copy at the same time, so only another CTA keeps the tensor cores busy meanwhile.
            alone = (tensor + issue * (_STALLS - 1) + copying * shape.warps / 2) * (1 + 4 / shape.warps**2)
            return model.step_cycles(
                (tensor, read, issue * _STALLS, alone / together), stage, config.stages - 1, together
            )

        return self.packed_effort(model, config, _resident_ctas(shape, model.chip), step)


def _stores(shape: WarpShape) -> bool:
    """Whether each warp has whole sums, in whole blocks of the output."""
    return shape.config.warps_k == 1 and shape.config.tile_m % 16 == 0


def _copies(shape: WarpShape) -> float:
    """Of a thread, in each stage."""
    problem, config = shape.problem, shape.config
    rows = config.tile_m * config.tile_k
    weights = stage_bytes(problem, tile_of(config), config.tile_k) - rows * problem.a.size
    return (weights / 16 + rows / problem.vector(problem.a)) / (32 * shape.warps)


def _copy_registers(shape: WarpShape) -> int:
    """ptxas keeps each copy's addresses."""
    return 8 + 4 * min(16, math.ceil(_copies(shape)))


def _other_bytes(shape: WarpShape) -> int:
    return staging_bytes(shape.problem, shape.warps, 16 * shape.blocks, tma=False) * _stores(shape) + _PADDING_BYTES


def _shared_bytes(shape: WarpShape) -> int:
    config = shape.config
    return config.stages * stage_bytes(shape.problem, tile_of(config), config.tile_k) + _other_bytes(shape)


def _resident_ctas(shape: WarpShape, chip: Chip) -> int:
    return resident_ctas(chip, _shared_bytes(shape), 32 * shape.warps, shape.registers + _copy_registers(shape))
