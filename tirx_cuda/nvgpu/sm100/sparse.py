"""Blackwell's MMA with a 2:4 sparse A, whose metadata lies in tensor memory."""

from ...enums.nvvm import Tcgen05CpShape
from ...ffi import TCGen05InstrDescriptorAttrs
from ...nvvm import encode_smem_descriptor
from ...nvvm.tensor_core.tcgen05 import LANES
from ...workarounds import Piece
from ..sm90.wgmma import STEP_BYTES
from ..statements import Expr, nvvm
from ..tiles import Tile, descriptor_at, size_of
from .tcgen05 import TmemAccumulator
from .tmem import TensorMemory

BLOCK_DEPTH, BLOCK_COLUMNS = 128, 4  # so much of K takes so many columns of metadata


class SparseMetadata(Piece):
    """That of 128 rows by `depth` of K."""

    def __init__(self, memory: TensorMemory, depth: int) -> None:
        self._memory, self._blocks = memory, depth // BLOCK_DEPTH
        self._address = memory.reserve(BLOCK_COLUMNS * self._blocks)

    def copy_from(self, source: Expr) -> None:
        """The MMA's thread starts copying blocks of 16 bytes for each lane from shared memory."""
        fixed = encode_smem_descriptor(arch=100, leading_bytes=0, stride_bytes=8 * 16, swizzle_bytes=0)
        for block in range(self._blocks):
            nvvm.tcgen05_cp(
                self._address + block * BLOCK_COLUMNS,
                descriptor_at(fixed, source, block * LANES * 16),
                shape=Tcgen05CpShape.SHAPE_128x128b,
                group=self._memory.group,
            )

    def multiply(self, sums: TmemAccumulator, kept: Tile, dtype: str, b: Tile, *, accumulate: Expr = True) -> None:
        """As `TmemAccumulator.multiply`. `kept` has the bytes of A's values of `dtype`."""
        depth, ctas = 2 * STEP_BYTES // size_of(dtype), self._memory.ctas
        attrs = TCGen05InstrDescriptorAttrs(
            d_dtype=sums.dtype, a_dtype=dtype, b_dtype=b.dtype, M=LANES * ctas, N=sums.columns, K=depth,
            trans_a=False, trans_b=not b.transposed, n_cta_groups=ctas, is_sparse=True,
        )  # fmt: skip
        for step in range(b.shape[0] // depth):
            column = step * depth * BLOCK_COLUMNS // BLOCK_DEPTH  # an address names a pair of them
            nvvm.tcgen05_mma(
                sums.address,
                kept.columns(step * STEP_BYTES, STEP_BYTES).descriptor(100),
                b.T.columns(step * depth, depth).descriptor(100),
                accumulate if step == 0 else True,
                self._address + (column - column % 2),
                attrs=attrs,
                sparsity_selector=column % 2,
            )
