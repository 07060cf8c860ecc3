"""Tensors that follow from shapes alone, such as positions and masks, as expressions of their indices.

One that is known so takes one kernel, however many operators made it, and an attention can see that it is causal.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import tvm
from torch.fx import Node
from tvm import tirx

from ...nvgpu.statements import Expr, cast
from .call import Graph, arguments_of, dtype_of, name_of

Indices = Sequence[Expr]
Read = Callable[[Any, Indices], Expr]
"""An element of an argument."""

_BINARY: dict[str, Callable[[Expr, Expr], Expr]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "eq": tirx.EQ,
    "ne": tirx.NE,
    "le": tirx.LE,
    "lt": tirx.LT,
    "ge": tirx.GE,
    "gt": tirx.GT,
}
_LOGICAL = {"bitwise_and": tirx.And, "bitwise_or": tirx.Or, "logical_and": tirx.And, "logical_or": tirx.Or}
MOVES = ("slice.Tensor", "select.int", "index.Tensor", "gather.default", "embedding.default", "index_select.default")
"""The operators that `moved` takes."""


class NoFormulaError(Exception):
    pass


def moved(graph: Graph, node: Node, at: Indices, read: Read, *, clamps: bool = True) -> Expr:
    """An element of an operator that only moves elements. It `clamps` an index from a tensor to its axis."""
    given, kind = arguments_of(node), name_of(node).split(".")[1]
    source = given.get("self") or given["weight"]
    shape, at = graph.shape_of(source), list(at)
    axis = given.get("dim", 0) % len(shape)

    def position(value: Any, size: Expr) -> Expr:
        """Negative ones count from the end."""
        number = graph.size(value)
        return (
            tirx.Select(number < 0, number + size, number) if isinstance(value, Node) else number + size * (value < 0)
        )

    def picked(index: Node, where: Indices, size: Expr) -> Expr:
        number = cast(read(index, broadcast(graph, index, where)), "int64")
        number = tirx.Select(number < 0, number + size, number)
        return tirx.max(tirx.min(number, size - 1), 0) if clamps else number

    if kind == "slice":
        at[axis] = tirx.max(position(given["start"] or 0, shape[axis]), 0) + at[axis] * graph.size(given["step"])
    elif kind == "select":
        at.insert(axis, position(given["index"], shape[axis]))
    elif kind == "gather":
        at[axis] = picked(given["index"], at, shape[axis])
    elif kind == "index_select":
        at[axis] = picked(given["index"], at[axis : axis + 1], shape[axis])
    elif kind == "embedding":
        at = [picked(given["indices"], at[:-1], shape[0]), at[-1]]
    else:
        axes = [each for each, index in enumerate(given["indices"]) if index is not None]
        count, first = len(at) - len(shape) + len(axes), axes[0] if axes[-1] - axes[0] < len(axes) else 0
        where, at = at[first : first + count], at[:first] + at[first + count :]
        for each in axes:
            at.insert(each, picked(given["indices"][each], where, shape[each]))
    return read(source, at)


def broadcast(graph: Graph, node: Node, at: Indices) -> list[Expr]:
    """The indices into a tensor that is broadcast."""
    shape = graph.shape_of(node)
    return [
        0 if isinstance(size, tirx.IntImm) and size.value == 1 else index
        for size, index in zip(shape, at[len(at) - len(shape) :], strict=True)
    ]


class Formula:
    """A node's element at `indices`, simplified. It raises `NoFormulaError` if that depends on a tensor's values."""

    def __init__(self, graph: Graph, node: Node) -> None:
        self._graph, self.analyzer = graph, tvm.sym.Analyzer()
        self.indices = [self._index_below(size) for size in graph.shape_of(node)]
        self.value = self._element(node, self.indices)

    def _index_below(self, size: Expr) -> Expr:
        self.analyzer.bind(index := tirx.Var("index", "int64"), tvm.ir.Range(cast(0, "int64"), size))
        return index

    def _element(self, node: Any, at: Indices) -> Expr:
        if not isinstance(node, Node) or not hasattr(node.meta["val"], "shape"):
            return self._graph.size(node)
        if not name_of(node).startswith("aten.") or "float" in dtype_of(node):
            raise NoFormulaError
        at = [cast(index, "int64") for index in at]
        return self.analyzer.simplify(cast(self._of_operator(node, at), dtype_of(node)), 3)

    def _of_operator(self, node: Node, at: list[Expr]) -> Expr:
        graph, given, kind = self._graph, arguments_of(node), name_of(node).split(".")[1]

        def operand(name: str) -> Expr:
            value = given[name]
            if isinstance(value, float):
                raise NoFormulaError
            is_tensor = isinstance(value, Node) and hasattr(value.meta["val"], "shape")
            return self._element(value, broadcast(graph, value, at) if is_tensor else ())

        if name_of(node).removeprefix("aten.") in MOVES:
            return moved(graph, node, at, self._element, clamps=False)
        if kind in _BINARY and given.get("alpha", 1) == 1:
            return _BINARY[kind](cast(operand("self"), "int64"), cast(operand("other"), "int64"))
        if kind in _LOGICAL and dtype_of(node) == "bool":
            return _LOGICAL[kind](cast(operand("self"), "bool"), cast(operand("other"), "bool"))
        if kind in ("expand", "clone", "alias", "_to_copy"):
            return operand("self")
        if kind == "unsqueeze":
            return self._element(
                given["self"], [each for axis, each in enumerate(at) if axis != given["dim"] % len(at)]
            )
        if kind == "arange" and "step" in given:
            return operand("start") + at[0] * operand("step")
        if kind == "full":
            return operand("fill_value")
        if kind == "cat":
            return self._joined(given["tensors"], given["dim"] % len(at), at)
        if kind == "cumsum" and self._is_zero(given["self"]):
            return 0
        raise NoFormulaError

    def _joined(self, parts: list[Node], axis: int, at: list[Expr]) -> Expr:
        if len(parts) == 1:
            return self._element(parts[0], at)
        length = self._graph.shape_of(parts[0])[axis]
        rest = self._joined(parts[1:], axis, [*at[:axis], at[axis] - length, *at[axis + 1 :]])
        first = self._element(parts[0], at)
        with self.analyzer.constraint_scope(at[axis] < length):
            is_one_formula = self.analyzer.can_prove(tirx.And(first <= rest, first >= rest))
        return rest if is_one_formula else tirx.Select(at[axis] < length, first, rest)

    def _is_zero(self, node: Node) -> bool:
        at = [self._index_below(size) for size in self._graph.shape_of(node)]
        return bool(self.analyzer.can_prove(cast(self._element(node, at), "int64") == 0))
