"""What the split-K kernels of Hopper and Blackwell share.

The CTAs of a cluster split K, and add their partial sums in a fixed order through each other's shared memory. So it
takes one launch and no workspace, and gives the same bits on every run.
"""

import itertools
import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Protocol, TypeVar

from ...backend.chips import Chip
from ...nvgpu import Cta
from ...nvgpu.statements import ceil_div
from ..core.template import Config, OutOfScope
from ..formats.weight_only import WeightFormat
from .cost import Effort, Model
from .partial_sums import PartialSums, partial_bytes
from .problem import Gemm
from .stages import Stages, default_depth, stage_bytes
from .template import GemmTemplate
from .tile_schedulers import SplitKScheduler, TileScheduler

_BAND = 8
_SPLITS, _MOST_STAGES = (1, 2, 3, 4, 8), 12


class SplitTiling(Config, Protocol):
    """The fields that the config of every kernel has which can split K."""

    @property
    def tile_m(self) -> int: ...
    @property
    def tile_n(self) -> int: ...
    @property
    def tile_k(self) -> int | None: ...
    @property
    def stages(self) -> int: ...
    @property
    def split_k(self) -> int: ...
    @property
    def dependent_launch(self) -> bool: ...


class SplitKConfig(SplitTiling, Protocol):
    @property
    def swap(self) -> bool: ...


SplitKConfigT = TypeVar("SplitKConfigT", bound=SplitKConfig)


def split_effort(model: Model, config: SplitTiling, resident: int, step: Callable[[int], float]) -> Effort:
    """`resident` CTAs fit an SM. `step(together)` is a step of the mainloop, while so many share each."""
    constants, tile, tiles = (
        model.constants,
        config.tile_m * config.tile_n,
        model.tiles(config.tile_m, config.tile_n),
    )
    each_sm = ceil_div(tiles * config.split_k, model.usable_sms(config.split_k))
    together = min(each_sm, resident)
    steps = ceil_div(model.sizes.k, (config.tile_k or default_depth(model.problem)) * config.split_k)
    outputs = min(config.tile_m, model.sizes.m) * config.tile_n
    own = outputs * (
        constants.exchanged_output * model.products + constants.instruction * model.instructions_per_output
    )
    ending = constants.exchange + constants.written_sum * model.products * tile + own / math.sqrt(config.split_k)
    # Each thread waits for the epilogue's inputs anew, for every four outputs.
    ending += constants.row_input * model.has_inputs * outputs / config.split_k
    ending += 2 * constants.cluster_start * (config.split_k > 1)
    cycles = each_sm * step(together) * steps + (ceil_div(each_sm, together) - 1) * (ending + constants.restart)
    ending -= constants.hidden_start * (config.dependent_launch and resident > each_sm)
    waves = tiles * config.split_k / (model.usable_sms(config.split_k) * together)
    return Effort(cycles, ending, tiles * tile, model.loaded_bytes(config.tile_m, config.tile_n), waves)


class SplitKTemplate(GemmTemplate[SplitKConfigT]):
    def scheduler_and_sums(self, cta: Cta, stages: Stages, config: SplitKConfigT) -> tuple[TileScheduler, PartialSums]:
        """The partial sums overwrite the stages."""
        arguments, tile = stages.arguments, (config.tile_m, config.tile_n)
        sums = PartialSums(cta, arguments, tile, stages.a.tiles[0].address, config.swap, self.epilogue)
        return SplitKScheduler(cta, self.rasterization(arguments, tile, stages.depth, _BAND)), sums

    @staticmethod
    def reads_b_once(problem: Gemm, config: SplitKConfigT) -> bool:
        """With one row of tiles, no other CTA wants this one's B from L2."""
        return config.swap and (problem.m is None or problem.m <= config.tile_m)

    def objections(self, problem: Gemm, config: SplitKConfigT, chip: Chip) -> Iterator[str]:
        if problem.b.format.is_weight_only and not isinstance(problem.b.format, WeightFormat):
            yield OutOfScope(f"{problem.b_dtype} weights have templates of their own")
        yield from self.objections_to_mainloop(problem, config, chip)
        if problem.grouping:
            yield OutOfScope("a grid of one cluster for each tile cannot follow group sizes that are on the device")
        if config.split_k > 8:
            yield f"split_k is {config.split_k}, but a cluster has at most 8 CTAs"
        tile = config.tile_m, config.tile_n
        each, sums = stage_bytes(problem, *tile, config.tile_k or default_depth(problem)), partial_bytes(problem, tile)
        if sums > config.stages * each:
            yield f"the partial sums take {sums} bytes, but the stages, which they reuse, have {config.stages} x {each}"

    @abstractmethod
    def objections_to_mainloop(self, problem: Gemm, config: SplitKConfigT, chip: Chip) -> Iterator[str]: ...

    @staticmethod
    def with_stages_and_splits(config: SplitKConfigT, stage: int, budgets: Iterable[int]) -> Iterator[SplitKConfigT]:
        """Candidates whose stages, of `stage` bytes each, fill each budget of shared memory."""
        counts = dict.fromkeys(min(_MOST_STAGES, budget // stage) for budget in budgets)
        for stages, split_k in itertools.product(counts, _SPLITS):
            if stages >= 3:
                yield replace(config, stages=stages, split_k=split_k)
