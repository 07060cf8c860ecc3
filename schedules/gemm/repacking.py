"""For operands that TMA or the tensor cores cannot read as they lie: a kernel first copies each into a workspace."""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tvm.tirx.script import builder as T

from ... import nvgpu
from ...backend.chips import Chip
from ...nvgpu import Cta, Tiles, Window
from ...nvgpu.statements import Expr, cast, ceil_div, variable
from ..core.arguments import Arguments, Tensor
from ..core.registry import remembered
from ..core.template import ConfigT, OutOfScope
from ..core.workspace import workspace
from .cost import model_of
from .operands import Matrix
from .problem import Gemm
from .template import GemmTemplate

MOST_COPIED_BYTES = 1 << 30
_LINE_BYTES, _LINES, _THREADS = 128, 128, 256  # a CTA's part of a copy


@remembered
def repacked(problem: Gemm, needs_k_major: bool) -> Gemm:
    """The problem once A and B lie in aligned rows. With `needs_k_major`, those of 8 or 32 bits run along K."""
    changes: dict[str, Any] = {"a_alignment": 16, "b_alignment": 16, "k": 1 if problem.k == 0 else problem.k}
    for matrix in (problem.a, problem.b):
        if needs_k_major and matrix.size != 2:
            changes[f"{matrix.name}_layout"] = matrix.axes.replace("k", "") + "k"
    return replace(problem, strided=True, **changes)


@remembered
def copies_of(problem: Gemm, needs_k_major: bool) -> list[tuple[Matrix, Matrix]]:
    """Each matrix that is copied, as it is and as it will be."""
    pairs = list(zip(problem.matrices, repacked(problem, needs_k_major).matrices, strict=True))
    needed = [pair for pair in pairs if not problem.tma_can_read(pair[0]) or pair[0].axes != pair[1].axes]
    # Where K may be 0, all are copied or none, since a tensor map cannot be empty and a copy has padding.
    return pairs if needed and not problem.k else needed


def padded_strides(matrix: Matrix, extents: dict[str, Expr]) -> tuple[dict[str, Expr], Expr]:
    """Those of a copy, and its bytes."""
    *outer, length = (size if isinstance(size, int) else cast(size, "int64") for size in matrix.shape(extents))
    per_line = _LINE_BYTES // matrix.size
    shape = [*outer, ceil_div(length, per_line) * per_line]
    strides = {axis: math.prod(shape[at + 1 :]) for at, axis in enumerate(matrix.axes)}
    return strides, math.prod(shape) * matrix.size


class Repacking(GemmTemplate[ConfigT]):
    """A subclass names it before the template whose kernel follows the copies."""

    slow_path = "repacked copies of its operands"
    needs_k_major = False

    def emit(self, arguments: Arguments[Gemm], config: ConfigT, chip: Chip) -> None:
        pairs, depth = copies_of(arguments.problem, self.needs_k_major), arguments.extents["k"]
        extents = arguments.extents | {"k": max(depth, 1) if isinstance(depth, int) else T.max(depth, 1)}
        layouts = {target.name: padded_strides(target, extents) for _, target in pairs}
        with workspace(**{f"{name}_copy": size for name, (_, size) in layouts.items()}) as pointers:
            copies = {name: Tensor(pointers[f"{name}_copy"], strides) for name, (strides, _) in layouts.items()}
            inner = Arguments(repacked(arguments.problem, self.needs_k_major), extents, arguments.tensors | copies)
            for source, target in pairs:
                _launch_copy(arguments, source, inner, target)
            super().emit(inner, config, chip)  # type: ignore[safe-super]

    def kernel_count(self, problem: Gemm, config: ConfigT) -> int:
        return len(copies_of(problem, self.needs_k_major)) + 1

    def objections(self, problem: Gemm, config: ConfigT, chip: Chip) -> Iterator[str]:
        if reason := _why_not_copied(problem, self.needs_k_major):
            yield OutOfScope(reason)
        yield from super().objections(repacked(problem, self.needs_k_major), config, chip)

    def candidates(self, problem: Gemm, chip: Chip) -> Iterator[ConfigT]:
        if not _why_not_copied(problem, self.needs_k_major):
            yield from super().candidates(repacked(problem, self.needs_k_major), chip)  # type: ignore[safe-super]

    def estimate(self, problem: Gemm, config: ConfigT, chip: Chip) -> float:
        product = super().estimate(repacked(problem, self.needs_k_major), config, chip)
        return product + _copy_seconds(problem, self.needs_k_major, chip)


def _copied_sizes(problem: Gemm, needs_k_major: bool) -> list[tuple[int, int]]:
    """The elements and the bytes of each copy."""
    extents = problem.sample().extents
    counts = ((math.prod(each.shape(extents)), each.size) for each, _ in copies_of(problem, needs_k_major))
    return [(count, count * size) for count, size in counts]


@remembered
def _why_not_copied(problem: Gemm, needs_k_major: bool) -> str | None:
    if problem.scaling or problem.b.format.is_weight_only or (problem.scale_depth and not problem.k):
        return "packed operands, and block scales with no fixed K, are not repacked"
    if not copies_of(problem, needs_k_major):
        return "TMA reads these operands as they lie, so nothing needs repacking"
    if (total := sum(size for _, size in _copied_sizes(problem, needs_k_major))) > MOST_COPIED_BYTES:
        return f"the copies would take {total} bytes, and the limit is {MOST_COPIED_BYTES}"
    return None


@functools.lru_cache(maxsize=64)
def _copy_seconds(problem: Gemm, needs_k_major: bool, chip: Chip) -> float:
    model = model_of(problem, chip)
    constants, rates = model.constants, model.rates
    each_byte = 2 / (chip.memory_bytes_per_second * rates["dram_efficiency"])
    each_element = constants.copied_element / chip.sms / rates["hertz"]
    fixed = rates["launch_seconds"] + constants.copy / rates["hertz"]
    sizes = _copied_sizes(problem, needs_k_major)
    return sum(fixed + max(size * each_byte, count * each_element) for count, size in sizes)


def _launch_copy(sources: Arguments[Gemm], source: Matrix, targets: Arguments[Gemm], target: Matrix) -> None:
    """Each CTA passes one tile through shared memory. It writes whole lines, whose ends are zeros."""
    cta, is_turned = Cta(_THREADS, resident=4), source.axes != target.axes
    tile = Tiles(cta, 1, (_LINES, _LINE_BYTES // target.size), target.dtype)[0]
    *batch, lines, length = (cast(each, "int64") for each in target.shape(targets.extents))
    down, across = ceil_div(lines, tile.lines), ceil_div(length, tile.width)
    # The workspace holds these tiles, so their count fits.
    with cta.launch(cast(math.prod(batch) * down * across, "int32")):
        cta.pdl_launch_dependents()
        cta.pdl_wait()
        index, down, across = (cast(each, "uint32") for each in (cta.index, down, across))
        starts = {
            "b": variable(index // (down * across), "batch", "int32"),
            target.axes[-2]: variable(index // across % down * tile.lines, "line", "int32"),
            target.axes[-1]: variable(index % across * tile.width, "element", "int32"),
        }
        window = _window(sources, source, starts, 1 if is_turned else sources.problem.vector(source))
        nvgpu.copy_async(window, tile.T if is_turned else tile, cta.thread, _THREADS)
        nvgpu.commit_copies()
        nvgpu.wait_for_copies()
        cta.sync()
        window = _window(targets, target, starts, 16 // target.size)
        nvgpu.copy_out(tile, replace(window, columns=tile.width), cta.thread, _THREADS)


def _window(arguments: Arguments[Gemm], matrix: Matrix, starts: dict[str, Expr], vector: int) -> Window:
    strides, axes = arguments.tensors[matrix.name].strides, matrix.axes[-2:]
    rows, columns = (arguments.extents[axis] - starts[axis] for axis in axes)
    return Window(arguments.address(matrix, **starts), (strides[axes[0]], strides[axes[1]]), rows, columns, vector)
