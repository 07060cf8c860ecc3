"""Floating point in rational numbers, from the formats' definitions, and operands that find rounding faults."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np

ROUNDINGS = ("rn", "rz", "rm", "rp")


def values(fmt, bits):
    """Python floats, as NumPy and ml_dtypes read the bits."""
    with np.errstate(all="ignore"):
        return np.asarray(bits, fmt.storage).view(fmt.dtype).astype(np.float64).tolist()


def bits_of(fmt, numbers):
    """The bits of numbers that the format holds exactly."""
    return np.asarray(numbers, np.float64).astype(fmt.dtype).view(fmt.storage)


def round_exactly(fmt, exact, rounding):
    """A nonzero fraction, rounded by IEEE 754 to a Python float. Overflow gives an infinity in every format."""
    info = ml_dtypes.finfo(fmt.dtype)
    digits = 10 if fmt.name == "tf32" else info.nmant
    magnitude, sign = abs(exact), -1.0 if exact < 0 else 1.0
    exponent = magnitude.numerator.bit_length() - magnitude.denominator.bit_length()
    exponent -= magnitude < Fraction(2) ** exponent
    unit = Fraction(2) ** (max(exponent, info.minexp) - digits)
    inward = rounding == "rz" or rounding == ("rp" if exact < 0 else "rm")
    places = magnitude / unit
    whole = {"rn": round(places), "rna": math.floor(places + Fraction(1, 2))}.get(rounding)
    if whole is None:
        whole = math.floor(places) if inward else math.ceil(places)
    largest = largest_value(fmt)
    if whole * unit > largest:
        return sign * (largest if inward else math.inf)
    return sign * float(whole * unit)


def largest_value(fmt):
    return (2 - 2.0**-10) * 2.0**127 if fmt.name == "tf32" else float(ml_dtypes.finfo(fmt.dtype).max)


def special_bits(fmt):
    """Zeros, the ends of the subnormal and normal ranges, numbers around 1, infinities and NaNs, of both signs."""
    info = ml_dtypes.finfo(fmt.dtype)
    tiny, normal, eps = float(info.smallest_subnormal), float(info.smallest_normal), float(info.eps)
    numbers = [0, tiny, normal - tiny, normal, 0.5, 1 - eps / 2, 1, 1 + eps, 1.5, 3, float(info.max), math.inf]
    positive = bits_of(fmt, numbers)
    positive = np.concatenate([positive, positive[-1:] + 1, bits_of(fmt, [math.nan]) + 5])
    return np.concatenate([positive, positive | (1 << (8 * positive.itemsize - 1))])


def random_bits(fmt, rng, count):
    """A third each: any bits, numbers of like size, and those with few digits, whose results are often ties."""
    anything = rng.integers(0, 1 << (8 * fmt.storage.itemsize), count, fmt.storage)
    digits = ml_dtypes.finfo(fmt.dtype).nmant
    alike = bits_of(fmt, np.ldexp(rng.uniform(-2, 2, count), rng.integers(-4, 4, count)))
    short = alike >> (digits // 2) << (digits // 2)
    return np.choose(rng.integers(0, 3, count), [anything, alike, short])


def operand_bits(fmt, arity, count, seed=0):
    """`arity` arrays: up to `count` mixes of special values, then `count` random lanes."""
    rng = np.random.default_rng(seed)
    grid = np.stack(np.meshgrid(*[special_bits(fmt)] * arity)).reshape(arity, -1)
    grid = grid[:, rng.permutation(grid.shape[1])[:count]]
    return [np.concatenate([special, random_bits(fmt, rng, count)]) for special in grid]


def assert_same_values(fmt, got, expected, *operands):
    """Equal to the last bit and in the sign of zero. Any NaN matches any other."""
    assert got.dtype == fmt.storage
    for lane, (left, right) in enumerate(zip(values(fmt, got), expected, strict=True)):
        assert left.hex() == float(right).hex(), [hex(operand[lane]) for operand in operands]
