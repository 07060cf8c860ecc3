"""Converters for the operators of `tirx_cuda.torch`, and for PyTorch's grouped GEMM."""

import math
from dataclasses import replace
from typing import Any

import tvm
from tvm import tirx

from ...errors import InvalidArgumentError
from ...frontends import attention_calls
from ...frontends.calls import Options, pose
from ...frontends.checkpoints.packed_weights import Packing
from ...frontends.views import compact
from ...nvgpu.statements import cast
from ...schedules import Epilogue, Gemm
from ...schedules.core.checks import dtype_name
from ...schedules.core.problem import Problem
from ...schedules.declared import declared_function
from ...schedules.experts import Experts
from ...schedules.gemm.epilogue import ACTIVATIONS
from ..sizes import Sizes
from .call import Call
from .products import plus, product

_STORED_TRANSPOSED = ("b", "b2", "b_scale", "b2_scale")


def _matmul(call: Call) -> Any:
    sums = plus(call, product(call, call["a"], call["b"]), call["bias"])
    if activation := call["activation"]:
        sums = call.compute(activation, call.shape, lambda at, x: ACTIVATIONS[activation](x[at].asobject()), sums)
    if call["b2"] is not None:
        sums = call.emit(sums * plus(call, product(call, call["a"], call["b2"]), call["bias2"]))
    return plus(call, sums, call["residual"])


def _declared(call: Call, problem: Problem, tensors: dict[str, Any], sizes: dict[str, Any]) -> Any:
    """The problem's own kernels, on tensors that have its operands' elements in order."""
    extents = problem.extents | sizes
    inputs = [call.reshape(tensors[each.name], each.shape(extents)) for each in problem.operands[:-1]]
    out, name = problem.operands[-1], call.node.target.__name__.partition(".")[0].strip("_")
    result = call.call_function(name, declared_function(problem), inputs, out.shape(extents), out.dtype)
    return call.reshape(result, call.shape)


def _rows_of(tensor: Any) -> tuple[Any, int | None]:
    """Those of all its leading axes, and their number if that is known."""
    rows = tvm.sym.Analyzer().simplify(cast(math.prod(tensor.ty.shape.values[:-1]), "int64"))
    return rows, int(rows) if isinstance(rows, tirx.IntImm) else None


def _posed(call: Call, tensors: dict[str, Any], options: Options) -> Any:
    """As `matmul` would pose it, with B stored [N, K] and all else contiguous."""
    sizes, given = Sizes(), {}
    for name, tensor in tensors.items():
        is_turned = name in _STORED_TRANSPOSED and tensor.ty.ndim > 1
        tensors[name] = stored = call.transpose(tensor) if is_turned else tensor
        own = compact(tuple(map(sizes.of, stored.ty.shape.values)), str(stored.ty.dtype), None)
        swapped: dict[str, Any] = {
            field: (*each[:-2], each[-1], each[-2])
            for field, each in (("shape", own.shape), ("strides", own.strides))
            if is_turned
        }
        given[name] = own._replace(**swapped)
    problem, views, _ = pose(given, options)
    if views.loops or (problem.batched and not problem.grouping):
        raise InvalidArgumentError(
            f"{call.node.name} has a batch of weights, which from_torch takes only without scales."
        )
    rows, count = _rows_of(tensors["a"])
    if problem.grouping == "masked":
        rows, count = (rows := tensors["a"].ty.shape.values[1]), int(rows) if isinstance(rows, tirx.IntImm) else None
    return _declared(call, replace(problem, m=count, strided=False), tensors, {"m": rows})


def _scaled(call: Call) -> Any:
    tensors = {name: call[name] for name, each in call.arguments.items() if hasattr(each, "meta")}
    plain = {name: call.arguments.get(name, False) for name in Options._fields[:-1]}
    return _posed(call, tensors, Options(**plain)._replace(out_dtype=call.dtype))


def _grouped_mm(call: Call) -> Any:
    a, b, ends = call["self"], call["mat2"], call["offs"]
    if (a.ty.ndim, b.ty.ndim) != (2, 3) or call["bias"] is not None:
        raise InvalidArgumentError("from_torch takes _grouped_mm of [M, K] and [G, K, N], with offsets and no bias.")
    sizes = call.compute(
        "group_sizes",
        ends.ty.shape.values,
        lambda at, ends: ends[at] - tirx.if_then_else(at[0] > 0, ends[at[0] - 1], 0),
        ends,
    )
    return _posed(
        call, {"a": a, "b": b, "group_sizes": sizes}, Options(None, call.dtype, None, None, 8, None, False, False)
    )


def _quantized_linear(call: Call) -> Any:
    given, (rows, count) = call.arguments, _rows_of(call["a"])
    has = {name: given[name] is not None for name in ("k_order", "row_scales", "bias")}
    packing = Packing(
        given["format"],
        (given["k"], given["n"]),
        given["group_size"],
        given["dtype"],
        has["k_order"],
        has["row_scales"],
    )
    epilogue = Epilogue.named(bias=str(call["bias"].ty.dtype)) if has["bias"] else None
    problem = Gemm(
        m=count, n=given["n"], k=given["k"], dtype=call.dtype, b_layout="nk", epilogue=epilogue, **packing.keywords
    )
    row_scales = call["row_scales"]
    if has["row_scales"]:  # the layer keeps their bits as integers
        row_scales = call.compute(
            "row_scales", [given["n"]], lambda at, bits: tirx.reinterpret("float32", bits[at].asobject()), row_scales
        )
    tensors = {
        "b": call["codes"],
        "b_scale": call["scales"] if given["group_size"] else row_scales,
        "b_row_scale": row_scales,
    }
    tensors |= {"b_metadata": call["metadata"]} | {name: call[name] for name in ("a", "bias", "k_order")}
    return _declared(call, problem, tensors, {"m": rows})


def _experts(call: Call) -> Any:
    tensors = {name: call[name] for name, each in call.arguments.items() if hasattr(each, "meta")}
    (rows, count), (experts, intermediate, hidden) = _rows_of(call["x"]), map(int, call["down"].ty.shape.values)
    problem = Experts(
        tokens=count,
        hidden=hidden,
        intermediate=intermediate,
        experts=experts,
        top_k=int(call["choices"].ty.shape.values[-1]),
        dtype=call.dtype,
        choices_dtype=dtype_name(call["choices"].ty.dtype),
        weights_dtype=dtype_name(call["weights"].ty.dtype),
        activation=call["activation"],
        gated="gate" in tensors,
        bias="up_bias" in tensors,
    )
    matrices = {name: call.transpose(tensors[name]) for name in (*problem.first_layers, "down")}
    return _declared(call, problem, tensors | matrices, {"m": rows})


def _attention(call: Call) -> Any:
    given, sizes = call.arguments, Sizes()
    if unknown := [name for name in ("soft_cap", "alibi_slopes") if given[name] is not None]:
        raise InvalidArgumentError(f"from_torch takes attention without {unknown[0]}. Write that one out in PyTorch.")
    tensors = {name: call[name] for name, each in given.items() if hasattr(each, "meta")}
    described = {
        name: compact(tuple(map(sizes.of, each.ty.shape.values)), str(each.ty.dtype), None)
        for name, each in tensors.items()
    }
    options = attention_calls.Options(
        attention_calls.causal_of(given["causal"]), given["window"], given["scale"], None, False
    )
    problem = attention_calls.pose(described, options)[0]
    extents = {
        axis: size
        for each in problem.operands[:-1]
        if each.name != "mask"
        for axis, size in zip(each.axes, tensors[each.name].ty.shape.values, strict=True)
    }
    symbolic = {axis: size for axis, size in extents.items() if not isinstance(size, tirx.IntImm)}
    mask = problem.mask and replace(problem.mask, alignment=1)  # its rows may have any length
    problem = replace(problem, strided=False, mask=mask).with_extents(**dict.fromkeys(symbolic))
    return _declared(call, problem, tensors, symbolic)


CONVERTERS = {"_grouped_mm.default": _grouped_mm}
OWN_CONVERTERS = {
    "matmul.default": _matmul,
    "scaled_matmul.default": _scaled,
    "grouped_matmul.default": _scaled,
    "quantized_linear.default": _quantized_linear,
    "experts.default": _experts,
    "attention.default": _attention,
}
