"""For operands that TMA or the tensor cores cannot read as they lie: one kernel first copies them into a workspace."""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tvm.tirx.script import builder as T

from ... import nvgpu
from ...backend.chips import Chip
from ...nvgpu import Cta, Window
from ...nvgpu.statements import Expr, cast, ceil_div, variable, when
from ...nvgpu.tiles import tile_at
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


def needs_copy(problem: Gemm, matrix: Matrix, chip: Chip) -> bool:
    """Where K may be 0, all are copied or none, since a tensor map cannot be empty and a copy has padding."""
    alike = (matrix,) if problem.k else problem.matrices
    return any(not problem.tma_can_read(each) or _needs_turn(each, chip) for each in alike)


def _needs_turn(matrix: Matrix, chip: Chip) -> bool:
    return chip.has_wgmma and matrix.size != 2 and not matrix.is_k_major


@remembered
def repacked(problem: Gemm, chip: Chip, names: str = "ab") -> Gemm:
    """The problem once those of A and B that need it lie in padded rows, along K where the chip wants that."""
    changes: dict[str, Any] = {}
    for matrix in (problem.a, problem.b):
        if matrix.name not in names:
            changes[f"{matrix.name}_alignment"] = 16 if problem.tma_can_read(matrix) else matrix.size
            continue
        turned = matrix.axes.replace("k", "") + "k" if _needs_turn(matrix, chip) else matrix.axes
        changes |= {f"{matrix.name}_layout": turned, f"{matrix.name}_alignment": 16}
    return replace(problem, strided=True, k=1 if problem.k == 0 else problem.k, **changes)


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

    def emit(self, arguments: Arguments[Gemm], config: ConfigT, chip: Chip) -> None:
        problem, pairs = repacked(arguments.problem, chip), _copies(arguments.problem, chip)
        depth = arguments.extents["k"]  # 0 becomes one column of zeros
        extents = arguments.extents | {"k": max(depth, 1) if isinstance(depth, int) else T.max(depth, 1)}
        layouts = {target.name: padded_strides(target, extents) for _, target in pairs}
        with workspace(**{f"{name}_copy": size for name, (_, size) in layouts.items()}) as pointers:
            copies = {name: Tensor(pointers[f"{name}_copy"], strides) for name, (strides, _) in layouts.items()}
            inner = Arguments(problem, extents, arguments.tensors | copies)
            _launch_copies(arguments, inner, pairs)
            super().emit(inner, config, chip)  # type: ignore[safe-super]

    def kernel_count(self, problem: Gemm, config: ConfigT) -> int:
        return 2

    def objections(self, problem: Gemm, config: ConfigT, chip: Chip) -> Iterator[str]:
        if reason := _why_not_copied(problem, chip):
            yield OutOfScope(reason)
        yield from super().objections(repacked(problem, chip), config, chip)

    def candidates(self, problem: Gemm, chip: Chip) -> Iterator[ConfigT]:
        if not _why_not_copied(problem, chip):
            yield from super().candidates(repacked(problem, chip), chip)  # type: ignore[safe-super]

    def estimate(self, problem: Gemm, config: ConfigT, chip: Chip) -> float:
        return _copy_seconds(problem, chip) + super().estimate(repacked(problem, chip), config, chip)


def _copies(problem: Gemm, chip: Chip) -> list[tuple[Matrix, Matrix]]:
    """Each matrix that is copied, as it is and as it will be."""
    pairs = zip(problem.matrices, repacked(problem, chip).matrices, strict=True)
    return [(source, target) for source, target in pairs if needs_copy(problem, source, chip)]


def _copied_elements(problem: Gemm, chip: Chip) -> dict[Matrix, int]:
    extents = problem.sample().extents
    return {source: math.prod(source.shape(extents)) for source, _ in _copies(problem, chip)}


@remembered
def _why_not_copied(problem: Gemm, chip: Chip) -> str | None:
    if problem.scaling or problem.b.format.is_weight_only or (problem.scale_depth and not problem.k):
        return "packed operands, and block scales with no fixed K, are not repacked"
    if not _copies(problem, chip):
        return "TMA reads these operands as they lie, so nothing needs repacking"
    if (size := sum(count * each.size for each, count in _copied_elements(problem, chip).items())) > MOST_COPIED_BYTES:
        return f"the copies would take {size} bytes, and the limit is {MOST_COPIED_BYTES}"
    return None


@functools.lru_cache(maxsize=64)
def _copy_seconds(problem: Gemm, chip: Chip) -> float:
    model, counts = model_of(problem, chip), _copied_elements(problem, chip)
    moved, hertz = sum(count * each.size for each, count in counts.items()), model.rates["hertz"]
    memory = 2 * moved / (chip.memory_bytes_per_second * model.rates["dram_efficiency"])
    issue = model.constants.copied_element * sum(counts.values()) / chip.sms / hertz
    return model.rates["launch_seconds"] + model.constants.copy / hertz + model.overlapped(memory, issue, 1e-9)


def _launch_copies(sources: Arguments[Gemm], targets: Arguments[Gemm], pairs: list[tuple[Matrix, Matrix]]) -> None:
    """The CTAs of one grid take the tiles of each matrix in turn."""
    cta = Cta(_THREADS, resident=4)
    address, counts = cta.allocate(_LINES * _LINE_BYTES), [_tile_counts(each, targets) for _, each in pairs]
    sizes = [math.prod(cast(each, "int64") for each in count) for count in counts]
    sources.require(sum(sizes) < 1 << 31, "The operands are too large to repack. Pass a PortableConfig.")
    with cta.launch(cast(sum(sizes), "int32")):
        cta.pdl_launch_dependents()
        cta.pdl_wait()
        for at, ((source, target), (_, down, across)) in enumerate(zip(pairs, counts, strict=True)):
            index = variable(cast(cta.index, "uint32") - cast(sum(sizes[:at]), "uint32"), "tile")
            with when(index < cast(sizes[at], "uint32")):
                down, across = cast(down, "uint32"), cast(across, "uint32")
                tile = tile_at(address, (_LINES, _LINE_BYTES // target.size), target.dtype)
                starts = {
                    "b": variable(index // (down * across), "batch", "int32"),
                    target.axes[-2]: variable(index // across % down * tile.lines, "line", "int32"),
                    target.axes[-1]: variable(index % across * tile.width, "element", "int32"),
                }
                is_turned = source.axes != target.axes
                window = _window(sources, source, starts, 1 if is_turned else sources.problem.vector(source))
                nvgpu.copy_async(window, tile.T if is_turned else tile, cta.thread, _THREADS)
                nvgpu.commit_copies()
                nvgpu.wait_for_copies()
                cta.sync()
                window = _window(targets, target, starts, 16 // target.size)
                nvgpu.copy_out(tile, replace(window, columns=tile.width), cta.thread, _THREADS)


def _tile_counts(matrix: Matrix, arguments: Arguments[Gemm]) -> tuple[Expr, Expr, Expr]:
    *batch, lines, length = matrix.shape(arguments.extents)
    return math.prod(batch), ceil_div(lines, _LINES), ceil_div(length, _LINE_BYTES // matrix.size)


def _window(arguments: Arguments[Gemm], matrix: Matrix, starts: dict[str, Expr], vector: int) -> Window:
    strides, axes = arguments.tensors[matrix.name].strides, matrix.axes[-2:]
    rows, columns = (arguments.extents[axis] - starts[axis] for axis in axes)
    return Window(arguments.address(matrix, **starts), (strides[axes[0]], strides[axes[1]]), rows, columns, vector)
