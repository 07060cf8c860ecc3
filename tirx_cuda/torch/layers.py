"""`nn.Linear` on our kernels."""

import torch

from ..errors import InvalidArgumentError
from .functions import linear
from .mixtures import swap_experts


class Linear(torch.nn.Linear):  # type: ignore[misc]
    """It has the parameters and the state dict of `nn.Linear`. Set `tf32` to allow float32 operands."""

    tf32 = False

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return linear(input, self.weight, self.bias, tf32=self.tf32)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, backend=tirx_cuda"


def swap_linear(model: torch.nn.Module, *, tf32: bool = False) -> list[str]:
    """Turn each `nn.Linear` of the model into our `Linear`, in place, and return their names.

    Subclasses stay as they are, since they may compute something else. Hugging Face's expert modules are taken too.
    """
    if not isinstance(model, torch.nn.Module):
        raise InvalidArgumentError(f"model is a {type(model).__name__}, but it must be a torch.nn.Module.")
    layers = {name: each for name, each in model.named_modules() if type(each) in (torch.nn.Linear, Linear)}
    for layer in layers.values():
        # The same object, so its hooks, its tied weights and every reference to it stay valid.
        layer.__class__ = Linear
        layer.tf32 = tf32
    for parent in model.modules():
        if isinstance(parent, torch.nn.TransformerEncoderLayer) and not parent.linear1._forward_pre_hooks:
            parent.linear1.register_forward_pre_hook(_keep_layers_called)
    return [*layers, *swap_experts(model)]


def _keep_layers_called(*_: object) -> None:
    """An encoder layer's fused path reads the weights, and calls no layer. It steps aside for one that has a hook."""
