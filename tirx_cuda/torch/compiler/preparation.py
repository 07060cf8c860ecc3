"""Brings a graph into the form that the Relax pipeline compiles best. Reading a symbolic number adds a guard on it."""

from typing import Any

import torch
from torch._dynamo.source import FloatTensorSource, LocalSource
from torch.fx import GraphModule

from ...relax.importing.call import operator_of
from ...relax.importing.graphs import are_equal
from .nodes import example_of, symbol_of

aten = torch.ops.aten
_HEAD_AXES = {
    "aten.scaled_dot_product_attention.default": -3,
    "tirx_cuda.attention.default": -2,
    "tirx_cuda.attention_with_lse.default": -2,
}


def guard_floats(graph: GraphModule) -> None:
    """Guard on each float that is not an argument of the function, such as a norm's epsilon.

    With `dynamic=True`, Dynamo passes every float as a tensor, but the fusion passes need these as constants.
    """
    for node in graph.graph.find_nodes(op="placeholder"):
        source = getattr(node.meta.get("grapharg"), "source", None)
        if isinstance(source, FloatTensorSource) and not isinstance(source.base, LocalSource):
            for item in node.users:
                float(item.meta["example_value"])


def prepare(graph: Any) -> None:
    """Prepare AOTAutograd's graph."""
    for check in graph.find_nodes(op="call_function", target=aten._assert_tensor_metadata.default):
        graph.erase_node(check)  # tracing has passed it
    for view in graph.find_nodes(op="call_function", target=aten._unsafe_view.default):
        view.target = aten.view.default  # as `torch.export` writes it, and so as the importer's patterns expect it
    for view in graph.find_nodes(op="call_function", target=aten.as_strided.default):
        if _is_same_view(example_of(view), example_of(view.args[0])):
            view.target, view.args, view.kwargs = aten.alias.default, view.args[:1], {}
    _guard_signs(graph)
    _guard_attention(graph)


def _is_same_view(view: Any, base: Any) -> bool:
    """True if only the strides of axes of size 1 differ, as where global pooling marks its result as channels-last."""

    def layout(tensor: Any) -> list[Any]:
        strides = (stride for stride, size in zip(tensor.stride(), base.shape, strict=True) if not are_equal(size, 1))
        return [tensor.storage_offset(), *tensor.shape, *strides]

    return view.ndim == base.ndim and are_equal(layout(view), layout(base))


def _guard_signs(graph: Any) -> None:
    """A region takes an integer argument as the size of an empty tensor, so a negative one must be a constant."""
    for example in map(example_of, graph.find_nodes(op="placeholder")):
        if symbol_of(example) is not None and example < 0:
            int(example)


def _guard_attention(graph: Any) -> None:
    """Fix the head dimensions and the counts of heads, for which a kernel is compiled, and give K and V one length.

    Dynamo gives the two halves of a KV cache a symbol each. A guard that they are equal merges the symbols.
    """
    for node in graph.nodes:
        if (head_axis := _HEAD_AXES.get(operator_of(node))) is not None:
            q, k, v = map(example_of, node.args[:3])
            for key_size, value_size in zip(k.shape[-2::-1], v.shape[-2::-1], strict=False):
                bool(key_size == value_size)
            for example in (q, k, v):
                int(example.shape[-1])
                if example.ndim > 3 or head_axis == -2:  # SDPA's three axes may be a batch with no heads
                    int(example.shape[head_axis])
