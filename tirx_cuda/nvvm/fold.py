"""The pass that replaces a floating-point `T.nvvm` call on constants by its result."""

import struct
from typing import Any

import tvm
import tvm_ffi
from tvm.ir.prim.expr import BinaryOpExpr

from .floats import FloatPtx
from .op import op_of

__all__ = ["fold_constants"]

_INTEGERS = {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32)}


def fold_constants(node: Any) -> Any:
    """Fold the calls in a function, a statement or an expression, innermost first.

    A call is kept if the PTX ISA leaves any bit of its result unspecified, so that folding never changes a result.
    """
    rules = [(tvm.ir.Call, _fold), (tvm.tirx.FloatImm, _keep_digits), (tvm.tirx.Cast, _wrap_around)]
    return tvm_ffi.structural_map(node, rules)


def _wrap_around(cast: Any) -> Any:
    """Fold an integer cast of a constant. TVM's simplifier raises an error where the value does not fit the type."""
    dtype = str(cast.ty.dtype)
    if dtype not in _INTEGERS or not _is_integer_arithmetic(cast.value):
        return cast
    value = tvm.sym.Analyzer().simplify(cast.value)
    if not isinstance(value, tvm.tirx.IntImm):
        return cast
    span = 1 << cast.ty.dtype.bits
    least = 0 if dtype.startswith("u") else -span // 2
    return tvm.tirx.const((value.value - least) % span + least, dtype)


def _is_integer_arithmetic(node: Any) -> bool:
    """True for integer literals, and for casts and binary operations of those alone."""
    if isinstance(node, tvm.tirx.Cast):
        return _is_integer_arithmetic(node.value)
    is_binary = isinstance(node, BinaryOpExpr)
    return isinstance(node, tvm.tirx.IntImm) or (is_binary and all(map(_is_integer_arithmetic, (node.a, node.b))))


def _keep_digits(literal: Any) -> Any:
    """Replace a float64 literal with its bits if necessary.

    TVM prints 15 decimal places, which turns 1e-20 into zero.
    """
    if literal.ty.dtype != "float64" or float(f"{literal.value:.15f}") == literal.value:
        return literal
    return tvm.tirx.reinterpret("float64", tvm.tirx.const(int.from_bytes(struct.pack(">d", literal.value)), "uint64"))


def _fold(call: Any) -> Any:
    declared = op_of(call)
    if not declared or not declared.pure or not all(map(_is_constant, call.args)):
        return call
    use = declared.parse(call)
    if not isinstance(use.ptx, FloatPtx):
        return call
    from .evaluate import evaluate  # imported late, since most kernels have nothing to fold

    result = evaluate(use.ptx.instruction, list(use.operands.values()), str(call.ty.dtype))
    return call if result is None else result


def _is_constant(argument: Any) -> bool:
    if isinstance(argument, tvm.ir.Call):
        return argument.op == tvm.ir.Op.get("tirx.reinterpret") and _is_constant(argument.args[0])
    if isinstance(argument, tvm.tirx.Broadcast):
        return _is_constant(argument.value)
    if isinstance(argument, tvm.tirx.FloatImm):
        return bool(argument.ty.dtype.bits >= 16)  # CUDA's headers decide how a narrower literal is rounded
    return isinstance(argument, tvm.tirx.IntImm | tvm.ir.StringImm)
