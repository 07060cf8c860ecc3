"""Converters that compute as PyTorch does: 16-bit floats in float32, and mixed types in the one that it promotes to."""

import math
from collections.abc import Callable
from typing import Any

from torch.fx import Node
from tvm import relax, te, tirx

from ...nvgpu.statements import Expr, cast
from ...schedules.elementwise.precision import HALVES
from .call import Call, dtype_of

_IN_FLOAT32 = (
    *("gelu", "silu", "sigmoid", "tanh", "exp", "log", "sqrt", "rsqrt", "reciprocal", "erf", "sin", "cos", "_softmax"),
    *("_log_softmax", "native_group_norm", "avg_pool2d", "_adaptive_avg_pool2d"),
)


def _wide(dtype: str) -> str:
    return "float32" if dtype in HALVES else dtype


def _operand(call: Call, value: Any, dtype: str) -> Any:
    if not isinstance(value, Node):
        return relax.const(value, dtype)
    if hasattr(value.meta["val"], "shape"):
        return call.cast(call.value(value), dtype)
    return call.compute("size", [], lambda _: cast(call.graph.size(value), dtype))


def _has_type(value: Any, dtype: str) -> bool:
    return isinstance(value, Node) and hasattr(value.meta["val"], "shape") and dtype_of(value) == dtype


def _divide(call: Call) -> Any:
    mode, is_float = call["rounding_mode"], "float" in call.dtype
    if mode != "trunc":
        return _binary(relax.op.floor_divide if mode else relax.op.divide)(call)
    return _binary((lambda *pair: relax.op.trunc(relax.op.divide(*pair))) if is_float else relax.op.divide)(call)


def _binary(operator: Callable[[Any, Any], Any]) -> Callable[[Call], Any]:
    def convert(call: Call) -> Any:
        dtype, alpha = _wide(call.dtype), call.arguments.get("alpha", 1)
        if dtype == "bool":
            return None
        if alpha == 1 and all(_has_type(call.arguments[name], call.dtype) for name in ("self", "other")):
            return call.emit(operator(call["self"], call["other"]))  # it is rounded once all the same
        first, second = (_operand(call, call.arguments[name], dtype) for name in ("self", "other"))
        second = second if alpha == 1 else call.emit(second * _operand(call, alpha, dtype))
        return call.cast(call.emit(operator(first, second)), call.dtype)

    return convert


def _comparison(operator: Callable[[Any, Any], Any]) -> Callable[[Call], Any]:
    def convert(call: Call) -> Any:
        """TVM's converter would cut a float to the type of the integers that it is compared with."""
        if not isinstance(other := call.arguments["other"], float) or "float" in dtype_of(call.arguments["self"]):
            return None
        return call.emit(operator(call.cast(call["self"], "float32"), relax.const(other, "float32")))

    return convert


def _in_float32(call: Call) -> Any:
    """TVM's own converter, on widened tensors."""
    environment, inputs = (
        call.graph.importer.env,
        [each for each in call.node.all_input_nodes if hasattr(each.meta["val"], "shape")],
    )
    narrow = {each: environment[each] for each in inputs if dtype_of(each) in HALVES}
    environment.update({each: call.cast(value, "float32") for each, value in narrow.items()})
    result = call.graph.stock[call.node.target.__name__](call.node)
    environment.update(narrow)
    return result


def _power(call: Call) -> Any:
    if call["exponent"] not in (2, 3):
        return _in_float32(call)
    return call.emit(
        math.prod([x := call.cast(call["self"], _wide(call.dtype))] * (int(call["exponent"]) - 1), start=x)
    )


def _batch_norm(call: Call) -> Any:
    """As a factor and a term for each channel, which TVM works out once if the statistics are constants."""
    x, names = (
        call["input"],
        [name for name in ("running_mean", "running_var", "weight", "bias") if call[name] is not None],
    )
    shape, eps = [1, x.ty.shape.values[1], *[1] * (x.ty.ndim - 2)], call["eps"]

    def folded(at: Any, *tensors: Any) -> tuple[Expr, Expr]:
        own = {name: cast(each[at[1]].asobject(), "float32") for name, each in zip(names, tensors, strict=True)}
        factor = own.get("weight", 1.0) / tirx.sqrt(own["running_var"] + eps)
        return factor, own.get("bias", 0.0) - own["running_mean"] * factor

    factor, term = (
        call.compute(name, shape, lambda *each, part=part: folded(*each)[part], *(call[each] for each in names))
        for part, name in enumerate(("factor", "term"))
    )
    return [call.cast(call.emit(call.cast(x, "float32") * factor + term), str(x.ty.dtype))]


def _layer_norm(call: Call) -> Any:
    """One kernel, which takes the variance about the mean."""
    tensors = [call[name] for name in ("input", "weight", "bias") if call[name] is not None]
    x, *others = inputs = [te.placeholder(list(each.ty.shape.values), str(each.ty.dtype)) for each in tensors]
    outer, count = len(x.shape) - len(call["normalized_shape"]), float(math.prod(call["normalized_shape"]))

    def wide(tensor: Any, *at: Expr) -> Expr:
        return cast(tensor[at].asobject(), _wide(call.dtype))

    def total(term: Callable[..., Expr], name: str) -> Any:
        axes = [te.reduce_axis((0, size)) for size in x.shape[outer:]]
        return te.compute(x.shape[:outer], lambda *at: te.sum(term(*at, *axes), axes), name=name)

    def centred(*at: Expr) -> Expr:
        return wide(x, *at) - sums[at[:outer]] / count

    def element(*at: Expr) -> Expr:
        value = centred(*at) * tirx.rsqrt(squares[at[:outer]] / count + call["eps"])
        value = value * wide(others[0], *at[outer:]) if call["weight"] is not None else value
        return cast(value + wide(others[-1], *at[outer:]) if call["bias"] is not None else value, call.dtype)

    sums = total(lambda *at: wide(x, *at), "sums")
    squares = total(lambda *at: centred(*at) * centred(*at), "squares")
    return call.call_te("layer_norm", inputs, te.compute(x.shape, element, name="layer_norm"), tensors)


_ARITHMETIC = {"add": relax.op.add, "sub": relax.op.subtract, "mul": relax.op.multiply, "div": relax.op.divide}
_ORDERS = {"lt": relax.op.less, "le": relax.op.less_equal, "gt": relax.op.greater, "ge": relax.op.greater_equal}
_ORDERS |= {"eq": relax.op.equal, "ne": relax.op.not_equal}
CONVERTERS = {
    **{f"{name}.{kind}": _binary(each) for name, each in _ARITHMETIC.items() for kind in ("Tensor", "Scalar")},
    **{f"{name}.Scalar": _comparison(each) for name, each in _ORDERS.items()},
    **dict.fromkeys((*(f"{name}.default" for name in _IN_FLOAT32), "mean.dim", "sum.dim_IntList"), _in_float32),
    "div.Tensor_mode": _divide,
    "pow.Tensor_Scalar": _power,
    "_native_batch_norm_legit_no_training.default": _batch_norm,
    "layer_norm.default": _layer_norm,
}
