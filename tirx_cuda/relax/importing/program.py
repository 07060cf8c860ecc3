"""Running TVM's importer on an exported program, with our converters before its own."""

import warnings
from typing import Any

import torch
from torch.fx import Node
from tvm import relax
from tvm.relax.frontend.torch import from_exported_program
from tvm.relax.frontend.torch.exported_program_translator import ExportedProgramImporter

from ...errors import InvalidArgumentError
from ...schedules.core.checks import dtype_name
from . import arithmetic, operators, products, tensors
from .call import Call, Graph, name_of

_CONVERTERS = tensors.CONVERTERS | arithmetic.CONVERTERS | products.CONVERTERS | operators.CONVERTERS
_ALIGNMENT = 64  # of a TVM tensor
# Decomposed, these would lose their types, or be many kernels.
_KEPT_WHOLE = ("linear", "matmul", "scaled_dot_product_attention", "layer_norm", "silu")


def import_program(program: Any, keep_params_as_input: bool) -> Any:
    if not isinstance(program, torch.export.ExportedProgram):
        raise InvalidArgumentError(
            f"exported_program is a {type(program).__name__}. Pass the result of torch.export.export(model, arguments)."
        )
    table = torch.export.default_decompositions()
    for name in _KEPT_WHOLE:
        table.pop(getattr(torch.ops.aten, name).default)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # PyTorch warns of its own internals
        program = _with_aligned_weights(program.run_decompositions(table))
    _require_convertible(program)
    graphs: dict[Any, Graph] = {}

    def convert(node: Node, importer: Any) -> Any:
        graph = graphs.get(importer.block_builder) or graphs.setdefault(importer.block_builder, Graph(importer))
        return _converted(Call(graph, node))

    names = {node.target.__name__ for node in program.graph.nodes if name_of(node).startswith(("aten.", "tirx_cuda."))}
    options = {"keep_params_as_input": keep_params_as_input, "run_ep_decomposition": False}
    mod = from_exported_program(program, custom_convert_map=dict.fromkeys(names, convert), **options)
    return relax.transform.DeadCodeElimination()(mod)


def _with_aligned_weights(program: Any) -> Any:
    """TVM takes others through NumPy, which has no bfloat16. Those of a mapped safetensors file are not aligned."""

    def aligned(tensor: Any) -> Any:
        if not isinstance(tensor, torch.Tensor) or (tensor.is_contiguous() and tensor.data_ptr() % _ALIGNMENT == 0):
            return tensor
        copy = tensor.detach().clone(memory_format=torch.contiguous_format)
        return torch.nn.Parameter(copy, requires_grad=False) if isinstance(tensor, torch.nn.Parameter) else copy

    tensors = {
        name: {key: aligned(each) for key, each in getattr(program, name).items()}
        for name in ("state_dict", "constants")
    }
    same = {
        name: getattr(program, name) for name in ("graph", "graph_signature", "range_constraints", "module_call_graph")
    }
    return torch.export.ExportedProgram(program.graph_module, **same, **tensors)


def _require_convertible(program: Any) -> None:
    known = ExportedProgramImporter().convert_map.keys() | _CONVERTERS.keys()
    calls = [node for node in program.graph.nodes if node.op == "call_function"]
    if missing := sorted(
        {
            name_of(node)
            for node in calls
            if node.target.__name__ not in (operators.OWN_CONVERTERS if _is_ours(node) else known)
        }
    ):
        raise InvalidArgumentError(f"Relax has no converter for {', '.join(missing)}. Write those in other operators.")
    kinds = torch.export.graph_signature.OutputKind
    if changed := [each.target for each in program.graph_signature.output_specs if each.kind is not kinds.USER_OUTPUT]:
        raise InvalidArgumentError(
            f"The model changes {changed[0]} in place, which a Relax function would not. Call model.eval(), or pass "
            "such state in and return its new value."
        )


def _is_ours(node: Node) -> bool:
    return name_of(node).startswith("tirx_cuda.")


def _converted(call: Call) -> Any:
    """A converter of ours gives None for a case that it leaves to TVM's. Either result then gets PyTorch's type."""
    node, name, expected = call.node, call.node.target.__name__, call.node.meta.get("val")
    is_tensor = isinstance(expected, torch.Tensor)
    result = tensors.by_formula(call) if is_tensor else None
    if result is None and (own := (operators.OWN_CONVERTERS if _is_ours(node) else _CONVERTERS).get(name)):
        result = own(call)
    if result is None:
        if name not in call.graph.stock:
            raise InvalidArgumentError(f"Relax has no converter for {name_of(node)} with the arguments {node.args}.")
        result = call.graph.stock[name](node)
    if is_tensor:
        return call.cast(call.graph.builder.normalize(result), dtype_name(expected.dtype))
    if isinstance(expected, tuple | list) and isinstance(result, list):
        return [call.cast(each, dtype_name(own.dtype)) for each, own in zip(result, expected, strict=False)]
    return result
