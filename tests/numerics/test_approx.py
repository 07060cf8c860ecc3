"""The stand-ins against Python's math and the PTX ISA's tables of special cases."""

import math
from math import inf, nan

import numpy as np
import pytest
from support.floats import assert_same_values, bits_of, values

from tirx_cuda.numerics import BF16, F16, F32, F64, approx

# The results for -inf, -0, +0, +inf and NaN.
FUNCTIONS = {
    "ex2": (lambda x: 2**x, [0.0, 1, 1, inf, nan]),
    "lg2": (math.log2, [nan, -inf, -inf, inf, nan]),
    "sin": (math.sin, [nan, -0.0, 0.0, nan, nan]),
    "cos": (math.cos, [nan, 1, 1, nan, nan]),
    "tanh": (math.tanh, [-1, -0.0, 0.0, 1, nan]),
    "sqrt": (math.sqrt, [nan, -0.0, 0.0, inf, nan]),
    "rsqrt": (lambda x: x**-0.5, [nan, -inf, inf, 0.0, nan]),
    "rcp": (lambda x: 1 / x, [-0.0, -inf, inf, 0.0, nan]),
}


@pytest.mark.parametrize("fmt", [F16, BF16, F32], ids=str)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_ordinary_and_special_values(name, fmt):
    function, special = FUNCTIONS[name]
    a = bits_of(fmt, np.random.default_rng(0).uniform(0.01, 10, 100))
    assert (getattr(approx, name)(fmt, a) == bits_of(fmt, list(map(function, values(fmt, a))))).all()
    assert_same_values(fmt, getattr(approx, name)(fmt, bits_of(fmt, [-inf, -0.0, 0.0, inf, nan])), special)


def test_ftz():
    assert_same_values(F32, approx.ex2(F32, bits_of(F32, [-130])), [2.0**-130])
    assert_same_values(F32, approx.ex2(F32, bits_of(F32, [-130]), ftz=True), [0.0])
    assert_same_values(F32, approx.lg2(F32, bits_of(F32, [2.0**-130]), ftz=True), [-inf])


def test_div_approx_gives_up_on_a_huge_divisor():
    a, b = bits_of(F32, [2.0**127, inf, 2.0**127]), bits_of(F32, [-(2.0**127), 2.0**127, 2.0**126])
    assert_same_values(F32, approx.div(F32, a, b), [-0.0, nan, 2])
    assert_same_values(F32, approx.div(F32, a, b, full=True), [-1, inf, 2])


def test_the_f64_forms_with_ftz_use_the_high_word():
    a = bits_of(F64, [3, 4 + 2.0**-30, -(2.0**-1030), nan])
    high_words = [0x3FD55555, 0x3FD00000, 0xFFF00000, 0x7FFFFFFF]
    assert approx.rcp(F64, a, ftz=True).tolist() == [word << 32 for word in high_words]
