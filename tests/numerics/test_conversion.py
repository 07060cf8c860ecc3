"""Formats and conversions against exact rational numbers, ml_dtypes and the PTX ISA's special cases."""

import math
from fractions import Fraction

import numpy as np
import pytest
from support.floats import ROUNDINGS, assert_same_values, bits_of, largest_value, operand_bits, round_exactly, values

from tirx_cuda import numerics
from tirx_cuda.errors import InvalidArgumentError
from tirx_cuda.numerics import BF16, E2M1, E2M3, E3M2, E4M3, E5M2, F16, F32, F64, TF32, UE8M0, convert

WIDE = [F16, BF16, F32, F64]
NARROW = [E5M2, E4M3, E3M2, E2M3, E2M1]
INTEGERS = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64]
TO_WHOLE = {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}
EVERY_16_BITS = np.arange(1 << 16, dtype=np.uint16)


def rounded(fmt, x, rounding):
    return round_exactly(fmt, Fraction(x), rounding) if x and math.isfinite(x) else x


def around_ties(result, source):
    """Numbers of `result`, the ties between them, and the neighbours of both in `source`."""
    step = 1 << result.padding_bits
    some = np.random.default_rng(0).integers(0, result.largest // step, 40) * step
    low = np.concatenate([some, [0, result.smallest_normal - step, result.largest - step]]).astype(result.storage)
    below, above = np.array(values(result, low)), np.array(values(result, low + step))
    with np.errstate(over="ignore"):
        points = np.concatenate([above, below / 2 + above / 2, above + (above - below) / 2])
        centres = bits_of(source, np.concatenate([points, -points]))
    return np.concatenate([centres - 1, centres, centres + 1])


@pytest.mark.parametrize("source", WIDE, ids=str)
@pytest.mark.parametrize("result", [*WIDE, TF32], ids=str)
def test_float_to_float(result, source):
    a = np.concatenate([*operand_bits(source, 1, 100), around_ties(result, source)])
    for rounding in (*ROUNDINGS, "rna"):
        if (result, source, rounding) == (TF32, F32, "rna"):
            a = a[~source.is_nan(a)]  # the next test has these
        expected = [rounded(result, x, rounding) for x in values(source, a)]
        assert_same_values(result, convert(result, source, a, rounding=rounding), expected, a)


def test_rna_only_masks_a_nan():
    """As in the SASS of cvt.rna.tf32.f32, so a NaN whose payload is all in the low bits becomes an infinity."""
    a = np.array([0x7FC00000, 0xFFFFFFFF, 0x7F800001], np.uint32)
    assert convert(TF32, F32, a, rounding="rna").tolist() == [0x7FC00000, 0xFFFFE000, 0x7F800000]


@pytest.mark.parametrize("result", [F16, BF16, TF32, *NARROW], ids=str)
def test_satfinite_and_relu(result):
    a = np.concatenate([*operand_bits(F32, 1, 100), around_ties(result, F32)])
    largest = largest_value(result)
    for rounding in ("rn", "rz"):
        expected = np.clip([rounded(result, x, rounding) for x in values(F32, a)], -largest, largest)
        if result in (E3M2, E2M3, E2M1):
            expected[np.isnan(expected)] = largest
        assert_same_values(result, convert(result, F32, a, rounding=rounding, satfinite=True), expected, a)
        got = convert(result, F32, a, rounding=rounding, satfinite=True, relu=True)
        assert_same_values(result, got, np.where(expected <= 0, 0.0, expected), a)


@pytest.mark.parametrize("source", [F16, BF16], ids=str)
@pytest.mark.parametrize("result", NARROW, ids=str)
def test_every_half_converts_as_ml_dtypes_does(result, source):
    a = EVERY_16_BITS[~np.isnan(values(source, EVERY_16_BITS))]
    largest = largest_value(result)
    expected = bits_of(result, np.clip(values(source, a), -largest, largest))
    assert (convert(result, source, a, satfinite=True) == expected).all()


@pytest.mark.parametrize("source", NARROW, ids=str)
def test_narrow_formats_decode_by_their_fields(source):
    exponent_bits, mantissa_bits = int(source.name[1]), int(source.name[3])
    codes = np.arange(2 << (exponent_bits + mantissa_bits), dtype=np.uint8)

    def value(code):
        sign, rest = divmod(code, 1 << (exponent_bits + mantissa_bits))
        exponent, mantissa = divmod(rest, 1 << mantissa_bits)
        if (source is E4M3 and rest == 0x7F) or (source is E5M2 and exponent == 31):
            return math.nan if mantissa else (-1) ** sign * math.inf
        scale = 2.0 ** (max(exponent, 1) - 2 ** (exponent_bits - 1) + 1)
        return (-1) ** sign * (bool(exponent) + mantissa / 2**mantissa_bits) * scale

    assert_same_values(F16, convert(F16, source, codes), map(value, codes.tolist()), codes)


@pytest.mark.parametrize("satfinite", [False, True])
@pytest.mark.parametrize("rounding", ["rz", "rp"])
def test_ue8m0_is_the_power_of_two_at_or_around_the_magnitude(rounding, satfinite):
    def code(x):
        if math.isnan(x):
            return 0xFF
        power = math.log2(min(max(abs(x), 2.0**-127), 2.0**128))
        return min((math.floor if rounding == "rz" else math.ceil)(power) + 127, 0xFF - satfinite)

    got = convert(UE8M0, BF16, EVERY_16_BITS, rounding=rounding, satfinite=satfinite)
    assert got.tolist() == list(map(code, values(BF16, EVERY_16_BITS)))


def test_ue8m0_widens_exactly():
    expected = [2.0 ** (code - 127) for code in range(255)] + [math.nan]
    assert_same_values(BF16, convert(BF16, UE8M0, np.arange(256, dtype=np.uint8)), expected)


@pytest.mark.parametrize(
    ("result", "nan"), [(F16, 0x7FFF), (BF16, 0x7FFF), (TF32, 0x7FFFE000), (E4M3, 0x7F), (E5M2, 0x7F)], ids=str
)
def test_narrowing_gives_the_canonical_nan(result, nan):
    a = np.array([0x7F800001, 0xFFC00000, 0xFFFFFFFF], np.uint32)
    for modifiers in ({}, {"rounding": "rz"}, {"relu": True}, {"satfinite": True}):
        assert convert(result, F32, a, **modifiers).tolist() == [nan] * 3


@pytest.mark.parametrize(("result", "discarded"), [(F16, 13), (BF16, 16)], ids=str)
def test_stochastic_rounding_is_the_carry_out_of_the_discarded_bits(result, discarded):
    rng = np.random.default_rng(0)
    a = bits_of(F32, rng.uniform(0.01, 100, 2000) * rng.choice([-1, 1], 2000))
    random_bits = rng.integers(0, 1 << discarded, 2000, np.uint32)
    random_bits[:200] = (-a[:200] - np.arange(200, dtype=np.uint32) % 2) % (1 << discarded)
    expected = values(F32, (a + random_bits) >> discarded << discarded)
    assert_same_values(result, convert(result, F32, a, rounding="rs", random_bits=random_bits), expected, a)


def test_stochastic_rounding_needs_random_bits():
    with pytest.raises(InvalidArgumentError, match="'rs'"):
        convert(F16, F32, bits_of(F32, [1]), rounding="rs")


def test_ftz_acts_on_f32_only():
    assert_same_values(F64, convert(F64, F32, bits_of(F32, [-(2.0**-130)]), ftz=True), [-0.0])
    assert_same_values(F32, convert(F32, F64, bits_of(F64, [-(2.0**-130)]), ftz=True), [-0.0])
    assert_same_values(F16, convert(F16, F32, bits_of(F32, [2.0**-20]), ftz=True), [2.0**-20])
    assert_same_values(F32, convert(F32, F16, bits_of(F16, [2.0**-20]), ftz=True), [2.0**-20])
    tiny = bits_of(F32, [2.0**-130])
    assert [numerics.to_integer(np.int32, F32, tiny, rounding="rp", ftz=ftz)[0] for ftz in (False, True)] == [1, 0]


@pytest.mark.parametrize("source", WIDE, ids=str)
@pytest.mark.parametrize("dtype", INTEGERS)
def test_to_integer_rounds_and_clamps(dtype, source):
    limits = np.iinfo(dtype)
    with np.errstate(over="ignore"):
        edges = bits_of(source, [limits.min, limits.max, limits.max + 0.5, 2.5, -2.5, -0.5])
    a = np.concatenate([*operand_bits(source, 1, 100), edges - 1, edges, edges + 1])
    top_bit = -(1 << (limits.bits - 1)) if limits.min else 1 << (limits.bits - 1)
    nan = top_bit if source is F64 or limits.bits == 64 else 0
    for rounding, to_whole in TO_WHOLE.items():
        expected = [nan if x != x else to_whole(min(max(x, limits.min), limits.max)) for x in values(source, a)]
        got = numerics.to_integer(dtype, source, a, rounding=rounding)
        assert got.dtype == dtype
        assert got.tolist() == expected


@pytest.mark.parametrize("result", WIDE, ids=str)
@pytest.mark.parametrize("dtype", INTEGERS)
def test_from_integer_rounds_once(dtype, result):
    limits = np.iinfo(dtype)
    rng = np.random.default_rng(0)
    anything = rng.integers(limits.min, limits.max, 60, dtype) >> rng.integers(0, limits.bits, 60).astype(dtype)
    top = 1 << (limits.bits - 2)
    ties = [top + (top >> (result.mantissa_bits + 1)) + offset for offset in (-1, 0, 1)]
    integers = np.concatenate([anything, np.array([0, limits.min, limits.max, *ties], dtype)])
    for rounding in ROUNDINGS:
        expected = [rounded(result, n, rounding) for n in integers.tolist()]
        assert_same_values(result, numerics.from_integer(result, integers, rounding=rounding), expected, integers)


@pytest.mark.parametrize("fmt", WIDE, ids=str)
def test_round_to_integer_keeps_the_sign(fmt):
    (a,) = operand_bits(fmt, 1, 200)
    for rounding, to_whole in TO_WHOLE.items():
        expected = [math.copysign(to_whole(x), x) if math.isfinite(x) else x for x in values(fmt, a)]
        assert_same_values(fmt, numerics.round_to_integer(fmt, a, rounding=rounding), expected, a)


@pytest.mark.parametrize(
    ("fmt", "elements", "register"),
    [
        (E2M1, [0x1, 0xF], np.uint8(0xF1)),
        (E2M1, [1, 2, 3, 4], np.uint16(0x4321)),
        (E3M2, [0x3F, 0x21], np.uint16(0x213F)),
        (F16, [0x3C00, 0xC000], np.uint32(0xC000_3C00)),
        (F32, [1, 0xFFFF_FFFF], np.uint64(0xFFFF_FFFF_0000_0001)),
    ],
    ids=str,
)
def test_packing(fmt, elements, register):
    packed = numerics.pack(fmt, list(np.array(elements, fmt.storage)))
    assert (packed, packed.dtype) == (register, register.dtype)
    assert numerics.unpack(fmt, register, len(elements)) == elements


def test_decode_ignores_bits_outside_the_format():
    assert TF32.decode(np.uint32(0x3F80_1FFF)) == 1
    assert E2M1.decode(np.uint8(0xF2)) == 1
