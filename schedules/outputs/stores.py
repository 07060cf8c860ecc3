"""The store of a `MultiOutputGemm`: it takes a warp's results a piece at a time, and makes every output of each."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ...nvgpu import Cta, Fragment
from ...nvgpu.statements import Expr, assign, unrolled
from ..core.arguments import Arguments
from ..gemm.fused_epilogue import FusedEpilogue
from ..gemm.problem import Gemm
from ..gemm.stores import StagedStore, StagingBuffers, buffer_bytes
from ..gemm.tile_schedulers import WorkTile
from .operands import MultiOutputOperands
from .output import Output
from .quantizing import quantized
from .reducing import RowParts


def least_columns(problem: MultiOutputOperands) -> int:
    """What a warp's columns must be a multiple of."""
    return max(max(32, each.block) if each.block else 16 for _, each in problem.named_outputs)


def piece_columns(problem: MultiOutputOperands, columns: int) -> int:
    """How many of them are in work at a time."""
    return math.gcd(columns, max(64, least_columns(problem)))


class OutputStores:
    """It stands in for a `StagedStore`, and has one for each output. They share their buffers."""

    def __init__(
        self, outer: Arguments[MultiOutputOperands], starts: Mapping[str, Expr], epilogue: type[FusedEpilogue],
        cta: Cta, arguments: Arguments[Gemm], warps: int, columns: int, *, tma: bool,
    ) -> None:  # fmt: skip
        """`starts` has the workspace of each reduction. From `cta` on, these are a `StagedStore`'s arguments."""
        self._problem, self._arguments, self._starts, self._epilogue = outer.problem, arguments, starts, epilogue
        self._width = piece_columns(outer.problem, columns)
        self._buffers = StagingBuffers(cta, warps, buffer_bytes(arguments.problem, columns), count=1 + tma, tma=tma)
        self._stores = {
            name: StagedStore(
                cta, self._as_stored(name, each), warps, self._width // each.per_stored, tma=tma, buffers=self._buffers
            )
            for name, each in outer.problem.named_outputs
            if not each.reduce
        }

    def start(self) -> None:
        self._buffers.start()

    def finish(self) -> None:
        self._buffers.wait(pending=0)

    def store(self, fragment: Fragment, work: WorkTile) -> None:
        for block in range(fragment.blocks):
            for column in range(0, fragment.columns, self._width):
                piece, own = _piece(fragment, block, column, self._width), work.moved(columns=column)
                for name, output in self._problem.named_outputs:
                    self._store_output(name, output, piece, own)

    def _store_output(self, name: str, output: Output, values: Fragment, work: WorkTile) -> None:
        arguments, problem = self._arguments, self._problem
        values = self._epilogue(self._like_gemm(epilogue=output.epilogue), work).fragment([values])
        if output.reduce:
            RowParts(arguments, self._width).write(self._starts[name], values, work, output.reduce)
            return
        if scales := problem.scales_of(name, output):
            values = quantized(values, work, output, arguments, scales, output.tensor_scale(name, scales.axes))
        if (count := output.per_stored) > 1:
            work = replace(work, column=work.column // count, column_end=work.column_end // count)
        self._stores[name].store(values, work)

    def _like_gemm(self, **fields: Any) -> Arguments[Gemm]:
        """Those of a plain product of the same shape, which is all that the GEMM's parts need to know."""
        gemm = self._problem.gemm
        kept = ("m", "n", "k", "batch", "a_layout", "b_layout", "grouping", "strided", "out_alignment", "out_dtype")
        return replace(self._arguments, problem=Gemm(**{name: getattr(gemm, name) for name in kept} | fields))

    def _as_stored(self, name: str, output: Output) -> Arguments[Gemm]:
        columns = (self._problem.gemm.n or 0) // output.per_stored
        plain = self._like_gemm(n=columns, out_dtype=self._problem.values_of(name, output).dtype)
        return replace(plain, extents=plain.extents | {"n": columns}, tensors={"out": plain.tensors[name]})


def _piece(fragment: Fragment, block: int, column: int, width: int) -> Fragment:
    first_row = fragment.first_row + block * fragment.block_stride
    piece = Fragment(None, 1, width, fragment.lane, first_row, 16).like("float32", "piece")
    for group in unrolled(piece.groups):
        for half in range(2):
            for at in range(2):
                assign(piece[0, group, half, at], fragment[block, column // 8 + group, half, at])
    return piece
