"""`Call`: one node of PyTorch's graph, as a converter sees it."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
import tvm
from torch.fx import Node
from tvm import relax, te

from ...errors import InvalidArgumentError
from ...frontends.matching.dataflow import find
from ...nvgpu.statements import Expr, cast
from ...schedules.core.checks import dtype_name

_SYMPY: dict[str, Callable[[Expr, Expr], Expr]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": tvm.tirx.max,
    "Min": tvm.tirx.min,
}


def name_of(node: Any) -> str:
    """Of the operator that it calls, such as "aten.add.Tensor"."""
    return str(node.target) if isinstance(node, Node) and node.op == "call_function" else ""


def arguments_of(node: Node) -> dict[str, Any]:
    """By the names of the operator's schema, with its defaults."""
    schema = node.target._schema.arguments
    defaults = {each.name: each.default_value if each.has_default_value() else None for each in schema}
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


def dtype_of(node: Node) -> str:
    return dtype_name(node.meta["val"].dtype)


class Graph:
    """The state of one import."""

    def __init__(self, importer: Any) -> None:
        self.importer, self.builder, self.stock = importer, importer.block_builder, importer.create_convert_map()
        self.shared: dict[Any, Any] = {}  # what several nodes derive from the same tensor
        self._symbols = {
            size.node.expr: own
            for node, value in importer.env.items()
            if node.op == "placeholder"
            for size, own in zip(node.meta["val"].shape, value.ty.shape.values, strict=True)
            if isinstance(size, torch.SymInt)
        }

    @functools.cached_property
    def variables(self) -> list[Any]:
        return list(dict.fromkeys(find(tvm.ir.Var, list(self._symbols.values()))))

    @staticmethod
    def has_shape(tensor: Any, shape: Sequence[Expr]) -> bool:
        pairs = zip(tensor.ty.shape.values, shape, strict=False)
        return tensor.ty.ndim == len(shape) and all(tvm.sym.Analyzer().can_prove_equal(*each) for each in pairs)

    def shape_of(self, node: Node) -> list[Expr]:
        """As PyTorch has worked it out. TVM's own rules would wrap a symbolic size in minima and maxima."""
        return [self.size(each) for each in node.meta["val"].shape]

    def size(self, value: Any) -> Expr:
        """Of a number, or a node or an expression of PyTorch's symbolic sizes."""
        value = value.meta["val"] if isinstance(value, Node) else value
        value = value.node.expr if isinstance(value, torch.SymInt) else value
        if isinstance(value, int | sympy.Integer):
            return cast(int(value), "int64")
        if value in self._symbols:
            return self._symbols[value]
        if isinstance(value, sympy.Pow) and value.exp.is_positive:
            return functools.reduce(operator.mul, [self.size(value.base)] * int(value.exp))
        if combine := _SYMPY.get(type(value).__name__):
            return functools.reduce(combine, map(self.size, value.args))
        raise InvalidArgumentError(
            f"The size {value} depends on the values in a tensor. Export a form of the model whose shapes follow from "
            "its inputs' shapes."
        )


class Call:
    def __init__(self, graph: Graph, node: Node) -> None:
        self.graph, self.node, self.emit = graph, node, graph.builder.emit

    @functools.cached_property
    def arguments(self) -> dict[str, Any]:
        return arguments_of(self.node)

    @property
    def shape(self) -> list[Expr]:
        return self.graph.shape_of(self.node)

    @property
    def dtype(self) -> str:
        return dtype_of(self.node)

    def __getitem__(self, name: str) -> Any:
        """An argument, with Relax's values in place of nodes."""
        return torch.fx.node.map_arg(self.arguments[name], self.value)

    def value(self, node: Node) -> Any:
        return self.graph.importer.env[node]

    def cast(self, tensor: Any, dtype: str) -> Any:
        return tensor if str(tensor.ty.dtype) == dtype else self.emit(relax.op.astype(tensor, dtype))

    def reshape(self, tensor: Any, shape: Sequence[Expr]) -> Any:
        shape = [cast(each, "int64") for each in shape]
        return tensor if self.graph.has_shape(tensor, shape) else self.emit(relax.op.reshape(tensor, shape))

    def permute(self, tensor: Any, axes: Sequence[int]) -> Any:
        """Two in a row become one, or none."""
        axes, made = [axis % len(axes) for axis in axes], self.graph.builder.lookup_binding(tensor)
        if getattr(getattr(made, "op", None), "name", "") == "relax.permute_dims" and made.attrs.axes is not None:
            tensor, axes = made.args[0], [int(made.attrs.axes[axis]) % len(axes) for axis in axes]
        return tensor if axes == sorted(axes) else self.emit(relax.op.permute_dims(tensor, axes))

    def transpose(self, tensor: Any) -> Any:
        return self.permute(tensor, [*range(tensor.ty.ndim - 2), -1, -2])

    def compute(self, name: str, shape: Sequence[Expr], element: Callable[..., Expr], *tensors: Any) -> Any:
        """A tensor of `element(indices, *tensors)`."""
        inputs = [te.placeholder(list(each.ty.shape.values), str(each.ty.dtype)) for each in tensors]
        result = te.compute(list(shape), lambda *at: element(at, *inputs), name=name)
        return self.call_te(name, inputs, result, tensors)

    def call_te(self, name: str, inputs: Sequence[Any], result: Any, tensors: Sequence[Any]) -> Any:
        """`result` is made from placeholders with the graph's symbolic sizes. The callee gets copies of those."""
        shapes = [size for each in (*inputs, result) for size in each.shape]
        bodies = find(tvm.tirx.BufferStore, te.create_prim_func([*inputs, result]).body)
        used = set(find(tvm.ir.Var, [shapes, bodies])) - set(shapes)
        sizes = [var for var in self.graph.variables if var in used]
        func = tvm.s_tir.renew_defs(te.create_prim_func([*inputs, *sizes, result])).without_attr("global_symbol")
        return self.call_function(name, func, [*tensors, *sizes], list(result.shape), str(result.dtype))

    def call_function(self, name: str, func: Any, arguments: Sequence[Any], shape: Sequence[Expr], dtype: str) -> Any:
        callee, ty = (
            self.graph.builder.add_func(func, name),
            relax.TensorType([cast(each, "int64") for each in shape], dtype),
        )
        return self.emit(tvm.ir.Call("relax.call_tir", [callee, relax.Tuple(list(arguments))], ty_args=[ty]))
