"""mma.sync: a warp's matrix product, on fragments in its registers."""

import numpy as np

from ..decoding import Decoder, instruction
from ..errors import UnsupportedError
from ..lanes import WARP_SIZE, Array, Lanes
from ..matrices import (
    ACCUMULATORS,
    ELEMENT_BITS,
    accumulate,
    accumulator_matrix,
    accumulator_registers,
    element_values,
    fragment_rows,
)
from ..program import Run
from ..threads import Warp


@instruction("mma")
def multiply(d: Decoder) -> Run:
    d.aligned()
    (m, n, k), satfinite = d.shape(), d.flag("satfinite")
    result, a_type, b_type, addend = (
        d.type(types) for types in (ACCUMULATORS, ELEMENT_BITS, ELEMENT_BITS, ACCUMULATORS)
    )
    differs = a_type == "b1" and (d.need("xor", "and"), d.need("popc"))[0] == "xor"
    d.need("row")
    d.need("col")
    d.flag("rn")
    word = max(ELEMENT_BITS[a_type], 32)
    if m not in (8, 16) or n != 8 or not k or k * ELEMENT_BITS[a_type] % (4 * word):
        raise UnsupportedError(f"the simulator does not know the shape m{m}n{n}k{k} of .{a_type}")
    sizes = [m * n * 8 * ACCUMULATORS[result].itemsize, m * k * ELEMENT_BITS[a_type], n * k * ELEMENT_BITS[b_type]]
    d_count, a_count, b_count = (size // word // WARP_SIZE for size in sizes)
    write = d.vector_destination(f"b{word}", d_count)
    read_a, read_b = d.sources(f"b{word}", a_count), d.sources(f"b{word}", b_count)
    read_c = d.sources(f"b{word}", d_count * ACCUMULATORS[addend].itemsize // ACCUMULATORS[result].itemsize)

    def run(warp: Warp, lanes: Lanes) -> None:
        registers = warp.registers
        a = element_values(a_type, fragment_rows(read_a(registers), m // 8).view(np.uint8))
        b = element_values(b_type, fragment_rows(read_b(registers), 1).view(np.uint8)).T
        product: Array = a @ (1 - b) + (1 - a) @ b if differs else a.dot(b)
        total = accumulate(product, accumulator_matrix(read_c(registers), m, addend), result, satfinite=satfinite)
        write(registers, lanes, accumulator_registers(total))

    return run
