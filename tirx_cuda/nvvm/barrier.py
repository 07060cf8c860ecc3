"""The hardware barriers of a CTA."""

from .asm import Ptx
from .op import op
from .operands import B32, require_range


@op(examples=lambda: [{}, {"threads": "int32"}])
def barrier(id: B32, threads: B32 | None = None) -> Ptx:
    """Wait at barrier `id` for that many threads, or for the whole CTA. A warp must come here together."""
    require_range(id, 0, 15)
    if threads is None:
        return Ptx(f"bar.sync {id};")
    require_range(threads, 32, 1024, multiple=32)
    return Ptx(f"bar.sync {id}, {threads};")


@op()
def barrier_arrive(id: B32, threads: B32) -> Ptx:
    """Count this warp at barrier `id`, and go on."""
    require_range(id, 0, 15)
    require_range(threads, 32, 1024, multiple=32)
    return Ptx(f"bar.arrive {id}, {threads};")
