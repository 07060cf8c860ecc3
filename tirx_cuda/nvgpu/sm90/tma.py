"""Copies between tiles and global memory with the Tensor Memory Accelerator (TMA)."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Self

import tvm
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from ...enums.nvvm import TMAReduxKind
from ...errors import InvalidArgumentError
from ...ffi import TensorMapEncodeTiledAttr
from ...nvvm import check_tensor_map
from ...workarounds import Piece
from .. import six_bit_maps
from ..cta import Cta
from ..statements import Expr, cast, ceil_div, emit, nvvm
from ..tiles import TMA_ALIGNMENT, Tile, panel_width, size_of

_SWIZZLES = {16: 0, 32: 1, 64: 2, 128: 3}
_SWIZZLE_128_IN_32 = 4
_TFLOAT32 = 11
_L2_PROMOTION_128_BYTES = 2
_MAX_BOX = 256  # elements along each dimension
_REDUCTIONS = {
    "add": ("float16", "bfloat16", "float32", "int32", "uint32", "uint64"),
    **dict.fromkeys(("min", "max"), ("float16", "bfloat16", "int32", "uint32", "int64", "uint64")),
}


def _known(value: Expr) -> int | None:
    return int(value) if isinstance(value, int | tvm.tirx.IntImm) else None


def _row_panel(columns: int, size: int) -> int:
    """Return how many columns of a one-row tile each copy takes."""
    if columns > _MAX_BOX and columns * size % TMA_ALIGNMENT:
        raise InvalidArgumentError(
            f"The box is a row of {columns * size} bytes, but one of over {_MAX_BOX} elements takes several copies, "
            f"and so must be a multiple of {TMA_ALIGNMENT} bytes."
        )
    return columns if columns <= _MAX_BOX else math.gcd(columns, _MAX_BOX)


class TensorMap(Piece):
    """A TMA descriptor that copies tiles of `box` = (rows, columns) of a global tensor. Create it in the host code.

    A longer `box` covers that many of the innermost dimensions, and the tile's rows then run over all but the last of
    them. Dimensions are listed outermost first, strides count elements, and the last stride is 1. Out-of-bounds loads
    give zeros. Out-of-bounds stores are skipped, but TMA writes in units of 16 bytes, so it writes past the end of a
    row that ends inside a unit. With `tf32`, loads round float32 to tf32.

    A box of one row fills a tile of one row, and its tensor may have just one dimension.

    On Blackwell, a sub-byte type has strides in bytes, and is padded to one byte per element when it is loaded.
    `atom_bytes` is the swizzle atom that `tiles.atom_bytes` gives. A map that is not `swizzled` copies whole rows of
    the box unchanged.
    """

    def __init__(
        self,
        cta: Cta,
        address: Expr,
        dtype: str,
        shape: Sequence[Expr],
        strides: Sequence[Expr],
        box: Sequence[int],
        *,
        tf32: bool = False,
        atom_bytes: int = 16,
        swizzled: bool = True,
        name: str = "tensor_map",
    ) -> None:
        size, self._coordinates = size_of(dtype), len(shape)
        is_one_row = swizzled and len(box) > 1 and math.prod(box[:-1]) == 1
        if is_one_row and len(shape) == len(strides) == 1:
            shape, strides = [1, *shape], [ceil_div(shape[0], 16) * 16, *strides]
        if not 2 <= len(shape) == len(strides) or _known(strides[-1]) != 1:
            raise InvalidArgumentError(f"{name} needs two or more dimensions, with a stride each, and the last of 1.")
        if not 2 <= len(box) <= len(shape):
            raise InvalidArgumentError(f"The box of {name} is {box}, but it must have from 2 to {len(shape)} extents.")
        self._rank, self._box, self._dtype = len(shape), (math.prod(box[:-1]), box[-1]), dtype
        self._swizzle = panel_width(box[-1] * size) if swizzled else box[-1] * size
        self._panel_columns = self._swizzle // size
        if is_one_row:
            swizzled, self._swizzle, self._panel_columns = False, 16, _row_panel(box[-1], size)
        is_6_bit = tvm.DataType(dtype).bits == 6
        # Rows that start inside a 32-byte sector load faster from L2 with the narrower promotion.
        splits_sectors = not is_6_bit and (_known(strides[-2]) or 0) * size % 32 != 0
        attrs = TensorMapEncodeTiledAttr(
            descriptor_dtype=tvm.DataType(dtype),
            rank=self._rank,
            swizzle=0 if not swizzled else _SWIZZLE_128_IN_32 if atom_bytes == 32 else _SWIZZLES[self._swizzle],
            l2_promotion=_L2_PROMOTION_128_BYTES if splits_sectors else six_bit_maps.L2_PROMOTION_256_BYTES,
            force_cu_dtype=_TFLOAT32 if tf32 else six_bit_maps.DRIVER_DTYPE if is_6_bit else -1,
        )
        extents = list(shape[::-1])
        pitches = [cast(stride, "int64") * size for stride in strides[-2::-1]]
        panel = [self._panel_columns, *box[-2::-1]] + [1] * (self._rank - len(box))
        check_tensor_map(attrs, extents=[*map(_known, extents)], strides=[*map(_known, pitches)], box=panel)
        cta.prepare(lambda: nvvm.prefetch_tensormap(self.address))
        self._map = IRBuilder.name(name, T.Bind(T.tvm_stack_alloca("tensormap", 1), T.handle("tensormap")))
        operands = [self._map, address, *extents, *pitches, *panel, *[1] * self._rank]
        if is_6_bit:
            emit(six_bit_maps.encoding_call(attrs, operands))
        else:
            fields = ("descriptor_dtype", "rank", "swizzle", "l2_promotion", "force_cu_dtype")
            emit(T.tensormap_encode_tiled(*operands, **{name: getattr(attrs, name) for name in fields}))

    @classmethod
    def of(cls, cta: Cta, buffer: Any, box: Sequence[int], *, tf32: bool = False) -> Self:
        """Create the tensor map of one of the function's buffers."""
        shape = [cast(extent, "int64") for extent in buffer.shape]
        strides = list(buffer.strides) or [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        return cls(cta, buffer.data, str(buffer.dtype), shape, strides, box, tf32=tf32, name=f"{buffer.name}_map")

    @property
    def address(self) -> Expr:
        return T.address_of(self._map)

    def load(
        self, tile: Tile, origin: Sequence[Expr], barrier: Expr, *, multicast: Expr = None, **options: Any
    ) -> None:
        """Issue the load from one thread.

        It completes `tile.size` bytes on `barrier`, in every CTA of the `multicast` mask.

        `options` are passed to `T.nvvm.tma_load`.
        """
        for address, coordinates in self._panels(tile, origin):
            nvvm.tma_load(address, self.address, coordinates, barrier, multicast, **options)

    def prefetch(self, tile: Tile, origin: Sequence[Expr]) -> None:
        """Prefetch into L2 what `load` would copy."""
        for _, coordinates in self._panels(tile, origin):
            nvvm.tma_prefetch(self.address, coordinates)

    def store(self, tile: Tile, origin: Sequence[Expr], *, reduce: str | TMAReduxKind | None = None) -> None:
        """Issue the store from one thread, after every writer's `fence_async_proxy` and a barrier. See `commit_stores`.

        With `reduce`, each element is atomically combined with the one in global memory.
        """
        reduce = reduce.name.lower() if isinstance(reduce, TMAReduxKind) else reduce
        if reduce is not None and self._dtype not in _REDUCTIONS.get(reduce, ()):
            choices = ", ".join(repr(kind) for kind, dtypes in _REDUCTIONS.items() if self._dtype in dtypes)
            raise InvalidArgumentError(f"reduce is {reduce!r}, but for {self._dtype} TMA has {choices or 'none'}.")
        for address, coordinates in self._panels(tile, origin):
            if reduce is None:
                nvvm.tma_store(self.address, coordinates, address)
            else:
                nvvm.tma_reduce(self.address, coordinates, address, kind=TMAReduxKind[reduce.upper()])

    def _panels(self, tile: Tile, origin: Sequence[Expr]) -> Iterator[tuple[Expr, list[Expr]]]:
        given = (tile.shape, tile.dtype, tile.swizzle, tile.transposed, len(origin))
        if given != (self._box, self._dtype, self._swizzle, False, self._coordinates):
            raise InvalidArgumentError(
                f"The tile is {tile.shape} of {tile.dtype}{', transposed,' * tile.transposed} with a "
                f"{tile.swizzle}-byte swizzle at {len(origin)} coordinates, but the map copies {self._box} of "
                f"{self._dtype} with a {self._swizzle}-byte swizzle at {self._coordinates}."
            )
        step, origin = self._panel_columns, [*[0] * (self._rank - self._coordinates), *origin]
        for start in range(0, tile.width, step):
            coordinates = [origin[-1] + start, *origin[-2::-1]]
            yield tile.columns(start, step).address, [cast(value, "int32") for value in coordinates]


def commit_stores() -> None:
    """Commit this thread's TMA stores as one bulk group."""
    nvvm.bulk_commit_group()


def wait_for_stores(pending: int = 0) -> None:
    """Wait until all but the last `pending` of this thread's bulk groups have finished reading shared memory."""
    nvvm.bulk_wait_group(pending=pending, read=True)
