"""How DTensor may shard the operators, so that tensor parallelism works on a swapped model."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding


def _of_matmul(a: Any, b: Any, bias: Any, b2: Any, bias2: Any, residual: Any, activation: Any, *_: Any) -> list[Any]:
    """The placement of the output, and of each argument, for one axis of the mesh."""
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape = (*batch, *a.shape[-2:-1], *b.shape[1:][-1:])

    def strategy(of_out: Any, of_a: Any, of_b: Any, of_addend: Any) -> Any:
        placements = [of_a, of_b, of_addend(bias), of_b, of_addend(bias2), of_addend(residual)]
        tensors = (a, b, bias, b2, bias2, residual)
        return [of_out], [None if each is None else own for each, own in zip(tensors, placements, strict=True)] + [
            None
        ] * 3

    def along(axis: int) -> Any:
        """For an axis of the output, counted from the end: a tensor that is broadcast along it is replicated."""
        return lambda each: (
            Shard(each.ndim + axis)
            if each is not None and each.shape[axis:][:1] == shape[axis:][:1] and each.ndim >= -axis
            else Replicate()
        )

    found = [strategy(Replicate(), Replicate(), Replicate(), lambda _: Replicate())]
    if min(a.ndim, b.ndim) < 2:
        return found
    for axis in range(-len(shape), 0):
        of_a, of_b = Replicate() if axis == -1 else along(axis)(a), Replicate() if axis == -2 else along(axis)(b)
        found.append(strategy(Shard(len(shape) + axis), of_a, of_b, along(axis)))
    if activation is None and b2 is None:  # K can be split only if nothing but additions follows the sum
        found.append(strategy(Partial(), Shard(a.ndim - 1), Shard(b.ndim - 2), lambda _: Partial()))
    return found


Choice = tuple[Any, dict[str, Any]]
"""The output's placement, and that of each argument that is not replicated."""


def _along(given: dict[str, Any], names: tuple[str, ...], size: int, axis: int) -> dict[str, Any] | None:
    """For tensors that have `size` along that axis, or are broadcast. None if one has blocks of it, as scales may."""
    tensors = {name: given[name] for name in names if given.get(name) is not None and given[name].ndim >= max(-axis, 1)}
    if any(each.shape[axis] not in (1, size) for each in tensors.values()):
        return None
    return {name: Shard(axis % each.ndim) for name, each in tensors.items() if each.shape[axis] == size}


def _of_columns(given: dict[str, Any]) -> Iterator[Choice]:
    names = ("b", "b2", "b_scale", "b2_scale", "bias", "bias2", "residual")
    if given["b"].ndim > 1 and (placements := _along(given, names, given["b"].shape[-1], -1)):
        yield Shard(max(given["a"].ndim - 1, given["b"].ndim - 1 - ("group_sizes" in given))), placements


def _of_scaled(given: dict[str, Any]) -> Iterator[Choice]:
    yield from _of_columns(given)
    a, scale = given["a"], given["a_scale"]
    has_plain_rows = a.ndim == given["b"].ndim == 2 and (
        scale is None or scale.ndim != 1 or scale.shape[0] in (1, a.shape[0])
    )
    if has_plain_rows and (rows := _along(given, ("a", "a_scale", "bias", "bias2", "residual"), a.shape[0], -2)):
        yield Shard(0), rows | ({"a_scale": Shard(0)} if scale is not None and scale.shape == a.shape[:1] else {})


def _of_grouped(given: dict[str, Any]) -> Iterator[Choice]:
    yield from _of_columns(given)
    if all(
        each is None
        for name, each in given.items()
        if name in ("activation", "b2", "residual", "b_dtype") or "scale" in name
    ):
        yield Partial(), {"a": Shard(given["a"].ndim - 1), "b": Shard(1), "bias": Partial()}


def _of_gradient(given: dict[str, Any]) -> Iterator[Choice]:
    yield from ((Shard(axis), {name: Shard(given[name].ndim - 1)}) for axis, name in ((1, "a"), (2, "b")))


def _of_experts(given: dict[str, Any]) -> Iterator[Choice]:
    """By tokens, or by the intermediate axis."""
    yield from (
        (Shard(axis), dict.fromkeys(("x", "choices", "weights"), Shard(axis))) for axis in range(given["x"].ndim - 1)
    )
    first = dict.fromkeys(("gate", "up"), Shard(2)) | dict.fromkeys(("down", "gate_bias", "up_bias"), Shard(1))
    yield Partial(), first | {"down_bias": Partial()}


def _of_quantized(given: dict[str, Any]) -> Iterator[Choice]:
    """Repacked weights cannot be cut."""
    yield from ((Shard(axis), {"a": Shard(axis)}) for axis in range(given["a"].ndim - 1))


def _of_attention(given: dict[str, Any]) -> Iterator[Choice]:
    """By heads. Every shard must get whole groups of them, so the heads of K must divide evenly."""
    q, k = given["q"], given["k"]
    if k.shape[-2] % k.mesh.size() == 0:
        heads = {name: Shard(given[name].ndim - 2) for name in "qkv"} | {"alibi_slopes": Shard(0)}
        yield Shard(q.ndim - 2), heads | (_along(given, ("mask",), q.shape[-2], -3) or {})


def _with_lse(*arguments: Any) -> list[Any]:
    """The log-sum-exp has its heads one axis earlier."""
    return [
        ([out, Shard(out.dim - 1) if out.is_shard() else out], inputs)
        for (out,), inputs in _strategies(torch.ops.tirx_cuda.attention.default, _of_attention, *arguments)
    ]


def _strategies(operator: Any, choices: Callable[[dict[str, Any]], Iterator[Choice]], *arguments: Any) -> list[Any]:
    given = dict(zip((each.name for each in operator._schema.arguments), arguments, strict=False))
    return [
        ([out], [own.get(name, Replicate()) if hasattr(each, "placements") else None for name, each in given.items()])
        for out, own in [(Replicate(), {}), *choices(given)]
    ]


_RULES = {
    "scaled_matmul": _of_scaled,
    "grouped_matmul": _of_grouped,
    "grouped_gradient": _of_gradient,
    "experts": _of_experts,
    "quantized_linear": _of_quantized,
    "attention": _of_attention,
}
register_sharding(torch.ops.tirx_cuda.attention_with_lse.default)(_with_lse)
register_sharding(torch.ops.tirx_cuda.matmul.default)(_of_matmul)
for _name, _choices in _RULES.items():
    _operator = getattr(torch.ops.tirx_cuda, _name).default
    register_sharding(_operator)(functools.partial(_strategies, _operator, _choices))
