"""What the attention kernels share: the config, the host-side checks, and the cost model."""

import contextlib
import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from ...backend.chips import Chip
from ...backend.rates import rates_of
from ...nvgpu import Cta
from ...nvgpu.statements import cast, ceil_div, when
from ..core.arguments import Arguments
from ..core.checks import require_plain_fields
from ..core.registry import remembered
from ..core.template import OutOfScope, Template
from .operands import MOST_TOKENS
from .problem import Attention
from .scheduler import Scheduler, split_count, typical_steps
from .splits import Partials, combining
from .tiling import Tiling

_MOST_PACK = 64
_MOST_STAGES, _STAGES_BYTES = 6, 128 << 10  # small stages are more numerous, to keep as many bytes in flight
_START_SECONDS, _COMBINE_SECONDS = 1.5e-6, 2.5e-6
_TILE_STEPS = 0.7  # the cost of a work tile's prologue and epilogue, in mainloop steps


@dataclass(frozen=True, kw_only=True)
class AttentionConfig:
    tile_m: int = 128  # rows per tile: the queries times `pack`
    tile_n: int = 128  # keys per step
    stages: int = 2
    pack: int = 1  # the query heads of a GQA group that share a tile
    split_keys: bool = False  # split-KV across CTAs, for calls whose tiles would leave SMs idle
    dependent_launch: bool = True  # programmatic dependent launch (PDL)

    def __post_init__(self) -> None:
        require_plain_fields(self)


ConfigT = TypeVar("ConfigT", bound=AttentionConfig)


class AttentionTemplate(Template[Attention, ConfigT]):
    problem_type = Attention
    tile_heights: tuple[int, ...]

    @abstractmethod
    def tiling(self, problem: Attention, config: ConfigT, chip: Chip) -> Tiling: ...

    @abstractmethod
    def emit_kernel(self, arguments: Arguments[Attention], config: ConfigT, chip: Chip) -> None: ...

    def emit(self, arguments: Arguments[Attention], config: ConfigT, chip: Chip) -> None:
        problem, extents = arguments.problem, arguments.extents
        wide = {axis: size if isinstance(size, int) else cast(size, "int64") for axis, size in extents.items()}
        for name, count in (("queries", wide["m"]), ("keys", problem.layout_of_keys.capacity(wide))):
            arguments.require(count <= MOST_TOKENS, f"There are more than {MOST_TOKENS} {name}. Split the call.")
        if {"b", "e"} <= extents.keys():
            message = "The starts must have one element more than there are sequences."
            arguments.require(extents["e"] == extents["b"] + 1, message)
        problem.check_call(arguments)
        with when(problem.sequences(extents) > 0):
            self.emit_kernel(arguments, config, chip)

    @staticmethod
    def splitting(
        arguments: Arguments[Attention], config: AttentionConfig, scheduler: Scheduler
    ) -> contextlib.AbstractContextManager[Partials | None]:
        """Emit the host code of split-KV around the main kernel's launch."""
        return combining(
            arguments, scheduler.splits, scheduler.max_split_rows, dependent_launch=config.dependent_launch
        )

    @staticmethod
    def follow_previous_kernel(cta: Cta, config: AttentionConfig) -> None:
        if config.dependent_launch:
            cta.pdl_launch_dependents()
            cta.pdl_wait()

    def kernel_count(self, problem: Attention, config: ConfigT) -> int:
        return 1 + config.split_keys

    def objections(self, problem: Attention, config: ConfigT, chip: Chip) -> Iterator[str]:
        if config.tile_m not in self.tile_heights:
            yield f"tile_m is {config.tile_m}, but it must be one of {', '.join(map(str, self.tile_heights))}"
        if config.pack.bit_count() != 1 or config.pack > _MOST_PACK:
            yield f"pack is {config.pack}, but it must be a power of two up to {_MOST_PACK}"
        if config.stages < 2:
            yield "it needs 2 stages or more, since one is filled while another is read"
        if (needed := self.tiling(problem, config, chip).shared_bytes) > chip.shared_bytes:
            yield f"it needs {needed} bytes of shared memory, of {chip.shared_bytes}"


def pack_choices(problem: Attention, limit: int = _MOST_PACK) -> list[int]:
    """`pack` either divides the GQA group size or rounds it up. Rounding up adds padding, but reads K and V once."""
    group, limit = problem.group, min(limit, _MOST_PACK)
    return list(dict.fromkeys(min(pack, limit) for pack in (group & -group, 1 << (group - 1).bit_length())))


class StepCounts(NamedTuple):
    """The size of a problem in one tiling, for the cost model."""

    tiles: int
    longest: int  # the steps of the longest tile
    skipped: float  # the steps that an average causal tile saves by stopping at the diagonal
    moving_seconds: float  # the time that K and V take to come from DRAM

    @classmethod
    def of(cls, tiling: Tiling, chip: Chip) -> "StepCounts":
        problem = tiling.problem
        batch, longest = problem.sequences(problem.extents), typical_steps(tiling, problem.extents)
        queries = max(1, (problem.queries or 0) // (batch if problem.query_layout == "packed" else 1))
        tiles = ceil_div(queries, tiling.queries) * batch * problem.kv_heads * tiling.packs
        skipped = min(max(queries - tiling.queries, 0) / tiling.keys, longest - 1) / 2
        moved = batch * problem.kv_heads * longest * tiling.stage_bytes
        moving = moved / (chip.memory_bytes_per_second * chip_rates(chip)["dram_efficiency"])
        return cls(tiles, longest, skipped * bool(problem.causal and not problem.window), moving)

    def steps(self, parts: int, slots: int) -> float:
        """The steps until all tiles are done, if each is cut into `parts` and the GPU runs `slots` of those at once."""
        waves, longest, skipped = self.tiles * parts / slots, self.longest, self.skipped
        mean, longest_tile = (
            (steps / parts + _TILE_STEPS) for steps in (longest - skipped, ceil_div(longest, parts) * parts)
        )
        # The short tiles of a causal problem even out the waves.
        return float(max(longest_tile, (waves + 0.15 if skipped > longest / 4 else math.ceil(waves)) * mean))

    def seconds(self, cycles: float, config: AttentionConfig, splits: int, chip: Chip) -> float:
        computing = cycles / min(chip_rates(chip)["capped_hertz"], chip_rates(chip)["hertz"])
        seconds = (
            chip_rates(chip)["launch_seconds"] + _START_SECONDS + (computing**6 + self.moving_seconds**6) ** (1 / 6)
        )
        return float(seconds + _COMBINE_SECONDS * (splits > 1)) * (1.005 if config.split_keys else 1)


class WarpSpecializedTemplate(AttentionTemplate[ConfigT]):
    """The base of the Hopper and Blackwell kernels, which are persistent and load by TMA."""

    @abstractmethod
    def tiles(self, problem: Attention, chip: Chip) -> Iterator[ConfigT]:
        """Yield one config for every tile shape that is worth trying."""

    @abstractmethod
    def step_cycles(self, tiling: Tiling) -> float: ...

    def objections(self, problem: Attention, config: ConfigT, chip: Chip) -> Iterator[str]:
        if problem.kv_dtype:
            yield OutOfScope("a float8 KV cache is converted in registers, which only the mma.sync kernel does")
        yield from super().objections(problem, config, chip)

    def candidates(self, problem: Attention, chip: Chip) -> Iterator[ConfigT]:
        for config in self.tiles(problem, chip):
            tiling = self.tiling(problem, config, chip)
            spare = (chip.shared_bytes - tiling.shared_bytes) // tiling.stage_bytes
            stages = max(2, min(config.stages + spare, _MOST_STAGES, -(-_STAGES_BYTES // tiling.stage_bytes)))
            for pack in pack_choices(problem):
                yield from (
                    replace(config, stages=stages, pack=pack, split_keys=split_keys) for split_keys in (False, True)
                )

    def estimate(self, problem: Attention, config: ConfigT, chip: Chip) -> float:
        tiling = self.tiling(sample_of(problem), config, chip)
        work = StepCounts.of(tiling, chip)
        splits = split_count(tiling, work.tiles, work.longest, chip.sms) if config.split_keys else 1
        return work.seconds(work.steps(splits, chip.sms) * self.step_cycles(tiling), config, splits, chip)


chip_rates = remembered(rates_of)


@remembered
def sample_of(problem: Attention) -> Attention:
    return problem.sample()
