"""The GEMM kernels with `OutputStores` in place of their store, and after them the join of any reductions."""

import contextlib
import functools
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from ...backend.chips import Chip
from ...backend.rates import rates_of
from ..core.arguments import Arguments
from ..core.template import ConfigT, OutOfScope, Template
from ..core.workspace import workspace
from ..gemm.sm80.portable import PortableConfig, PortableTemplate
from ..gemm.sm90.persistent import HopperConfig, HopperTemplate
from ..gemm.sm100.persistent import BlackwellConfig, BlackwellTemplate
from ..gemm.template import GemmTemplate
from .problem import MultiOutputGemm
from .reducing import RowParts, launch_join
from .stores import OutputStores, least_columns, piece_columns

_OTHER_REGISTERS = 48


@dataclass(frozen=True, kw_only=True)
class HopperOutputsConfig(HopperConfig):
    pass


@dataclass(frozen=True, kw_only=True)
class BlackwellOutputsConfig(BlackwellConfig):
    pass


@dataclass(frozen=True, kw_only=True)
class PortableOutputsConfig(PortableConfig):
    pass


class OutputsTemplate(Template[MultiOutputGemm, ConfigT]):
    problem_type = MultiOutputGemm

    @abstractmethod
    def kernel(self, problem: MultiOutputGemm) -> GemmTemplate[Any]: ...

    @abstractmethod
    def warp_columns(self, problem: MultiOutputGemm, config: ConfigT) -> int:
        """Those that a warp hands to the store at a time."""

    def emit(self, arguments: Arguments[MultiOutputGemm], config: ConfigT, chip: Chip) -> None:
        problem, inner = arguments.problem, Arguments(arguments.problem.gemm, arguments.extents, arguments.tensors)
        parts = RowParts(inner, piece_columns(problem, self.warp_columns(problem, config)))
        sizes = {f"{name}_parts": parts.bytes for name, each in problem.named_outputs if each.reduce}
        with contextlib.ExitStack() as stack:
            pointers = stack.enter_context(workspace(**sizes)) if sizes else {}
            starts = {name.removesuffix("_parts"): pointer for name, pointer in pointers.items()}
            kernel = self.kernel(problem)
            kernel.store = functools.partial(OutputStores, arguments, starts, kernel.epilogue)  # type: ignore[assignment, arg-type]
            kernel.emit(inner, config, chip)
            if starts:
                launch_join(arguments, parts, starts, has_pdl=chip.has_pdl)  # type: ignore[arg-type]

    def kernel_count(self, problem: MultiOutputGemm, config: ConfigT) -> int:
        return 1 + any(each.reduce for _, each in problem.named_outputs)

    def objections(self, problem: MultiOutputGemm, config: ConfigT, chip: Chip) -> Iterator[str]:
        if problem.gemm.b.format.is_weight_only:
            yield OutOfScope(f"{problem.gemm.b_dtype} weights have no kernel with several outputs")
        for name, each in problem.named_outputs:
            if each.per_stored > 1 and not chip.has_sub_byte_floats:
                yield f"{name} is {each.dtype}, which only Blackwell converts to, and the target is {chip.arch}"
            if "float8" in each.element_dtype and not chip.has_float8:
                yield f"{name} is {each.dtype}, which needs sm_89 or later, and the target is {chip.arch}"
        yield from self.kernel(problem).objections(problem.gemm, config, chip)
        if (columns := self.warp_columns(problem, config)) % (step := least_columns(problem)):
            yield f"a warp has {columns} columns, but these outputs need a multiple of {step}"

    def candidates(self, problem: MultiOutputGemm, chip: Chip) -> Iterator[ConfigT]:
        kernel = self.kernel(problem)
        kernel.config_type = self.config_type
        yield from kernel.candidates(problem.gemm, chip)

    def estimate(self, problem: MultiOutputGemm, config: ConfigT, chip: Chip) -> float:
        """The outputs together cost about what one of float32 does."""
        joins = self.kernel_count(problem, config) - 1
        return self.kernel(problem).estimate(problem.gemm, config, chip) + joins * 2 * rates_of(chip)["launch_seconds"]


class HopperOutputsTemplate(OutputsTemplate[HopperOutputsConfig]):
    config_type = HopperOutputsConfig

    def runs_on(self, chip: Chip) -> bool:
        return chip.has_wgmma

    def kernel(self, problem: MultiOutputGemm) -> HopperTemplate:
        return HopperTemplate()

    def warp_columns(self, problem: MultiOutputGemm, config: HopperOutputsConfig) -> int:
        return config.tile_n

    def objections(self, problem: MultiOutputGemm, config: HopperOutputsConfig, chip: Chip) -> Iterator[str]:
        yield from super().objections(problem, config, chip)
        gemm, rows = problem.gemm, config.tile_m // (1 if config.pingpong else config.consumers)
        # By then the sums have become results, and the mainloop's other registers are free.
        needed = rows * config.tile_n // 128 + piece_columns(problem, config.tile_n) + _OTHER_REGISTERS
        if needed > (limit := self.kernel(problem).register_shares(gemm, config.consumers)[0]):
            yield f"the results and a piece of each output need about {needed} registers, but a thread has {limit}"


class BlackwellOutputsTemplate(OutputsTemplate[BlackwellOutputsConfig]):
    config_type = BlackwellOutputsConfig

    def runs_on(self, chip: Chip) -> bool:
        return chip.has_tcgen05

    def kernel(self, problem: MultiOutputGemm) -> BlackwellTemplate:
        kernel = BlackwellTemplate()
        kernel.least_chunk = least_columns(problem)
        return kernel

    def warp_columns(self, problem: MultiOutputGemm, config: BlackwellOutputsConfig) -> int:
        return self.kernel(problem).chunk(problem.gemm, config.tile_n)


class PortableOutputsTemplate(OutputsTemplate[PortableOutputsConfig]):
    config_type = PortableOutputsConfig
    slow_path = PortableTemplate.slow_path

    def kernel(self, problem: MultiOutputGemm) -> PortableTemplate:
        return PortableTemplate()

    def warp_columns(self, problem: MultiOutputGemm, config: PortableOutputsConfig) -> int:
        return config.tile_n // config.warps_n

    def candidates(self, problem: MultiOutputGemm, chip: Chip) -> Iterator[PortableOutputsConfig]:
        """Four warps, which may then use all registers."""
        width = max(32, least_columns(problem))
        for config in super().candidates(problem, chip):
            if config.warps_m * config.warps_n == 4:
                yield config if width == 32 else replace(config, tile_m=64, tile_n=width, warps_m=4, warps_n=1)
