"""float8, MXFP4 and NVFP4 weights.

In the repacked layout, a code's bits are shifted into the lowest exponents of a 16-bit float, so subnormals stay
subnormal. The result is the code's value divided by a power of two, which is folded into the scale.
"""

from collections.abc import Sequence

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike
from tvm.tirx.script import builder as T

from ...nvgpu.packing import pack, unpack
from ...nvgpu.statements import Expr, cast, nvvm, variable
from ..core.operand import Array
from .block_scaled import FLOAT4, FLOAT8, SCALINGS
from .byte_weights import ByteWeights
from .pairs import AND_THEN_OR, BOTH_HALVES, Factors, by_row, byte_pair, fma, pair_constant, shifted
from .weight_only import WeightFormat

_SIGN = 15
# For each field, the bit positions of an e2m1's sign and of its lowest magnitude bit. With bfloat16, two of the fields
# need only one shift.
_E2M1_BIT_POSITIONS = ((15, 6), (12, 3), (14, 9), (13, 0))
MX_BIAS = 253  # of a stored scale's exponent, so that the largest scale is 2
NV_UNIT = 2.0**-14  # a stored scale is bits 7 to 14 of a float16, times this


class Floats(WeightFormat, is_base=True):
    name: str  # the dtype of a code
    has_row_scale = True

    def table(self) -> ArrayLike:
        return np.arange(1 << self.bits, dtype=np.uint8).view(self.name)

    def correction_factor(self, dtype: str) -> float:
        """The ratio of a code's true value to the value of its `widened` bits."""
        return float(2.0 ** (ml_dtypes.finfo(self.name).minexp - ml_dtypes.finfo(dtype).minexp))

    def widened(self, word: Expr, sign: int, lowest: int, dtype: str) -> Expr:
        """Widen a pair of codes to `dtype`. In each half, the sign is at bit `sign` and the magnitude at `lowest`."""
        target = ml_dtypes.finfo(dtype).nmant - ml_dtypes.finfo(self.name).nmant
        signs, rest = (1 << _SIGN) * BOTH_HALVES, ((1 << self.bits - 1) - 1 << target) * BOTH_HALVES
        if _SIGN - sign == target - lowest:
            return shifted(word, _SIGN - sign) & cast(signs | rest, "uint32")
        magnitudes = shifted(word, target - lowest) & cast(rest, "uint32")
        return nvvm.lop3(shifted(word, _SIGN - sign), signs, magnitudes, table=AND_THEN_OR)


class Float8(Floats, ByteWeights):
    """float8 weights. Repacked codes are finite, and each group has a float32 scale of at most 2."""

    packed_group_sizes = (32, 64, 128)

    @property
    def packed_name(self) -> str:
        return f"packed_{self.name}"

    def decode_instructions(self, dtype: str) -> int:
        return 20

    def group_dtypes(self, dtype: str) -> list[str]:
        return ["float32"]

    def random_codes(self, generator: np.random.Generator, shape: Sequence[int], exact: bool) -> Array:
        return self.random(generator, shape, exact).view(np.uint8)

    def random_groups(
        self, generator: np.random.Generator, shape: Sequence[int], dtype: str, exact: bool
    ) -> list[Array]:
        """The scales have four more bits than `dtype`, so the decoder's low product is exact.

        With longer scales, a weight very near a tie may round the other way than in the reference.
        """
        (scales,), steps = super().random_groups(generator, shape, dtype, exact), 16 << ml_dtypes.finfo(dtype).nmant
        return [np.round(scales * steps) / steps]

    def factors(self, groups: Sequence[Sequence[Expr]], index: int, dtype: str) -> Factors:
        """Split each scale into a sum of two 16-bit floats, so that its rounding error is negligible."""
        if not groups:
            return [[pair_constant(dtype, self.correction_factor(dtype))]] * 2
        scales = [
            variable(scale * self.correction_factor(dtype), "scale") for scale in groups[0][2 * index : 2 * index + 2]
        ]
        high = variable(pack(scales, dtype)[0], "high")
        (low,) = pack([whole - part for whole, part in zip(scales, unpack([high], 2, dtype), strict=True)], dtype)
        return by_row(high, low)

    def decode_pair(self, word: Expr, field: int, factors: Sequence[Expr], dtype: str) -> Expr:
        pair = variable(self.widened(word, 8 * field + 7, 8 * field, dtype), "codes")
        return fma(pair, factors[0], *(fma(pair, low, dtype=dtype) for low in factors[1:]), dtype=dtype)


class Float4(Floats):
    """e2m1 weights. A repacked scale is one byte.

    One or two instructions convert it to a 16-bit factor that includes the `correction_factor`.
    """

    name, bits = FLOAT4, 4
    needs_groups, group_instructions = True, 4

    def decode(self, code: Expr) -> Expr:
        """Shift the code into the lowest exponents of a float32, so that its one subnormal value stays subnormal."""
        bits = (code & cast(8, "uint32")) << cast(28, "uint32") | (code & cast(7, "uint32")) << cast(22, "uint32")
        return T.reinterpret("float32", bits) * 2.0**126

    def decode_instructions(self, dtype: str) -> int:
        return 15 if dtype == "bfloat16" else 17

    def group_dtypes(self, dtype: str) -> list[str]:
        return ["uint8"]

    def to_field(self, codes: Array, field: int) -> Array:
        sign, lowest = _E2M1_BIT_POSITIONS[field]
        return codes >> 3 << sign | (codes & 7) << lowest

    def from_field(self, halves: Array, field: int) -> Array:
        sign, lowest = _E2M1_BIT_POSITIONS[field]
        return (halves >> sign & 1) << 3 | halves >> lowest & 7

    def decode_pair(self, word: Expr, field: int, factors: Sequence[Expr], dtype: str) -> Expr:
        return fma(self.widened(word, *_E2M1_BIT_POSITIONS[field], dtype), factors[0], dtype=dtype)


class Mxfp4(Float4):
    packed_name, packed_group_sizes, block_scales = "packed_mxfp4", (32,), ("1x32",)

    def scale_dtype(self, a_dtype: str) -> str:
        return SCALINGS["mx"].dtype

    def scaled(self, codes: Array, groups: list[Array]) -> Array:
        return np.ldexp(super().scaled(codes, []), groups[0].astype(np.int32) - MX_BIAS)

    def random_groups(
        self, generator: np.random.Generator, shape: Sequence[int], dtype: str, exact: bool
    ) -> list[Array]:
        return [generator.integers(MX_BIAS - 1, MX_BIAS + 2, shape, np.uint8)]

    def factors(self, groups: Sequence[Sequence[Expr]], index: int, dtype: str) -> Factors:
        exponents = byte_pair(groups[0], index)
        if dtype == "bfloat16":
            return by_row(shifted(exponents, 7))
        # Subnormals subtract as integers do. What falls below float16's exponents would round to zero anyway.
        one, excess = pair_constant(dtype, 1), pair_constant(dtype, -224 * 2.0**-24)
        return by_row(shifted(fma(exponents, one, excess, dtype=dtype, relu=True), 10))


class Nvfp4(Float4):
    """NVFP4 weights. Scales are stored with five exponent bits, so every nonzero e4m3 scale is normal.

    A group whose scale was 0 is stored with codes of 0.
    """

    packed_name, packed_group_sizes = "packed_nvfp4", (16,)

    def scaled(self, codes: Array, groups: list[Array]) -> Array:
        scales = (groups[0].astype(np.uint16) << 7).view(np.float16)
        return np.asarray(super().scaled(codes, []) * scales * NV_UNIT)

    def random_groups(
        self, generator: np.random.Generator, shape: Sequence[int], dtype: str, exact: bool
    ) -> list[Array]:
        return [generator.integers(28, 31, shape, np.uint8) * 8 + generator.integers(0, 1 if exact else 8, shape, "u1")]

    def factors(self, groups: Sequence[Sequence[Expr]], index: int, dtype: str) -> Factors:
        scales = byte_pair(groups[0], index)
        if dtype == "float16":
            return by_row(shifted(scales, 7))
        return by_row(scales * cast(16, "uint32") + cast(0x7000 * BOTH_HALVES, "uint32"))


FLOATS = (*map(Float8, FLOAT8), Mxfp4(), Nvfp4())

PLAIN_WEIGHTS = {format.name: format for format in (*FLOATS[:2], ByteWeights("int8"), ByteWeights("uint8"), Mxfp4())}
"""The formats that these values of `b_dtype` denote when A is 16-bit.

They are not registered, because other formats already have these names.
"""
