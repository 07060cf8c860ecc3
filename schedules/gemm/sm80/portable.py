"""The GEMM that takes any strides, on any chip from sm_80 on. Every warp copies by `cp.async`, and uses `mma.sync`."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from .... import nvgpu
from ....backend.chips import Chip
from ....nvgpu import Cta, Fragment, Vector
from ....nvgpu.barriers import PipelineState
from ....nvgpu.statements import Expr, ceil_div, registers, serial, unrolled, when
from ...core.arguments import Arguments
from ...core.checks import require_plain_fields
from ...core.template import OutOfScope
from ...formats.block_scaled import FLOAT8
from ..cost import SHARED_RATE, Effort, Model
from ..fused_epilogue import epilogue_operands
from ..loaders import CpAsyncLoader
from ..problem import Gemm
from ..stages import stage_bytes
from ..stores import staging_bytes
from ..template import GemmTemplate
from ..tile_schedulers import WorkTile

_BAND = 8
_MAX_SUMS = 128  # registers of a thread


@dataclass(frozen=True, kw_only=True)
class PortableConfig:
    tile_m: int = 128
    tile_n: int = 128
    tile_k: int | None = None  # 64 bytes
    stages: int = 3
    warps_m: int = 2
    warps_n: int = 2
    dependent_launch: bool = False  # PDL

    def __post_init__(self) -> None:
        require_plain_fields(self)


class PortableTemplate(GemmTemplate[PortableConfig]):
    config_type = PortableConfig
    slow_path = "mma.sync"
    async_loader: type[CpAsyncLoader] = CpAsyncLoader

    def emit(self, arguments: Arguments[Gemm], config: PortableConfig, chip: Chip) -> None:
        problem, depth, warps = arguments.problem, _depth(arguments.problem, config), config.warps_m * config.warps_n
        tile, rows, columns = (config.tile_m, config.tile_n), *_warp_shape(config)

        cta = Cta(32 * warps, resident=self.resident_ctas(problem, config, chip))
        loaders = [
            self.async_loader(cta, arguments, matrix, config.stages, tile[matrix.axis == "n"], depth)
            for matrix in (problem.matrices if problem.k != 0 else ())
        ]
        store = self.store(cta, arguments, warps, columns, tma=False)
        scheduler = self.static_scheduler(cta, self.rasterization(arguments, tile, depth, _BAND), persistent=False)

        with cta.launch(scheduler.clusters):
            if config.dependent_launch:
                cta.pdl_launch_dependents()
                cta.pdl_wait()
            store.start()
            for work in scheduler.tiles():  # at most one
                count = rows * columns // 32
                sums = [
                    Fragment(registers(count, problem.sum_dtype, "sums"), rows // 16, columns, cta.lane, 0, 16)
                    for _ in problem.weights
                ]
                for fragment in sums:
                    fragment.fill(0)
                if loaders:
                    self.mainloop(problem, config, loaders, work, sums)
                own = work.moved(*_warp_origin(cta, config))
                store.store(self.epilogue(arguments, own).fragment(sums), own)

    def mainloop(
        self, problem: Gemm, config: PortableConfig, loaders: list[CpAsyncLoader], work: WorkTile, sums: list[Fragment]
    ) -> None:
        """The copies run `stages - 1` steps ahead of the products, so the first iterations only copy."""
        producer, consumer = PipelineState(config.stages), PipelineState(config.stages)
        for step in serial(1 - config.stages, work.steps):
            nvgpu.wait_for_copies(pending=config.stages - 2)
            loaders[0].cta.sync()  # all copies for this step have come, and no warp still reads the last step's stage
            with when((ahead := step + (config.stages - 1)) < work.steps):
                for loader in loaders:
                    loader.load(producer.stage, None, work, ahead * _depth(problem, config))
            nvgpu.commit_copies()
            producer.advance()
            with when(step >= 0):
                self.multiply(problem, config, loaders, consumer.stage, sums)
                consumer.advance()

    def multiply(
        self, problem: Gemm, config: PortableConfig, loaders: list[CpAsyncLoader], stage: Expr, sums: list[Fragment]
    ) -> None:
        """A warp's part of one stage. Each instruction takes 32 bytes of K."""
        (a, *weights), lane = loaders, loaders[0].cta.lane
        (rows, columns), (first_row, first_column) = _warp_shape(config), _warp_origin(a.cta, config)
        for step in unrolled(_depth(problem, config) * problem.a.size // 32):
            k = step * (32 // problem.a.size)
            blocks = [
                nvgpu.ldmatrix(a.tile(stage), lane, first_row + row, k, operand="a") for row in range(0, rows, 16)
            ]
            for b, fragment in zip(weights, sums, strict=True):
                for pair in unrolled(columns // 16):
                    groups = nvgpu.ldmatrix(b.tile(stage), lane, first_column + 16 * pair, k, operand="b")
                    for (block, left), at in itertools.product(enumerate(blocks), range(2)):
                        c = _vector(fragment, block, 2 * pair + at)
                        nvgpu.mma_sync(left, groups.rows(2 * at, 2), c, tf32=problem.tf32, out=c)

    def resident_ctas(self, problem: Gemm, config: PortableConfig, chip: Chip) -> int:
        """Eight warps leave room for a second CTA only if ptxas is held to 128 registers. Narrow loads need more."""
        sums = len(problem.weights) * config.tile_m * config.tile_n // (32 * config.warps_m * config.warps_n)
        has_wide_loads = all(problem.vector(each) * each.size == 16 for each in problem.matrices)
        is_lean = (
            sums <= 64
            and has_wide_loads
            and problem.a.size == 2
            and not any("m" in each.axes for each in epilogue_operands(problem))
        )
        fits = 2 * _shared_bytes(problem, config) <= chip.shared_bytes
        return 2 if config.warps_m * config.warps_n == 8 and is_lean and fits else 1

    def objections(self, problem: Gemm, config: PortableConfig, chip: Chip) -> Iterator[str]:
        depth = _depth(problem, config)
        if problem.k != 0 and problem.scaling:
            yield OutOfScope(
                f"{problem.a_scale} scales need tcgen05.mma, which only the templates for b200 and b300 use"
            )
        if problem.k != 0 and (problem.scale_depth or problem.b.format.is_weight_only):
            yield OutOfScope("block scales and weight-only formats, such as int4, have no mma.sync kernel")
        if not chip.has_float8 and (
            problem.out_dtype in FLOAT8 or any(each.dtype in FLOAT8 for each in problem.operands)
        ):
            yield f"float8 needs sm_89 or later, and the target is {chip.arch}"
        if not chip.has_pdl and config.dependent_launch:
            yield f"dependent launch needs sm_90 or later, and the target is {chip.arch}"
        if (
            config.tile_m % (16 * config.warps_m)
            or config.tile_n % (16 * config.warps_n)
            or config.warps_m * config.warps_n > 8
        ):
            yield f"{config.warps_m} x {config.warps_n} warps, at most 8, must cut the tile into multiples of 16 x 16"
        if depth * problem.a.size % 32:
            yield f"tile_k is {depth}, but it must be a multiple of the instruction's {32 // problem.a.size}"
        if config.stages < 2:
            yield "stages is 1, but one is filled while another is read"
        sums = len(problem.weights) * config.tile_m * config.tile_n // (32 * config.warps_m * config.warps_n)
        if sums > _MAX_SUMS:
            yield f"the sums need {sums} registers in each thread, but at most {_MAX_SUMS} leave room for the rest"
        if (total := _shared_bytes(problem, config)) > chip.shared_bytes:
            yield f"it needs {total} bytes of shared memory, of {chip.shared_bytes}"

    def candidates(self, problem: Gemm, chip: Chip) -> Iterator[PortableConfig]:
        shapes = ((128, 128, 2, 4), (128, 64, 2, 2), (64, 128, 2, 2), (64, 64, 2, 2), (32, 64, 1, 4), (16, 64, 1, 4))
        for tile_m, tile_n, warps_m, warps_n in shapes:
            yield self.config_type(
                tile_m=tile_m,
                tile_n=tile_n,
                tile_k=(64 if tile_m + tile_n > 128 else 128) // problem.a.size,
                stages=4,
                warps_m=warps_m,
                warps_n=warps_n,
                dependent_launch=chip.has_pdl,
            )

    def effort(self, model: Model, config: PortableConfig) -> Effort:
        problem, constants, tile = model.problem, model.constants, (config.tile_m, config.tile_n)
        depth, tiles = _depth(problem, config), model.tiles(*tile)
        stage, each_sm = stage_bytes(problem, *tile, depth), ceil_div(tiles, model.chip.sms)
        by_registers = self.resident_ctas(problem, config, model.chip) if config.warps_m * config.warps_n == 8 else 3
        together = min(each_sm, model.chip.shared_bytes // _shared_bytes(problem, config), by_registers)
        narrowest = min(problem.vector(operand) * operand.size for operand in (problem.a, problem.b))
        peak = model.multiplies_per_cycle * model.rates["mma_sync_share"]
        tensor = model.products * math.prod(tile) * depth / peak
        shared = stage * (max(config.warps_m, config.warps_n) / SHARED_RATE + 0.1 / narrowest)
        units = tensor, shared, (tensor + shared + constants.stage_barriers) / together
        step = model.step_cycles(units, stage, config.stages - 1 if narrowest >= 4 else 1, together)
        epilogue = model.epilogue_cycles(math.prod(tile), 2)
        cycles = each_sm * step * ceil_div(model.sizes.k, depth)
        cycles += (ceil_div(each_sm, together) - 1) * (epilogue + constants.restart)
        waves = tiles / (model.chip.sms * together)
        return Effort(cycles, epilogue, tiles * math.prod(tile), model.loaded_bytes(*tile), waves)


def _warp_shape(config: PortableConfig) -> tuple[int, int]:
    return config.tile_m // config.warps_m, config.tile_n // config.warps_n


def _warp_origin(cta: Cta, config: PortableConfig) -> tuple[Expr, Expr]:
    rows, columns = _warp_shape(config)
    return cta.warp // config.warps_n * rows, cta.warp % config.warps_n * columns


def _vector(fragment: Fragment, block: int, group: Expr) -> Vector:
    return Vector([fragment[block, group, half, at] for half in range(2) for at in range(2)], (2, 2), fragment.dtype)


def _depth(problem: Gemm, config: PortableConfig) -> int:
    return config.tile_k or 64 // problem.a.size


def _shared_bytes(problem: Gemm, config: PortableConfig) -> int:
    stages = config.stages * stage_bytes(problem, config.tile_m, config.tile_n, _depth(problem, config))
    return (
        stages
        + staging_bytes(problem, config.warps_m * config.warps_n, config.tile_n // config.warps_n, tma=False)
        + 2048
    )
