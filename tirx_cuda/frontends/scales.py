"""The scales of a `matmul` call. Their types and shapes say of what kind they are."""

from typing import Any

from ..errors import InvalidArgumentError
from ..nvgpu.statements import ceil_div
from ..schedules.formats import SCALINGS
from ..schedules.quantization import blocked_shape
from .tensors import Description, dtype_of
from .views import Views, with_axis

_BLOCKS = ((1, 128), (128, 128), (1, 32), (1, 64), (1, 256))
_SCALINGS = {scaling.dtype: name for name, scaling in SCALINGS.items()}

Kind = tuple[str, str | None]
"""The value of `Gemm.a_scale`, and for a block-scaled format, that of `a_scale_layout`."""


def add_scales(views: Views, given: dict[str, Description]) -> tuple[dict[str, Any], list[str]]:
    """Returns the fields of the `Gemm`, and the names of the scales that have no element for each row."""
    kinds = {name: _add(views, name, given[name]) for name in ("a_scale", "b_scale", "b2_scale") if name in given}
    if kinds.pop("b2_scale", kinds.get("b_scale")) != kinds.get("b_scale"):
        raise InvalidArgumentError("b_scale and b2_scale differ in type or shape, but they must be of one kind.")
    rowless = [name for name in given if name.endswith("_tensor_scale")]
    if rowless and not {"a_tensor_scale", "b_tensor_scale"} <= given.keys():
        raise InvalidArgumentError("a_tensor_scale and b_tensor_scale must be given together.")
    for name in rowless:
        views.add(name, given[name], "mn", (1, 1))
    fields: dict[str, Any] = {"tensor_scales": bool(rowless)}
    for name, (kind, layout) in kinds.items():
        fields |= {name: kind} | ({f"{name}_layout": layout} if layout else {})
        rowless += [name] * (kind == "tensor" or layout == "blocked")
    return fields, rowless


def _add(views: Views, name: str, scale: Description) -> Kind:
    """Its last two axes follow the operand's: [M, K] for A, and [K, N] for B."""
    own, order = ("m", 1) if name == "a_scale" else ("n", -1)
    kinds = _kinds(dtype_of(scale), views.axes[own].extent, views.axes["k"].extent)
    for (rows, length), (_, layout) in kinds.items():
        if layout == "blocked" and scale.shape == (rows * length,):  # flat, as PyTorch has them
            (step,) = scale.strides
            scale = scale._replace(shape=(rows, length)[::order], strides=(length * step, step)[::order])
    while len(scale.shape) < 2:  # a vector has one for each row of A, or column of B
        scale = with_axis(scale, 0 if own == "m" else len(scale.shape))
    if (kind := kinds.get(scale.shape[-2:][::order])) is None:
        choices = ", ".join(f"{shape[::order]} for {layout or kind}" for shape, (kind, layout) in kinds.items())
        raise InvalidArgumentError(f"{name} is {scale.shape}, but its last axes must be one of {choices}.")
    views.add(name, scale, f"{own}k"[::order], scale.shape[-2:])
    return kind


def _kinds(dtype: str, rows: int, k: int) -> dict[tuple[int, ...], Kind]:
    """By shape, rows first. Where two have the same shape, they mean the same, and the simpler one stands."""
    if name := _SCALINGS.get(dtype):
        count = ceil_div(k, SCALINGS[name].block)
        return {blocked_shape(rows, count): (name, "blocked"), (rows, count): (name, "plain")}
    kinds: dict[tuple[int, ...], Kind] = {(1, 1): ("tensor", None)}
    kinds.setdefault((rows, 1), ("row", None))
    for height, depth in _BLOCKS:
        kinds.setdefault((ceil_div(rows, height), ceil_div(k, depth)), (f"{height}x{depth}", None))
    return kinds
