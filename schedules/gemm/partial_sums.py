"""The reduction of split-K: adding up a tile over the CTAs of a cluster, through their shared memory."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from ...enums.nvvm import NVVMMemorySpace
from ...nvgpu import Cta, Fragment
from ...nvgpu.packing import load_shared, pack
from ...nvgpu.statements import Expr, assign, cast, minimum, nvvm, repeat_while, unrolled, variable, when
from ..core.arguments import Arguments
from .fused_epilogue import FusedEpilogue
from .problem import Gemm
from .tile_schedulers import WorkTile

_MOST_PADDING = 8


def partial_bytes(problem: Gemm, tile: tuple[int, int]) -> int:
    return len(problem.weights) * tile[0] * (tile[1] + _MOST_PADDING) * 4


@dataclass(frozen=True)
class PartialSums:
    """Each CTA's sums, row-major at `address`. With `swap`, fragments hold their transpose."""

    cta: Cta
    arguments: Arguments[Gemm]
    tile: tuple[int, int]
    address: Expr
    swap: bool
    epilogue: type[FusedEpilogue] = FusedEpilogue

    def write(self, sums: Sequence[Fragment], first_row: Expr, first_column: Expr = 0) -> None:
        for product, fragment in enumerate(sums):
            for block in range(fragment.blocks):
                for group in unrolled(fragment.groups):
                    for half in range(2):
                        row, column = first_row + fragment.row(block, half), first_column + fragment.column(group)
                        pair = [fragment[block, group, half, at] for at in range(2)]
                        targets = (
                            [(column + at, row, [pair[at]]) for at in range(2)] if self.swap else [(row, column, pair)]
                        )
                        for m, n, values in targets:
                            nvvm.store(self._address_of(product, m, n), values, space=NVVMMemorySpace.Shared)

    def add_and_store(self, work: WorkTile) -> None:
        """All threads of the cluster share this work, after a `cta.sync_shared()`."""
        cta, problem = self.cta, self.arguments.problem
        width = min(4, problem.vector(problem.out))
        per_row, epilogue = self.tile[1] // width, self.epilogue(self.arguments, work)
        item = variable(cta.rank * cta.threads + cta.thread, "item", "uint32")
        with repeat_while(item < cast(minimum(self.tile[0], work.row_end - work.row) * per_row, "uint32")):
            row, column = variable(item // per_row, "m", "int32"), variable(item % per_row * width, "n", "int32")
            with when(work.has("n", column)):
                sums = [
                    self._total(self._address_of(product, row, column), width)
                    for product in range(len(problem.weights))
                ]
                address = self.arguments.address(problem.out, b=work.batch, m=work.row + row, n=work.column + column)
                nvvm.store(address, pack(epilogue.row(sums, row, column), problem.out_dtype))
            assign(item, item + cta.cluster * cta.threads)

    def _total(self, address: Expr, width: int) -> list[Expr]:
        dtype = self.arguments.problem.sum_dtype
        if self.cta.cluster == 1:
            return load_shared(address, width, dtype)
        parts = [
            load_shared(nvvm.mapa(address, rank), width, dtype, NVVMMemorySpace.SharedCluster)
            for rank in range(self.cta.cluster)
        ]
        return [variable(functools.reduce(operator.add, values), "total") for values in zip(*parts, strict=True)]

    def _address_of(self, product: int, row: Expr, column: Expr) -> Expr:
        pitch = self.tile[1] + (4 if self.swap else _MOST_PADDING)  # so that a warp's writes meet no bank twice
        return self.address + cast(((product * self.tile[0] + row) * pitch + column) * 4, "uint32")
