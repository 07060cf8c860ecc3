"""Converters for what moves elements, and for the small sums and sorts that route tokens."""

import contextlib
from typing import Any

from tvm import relax, te, tirx

from ...nvgpu.statements import Expr, cast
from ...schedules.elementwise.expressions import substitute
from .call import Call, dtype_of
from .formulas import MOVES, Formula, Indices, NoFormulaError, broadcast, moved

_SHORT = 1024  # an axis on which each thread can afford to look at every element


def by_formula(call: Call) -> Any:
    """None unless its values follow from shapes."""
    with contextlib.suppress(NoFormulaError):
        formula = Formula(call.graph, call.node)
        return call.compute(
            "positions", call.shape, lambda at: substitute(formula.value, dict(zip(formula.indices, at, strict=True)))
        )
    return None


def _move(call: Call) -> Any:
    if call.arguments.get("step") == 1 and call.graph.has_shape(call["self"], call.shape):
        return call["self"]
    indices = [each for each in call.node.all_input_nodes if hasattr(each.meta["val"], "shape")]

    def element(at: Indices, *tensors: Any) -> Expr:
        return moved(
            call.graph, call.node, at, lambda node, where: tensors[indices.index(node)][tuple(where)].asobject()
        )

    return call.compute(call.node.target.__name__.partition(".")[0], call.shape, element, *map(call.value, indices))


def _cumsum(call: Call) -> Any:
    axis = call["dim"] % len(call.shape)
    if not (isinstance(length := call.shape[axis], tirx.IntImm) and length.value <= _SHORT):
        return None

    def element(at: Indices, x: Any) -> Expr:
        other = te.reduce_axis((0, length))
        value = cast(x[(*at[:axis], other, *at[axis + 1 :])].asobject(), call.dtype)
        return te.sum(tirx.Select(other.var <= at[axis], value, cast(0, call.dtype)), other)

    return call.compute("cumsum", call.shape, element, call["self"])


def _histc(call: Call) -> Any:
    low, high, bins = float(call["min"]), float(call["max"]), call["bins"]
    if low >= high:  # PyTorch then takes the tensor's own range
        return None

    def element(at: Indices, x: Any) -> Expr:
        value = cast(x[index := te.reduce_axis((0, x.shape[0]))].asobject(), "float32")
        own = tirx.min(cast((value - low) * bins / (high - low), "int64"), bins - 1)
        return te.sum(cast(tirx.all(value >= low, value <= high, own == at[0]), "int32"), index)

    return call.cast(call.compute("histc", call.shape, element, call.emit(relax.op.flatten(call["self"]))), call.dtype)


def _ordered(call: Call, count: Any, is_descending: bool) -> Any:
    """The first `count` values, and their places. Each counts those before it, so equal ones keep their order."""
    x, shape = call["self"], call.graph.shape_of(call.arguments["self"])
    axis = call["dim"] % len(shape)

    def along(at: Indices, index: Expr) -> tuple[Expr, ...]:
        return (*at[:axis], index, *at[axis + 1 :])

    def rank(at: Indices, x: Any) -> Expr:
        other = te.reduce_axis((0, x.shape[axis]))
        own, theirs = x[tuple(at)].asobject(), x[along(at, other)].asobject()
        low, high = (own, theirs) if is_descending else (theirs, own)
        is_less, is_same = low < high, tirx.EQ(low, high)
        if "float" in str(x.dtype):  # NaN is the largest
            is_less = tirx.any(is_less, tirx.all(tirx.isnan(high), tirx.Not(tirx.isnan(low))))
            is_same = tirx.any(is_same, tirx.all(tirx.isnan(high), tirx.isnan(low)))
        return te.sum(cast(tirx.any(is_less, tirx.all(is_same, other.var < at[axis])), "int32"), other)

    def place(at: Indices, ranks: Any) -> Expr:
        other = te.reduce_axis((0, ranks.shape[axis]))
        return te.sum(
            tirx.Select(ranks[along(at, other)] == cast(at[axis], "int32"), cast(other.var, "int64"), cast(0, "int64")),
            other,
        )

    kept = along(shape, shape[axis] if count is None else call.graph.size(count))
    wide = call.cast(x, "float32") if "float16" in str(x.ty.dtype) else x
    places = call.compute("place", kept, place, call.compute("rank", shape, rank, wide))
    return [call.compute("ordered", kept, lambda at, x, places: x[along(at, places[tuple(at)])], x, places), places]


def _topk(call: Call) -> Any:
    length = call.graph.shape_of(call.arguments["self"])[call["dim"]]
    return (
        _ordered(call, call.arguments["k"], call["largest"])
        if isinstance(length, tirx.IntImm) and length.value <= _SHORT
        else None
    )


def _sort(call: Call) -> Any:
    """Integers are sorted to route tokens. TVM's merge sort takes a kernel for each round, and suits long rows."""
    return _ordered(call, None, call["descending"]) if "int" in str(call["self"].ty.dtype) else None


def _index_put(call: Call) -> Any:
    """Along one axis. Each place looks for the last index that names it."""
    axes = [axis for axis, index in enumerate(call.arguments["indices"]) if index is not None]
    indices, axis = call.arguments["indices"][axes[0]], axes[0]
    if len(axes) > 1 or call["accumulate"] or "int" not in dtype_of(indices) or indices.meta["val"].ndim != 1:
        return None
    size = call.shape[axis]

    def writer(at: Indices, indices: Any) -> Expr:
        other = te.reduce_axis((0, indices.shape[0]))
        is_named = cast(indices[other].asobject(), "int64") % size == at[0]
        return te.max(tirx.Select(is_named, cast(other.var, "int32"), -1), other)

    def element(at: Indices, old: Any, writers: Any, values: Any) -> Expr:
        own = broadcast(call.graph, call.arguments["values"], [*at[:axis], writers[at[axis]], *at[axis + 1 :]])
        return tirx.if_then_else(writers[at[axis]] >= 0, values[tuple(own)], old[tuple(at)])

    writers = call.compute("writers", [size], writer, call.value(indices))
    return call.compute("index_put", call.shape, element, call["self"], writers, call["values"])


def _zeros(call: Call) -> Any:
    return call.emit(relax.op.zeros(call.shape, call.dtype))


def _cat(call: Call) -> Any:
    """PyTorch skips a tensor of [0], whatever the others' rank."""
    parts = [call.cast(each, call.dtype) for each in call["tensors"] if each.ty.ndim == len(call.shape)]
    return parts[0] if len(parts) == 1 else call.emit(relax.op.concat(parts, call["dim"]))


CONVERTERS = {
    "cat.default": _cat,
    **dict.fromkeys(MOVES, _move),
    **dict.fromkeys(("view.default", "_unsafe_view.default"), lambda call: call.reshape(call["self"], call.shape)),
    "permute.default": lambda call: call.permute(call["self"], call["dims"]),
    "expand.default": lambda call: call.emit(relax.op.broadcast_to(call["self"], call.shape)),
    **dict.fromkeys(("empty.memory_format", "empty_permuted.default", "empty_strided.default"), _zeros),
    "clone.default": lambda call: call["self"],
    "_to_copy.default": lambda call: call.cast(call["self"], call.dtype),
    "cumsum.default": _cumsum,
    "histc.default": _histc,
    "topk.default": _topk,
    "sort.default": _sort,
    "sort.stable": _sort,
    "index_put.default": _index_put,
}
