"""`repack`: from a checkpoint's layer to `PackedWeights`."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, cast

import ml_dtypes
import numpy as np

from ...errors import InvalidArgumentError
from ...nvgpu.statements import ceil_div
from ...schedules.core.checks import dtype_name, require_choice
from ...schedules.core.operand import Array
from ...schedules.core.registry import formats
from ...schedules.elementwise.precision import HALVES
from ...schedules.formats.fragment_order import pack_groups
from ...schedules.formats.packed import PackedFormat
from ...schedules.formats.packed_floats import MX_BIAS, NV_UNIT
from ...schedules.formats.packed_integers import LARGEST_SCALE
from ...schedules.formats.sparse import SparseFormat
from .arrays import like
from .packed_weights import PackedWeights
from .readers import READERS, Layer, Source

_SIGN = 8  # of an e2m1
_NV_SHIFT = 2.0**7  # it takes an e4m3 to the top of float16's normal range


def repack(
    tensors: Mapping[str, Any],
    format: str,
    *,
    prefix: str | Sequence[str] = "",
    dtype: Any = None,
    group_size: int | None = None,
) -> PackedWeights:
    """A quantized layer as the `b` of `matmul`, in the library and on the device of its tensors.

    `tensors` has them by name, each after `prefix`. Several prefixes are the experts of a grouped product. `dtype` is
    that of the activations. docs/quantized.md lists each `format` with its tensors.
    """
    require_choice("format", format, READERS)
    require_choice("dtype", dtype_name(dtype) or None, (None, *HALVES))
    if not isinstance(tensors, Mapping):
        raise InvalidArgumentError(f"tensors is a {type(tensors).__name__}, but it must map names to tensors.")
    if group_size is not None and (type(group_size) is not int or (group_size < 1 and group_size != -1)):
        raise InvalidArgumentError(f"group_size is {group_size!r}, but it must be positive, or -1 for whole rows.")
    prefixes = [prefix] if isinstance(prefix, str) else list(prefix)
    if not prefixes or not all(isinstance(each, str) for each in prefixes):
        raise InvalidArgumentError(f"prefix is {prefix!r}, but it must be a string, or one for each expert.")
    sources = [Source(tensors, each, 1 << 31 if group_size == -1 else group_size) for each in prefixes]
    for source in sources:
        if source.has("pre_quant_scale"):
            raise source.refusal("pre_quant_scale", "scales the activations. Apply it to them, and leave it out here")
    layers = [READERS[format](source) for source in sources]
    layer = layers[0] if isinstance(prefix, str) else _stacked(layers, prefixes)
    packed = _sparse(layer) if layer.element == "2:4" else _packed(layer, dtype_name(dtype))
    return packed.map(functools.partial(like, sources[0].first))


def _stacked(layers: list[Layer], prefixes: list[str]) -> Layer:
    kinds = [f"{each.element} of {each.codes.dtype} {each.codes.shape} in groups of {each.group}" for each in layers]
    for prefix, kind, layer in zip(prefixes, kinds, layers, strict=True):
        if kind != kinds[0] or layer.codes.ndim != 2:
            raise InvalidArgumentError(
                f"{prefixes[0]} is {kinds[0]} and {prefix} is {kind}, but experts must be matrices of one kind."
            )
    first = layers[0]
    defaults: dict[str, Array] = {
        "zero_points": np.full(first.scales.shape, 8 if first.element == "int4" else 128, np.uint8),
        "k_order": np.arange(first.codes.shape[-1], dtype=np.int32),
    }
    stacks: dict[str, Any] = {}
    for name in ("codes", "scales", "zero_points", "row_scales", "k_order"):
        parts = [getattr(each, name) for each in layers]
        if any(part is not None for part in parts):
            stacks[name] = np.stack([defaults[name] if part is None else part for part in parts])
    return first._replace(**stacks)


def _sparse(layer: Layer) -> PackedWeights:
    *experts, n, k = layer.codes.shape
    format = cast(SparseFormat, formats()[f"sparse_{layer.codes.dtype.name}"])
    codes, metadata = format.pack(layer.codes)
    row_scales = np.ascontiguousarray(layer.scales[..., 0], np.float32) if layer.group else None
    return PackedWeights(
        format=format.name, shape=(*experts, k, n), codes=codes, metadata=metadata, row_scales=row_scales
    )


def _packed(layer: Layer, dtype: str) -> PackedWeights:
    *experts, n, k = layer.codes.shape
    middle = 8 if layer.element == "int4" else 128
    has_zeros = layer.zero_points is not None and bool((layer.zero_points != middle).any())
    format = cast(PackedFormat, formats()[f"packed_{'u' * has_zeros}{layer.element}"])
    common: dict[str, Any] = {"format": format.name, "shape": (*experts, k, n), "k_order": layer.k_order}
    if layer.scales.shape[-1] == 1 and not format.needs_groups:
        row_scales = np.ascontiguousarray(layer.scales[..., 0], np.float32)
        return PackedWeights(**common, codes=_pack_each(format, layer.codes), row_scales=row_scales)

    sizes = [int(kind.partition("x")[2]) for kind in format.block_scales]
    if not (fitting := [size for size in sizes if layer.group % size == 0 or layer.group >= k]):
        raise InvalidArgumentError(f"Groups have {layer.group}, but {layer.element} needs a multiple of {sizes[0]}.")
    if format.has_row_scale:
        layer = {"mxfp4": _relative_mx, "nvfp4": _relative_nv}.get(layer.element, _relative)(layer)
        common["row_scales"] = np.ascontiguousarray(layer.row_scales, np.float32)
    else:
        common["dtype"] = dtype = dtype or (
            layer.scales.dtype.name if layer.scales.dtype.name in HALVES else "bfloat16"
        )
        layer = layer._replace(scales=_in_range(layer.scales, dtype))
    group, parts = fitting[-1], [layer.scales, layer.zero_points][: 1 + has_zeros]
    repeated = [np.take(np.asarray(each), np.arange(ceil_div(k, group)) * group // layer.group, -1) for each in parts]
    codes = _pack_each(format, layer.codes)
    return PackedWeights(**common, group_size=group, codes=codes, scales=pack_groups(repeated, group))


def _pack_each(format: PackedFormat, codes: Array) -> Array:
    """An expert at a time, which takes less memory."""
    return format.pack(codes) if codes.ndim == 2 else np.stack([format.pack(each) for each in codes])


def _in_range(scales: Array, dtype: str) -> Array:
    limit = min(float(ml_dtypes.finfo(dtype).max), LARGEST_SCALE)
    if (largest := float(np.abs(scales.astype(np.float32)).max())) > limit:
        raise InvalidArgumentError(f"A scale is {largest:g}, but beside {dtype} they go up to {limit:g}.")
    return scales.astype(np.float32).astype(dtype)


def _relative(layer: Layer) -> Layer:
    """The power of two above a row's scales becomes the row's own, so that weights keep clear of float16's limits."""
    scales = layer.scales.astype(np.float32)
    exponents = np.minimum(np.frexp(np.abs(scales).max(-1))[1], 127)
    return layer._replace(scales=np.ldexp(scales, -exponents[..., None]), row_scales=np.ldexp(1.0, exponents))


def _relative_mx(layer: Layer) -> Layer:
    """The same for exponents. Those of groups that are all zeros may be anything, and do not count."""
    is_used = np.bitwise_or.reduceat(layer.codes, np.arange(0, layer.codes.shape[-1], layer.group), -1) % _SIGN > 0
    exponents = np.where(is_used, layer.scales, 0).astype(np.int32)
    excess = exponents.max(-1) - (MX_BIAS + 1)
    scales = (exponents - excess[..., None]).astype(np.uint8)
    return layer._replace(scales=scales, row_scales=np.ldexp(1.0, excess + MX_BIAS - 127))


def _relative_nv(layer: Layer) -> Layer:
    """A stored scale is positive, so the codes take its sign, or its 0."""
    scales, codes = layer.scales.astype(np.float32), layer.codes
    if (scales <= 0).any():
        signs = np.sign(scales).astype(np.int8).take(np.arange(codes.shape[-1]) // layer.group, -1)
        codes = np.where(signs < 0, codes ^ _SIGN, codes) * (signs != 0)
    stored = (np.where(scales == 0, 1, np.abs(scales)) * _NV_SHIFT).astype(np.float16).view(np.uint16) >> 7
    row_scales = np.asarray(layer.row_scales) / (_NV_SHIFT * NV_UNIT)
    return layer._replace(codes=codes, scales=stored.astype(np.uint8), row_scales=row_scales)
