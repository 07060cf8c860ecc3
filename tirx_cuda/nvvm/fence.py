"""Memory fences and proxy fences."""

from ..enums.nvvm import ProxyKind, SharedSpace
from ..errors import InvalidArgumentError
from .archs import ALL, since
from .asm import Ptx
from .op import op
from .operands import require_one_of
from .spelling import SHARED

_PROXY = {
    ProxyKind.alias: "alias",
    ProxyKind.async_: "async",
    ProxyKind.async_global: "async.global",
    ProxyKind.async_shared: "async",
}


@op()
def fence_proxy(*, kind: ProxyKind, space: SharedSpace | None = None) -> Ptx:
    """Order this thread's ordinary accesses with those through another proxy, such as TMA's and wgmma's."""
    require_one_of("kind", kind, _PROXY, "for a two-way proxy fence")
    if (kind is ProxyKind.async_shared) != (space is not None):
        raise InvalidArgumentError("space must be given with ProxyKind.async_shared, and with no other kind")
    suffix = "" if space is None else f".{SHARED[space]}"
    return Ptx(f"fence.proxy.{_PROXY[kind]}{suffix};", needs=ALL if kind is ProxyKind.alias else since(90))


@op(needs=since(90))
def fence_mbarrier_init() -> Ptx:
    """Release this thread's `mbarrier_init`s to the cluster, so that a relaxed `cluster_arrive` can follow."""
    return Ptx("fence.mbarrier_init.release.cluster;")
