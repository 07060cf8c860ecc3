"""Swizzled matrices in shared memory."""

import functools
from dataclasses import dataclass, field, replace
from typing import Self

import tvm

from ..errors import InvalidArgumentError
from ..nvvm import encode_smem_descriptor
from ..workarounds import Piece
from .cta import Cta
from .statements import Expr, cast


@functools.cache
def size_of(dtype: str) -> int:
    return int(tvm.DataType(dtype).itemsize)


def panel_width(line_bytes: int) -> int:
    """The widest swizzle, in bytes, that divides a line. 16 is no swizzle."""
    if line_bytes < 16 or line_bytes % 16:
        raise InvalidArgumentError(f"A tile's rows have {line_bytes} bytes, but they must have a multiple of 16.")
    return min(128, line_bytes & -line_bytes)


@dataclass(frozen=True)
class Tile(Piece):
    """A matrix as TMA writes it and the tensor cores read it.

    Its stored lines are cut into panels that are `swizzle` bytes wide, and that lie `panel_bytes` apart.
    The lines are the rows, or the columns if it is `transposed`.
    """

    address: Expr
    dtype: str
    lines: int
    width: int
    swizzle: int
    panel_bytes: int
    transposed: bool = False
    skipped_bytes: int = 0  # of each line in the first panel, by a slice
    part_of: object = field(default=None, compare=False, repr=False)  # its `Tiles`, which may have no other name

    @property
    def shape(self) -> tuple[int, int]:
        return (self.width, self.lines) if self.transposed else (self.lines, self.width)

    @property
    def size(self) -> int:
        return self.lines * self.width * size_of(self.dtype)

    @property
    def T(self) -> Self:
        return replace(self, transposed=not self.transposed)

    def rows(self, start: Expr, count: int) -> Self:
        """A slice. `start` may be a run-time value, which must then be a multiple of `count`."""
        return self._across(start, count) if self.transposed else self._along(start, count)

    def columns(self, start: Expr, count: int) -> Self:
        return self.T.rows(start, count).T

    def address_of(self, row: Expr, column: Expr) -> Expr:
        """Where an element lies. So do the ones after it, up to a multiple of 16 bytes."""
        line, element = (column, row) if self.transposed else (row, column)
        line, byte = cast(line, "uint32"), cast(element * size_of(self.dtype) + self.skipped_bytes, "uint32")
        twist = line // (128 // self.swizzle) % (self.swizzle // 16) * 16
        return (
            self.address + byte // self.swizzle * self.panel_bytes + line * self.swizzle + (byte % self.swizzle ^ twist)
        )

    def descriptor(self, arch: int = 90) -> Expr:
        """The descriptor of this tile as an operand of [M or N, K]: for wgmma, or with `arch` 100 for tcgen05."""
        if self.swizzle == 16:
            raise InvalidArgumentError("The tile's lines have an odd multiple of 16 bytes, but an MMA needs 32.")
        atom = atom_bytes(self.dtype, transposed=self.transposed and arch == 100)
        fixed = encode_smem_descriptor(
            arch=arch,
            leading_bytes=self.panel_bytes if self.transposed else 16,
            stride_bytes=128 // atom * self.swizzle,
            swizzle_bytes=self.swizzle,
            atom_bytes=atom,
        )
        return descriptor_at(fixed, self.address, self.skipped_bytes)

    def _along(self, start: Expr, count: int) -> Self:
        _check_slice(start, count, self.lines, 8)
        return replace(self, address=self.address + cast(start * self.swizzle, "uint32"), lines=count)

    def _across(self, start: Expr, count: int) -> Self:
        size = size_of(self.dtype)
        _check_slice(start, count, self.width, (16 if isinstance(start, int) else self.swizzle) // size)
        if isinstance(start, int):
            panels, skipped = divmod(start * size + self.skipped_bytes, self.swizzle)
        else:
            panels, skipped = start // (self.swizzle // size), self.skipped_bytes
        if skipped and skipped + count * size > self.swizzle:
            raise InvalidArgumentError(
                f"A slice of {count} elements starts {skipped} bytes into a panel of {self.swizzle}, and leaves it."
            )
        address = self.address + cast(panels * self.panel_bytes, "uint32")
        return replace(self, address=address, width=count, skipped_bytes=skipped)


def atom_bytes(dtype: str, *, transposed: bool) -> int:
    """The chunks that the swizzle must move for an MMA. Only a tensor map, not a thread, can write those of 32."""
    return 32 if transposed and size_of(dtype) == 4 else 16


def descriptor_at(fixed: int, address: Expr, offset: int) -> Expr:
    """A descriptor that was encoded for address 0, moved there."""
    terms = [(each, _sixteenth(each)) for each in _terms(address)]
    base = sum((each for each, part in terms if part is None), cast(0, "uint32"))
    # In a cluster, the upper bits of an address hold the CTA's rank. They are cut off once, outside the mainloop.
    start = sum((part for _, part in terms if part is not None), (base & cast(0x3FFFF, "uint32")) // 16) + offset // 16
    return cast(start + (fixed & 0xFFFFFFFF), "uint64") | cast(fixed >> 32 << 32, "uint64")


def _terms(value: Expr) -> list[Expr]:
    return [*_terms(value.a), *_terms(value.b)] if isinstance(value, tvm.tirx.Add) else [value]


def _sixteenth(offset: Expr) -> Expr | None:
    """Of an offset in shared memory that is plainly a multiple of 16."""
    product = offset.value if isinstance(offset, tvm.tirx.Cast) else offset
    factor, step = (product.a, product.b) if isinstance(product, tvm.tirx.Mul) else (1, product)
    is_multiple = isinstance(step, tvm.tirx.IntImm) and step.value % 16 == 0 and 0 <= step.value <= 0x3FFFF
    return cast(factor, "uint32") * (step.value // 16) if is_multiple else None


def _check_slice(start: Expr, count: int, extent: int, step: int) -> None:
    first = start if isinstance(start, int) else 0
    if first % step or count % step or not 0 <= first < first + count <= extent:
        raise InvalidArgumentError(
            f"The slice takes {count} from {start}, but it must lie within {extent}, at multiples of {step}."
        )


def tile_at(address: Expr, shape: tuple[int, int], dtype: str) -> Tile:
    """A row-major tile at an address that is a multiple of 8 times its swizzle."""
    rows, columns = shape
    if rows < 8 or rows % 8:
        raise InvalidArgumentError(f"The tile has {rows} rows, but it must have a multiple of 8.")
    swizzle = panel_width(columns * size_of(dtype))
    return Tile(address, dtype, rows, columns, swizzle, rows * swizzle)


class Tiles(Piece):
    """`count` row-major tiles in a CTA's shared memory, such as one for each stage of a pipeline."""

    def __init__(self, cta: Cta, count: int, shape: tuple[int, int], dtype: str) -> None:
        first = tile_at(0, shape, dtype)
        address = cta.allocate_items(
            self, count, first.size, dtype=str(dtype), shape=first.shape, swizzle=first.swizzle
        )
        self.count, self._first = count, replace(first, address=address)

    def __getitem__(self, index: Expr) -> Tile:
        if isinstance(index, int) and not 0 <= index < self.count:
            raise InvalidArgumentError(f"The index is {index}, but there are {self.count} tiles.")
        return replace(
            self._first, address=self._first.address + cast(index * self._first.size, "uint32"), part_of=self
        )
