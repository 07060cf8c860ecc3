"""Repacked float8, MXFP4 and NVFP4.

A code's bits are moved into the lowest exponents of a 16-bit float, where its subnormals stay subnormal. That gives
its value over a power of two, which the scale makes up for.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from ...nvgpu.packing import pack, unpack
from ...nvgpu.statements import Expr, cast, nvvm, variable
from ..core.operand import Array
from ..core.problem import random_array
from .block_scaled import FLOAT4, FLOAT8
from .packed import AND_THEN_OR, BOTH_HALVES, Factors, PackedFormat, by_row, byte_pair, fma, pair_constant, shifted

_SIGN = 15
# By field, the bit of an e2m1's sign and the lowest of its three others. For bfloat16, two fields need one shift.
_E2M1_PLACES = ((15, 6), (12, 3), (14, 9), (13, 0))
MX_BIAS = 253  # of a stored scale's exponent, so that the largest scale is 2
NV_UNIT = 2.0**-14  # a stored scale is bits 7 to 14 of a float16, times this


class PackedFloats(PackedFormat):
    element: str
    has_row_scale = True

    def code_values(self, codes: Array) -> Array:
        return codes.view(self.element).astype(np.float64)

    def shortfall(self, dtype: str) -> float:
        """A code's value over that of its `widened` bits."""
        return float(2.0 ** (ml_dtypes.finfo(self.element).minexp - ml_dtypes.finfo(dtype).minexp))

    def widened(self, word: Expr, sign: int, lowest: int, dtype: str) -> Expr:
        """The pair of codes whose signs are at that bit of each half, and whose other bits start at `lowest`."""
        target = ml_dtypes.finfo(dtype).nmant - ml_dtypes.finfo(self.element).nmant
        signs, rest = (1 << _SIGN) * BOTH_HALVES, ((1 << self.bits - 1) - 1 << target) * BOTH_HALVES
        if _SIGN - sign == target - lowest:
            return shifted(word, _SIGN - sign) & cast(signs | rest, "uint32")
        magnitudes = shifted(word, target - lowest) & cast(rest, "uint32")
        return nvvm.lop3(shifted(word, _SIGN - sign), signs, magnitudes, table=AND_THEN_OR)


@dataclass(frozen=True)
class PackedFloat8(PackedFloats):
    """Codes are finite. A group's scale is a float32 of up to 2."""

    name: str
    element: str
    bits = 8
    block_scales = ("1x32", "1x64", "1x128")

    def decode_instructions(self, dtype: str) -> int:
        return 20

    def group_dtypes(self, dtype: str) -> list[str]:
        return ["float32"]

    def scaled(self, codes: Array, groups: list[Array]) -> Array:
        return self.code_values(codes) * (groups[0] if groups else 1)

    def random(self, generator: np.random.Generator, shape: Sequence[int], exact: bool) -> Array:
        return self.pack(random_array(generator, shape, self.element, exact).view(np.uint8))

    def random_groups(
        self, generator: np.random.Generator, shape: Sequence[int], dtype: str, exact: bool
    ) -> list[Array]:
        scales = 2.0 ** generator.integers(-1, 2, shape) if exact else generator.uniform(0.5, 1.5, shape)
        return [scales.astype(np.float32)]

    def factors(self, groups: Sequence[Sequence[Expr]], index: int, dtype: str) -> Factors:
        """A scale as the sum of two 16-bit numbers, so that its own rounding adds next to nothing to the weight's."""
        if not groups:
            return [[pair_constant(dtype, self.shortfall(dtype))]] * 2
        scales = [variable(each * self.shortfall(dtype), "scale") for each in groups[0][2 * index : 2 * index + 2]]
        high = variable(pack(scales, dtype)[0], "high")
        (low,) = pack([whole - part for whole, part in zip(scales, unpack([high], 2, dtype), strict=True)], dtype)
        return by_row(high, low)

    def decode(self, word: Expr, field: int, factors: Sequence[Expr], dtype: str) -> Expr:
        pair = variable(self.widened(word, 8 * field + 7, 8 * field, dtype), "codes")
        return fma(pair, factors[0], *(fma(pair, low, dtype=dtype) for low in factors[1:]), dtype=dtype)


class PackedFloat4(PackedFloats):
    """A scale is a byte from which one or two instructions make the 16-bit factor, with the shortfall in it."""

    element, bits = FLOAT4, 4
    needs_groups, group_instructions = True, 4

    def decode_instructions(self, dtype: str) -> int:
        return 15 if dtype == "bfloat16" else 17

    def group_dtypes(self, dtype: str) -> list[str]:
        return ["uint8"]

    def placed(self, codes: Array, field: int) -> Array:
        sign, lowest = _E2M1_PLACES[field]
        return codes >> 3 << sign | (codes & 7) << lowest

    def taken(self, halves: Array, field: int) -> Array:
        sign, lowest = _E2M1_PLACES[field]
        return (halves >> sign & 1) << 3 | halves >> lowest & 7

    def decode(self, word: Expr, field: int, factors: Sequence[Expr], dtype: str) -> Expr:
        return fma(self.widened(word, *_E2M1_PLACES[field], dtype), factors[0], dtype=dtype)


class PackedMxfp4(PackedFloat4):
    name, block_scales = "packed_mxfp4", ("1x32",)

    def scaled(self, codes: Array, groups: list[Array]) -> Array:
        return np.ldexp(self.code_values(codes), groups[0].astype(np.int32) - MX_BIAS)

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


class PackedNvfp4(PackedFloat4):
    """With five bits of exponent, every e4m3 but 0 is normal. A group whose scale was 0 has codes of 0."""

    name, block_scales = "packed_nvfp4", ("1x16",)

    def scaled(self, codes: Array, groups: list[Array]) -> Array:
        scales = (groups[0].astype(np.uint16) << 7).view(np.float16)
        return np.asarray(self.code_values(codes) * scales * NV_UNIT)

    def random_groups(
        self, generator: np.random.Generator, shape: Sequence[int], dtype: str, exact: bool
    ) -> list[Array]:
        return [generator.integers(28, 31, shape, np.uint8) * 8 + generator.integers(0, 1 if exact else 8, shape, "u1")]

    def factors(self, groups: Sequence[Sequence[Expr]], index: int, dtype: str) -> Factors:
        scales = byte_pair(groups[0], index)
        if dtype == "float16":
            return by_row(shifted(scales, 7))
        return by_row(scales * cast(16, "uint32") + cast(0x7000 * BOTH_HALVES, "uint32"))


PACKED_FLOATS = (*(PackedFloat8(f"packed_{name}", name) for name in FLOAT8), PackedMxfp4(), PackedNvfp4())
