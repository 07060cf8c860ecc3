"""The templates of a `Conv`: the GEMM kernels with TMA's im2col mode, or else with threads that gather the pixels."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from tvm.tirx.script import builder as T

from ...backend.chips import Chip
from ...nvgpu.sm90.im2col import objections_to_walks
from ...nvgpu.statements import Expr, all_of
from ..computed import COMPUTED_TEMPLATES, ComputedGemm, Prologue, Source
from ..core.arguments import Arguments, Tensor
from ..core.registry import remembered
from ..core.template import OutOfScope, Template
from ..gemm.on_gemm import OnGemm
from ..gemm.problem import Gemm
from ..gemm.sm80.portable import PortableConfig
from ..gemm.sm90.persistent import HopperConfig, HopperTemplate
from ..gemm.sm90.split_k import HopperSplitKTemplate, SplitConfig
from ..gemm.sm100.persistent import BlackwellConfig, BlackwellTemplate
from ..gemm.sm100.split_k import BlackwellSplitConfig, BlackwellSplitKTemplate
from ..gemm.template import GemmTemplate
from .folding import FoldingTemplate
from .loader import ConvArguments, Im2colLoader, depth_of, padded_channels, require_images_fit
from .problem import Conv

_MOST_STAGES = 16


@dataclass(frozen=True, kw_only=True)
class HopperConvConfig(HopperConfig):
    pass


@dataclass(frozen=True, kw_only=True)
class HopperSplitConvConfig(SplitConfig):
    pass


@dataclass(frozen=True, kw_only=True)
class HopperGatherConvConfig(HopperConfig):
    pass


@dataclass(frozen=True, kw_only=True)
class BlackwellConvConfig(BlackwellConfig):
    pass


@dataclass(frozen=True, kw_only=True)
class BlackwellSplitConvConfig(BlackwellSplitConfig):
    pass


@dataclass(frozen=True, kw_only=True)
class BlackwellGatherConvConfig(BlackwellConfig):
    pass


@dataclass(frozen=True, kw_only=True)
class HopperFoldedConvConfig(HopperConfig):
    pass


@dataclass(frozen=True, kw_only=True)
class BlackwellFoldedConvConfig(BlackwellConfig):
    pass


@dataclass(frozen=True, kw_only=True)
class PortableConvConfig(PortableConfig):
    pass


def _as_gemm(arguments: Arguments[Conv], gemm: Gemm) -> tuple[dict[str, Expr], dict[str, Tensor]]:
    """The GEMM's extents and tensors."""
    conv, images = arguments.problem, arguments.extents["b"]
    require_images_fit(conv, images)
    tensors = {"a": Tensor(arguments.tensors["x"].value)}
    for own, given in zip((gemm.b, *gemm.epilogue_inputs, gemm.out), conv.operands[1:], strict=True):
        tensor = arguments.tensors[given.name]
        pixel = tensor.strides.get("q")
        tensors[own.name] = replace(
            tensor, strides={"m": pixel, "n": tensor.strides.get("n"), "k": tensor.strides.get("c")}
        )
    return gemm.extents | {"m": images * math.prod(conv.out_size)}, tensors


def _why_no_im2col(conv: Conv) -> Iterator[str]:
    if conv.channels % 8 or (conv.weight_layout == "kn" and conv.filters % 8):
        yield "TMA needs the rows of x and of the weight to be multiples of 16 bytes"
    yield from objections_to_walks(conv.walks)


class Im2colTemplate(OnGemm[Conv]):
    problem_type = Conv

    def __init__(self, config_type: type, kernel: GemmTemplate[Any]) -> None:
        super().__init__(config_type, kernel)
        kernel.loader = Im2colLoader

    def gemm(self, problem: Conv) -> Gemm:
        return _padded(problem)

    def emit(self, arguments: Arguments[Conv], config: Any, chip: Chip) -> None:
        conv, gemm = arguments.problem, self.gemm(arguments.problem)
        self.kernel.emit(
            ConvArguments(gemm, *_as_gemm(arguments, gemm), conv=conv, images=arguments.extents["b"]), config, chip
        )

    def objections(self, problem: Conv, config: Any, chip: Chip) -> Iterator[str]:
        yield from map(OutOfScope, _why_no_im2col(problem))
        if (config.tile_k or 64) != depth_of(problem):
            yield f"tile_k is {config.tile_k}, but for {problem.channels} channels it must be {depth_of(problem)}"
        yield from super().objections(problem, config, chip)

    def candidates(self, problem: Conv, chip: Chip) -> Iterator[Any]:
        depth = depth_of(problem)
        for config in () if any(_why_no_im2col(problem)) else super().candidates(problem, chip):
            yield replace(
                config, tile_k=depth, stages=min(_MOST_STAGES, config.stages * (config.tile_k or 64) // depth)
            )


class GatherTemplate(Template[Conv, Any]):
    """For few channels, long strides, and chips without TMA."""

    problem_type = Conv

    def __init__(self, config_type: type, computed: Template[ComputedGemm, Any]) -> None:
        self.config_type, self._computed, self.slow_path = config_type, computed, computed.slow_path

    def runs_on(self, chip: Chip) -> bool:
        return self._computed.runs_on(chip)

    def emit(self, arguments: Arguments[Conv], config: Any, chip: Chip) -> None:
        conv, computed = arguments.problem, _gathered(arguments.problem)
        extents, tensors = _as_gemm(arguments, computed.gemm)
        sizes = arguments.extents["b"] * math.prod(conv.size) * conv.channels, computed.sources[-1].size
        for source, size, name in zip(computed.source_operands, sizes, "ab", strict=False):
            extents[source.axes], tensors[source.name] = size, tensors[name]
        self._computed.emit(Arguments(computed, extents, tensors), config, chip)

    def objections(self, problem: Conv, config: Any, chip: Chip) -> Iterator[str]:
        return self._computed.objections(_gathered(problem), config, chip)

    def candidates(self, problem: Conv, chip: Chip) -> Iterator[Any]:
        if self.slow_path or any(_why_no_im2col(problem)):
            yield from (
                self.config_type(**dataclasses.asdict(each))
                for each in self._computed.candidates(_gathered(problem), chip)
            )

    def estimate(self, problem: Conv, config: Any, chip: Chip) -> float:
        return self._computed.estimate(_gathered(problem), config, chip)


@dataclass(frozen=True, kw_only=True)
class _Im2colGemm(Gemm):
    repeated_share_of_a: float = 0.0


@remembered
def _padded(conv: Conv) -> Gemm:
    fields = {each.name: getattr(conv.gemm, each.name) for each in dataclasses.fields(Gemm)}
    fields["k"] = math.prod(conv.kernel) * padded_channels(conv)
    stored = math.prod(conv.size) * conv.channels / (math.prod(conv.out_size) * fields["k"])
    return _Im2colGemm(**fields, repeated_share_of_a=max(0.0, 1 - stored))


@remembered
def _gathered(conv: Conv) -> ComputedGemm:
    return replace(_gathering(conv.dispatching_at(None)), gemm=conv.gemm)


@remembered
def _gathering(conv: Conv) -> ComputedGemm:
    gemm, depth, image = conv.gemm, conv.gemm.k or 0, math.prod(conv.size) * conv.channels
    sources = [Source(conv.dtype, None, math.gcd(16, 2 * image))]
    if not gemm.tma_can_read(gemm.b):
        sources.append(Source(conv.dtype, depth * conv.filters, math.gcd(16, 2 * depth * conv.filters)))

    def pixel(load: Any, _batch: Expr, row: Expr, k: Expr) -> Expr:
        # The channels of the taps along the last axis are adjacent, unless that is dilated.
        tap, offset, step, is_inside = k // conv.channels, 0, conv.channels, []
        for axis, walk in enumerate(conv.walks[::-1]):
            start, moved = row % walk.outputs * walk.stride - walk.padding[0], tap % walk.taps * walk.dilation
            within = moved * step if axis else k % (walk.taps * step) if walk.dilation == 1 else moved * step + k % step
            offset = offset + start * step + within
            is_inside += [start + moved >= 0, start + moved < walk.size] * any(walk.padding)
            row, tap, step = row // walk.outputs, tap // walk.taps, step * walk.size
        value = load(0, row * image + offset)
        return T.Select(all_of(*is_inside), value, T.float32(0)) if is_inside else value

    def weight(load: Any, _batch: Expr, row: Expr, k: Expr) -> Expr:
        return load(1, row * depth + k if gemm.b.is_k_major else k * conv.filters + row)

    prologues = tuple(
        (name, Prologue(each, sources)) for name, each, _ in zip("ab", (pixel, weight), sources, strict=False)
    )
    return ComputedGemm(gemm=gemm, prologues=prologues, sources=tuple(sources))


_HOPPER_COMPUTED, _BLACKWELL_COMPUTED, _PORTABLE_COMPUTED = COMPUTED_TEMPLATES
CONV_TEMPLATES = (
    Im2colTemplate(HopperConvConfig, HopperTemplate()),
    Im2colTemplate(HopperSplitConvConfig, HopperSplitKTemplate()),
    Im2colTemplate(BlackwellConvConfig, BlackwellTemplate()),
    Im2colTemplate(BlackwellSplitConvConfig, BlackwellSplitKTemplate()),
    FoldingTemplate(Im2colTemplate(HopperFoldedConvConfig, HopperTemplate())),
    FoldingTemplate(Im2colTemplate(BlackwellFoldedConvConfig, BlackwellTemplate())),
    GatherTemplate(HopperGatherConvConfig, _HOPPER_COMPUTED),
    GatherTemplate(BlackwellGatherConvConfig, _BLACKWELL_COMPUTED),
    GatherTemplate(PortableConvConfig, _PORTABLE_COMPUTED),
)
