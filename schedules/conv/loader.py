"""The loader of an implicit GEMM. Each step of its mainloop takes some channels of one tap."""

import math
from dataclasses import dataclass, replace
from typing import Any
from typing import cast as as_type

from ...enums.intrinsics import CTAGroupKind
from ...nvgpu import Cta
from ...nvgpu.sm90.im2col import Im2colMap
from ...nvgpu.statements import Expr, cast, ceil_div, minimum
from ..core.arguments import Arguments, Tensor
from ..gemm.loaders import MatrixLoader, TmaLoader, tile_bytes
from ..gemm.operands import Matrix
from ..gemm.problem import Gemm
from ..gemm.tile_schedulers import WorkTile
from .problem import Conv


@dataclass(frozen=True, kw_only=True)
class ConvArguments(Arguments[Gemm]):
    """Those of a `Gemm` whose K has `padded_channels` for each tap. Its `a` is the images."""

    conv: Conv
    images: Expr


def require_images_fit(conv: Conv, images: Expr) -> None:
    Arguments.require(
        images <= conv.most_images, f"This convolution takes at most {conv.most_images} images. Split the call."
    )


def depth_of(conv: Conv) -> int:
    """The channels in a stage: the most that pad a tap by under a fifth."""
    return next((depth for depth in (64, 32) if 5 * conv.channels > 4 * ceil_div(conv.channels, depth) * depth), 16)


def padded_channels(conv: Conv) -> int:
    return int(ceil_div(conv.channels, depth_of(conv)) * depth_of(conv))


class Im2colLoader(TmaLoader):
    """TMA takes each tap's weights as a matrix of their own, and so pads them with zeros as it does the images."""

    def __init__(
        self, cta: Cta, arguments: Arguments[Gemm], matrix: Matrix, stages: int, extent: int, depth: int, **options: Any
    ) -> None:
        own = as_type(ConvArguments, arguments)
        conv, tensor = own.conv, arguments.tensors[matrix.name]
        self._span, self._taps = padded_channels(conv), math.prod(conv.kernel)
        if matrix.axis == "n":
            by_tap = Tensor(tensor.value, tensor.strides | {"b": conv.channels * tensor.strides["k"]})
            taps = replace(
                arguments,
                extents=arguments.extents | {"b": self._taps, "k": conv.channels},
                tensors={matrix.name: by_tap},
            )
            super().__init__(cta, taps, replace(matrix, axes="b" + matrix.axes), stages, extent, depth, **options)
            return
        MatrixLoader.__init__(self, cta, matrix, stages, extent, depth, k_major=True)
        self.counted_bytes, self._sharers, self._pair = (
            tile_bytes(matrix, extent, depth),
            options["sharers"],
            options["pair"],
        )
        self._lines = extent // self._sharers
        self._images = Im2colMap(
            cta, tensor.value, conv.dtype, own.images, conv.walks, conv.channels, (self._lines, depth)
        )

    def load(self, stage: Expr, barrier: Expr, work: WorkTile, k: Expr) -> None:
        if self.matrix.axis == "n":
            super().load(stage, barrier, work, k)
            return
        first, (tap, channel) = self.cta.rank * self._lines if self._sharers > 1 else 0, self._place(k)
        self._images.load(
            self.tile(stage).rows(first, self._lines),
            work.row + first,
            tap,
            channel,
            barrier,
            cast((1 << self._sharers) - 1, "uint16") if self._sharers > 1 else None,
            cta_group=CTAGroupKind.CG_2 if self._pair else CTAGroupKind.CG_NONE,
        )

    def _origin(self, work: WorkTile, k: Expr, first_line: Expr) -> list[Expr]:
        tap, channel = self._place(k)
        return super()._origin(replace(work, batch=tap), channel, first_line)

    def _place(self, k: Expr) -> tuple[Expr, Expr]:
        """Split-K may go past the last tap. Then the channels are past the last, and TMA gives zeros."""
        tap = minimum(cast(cast(k, "uint32") // self._span, "int32"), self._taps - 1)
        return tap, k - tap * self._span
