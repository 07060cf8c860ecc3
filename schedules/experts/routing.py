"""The kernel that sorts the router's choices by expert, so that each expert's rows form one contiguous group.

It is a counting sort. Each CTA counts all the choices, and places only its own slice, so no CTA waits for another.
Within a group the order may differ between runs. No result depends on it, since each row is computed by itself.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from tvm.tirx.script import builder as T

from ...enums.llvm import AtomicBinOp
from ...enums.nvvm import MemScopeKind, NVVMMemorySpace, ReduxKind, ShflKind
from ...nvgpu import Cta
from ...nvgpu.addresses import offset_address
from ...nvgpu.packing import load_shared
from ...nvgpu.statements import Expr, all_of, assign, cast, ceil_div, nvvm, repeat_while, serial, variable, when
from .limits import MAX_EXPERTS

ENTRY_BYTES = 16
_BATCH = 4  # loads that a thread has in flight
_SHARED = NVVMMemorySpace.Shared
_ADDITION: dict[str, Any] = {"kind": AtomicBinOp.add, "scope": MemScopeKind.CTA, "space": _SHARED}


@dataclass(frozen=True)
class Routing:
    """Where the sort leaves its results. A choice's number is its place in the flattened choices.

    A table has an entry for each `span` rows of a group, in order: the expert, the group's first row, its size, and
    the number of its first entry. The entries after the last have a size of 0.
    """

    choices: Expr  # their count
    experts: int
    numbers: Expr  # int32: the choice's number, for each sorted row
    tables: Mapping[int, Expr]  # by span
    rows: Expr = None  # int32: the sorted row, for each choice. It is -1 for one that was dropped.

    @classmethod
    def within(cls, scratch: Mapping[str, Expr], choices: Expr, experts: int, spans: Iterable[int]) -> Self:
        tables = {span: scratch[f"table{span}"] for span in spans}
        return cls(choices, experts, scratch["numbers"], tables, scratch.get("rows"))


def table_entries(choices: Expr, experts: int, span: int) -> Expr:
    """Enough for any routing and for the entry that ends it."""
    return choices // span + experts + 1


def scratch_bytes(choices: Expr, experts: int, spans: Iterable[int]) -> dict[str, Expr]:
    """What a `workspace` must have for `Routing.within`."""
    count = cast(choices, "int64")
    return {f"table{span}": table_entries(count, experts, span) * ENTRY_BYTES for span in spans} | {
        "numbers": count * 4
    }


def emit_sort(routing: Routing, expert_of: Callable[[Expr, Expr], Expr], *, dependent_launch: bool) -> None:
    """`expert_of(number, inside)` loads a choice where it is `inside`. One that names no expert is dropped."""
    cta = Cta(MAX_EXPERTS)
    # For each expert, the choices before this CTA's slice, and the others. The first then become its next free row.
    counts = cta.allocate(2 * routing.experts * 4, 16)
    warp_totals = cta.allocate((1 + len(routing.tables)) * 32 * 4, 16)
    ctas = cta.persistent_clusters(ceil_div(routing.choices, cta.threads))
    share = ceil_div(routing.choices, ctas)

    with cta.launch(ctas):
        first, is_expert = variable(cta.index * share, "first"), cta.thread < routing.experts
        own_counts = [_word(counts, part * routing.experts + cta.thread) for part in range(2)]
        with when(is_expert):
            for address in own_counts:
                nvvm.store(address, [cast(0, "int32")], space=_SHARED)
        cta.sync()
        if dependent_launch:
            cta.pdl_launch_dependents()
            cta.pdl_wait()
        _count(cta, routing, expert_of, counts, first)
        cta.sync()

        before, size = variable(0, "before"), variable(0, "size")
        with when(is_expert):
            assign(before, load_shared(own_counts[0], 1, "int32")[0])
            assign(size, before + load_shared(own_counts[1], 1, "int32")[0])
        entries = [variable(ceil_div(cast(size, "uint32"), span), "entries", "int32") for span in routing.tables]
        (start, _), *places = _exclusive_scans(cta, [size, *entries], warp_totals)
        with when(is_expert):
            nvvm.store(own_counts[0], [start + before], space=_SHARED)
        for (span, table), count, (first_entry, total) in zip(routing.tables.items(), entries, places, strict=True):
            _fill(table, first_entry + cta.index, first_entry + count, ctas, [cta.thread, start, size, first_entry])
            end = table_entries(routing.choices, routing.experts, span)
            _fill(table, total + cta.index * cta.threads + cta.thread, end, ctas * cta.threads, [cast(0, "int32")] * 4)
        cta.sync()
        _place(cta, routing, expert_of, counts, first, T.min(first + share, routing.choices))


def _names_an_expert(choice: Expr, experts: int) -> Expr:
    return all_of(choice >= 0, choice < experts)


def _count(cta: Cta, routing: Routing, expert_of: Callable[[Expr, Expr], Expr], counts: Expr, first: Expr) -> None:
    for turn in serial(ceil_div(routing.choices, _BATCH * cta.threads)):
        numbers = [(turn * _BATCH + at) * cta.threads + cta.thread for at in range(_BATCH)]
        experts = [variable(expert_of(number, number < routing.choices), "expert") for number in numbers]
        for number, expert in zip(numbers, experts, strict=True):
            with when(all_of(number < routing.choices, _names_an_expert(expert, routing.experts))):
                index = cast(expert, "int32") + T.Select(number < first, 0, routing.experts)
                nvvm.atomic_reduce(_word(counts, index), [cast(1, "int32")], **_ADDITION)


def _exclusive_scans(cta: Cta, values: list[Expr], warp_totals: Expr) -> list[tuple[Expr, Expr]]:
    """For each value, its sum over the threads before this one, and over all."""
    sums = [variable(value, "sum") for value in values]
    for distance in (1, 2, 4, 8, 16):
        for each in sums:
            other = variable(nvvm.shfl_sync(each, distance, kind=ShflKind.up), "other")
            assign(each, each + T.Select(cta.lane >= distance, other, 0))
    with when(cta.lane == 31):
        for index, each in enumerate(sums):
            nvvm.store(_word(warp_totals, index * 32 + cta.warp), [each], space=_SHARED)
    cta.sync()
    results = []
    for index, (value, each) in enumerate(zip(values, sums, strict=True)):
        (of_warp,) = load_shared(_word(warp_totals, index * 32 + cta.lane), 1, "int32")
        earlier = nvvm.redux_sync(T.Select(cta.lane < cta.warp, of_warp, 0), kind=ReduxKind.ADD)
        total = nvvm.redux_sync(of_warp, kind=ReduxKind.ADD)
        results.append((variable(earlier + each - value, "start"), variable(total, "total")))
    return results


def _fill(table: Expr, start: Expr, stop: Expr, step: Expr, entry: list[Expr]) -> None:
    index = variable(start, "entry")
    with repeat_while(index < stop):
        nvvm.store(offset_address(table, index * ENTRY_BYTES), entry)
        assign(index, index + step)


def _place(
    cta: Cta, routing: Routing, expert_of: Callable[[Expr, Expr], Expr], next_rows: Expr, first: Expr, end: Expr
) -> None:
    number = variable(first + cta.thread, "number")
    with repeat_while(number < end):
        expert, row = variable(expert_of(number, True), "expert"), variable(-1, "row")
        with when(_names_an_expert(expert, routing.experts)):
            assign(row, nvvm.atomic(_word(next_rows, expert), cast(1, "int32"), **_ADDITION))
            nvvm.store(offset_address(routing.numbers, cast(row, "int64") * 4), [number])
        if routing.rows is not None:
            nvvm.store(offset_address(routing.rows, cast(number, "int64") * 4), [row])
        assign(number, number + cta.threads)


def _word(address: Expr, index: Expr) -> Expr:
    return address + cast(index, "uint32") * 4
