"""The portable GEMM for a `WeightFormat`, such as int4: with groups, and on chips other than Hopper.

The weights stay the MMA's B. Every 32 of K are summed apart and scaled in float32, so no weight is rounded.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, cast

from .... import nvgpu
from ....backend.chips import Chip
from ....nvgpu import Fragment, Vector
from ....nvgpu.packing import load_global
from ....nvgpu.statements import Expr, all_of, assign, variable
from ...core.template import OutOfScope
from ...formats.weight_only import WeightFormat
from ..loaders import CpAsyncLoader
from ..problem import Gemm
from ..tile_schedulers import WorkTile
from .portable import PortableConfig, PortableTemplate, _warp_origin, _warp_shape

_RUN = 32  # of K: the smallest group
_DEPTH = 128


@dataclass(frozen=True, kw_only=True)
class PortableWeightOnlyConfig(PortableConfig):
    tile_m: int = 16
    tile_n: int = 64
    tile_k: int | None = _DEPTH
    warps_m: int = 1
    warps_n: int = 4


class WeightLoader(CpAsyncLoader):
    """For B it counts K in bytes, and also loads each thread's scales, a step ahead."""

    def load(self, stage: Expr, barrier: Expr, work: WorkTile, k: Expr) -> None:
        if not self.matrix.format.is_packed:
            super().load(stage, barrier, work, k)
            return
        count, arguments = self.matrix.block("k"), self._arguments
        in_bytes = replace(arguments, extents=arguments.extents | {"k": arguments.extents["k"] // count})
        window = work.window(in_bytes, self.matrix, k // count)
        nvgpu.copy_async(window, self.tile(stage), self.cta.thread, self.cta.threads)

    def start_scales(self, work: WorkTile, layout: Fragment) -> None:
        """For the columns of that fragment, which begins at `work`."""
        scale, self._work, self._k = self.matrix.block_scale, work, variable(0, "k")
        self._span = min(_DEPTH, scale.block("k")) if scale else _DEPTH
        places = itertools.product(range(0, _DEPTH, self._span), range(layout.groups), range(2)) if scale else ()
        self._columns = {(k, group, at): layout.column(group) + at for k, group, at in places}
        self._next = {key: variable(0.0, "scale", "float32") for key in self._columns}
        self._fetch()

    def scales(self) -> dict[tuple[int, int, int], Expr]:
        """Those of the next step, by each run's K, the group of columns and the place in the pair."""
        held = {key: variable(each, "factor") for key, each in self._next.items()}
        assign(self._k, self._k + _DEPTH)
        self._fetch()
        runs = range(0, self._span, _RUN)
        return {(k + run, group, at): each for (k, group, at), each in held.items() for run in runs}

    def _fetch(self) -> None:
        """Those of the padding do not exist, and count as zero."""
        scale, work = cast(Any, self.matrix.block_scale), self._work
        for key, column in self._columns.items():
            k = self._k + key[0]
            place = {"n": (work.column + column) // scale.block("n"), "k": k // scale.block("k")}
            address = self._arguments.address(scale, b=work.batch, **place)
            inside = all_of(work.has("n", column), k < self._arguments.extents["k"])
            assign(self._next[key], load_global(address, 1, scale.dtype, inside)[0])


class PortableWeightOnlyTemplate(PortableTemplate):
    config_type = PortableWeightOnlyConfig
    async_loader = WeightLoader

    def mainloop(
        self, problem: Gemm, config: PortableConfig, loaders: list[CpAsyncLoader], work: WorkTile, sums: list[Fragment]
    ) -> None:
        for loader in cast(list[WeightLoader], loaders[1:]):
            loader.start_scales(work.moved(*_warp_origin(loader.cta, config)), sums[0])
        super().mainloop(problem, config, loaders, work, sums)

    def multiply(
        self, problem: Gemm, config: PortableConfig, loaders: list[CpAsyncLoader], stage: Expr, sums: list[Fragment]
    ) -> None:
        (a, *weights), format = cast(list[WeightLoader], loaders), cast(WeightFormat, problem.b.format)
        (first_row, first_column), lane = _warp_origin(a.cta, config), a.cta.lane
        scales = [each.scales() for each in weights]
        for k in range(0, _DEPTH, _RUN):
            rows = [
                [nvgpu.ldmatrix(a.tile(stage), lane, first_row + 16 * block, k + at, operand="a") for at in (0, 16)]
                for block in range(sums[0].blocks)
            ]
            for (b, total, factors), group in itertools.product(
                zip(weights, sums, scales, strict=True), range(0, sums[0].groups, 2)
            ):
                # Two groups of 8 columns have the registers of an A's upper and lower rows.
                decoded = format.registers(b.tile(stage), first_column + 8 * group, lane, k, _RUN, problem.dtype)
                steps = [[variable(word, "weights") for word in step] for step in decoded]
                for side, block in itertools.product(range(2), range(total.blocks)):
                    run = Vector([variable(0.0, "run", "float32") for _ in range(4)], (2, 2), "float32")
                    for left, words in zip(rows[block], steps, strict=True):
                        nvgpu.mma_sync(left, Vector(words[side::2], (2, 2), problem.dtype), run, out=run)
                    for half, at in itertools.product(range(2), range(2)):
                        target = total[block, group + side, half, at]
                        assign(target, target + run[half, at] * factors.get((k, group + side, at), 1.0))

    def objections(self, problem: Gemm, config: PortableConfig, chip: Chip) -> Iterator[str]:
        if not _is_in_scope(problem, chip):
            yield OutOfScope("it is for int4 and the like with a fixed K, and on Hopper only with groups")
        yield from (each for each in super().objections(problem, config, chip) if not isinstance(each, OutOfScope))
        if config.tile_k != _DEPTH or config.warps_m * config.warps_n > 4:
            yield f"tile_k must be {_DEPTH}, and there may be 4 warps at most"
        rows, columns = _warp_shape(config)
        if (columns := columns * len(problem.weights)) > 32 or rows * columns > 1024:
            yield f"a warp has {rows} x {columns} sums, but its registers hold 64 x 16 or 32 x 32"

    def candidates(self, problem: Gemm, chip: Chip) -> Iterator[PortableConfig]:
        for tile_m, tile_n in itertools.product((16, 32, 64), (64, 128)) if _is_in_scope(problem, chip) else ():
            yield self.config_type(tile_m=tile_m, tile_n=tile_n, stages=4, dependent_launch=chip.has_pdl)


def _is_in_scope(problem: Gemm, chip: Chip) -> bool:
    is_hoppers = chip.has_wgmma and not problem.grouping
    return isinstance(problem.b.format, WeightFormat) and bool(problem.k) and not is_hoppers
