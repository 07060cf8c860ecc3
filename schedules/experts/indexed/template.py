"""An `IndexedGemm` in two kernels: the sort, and a GEMM that gathers its rows and scatters them back."""

from dataclasses import dataclass, replace
from typing import Any

from tvm.tirx.script import builder as T

from ....backend.chips import Chip
from ....nvgpu.packing import load_global
from ....nvgpu.statements import Expr, cast
from ...core.arguments import Arguments, Tensor
from ...core.workspace import workspace
from ...gemm.on_gemm import OnGemm
from ...gemm.problem import Gemm
from ...gemm.sm90.persistent import HopperConfig
from ...gemm.sm100.persistent import BlackwellConfig
from ..routed import RoutedTemplate
from ..routing import Routing, emit_sort, scratch_bytes
from ..scheduler import RoutedArguments
from ..sm90 import HopperGathered
from ..sm100 import BlackwellGathered
from .problem import IndexedGemm
from .scatter import Scattering


@dataclass(frozen=True, kw_only=True)
class HopperIndexedConfig(HopperConfig):
    pass


@dataclass(frozen=True, kw_only=True)
class BlackwellIndexedConfig(BlackwellConfig):
    pass


class _HopperIndexed(Scattering[HopperConfig], HopperGathered):
    pass


class _BlackwellIndexed(Scattering[BlackwellConfig], BlackwellGathered):
    pass


class IndexedTemplate(OnGemm[IndexedGemm]):
    problem_type = IndexedGemm
    kernel: RoutedTemplate[Any]

    def gemm(self, problem: IndexedGemm) -> Gemm:
        return problem.gemm

    def kernel_count(self, problem: IndexedGemm, config: Any) -> int:
        return 2

    def emit(self, arguments: Arguments[IndexedGemm], config: Any, chip: Chip) -> None:
        problem, extents, spans = arguments.problem, arguments.extents, [self.kernel.span(config)]
        a, choices = arguments.tensors["a"], problem.operands[1]
        fits = cast(extents["m"], "int64") * extents["c"] <= problem.most_rows
        arguments.require(fits, f"This product takes at most {problem.most_rows} rows. Split the call.")
        count, inner = extents["m"] * extents["c"], cast(extents["c"], "uint32")

        def expert_of(number: Expr, inside: Expr) -> Expr:
            address = arguments.address(choices, m=cast(number, "uint32") // inner, c=cast(number, "uint32") % inner)
            (choice,) = load_global(address, 1, choices.dtype, inside)
            return choice % problem.batch if problem.wraps else T.max(T.min(choice, problem.batch - 1), 0)

        def row_of_a(number: Expr) -> Expr:
            outer_rows, inner_rows = (cast(a.strides[axis] // problem.k, "uint32") for axis in "mc")
            return number // inner * outer_rows + number % inner * inner_rows

        tensors = arguments.tensors | {
            "a": Tensor(a.value, {"m": problem.k, "k": 1}),
            "out": Tensor(arguments.tensors["out"].value, {"m": problem.n, "n": 1}),
        }
        with workspace(**scratch_bytes(count, problem.batch, spans)) as scratch:
            routing = Routing.within(scratch, count, problem.batch, spans)
            emit_sort(routing, expert_of, dependent_launch=config.dependent_launch)
            gemm = replace(problem.gemm, m=count if isinstance(count, int) else None)
            own = RoutedArguments(gemm, gemm.extents | {"m": count}, tensors, routing=routing, row_of_a=row_of_a)
            self.kernel.emit(own, config, chip)


INDEXED_TEMPLATES = (
    IndexedTemplate(HopperIndexedConfig, _HopperIndexed()),
    IndexedTemplate(BlackwellIndexedConfig, _BlackwellIndexed()),
)
