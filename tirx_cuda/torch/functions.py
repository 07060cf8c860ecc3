"""The operators with keywords and defaults. Their arguments mean what they do in `tirx_cuda.matmul`."""

from typing import Any

import torch
from torch import Tensor


def _autocast(tensor: Any) -> Any:
    """As `torch.autocast` does for its own products."""
    if tensor is None or not tensor.is_floating_point() or tensor.dtype == torch.float64 or tensor.itemsize == 1:
        return tensor
    return tensor.to(torch.get_autocast_dtype(tensor.device.type))


def matmul(
    a: Tensor,
    b: Tensor,
    *,
    bias: Tensor | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
    b2: Tensor | None = None,
    bias2: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    tf32: bool = False,
) -> Tensor:
    """`activation(a @ b + bias) + residual`, with gradients. `b2` makes it gated. `tf32` allows float32 operands."""
    if not a.is_meta and torch.is_autocast_enabled(a.device.type):
        a, b, b2 = _autocast(a), _autocast(b), _autocast(b2)
    return torch.ops.tirx_cuda.matmul.default(
        a, b, bias, b2, bias2, residual, activation, out_dtype, tf32 and a.dtype == torch.float32
    )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, **options: Any) -> Tensor:
    """`torch.nn.functional.linear`. `options` go to `matmul`."""
    return matmul(x, weight.t(), bias=bias, **options)


def scaled_matmul(
    a: Tensor, b: Tensor, a_scale: Tensor | None = None, b_scale: Tensor | None = None, **options: Any
) -> Tensor:
    """A product of quantised operands. It has no gradient."""
    return torch.ops.tirx_cuda.scaled_matmul.default(a, b, a_scale, b_scale, *_in_order(**options))


def grouped_matmul(
    a: Tensor,
    b: Tensor,
    group_sizes: Tensor,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """Each group of `a`'s rows times its own matrix of `b`. Rows in no group are unwritten. It has no gradient."""
    return torch.ops.tirx_cuda.grouped_matmul.default(a, b, group_sizes, a_scale, b_scale, *_in_order(**options))


def _in_order(
    *,
    b2_scale: Tensor | None = None,
    a_tensor_scale: Tensor | None = None,
    b_tensor_scale: Tensor | None = None,
    b2_tensor_scale: Tensor | None = None,
    a_dtype: str | None = None,
    b_dtype: str | None = None,
    b_zero_point: int = 8,
    fast_accumulate: bool = False,
    bias: Tensor | None = None,
    b2: Tensor | None = None,
    bias2: Tensor | None = None,
    residual: Tensor | None = None,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Any, ...]:
    """The options of those two, as their schemas have them."""
    scales = b2_scale, a_tensor_scale, b_tensor_scale, b2_tensor_scale
    return *scales, a_dtype, b_dtype, b_zero_point, fast_accumulate, bias, b2, bias2, residual, activation, out_dtype
