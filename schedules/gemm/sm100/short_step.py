"""4-bit operands beside wider ones, where K ends halfway through a stage, as gpt-oss's 2880 does.

TMA pads them only in whole lines of 128, from a tensor whose rows are whole lines. So the last stage comes from a
second tensor map, which starts half a line later. That stage ends where K does, and the MMAs read its second half.
"""

from dataclasses import replace
from typing import Any

from tvm.tirx.script import builder as T

from ....nvgpu import Cta, Tile
from ....nvgpu.statements import Expr, cast, if_else
from ...core.arguments import Arguments, shifted_pointer
from ...formats.block_scaled import FLOAT4, PADDED_DEPTH
from ..loaders import TmaLoader
from ..operands import Matrix
from ..problem import Gemm
from ..tile_schedulers import WorkTile

_HALF = PADDED_DEPTH // 2


def has_short_step(problem: Gemm) -> bool:
    padded, k = {each.format.name for each in problem.matrices if each.is_padded}, problem.k or 0
    return padded == {FLOAT4} and k % PADDED_DEPTH == _HALF and k > PADDED_DEPTH


def read_tile(problem: Gemm, loader: TmaLoader, stage: Expr, step: Expr) -> Tile:
    """The tile of a step, from where its K begins."""
    tile = loader.tile(stage)
    if not (isinstance(loader, ShortStepLoader) and loader.matrix.is_padded):
        return tile
    skipped = T.Select(step == (problem.k or 0) // PADDED_DEPTH, _HALF // 16, 0)
    return replace(tile, address=tile.address + cast(skipped, "uint32") * 16)


class ShortStepLoader(TmaLoader):
    def __init__(self, cta: Cta, arguments: Arguments[Gemm], matrix: Matrix, *sizes: int, **options: Any) -> None:
        self._whole = (arguments.problem.k or 0) - _HALF
        whole_lines = replace(arguments, extents=arguments.extents | {"k": self._whole})
        super().__init__(cta, whole_lines if matrix.is_padded else arguments, matrix, *sizes, **options)
        if matrix.is_padded:
            tensor = arguments.tensors[matrix.name]
            later = replace(tensor, value=shifted_pointer(f"{matrix.name}_end", tensor.value, _HALF // 2))
            shifted = replace(whole_lines, tensors=arguments.tensors | {matrix.name: later})
            self._maps = self._map, shifted.tensor_map(cta, self.matrix, self.stored_tile(0).shape)

    def load(self, stage: Expr, barrier: Expr, work: WorkTile, k: Expr) -> None:
        def load_from(index: int) -> None:
            self._map = self._maps[index]
            TmaLoader.load(self, stage, barrier, work, k - index * PADDED_DEPTH)
            self._map = self._maps[0]

        if self.matrix.is_padded:
            if_else(k == self._whole, lambda: load_from(1), lambda: load_from(0))
        else:
            super().load(stage, barrier, work, k)
