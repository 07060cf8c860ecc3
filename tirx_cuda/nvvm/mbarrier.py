"""mbarrier: a barrier in shared memory that counts arrivals and bytes."""

from ..enums.nvvm import MemScopeKind, SharedSpace
from .archs import ALL, since
from .asm import Ptx
from .op import op
from .operands import B32, Shared, require_one_of, require_range
from .spelling import SCOPE, SHARED

MAX_COUNT = (1 << 20) - 1


def _scope(scope: MemScopeKind) -> str:
    require_one_of("scope", scope, (MemScopeKind.CTA, MemScopeKind.CLUSTER), "for an mbarrier")
    return SCOPE[scope]


@op(needs=since(80))
def mbarrier_init(barrier: Shared, count: B32) -> Ptx:
    """Start phase 0 of a barrier that expects `count` arrivals in each phase."""
    require_range(count, 1, MAX_COUNT)
    return Ptx(f"mbarrier.init.shared::cta.b64 [{barrier}], {count};")


@op(needs=since(80))
def mbarrier_arrive(
    barrier: Shared, *, space: SharedSpace = SharedSpace.shared_cta, scope: MemScopeKind = MemScopeKind.CTA
) -> Ptx:
    """Arrive once, with release semantics."""
    local = (space, scope) == (SharedSpace.shared_cta, MemScopeKind.CTA)
    return Ptx(
        f"mbarrier.arrive.release.{_scope(scope)}.{SHARED[space]}.b64 _, [{barrier}];",
        needs=ALL if local else since(90),
    )


@op(needs=since(90))
def mbarrier_arrive_expect_tx(
    barrier: Shared, size: B32, *, space: SharedSpace = SharedSpace.shared_cta, scope: MemScopeKind = MemScopeKind.CTA
) -> Ptx:
    """Arrive once, and make this phase wait for `size` more bytes of asynchronous copies."""
    require_range(size, 0, MAX_COUNT)
    return Ptx(f"mbarrier.arrive.expect_tx.release.{_scope(scope)}.{SHARED[space]}.b64 _, [{barrier}], {size};")


@op(needs=since(90))
def mbarrier_wait_parity(barrier: Shared, parity: B32, *, scope: MemScopeKind = MemScopeKind.CTA) -> Ptx:
    """Block until the phase of that parity has completed, with acquire semantics."""
    require_range(parity, 0, 1)
    return Ptx(
        ".reg .pred done;\n"
        "retry:\n"
        f"mbarrier.try_wait.parity.acquire.{_scope(scope)}.shared::cta.b64 done, [{barrier}], {parity};\n"
        "@!done bra retry;"
    )
