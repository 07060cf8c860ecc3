"""The templates of a `ComputedGemm`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from ...backend.chips import Chip
from ...nvgpu.statements import ceil_div
from ..core.arguments import Arguments
from ..core.registry import remembered
from ..gemm.cost import model_of
from ..gemm.on_gemm import OnGemm
from ..gemm.problem import Gemm
from ..gemm.sm80.portable import PortableConfig
from ..gemm.sm90.persistent import HopperConfig
from ..gemm.sm100.persistent import BlackwellConfig
from .chunks import CHUNK_BYTES, Chunk
from .kernels import BlackwellEvaluating, HopperEvaluating, PortableEvaluating
from .loaders import MOST_WORDS_AHEAD, ComputedArguments, chunks_per_thread, words_per_thread
from .problem import ComputedGemm

_OTHER_REGISTERS = 40
_LATENCY, _PER_STEP, _STALLS = 900, 100, 1.5  # fitted to the profiler: cycles of a load, and instructions of a warp


@dataclass(frozen=True, kw_only=True)
class HopperComputedConfig(HopperConfig):
    pass


@dataclass(frozen=True, kw_only=True)
class BlackwellComputedConfig(BlackwellConfig):
    pass


@dataclass(frozen=True, kw_only=True)
class PortableComputedConfig(PortableConfig):
    pass


class ComputedTemplate(OnGemm[ComputedGemm]):
    problem_type = ComputedGemm
    kernel: HopperEvaluating | BlackwellEvaluating | PortableEvaluating

    def gemm(self, problem: ComputedGemm) -> Gemm:
        return _as_if_stored(problem.gemm, tuple(problem.chunks))

    def emit(self, arguments: Arguments[ComputedGemm], config: Any, chip: Chip) -> None:
        problem = arguments.problem
        own = ComputedArguments(
            self.gemm(problem),
            arguments.extents,
            arguments.tensors,
            chunks=problem.chunks,
            sources=problem.source_operands,
            numbers=[arguments.value(each) for each in problem.number_operands],
        )
        self.kernel.emit(own, config, chip)

    def objections(self, problem: ComputedGemm, config: Any, chip: Chip) -> Iterator[str]:
        yield from super().objections(problem, config, chip)
        tile, depth, threads, registers = self.kernel.evaluators(problem.gemm, config)
        for matrix in (each for each in problem.gemm.matrices if each.name in problem.chunks):
            width = (depth if matrix.is_k_major else tile[matrix.axis == "n"]) * matrix.size
            if threads % (width // CHUNK_BYTES):
                yield f"a line of {matrix.name} has {width} bytes, but each thread keeps to one column of {CHUNK_BYTES}"
        shares = self._shares(problem, config)
        each_step, held = (sum(words_per_thread(*each, along_k=flag) for each in shares) for flag in (True, False))
        needed = each_step * (1 + (each_step <= MOST_WORDS_AHEAD)) + held + 3 * sum(count for _, count in shares)
        if registers and needed + _OTHER_REGISTERS > registers:
            yield f"its prologues need about {needed + _OTHER_REGISTERS} registers, but a thread has {registers}"

    def estimate(self, problem: ComputedGemm, config: Any, chip: Chip) -> float:
        model, shares = model_of(self.gemm(problem), chip), self._shares(problem, config)
        tile, depth, threads, _ = self.kernel.evaluators(problem.gemm, config)
        issue = (_PER_STEP + sum(chunk.instructions * count for chunk, count in shares)) * _STALLS * threads / 128
        is_ahead = sum(words_per_thread(*each, along_k=True) for each in shares) <= MOST_WORDS_AHEAD
        step = model.overlapped(issue, _LATENCY) if is_ahead else issue + _LATENCY
        waves = math.ceil(model.tiles(config.tile_m, config.tile_n) * config.tile_m // tile[0] / chip.sms)
        seconds = waves * (_LATENCY + step * ceil_div(model.sizes.k, depth)) / model.rates["hertz"]
        return model.overlapped(super().estimate(problem, config, chip), seconds + 2 * model.rates["launch_seconds"])

    def _shares(self, problem: ComputedGemm, config: Any) -> list[tuple[Chunk, int]]:
        """For each computed matrix, how many chunks a thread has in a stage."""
        tile, depth, threads, _ = self.kernel.evaluators(problem.gemm, config)
        return [
            (problem.chunks[each.name], chunks_per_thread(each, tile[each.axis == "n"], depth, threads))
            for each in problem.gemm.matrices
            if each.name in problem.chunks
        ]


@remembered
def _as_if_stored(gemm: Gemm, computed: tuple[str, ...]) -> Gemm:
    """With rows of any length that TMA could read."""
    alignments: dict[str, Any] = {f"{name}_alignment": 16 for name in computed if name != "b2"}
    return replace(gemm, strided=True, **alignments)


COMPUTED_TEMPLATES = (
    ComputedTemplate(HopperComputedConfig, HopperEvaluating()),
    ComputedTemplate(BlackwellComputedConfig, BlackwellEvaluating()),
    ComputedTemplate(PortableComputedConfig, PortableEvaluating()),
)
