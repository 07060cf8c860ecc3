"""A grouped GEMM's tiles, looked up in the sort's table."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import cast as as_type

from ...nvgpu.addresses import offset_address
from ...nvgpu.packing import load_global
from ...nvgpu.statements import Expr, assign, cast, minimum, repeat_while, variable
from ..core.arguments import Arguments
from ..gemm.problem import Gemm
from ..gemm.tile_schedulers import StaticScheduler, WorkTile
from .routing import ENTRY_BYTES, Routing, table_entries


@dataclass(frozen=True, kw_only=True)
class RoutedArguments(Arguments[Gemm]):
    """Those of a `Gemm` whose contiguous groups are a routing's."""

    routing: Routing
    row_of_a: Callable[[Expr], Expr]  # where A is gathered: from a choice's number to its row, both uint32

    def number_of(self, sorted_row: Expr, inside: Expr = True) -> Expr:
        """Loads the number of that row's choice."""
        return load_global(offset_address(self.routing.numbers, cast(sorted_row, "int64") * 4), 1, "uint32", inside)[0]


def routed(arguments: Arguments[Gemm]) -> RoutedArguments:
    """The parts of a GEMM pass the arguments on as they came."""
    return as_type(RoutedArguments, arguments)


class RoutedScheduler(StaticScheduler):
    """`GroupedScheduler` walks through all groups. This takes one load for each tile, however many there are."""

    def tiles(self, *, whole_warp: bool = True, is_producer: bool = False) -> Iterator[WorkTile]:
        raster, routing = self.raster, routed(self.raster.arguments).routing
        span, across = raster.tile[0] * raster.cluster[0], raster.count_in(1)
        last = cast(table_entries(routing.choices, routing.experts, span) - 1, "uint32")

        def look_up(index: Expr) -> list[Expr]:
            address = offset_address(routing.tables[span], minimum(index // across, last) * ENTRY_BYTES)
            return load_global(address, 4, "int32")

        index = variable(self._first, "tile", "uint32")
        entry = expert, start, size, first_entry = [variable(word, "entry") for word in look_up(index)]
        with repeat_while(size > 0):
            inside = variable(index - cast(first_entry, "uint32") * across, "inside")
            assign(index, index + cast(self._stride, "uint32"))
            following = look_up(index)  # its latency hides under this tile
            yield raster.tile_in(expert, start, size, inside, self.cta.rank)
            for word, value in zip(entry, following, strict=True):
                assign(word, value)
