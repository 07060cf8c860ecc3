"""What the tensors of each library's quantized layer mean."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ...errors import InvalidArgumentError
from ...nvgpu.statements import ceil_div
from ...schedules.core.operand import Array
from ...schedules.formats.block_scaled import FLOAT8
from .arrays import to_numpy

_FLOATS = ("float16", "bfloat16", "float32")
_WORDS = ("int32", "uint32")
_E8M0 = ("uint8", "float8_e8m0fnu")
_FLOAT8_BLOCK = 128
_AWQ_FIELDS = [0, 4, 1, 5, 2, 6, 3, 7]  # the field of a word that holds each of its columns


class Layer(NamedTuple):
    """A weight is its code's value, less the zero point, times both scales. Experts are a leading axis."""

    element: str  # "int4", "int8", a float8, "mxfp4", "nvfp4", or "2:4", whose codes are the weights themselves
    codes: Array  # uint8 of [N, K]
    scales: Array  # [N, groups], in the type that they had
    group: int  # of K
    zero_points: Array | None = None  # uint8, like the scales. None stands for the middle code.
    row_scales: Array | None = None  # [N]
    k_order: Array | None = None  # for each column of the codes, that of the layer


@dataclass
class Source:
    """One layer's tensors. Errors give their whole names."""

    tensors: Mapping[str, Any]
    prefix: str
    group_size: int | None
    first: Any = None  # the one that was taken first, as it came

    def has(self, name: str) -> bool:
        return self.prefix + name in self.tensors and self.tensors[self.prefix + name] is not None

    def take(self, name: str, dtypes: Sequence[str], shape: Sequence[int] | None = None) -> Array:
        """Without a `shape`, any matrix, or one for each expert."""
        array = self.take_any(name, dtypes)
        if array.shape != tuple(shape) if shape is not None else (array.ndim not in (2, 3) or not array.size):
            wanted = "a matrix, or one for each expert" if shape is None else tuple(shape)
            raise self.refusal(name, f"is {array.shape}, but it must be {wanted}")
        return array

    def take_any(self, name: str, dtypes: Sequence[str]) -> Array:
        if not self.has(name):
            others = [each for each in self.tensors if each.startswith(self.prefix)]
            found = f"There are {', '.join(others[:6])}{', ...' * (len(others) > 6)}" if others else "No name starts so"
            raise self.refusal(name, f"is missing, which this format has. {found}")
        tensor = self.tensors[self.prefix + name]
        self.first, array = tensor if self.first is None else self.first, to_numpy(self.prefix + name, tensor)
        if array.dtype.name not in dtypes:
            raise self.refusal(name, f"is {array.dtype.name}, but it must be {' or '.join(dtypes)}")
        if "float" in array.dtype.name and not np.isfinite(array).all():
            raise self.refusal(name, "has an infinity or a NaN")
        return array

    def group_of(self, name: str, k: int, count: int) -> int:
        """How much of K shares each of `count` scales."""
        if count == 1 and (self.group_size or k) >= k:
            return k
        sizes = {self.group_size} if self.group_size else {k // count * (k % count == 0), 16, 32, 64, 128, 256}
        sizes = {size for size in sizes if size and size % 16 == 0 and ceil_div(k, size) == count}
        if len(sizes) == 1:
            return sizes.pop()
        rule = (
            f"may mean {' or '.join(map(str, sorted(sizes)))}. Pass group_size" if sizes else "fits no multiple of 16"
        )
        rule = f"does not fit group_size {self.group_size}, a multiple of 16" if self.group_size else rule
        raise self.refusal(name, f"has {count} groups for K = {k}, which {rule}")

    def refusal(self, name: str, reason: str) -> InvalidArgumentError:
        return InvalidArgumentError(f"{self.prefix}{name} {reason}.")


def _fields(words: Array, bits: int, axis: int = -1) -> Array:
    """Unsigned codes that fill the words along that axis from the lowest bit up. It becomes the last axis."""
    stored = np.ascontiguousarray(words.swapaxes(axis, -1)).view(np.uint8)
    return stored if bits == 8 else np.stack([stored & 15, stored >> 4], -1).reshape(*stored.shape[:-1], -1)


def _bits(source: Source, name: str, words: int, count: int) -> int:
    """Of the `count` codes in so many words."""
    if (bits := next((each for each in (4, 8) if ceil_div(count * each, 32) == words), None)) is None:
        raise source.refusal(name, f"has {count} codes in {words} words, but only those of 4 and 8 bits have kernels")
    return bits


def _sorted_by_group(source: Source, name: str, layer: Callable[[int], Layer], codes: Array, count: int) -> Layer:
    """With the group of each column in `name`. Sorted by it, the groups lie side by side again."""
    k = codes.shape[-1]
    index = source.take(name, ("int32", "int64"), (*codes.shape[:-2], k))
    group = source.group_size or int((index == 0).sum(-1).max())
    if not group or ceil_div(k, group) != count or (np.sort(index) != np.arange(k) // group).any():
        raise source.refusal(name, f"must give each of {count} groups the same count of columns, or the last one fewer")
    if group % 16 and count > 1:
        raise source.refusal(name, f"has groups of {group}, but kernels need a multiple of 16")
    order = np.argsort(index, kind="stable").astype(np.int32)
    if (order == np.arange(k)).all():
        return layer(group)
    return layer(group)._replace(codes=np.take_along_axis(codes, order[..., None, :], -1), k_order=order)


def _gptq(source: Source, *, version: int) -> Layer:
    words, zero_words = source.take("qweight", _WORDS), source.take("qzeros", _WORDS)
    n, count = words.shape[-1], zero_words.shape[-2]
    scales = source.take("scales", _FLOATS, (*words.shape[:-2], count, n))
    bits = _bits(source, "qzeros", zero_words.shape[-1], n)
    if version == 1:  # one was taken from every field of the word at once, so a zero point of 0 borrows from the next
        zero_words = zero_words.view(np.uint32) + np.uint32(0xFFFFFFFF // ((1 << bits) - 1))
    codes, zeros = _fields(words, bits, -2), _fields(zero_words, bits)[..., :n].swapaxes(-1, -2)
    layer = functools.partial(Layer, f"int{bits}", codes, scales.swapaxes(-1, -2), zero_points=zeros)
    if source.has("g_idx"):
        return _sorted_by_group(source, "g_idx", layer, codes, count)
    return layer(source.group_of("scales", codes.shape[-1], count))


def _awq(source: Source) -> Layer:
    def columns(words: Array) -> Array:
        codes = _fields(words, 4).reshape(*words.shape, 8)[..., _AWQ_FIELDS]
        return codes.reshape(*words.shape[:-1], -1).swapaxes(-1, -2)

    words = source.take("qweight", _WORDS)
    *experts, k, across = words.shape
    count = source.take("scales", _FLOATS).shape[-2]
    scales = source.take("scales", _FLOATS, (*experts, count, 8 * across)).swapaxes(-1, -2)
    zeros = columns(source.take("qzeros", _WORDS, (*experts, count, across)))
    return Layer("int4", columns(words), scales, source.group_of("scales", k, count), zeros)


def _mlc(source: Source, *, axis: int) -> Layer:
    """K is along `axis`. A weight of 0 is stored as 7."""
    codes = _fields(words := source.take("q_weight", _WORDS), 4, axis)
    shape = list(words.shape)
    shape[axis] = ceil_div(codes.shape[-1], 32)
    scales = source.take("q_scale", _FLOATS, shape).swapaxes(axis, -1)
    if codes.max() < 15:  # as MLC's quantizer leaves them
        return Layer("int4", codes + 1, scales, 32)
    return Layer("int4", codes, scales, 32, np.full(scales.shape, 7, np.uint8))


def _scale_matrix(source: Source, name: str, shape: tuple[int, ...]) -> tuple[Array, int]:
    """Scales of the tensor, of rows, of groups or of square blocks, as [N, groups], and the size of a group."""
    (*experts, n, k), scales = shape, source.take_any(name, (*_FLOATS, *_E8M0))
    if scales.dtype.name in _E8M0:
        scales = np.ldexp(np.float32(1), _exponents(source, name, scales).astype(np.int32) - 127)
    if scales.size == math.prod(experts) or scales.shape == (*experts, n):
        scales = scales.reshape(*experts, -1, 1)
    rows, count = scales.shape[-2:] if scales.shape[:-2] == tuple(experts) and scales.ndim > 1 else (0, 0)
    if rows == n or (rows, count) == (1, 1):
        return np.broadcast_to(scales, (*experts, n, count)), source.group_of(name, k, count)
    block = source.group_size or _FLOAT8_BLOCK
    if (rows, count) != (ceil_div(n, block), ceil_div(k, block)) or block % 32:
        kinds = f"the tensor, each row, groups in each row, or blocks of {block} x {block}"
        raise source.refusal(name, f"is {scales.shape}, but for weights of {shape} it must have scales for {kinds}")
    return scales.take(np.arange(n) // block, -2), block


def _exponents(source: Source, name: str, scales: Array) -> Array:
    if ((exponents := scales.view(np.uint8)) == 255).any():
        raise source.refusal(name, "has an infinity or a NaN")
    return exponents


def _float8(source: Source) -> Layer:
    """Whatever its name says, `weight_scale_inv` multiplies."""
    weights = source.take("weight", FLOAT8)
    name = "weight_scale_inv" if source.has("weight_scale_inv") else "weight_scale"
    return Layer(weights.dtype.name, weights.view(np.uint8), *_scale_matrix(source, name, weights.shape))


def _float4_scales(source: Source, name: str, dtypes: Sequence[str], codes: Array, group: int) -> Array:
    if source.group_size not in (None, group):
        raise source.refusal(name, f"has groups of {group} in this format, but group_size is {source.group_size}")
    return source.take(name, dtypes, (*codes.shape[:-1], ceil_div(codes.shape[-1], group)))


def _mxfp4(source: Source, stored: Array, name: str) -> Layer:
    codes = _fields(stored, 4)
    return Layer("mxfp4", codes, _exponents(source, name, _float4_scales(source, name, _E8M0, codes, 32)), 32)


def _gpt_oss(source: Source) -> Layer:
    blocks = source.take_any("blocks", ("uint8",))
    if blocks.ndim not in (3, 4) or blocks.shape[-1] != 16 or not blocks.size:
        raise source.refusal("blocks", f"is {blocks.shape}, but it must be [N, K / 32, 16], or that for each expert")
    return _mxfp4(source, blocks.reshape(*blocks.shape[:-2], -1), "scales")


def _nvfp4(source: Source, name: str = "weight", outer: str = "weight_scale_2", *, divides: bool = False) -> Layer:
    codes = _fields(source.take(name, ("uint8",)), 4)
    scales, factor = _float4_scales(source, "weight_scale", FLOAT8[:1], codes, 16), source.take_any(outer, _FLOATS)
    if factor.size not in (1, math.prod(codes.shape[:-2])) or (divides and not factor.all()):
        raise source.refusal(outer, f"is {factor.shape}, but it must be one number, or one for each expert, and not 0")
    factor = factor.astype(np.float64).reshape((-1, 1)[: codes.ndim - 1])
    return Layer("nvfp4", codes, scales, 16, None, np.broadcast_to(1 / factor if divides else factor, codes.shape[:-1]))


def _compressed_tensors(source: Source) -> Layer:
    """Its formats differ in the names and the types of their tensors."""
    name = "weight_packed" if source.has("weight_packed") or not source.has("weight") else "weight"
    stored = source.take(name, ("int32", "uint8") if name == "weight_packed" else ("int8", *FLOAT8))
    if stored.dtype.name in FLOAT8:
        return _float8(source)
    if stored.dtype == np.uint8:
        if source.has("weight_global_scale"):
            return _nvfp4(source, name, "weight_global_scale", divides=True)
        return _mxfp4(source, stored, "weight_scale")
    if stored.dtype == np.int8:
        bits, codes = 8, stored.view(np.uint8) ^ 128
    else:
        *outer, k = map(int, source.take("weight_shape", ("int32", "int64"), (stored.ndim,)))
        if tuple(outer) != stored.shape[:-1]:
            raise source.refusal("weight_shape", f"holds {(*outer, k)}, but weight_packed is {stored.shape}")
        bits = _bits(source, name, stored.shape[-1], k)
        codes = _fields(stored, bits)[..., :k]
    is_sorted = source.has("weight_g_idx") and (source.take_any("weight_g_idx", ("int32", "int64")) >= 0).any()
    if is_sorted:
        count = source.take("weight_scale", _FLOATS).shape[-1]
        scales, group = source.take("weight_scale", _FLOATS, (*codes.shape[:-1], count)), 0
    else:
        scales, group = _scale_matrix(source, "weight_scale", codes.shape)
    layer = functools.partial(Layer, f"int{bits}", codes, scales, zero_points=_signed_zeros(source, scales, bits))
    return _sorted_by_group(source, "weight_g_idx", layer, codes, scales.shape[-1]) if is_sorted else layer(group)


def _signed_zeros(source: Source, scales: Array, bits: int) -> Array | None:
    """Those of compressed-tensors: packed along N like the codes, or as they are."""
    if not source.has(name := "weight_zero_point"):
        return None
    *experts, n, count = scales.shape
    if (zeros := source.take_any(name, ("int32", "int8"))).dtype == np.int32:
        words = source.take(name, ("int32",), (*experts, ceil_div(n * bits, 32), count))
        return _fields(words, bits, -2)[..., :n].swapaxes(-1, -2)
    zeros = zeros.reshape((1,) * scales.ndim) if zeros.size == 1 else source.take(name, ("int8",), scales.shape)
    if ((zeros := zeros.astype(np.int32) + (1 << bits - 1)) >> bits).any():
        raise source.refusal(name, f"has values that {bits} bits cannot hold")
    return np.broadcast_to(zeros.astype(np.uint8), scales.shape)


def _sparse(source: Source) -> Layer:
    """With no `weight_scale`, the scales have no group."""
    weights = source.take("weight", (*_FLOATS[:2], *FLOAT8, "int8", "uint8"))
    if weights.shape[-1] % 32:
        raise source.refusal("weight", f"has a K of {weights.shape[-1]}, but it must be a multiple of 32")
    counts = (weights != 0).reshape(*weights.shape[:-1], -1, 4).sum(-1, np.uint8)
    if counts.max() > 2:
        *row, four = map(int, np.unravel_index(np.argmax(counts > 2), counts.shape))
        place = ", ".join([*map(str, row), f"{4 * four}:{4 * four + 4}"])
        raise source.refusal(
            "weight", f"has {counts[(*row, four)]} nonzeros in [{place}], but 2:4 allows two. Prune it first"
        )
    if not source.has("weight_scale"):
        return Layer("2:4", weights, np.empty((*weights.shape[:-1], 0), np.float32), 0)
    scales, group = _scale_matrix(source, "weight_scale", weights.shape)
    if scales.shape[-1] > 1:
        raise source.refusal("weight_scale", f"has groups of {group}, but sparse weights take one for each row at most")
    return Layer("2:4", weights, scales, group)


TELLING_NAMES = ("qweight", "q_weight", "weight_scale", "weight_scale_inv", "blocks")
"""A quantized layer has one of these tensors, and no other layer does."""

READERS: dict[str, Callable[[Source], Layer]] = {
    "gptq": functools.partial(_gptq, version=1),
    "gptq_v2": functools.partial(_gptq, version=2),
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "q4f16_0": functools.partial(_mlc, axis=-2),
    "q4f16_1": functools.partial(_mlc, axis=-1),
    "fp8": _float8,
    "mxfp4": _gpt_oss,
    "nvfp4": _nvfp4,
    "2:4": _sparse,
}
