"""The parts with which a batched GEMM sums over a stretch of K that only the GPU knows.

Both operands must be zero past the stretch's end, since what lies there may be NaN. For TMA, K becomes two axes with
one stride: where a window starts, and the row within it. A box that sticks out of its window is padded with zeros.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any
from typing import cast as as_type

from tvm.tirx.script import builder as T

from ....nvgpu import Cta, TensorMap, Window
from ....nvgpu.packing import load_global
from ....nvgpu.statements import Expr, assign, cast, ceil_div, repeat_while, serial, variable
from ...core.arguments import Arguments
from ...core.operand import Operand
from ...gemm.loaders import TmaLoader
from ...gemm.problem import Gemm
from ...gemm.tile_schedulers import StaticScheduler, WorkTile


@dataclass(frozen=True, kw_only=True)
class RaggedArguments(Arguments[Gemm]):
    """Those of a batch of [K, M] and [K, N], with `group_sizes`. Contiguous groups have no stride for the batch."""

    is_masked: bool
    window: Expr  # its rows, which make a step. With at most half of K, one fits on some side of any step.

    def tensor_map(self, cta: Cta, operand: Operand, box: tuple[int, int], **options: Any) -> TensorMap:
        if operand.is_output:
            return super().tensor_map(cta, operand, box, **options)
        tensor, (batch, k, length) = self.tensors[operand.name], operand.shape(self.extents)
        shape = [batch, k - self.window + 1, self.window, length][not self.is_masked :]
        strides = [tensor.strides["b"], tensor.strides["k"], tensor.strides["k"], 1][not self.is_masked :]
        return TensorMap(cta, tensor.value, operand.dtype, shape, strides, box, name=f"{operand.name}_map", **options)


@dataclass(frozen=True)
class RaggedTile(WorkTile):
    first_k: Expr
    k_end: Expr

    def window(self, arguments: Arguments[Gemm], operand: Operand, k: Expr = 0) -> Window:
        ending = replace(arguments, extents=arguments.extents | {"k": self.k_end})
        return super().window(ending, operand, self.first_k + k)


class RaggedScheduler(StaticScheduler):
    """Each group has all the tiles of its matrix. An empty one takes a step too, which gives its zeros."""

    def tiles(self, *, whole_warp: bool = True, is_producer: bool = False) -> Iterator[WorkTile]:
        raster, arguments = self.raster, as_type(RaggedArguments, self.raster.arguments)
        extents, tiles = arguments.extents, raster.count_in(arguments.extents["m"])
        step_rows = raster.depth if arguments.window is None else arguments.window
        index, start = variable(self._first, "tile", "uint32"), variable(0, "group_start")
        for group in serial(extents["b"]):
            (size,) = load_global(arguments.address(arguments.problem.group_sizes, b=group), 1, "int32")
            rows = variable(T.max(0, T.min(size, extents["k"] - start)), "group_rows")
            with repeat_while(index < tiles):
                steps = ceil_div(cast(T.max(rows, 1), "uint32"), cast(step_rows, "uint32"))
                work = raster.tile_in(group, 0, extents["m"], index, self.cta.rank)
                fields = vars(work) | {"steps": variable(steps, "steps", "int32")}
                yield RaggedTile(**fields, first_k=start, k_end=start + rows)
                assign(index, index + cast(self._stride, "uint32"))
            assign(index, index - tiles)
            if not arguments.is_masked:
                assign(start, start + rows)


class RaggedLoader(TmaLoader):
    def __init__(self, cta: Cta, arguments: Arguments[Gemm], *others: Any, **options: Any) -> None:
        super().__init__(cta, arguments, *others, **options)
        self._arguments = as_type(RaggedArguments, arguments)

    def _origin(self, work: WorkTile, k: Expr, first_line: Expr) -> list[Expr]:
        """The window starts with the step's rows, or near the end of K it ends with them. A and B shift alike."""
        arguments, tile, depth = self._arguments, as_type(RaggedTile, work), self.tiles[0].lines
        first = tile.first_k + k // depth * arguments.window
        count, last_window = T.min(tile.k_end - first, arguments.window), arguments.extents["k"] - arguments.window
        start = T.Select(first <= last_window, first, first + count - arguments.window)
        row = T.Select(first <= last_window, count - depth, arguments.window - count)
        batch, *inside = super()._origin(work, row, first_line)
        return [batch, start, *inside][not arguments.is_masked :]
