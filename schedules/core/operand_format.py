"""`OperandFormat`: how the elements of a GEMM's A or B are stored, scaled and brought to the tensor cores."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from ...nvgpu import Cta, Tile
from ...nvgpu.sm90.wgmma import RegisterOperand
from .checks import require_choice
from .operand import Array


class OperandFormat(ABC):
    name: str  # what `dtype` or `b_dtype` calls it
    bits: int
    is_packed = False  # stored as uint8 along K, from the lowest bit up
    block_scales: tuple[str, ...] = ()  # the float scales along K that it takes, as "<rows>x<depth>"
    needs_groups = False  # or else its scale may also be None, "tensor" or "row"
    is_weight_only = False  # only B can have it, and only in the kernels that are written for that
    decode_registers = 0  # what each thread needs, if it decodes it

    @abstractmethod
    def meets(self, a: "OperandFormat") -> bool:
        """Whether B may have this format when A has that one."""

    @abstractmethod
    def random(self, generator: np.random.Generator, shape: Sequence[int], exact: bool) -> Array:
        """Stored elements for a matrix of that shape. `exact` ones are small enough that no sum rounds."""

    @abstractmethod
    def values(self, stored: Array) -> Array:
        """The numbers that stored elements stand for, by NumPy."""

    def with_zero_point(self, zero_point: int) -> "OperandFormat":
        require_choice("b_zero_point", zero_point, (8,))  # the default, which only int4 gives a meaning
        return self

    def scale_dtype(self, a_dtype: str) -> str:
        return "float32"

    def sum_factor(self, a_dtype: str) -> float:
        """A power of two by which it reaches the tensor cores too small, and which the epilogue makes up for."""
        return 1.0

    def transform(self, tile: Tile, cta: Cta, k: int, length: int, dtype: str) -> Tile | RegisterOperand:
        """What wgmma takes as its A, for `length` elements from `k` on of a tile's 64 rows."""
        return tile.columns(k, length)

    @property
    def stored_dtype(self) -> str:
        return "uint8" if self.is_packed else self.name

    @property
    def packing(self) -> tuple[int, int]:
        """The fewest elements that fill whole stored ones, and how many of those."""
        common = math.gcd(self.bits, 8)
        return (8 // common, self.bits // common) if self.is_packed else (1, 1)
