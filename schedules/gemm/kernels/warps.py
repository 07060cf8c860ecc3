"""What the warp-specialized kernels share."""

from ....nvgpu import Cta
from ....nvgpu.statements import Expr, all_of, nvvm, when
from ...core.arguments import Arguments
from ..codegen.stages import Stages
from ..codegen.tile_schedulers import TileScheduler
from ..problem import Gemm
from ..spec import GemmSpec, TileOutput


def create_stages(spec: GemmSpec, cta: Cta, arguments: Arguments[Gemm], consumers: int) -> Stages:
    tiling, arrivals = spec.tiling, spec.resources.stage_arrivals
    return Stages(
        cta, arguments, tiling.tile, tiling.k, tiling.stages,
        consumers=consumers, loader=spec.loader.loader, tiling=tiling, extra_arrivals=arrivals,
    )  # fmt: skip


def is_among(cta: Cta, first_warp: int, warps: int) -> Expr:
    """True if the thread is in `warps` warps starting at `first_warp`. It emits the cheapest comparison."""
    if warps == 1:
        return cta.warp == first_warp
    if warps == 4 and first_warp % 4 == 0:
        return cta.warpgroup == first_warp // 4
    return all_of(cta.warp >= first_warp, 32 * (first_warp + warps) == cta.threads or cta.warp < first_warp + warps)


def prefetch_weights(spec: GemmSpec, stages: Stages, scheduler: TileScheduler, warp: int) -> None:
    """If each CTA reads its own B, `warp` prefetches it before the PDL wait, since B is not an earlier output."""
    if spec.tiling.pdl and spec.scheduler.prefetches_weights(spec, scheduler):
        with when(stages.cta.warp == warp), when(nvvm.elect_sync()):
            stages.prefetch_weights(scheduler.first_tile())


def wait_for_previous_kernel(spec: GemmSpec, cta: Cta, output: TileOutput) -> None:
    """After this, the kernel may read global memory."""
    if spec.tiling.pdl:
        output.before_wait()
        cta.pdl_wait()
    output.after_wait()


def release_next_kernel(spec: GemmSpec, cta: Cta) -> None:
    """Under PDL, let the next kernel start. The thread that starts TMA calls this after its last load.

    The next kernel's CTAs take whichever SMs have room, and stay there. If they started with this kernel, they would
    crowd onto the SMs that it leaves idle. On Hopper, large clusters were measured to crowd into a few GPCs even
    now, so those release it by exiting.
    """
    if spec.releases_early:
        cta.pdl_launch_dependents()
