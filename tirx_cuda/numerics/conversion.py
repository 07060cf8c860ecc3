"""cvt, wherever its source or its result is floating point."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .formats import BF16, F16, F32, F64, TF32, Bits, Format, Values, quietly
from .rounding import apply_modifiers, check_rounding, encode, encode_inexact, two_sum, with_chip_nans

_TO_WHOLE = {"rn": np.rint, "rz": np.trunc, "rm": np.floor, "rp": np.ceil}

# The casts that NumPy and ml_dtypes round correctly to nearest, as (result, source).
_HOST_CASTS = {(F16, F32), (BF16, F32), (F32, F16)}
# Here the chip keeps what fits of a NaN's sign and payload, as the host does.
_PAYLOAD_CASTS = {(F64, F32), (F32, F64), (F32, BF16)}


@quietly
def convert(
    result: Format,
    source: Format,
    a: Bits,
    *,
    rounding: str = "rn",
    ftz: bool = False,
    sat: bool = False,
    satfinite: bool = False,
    relu: bool = False,
    random_bits: Bits | None = None,
) -> Bits:
    """From one format to another. `encode` describes `rounding` and `satfinite`.

    `ftz` acts on an f32 source and an f32 result only. `random_bits` are this element's, for rounding rs: the low 13
    count for an f16 result, and the low 16 for the others.
    """
    if ftz and source is F32:
        a = source.flush(a)
    plain = rounding == "rn" and not satfinite and random_bits is None
    if plain and (result, source) in _HOST_CASTS:
        bits = with_chip_nans(result, source.view(a).astype(result.dtype))
    elif plain and (result, source) in _PAYLOAD_CASTS:
        bits = source.view(a).astype(result.dtype).view(result.storage)
    else:
        noise = None if random_bits is None else _noise(result, random_bits)
        bits = encode(result, source.decode(a), rounding=rounding, satfinite=satfinite, noise=noise)
        if (result, source) in _PAYLOAD_CASTS:
            bits = np.where(source.is_nan(a), convert(result, source, a), bits)
        elif rounding == "rna" and (result, source) == (TF32, F32):  # the chip only masks a NaN
            bits = np.where(source.is_nan(a), a & (result.sign_mask | result.magnitude_mask), bits)
    return apply_modifiers(result, bits, ftz and result is F32, sat, relu)


def _noise(result: Format, random_bits: Bits) -> Values:
    span = 1 << min(16, F32.mantissa_bits - result.mantissa_bits)
    return (random_bits.astype(np.uint32) % span) / np.float64(span)


def _whole(fmt: Format, a: Bits, rounding: str, ftz: bool) -> Values:
    check_rounding(rounding)
    return np.asarray(_TO_WHOLE[rounding](fmt.decode(fmt.flush(a) if ftz else a)))


@quietly
def round_to_integer(fmt: Format, a: Bits, *, rounding: str = "rn", ftz: bool = False, sat: bool = False) -> Bits:
    """To a whole number of the same format: rn is PTX's .rni, and so on."""
    whole = _whole(fmt, a, rounding, ftz)
    return apply_modifiers(fmt, whole.view(np.uint64) if fmt is F64 else encode(fmt, whole), False, sat, False)


@quietly
def to_integer(dtype: Any, source: Format, a: Bits, *, rounding: str, ftz: bool = False) -> NDArray[Any]:
    """To a NumPy integer type, clamped to its range.

    NaN gives 0. But if the source or the result has 64 bits, it gives the integer with only the top bit set.
    """
    limits = np.iinfo(dtype)
    whole = _whole(source, a, rounding, ftz)
    # The largest 64-bit integers are not float64 numbers, but the ones after them are.
    too_large = whole >= float(limits.max + 1)
    integers = np.where(too_large, limits.max, np.fmax(whole, limits.min).astype(dtype))
    top_bit = limits.min or limits.max // 2 + 1
    return np.where(np.isnan(whole), top_bit if 64 in (source.width, limits.bits) else 0, integers)


@quietly
def from_integer(result: Format, integers: NDArray[Any], *, rounding: str = "rn", sat: bool = False) -> Bits:
    """From integers, whose NumPy type gives their width and whether they are signed."""
    if integers.dtype.itemsize < 8:
        bits = encode(result, integers, rounding=rounding)
    else:
        low = integers & 0xFFFF_FFFF
        nearest, rest = two_sum((integers - low).astype(np.float64), low.astype(np.float64))
        bits = encode_inexact(result, nearest, rest, rounding)
    return apply_modifiers(result, bits, False, sat, False)
