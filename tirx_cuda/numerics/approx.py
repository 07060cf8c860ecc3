"""Stand-ins for the approximate instructions.

The PTX ISA bounds their error and does not give their bits. Each function here gives the float64 result rounded to
nearest, with the ISA's special cases. The chip's last bits may differ, so none of these may be folded.
"""

from collections.abc import Callable

import numpy as np

from . import arithmetic
from .formats import F64, Bits, Format, Values, quietly
from .rounding import encode

_HIGH_WORD = 0xFFFF_FFFF_0000_0000
_HIGH_WORD_NAN = 0x7FFF_FFFF_0000_0000


def ex2(fmt: Format, a: Bits, *, ftz: bool = False) -> Bits:
    return _stand_in(np.exp2, fmt, a, ftz)


def lg2(fmt: Format, a: Bits, *, ftz: bool = False) -> Bits:
    return _stand_in(np.log2, fmt, a, ftz)


def sin(fmt: Format, a: Bits, *, ftz: bool = False) -> Bits:
    return _stand_in(np.sin, fmt, a, ftz)


def cos(fmt: Format, a: Bits, *, ftz: bool = False) -> Bits:
    return _stand_in(np.cos, fmt, a, ftz)


def tanh(fmt: Format, a: Bits, *, ftz: bool = False) -> Bits:
    return _stand_in(np.tanh, fmt, a, ftz)


def sqrt(fmt: Format, a: Bits, *, ftz: bool = False) -> Bits:
    return _stand_in(np.sqrt, fmt, a, ftz)


def rsqrt(fmt: Format, a: Bits, *, ftz: bool = False) -> Bits:
    """With f64 and `ftz`, only the high 32 bits are read and written."""
    return _stand_in(lambda x: 1 / np.sqrt(x), fmt, a, ftz)


def rcp(fmt: Format, a: Bits, *, ftz: bool = False) -> Bits:
    """With f64 and `ftz`, only the high 32 bits are read and written."""
    return _stand_in(np.reciprocal, fmt, a, ftz)


def div(fmt: Format, a: Bits, b: Bits, *, ftz: bool = False, full: bool = False) -> Bits:
    """div.approx, which takes a divisor above 2^126 for an infinity, or div.full, which does not."""
    if not full:
        divisor = fmt.decode(b)
        b = encode(fmt, np.where(np.abs(divisor) > 2.0**126, np.copysign(np.inf, divisor), divisor))
    return arithmetic.div(fmt, a, b, ftz=ftz)


@quietly
def _stand_in(function: Callable[[Values], Values], fmt: Format, a: Bits, ftz: bool) -> Bits:
    if not ftz:
        return encode(fmt, function(fmt.decode(a)))
    if fmt is not F64:
        return fmt.flush(encode(fmt, function(fmt.decode(fmt.flush(a)))))
    values = function(fmt.decode(fmt.flush(a & _HIGH_WORD)))
    high_word = (encode(fmt, values) + (1 << 31)) & _HIGH_WORD
    return np.where(np.isnan(values), np.uint64(_HIGH_WORD_NAN), fmt.flush(high_word))
