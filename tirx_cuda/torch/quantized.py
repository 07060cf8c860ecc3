"""Linear layers whose weights are quantized."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..errors import InvalidArgumentError
from ..frontends.checkpoints import PackedWeights, repack
from ..frontends.checkpoints.packed_weights import TENSORS
from ..frontends.checkpoints.readers import TELLING_NAMES
from ..frontends.matmul import matmul
from . import gradients
from .functions import _autocast, _is_autocast, _without_derivatives
from .operators import needs_no_dispatcher, run_directly
from .registration import define

# `nn.Linear`, and what libraries put in its place. Embeddings and grouped layers have the same tensors.
_LINEAR = re.compile(r"(\w*Quant|Torch\w*|FP8|Compressed|)Linear|WQLinear_GEMM")


class QuantizedLinear(torch.nn.Module):  # type: ignore[misc]
    """`input @ weights + bias`. It has no gradient."""

    def __init__(self, weights: PackedWeights, bias: Tensor | None = None) -> None:
        super().__init__()
        if not isinstance(weights, PackedWeights) or len(weights.shape) != 2:
            raise InvalidArgumentError("weights must be one matrix from tirx_cuda.repack.")
        self.in_features, self.out_features = weights.shape
        if bias is not None and bias.shape != (self.out_features,):
            raise InvalidArgumentError(f"bias is {tuple(bias.shape)}, but it must be {(self.out_features,)}.")
        self._packing: tuple[Any, ...] = weights.format, *weights.shape, weights.group_size, weights.dtype
        for name in TENSORS:  # as integers, which `model.half()` leaves alone
            tensor = None if (given := getattr(weights, name)) is None else torch.as_tensor(given)
            self.register_buffer(
                name, tensor.view(torch.int32) if name == "row_scales" and tensor is not None else tensor
            )
        self.register_parameter("bias", None if bias is None else torch.nn.Parameter(bias, requires_grad=False))

    @property
    def weights(self) -> PackedWeights:
        """Over the layer's own memory."""
        return _weights(self.codes, self.scales, self.row_scales, self.k_order, self.metadata, *self._packing)

    def forward(self, input: Tensor) -> Tensor:
        input = _autocast(input) if _is_autocast(input) else input
        tensors = self.codes, self.scales, self.row_scales, self.k_order, self.metadata
        if needs_no_dispatcher(input, self.bias, *tensors):
            return run_directly(input, _weights(*tensors, *self._packing), bias=self.bias)
        operator = torch.ops.tirx_cuda.quantized_linear.default
        return _without_derivatives(operator, input, self.bias, *tensors, *self._packing)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, format={self._packing[0]}, group_size={self._packing[3]}"


def swap_quantized(
    model: torch.nn.Module,
    format: str,
    tensors: Mapping[str, Tensor] | None = None,
    *,
    dtype: torch.dtype | None = None,
    group_size: int | None = None,
) -> list[str]:
    """Replace each linear layer that has quantized tensors with a `QuantizedLinear`, and return their names.

    `tensors` is a checkpoint, or by default the model's own state. The other arguments are those of `tirx_cuda.repack`.
    """
    if not isinstance(model, torch.nn.Module):
        raise InvalidArgumentError(f"model is a {type(model).__name__}, but it must be a torch.nn.Module.")
    state, replacements = model.state_dict() if tensors is None else tensors, dict[str, QuantizedLinear]()
    for name, layer in model.named_modules():
        if not (name and _LINEAR.fullmatch(type(layer).__name__)):
            continue
        if not (any(f"{name}.{each}" in state for each in TELLING_NAMES) or _is_pruned(state, name, format)):
            continue
        if any(layer.children()):
            raise InvalidArgumentError(f"{name} has modules of its own, which a QuantizedLinear would not call.")
        own_format = format
        if tensors is None and format.startswith("gptq") and hasattr(layer, "qzero_format"):
            own_format = "gptq_v2" if layer.qzero_format() == 2 else "gptq"  # GPTQModel converts them as it loads
        weights = repack(state, own_format, prefix=f"{name}.", dtype=dtype, group_size=group_size)
        shape = getattr(layer, "in_features", None), getattr(layer, "out_features", None)
        if all(shape) and shape != weights.shape:
            raise InvalidArgumentError(f"{name} has {shape} features, but its tensors have {weights.shape}.")
        replacements[name] = QuantizedLinear(weights, state.get(f"{name}.bias")).train(layer.training)
    # Only now, so that a refusal leaves the model as it was. A layer may stand in several places.
    by_layer = {model.get_submodule(name): each for name, each in replacements.items()}
    for name, layer in list(model.named_modules(remove_duplicate=False)):
        if layer in by_layer:
            parent, _, own = name.rpartition(".")
            setattr(model.get_submodule(parent), own, by_layer[layer])
    return list(replacements)


def _is_pruned(state: Mapping[str, Tensor], name: str, format: str) -> bool:
    """A sparse layer has the tensors of a dense one, and checkpoints leave some layers dense."""
    weight = state.get(f"{name}.weight") if format == "2:4" else None
    return (
        weight is not None
        and weight.shape[-1] % 4 == 0
        and bool((weight.unflatten(-1, (-1, 4)) != 0).sum(-1).max() <= 2)
    )


def _weights(*values: Any) -> PackedWeights:
    """From the tensors as the layer has them, and its `_packing`."""
    codes, scales, row_scales, k_order, metadata, format, k, n, group_size, dtype = values
    return PackedWeights(
        format=format,
        shape=(k, n),
        group_size=group_size,
        dtype=dtype,
        codes=codes,
        scales=scales,
        row_scales=None if row_scales is None else row_scales.view(torch.float32),
        k_order=k_order,
        metadata=metadata,
    )


def _run(a: Tensor, bias: Tensor | None, simulate: Any = None, **weights: Any) -> Tensor:
    return matmul(a, _weights(*weights.values()), bias=bias, simulate=simulate)


def _trace(a: Tensor, k: int, n: int, **_: Any) -> Tensor:
    torch._check(a.shape[-1] == k, lambda: f"a is {a.shape}, but the weights have a K of {k}.")
    return a.new_empty((*a.shape[:-1], n))


define(
    "quantized_linear",
    "Tensor a, Tensor? bias, Tensor codes, Tensor? scales, Tensor? row_scales, Tensor? k_order, Tensor? metadata, "
    "str format, int k, int n, int? group_size, str? dtype",
    _run,
    _trace,
    gradients.refuse,
)
