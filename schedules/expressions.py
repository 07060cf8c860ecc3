"""Changing the precision of an expression."""

from typing import Any

import tvm
import tvm_ffi

from ..nvgpu.statements import Expr

_ORDER = ("float16", "bfloat16", "float32", "float64")
_BINARY = ("Add", "Sub", "Mul", "Div", "Min", "Max", "EQ", "NE", "LT", "LE", "GT", "GE")


def retype_floats(value: Expr, dtype: str) -> Expr:
    """`value`, computed in `dtype` wherever it was computed in a float of 16 bits or more that is narrower.

    So it is no longer rounded on the way. Variables and loads keep their types.
    """
    narrower = _ORDER[: _ORDER.index(dtype)]

    def is_narrower(node: Any) -> bool:
        return str(getattr(getattr(node, "ty", None), "dtype", "")) in narrower

    def widened(node: Any) -> Any:
        return node.astype(dtype) if is_narrower(node) else node

    def retype(node: Any) -> Any:
        if type(node).__name__ in _BINARY:
            return type(node)(widened(node.a), widened(node.b))
        if not is_narrower(node):
            return node
        if isinstance(node, tvm.tirx.FloatImm):
            return tvm.tirx.FloatImm(dtype, node.value)
        if isinstance(node, tvm.tirx.Cast):
            return node.value.astype(dtype)
        if isinstance(node, tvm.tirx.Select):
            return tvm.tirx.Select(node.condition, widened(node.true_value), widened(node.false_value))
        if isinstance(node, tvm.tirx.Let):
            return tvm.tirx.Let(node.var, node.value.astype(str(node.var.ty.dtype)), widened(node.body))
        if isinstance(node, tvm.ir.Call) and not node.op.name.endswith("reinterpret"):
            return tvm.ir.Call(node.op, [widened(argument) for argument in node.args], attrs=node.attrs, ret_ty=dtype)
        return node

    return tvm_ffi.structural_map(value, (tvm.ir.Expr, retype))
