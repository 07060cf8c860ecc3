"""Tensor maps: the driver's rules for them, their 128 bytes, and the boxes that they describe."""

import math
import operator
import struct
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ..errors import InvalidArgumentError
from .errors import AddressError, UnsupportedError
from .lanes import TYPE_BITS, Array

TENSOR_MAP_BYTES = 128
# By CUtensorMapDataType.
_ELEMENTS = ("u8", "u16", "u32", "s32", "u64", "s64", "f16", "f32", "f64", "bf16", "f32", "tf32", "tf32")
# The driver has no signed or floating-point types of 8 bits, and no int16: those move as unsigned.
_ELEMENT_TYPES: dict[str | int, str] = {
    "uint8": "u8", "int8": "u8", "float8_e4m3fn": "u8", "float8_e5m2": "u8", "float8_e8m0fnu": "u8",
    "uint16": "u16", "int16": "u16", "uint32": "u32", "int32": "s32", "uint64": "u64", "int64": "s64",
    "float16": "f16", "bfloat16": "bf16", "float32": "f32", "float64": "f64", "tfloat32": "tf32",
}  # fmt: skip
_ELEMENT_TYPES.update(enumerate(_ELEMENTS))
_SWIZZLE_BYTES = (0, 32, 64, 128)
_MAGIC = b"tensormp"
# The chip's layout is not public, so this one is the simulator's own.
_FORMAT = struct.Struct("<8sQ4s3B5Q4Q5H5B")


@dataclass(frozen=True, eq=False)
class TensorMap:
    """The arguments of `cuTensorMapEncodeTiled`.

    Attributes:
        array: Its first element is the base address, and its extent bounds the accesses.
        dtype: The name of the element type, such as "bfloat16", or a `CUtensorMapDataType`.
        dims: The extents of the tensor, innermost first.
        strides: In bytes, for each dimension but the innermost.
        box: The extents of one copy, innermost first.
        element_strides: The step along each dimension. The default is 1.
        interleave: A `CUtensorMapInterleave`.
        swizzle: A `CUtensorMapSwizzle`: 0 for none, and 1, 2 and 3 for 32, 64 and 128 bytes.
        oob_fill: A `CUtensorMapFloatOOBfill`: 0 for zeros, 1 for NaN.
    """

    array: Array
    _: KW_ONLY
    dtype: str | int
    dims: Sequence[int]
    strides: Sequence[int]
    box: Sequence[int]
    element_strides: Sequence[int] | None = None
    interleave: int = 0
    swizzle: int = 0
    oob_fill: int = 0

    def __post_init__(self) -> None:
        _require(isinstance(self.array, np.ndarray), "array", type(self.array), "a NumPy array")
        _require(self.dtype in _ELEMENT_TYPES, "dtype", self.dtype, f"one of {', '.join(map(str, _ELEMENT_TYPES))}")
        rank, element = len(self.dims), _ELEMENT_TYPES[self.dtype]
        _require(1 <= rank <= 5, "rank", rank, "from 1 to 5")
        _require(self.array.ctypes.data % 16 == 0, "address", hex(self.array.ctypes.data), "a multiple of 16")
        _require_each("dims", self.dims, rank, range(1, 2**32 + 1), "from 1 to 2^32")
        _require_each("strides", self.strides, rank - 1, range(0, 2**40, 16), "multiples of 16 below 2^40")
        _require_each("box", self.box, rank, range(1, 257), "from 1 to 256")
        _require_each("element_strides", self._steps(), rank, range(1, 9), "from 1 to 8")
        _require(self.interleave in range(3), "interleave", self.interleave, "0, 1 or 2")
        _require(self.swizzle in range(7), "swizzle", self.swizzle, "from 0 to 6")
        _require(self.oob_fill in range(1 + ("f" in element)), "oob_fill", self.oob_fill, "0, or 1 for floats")
        if self.interleave or self.swizzle >= len(_SWIZZLE_BYTES):
            raise UnsupportedError("The simulator models tensor maps with `interleave` 0 and `swizzle` 0 to 3 only.")
        row, span = self.box[0] * TYPE_BITS[element] // 8, _SWIZZLE_BYTES[self.swizzle]
        _require(row % 16 == 0, "innermost box extent", f"{row} bytes", "a multiple of 16 bytes")
        _require(row <= (span or row), "innermost box extent", f"{row} bytes", f"at most the swizzle's {span} bytes")

    def _steps(self) -> Sequence[int]:
        return [1] * len(self.dims) if self.element_strides is None else self.element_strides

    def encode(self, address: int) -> bytes:
        """The map's bytes in the simulator, where the array lies at `address`."""
        lists = ((self.dims, 5), (self.strides, 4), (self.box, 5), (self._steps(), 5))
        padded = [value for values, length in lists for value in (*values, *[0] * length)[:length]]
        element = _ELEMENT_TYPES[self.dtype].encode()
        packed = _FORMAT.pack(_MAGIC, address, element, len(self.dims), self.swizzle, self.oob_fill, *padded)
        return packed.ljust(TENSOR_MAP_BYTES, b"\0")


def _require(holds: bool, name: str, value: object, rule: str) -> None:
    if not holds:
        raise InvalidArgumentError(f"The {name} of a tensor map must be {rule}, but got {value}.")


def _require_each(name: str, values: Sequence[int], count: int, allowed: range, rule: str) -> None:
    integers = all(isinstance(value, int | np.integer) for value in values)
    _require(integers and len(values) == count, name, list(values), f"{count} integers")
    _require(all(operator.index(value) in allowed for value in values), name, list(values), rule)


def swizzled(addresses: Array, span: int) -> Array:
    """Where shared-memory addresses go when 16-byte units are swizzled within `span` bytes (0: not at all)."""
    return addresses ^ (addresses >> 3 & span - 16) if span else addresses


class Box(NamedTuple):
    """One copy, in pieces of `unit` bytes, in the order that they have in shared memory before the swizzle."""

    unit: int
    inside: Array  # whether each piece lies in the tensor
    addresses: Array  # of those that do


class Tensor(NamedTuple):
    """A tensor map as an instruction finds it in memory."""

    address: int
    element: str
    swizzle_bytes: int
    fills_nan: bool
    dims: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    steps: tuple[int, ...]

    def box_at(self, corner: Sequence[int]) -> Box:
        size = TYPE_BITS[self.element] // 8
        start, row, width = corner[0] * size, self.box[0] * size, self.dims[0] * size
        if len(corner) != len(self.dims):
            raise AddressError(f"The copy gives {len(corner)} coordinates, but its tensor map has {len(self.dims)}.")
        if start % 16:
            raise AddressError(f"Misaligned: the box starts {start} bytes into a row, which is no multiple of 16.")
        if row < self.swizzle_bytes:
            raise UnsupportedError(
                f"The simulator does not model a box whose rows ({row} bytes) are shorter than its swizzle "
                f"({self.swizzle_bytes} bytes)."
            )
        unit = math.gcd(16, width) if start < width < start + row else 16
        offsets = np.arange(start, start + row, unit)
        inside = (offsets >= 0) & (offsets < width)
        for axis in range(1, len(corner)):
            index = np.arange(corner[axis], corner[axis] + self.box[axis], self.steps[axis])[:, None]
            offsets = (index * self.strides[axis - 1] + offsets).ravel()
            inside = ((index >= 0) & (index < self.dims[axis]) & inside).ravel()
        return Box(unit, inside, offsets[inside] + self.address)


@lru_cache(maxsize=256)
def decode_tensor(data: bytes) -> Tensor:
    magic, address, element, rank, swizzle, fill, *lists = _FORMAT.unpack_from(data)
    if magic != _MAGIC:
        raise AddressError("The address of the tensor map holds no tensor map. Pass a `sim.TensorMap` there.")
    dims, strides, box, steps = (tuple(lists[first : first + rank]) for first in (0, 5, 9, 14))
    name = element.rstrip(b"\0").decode()
    return Tensor(address, name, _SWIZZLE_BYTES[swizzle], bool(fill), dims, strides[:-1], box, steps)
