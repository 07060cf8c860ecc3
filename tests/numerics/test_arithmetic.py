"""Arithmetic against exact rational numbers."""

import math
import operator
from fractions import Fraction

import numpy as np
import pytest
from support.floats import ROUNDINGS, assert_same_values, bits_of, operand_bits, round_exactly, values

from tirx_cuda import numerics
from tirx_cuda.errors import InvalidArgumentError
from tirx_cuda.numerics import BF16, F16, F32, F64

FORMATS = [F16, BF16, F32, F64]
EXACT = {
    "add": (2, operator.add),
    "sub": (2, operator.sub),
    "mul": (2, operator.mul),
    "div": (2, operator.truediv),
    "rcp": (1, lambda a: 1 / a),
    "fma": (3, lambda a, b, c: a * b + c),
}


def expected_result(name, fmt, rounding, operands):
    function = EXACT[name][1]
    if all(map(math.isfinite, operands)) and not (name in ("div", "rcp") and operands[-1] == 0):
        exact = function(*map(Fraction, operands))
        if exact:
            return round_exactly(fmt, exact, rounding)
    # What is left depends only on signs, zeros, infinities and NaNs.
    classes = [np.float64(math.copysign(1, x) if x and math.isfinite(x) else x) for x in operands]
    with np.errstate(all="ignore"):
        result = function(*classes)
    if result == 0 and rounding == "rm" and name in ("add", "sub", "fma"):
        first = classes[0] * classes[1] if name == "fma" else classes[0]
        second = -classes[-1] if name == "sub" else classes[-1]
        return -0.0 if np.signbit(first) or np.signbit(second) else 0.0
    return result


def check(name, fmt, rounding, operands):
    lanes = zip(*[values(fmt, operand) for operand in operands], strict=True)
    expected = [expected_result(name, fmt, rounding, lane) for lane in lanes]
    assert_same_values(fmt, getattr(numerics, name)(fmt, *operands, rounding=rounding), expected, *operands)


@pytest.mark.parametrize("fmt", FORMATS, ids=str)
@pytest.mark.parametrize("name", EXACT)
def test_result_is_the_exact_one_rounded_once(name, fmt):
    for seed, rounding in enumerate(ROUNDINGS):
        check(name, fmt, rounding, operand_bits(fmt, EXACT[name][0], 784, seed))


@pytest.mark.parametrize("fmt", FORMATS, ids=str)
def test_fma_keeps_the_digits_that_cancellation_exposes(fmt):
    a, b = operand_bits(fmt, 2, 100)
    for rounding in ROUNDINGS:
        check("fma", fmt, rounding, [a, b, numerics.neg(fmt, numerics.mul(fmt, a, b))])


@pytest.mark.parametrize(
    "operands",
    [
        (1 + 2.0**-12, 1 + 2.0**-12, 2.0**-100),
        (1 + 2.0**-23, 2.0**-24 - 2.0**-47, 1 + 2.0**-23),
        (2.0**-75 + 2.0**-98, 2.0**-75 - 2.0**-98, 2.0**-127 + 2.0**-149),
        (2.0**52 + 2.0**29, 2.0**51 - 2.0**28, (2 - 2.0**-23) * 2.0**127),
    ],
    ids=["above a tie", "below a tie", "subnormal", "just short of overflow"],
)
def test_f32_fma_is_not_rounded_twice(operands):
    a, b, c = operands
    with np.errstate(over="ignore"):
        assert np.float32(a * b + c) != expected_result("fma", F32, "rn", operands)
    check("fma", F32, "rn", [bits_of(F32, [x]) for x in operands])


def test_f32_fma_on_ordinary_warps():
    # A whole array takes the short way only if no lane is a tie or a NaN.
    for warp in np.random.default_rng(0).normal(size=(20, 3, 32)):
        check("fma", F32, "rn", list(bits_of(F32, warp)))


@pytest.mark.parametrize("fmt", FORMATS, ids=str)
@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_sqrt(fmt, rounding):
    def root(x):
        if not 0 < x < math.inf:
            return math.nan if x < 0 else x
        scaled = int(Fraction(x) * 4**700)
        whole = math.isqrt(scaled)
        return round_exactly(fmt, Fraction(2 * whole + (whole * whole < scaled), 2**701), rounding)

    (a,) = operand_bits(fmt, 1, 300)
    assert_same_values(fmt, numerics.sqrt(fmt, a, rounding=rounding), map(root, values(fmt, a)), a)


@pytest.mark.parametrize(("fmt", "nan"), [(F16, 0x7FFF), (BF16, 0x7FFF), (F32, 0x7FFFFFFF)], ids=str)
@pytest.mark.parametrize("name", EXACT)
def test_every_narrow_nan_is_canonical(name, fmt, nan):
    operands = operand_bits(fmt, EXACT[name][0], 500)
    for rounding in ROUNDINGS:
        result = getattr(numerics, name)(fmt, *operands, rounding=rounding)
        assert set(result[np.isnan(values(fmt, result))].tolist()) == {nan}


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_f64_keeps_nan_payloads(rounding):
    a = np.array([0x7FF0_0000_0000_0123, 0x3FF0 << 48, 0x7FF0 << 48], np.uint64)
    b = np.array([0x3FF0 << 48, 0xFFF8_0000_0000_0456, 0x7FF0 << 48], np.uint64)
    expected = [0x7FF8_0000_0000_0123, 0xFFF8_0000_0000_0456, 0xFFF8 << 48]
    assert numerics.sub(F64, a, b, rounding=rounding).tolist() == expected


@pytest.mark.parametrize(("fmt", "normal"), [(F16, 2.0**-14), (F32, 2.0**-126)], ids=str)
def test_ftz_flushes_operands_and_results_and_keeps_signs(fmt, normal):
    a, b = bits_of(fmt, [normal / 2, -normal / 2, normal, -normal, normal]), bits_of(fmt, [8, 8, 0.5, 0.5, 1])
    assert_same_values(fmt, numerics.mul(fmt, a, b, ftz=True), [0.0, -0.0, 0.0, -0.0, normal])
    assert_same_values(fmt, numerics.neg(fmt, a, ftz=True), [-0.0, 0.0, -normal, normal, -normal])
    assert_same_values(fmt, numerics.absolute(fmt, a, ftz=True), [0.0, 0.0, normal, normal, normal])


@pytest.mark.parametrize("fmt", [F16, BF16, F32], ids=str)
def test_sat_and_relu(fmt):
    a = bits_of(fmt, [-math.inf, -2, -0.0, 0.25, 1, 3, math.inf, math.nan])
    one, zero = bits_of(fmt, 1), bits_of(fmt, -0.0)
    assert_same_values(fmt, numerics.mul(fmt, a, one, sat=True), [0, 0, 0, 0.25, 1, 1, 1, 0])
    assert_same_values(fmt, numerics.fma(fmt, a, one, zero, relu=True), [0, 0, 0, 0.25, 1, 3, math.inf, math.nan])


@pytest.mark.parametrize("fmt", FORMATS, ids=str)
def test_sign_operations(fmt):
    a, b = operand_bits(fmt, 2, 200)
    x, y = np.array(values(fmt, a)), np.array(values(fmt, b))
    assert_same_values(fmt, numerics.neg(fmt, a), -x)
    assert_same_values(fmt, numerics.absolute(fmt, a), np.abs(x))
    assert_same_values(fmt, numerics.copysign(fmt, a, b), np.copysign(y, x))


def test_abs_passes_an_f64_nan_through():
    assert numerics.absolute(F64, np.uint64(0xFFF0_0000_0000_0001)) == 0xFFF0_0000_0000_0001


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("fmt", FORMATS, ids=str)
@pytest.mark.parametrize("name", [*EXACT, "sqrt"])
def test_scalars_and_grids_of_lanes_give_the_same_and_operands_stay(name, fmt):
    operands = [operand[:24] for operand in operand_bits(fmt, EXACT.get(name, (1,))[0], 24)]
    for operand in operands:
        operand.flags.writeable = False
    for rounding in ("rn", "rm"):

        def function(*arguments, rounding=rounding):
            return getattr(numerics, name)(fmt, *arguments, rounding=rounding)

        flat = function(*operands)
        assert [function(*lane) for lane in zip(*operands, strict=True)] == flat.tolist()
        assert (function(*[operand.reshape(4, 6).T for operand in operands]) == flat.reshape(4, 6).T).all()
        assert function(operands[0], *[operand[0] for operand in operands[1:]])[0] == flat[0]


def test_bad_arguments_are_named():
    one = bits_of(F32, [1])
    with pytest.raises(InvalidArgumentError, match="'rna', but must be one of rn, rz, rm, rp"):
        numerics.mul(F32, one, one, rounding="rna")
    with pytest.raises(InvalidArgumentError, match="bit patterns in uint32, but this one is uint64"):
        numerics.add(F32, one, one.astype(np.uint64))
