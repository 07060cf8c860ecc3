"""Correctly rounded arithmetic on f16, bf16, f32 and f64.

NumPy rounds to nearest. For the other modes, and for fma, the narrow formats are computed in float64 with no harmful
rounding, and float64 lane by lane in rational numbers.
"""

import math
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from .formats import F32, F64, Bits, Format, Values, quietly
from .rounding import apply_modifiers, check_rounding, encode, encode_inexact, pass_on_nans, two_sum, with_chip_nans


def add(fmt: Format, a: Bits, b: Bits, *, rounding: str = "rn", ftz: bool = False, sat: bool = False) -> Bits:
    return _compute(_ADD, fmt, (a, b), rounding, ftz, sat)


def sub(fmt: Format, a: Bits, b: Bits, *, rounding: str = "rn", ftz: bool = False, sat: bool = False) -> Bits:
    return _compute(_SUB, fmt, (a, b), rounding, ftz, sat)


def mul(fmt: Format, a: Bits, b: Bits, *, rounding: str = "rn", ftz: bool = False, sat: bool = False) -> Bits:
    return _compute(_MUL, fmt, (a, b), rounding, ftz, sat)


def fma(
    fmt: Format,
    a: Bits,
    b: Bits,
    c: Bits,
    *,
    rounding: str = "rn",
    ftz: bool = False,
    sat: bool = False,
    relu: bool = False,
) -> Bits:
    """a * b + c, rounded once."""
    return _compute(_FMA, fmt, (a, b, c), rounding, ftz, sat, relu)


def div(fmt: Format, a: Bits, b: Bits, *, rounding: str = "rn", ftz: bool = False) -> Bits:
    """With `ftz`, a quotient below the smallest normal number is flushed even if it would round up to that number."""
    quotient = _compute(_DIV, fmt, (a, b), rounding, ftz)
    if not ftz or rounding == "rz":
        return quotient
    truncated = _compute(_DIV, fmt, (a, b), "rz", ftz)
    return np.where(truncated & fmt.magnitude_mask == 0, truncated, quotient)


def rcp(fmt: Format, a: Bits, *, rounding: str = "rn", ftz: bool = False) -> Bits:
    return div(fmt, encode(fmt, 1.0), a, rounding=rounding, ftz=ftz)


def sqrt(fmt: Format, a: Bits, *, rounding: str = "rn", ftz: bool = False) -> Bits:
    return _compute(_SQRT, fmt, (a,), rounding, ftz)


def neg(fmt: Format, a: Bits, *, ftz: bool = False) -> Bits:
    return _with_sign(fmt, a, a ^ fmt.sign_mask, ftz)


def absolute(fmt: Format, a: Bits, *, ftz: bool = False) -> Bits:
    return _with_sign(fmt, a, a & fmt.magnitude_mask, ftz)


def _with_sign(fmt: Format, a: Bits, result: Bits, ftz: bool) -> Bits:
    """The result of neg or abs. A float64 NaN passes through unchanged, sign and all."""
    nan = a if fmt is F64 else fmt.storage.type(fmt.nan)
    return np.where(fmt.is_nan(a), nan, fmt.flush(result) if ftz else result)


def copysign(fmt: Format, sign: Bits, magnitude: Bits) -> Bits:
    """The operands are in PTX's order, which is the reverse of C's."""
    return (sign & fmt.sign_mask) | (magnitude & fmt.magnitude_mask)


class _Operation(NamedTuple):
    nearest: Callable[..., Any] | None
    """NumPy's function, if it has one that rounds correctly to nearest."""
    rounded: Callable[..., Bits]
    """The general way: from the format, the rounding mode and float64 operands."""


@quietly
def _compute(
    operation: _Operation,
    fmt: Format,
    operands: tuple[Bits, ...],
    rounding: str,
    ftz: bool,
    sat: bool = False,
    relu: bool = False,
) -> Bits:
    if ftz:
        operands = tuple(map(fmt.flush, operands))
    if rounding == "rn" and operation.nearest:
        bits = with_chip_nans(fmt, operation.nearest(*map(fmt.view, operands)))
    else:
        check_rounding(rounding)
        bits = operation.rounded(fmt, rounding, *[fmt.view(operand).astype(np.float64) for operand in operands])
    if fmt is F64:
        # Division is a routine that looks at the dividend first. The other operations look at their first operand last.
        bits = pass_on_nans(bits, operands if operation is _DIV else (*operands[1:], operands[0]))
    return apply_modifiers(fmt, bits, ftz, sat, relu)


def _sum(fmt: Format, rounding: str, a: Values, b: Values) -> Bits:
    if fmt is F64:
        return _fma(fmt, rounding, a, np.ones_like(a), b)
    nearest, rest = two_sum(a, b)
    return encode_inexact(fmt, _zero_sum(a, b, rounding, nearest), rest, rounding)


def _zero_sum(a: Values, b: Values, rounding: str, nearest: Values) -> Values:
    """Terms that cancel give -0 when rounding down, and +0 otherwise."""
    return np.where(nearest == 0, -(-a - b), nearest) if rounding == "rm" else nearest


def _fma(fmt: Format, rounding: str, a: Values, b: Values, c: Values) -> Bits:
    product = a * b
    if fmt is F64:
        # A product that only overflowed must not cancel an infinite c.
        estimate = np.where(np.isinf(c) & np.isfinite(a) & np.isfinite(b), c, product + c)
        return _rational(lambda x, y, z: x * y + z, (a, b, c), _zero_sum(product, c, rounding, estimate), rounding)
    if fmt is F32 and rounding == "rn":
        # Rounding twice errs only from a tie, whose low 28 bits are zero. So are a NaN's, which goes the long way too.
        wide = product + c
        narrow = wide.astype(np.float32)
        if not np.count_nonzero((wide.view(np.uint64) << 36 == 0) & (narrow != wide)):
            return narrow.view(np.uint32)
    return _sum(fmt, rounding, product, c)


def _product_or_quotient(function: Callable[[Any, Any], Any]) -> Callable[..., Bits]:
    def rounded(fmt: Format, rounding: str, a: Values, b: Values) -> Bits:
        if fmt is F64:
            return _rational(function, (a, b), function(a, b), rounding)
        # float64 has over twice the digits, so an inexact quotient never lands on a number of the narrow format.
        return encode(fmt, function(a, b), rounding=rounding)

    return rounded


def _sqrt(fmt: Format, rounding: str, a: Values) -> Bits:
    root = np.sqrt(a)
    if fmt is not F64:
        return encode(fmt, root, rounding=rounding)
    rest = np.zeros(root.shape)
    for lane in np.flatnonzero(np.isfinite(root)):
        rest.flat[lane] = _sign(Fraction(a.flat[lane]) - Fraction(root.flat[lane]) ** 2)
    return encode_inexact(fmt, root, rest, rounding)


def _rational(function: Callable[..., Fraction], operands: tuple[Values, ...], estimate: Values, rounding: str) -> Bits:
    """A float64 result. `estimate` must be right where the result is exactly zero or an operand is not finite."""
    nearest, rest = np.array(estimate), np.zeros(np.shape(estimate))
    for lane, values in enumerate(np.broadcast(*operands)):
        try:
            exact = function(*map(Fraction, values))
        except (OverflowError, ValueError, ZeroDivisionError):  # An infinity, a NaN, a division by zero.
            continue
        if exact:
            nearest.flat[lane], rest.flat[lane] = _nearest_and_rest(exact)
    return encode_inexact(F64, nearest, rest, rounding)


def _nearest_and_rest(exact: Fraction) -> tuple[float, int]:
    try:
        nearest = float(exact)
    except OverflowError:
        return math.inf * _sign(exact), -_sign(exact)
    return nearest, _sign(exact - Fraction(nearest))


def _sign(value: Fraction) -> int:
    return (value.numerator > 0) - (value.numerator < 0)


_ADD = _Operation(np.add, _sum)
_SUB = _Operation(np.subtract, lambda fmt, rounding, a, b: _sum(fmt, rounding, a, -b))
_MUL = _Operation(np.multiply, _product_or_quotient(operator.mul))
_DIV = _Operation(np.divide, _product_or_quotient(operator.truediv))
_FMA = _Operation(None, _fma)
_SQRT = _Operation(np.sqrt, _sqrt)
