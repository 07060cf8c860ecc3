"""The `mma.sync` attention kernel, modelled on FlashAttention-2. It serves every chip.

Chips without wgmma or tcgen05 run all attention on it. The others use it for decoding, where its tile of 16 rows wastes
little, its warps and the CTAs of a cluster divide the keys, and their results are merged without a second launch.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ...backend.chips import Chip, resident_clusters
from ...nvgpu import Cta, Fragment, commit_copies, wait_for_copies
from ...nvgpu.cta import registers_at_launch
from ...nvgpu.statements import Expr, assign, cast, ceil_div, nvvm, select, serial, variable, when
from ..core.arguments import Arguments
from ..gemm.resources import ctas_in_shared_memory, resident_ctas
from .async_stages import AsyncStages
from .cluster_merge import ClusterMerge, merge_bytes
from .problem import Attention
from .scheduler import Scheduler, WorkTile, split_count
from .scoring import Scoring
from .softmax import OnlineSoftmax
from .splits import Partials
from .template import AttentionConfig, AttentionTemplate, StepCounts, chip_rates, pack_choices, sample_of
from .tiling import Tiling
from .warp_products import MMA_K, products_of

_ROWS = 16  # of an MMA
_OTHER_REGISTERS, _SCORING_REGISTERS = 56, 24
_MAX_STAGES = 4
_MERGE_CYCLES, _CLUSTER_CYCLES = 400, 700  # fitted to the profiler
_FEW_ROWS = 128  # the rows for one KV head, up to which the kernel competes with those for wgmma and tcgen05


@dataclass(frozen=True, kw_only=True)
class PortableAttentionConfig(AttentionConfig):
    tile_m: int = 64
    tile_n: int = 64
    warps_m: int = 4  # divide the rows
    warps_n: int = 1  # divide the keys of a step
    warps_v: int = 1  # divide the columns of V, and each compute the same scores
    cluster: int = 1  # the CTAs that divide a tile's keys
    dependent_launch: bool = False

    @property
    def warps(self) -> int:
        return self.warps_m * self.warps_n * self.warps_v


@dataclass(frozen=True)
class _Tiling(Tiling):
    key_parts: int = 1

    @property
    def shared_bytes(self) -> int:
        """The merge reuses the tiles, each of which is aligned to 1 KiB."""
        stages = self.stages * self.stage_bytes + 1024 * bool(self.stage_bytes % 2048)
        return max(2 * self.rows * self.head_dim + stages, merge_bytes(self, self.key_parts))


class PortableAttentionTemplate(AttentionTemplate[PortableAttentionConfig]):
    config_type = PortableAttentionConfig
    tile_heights = (16, 32, 64, 128)

    def tiling(self, problem: Attention, config: PortableAttentionConfig, chip: Chip) -> Tiling:
        return _Tiling(problem, config.tile_m, config.tile_n, config.pack, config.stages, 0, key_parts=config.warps_n)

    def emit_kernel(self, arguments: Arguments[Attention], config: PortableAttentionConfig, chip: Chip) -> None:
        problem, tiling = arguments.problem, self.tiling(arguments.problem, config, chip)
        cta = Cta(32 * config.warps, cluster=config.cluster, resident=_resident(tiling, config, chip))
        stages = AsyncStages(cta, arguments, tiling)
        cta.allocate(max(0, merge_bytes(tiling, config.warps_n) - cta.shared_bytes), 16)
        scheduler = Scheduler(cta, arguments, tiling, chip, split_keys=config.split_keys, persistent=False)

        prefetches = config.tile_m == _ROWS and problem.query_layout == "dense" and problem.layout_of_keys.can_prefetch
        with self.splitting(arguments, config, scheduler) as partials, cta.launch(scheduler.grid):
            if config.dependent_launch:
                for work in scheduler.own_tile(is_early=True) if prefetches else ():
                    stages.prefetch(work)
                cta.pdl_wait()
                # The next projection can prefetch while this kernel waits on latencies. Before the wait, several
                # kernels would queue up, and crowd onto the same SMs.
                cta.pdl_launch_dependents()
            for work in scheduler.own_tile():
                _attend(cta, arguments, config, stages, work, partials)

    def objections(self, problem: Attention, config: PortableAttentionConfig, chip: Chip) -> Iterator[str]:
        tiling = self.tiling(problem, config, chip)
        if problem.kv_dtype and not chip.has_float8:
            yield f"conversions of float8 need sm_89 or later, and the target is {chip.arch}"
        if (config.dependent_launch or config.cluster > 1) and not chip.has_pdl:
            yield f"dependent launch and clusters need sm_90 or later, and the target is {chip.arch}"
        counts = (config.warps_m, config.warps_n, config.warps_v, config.cluster)
        if any(count.bit_count() != 1 for count in counts) or config.warps > 8 or config.cluster > min(8, chip.sms):
            yield "the warps and the cluster must be powers of two, with at most 8 warps, and 8 CTAs on an SM each"
        if config.tile_m % (_ROWS * config.warps_m) or config.tile_n % (MMA_K * config.warps_n):
            yield f"{config.warps_m} x {config.warps_n} warps must cut tile_m and tile_n into multiples of 16"
        if tiling.value_head_dim % (32 * config.warps_v):
            yield f"{config.warps_v} warps must cut the depth of the values into multiples of 32"
        if config.pack > config.tile_m:
            yield f"pack is {config.pack}, but the tile has {config.tile_m} rows"
        yield from super().objections(problem, config, chip)
        if (needed := _registers(tiling, config)) > (available := registers_at_launch(32 * config.warps)):
            yield f"a thread needs about {needed} registers, of {available}"

    def candidates(self, problem: Attention, chip: Chip) -> Iterator[PortableAttentionConfig]:
        rows = (problem.queries or 0) * problem.group // (problem.batch or 1 if problem.query_layout == "packed" else 1)
        is_needed = problem.kv_dtype or problem.values_in_keys or max(problem.depth, problem.value_depth) > 256
        if (chip.has_wgmma or chip.has_tcgen05) and rows > _FEW_ROWS and not is_needed:
            return
        warps_v = 2 if problem.value_depth > 256 else 1
        shapes = [(16, 1, 4), (16, 1, 2), (32, 2, 2), (64, 4, 1), (128, 4, 1), (128, 8, 1), (16, 1, 1), (32, 2, 1)]
        for (tile_m, warps_m, warps_n), warp_keys in itertools.product(shapes, (16, 32, 64)):
            base = PortableAttentionConfig(
                tile_m=tile_m, tile_n=warp_keys * warps_n, warps_m=warps_m, warps_n=warps_n, warps_v=warps_v,
                dependent_launch=chip.has_pdl,
            )  # fmt: skip
            is_small = base.warps < 4 and not is_needed and max(problem.depth, problem.value_depth) <= 128
            if is_small or base.tile_n > 128 or (tile_m > _ROWS and base.tile_n < 32 and not is_needed):
                continue
            clusters = (1, 2, 4, 8) if chip.has_pdl and rows <= _FEW_ROWS else (1,)
            options = itertools.product(pack_choices(problem, tile_m), clusters, (False, True))
            stages = self._stages(problem, base, chip)
            for pack, cluster, split_keys in options:
                yield replace(base, stages=stages, pack=pack, cluster=cluster, split_keys=split_keys)

    def _stages(self, problem: Attention, config: PortableAttentionConfig, chip: Chip) -> int:
        """The most stages with which two CTAs fit an SM, so that under PDL it can hold the next kernel's too."""
        sizes = {
            count: self.tiling(problem, replace(config, stages=count), chip) for count in range(2, _MAX_STAGES + 1)
        }
        fitting = (count for count, tiling in sizes.items() if ctas_in_shared_memory(chip, tiling.shared_bytes) > 1)
        return max(fitting, default=2)

    def estimate(self, problem: Attention, config: PortableAttentionConfig, chip: Chip) -> float:
        tiling = self.tiling(sample_of(problem), config, chip)
        work, resident = StepCounts.of(tiling, chip), _resident(tiling, config, chip)
        clusters = max(1, resident_clusters(chip.sms, config.cluster)) * resident
        longest = ceil_div(work.longest, config.cluster)
        splits = split_count(tiling, work.tiles, longest, clusters) if config.split_keys else 1
        parts = splits * config.cluster
        concurrent = min(resident, ceil_div(work.tiles * parts, chip.sms))
        steps = work.steps(parts, clusters * config.cluster)
        cycles = steps * _step_cycles(tiling, config, concurrent, chip)
        # With few stages in flight on an SM, DRAM idles for a part of each step's latency.
        idle = steps * chip_rates(chip)["dram_seconds"] / ((config.stages - 1) * concurrent) ** 2
        # The CTAs of a last wave that is not full cannot use all of the memory's bandwidth.
        full_waves, rest = divmod(work.tiles * splits, clusters)
        if full_waves and rest and config.cluster > 1:
            alone = _step_cycles(tiling, config, 1, chip) * ceil_div(longest, splits)
            idle += alone * (1 - rest / clusters) / chip_rates(chip)["hertz"]
        work = work._replace(moving_seconds=work.moving_seconds + idle)
        ending = (_MERGE_CYCLES + _CLUSTER_CYCLES * (config.cluster > 1)) * ceil_div(work.tiles * splits, clusters)
        return work.seconds(cycles, config, splits, chip) + float(ending / chip_rates(chip)["hertz"])


def _attend(
    cta: Cta, arguments: Arguments[Attention], config: PortableAttentionConfig, stages: AsyncStages, work: WorkTile,
    partials: Partials | None,
) -> None:  # fmt: skip
    tiling, products, warp = work.tiling, products_of(arguments.problem), cast(cta.warp, "uint32")
    rows, keys, columns = _warp_tile(tiling, config)
    key_part = _place(warp, config.warps_n)
    first_row = _place(warp // config.warps_n, config.warps_m) * rows
    first_column = _place(warp // (config.warps_n * config.warps_m), config.warps_v) * columns

    def start_loads(step: Expr, stage: Expr) -> None:
        with when(step < work.steps):
            stages.load_keys_and_values(work, step, stage)
        commit_copies()

    stages.load_queries(work)
    for step in serial(config.stages - 1):
        start_loads(step, step)
    layout = Fragment(None, rows // _ROWS, keys, cta.lane, first_row, _ROWS)
    scoring, softmax = Scoring(arguments, work, layout), OnlineSoftmax(arguments, layout)
    merge = ClusterMerge(cta, arguments, work, stages.q.address, config.warps_n, partials)
    out = replace(layout, columns=columns, layout=products.output_layout).like("float32", "out")
    out.fill(0.0)
    stage, free_stage = variable(0, "stage"), variable(config.stages - 1, "free_stage")
    for step in serial(work.steps):
        wait_for_copies(config.stages - 2)
        nvvm.barrier(0)
        start_loads(step + (config.stages - 1), free_stage)
        k, v = (tile.rows(key_part * keys, keys) for tile in (stages.keys(stage), stages.values(stage)))
        scores = layout.like("float32", "scores")
        scores.fill(0.0)
        products.add_scores(scores, stages.q, k, tiling.qk_mma_k)
        scoring.apply(scores, work.key(step) + key_part * keys)
        rescale = softmax.update_max(scores)
        softmax.exponentiate(scores)
        out.assign(out * rescale)
        products.add_values(out, scores, v, first_column)
        assign(free_stage, stage)
        assign(stage, select(stage == config.stages - 1, 0, stage + 1))
    row_sums = softmax.row_sums()
    nvvm.barrier(0)  # the merge overwrites the tiles
    merge.write(key_part, out, first_column, softmax.maxima, row_sums)
    merge.finish()


def _place(index: Expr, count: int) -> Expr:
    return variable(index % count, "part", "int32") if count > 1 else 0


def _warp_tile(tiling: Tiling, config: PortableAttentionConfig) -> tuple[int, int, int]:
    """A warp's rows, its keys of a step, and its columns of the output."""
    return tiling.rows // config.warps_m, tiling.keys // config.warps_n, tiling.value_head_dim // config.warps_v


def _registers(tiling: Tiling, config: PortableAttentionConfig) -> int:
    rows, keys, columns = _warp_tile(tiling, config)
    others = _OTHER_REGISTERS + _SCORING_REGISTERS * tiling.problem.changes_scores + 16 * bool(tiling.problem.kv_dtype)
    return rows * (keys + columns) // 32 + others + (rows - _ROWS)


def _resident(tiling: Tiling, config: PortableAttentionConfig, chip: Chip) -> int:
    return min(2, resident_ctas(chip, tiling.shared_bytes, 32 * config.warps, _registers(tiling, config) + 24))


def _step_cycles(tiling: Tiling, config: PortableAttentionConfig, concurrent: int, chip: Chip) -> float:
    """The cycles of a step, with `concurrent` CTAs on the SM: those of the busiest unit, or of one warp alone."""
    rates, (rows, keys, columns), problem = chip_rates(chip), _warp_tile(tiling, config), tiling.problem
    warps, width = concurrent * config.warps, tiling.head_dim + columns
    mmas, loads = rows * keys * width / 2048, (keys * width + rows * tiling.head_dim) / 256
    per_mma = 4 * 4096 * chip.sms * rates["hertz"] / (chip.flops_per_second * rates["mma_sync_share"])
    copies = tiling.stage_bytes / 512 / config.warps
    others = rows * (keys * (6 + 3 * problem.changes_scores) + columns) / 32 + 5 * copies + 80
    others += bool(problem.kv_dtype) * keys * width / 32 * (1 if problem.dtype == "float16" else 2.5)
    tensor, issue = (ceil_div(warps, 4) * cycles for cycles in (mmas * per_mma, mmas + 2 * loads + others))
    shared = warps * 4 * (loads + copies)
    alone = mmas * per_mma + 1.5 * (2 * loads + others) + 200
    latency = rates["l2_latency"] + rates["dram_seconds"] * rates["hertz"]
    loading = max(latency / (config.stages - 1), concurrent * tiling.stage_bytes / rates["load_rate"] * 1.3)
    return float(sum(cycles**4 for cycles in (tensor, issue, shared, alone, loading)) ** 0.25)
