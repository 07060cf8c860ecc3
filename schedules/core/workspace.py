"""Scratch memory for a template that launches several kernels."""

import contextlib
from collections.abc import Iterator

from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from ...backend import stream_memory
from ...nvgpu.addresses import address_bits
from ...nvgpu.statements import Expr, cast, ceil_div
from .arguments import shifted_pointer

_ALIGNMENT = 256


@contextlib.contextmanager
def workspace(**sizes: Expr) -> Iterator[dict[str, Expr]]:
    """A pointer to so many unwritten bytes for each name. They last for the launches inside the block."""
    offsets = [cast(0, "int64")]
    for size in sizes.values():
        offsets.append(offsets[-1] + ceil_div(cast(size, "int64"), _ALIGNMENT) * _ALIGNMENT)
    start = IRBuilder.name("workspace", T.Bind(stream_memory.allocate(T.max(offsets[-1], _ALIGNMENT))))
    message = "The GPU has no memory left for this kernel's workspace. Free some, or pass a config that needs none."
    with T.Assert(address_bits(start) != cast(0, "uint64"), message, "MemoryError"):
        pass
    yield {name: shifted_pointer(name, start, offset) for name, offset in zip(sizes, offsets, strict=False)}
    T.evaluate(stream_memory.free(start))
