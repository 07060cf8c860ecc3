"""The tensor memory accelerator: bulk copies of boxes of a tensor."""

from ..errors import InvalidArgumentError
from .archs import since
from .asm import Ptx
from .op import op
from .operands import B16, B32s, B64, Pointer, Register, Registers, Shared, require_between


def _rank(coordinates: Registers) -> str:
    if len(coordinates) > 5:
        raise InvalidArgumentError(f"coordinates has {len(coordinates)} values, but a tensor has at most 5 dimensions")
    return f"{len(coordinates)}d"


def _optional(qualifier: str, operand: Register | None) -> tuple[str, str]:
    return ("", "") if operand is None else (qualifier, f", {operand}")


@op(
    needs=since(90),
    examples=lambda: [
        {"coordinates": ["int32"] * 2},
        {"coordinates": ["int32"] * 5, "multicast": "uint16", "cache_policy": "uint64"},
    ],
)
def tma_load(
    destination: Shared,
    tensor_map: Pointer,
    coordinates: B32s,
    barrier: Shared,
    multicast: B16 | None = None,
    cache_policy: B64 | None = None,
) -> Ptx:
    """Copy a box to shared memory, and count its bytes on `barrier`. Coordinates go innermost first.

    `multicast` is a mask of the cluster's CTAs, each of which gets the box and the count at the same offsets.
    """
    cast, mask = _optional(".multicast::cluster", multicast)
    hint, policy = _optional(".L2::cache_hint", cache_policy)
    return Ptx(
        f"cp.async.bulk.tensor.{_rank(coordinates)}.shared::cluster.global.mbarrier::complete_tx::bytes{cast}{hint} "
        f"[{destination}], [{tensor_map}, {coordinates}], [{barrier}]{mask}{policy};"
    )


@op(needs=since(90), examples=lambda: [{"coordinates": ["int32"] * 2}])
def tma_store(tensor_map: Pointer, coordinates: B32s, source: Shared, cache_policy: B64 | None = None) -> Ptx:
    """Copy a box from shared memory, as part of this thread's next bulk group."""
    hint, policy = _optional(".L2::cache_hint", cache_policy)
    return Ptx(
        f"cp.async.bulk.tensor.{_rank(coordinates)}.global.shared::cta.bulk_group{hint} "
        f"[{tensor_map}, {coordinates}], [{source}]{policy};"
    )


@op(needs=since(90))
def prefetch_tensormap(tensor_map: Pointer) -> Ptx:
    """Bring a tensor map into TMA's cache."""
    return Ptx(f"prefetch.tensormap [{tensor_map}];")


@op(needs=since(90))
def bulk_commit_group() -> Ptx:
    """Close this thread's bulk group."""
    return Ptx("cp.async.bulk.commit_group;")


@op(needs=since(90), examples=lambda: [{"pending": 0}])
def bulk_wait_group(*, pending: int, read: bool = False) -> Ptx:
    """Wait until at most `pending` of this thread's bulk groups are unfinished, or with `read`, still reading."""
    require_between("pending", pending, 0, 63)
    return Ptx(f"cp.async.bulk.wait_group{'.read' * read} {pending};")
