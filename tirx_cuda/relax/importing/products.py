"""Converters for PyTorch's products. Sums are float32, operands keep their types, and no weight is copied."""

import contextlib
from typing import Any

import tvm
from torch.fx import Node
from tvm import relax, te, tirx

from ...nvgpu.statements import Expr, cast
from ...schedules.elementwise.precision import HALVES
from .call import Call, arguments_of, name_of
from .formulas import Formula, NoFormulaError

_TOKENS_FIRST = (0, 2, 1, 3)


def sum_dtype(tensor: Any) -> str:
    return "float32" if str(tensor.ty.dtype) in HALVES else str(tensor.ty.dtype)


def product(call: Call, a: Any, b: Any) -> Any:
    """`a @ b`, not yet rounded. A B that is the transpose of a stored matrix is read where it lies."""
    made = call.graph.builder.lookup_binding(b) if b.ty.ndim == 2 else None
    if getattr(getattr(made, "op", None), "name", "") == "relax.permute_dims":
        return _dense(call, a, call.transpose(b))
    return call.emit(relax.op.matmul(a, b, out_dtype=sum_dtype(a)))


def _dense(call: Call, x: Any, weight: Any) -> Any:
    dtype = sum_dtype(x)

    def element(at: Any, x: Any, weight: Any) -> Expr:
        k = te.reduce_axis((0, weight.shape[1]), "k")
        return te.sum(cast(x[(*at[:-1], k)].asobject(), dtype) * cast(weight[at[-1], k].asobject(), dtype), k)

    return call.compute("linear", [*x.ty.shape.values[:-1], weight.ty.shape.values[0]], element, x, weight)


def plus(call: Call, sums: Any, addend: Any) -> Any:
    return sums if addend is None else call.emit(sums + call.cast(addend, str(sums.ty.dtype)))


def _linear(call: Call) -> Any:
    x, weight = call["input"], call["weight"]
    return plus(call, _dense(call, x, weight) if weight.ty.ndim == 2 else product(call, x, weight), call["bias"])


def _addmm(call: Call) -> Any:
    return (
        plus(call, product(call, call["mat1"], call["mat2"]), call["self"])
        if call["alpha"] == call["beta"] == 1
        else None
    )


def _convolution(call: Call) -> Any:
    x, bias = call["input"], call["bias"]
    axes = x.ty.ndim - 2
    if call["transposed"]:
        return None
    options = {
        name: list(call[own]) * (axes // len(call[own]))
        for name, own in (("strides", "stride"), ("padding", "padding"), ("dilation", "dilation"))
    }
    sums = call.emit(
        getattr(relax.op.nn, f"conv{axes}d")(
            x, call["weight"], groups=call["groups"], out_dtype=sum_dtype(x), **options
        )
    )
    return plus(call, sums, bias if bias is None else call.reshape(bias, [1, call.shape[1], *[1] * axes]))


def _attention(call: Call) -> Any:
    """Relax has the tokens before the heads, and takes grouped queries as they are."""
    given = call.arguments
    if call["query"].ty.ndim != 4 or given["dropout_p"]:
        return None
    keys, values = _without_repeats(given["key"]), _without_repeats(given["value"])
    if keys.meta["val"].shape[1] != values.meta["val"].shape[1]:
        keys, values = given["key"], given["value"]
    q, k, v = (call.permute(call.value(each), _TOKENS_FIRST) for each in (given["query"], keys, values))
    mask = {"causal_mask": "TopLeft"} if given["is_causal"] else {} if given["attn_mask"] is None else _mask(call)
    scale = None if given["scale"] is None else tirx.FloatImm("float32", given["scale"])
    return call.permute(call.emit(relax.op.nn.attention(q, k, v, scale=scale, **mask)), _TOKENS_FIRST)


def _mask(call: Call) -> dict[str, Any]:
    """One that provably hides nothing, or just the later keys, needs no tensor."""
    node, (queries, keys) = call.arguments["attn_mask"], (call[name].ty.shape.values[2] for name in ("query", "key"))
    with contextlib.suppress(NoFormulaError):
        formula = Formula(call.graph, node)
        if formula.analyzer.can_prove(formula.value):
            return {}
        row, column = formula.indices[-2:]
        is_causal = formula.analyzer.simplify(column <= row + (keys - queries), 3)
        if tvm.sym.Analyzer().can_prove_equal(call.graph.shape_of(node)[-2], queries) and _agree(formula, is_causal):
            return {"causal_mask": "BottomRight"}
    if (key := ("bias", node, call.dtype)) not in call.graph.shared:
        bias, zero, hidden = call.value(node), cast(0.0, call.dtype), cast(-float("inf"), call.dtype)
        if str(bias.ty.dtype) == "bool":
            bias = call.compute(
                "bias", bias.ty.shape.values, lambda at, mask: tirx.Select(mask[at], zero, hidden), bias
            )
        call.graph.shared[key] = call.reshape(bias, [*[1] * (4 - bias.ty.ndim), *bias.ty.shape.values])
    return {"bias": call.graph.shared[key]}


def _agree(formula: Formula, other: Expr) -> bool:
    def implies(premise: Expr, conclusion: Expr) -> bool:
        with formula.analyzer.constraint_scope(premise):
            return bool(formula.analyzer.can_prove(conclusion))

    return implies(formula.value, other) and implies(other, formula.value)


def _without_repeats(node: Node) -> Node:
    """Keys or values before each head was repeated: by a new axis after the heads, expanded, and merged with them."""
    current, shape = node, node.meta["val"].shape
    for wanted in ("aten.view.default", "aten.expand.default", "aten.unsqueeze.default"):
        if name_of(current := _without_copies(current)) != wanted or (
            wanted != "aten.view.default" and current.meta["val"].ndim != 5
        ):
            return node
        last, current = current, current.args[0]
    source = current.meta["val"].shape
    is_repeat = arguments_of(last)["dim"] % 5 == 2 and all(str(source[axis]) == str(shape[axis]) for axis in (0, 2, 3))
    return (
        current
        if is_repeat and str(source[1]) == str(_without_copies(_without_copies(node).args[0]).meta["val"].shape[1])
        else node
    )


def _without_copies(node: Node) -> Node:
    while name_of(node) in ("aten.clone.default", "aten.slice.Tensor") and str(node.args[0].meta["val"].shape) == str(
        node.meta["val"].shape
    ):
        node = node.args[0]
    return node


CONVERTERS = {
    "linear.default": _linear,
    "matmul.default": lambda call: product(call, call["self"], call["other"]),
    **dict.fromkeys(("mm.default", "bmm.default"), lambda call: product(call, call["self"], call["mat2"])),
    "addmm.default": _addmm,
    "convolution.default": _convolution,
    "scaled_dot_product_attention.default": _attention,
}
