"""ldmatrix, stmatrix and movmatrix: 8 x 8 matrices of 16-bit elements, in which lane 4g + t has word t of row g."""

import numpy as np

from ..accesses import load, locate_one, store
from ..decoding import Decoder, instruction
from ..lanes import Array, Lanes
from ..program import Run
from ..threads import Warp


def _transposed(matrices: Array) -> Array:
    return matrices.view(np.uint16).reshape(-1, 8, 8).transpose(0, 2, 1).copy()


def _modifiers(d: Decoder) -> tuple[int, bool, str]:
    d.aligned()
    d.need("m8n8")
    d.need("b16")
    return int(d.need("x1", "x2", "x4")[1]), d.flag("trans"), d.space()


@instruction("ldmatrix")
def load_matrices(d: Decoder) -> Run:
    count, transposes, space = _modifiers(d)
    write, pointer = d.vector_destination("b32", count), d.pointer(space)

    def run(warp: Warp, lanes: Lanes) -> None:
        rows = load(warp, locate_one(warp, "shared", pointer.read(warp.registers)[: 8 * count], 16), None)
        write(warp.registers, lanes, (_transposed(rows) if transposes else rows).view(np.uint32).reshape(count, -1))

    return run


@instruction("stmatrix")
def store_matrices(d: Decoder) -> Run:
    count, transposes, space = _modifiers(d)
    pointer, read = d.pointer(space), d.sources("b32", count)

    def run(warp: Warp, lanes: Lanes) -> None:
        span, words = locate_one(warp, "shared", pointer.read(warp.registers)[: 8 * count], 16), read(warp.registers)
        store(warp, span, None, (_transposed(words) if transposes else words).view(np.uint8).reshape(-1, 16))

    return run


@instruction("movmatrix")
def transpose(d: Decoder) -> Run:
    d.aligned()
    for modifier in ("m8n8", "trans", "b16"):
        d.need(modifier)
    return d.compute(lambda words: _transposed(words).view(np.uint32).ravel(), "b32", "b32")
