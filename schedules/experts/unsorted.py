"""The parts of a projection for a few tokens, in which each choice is a matrix-vector product of its own.

So nothing is sorted or gathered. An expert that two tokens share is read twice, the second time mostly from the L2.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from tvm.tirx.script import builder as T

from ...nvgpu import Cta
from ...nvgpu.statements import Expr, cast, ceil_div, variable, when
from ..core.arguments import Arguments
from ..gemm.codegen.loaders import MatrixLoader, StageShape, TmaLoader
from ..gemm.codegen.tile_schedulers import Rasterization, TileScheduler, WorkTile
from ..gemm.loaders import TmaLoads
from ..gemm.operands import Matrix
from ..gemm.problem import Gemm
from ..gemm.spec import GemmSpec, Lowering, SchedulerPart
from .activation import Activation
from .choices import Choices
from .routed import ProjectionGemm
from .row_sums import RowSums


@dataclass(frozen=True, kw_only=True)
class ChoiceTiles(SchedulerPart):
    """Each CTA has one tile of one choice's row. A kernel that follows the router cannot know its experts early.

    The kernel after that one can, since a GEMM releases the next kernel only after its own wait.
    """

    choices: Choices
    follows_router: bool
    has_small_groups = True

    def scheduler(self, spec: GemmSpec, cta: Cta, raster: Rasterization, *, persistent: bool) -> TileScheduler:
        return _ChoiceScheduler(self.choices, cta, raster)

    def why_dynamic(self, problem: Gemm) -> str:
        return "the routing is on the device"

    def estimated_problem(self, problem: Gemm) -> Gemm:
        return replace(problem, batch=problem.m)

    def prefetches_weights(self, spec: GemmSpec, scheduler: TileScheduler) -> bool:
        return not self.follows_router


class _ChoiceScheduler(TileScheduler):
    """The CTAs of a cluster take the parts of K of one choice, or those of all choices of one token."""

    def __init__(self, choices: Choices, cta: Cta, raster: Rasterization) -> None:
        self.cta, self.raster, self._choices, extents = cta, raster, choices, raster.arguments.extents
        self._choices_per_cluster = cta.cluster // raster.splits
        self._across = ceil_div(extents["n"], raster.tile[1])
        self.clusters = extents["m"] // self._choices_per_cluster * self._across

    def start(self) -> None:
        cta, raster = self.cta, self.raster
        cluster, rank = cast(cta.index, "uint32") // cta.cluster, cast(cta.rank, "uint32")
        number = variable(
            cluster // self._across * self._choices_per_cluster + rank // raster.splits, "choice", "int32"
        )
        column = variable(cluster % self._across * raster.tile[1], "column", "int32")
        columns, steps = raster.arguments.extents["n"], ceil_div(raster.steps, raster.splits)
        first_step = cast(rank % raster.splits * steps, "int32") if raster.splits > 1 else 0
        self._work = WorkTile(
            0, number, column, number + 1, columns, True, columns % raster.tile[1] != 0, first_step, steps
        )

    def after_wait(self) -> None:
        self._expert = self._choices.expert(self.raster.arguments, self._work.row)

    def first_tile(self) -> WorkTile:
        return replace(self._work, batch=T.max(self._choices.likely_expert(self.raster.arguments, self._work.row), 0))

    def own_tile(self) -> tuple[WorkTile, Expr]:
        """Return the tile, and whether its choice names an expert."""
        return replace(self._work, batch=T.max(self._expert, 0)), self._expert >= 0

    def tiles(self, *, whole_warp: bool = True, is_producer: bool = False) -> Iterator[WorkTile]:
        work, exists = self.own_tile()
        with when(exists):
            yield work


class _TokenLoader(TmaLoader):
    """Loads a choice's token as the first row of the tile. The other rows' results are not used."""

    def __init__(self, cta: Cta, arguments: Arguments[Gemm], matrix: Matrix, shape: StageShape) -> None:
        tokens = arguments.extents["m"] // arguments.extents["slots"]
        super().__init__(cta, replace(arguments, extents=arguments.extents | {"m": tokens}), matrix, shape)

    def origin(self, work: WorkTile, k: Expr, first_line: Expr) -> list[Expr]:
        token = cast(cast(work.row, "uint32") // self.arguments.extents["slots"], "int32")
        return super().origin(replace(work, row=token), k, first_line)


@dataclass(frozen=True)
class _TokenLoads(TmaLoads):
    is_plain = False

    def loader(self, cta: Cta, arguments: Arguments[Gemm], matrix: Matrix, shape: StageShape) -> MatrixLoader:
        return (_TokenLoader if matrix.axis == "m" else super().loader)(cta, arguments, matrix, shape)


@dataclass(frozen=True)
class UnsortedGemm(ProjectionGemm):
    """A projection of a few tokens. Its rows are the choices, in order."""

    choices: Choices
    reads_tokens: bool  # otherwise A has a row for each choice
    combines: bool  # the output has each token's weighted sum
    pair_activation: Activation | None

    def lower(self, plain: Callable[[Gemm], Lowering]) -> Lowering:
        lowering, combined = plain(self.gemm), self.choices if self.combines else None
        return replace(
            lowering,
            loader=_TokenLoads() if self.reads_tokens and lowering.loader.uses_tma else lowering.loader,
            scheduler=ChoiceTiles(choices=self.choices, follows_router=self.reads_tokens),
            adapt_reduction=lambda reduction: RowSums(reduction.splits, combined, self.pair_activation),
        )
