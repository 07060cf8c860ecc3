"""setp, testp, min and max."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ..errors import InvalidArgumentError
from .formats import F64, Bits, Format, Values, quietly
from .rounding import encode, pass_on_nans

_Entry = TypeVar("_Entry")

_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
    "nan": lambda a, b: np.isnan(a) | np.isnan(b),
}
COMPARISONS = tuple(_COMPARISONS)

_PROPERTIES: dict[str, Callable[[Values, Any], Any]] = {
    "finite": lambda a, _: np.isfinite(a),
    "infinite": lambda a, _: np.isinf(a),
    "number": lambda a, _: ~np.isnan(a),
    "notanumber": lambda a, _: np.isnan(a),
    "normal": lambda a, subnormal: np.isfinite(a) & ~subnormal,
    "subnormal": lambda _, subnormal: subnormal,
}


def _look_up(table: Mapping[str, _Entry], name: str, what: str) -> _Entry:
    if name not in table:
        raise InvalidArgumentError(f"{name!r} is not a floating-point {what}. Use one of {', '.join(table)}.")
    return table[name]


@quietly
def compare(comparison: str, fmt: Format, a: Bits, b: Bits, *, ftz: bool = False) -> NDArray[np.bool_]:
    """`setp`. `comparison` is one of `COMPARISONS`."""
    if ftz:
        a, b = fmt.flush(a), fmt.flush(b)
    return np.asarray(_look_up(_COMPARISONS, comparison, "comparison")(fmt.view(a), fmt.view(b)))


def has_property(name: str, fmt: Format, a: Bits) -> NDArray[np.bool_]:
    """`testp`: finite, infinite, number, notanumber, normal or subnormal. PTX counts the zeros as normal."""
    return np.asarray(_look_up(_PROPERTIES, name, "property")(fmt.decode(a), fmt.flush(a) != a))


def minimum(
    fmt: Format, *operands: Bits, ftz: bool = False, nan: bool = False, xorsign: bool = False, absolute: bool = False
) -> Bits:
    """`min` of two or three operands, where -0 < +0.

    A NaN loses to a number, unless `nan` is set. `absolute` compares and returns magnitudes, and `xorsign` then
    gives the result the product of the first two signs.
    """
    return _extreme(np.less, fmt, operands, ftz, nan, xorsign, absolute)


def maximum(
    fmt: Format, *operands: Bits, ftz: bool = False, nan: bool = False, xorsign: bool = False, absolute: bool = False
) -> Bits:
    """`max`, with the modifiers of `minimum`."""
    return _extreme(np.greater, fmt, operands, ftz, nan, xorsign, absolute)


def _extreme(
    beats: np.ufunc, fmt: Format, operands: tuple[Bits, ...], ftz: bool, nan: bool, xorsign: bool, absolute: bool
) -> Bits:
    candidates = [fmt.flush(operand) if ftz else operand for operand in operands]
    best, *others = [candidate & fmt.magnitude_mask if absolute else candidate for candidate in candidates]
    for other in others:
        a, b = fmt.decode(best), fmt.decode(other)
        # Of two equal numbers only zeros differ, and the smaller one has the larger bits.
        wins = beats(b, a) | ((a == b) & beats(best, other))
        best = np.where(wins | np.isnan(b if nan else a), other, best)
    is_nan = fmt.is_nan(best)
    if xorsign:
        best = best | ((operands[0] ^ operands[1]) & fmt.sign_mask)
    if is_nan.any():
        best = np.where(is_nan, encode(fmt, np.nan), best)
    return pass_on_nans(best, operands[::-1]) if fmt is F64 else best
