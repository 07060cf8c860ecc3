"""8-bit and MXFP4 weights beside 16-bit activations, as they lie in [N, K]. `repack` makes them faster."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from tvm.tirx.script import builder as T

from ...nvgpu.packing import unpack
from ...nvgpu.statements import Expr, cast
from ..core.operand import Array
from ..core.problem import random_array
from .block_scaled import FLOAT4, FLOAT8, SCALINGS
from .weight_only import WeightFormat


class ByteWeights(WeightFormat):
    bits, is_packed = 8, False
    block_scales = (*WeightFormat.block_scales, "128x128")

    def __init__(self, name: str) -> None:
        self.name = name

    def scale_dtype(self, a_dtype: str) -> str:
        return "float32"

    def decode(self, code: Expr) -> Expr:
        return cast(unpack([code], 1, self.name)[0], "float32")

    def table(self) -> ArrayLike:
        return np.arange(256, dtype=np.uint8).view(self.name)

    def random(self, generator: np.random.Generator, shape: Sequence[int], exact: bool) -> Array:
        return random_array(generator, shape, self.name, exact)

    def values(self, stored: Array) -> Array:
        return stored


class Mxfp4Weights(WeightFormat):
    name, bits, needs_groups = FLOAT4, 4, True
    block_scales = ("1x32",)

    def scale_dtype(self, a_dtype: str) -> str:
        return SCALINGS["mx"].dtype

    def decode(self, code: Expr) -> Expr:
        """In the lowest exponents of a float32, its one subnormal stays subnormal."""
        bits = (code & cast(8, "uint32")) << cast(28, "uint32") | (code & cast(7, "uint32")) << cast(22, "uint32")
        return T.reinterpret("float32", bits) * 2.0**126

    def table(self) -> ArrayLike:
        return np.arange(16, dtype=np.uint8).view(FLOAT4)


PLAIN_WEIGHTS = {each.name: each for each in (*map(ByteWeights, (*FLOAT8, "int8", "uint8")), Mxfp4Weights())}
"""What these values of `b_dtype` mean beside a 16-bit A. They have those names already, so they are not registered."""
