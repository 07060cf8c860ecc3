"""Expressions as graphs, in which a value that is used twice is one node.

TVM's own walks treat them as trees, so their cost doubles with each reuse. These visit each node once.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tvm
from tvm import tirx

from ...nvgpu.statements import Expr, cast

_MOST_WRITTEN_OUT = 2000  # nodes
_FIELDS = {
    tirx.Cast: ("value",),
    tirx.Not: ("a",),
    tirx.BitwiseNot: ("a",),
    tirx.Select: ("condition", "true_value", "false_value"),
    tirx.Let: ("value", "body"),
}


def dtype_of(value: Expr) -> str:
    return str(getattr(value.ty, "dtype", ""))


def name_of(node: Expr) -> str:
    """That of the op that it calls, without the prefix "tirx." or "prim.", or else that of its class."""
    if isinstance(node, tvm.ir.Call):
        return str(getattr(node.op, "name", "")).removeprefix("tirx.").removeprefix("prim.")
    return type(node).__name__


def identity(node: Expr) -> int:
    """It stands for the node for as long as something holds that."""
    return int(node.__chandle__())


def operands_of(node: Expr) -> list[Expr]:
    if isinstance(node, tvm.ir.Call):
        return list(node.args)
    if isinstance(node, tvm.ir.TensorLoad):
        return list(node.indices)
    return [getattr(node, field) for field in _FIELDS.get(type(node), ("a", "b") if hasattr(type(node), "b") else ())]


def rebuilt(node: Expr, operands: Sequence[Expr], dtype: str | None = None) -> Expr:
    """The same operation on other operands. A call or a cast keeps its type, unless `dtype` gives another."""
    if dtype is None and all(new.same_as(old) for new, old in zip(operands, operands_of(node), strict=True)):
        return node
    if isinstance(node, tvm.ir.Call):
        return tvm.ir.Call(node.op, operands, attrs=node.attrs, ret_ty=dtype or node.ty)
    if isinstance(node, tvm.ir.TensorLoad):
        return node.source[tuple(operands)]
    if isinstance(node, tirx.Cast):
        return tirx.Cast(dtype or dtype_of(node), *operands)
    return tirx.Let(node.var, *operands) if isinstance(node, tirx.Let) else type(node)(*operands)


def nodes_of(*values: Expr, is_leaf: Callable[[Expr], object] = lambda node: False) -> list[Expr]:
    """Each once, after its operands."""
    ordered: dict[int, Expr] = {}
    waiting = [(value, False) for value in reversed(values)]
    while waiting:
        node, is_expanded = waiting.pop()
        if identity(node) in ordered:
            continue
        if is_expanded or is_leaf(node):
            ordered[identity(node)] = node
        else:
            waiting += [(node, True), *((each, False) for each in reversed(operands_of(node)))]
    return list(ordered.values())


def fold(
    value: Expr, combine: Callable[[Expr, list[Any]], Any], is_leaf: Callable[[Expr], object] = lambda node: False
) -> Any:
    """`combine(node, results of its operands)`, from the leaves up."""
    results: dict[int, Any] = {}
    for node in nodes_of(value, is_leaf=is_leaf):
        operands = [] if is_leaf(node) else [results[identity(each)] for each in operands_of(node)]
        results[identity(node)] = combine(node, operands)
    return results[identity(value)]


def transform(value: Expr, change: Callable[[Expr], Expr]) -> Expr:
    """`change` gets each node with its operands changed already."""
    return fold(value, lambda node, operands: change(rebuilt(node, operands)))


def substitute(value: Expr, values: Mapping[Any, Expr]) -> Expr:
    """Each variable's value is converted to its type."""

    def swap(node: Expr) -> Expr:
        return cast(values[node], dtype_of(node)) if isinstance(node, tvm.ir.Var) and node in values else node

    return transform(value, swap) if values and isinstance(value, tvm.ir.Expr) else value


def without_lets(value: Expr) -> Expr:
    return transform(
        value, lambda node: substitute(node.body, {node.var: node.value}) if isinstance(node, tirx.Let) else node
    )


def variables_of(*values: Expr) -> list[Any]:
    return [node for node in nodes_of(*values) if isinstance(node, tvm.ir.Var)]


def tree_size(value: Expr) -> int:
    """The nodes that it has when it is written out."""
    return int(fold(value, lambda _, sizes: 1 + sum(sizes)))


def name_shared(value: Expr, bind: Callable[[Expr], Expr]) -> Expr:
    """The expression as a tree. `bind` gets each operation that is used twice, and gives what stands for it."""
    uses: dict[int, int] = {}
    for operand in (operand for node in nodes_of(value) for operand in operands_of(node)):
        uses[identity(operand)] = uses.get(identity(operand), 0) + 1

    def combine(node: Expr, operands: list[Expr]) -> Expr:
        is_shared = operands and uses.get(identity(node), 0) > 1 and not isinstance(node, tvm.ir.TensorLoad)
        return bind(rebuilt(node, operands)) if is_shared else rebuilt(node, operands)

    return fold(value, combine)


def as_text(value: Expr) -> str:
    """Tuning records know an expression by this text. Only one that is too long to write out names its shared parts."""
    steps: list[tuple[Any, Expr]] = []

    def bind(part: Expr) -> Expr:
        steps.append((tvm.tirx.Var(f"t{len(steps)}", part.ty), part))
        return steps[-1][0]

    def text(part: Expr) -> str:
        return " ".join(part.script(verbose_expr=False).split())

    last = value if tree_size(value) <= _MOST_WRITTEN_OUT else name_shared(without_lets(value), bind)
    return "".join(f"{var.name} = {text(part)}; " for var, part in steps) + text(last)
