"""Block-scaled number formats: their elements, their scales, and how both are stored."""

import math
from typing import NamedTuple

FLOAT8 = ("float8_e4m3fn", "float8_e5m2")
FLOAT4 = "float4_e2m1fn"
SUB_BYTE = {"float6_e2m3fn": 6, "float6_e3m2fn": 6, FLOAT4: 4}
"""The bits of each type that is packed into bytes along K, from the lowest bit up."""

# The blocked layout cuts the scales into tiles, and stores each as the tensor cores read it.
TILE_ROWS, TILE_COLUMNS, TILE_BYTES = 128, 4, 512
SCALE_LAYOUTS = ("blocked", "plain")


class Scaling(NamedTuple):
    block: int  # elements along K that share a scale
    dtype: str
    elements: tuple[str, ...]


SCALINGS = {
    "mx": Scaling(32, "float8_e8m0fnu", (*FLOAT8, *SUB_BYTE)),
    "nvfp4": Scaling(16, "float8_e4m3fn", (FLOAT4,)),
}


def packing(dtype: str) -> tuple[int, int]:
    """The fewest elements that fill whole bytes, and those bytes."""
    bits = SUB_BYTE.get(dtype, 8)
    return 8 // math.gcd(bits, 8), bits // math.gcd(bits, 8)
