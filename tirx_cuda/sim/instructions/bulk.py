"""Bulk copies and reductions, plain and through tensor maps (TMA), and st.async."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ... import numerics
from ..accesses import contiguous, window_at
from ..asynchronous import Groups, Issue, Queue, Stamp
from ..decoding import Decoder, Pointer, instruction
from ..errors import AddressError, PTXError, TrapError
from ..lanes import TYPE_BITS, Array, Lanes, dtype_of
from ..memory import Span
from ..ordering import COMPLETION, Clock
from ..program import Reader, Run
from ..syntax import Address
from ..tensor_map import TENSOR_MAP_BYTES, Tensor, decode_tensor, swizzled
from ..threads import Warp
from .loads import REDUCTIONS, reduction
from .mbarrier import mbarrier_in, owner, signal


class _Stores:
    """A warp's copies that complete in bulk groups. Their reads have an agent of their own, for `.read` waits."""

    def __init__(self, warp: Warp) -> None:
        self.queue = Queue(warp.machine)
        self.reader = warp.machine.new_agent(COMPLETION)
        self.groups = Groups()


class _Transfer(NamedTuple):
    """One lane's copy."""

    fetch: Callable[[Issue, Stamp], Array]  # the rows of the destination
    destination: Span
    element: str | None = None  # of a reduction


def _deliver(issue: Issue, transfer: _Transfer, span: Span, stamp: Stamp, rows: Array, reducer: str | None) -> None:
    if reducer and transfer.element:
        dtype, function = dtype_of(transfer.element), reduction(reducer, transfer.element, span.window.space)
        rows = function(span.read().view(dtype), rows.view(dtype)).view(np.uint8)
    issue.write(span, stamp, rows, "gpu" if reducer else None)


def _issue_to_shared(
    warp: Warp,
    transfer: _Transfer,
    barrier_address: int,
    mask: int | None,
    reducer: str | None,
    async_proxy: bool = True,
) -> None:
    """Starts a copy that counts its bytes on an mbarrier of each CTA that it writes to."""
    clock: Clock = warp.release()
    issue, span, ctas = Issue(warp.cta, warp.site(), clock, async_proxy), transfer.destination, warp.cta.cluster.ctas
    home = window_at(warp, "shared::cluster", barrier_address)
    if mask is None and home is not span.window:
        raise AddressError(f"The copy goes to {span.window.name}, but its mbarrier is in {home.name}.")
    if mask is not None and not 0 < mask < 1 << len(ctas):
        raise TrapError(f"The multicast mask is {mask:#b}, but the cluster has {len(ctas)} CTAs.")

    def start(target: Span) -> None:
        cta = owner(target.window)
        barrier = mbarrier_in(cta, barrier_address - home.origin, clock)

        def land(_: Stamp) -> None:
            _deliver(issue, transfer, target, barrier.stamp, transfer.fetch(issue, barrier.stamp), reducer)
            signal(cta, barrier, clock, expected_bytes=-len(target.offsets) * target.size)

        Queue(warp.machine).push(issue.site, land)

    for window in [span.window] if mask is None else [cta.shared for cta in ctas if mask >> cta.rank & 1]:
        start(span._replace(window=window))


def _issue_to_global(warp: Warp, transfer: _Transfer, reducer: str | None) -> None:
    stores, issue = warp.unit(_Stores), Issue(warp.cta, warp.site(), warp.release())

    def land(stamp: Stamp) -> None:
        _deliver(
            issue, transfer, transfer.destination, stamp, transfer.fetch(issue, (stores.reader, stamp[1])), reducer
        )

    stores.queue.push(issue.site, land)


def _completion(d: Decoder, reducer: str | None, describe: Callable[[Warp, int], _Transfer]) -> Run:
    """Decodes how a copy completes. `describe` gives the copy of one lane."""
    if d.need("bulk_group", "mbarrier::complete_tx::bytes") == "bulk_group":

        def store(warp: Warp, lanes: Lanes) -> None:
            for lane in lanes.ids.tolist():
                _issue_to_global(warp, describe(warp, lane), reducer)

        return store
    barrier = d.pointer("shared::cluster")
    read_mask = d.source("b16") if d.flag("multicast::cluster") else None

    def load(warp: Warp, lanes: Lanes) -> None:
        for lane in lanes.ids.tolist():
            mask = read_mask(warp.registers).item(lane) if read_mask else None
            _issue_to_shared(warp, describe(warp, lane), barrier.read(warp.registers).item(lane), mask, reducer)

    return load


def _reducer(d: Decoder) -> str | None:
    d.ignore_cache_hints()
    d.flag("noftz")
    return d.need(*REDUCTIONS) if "reduce" in d.name else None


@instruction("cp.async.bulk", "cp.reduce.async.bulk")
def plain_copy(d: Decoder) -> Run:
    reducer = _reducer(d)
    element = d.type() if reducer else None
    target, source, read_size = d.pointer(d.space()), d.pointer(d.space()), d.source("u32")

    def describe(warp: Warp, lane: int) -> _Transfer:
        size = read_size(warp.registers).item(lane)
        if size % 16:
            raise TrapError(f"A bulk copy moves a multiple of 16 bytes, but got {size}.")
        to, origin = (
            contiguous(warp, each.space, each.read(warp.registers).item(lane), size) for each in (target, source)
        )
        return _Transfer(lambda issue, stamp: issue.read(origin, stamp), to, element)

    return _completion(d, reducer, describe)


def _tensor_at(warp: Warp, address: int) -> Tensor:
    if address % 64:
        raise AddressError("Misaligned: the address of a tensor map must be a multiple of 64.")
    window = window_at(warp, "generic", address)
    start = address - window.origin
    return decode_tensor(window.memory.data[start : start + TENSOR_MAP_BYTES].tobytes().ljust(TENSOR_MAP_BYTES))


def _tensor_operand(d: Decoder) -> tuple[Pointer, list[Reader]]:
    operand, rank = d.next(), int(d.need("1d", "2d", "3d", "4d", "5d")[0])
    if not isinstance(operand, Address) or len(operand.coordinates) != rank:
        raise PTXError(f"it needs `[tensor map, {{coordinates}}]` with {rank} coordinates")
    return d.pointer("generic", operand), [d.source("s32", coordinate) for coordinate in operand.coordinates]


@instruction("cp.async.bulk.tensor", "cp.reduce.async.bulk.tensor")
def tensor_copy(d: Decoder) -> Run:
    reducer, _, (to_space, from_space) = _reducer(d), d.flag("tile"), (d.space(), d.space())
    if loads := to_space != "global":
        shared, (tensor_map, coordinates) = d.pointer(to_space), _tensor_operand(d)
    else:
        (tensor_map, coordinates), shared = _tensor_operand(d), d.pointer(from_space)

    def describe(warp: Warp, lane: int) -> _Transfer:
        registers = warp.registers
        tensor, address = _tensor_at(warp, tensor_map.read(registers).item(lane)), shared.read(registers).item(lane)
        corner = [read(registers).item(lane) for read in coordinates]
        if not loads and min(corner) < 0:
            raise AddressError(f"Out of bounds: a tensor store cannot start at the negative coordinates {corner}.")
        if address % 128:
            raise AddressError("Misaligned: the shared address of a tensor copy must be a multiple of 128.")
        box, window = tensor.box_at(corner), window_at(warp, shared.space, address)
        size = len(box.inside) * box.unit
        tile = window.span(swizzled(np.arange(address, address + size, 16), tensor.swizzle_bytes), 16)
        array = window_at(warp, "global", tensor.address)
        part = array.span(box.addresses, box.unit) if len(box.addresses) else Span(array, box.addresses, box.unit)
        part.check_gaps()
        if loads:
            return _Transfer(lambda issue, stamp: _fill(tensor, box.inside, issue.read(part, stamp)), tile)
        return _Transfer(
            lambda issue, stamp: issue.read(tile, stamp).reshape(-1, box.unit).compress(box.inside, axis=0),
            part, tensor.element.replace("tf32", "f32"),
        )  # fmt: skip

    return _completion(d, reducer, describe)


def _fill(tensor: Tensor, inside: Array, rows: Array) -> Array:
    """A whole box in rows of 16 bytes, from the pieces of it that lie in the tensor."""
    if len(rows) < len(inside):
        box = np.zeros((len(inside), rows.shape[1]), np.uint8)
        if tensor.fills_nan:
            fmt = numerics.FORMATS[tensor.element]
            box.view(fmt.storage)[:] = fmt.nan
        box[inside] = rows
        rows = box
    if tensor.element == "tf32":
        rows = numerics.convert(numerics.TF32, numerics.F32, rows.view(np.uint32)).view(np.uint8)
    return rows.reshape(-1, 16)


@instruction("st.async", "red.async")
def store_async(d: Decoder) -> Run:
    d.take("weak", "relaxed")
    d.flag("cluster")
    d.need("mbarrier::complete_tx::bytes")
    reducer = d.need(*REDUCTIONS) if d.name == "red.async" else None
    space, count, element = d.space(), int((d.take("v2", "v4") or "v1")[1]), d.type()
    target, read, barrier = d.pointer(space), d.sources(element, count), d.pointer(space)
    size = count * TYPE_BITS[element] // 8

    def start(warp: Warp, address: int, row: Array, barrier_address: int) -> None:
        transfer = _Transfer(lambda issue, stamp: row, contiguous(warp, target.space, address, size, size), element)
        _issue_to_shared(warp, transfer, barrier_address, None, reducer, async_proxy=False)

    def run(warp: Warp, lanes: Lanes) -> None:
        addresses, barriers = target.read(warp.registers), barrier.read(warp.registers)
        rows = read(warp.registers).T.copy().view(np.uint8)
        for lane in lanes.ids.tolist():
            start(warp, addresses.item(lane), rows[lane : lane + 1], barriers.item(lane))

    return run


@instruction("cp.async.bulk.commit_group")
def commit(d: Decoder) -> Run:
    def run(warp: Warp, lanes: Lanes) -> None:
        stores = warp.unit(_Stores)
        stores.groups.commit(lanes.bits, stores.queue.issued)

    return run


@instruction("cp.async.bulk.wait_group")
def wait(d: Decoder) -> Run:
    only_reads, pending = d.flag("read"), d.immediate(range(1 << 16))

    def run(warp: Warp, lanes: Lanes) -> None:
        stores = warp.unit(_Stores)
        count = stores.groups.covered(lanes.bits, pending)
        stores.queue.land(count)
        warp.acquire({stores.reader: count} if only_reads else {stores.reader: count, stores.queue.agent: count})

    return run
