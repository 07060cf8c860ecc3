"""`GemmSpec`: one launch of a GEMM kernel, as its tiling and its parts. This module has the interface of each part.

A part is a frozen value. It states its `resources`, its `objections` and its cycles, and creates what emits its code.
"""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar, Literal, NamedTuple, Protocol, TypeAlias

from ...backend.chips import Chip
from ...nvgpu import Cta, Fragment
from ...nvgpu.statements import Expr, ceil_div
from ..core.arguments import Arguments
from ..core.template import OutOfScope
from .codegen.fused_epilogue import FusedEpilogue
from .codegen.loaders import MatrixLoader, StageShape
from .codegen.stages import Stages, stage_allocations
from .codegen.tile_schedulers import Rasterization, SingleTileScheduler, TileScheduler, WorkTile
from .cost import CostBreakdown, Model
from .operands import Matrix
from .problem import Gemm
from .resources import Occupancy, Resources
from .tiling import Tiling

Role: TypeAlias = Callable[[TileScheduler], None]
"""A warp role: it emits the code that some warps run for all tiles of their CTA."""

_LARGE_CLUSTER = 4


class Part:
    def resources(self, spec: "GemmSpec") -> Resources:
        return Resources()

    def objections(self, spec: "GemmSpec") -> Iterator[str]:
        """Why the part cannot work in this kernel."""
        return iter(())

    def other_seconds(self, spec: "GemmSpec") -> float:
        """The time of the kernels that it launches besides the GEMM."""
        return 0.0


class LoaderPart(Part, ABC):
    """How A and the tiles of B get into the stages."""

    uses_tma: ClassVar[bool] = True
    is_plain: ClassVar[bool] = False  # it reads A and B as stored matrices, with no warps of its own
    # The candidate values of `tile_n`, if the loader prefers other sizes than TMA does.
    tile_widths: ClassVar[tuple[int, ...] | None] = None

    @property
    def max_stages(self) -> int | None:
        """The maximum stages of a candidate, if the loader overrides the template's limit."""
        return None

    def repeated_share_of_a(self, problem: Gemm) -> float:
        """The fraction of A that hits in L2 because rows overlap, as the windows of a convolution do."""
        return 0.0

    @abstractmethod
    def loader(self, cta: Cta, arguments: Arguments[Gemm], matrix: Matrix, shape: StageShape) -> MatrixLoader: ...

    def role(self, spec: "GemmSpec", stages: Stages, first_warp: int, *, starts_tma: bool) -> Role | None:
        """The role of the loader's own producer warps, if any. With `starts_tma`, the first also issues TMA loads."""
        return None

    def tile_k_choices(self, problem: Gemm) -> Sequence[int | None]:
        """The values of `tile_k` for the candidates. None is the template's own choice."""
        return (None,)

    def step_cycles(self, spec: "GemmSpec") -> float:
        """The cycles that the loader's own warps take to fill a stage."""
        return 0.0


class Mainloop(Part, ABC):
    """Base class of the mainloops, which run the MMAs. Each kernel's subclass adds the methods that it calls."""

    energy_share: ClassVar[float] = 1.0  # the energy of its MMAs relative to dense ones

    @abstractmethod
    def epilogue_warps(self, spec: "GemmSpec") -> int:
        """The number of warps that receive accumulators. They are the CTA's first warps."""

    @abstractmethod
    def store_columns(self, spec: "GemmSpec") -> int:
        """The number of output columns that an epilogue warp stores at a time."""

    @abstractmethod
    def result_registers(self, spec: "GemmSpec") -> int:
        """The number of outputs that each epilogue thread holds at a time."""

    @abstractmethod
    def step_cycles(self, spec: "GemmSpec", concurrent: int) -> float:
        """The cycles per stage, with `concurrent` CTAs on the SM."""

    @abstractmethod
    def epilogue_cycles(self, spec: "GemmSpec") -> float: ...

    def cycles_between_tiles(self, spec: "GemmSpec", mainloop: float, epilogue: float) -> float:
        """The cycles of the epilogue that are exposed between two tiles of a CTA."""
        return epilogue

    def drain_cycles(self, spec: "GemmSpec") -> float:
        """The cycles from the last MMA until a warp has its partial sums."""
        return 0.0

    def k_parts(self, spec: "GemmSpec") -> int:
        """How many warps hold partial sums of the same outputs."""
        return 1


@dataclass(frozen=True)
class SchedulerPart(Part, ABC):
    """Which tiles exist, and which CTA takes each."""

    rasterization: type[Rasterization] = Rasterization
    has_small_groups: ClassVar[bool] = False
    has_equal_steps: ClassVar[bool] = True  # all tiles have the same K

    @abstractmethod
    def scheduler(self, spec: "GemmSpec", cta: Cta, raster: Rasterization, *, persistent: bool) -> TileScheduler: ...

    @abstractmethod
    def why_dynamic(self, problem: Gemm) -> str | None:
        """The reason why the tiles are known only on the device, or None if the host knows them."""

    def estimated_problem(self, problem: Gemm) -> Gemm:
        """An equivalent problem for the cost model."""
        return problem

    def cycles(self, spec: "GemmSpec", waves: float) -> float:
        return 0.0

    def prefetches_weights(self, spec: "GemmSpec", scheduler: TileScheduler) -> bool:
        """True if each CTA reads its own B, and knows its first tile before the PDL wait."""
        return spec.tiling.reads_b_once(spec.problem) or isinstance(scheduler, SingleTileScheduler)


class Stores(Protocol):
    """The interface through which a warp stores its outputs. `StagedStore` implements it."""

    def start(self) -> None: ...
    def store(self, fragment: Fragment, work: WorkTile) -> None: ...
    def finish(self) -> None: ...


@dataclass(frozen=True)
class StorePart(Part, ABC):
    """Base class of the stores, which apply the epilogue to the accumulators and write to global memory."""

    epilogue: type[FusedEpilogue] = FusedEpilogue
    # An elementwise store takes outputs in any order. Others need fragments whose rows are those of the output.
    is_elementwise: ClassVar[bool] = True

    @property
    def column_step(self) -> int:
        """The number of columns in a stored fragment must be a multiple of this."""
        return 1

    def subtile_columns(self, columns: int) -> int:
        """How many of a fragment's `columns` it works on at a time."""
        return columns

    @abstractmethod
    def stores(self, spec: "GemmSpec", cta: Cta, arguments: Arguments[Gemm], staging: "Staging") -> Stores: ...

    def row_address(self, arguments: Arguments[Gemm], work: WorkTile, row: Expr, column: Expr) -> Expr:
        """The global address of an element of the tile, for an elementwise store."""
        return arguments.address(arguments.problem.out, b=work.batch, m=work.row + row, n=work.column + column)

    def around_launch(
        self, spec: "GemmSpec", arguments: Arguments[Gemm]
    ) -> contextlib.AbstractContextManager[Arguments[Gemm]]:
        """The host code that it needs before and after the GEMM."""
        return contextlib.nullcontext(arguments)


class Staging(NamedTuple):
    """The first `warps` warps store fragments of `columns` columns, through shared memory."""

    warps: int
    columns: int
    tma: bool


class Region(NamedTuple):
    """The accumulators of one warp: `layout`, moved by `row` and `column` of the MMA."""

    layout: Fragment
    row: Expr = 0
    column: Expr = 0
    k_part: Expr = 0


class Write(Protocol):
    def __call__(self, accumulators: Sequence[Fragment], column: Expr = 0) -> None:
        """Takes the accumulator of each B, for the columns of a region from `column` on."""


Ahead: TypeAlias = Literal["nothing", "scalars", "rows"]
"""Which inputs of the epilogue are loaded before the mainloop."""


class TileOutput(ABC):
    """Where a kernel's accumulators go. A `Reduction` creates it in the host code."""

    scheduler: TileScheduler
    overwrites_stages: ClassVar[bool] = False  # so no warp may write before all have left the mainloop

    @abstractmethod
    def bind(self, work: WorkTile, region: Region, ahead: Ahead = "nothing") -> Write: ...

    def before_wait(self) -> None:  # noqa: B027
        """Under PDL, all threads of a warp-specialized kernel call this while the previous kernel may still run."""

    def after_wait(self) -> None:  # noqa: B027
        """All threads of a warp-specialized kernel call this as soon as they may read global memory."""

    def start(self) -> None:  # noqa: B027
        """Each epilogue warp calls this before its first tile."""

    def finish(self) -> None:  # noqa: B027
        """Each epilogue warp calls this after its last tile."""

    def reduce(self) -> None:  # noqa: B027
        """All threads call this when their roles have ended."""

    def around_launch(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


class Reduction(Part, ABC):
    """How K is divided among CTAs, and how their partial sums are added."""

    splits = 1  # the CTAs of a cluster that share a tile
    has_one_tile_per_cta: ClassVar[bool] = False
    has_equal_steps: ClassVar[bool] = True

    @property
    def ctas(self) -> int:
        """The CTAs of a cluster whose sums it adds."""
        return self.splits

    @abstractmethod
    def staging(self, spec: "GemmSpec") -> Staging | None:
        """How outputs are staged in shared memory, or None if they are stored straight from registers."""

    @abstractmethod
    def output(self, spec: "GemmSpec", cta: Cta, arguments: Arguments[Gemm], first_stage: Expr) -> TileOutput:
        """`first_stage` is the address at which the stages begin."""

    @abstractmethod
    def cost(self, spec: "GemmSpec") -> CostBreakdown: ...


@dataclass(frozen=True)
class Kernel(Part, ABC):
    """The warp roles of one architecture, around a mainloop. Its `resources` are those of the whole kernel."""

    mainloop: Mainloop
    has_tma: ClassVar[bool] = True
    has_tmem: ClassVar[bool] = False
    is_persistent: ClassVar[bool] = True

    @abstractmethod
    def occupancy(self, spec: "GemmSpec") -> Occupancy: ...

    def can_share_sm(self, spec: "GemmSpec") -> bool:
        """False if a CTA never shares its SM, so that an estimate can skip the occupancy calculation."""
        return True

    @abstractmethod
    def emit(self, spec: "GemmSpec", arguments: Arguments[Gemm]) -> None: ...


class Copies(Part):
    """Kernels that copy the operands which the GEMM cannot read directly. This base class copies nothing."""

    source: Gemm | None = None  # the problem before the copies
    refusal: str | None = None  # why it cannot serve the problem, whatever the config

    def around_launch(
        self, spec: "GemmSpec", arguments: Arguments[Gemm]
    ) -> contextlib.AbstractContextManager[Arguments[Gemm]]:
        """Launch the copies. The `with` block receives the arguments of the lowered problem."""
        return contextlib.nullcontext(arguments)

    def objections(self, spec: "GemmSpec") -> Iterator[str]:
        return iter([OutOfScope(self.refusal)] if self.refusal else [])


@dataclass(frozen=True, eq=False)
class Lowering:
    """The GEMM that a problem lowers to on a chip, with the parts that do not depend on a config."""

    problem: Gemm
    chip: Chip
    loader: LoaderPart
    scheduler: SchedulerPart
    store: StorePart
    copies: Copies = field(default_factory=Copies)
    adapt_reduction: Callable[[Reduction], Reduction] = lambda reduction: reduction  # may replace the config's part

    @cached_property
    def model(self) -> Model:
        return Model(
            self.scheduler.estimated_problem(self.problem), self.chip, self.loader.repeated_share_of_a(self.problem)
        )


class GemmSpec:
    def __init__(
        self,
        lowering: Lowering,
        tiling: Tiling,
        kernel: Kernel,
        reduction: Reduction,
        scheduler: SchedulerPart | None = None,
    ) -> None:
        self.lowering, self.problem, self.chip, self.tiling = lowering, lowering.problem, lowering.chip, tiling
        self.kernel, self.mainloop = kernel, kernel.mainloop
        self.reduction = lowering.adapt_reduction(reduction)
        self.loader, self.scheduler, self.store = lowering.loader, scheduler or lowering.scheduler, lowering.store

    @property
    def parts(self) -> tuple[Part, ...]:
        """The parts, in the order in which they allocate shared memory."""
        return self.lowering.copies, self.mainloop, self.loader, self.store, self.reduction, self.scheduler

    @property
    def model(self) -> Model:
        return self.lowering.model

    @cached_property
    def operand_buffers(self) -> Resources:
        return Resources(stage_allocations(self.problem, self.tiling))

    @cached_property
    def part_resources(self) -> Resources:
        return Resources.total(part.resources(self) for part in self.parts)

    @cached_property
    def resources(self) -> Resources:
        return self.kernel.resources(self)

    @cached_property
    def shared_bytes(self) -> int:
        return self.resources.shared_bytes(self.tiling.stages)

    @cached_property
    def occupancy(self) -> Occupancy:
        return self.kernel.occupancy(self)

    @property
    def cluster_ctas(self) -> int:
        return self.tiling.cluster[0] * self.tiling.cluster[1] * self.reduction.ctas

    def cta(self) -> Cta:
        return Cta(self.occupancy.threads, cluster=self.cluster_ctas, resident=self.occupancy.resident)

    def rasterization(self, arguments: Arguments[Gemm]) -> Rasterization:
        tiling = self.tiling
        raster = self.scheduler.rasterization(arguments, tiling.tile, tiling.k, tiling.band, tiling.cluster)
        return replace(raster, splits=self.reduction.splits) if self.reduction.splits > 1 else raster

    def objections(self) -> Iterator[str]:
        """Callers take only the first objection, so each check may assume that the earlier ones passed."""
        for part in (*self.parts, self.kernel):
            yield from part.objections(self)
        if self.shared_bytes > self.chip.shared_bytes:
            stages, stage_bytes = self.tiling.stages, self.resources.stage_bytes
            total = f"{stages} x {stage_bytes} + {self.shared_bytes - stages * stage_bytes} = {self.shared_bytes}"
            yield f"it needs {total} bytes of shared memory, of {self.chip.shared_bytes}"

    def mainloop_cycles(self, concurrent: int = 1) -> float:
        """The cycles of a CTA's mainloop for one tile."""
        step, steps = (
            self.mainloop.step_cycles(self, concurrent),
            ceil_div(self.model.sizes.k, self.tiling.k * self.reduction.splits),
        )
        loader = self.loader.step_cycles(self)
        return float(steps * (self.model.overlapped(step, loader) if loader else step))

    def seconds(self) -> float:
        """The cost model's estimate."""
        cost = self._after_previous_kernel(self.reduction.cost(self))
        awkward = self.model.awkward_bytes(*self.tiling.span, self.loader.is_plain) if self.loader.uses_tma else 0
        return self.model.seconds(cost, awkward) + sum(part.other_seconds(self) for part in self.parts)

    @property
    def releases_early(self) -> bool:
        """True if the next kernel may start before this one exits. See `release_next_kernel`."""
        return self.tiling.pdl and not (self.chip.has_wgmma and self.cluster_ctas >= _LARGE_CLUSTER)

    def _after_previous_kernel(self, cost: CostBreakdown) -> CostBreakdown:
        """Add the effects of PDL, assuming that the previous kernel is like this one."""
        constants, sms = self.model.constants, self.chip.sms
        if not self.releases_early:
            return cost._replace(ending=cost.ending + constants.late_start * self.tiling.pdl)
        has_room = self.kernel.can_share_sm(self) and self.occupancy.concurrent > ceil_div(cost.ctas, sms)
        hidden = constants.hidden_start * (has_room or 2 * cost.ctas <= sms)
        return cost._replace(cycles=cost.cycles * (1 + constants.crowding * has_room), ending=cost.ending - hidden)

    def emit(self, arguments: Arguments[Gemm]) -> None:
        with (
            self.store.around_launch(self, arguments) as storing,
            self.lowering.copies.around_launch(self, storing) as gemm_arguments,
        ):
            self.kernel.emit(self, gemm_arguments)
