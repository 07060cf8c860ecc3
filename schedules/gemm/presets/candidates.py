"""Helpers that the presets share to generate their candidate configs."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from ....nvgpu.statements import ceil_div
from ...core.template import ConfigT
from ..reductions.split_k import SplitK
from ..reductions.whole_k import WholeK
from ..spec import Lowering, Reduction
from .template import Preset

_HEIGHTS = (8, 16, 32, 48, 64, 96, 128, 160, 192, 224, 256)
_DENSE_SPLITS, _SPLITS = (1, 2, 3, 4, 8), (1, 2, 3, 4, 6, 8)
_MIN_STAGES, _MAX_SPLIT_STAGES = 3, 16


def typical_rows(lowering: Lowering) -> int:
    """The rows that one tile should cover, if it can. Groups are uneven, so some have twice the average."""
    return lowering.model.sizes.m * (2 if lowering.problem.grouping else 1)


def swapped_heights(lowering: Lowering, limit: int = 256) -> list[int]:
    """The candidate values of `tile_m` when the operands are swapped, so that M is the MMA's N."""
    rows = min(limit, typical_rows(lowering))
    fitting = max(16, next(size for size in _HEIGHTS if size >= rows))
    return [size for size in _HEIGHTS if rows // 4 <= size <= fitting]


def tall_heights(lowering: Lowering) -> list[int]:
    """Swapped tiles of over 128 rows that cover M with little padding, where tiles of 128 would pad much of it."""
    rows = lowering.model.sizes.m
    if lowering.problem.grouping or not 128 < rows <= 512:
        return []
    return sorted({ceil_div(ceil_div(rows, ceil_div(rows, 256)), step) * step for step in (16, 64)} - {128})


def has_few_tiles(lowering: Lowering, config: Any) -> bool:
    return lowering.model.tiles(config.tile_m, config.tile_n) < 2 * lowering.chip.sms


def swapped_reduction(lowering: Lowering, splits: int) -> Reduction:
    """A transposed accumulator goes through shared memory where K is split, or where the store needs rows."""
    return WholeK() if splits == 1 and lowering.store.is_elementwise else SplitK(splits)


def with_stages(preset: Preset[ConfigT], lowering: Lowering, config: ConfigT, most: int = 8) -> Iterator[ConfigT]:
    """Candidates whose stages fill half of an SM's shared memory, and all of it."""
    counts = dict.fromkeys(preset.fitting_stages(lowering, config, most, ctas) for ctas in (2, 1))
    return (replace(config, stages=stages) for stages in counts if stages >= _MIN_STAGES)


def with_stages_and_splits(preset: Preset[ConfigT], lowering: Lowering, config: ConfigT) -> Iterator[ConfigT]:
    """K is split only where tiles are few."""
    splits = _SPLITS if has_few_tiles(lowering, config) else (1,)
    for staged, split_k in itertools.product(with_stages(preset, lowering, config), splits):
        yield replace(staged, split_k=split_k)


def with_budgets_and_splits(
    preset: Preset[ConfigT], lowering: Lowering, config: ConfigT, budgets: Iterable[int]
) -> Iterator[ConfigT]:
    """For dense split-K: candidates whose stages fill each budget of shared memory.

    A grid of one cluster for each tile cannot even out groups, so they are split only where tiles are few.
    """
    if lowering.problem.grouping and not has_few_tiles(lowering, config):
        return
    stage_bytes = preset.compose(lowering, config).resources.stage_bytes
    max_stages = lowering.loader.max_stages or _MAX_SPLIT_STAGES
    counts = dict.fromkeys(min(max_stages, budget // stage_bytes) for budget in budgets)
    for stages, split_k in itertools.product(counts, _DENSE_SPLITS):
        if stages >= _MIN_STAGES:
            yield replace(config, stages=stages, split_k=split_k)
