"""`WeightFormat`: narrow weights that a kernel decodes in registers, beside 16-bit activations."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from ...nvgpu import Cta, Tile
from ...nvgpu.packing import load_shared, pack
from ...nvgpu.sm90.wgmma import RegisterOperand
from ...nvgpu.statements import Expr, cast, variable
from ..core.checks import require_choice
from ..core.operand import Array
from ..core.operand_format import OperandFormat
from ..elementwise.precision import HALVES

GROUP_SIZES = (32, 64, 128, 256)


class WeightFormat(OperandFormat):
    """A subclass has a `name`, `bits` of 2, 4 or 8, and says twice what a code stands for: for the GPU and for NumPy.

    Codes are packed into the uint8 of [N, K * bits / 8], from the lowest bit up.
    """

    is_packed = is_weight_only = True
    block_scales = tuple(f"1x{size}" for size in GROUP_SIZES)
    decode_registers = 32

    @abstractmethod
    def decode(self, code: Expr) -> Expr:
        """A uint32 code as a float32 expression. It is then rounded to A's type, which should hold it exactly."""

    @abstractmethod
    def table(self) -> ArrayLike:
        """The value of each code in order, which is what references are computed from."""

    def __init_subclass__(cls) -> None:
        require_choice(f"{cls.__name__}.bits", getattr(cls, "bits", None), (2, 4, 8))

    def meets(self, a: OperandFormat) -> bool:
        return a.name in HALVES

    def scale_dtype(self, a_dtype: str) -> str:
        return a_dtype

    def random(self, generator: np.random.Generator, shape: Sequence[int], exact: bool) -> Array:
        return generator.integers(0, 256, (*shape[:-1], shape[-1] * self.bits // 8), np.uint8)

    def values(self, stored: Array) -> Array:
        codes = stored[..., None] >> np.arange(0, 8, self.bits, dtype=np.uint8) & (1 << self.bits) - 1
        values: Array = np.asarray(self.table(), np.float32)[codes]
        return values.reshape(*stored.shape[:-1], stored.shape[-1] * 8 // self.bits)

    def transform(self, tile: Tile, cta: Cta, k: int, length: int, dtype: str) -> RegisterOperand:
        return [self.registers(tile, cta.warp % 4 * 16, cta.lane, k, length, dtype)]

    def registers(self, tile: Tile, first_row: Expr, lane: Expr, k: int, length: int, dtype: str) -> list[list[Expr]]:
        """Of a warp's 16 rows. In each step of 16, a thread has two neighbours in each half of K, of two rows."""
        row, mask = first_row + lane // 4, cast((1 << self.bits) - 1, "uint32")

        def pair(down: int, start: int) -> Expr:
            bit = (start + lane % 4 * 2) * self.bits
            (loaded,) = load_shared(tile.address_of(row + down, bit // 8), max(1, self.bits // 4), "uint8")
            codes = variable(cast(loaded, "uint32") >> cast(bit % 8, "uint32"), "codes")
            values = [self.decode(codes & mask), self.decode(codes >> cast(self.bits, "uint32") & mask)]
            return pack(values, dtype)[0]

        starts = range(k, k + length, 16)
        return [[pair(down, start + half) for half in (0, 8) for down in (0, 8)] for start in starts]
