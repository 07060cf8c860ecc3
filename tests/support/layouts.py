"""Fragments and shared-memory layouts, written out element by element, and a kernel that holds them."""

import numpy as np
from support.simulation import integers, run_ptx, wait_for

SHARED = 1024  # the address of %s
INIT = "setp.eq.u32 %p0, %t, 0; @%p0 mbarrier.init.shared.b64 [%s+65528], 1;"
WAIT = wait_for("[%s+65528]")


def registers(first, count):
    return "{" + ", ".join(f"%r{first + i}" for i in range(count)) + "}"


def run_on_registers(body, words, outputs, image=None, ctas=1, **options):
    """Thread t starts with words[t] from %r0 on, and each CTA with its part of the image. Returns %r100 and on."""
    (threads, count), image = words.shape, np.zeros(16, np.uint8) if image is None else image
    out, size = np.zeros((ctas * threads, outputs), np.uint32), image.size // ctas
    loads = "".join(f"ld.global.u32 %r{i}, [%d0+{4 * i}];" for i in range(count))
    stores = "".join(f"st.global.u32 [%d1+{4 * i}], %r{100 + i};" for i in range(outputs))
    run_ptx(
        f"""mad.wide.u32 %d0, %t, {4 * count}, %a0; {loads} {INIT} mad.wide.u32 %d2, %rank, {size}, %a2;
        mad.lo.u32 %r99, %rank, {threads}, %t; mad.wide.u32 %d1, %r99, {4 * outputs}, %a1;
        @%p0 mbarrier.arrive.expect_tx.shared.b64 _, [%s+65528], {size}; bar.sync 0;
        @%p0 cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [%s], [%d2], {size}, [%s+65528];
        {WAIT} bar.sync 0; {body} {stores}""",
        words, out, image, block=threads, grid=ctas, cluster=ctas, **options,
    )  # fmt: skip
    return out


def fragment(matrix, threads, count, place):
    """Each thread's `count` elements, as words. `place` gives element i's row and column, from the lane's g and t."""
    places = [[place(lane % 32 // 4, lane % 4, i) for i in range(count)] for lane in range(threads)]
    elements = np.array(
        [[matrix[lane // 32 * 16 + row, column] for row, column in own] for lane, own in enumerate(places)]
    )
    return elements.view(np.uint32)


def a_place(per_word):
    return lambda g, t, i: (g + i // per_word % 2 * 8, (i // per_word // 2 * 4 + t) * per_word + i % per_word)


def b_place(per_word):
    return lambda g, t, i: (g, (i // per_word * 4 + t) * per_word + i % per_word)


def c_place(g, t, i):
    return g + i // 2 % 2 * 8, i // 4 * 8 + 2 * t + i % 2


def canonical(matrix, start, swizzle, transposed, atom=16):
    """An image with [MN, K] in the ISA's canonical layout, and the low 46 bits of its descriptor."""
    size, t = matrix.itemsize, 16 // matrix.itemsize
    leading, stride, units, height = 4096, 2048 if transposed else 1024, max(swizzle // 16, 1), 128 // atom
    if not swizzle:
        leading, stride = 128, 1024
    image = np.zeros(32768, np.uint8)
    for (mn, k), value in np.ndenumerate(matrix):
        if not transposed:
            offset = mn % 8 * units * 16 + mn // 8 * stride + k % t * size + k // t * (16 if swizzle else leading)
        elif swizzle:
            offset = mn % (t * units) * size + mn // (t * units) * leading + k % height * swizzle + k // height * stride
        else:
            offset = mn % t * size + mn // t * stride + k % 8 * 16 + k // 8 * leading
        offset += start
        if swizzle:
            offset ^= (SHARED + offset) // 128 % (swizzle // atom) * atom
        image[offset : offset + size] = np.frombuffer(value.tobytes(), np.uint8)
    return image, (SHARED + start) >> 4 | leading >> 4 << 16 | stride >> 4 << 32


def sparse(rows, k, dtype):
    """A 2:4 matrix, its kept half, and the index of each kept element."""
    kept, random = integers((rows, k // 2), dtype), np.random.default_rng(0)
    indices = np.sort(random.permuted(np.tile(np.arange(4), (rows, k // 4, 1)), axis=2)[..., :2]).reshape(rows, -1)
    dense = np.zeros((rows, k))
    np.put_along_axis(dense, np.arange(k // 2) // 2 * 4 + indices, kept.astype(np.float64), 1)
    return dense, kept, indices
