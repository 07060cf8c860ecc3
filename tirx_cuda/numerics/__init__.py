"""Number formats, and floating point as the PTX ISA defines it, on NumPy arrays of lanes.

A floating-point operand or result is an array of *bit patterns*, in its format's `storage` type: uint32 for `F32`,
uint16 for `F16` and `BF16`, and uint8 for the 8-, 6- and 4-bit formats. Operands broadcast, may be NumPy scalars,
and are never written to. Nothing warns on overflow or NaN. Names and modifiers are spelled as in PTX:

    fma(F32, a, b, c, rounding="rz", ftz=True)              # fma.rz.ftz.f32
    minimum(BF16, a, b, nan=True)                           # min.NaN.bf16
    compare("ltu", F64, a, b)                               # setp.ltu.f64, as booleans
    convert(E4M3, F32, a, satfinite=True, relu=True)        # one half of cvt.rn.satfinite.relu.e4m3x2.f32
    to_integer(np.int32, F32, a, rounding="rz")             # cvt.rzi.s32.f32, as int32
    from_integer(F16, integers)                             # cvt.rn.f16.s32, for an int32 array
    round_to_integer(F32, a, rounding="rm")                 # cvt.rmi.f32.f32
    approx.ex2(F32, a, ftz=True)                            # a stand-in for ex2.approx.ftz.f32

`FORMATS` finds a format by its PTX name. `fmt.decode(bits)` gives exact float64 values, and `encode(fmt, values)`
rounds values to bits. `pack` and `unpack` move between elements and the registers of types such as f16x2. The
functions take any mix of modifiers: which mixes are instructions is for the caller to check.

A NaN result is `fmt.nan`, all ones but the sign. float64 instead passes on its first NaN operand, quieted.
"""

from . import approx
from .arithmetic import absolute, add, copysign, div, fma, mul, neg, rcp, sqrt, sub
from .comparison import COMPARISONS, compare, has_property, maximum, minimum
from .conversion import convert, from_integer, round_to_integer, to_integer
from .formats import (
    BF16,
    E2M1,
    E2M3,
    E3M2,
    E4M3,
    E5M2,
    F16,
    F32,
    F64,
    FORMATS,
    TF32,
    UE8M0,
    Bits,
    Format,
    pack,
    unpack,
)
from .rounding import encode

__all__ = [
    "BF16",
    "COMPARISONS",
    "E2M1",
    "E2M3",
    "E3M2",
    "E4M3",
    "E5M2",
    "F16",
    "F32",
    "F64",
    "FORMATS",
    "TF32",
    "UE8M0",
    "Bits",
    "Format",
    "absolute",
    "add",
    "approx",
    "compare",
    "convert",
    "copysign",
    "div",
    "encode",
    "fma",
    "from_integer",
    "has_property",
    "maximum",
    "minimum",
    "mul",
    "neg",
    "pack",
    "rcp",
    "round_to_integer",
    "sqrt",
    "sub",
    "to_integer",
    "unpack",
]
