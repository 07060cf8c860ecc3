"""What the matrix instructions share: element types, register fragments and layouts in shared memory."""

from functools import cache, lru_cache

import numpy as np

from .. import numerics
from .lanes import Array
from .tensor_map import swizzled

ELEMENT_BITS = {
    "f64": 64, "tf32": 32, "f16": 16, "bf16": 16, "e4m3": 8, "e5m2": 8, "s8": 8, "u8": 8, "s4": 4, "u4": 4, "b1": 1,
}  # fmt: skip
ACCUMULATORS = {"f16": np.dtype("f2"), "f32": np.dtype("f4"), "f64": np.dtype("f8"), "s32": np.dtype("i4")}


def element_values(element: str, data: Array) -> Array:
    """The float64 values of the elements in each row of contiguous bytes."""
    if element == "f64":
        return data.view(np.float64)
    if element == "tf32":
        return numerics.TF32.decode(data.view(np.uint32))
    codes = data.view(np.uint16 if ELEMENT_BITS[element] == 16 else np.uint8)
    return _value_table(element).take(codes, axis=0).reshape(*data.shape[:-1], -1)


@cache
def _value_table(element: str) -> Array:
    """For each byte, or each 16 bits, the values that it holds."""
    bits = ELEMENT_BITS[element]
    if fmt := numerics.FORMATS.get(element):
        return fmt.decode(np.arange(1 << bits).astype(fmt.storage))
    codes = np.arange(256)[:, None] >> np.arange(0, 8, bits) & (1 << bits) - 1
    return (codes - (codes >> bits - 1 << bits) * (element[0] == "s")).astype(np.float64)


def accumulate(product: Array, addend: Array | None, accumulator: str, *, satfinite: bool = False) -> Array:
    """Adds to a float64 product, which it overwrites, and rounds once."""
    if addend is not None:
        product += addend
    if accumulator == "s32":
        product = (np.clip(product, -(2**31), 2**31 - 1) if satfinite else product).astype(np.int64)
    return product.astype(ACCUMULATORS[accumulator])


def fragment_rows(registers: Array, row_groups: int) -> Array:
    """The matrix of words that a warp's registers hold, given one row of 32 lanes for each register.

    Lane 4g + t has word t of row g. Registers go down the groups of 8 rows first, then along the rows.
    """
    rows = registers.reshape(-1, row_groups, 8, 4).transpose(1, 2, 0, 3)
    return np.ascontiguousarray(rows).reshape(8 * row_groups, -1)


def accumulator_matrix(registers: Array, rows: int, accumulator: str) -> Array:
    """As `fragment_rows`, where a word is two elements, in one register or in two."""
    if accumulator == "f16":
        return fragment_rows(registers, rows // 8).view(np.float16)
    pairs = registers.reshape(-1, rows // 8, 2, 8, 4).transpose(1, 3, 0, 4, 2)
    return np.ascontiguousarray(pairs).reshape(rows, -1).view(ACCUMULATORS[accumulator])


def accumulator_registers(matrix: Array) -> Array:
    """The inverse of `accumulator_matrix`."""
    words = matrix.view(f"u{max(matrix.itemsize, 4)}")
    pairs = words.reshape(len(matrix) // 8, 8, matrix.shape[1] // 8, 4, -1).transpose(2, 0, 4, 1, 3)
    return np.ascontiguousarray(pairs).reshape(-1, 32)


@lru_cache(maxsize=1024)
def canonical_units(
    start: int, leading: int, stride: int, swizzle: int, base_offset: int, major: str, lines: int, units: int
) -> Array:
    """The addresses of the 16-byte units of a matrix in one of PTX's canonical layouts, line by line.

    A line is what is contiguous: a row of K if `major` is "K", and else all of M or N at one k.
    `leading` and `stride` are the descriptor's byte offsets, and `swizzle` is in bytes, or 0.
    """
    line, unit, pitch = np.arange(lines)[:, None], np.arange(units), swizzle or 16
    if major == "K":
        offsets = line % 8 * pitch + line // 8 * stride + unit * (16 if swizzle else leading)
    else:
        along, across = (leading, stride) if swizzle else (stride, leading)
        offsets = line % 8 * pitch + line // 8 * across + unit * 16 % pitch + unit * 16 // pitch * along
    shift = base_offset << 7
    return swizzled(start + offsets.ravel() - shift, swizzle) + shift
