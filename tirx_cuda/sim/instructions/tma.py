"""Copies through tensor maps, and the instructions that edit those maps."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ... import numerics
from ..checks.ordering import SCOPES
from ..decode.decoding import Decoder, Pointer, instruction
from ..errors import AddressError, PTXError, TrapError, UnsupportedError
from ..lanes import Array, Lanes
from ..machine.accesses import contiguous, load, store, window_at
from ..machine.asynchronous import Issue
from ..machine.memory import Span
from ..machine.state import Stamp
from ..machine.threads import Warp
from ..ptx.program import Reader, Run
from ..ptx.syntax import Address
from ..tensor_map import FIELDS, MAGIC, TENSOR_MAP_BYTES, Box, Swizzle, Tensor, decode_tensor
from .bulk import Transfer, completion, reducer_of
from .floating import OOB_NAN


def _map_span(warp: Warp, space: str, address: int) -> Span:
    if address % 64:
        raise AddressError("Misaligned: the address of a tensor map must be a multiple of 64.")
    return contiguous(warp, space, address, TENSOR_MAP_BYTES)


def _tensor_operand(d: Decoder, four_rows: bool) -> tuple[Pointer, list[Reader]]:
    operand, count = d.next(), int(d.need("1d", "2d", "3d", "4d", "5d")[0]) + 3 * four_rows
    if not isinstance(operand, Address) or len(operand.coordinates) != count:
        raise PTXError(f"it needs `[tensor map, {{coordinates}}]` with {count} coordinates")
    return d.pointer("generic", operand), [d.source("s32", coordinate) for coordinate in operand.coordinates]


@lru_cache(maxsize=256)
def _tile_units(swizzle: Swizzle, start: int, size: int) -> tuple[Array, int, int]:
    units = swizzle.apply(np.arange(start, start + size, 16))
    return units, int(units.min()), int(units.max())


def _four_rows(tensor: Tensor, corner: list[int]) -> Box:
    if tensor.box[1:] != (1,):
        raise TrapError(f"A gather or scatter needs a box of one row, but the tensor map has {list(tensor.box)}.")
    units, insides, addresses = zip(*(tensor.box_at([corner[0], row]) for row in corner[1:]), strict=True)
    return Box(units[0], np.concatenate(insides), np.concatenate(addresses))


class CopyOperands(NamedTuple):
    """Those of a tensor copy, up to the way in which it completes."""

    loads: bool
    mode: str
    reducer: str | None
    shared: Pointer
    tensor_map: Pointer
    coordinates: list[Reader]
    read_tap: Reader | None

    def tensor(self, warp: Warp, lane: int) -> Tensor:
        span = _map_span(warp, "generic", self.tensor_map.read(warp.registers).item(lane))
        return decode_tensor(load(warp, span, None).tobytes())


def copy_operands(d: Decoder) -> CopyOperands:
    reducer, (to_space, from_space) = reducer_of(d), (d.space(), d.space())
    if d.match("im2col::w.*"):
        raise UnsupportedError("the simulator does not model the wide im2col modes")
    mode = d.take("tile", "tile::gather4", "tile::scatter4", "im2col", "im2col_no_offs") or "tile"
    four_rows = mode.endswith("4")
    if loads := to_space != "global":
        shared, (tensor_map, coordinates) = d.pointer(to_space), _tensor_operand(d, four_rows)
    else:
        (tensor_map, coordinates), shared = _tensor_operand(d, four_rows), d.pointer(from_space)
    if mode == "im2col" and len(d.operands) > 1:  # the offsets come after the mbarrier
        d.operands.insert(0, d.operands.pop(1))
    read_tap = d.sources("u16", len(coordinates) - 2) if mode == "im2col" else None
    return CopyOperands(loads, mode, reducer, shared, tensor_map, coordinates, read_tap)


@instruction("cp.async.bulk.tensor", "cp.reduce.async.bulk.tensor")
def tensor_copy(d: Decoder) -> Run:
    loads, mode, reducer, shared, _, coordinates, read_tap = operands = copy_operands(d)
    four_rows, im2col = mode.endswith("4"), mode.startswith("im2col")

    def describe(warp: Warp, lane: int) -> Transfer:
        registers = warp.registers
        tensor, address = operands.tensor(warp, lane), shared.read(registers).item(lane)
        tensor = tensor if loads else tensor.as_stored()
        corner = [read(registers).item(lane) for read in coordinates]
        if not loads and min(corner) < 0:
            raise AddressError(f"Out of bounds: a tensor store cannot start at the negative coordinates {corner}.")
        if address % 128:
            raise AddressError("Misaligned: the shared address of a tensor copy must be a multiple of 128.")
        if im2col:
            box = tensor.column_at(corner, read_tap(registers)[:, lane].tolist() if read_tap else [0] * 3)
        else:
            box = _four_rows(tensor, corner) if four_rows else tensor.box_at(corner)
        size = len(box.inside) * box.unit
        home, array = window_at(warp, shared.space, address), window_at(warp, "global", tensor.address)
        units, low, high = _tile_units(tensor.swizzle, address - home.origin, size * 16 // tensor.payload)
        tile = home.aligned_span(units, 16, low, high)
        part = array.span(box.addresses, box.unit) if len(box.addresses) else Span(array, box.addresses, box.unit)
        part.check_gaps()

        def to_shared(issue: Issue, stamp: Stamp) -> Array:
            return _to_shared(tensor, box.inside, issue.read(part, stamp))

        def to_global(issue: Issue, stamp: Stamp) -> Array:
            return _to_global(tensor, issue.read(tile, stamp)).reshape(-1, box.unit).compress(box.inside, axis=0)

        if loads:
            return Transfer(to_shared, tile._replace(swizzle=tensor.swizzle), size)
        return Transfer(to_global, part, size, reducer, tensor.element.replace("tf32", "f32"))

    return completion(d, describe)


def _to_shared(tensor: Tensor, inside: Array, rows: Array) -> Array:
    """A whole box in rows of 16 bytes, from the pieces of it that lie in the tensor."""
    if tensor.element == "tf32":
        rows = numerics.convert(numerics.TF32, numerics.F32, rows.view(np.uint32)).view(np.uint8)
    if len(rows) < len(inside):
        filler = np.full(len(inside) * rows.shape[1] // 2, OOB_NAN * tensor.fills_nan, np.uint16)
        box = filler.view(np.uint8).reshape(len(inside), -1)
        box[inside] = rows
        rows = box
    if tensor.payload < 16:
        return np.pad(rows.reshape(-1, tensor.payload), ((0, 0), (0, 16 - tensor.payload)), constant_values=0xFF)
    return rows.reshape(-1, 16)


def _to_global(tensor: Tensor, rows: Array) -> Array:
    if tensor.element == "b4x16_p64":
        raise TrapError("A tensor store does not take padded 4-bit elements.")
    if tensor.element == "b6x16_p32":  # on the way out, each element has a byte to itself
        return np.packbits(np.unpackbits(rows.reshape(-1, 1), axis=1, count=6, bitorder="little"), bitorder="little")
    return rows


@instruction("tensormap.replace")
def replace_field(d: Decoder) -> Run:
    d.need("tile")
    d.need("b1024")
    name, pointer = d.need(*FIELDS.names or ()), d.pointer(d.space())
    index = d.immediate(range(5)) if FIELDS[name].shape else ...
    read = d.source(d.type(("b32", "b64")))

    def run(warp: Warp, lanes: Lanes) -> None:
        for lane in lanes.ids.tolist():
            span = _map_span(warp, pointer.space, pointer.read(warp.registers).item(lane))
            rows = load(warp, span, None)
            record = rows.ravel().view(FIELDS)
            record["magic"], record[name][:, index] = MAGIC, read(warp.registers)[lane : lane + 1]
            store(warp, span, None, rows)

    return run


@instruction("tensormap.cp_fenceproxy")
def publish(d: Decoder) -> Run:
    d.aligned()
    d.need("tensormap::generic")
    d.need("release")
    d.need(*SCOPES)
    target, source, _ = d.pointer(d.space()), d.pointer(d.space()), d.immediate((TENSOR_MAP_BYTES,))

    def run(warp: Warp, lanes: Lanes) -> None:
        to, origin = (_map_span(warp, each.space, each.read(warp.registers).item(0)) for each in (target, source))
        store(warp, to, None, load(warp, origin, None))

    return run
