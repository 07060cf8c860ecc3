"""Hopper's MMA with a 2:4 sparse A."""

from collections.abc import Sequence

from ...enums.nvvm import MMALayout, WGMMATypes
from ..statements import Expr, assign, nvvm, registers
from ..tiles import Tile, size_of
from .wgmma import _TYPES, STEP_BYTES, Accumulator


class SparseAccumulator(Accumulator):
    def multiply_sparse(
        self, kept: Tile, dtype: str, metadata: Sequence[Sequence[Expr]], b: Tile, *, accumulate: Expr = True
    ) -> None:
        """As `multiply`. `kept` has the bytes of A's values, and `metadata` a word for each block and step."""
        sums, depth, steps = self._fragment, 2 * STEP_BYTES // size_of(dtype), len(metadata[0])
        held = registers(sums.blocks * steps, "uint32", "metadata")
        for at, word in enumerate(word for block in metadata for word in block):
            assign(held[at], word)
        nvvm.wgmma_fence(held)
        for step in range(steps):
            for block in range(sums.blocks):
                nvvm.wgmma(
                    [sums.values[block * sums.columns // 2 + at] for at in range(sums.columns // 2)],
                    [kept.rows(64 * block, 64).columns(step * STEP_BYTES, STEP_BYTES).descriptor()],
                    b.rows(step * depth, depth).T.descriptor(),
                    accumulate if step == 0 else True,
                    held[block * steps + step],
                    a_type=_TYPES[dtype],
                    b_type=_TYPES[b.dtype],
                    d_type=WGMMATypes.s32 if sums.dtype == "int32" else WGMMATypes.f32,
                    b_layout=MMALayout.col if b.transposed else MMALayout.row,
                )
        nvvm.wgmma_commit_group()
