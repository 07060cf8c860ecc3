"""Conversions between number formats."""

from typing import Literal

from .archs import since
from .asm import RESULT, Ptx
from .op import op
from .operands import F32


@op(needs=since(80), pure=True)
def cvt_pack(low: F32, high: F32, *, dtype: Literal["float16", "bfloat16"]) -> Ptx:
    """Round two floats to nearest, and pack them into a uint32."""
    packed = {"float16": "f16x2", "bfloat16": "bf16x2"}[dtype]
    return Ptx(f"cvt.rn.{packed}.f32 {RESULT}, {high}, {low};", result="uint32")
