"""The scheduler parts for plain, batched and grouped problems. Experts bring their own."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ...nvgpu import Cta
from ...nvgpu.sm100.launch_control import RESPONSE_BYTES, RESPONSES
from .codegen.tile_schedulers import ClcScheduler, Rasterization, TileScheduler
from .problem import Gemm
from .resources import Allocation, Resources, barriers
from .spec import GemmSpec, SchedulerPart

SCHEDULER_REGISTERS = 40  # the registers of a producer whose tile scheduler needs more than a few divisions


@dataclass(frozen=True, kw_only=True)
class StaticTiles(SchedulerPart):
    """Tiles are assigned to CTAs round-robin."""

    create: Callable[..., TileScheduler]  # a template's `static_scheduler`

    def scheduler(self, spec: GemmSpec, cta: Cta, raster: Rasterization, *, persistent: bool) -> TileScheduler:
        return self.create(cta, raster, persistent=persistent)

    def why_dynamic(self, problem: Gemm) -> str | None:
        return "group sizes are on the device" if problem.grouping else None

    def resources(self, spec: GemmSpec) -> Resources:
        return Resources(producer_registers=SCHEDULER_REGISTERS * bool(spec.problem.grouping))

    def cycles(self, spec: GemmSpec, waves: float) -> float:
        return spec.model.constants.grouped_split * bool(spec.problem.grouping and spec.reduction.has_one_tile_per_cta)


@dataclass(frozen=True)
class ClcTiles(SchedulerPart):
    """Blackwell's cluster launch control assigns the tiles, in place of the lowering's scheduler."""

    def scheduler(self, spec: GemmSpec, cta: Cta, raster: Rasterization, *, persistent: bool) -> TileScheduler:
        warps = cta.cluster * (cta.threads // 32 - 1) + 1  # all walk the tiles, except the second CTA's MMA warp
        return ClcScheduler(cta, raster, warps)

    def why_dynamic(self, problem: Gemm) -> str | None:
        return "launch control hands out whole tiles as the kernel runs"

    def resources(self, spec: GemmSpec) -> Resources:
        return Resources((Allocation(RESPONSES * RESPONSE_BYTES, RESPONSE_BYTES), barriers(2 * RESPONSES)))

    def objections(self, spec: GemmSpec) -> Iterator[str]:
        if reason := spec.lowering.scheduler.why_dynamic(spec.problem):
            yield f"launch control needs the number of tiles on the host, and {reason}"

    def cycles(self, spec: GemmSpec, waves: float) -> float:
        return waves * spec.model.constants.launch_control
