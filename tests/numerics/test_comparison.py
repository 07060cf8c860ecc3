"""setp, testp, min and max against the PTX ISA's definitions, one lane at a time."""

import itertools
import math
import operator

import numpy as np
import pytest
from support.floats import assert_same_values, bits_of, operand_bits, values

from tirx_cuda import numerics
from tirx_cuda.errors import InvalidArgumentError
from tirx_cuda.numerics import BF16, F16, F32, F64

SMALLEST_NORMAL = {F16: 2.0**-14, BF16: 2.0**-126, F32: 2.0**-126, F64: 2.0**-1022}
every_format = pytest.mark.parametrize("fmt", SMALLEST_NORMAL, ids=str)


def lanes(fmt, operands, ftz):
    def flush(x):
        return math.copysign(0, x) if ftz and abs(x) < SMALLEST_NORMAL[fmt] else x

    return list(zip(*[map(flush, values(fmt, operand)) for operand in operands], strict=True))


@every_format
@pytest.mark.parametrize("ftz", [False, True])
def test_compare(fmt, ftz):
    def holds(name, x, y):
        if math.isnan(x) or math.isnan(y):
            return name == "nan" or name.endswith("u")
        return name == "num" or (name != "nan" and getattr(operator, name[:2])(x, y))

    operands = operand_bits(fmt, 2, 784)
    pairs = lanes(fmt, operands, ftz)
    assert len(numerics.COMPARISONS) == 14
    for name in numerics.COMPARISONS:
        assert numerics.compare(name, fmt, *operands, ftz=ftz).tolist() == [holds(name, *pair) for pair in pairs]


@every_format
def test_properties(fmt):
    a = bits_of(fmt, [-0.0, -SMALLEST_NORMAL[fmt] / 2, SMALLEST_NORMAL[fmt], -math.inf, math.nan])
    for name, expected in {
        "finite": [1, 1, 1, 0, 0],
        "infinite": [0, 0, 0, 1, 0],
        "number": [1, 1, 1, 1, 0],
        "notanumber": [0, 0, 0, 0, 1],
        "normal": [1, 0, 1, 0, 0],
        "subnormal": [0, 1, 0, 0, 0],
    }.items():
        assert numerics.has_property(name, fmt, a).tolist() == expected


@every_format
@pytest.mark.parametrize(("function", "choose"), [(numerics.minimum, min), (numerics.maximum, max)])
@pytest.mark.parametrize(
    ("arity", "absolute", "xorsign"), [(2, False, False), (2, True, True), (3, False, False), (3, True, False)]
)
def test_min_and_max(fmt, function, choose, arity, absolute, xorsign):
    def expected(lane, nan):
        numbers = [abs(x) if absolute else x for x in lane if not math.isnan(x)]
        if not numbers or (nan and len(numbers) < arity):
            return math.nan
        best = choose(numbers, key=lambda x: (x, math.copysign(1, x)))
        return best * math.copysign(1, lane[0]) * math.copysign(1, lane[1]) if xorsign else best

    operands = [operand[:850] for operand in operand_bits(fmt, arity, 784)]
    for ftz, nan in itertools.product([False, True], repeat=2):
        got = function(fmt, *operands, ftz=ftz, nan=nan, absolute=absolute, xorsign=xorsign)
        assert_same_values(fmt, got, [expected(lane, nan) for lane in lanes(fmt, operands, ftz)], *operands)
        if fmt is not F64:
            assert set(got[np.isnan(values(fmt, got))].tolist()) <= {np.iinfo(fmt.storage).max >> 1}


def test_an_unknown_comparison_is_named():
    with pytest.raises(InvalidArgumentError, match=r"'lo' is not a floating-point comparison\. Use one of eq"):
        numerics.compare("lo", F32, np.uint32(0), np.uint32(0))
