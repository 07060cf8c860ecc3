"""Integers that the host code computes once."""

import tvm
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from ...nvgpu.statements import Expr, cast


def kept(value: Expr, dtype: str = "int64") -> Expr:
    """It goes through the stack. TVM writes a plain binding out at each use, and can take minutes over a chain."""
    if isinstance(value, int | tvm.tirx.IntImm):
        return int(value)
    # TVMScript prints a buffer of one element without its annotations.
    slot = T.alloc_buffer((2,), dtype, scope="local", annotations={"disable_lower_builtin": True})
    T.buffer_store(IRBuilder.name("slot", slot), cast(value, dtype), [0])
    return IRBuilder.name("kept", T.Bind(slot[0]))
