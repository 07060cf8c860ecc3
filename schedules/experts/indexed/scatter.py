"""The parts with which a routed GEMM writes each row to the place of its choice, and not to its sorted one."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ....nvgpu import Cta, Window
from ....nvgpu.statements import Expr
from ...core.arguments import Arguments
from ...core.operand import Operand
from ...core.template import ConfigT
from ...gemm.problem import Gemm
from ...gemm.stores import StagedStore
from ...gemm.tile_schedulers import Rasterization, StaticScheduler, WorkTile
from ..routed import RoutedTemplate
from ..scheduler import RoutedScheduler, routed


@dataclass(frozen=True, kw_only=True)
class _ScatteredWindow(Window):
    place_of: Callable[[Expr], Expr]  # a row

    def address_of(self, row: Expr, column: Expr, size: int) -> Expr:
        return super().address_of(self.place_of(row), column, size)


class _ScatteredTile(WorkTile):
    def window(self, arguments: Arguments[Gemm], operand: Operand, k: Expr = 0) -> Window:
        fields = vars(super().window(arguments, operand, k)) | {"address": arguments.address(operand, n=self.column)}
        return _ScatteredWindow(**fields, place_of=lambda row: routed(arguments).number_of(self.row + row))


class _ScatteringScheduler(RoutedScheduler):
    def tiles(self, *, whole_warp: bool = True, is_producer: bool = False) -> Iterator[WorkTile]:
        return (_ScatteredTile(**vars(work)) for work in super().tiles(whole_warp=whole_warp, is_producer=is_producer))


class _StoreByThreads(StagedStore):
    def __init__(self, cta: Cta, arguments: Arguments[Gemm], warps: int, columns: int, *, tma: bool) -> None:
        super().__init__(cta, arguments, warps, columns, tma=False)


class Scattering(RoutedTemplate[ConfigT]):
    store = _StoreByThreads

    def static_scheduler(self, cta: Cta, raster: Rasterization, *, persistent: bool = True) -> StaticScheduler:
        return _ScatteringScheduler(cta, raster, persistent=persistent)
