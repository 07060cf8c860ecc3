"""Matrix instructions and copies in forms that no oracle has, against layouts written out element by element."""

import numpy as np
import pytest
from support.simulation import ELEMENTS, blank, block_scaled, integers, packed, product, run_ptx, wait_for

from tirx_cuda import sim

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


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("swizzle", [0, 32, 64, 128])
def test_wgmma_in_every_layout(swizzle, transposed):
    a, b, c = integers((64, 16), "float16"), integers((72, 16), "float16", 1), integers((64, 72), "float32", 2)
    (image_a, desc_a), (image_b, desc_b) = (canonical(x, 0, swizzle, transposed) for x in (a, b))
    mode = {0: 0, 128: 1, 64: 2, 32: 3}[swizzle] << 62
    moves = "".join(f"mov.b32 %r{100 + i}, %r{i};" for i in range(36))
    body = f"""{moves} wgmma.fence.sync.aligned;
        wgmma.mma_async.sync.aligned.m64n72k16.f32.f16.f16 {registers(100, 36)},
        {desc_a | mode}, {desc_b + 1024 | mode}, 1, -1, 1, {transposed:d}, {transposed:d};
        wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"""
    out = run_on_registers(body, fragment(c, 128, 36, c_place), 36, np.concatenate([image_a[:16384], image_b]))
    expected = (c - product(a, b.T)).astype(np.float32)
    np.testing.assert_array_equal(out.view(np.float32), fragment(expected, 128, 36, c_place).view(np.float32))


def sparse(rows, k, dtype):
    """A 2:4 matrix, its kept half, and the index of each kept element."""
    kept, random = integers((rows, k // 2), dtype), np.random.default_rng(0)
    indices = np.sort(random.permuted(np.tile(np.arange(4), (rows, k // 4, 1)), axis=2)[..., :2]).reshape(rows, -1)
    dense = np.zeros((rows, k))
    np.put_along_axis(dense, np.arange(k // 2) // 2 * 4 + indices, kept.astype(np.float64), 1)
    return dense, kept, indices


def metadata(indices, threads, size):
    def place(g, t, i):
        return (g + i // 8 * 8, t % 2 * 8 + i % 8) if size == 2 else (g + t % 2 * 8, t // 2 * 16 + i)

    fields = fragment(indices.astype(np.uint32), threads, 16, place)
    return (fields << 2 * np.arange(16, dtype=np.uint32)).sum(1, keepdims=True, dtype=np.uint32)


@pytest.mark.parametrize(("element", "total", "k"), [("bf16", "f32", 32), ("s8", "s32", 64)])
@pytest.mark.parametrize("rows", [16, 64])
def test_sparse_products_with_a_from_registers(rows, element, total, k):
    (a, kept, indices), b = sparse(rows, k, ELEMENTS[element]), integers((8, k), ELEMENTS[element], 1)
    threads, per_word, types = 2 * rows, 4 // b.itemsize, f"{total}.{element}.{element}"
    words = [fragment(kept, threads, 4 * per_word, a_place(per_word)), metadata(indices, threads, b.itemsize)]
    image, descriptor = canonical(b, 0, 128, False)
    if rows == 16:
        words += [fragment(b, 32, 4 * per_word, b_place(per_word)), np.zeros((32, 4), np.uint32)]
        body = f"""mma.sp::ordered_metadata.sync.aligned.m16n8k{k}.row.col.{types}.{total} {registers(100, 4)},
            {registers(0, 4)}, {registers(5, 4)}, {registers(9, 4)}, %r4, 0;"""
    else:
        body = f"""wgmma.fence.sync.aligned; wgmma.mma_async.sp.sync.aligned.m64n8k{k}.{types} {registers(100, 4)},
            {registers(0, 4)}, {descriptor | 1 << 62}, %r4, 0, 0 {", 1, 1, 0" * (total == "f32")};
            wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"""
    out = run_on_registers(body, np.hstack(words), 4, image).view(ELEMENTS[total])
    expected = product(a, b.T).astype(ELEMENTS[total])
    np.testing.assert_array_equal(out, fragment(expected, threads, 4, c_place).view(out.dtype))


def test_mma_on_pairs_of_quads():
    a, b, c = integers((4, 8, 4), "float16"), integers((4, 4, 8), "float16", 1), integers((4, 8, 8), "float16", 2)
    lanes = [(lane // 4 % 4, lane % 4, lane // 16 * 4, lane) for lane in range(32)]
    words = np.array([[*a[p, up : up + 4, t], *b[p, :, up + t], *c[p, up + t]] for p, t, up, _ in lanes])
    operands = ", ".join(registers(*each) for each in ((100, 8), (0, 2), (2, 2), (4, 4)))
    body = f"mma.sync.aligned.m8n8k4.col.col.f32.f16.f16.f16 {operands};"
    out, d = run_on_registers(body, words.view(np.uint32), 8).view(np.float32), product(a, b) + c
    expected = [
        [d[p, up + lane % 2 + (i & 2), (i & 4) + (lane & 2) + i % 2] for i in range(8)] for p, _, up, lane in lanes
    ]
    np.testing.assert_array_equal(out, expected)


def test_stmatrix_transposes():
    x = np.arange(64, dtype=np.uint16).reshape(8, 8)
    body = """mad.lo.u32 %r1, %t, 16, %s; stmatrix.sync.aligned.m8n8.x1.trans.shared.b16 [%r1], {%r0}; bar.warp.sync -1;
        mad.lo.u32 %r1, %t, 4, %s; ld.shared.u32 %r100, [%r1]; movmatrix.sync.aligned.m8n8.trans.b16 %r101, %r0;"""
    out = run_on_registers(body, x.view(np.uint32).reshape(32, 1), 2)
    np.testing.assert_array_equal(out.T, [x.T.copy().view(np.uint32).ravel()] * 2)


def through_shared_memory(tensor_map, corner, size, counted=None):
    """The bytes that a tensor load leaves in shared memory."""
    out = np.zeros(size, np.uint8)
    run_ptx(
        f"""{INIT} mbarrier.arrive.expect_tx.shared.b64 _, [%s+65528], {counted or size};
        cp.async.bulk.tensor.{len(corner)}d.shared::cta.global.mbarrier::complete_tx::bytes
        [%s], [%a0, {{{str(list(corner))[1:-1]}}}], [%s+65528]; {WAIT}
        cp.async.bulk.global.shared::cta.bulk_group [%a1], [%s], {size};
        cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;""",
        tensor_map, out, block=1,
    )  # fmt: skip
    return out


@pytest.mark.parametrize("fill", [0, 1])
def test_a_strided_box_that_hangs_over_every_edge(fill):
    x = integers((3, 5, 8), "float32")[:, :, :7]
    tensor_map = sim.TensorMap(
        x, dtype="float32", dims=(7, 5, 3), strides=(32, 160), box=(12, 7, 2), element_strides=(1, 2, 1), oob_fill=fill
    )
    expected = np.pad(x, 9, constant_values=np.nan if fill else 0)[11:13, 8:15:2, 5:17]
    out = through_shared_memory(tensor_map, (-4, -1, 2), expected.nbytes)
    np.testing.assert_array_equal(out.view(np.float32).reshape(expected.shape), expected)


@pytest.mark.parametrize(("element", "code", "payload"), [("e2m1", 13, 16), ("e2m1", 14, 8), ("e3m2", 15, 12)])
def test_packed_elements_count_their_bytes_in_global_memory(element, code, payload):
    x = packed(integers((2, 256), ELEMENTS[element]))
    tensor_map, half = sim.TensorMap(x, dtype=code, dims=(256, 2), strides=x.strides[:1], box=(128, 2)), x.shape[1] // 2
    out = through_shared_memory(tensor_map, (128, 0), 2 * half * 16 // payload, 2 * half)
    np.testing.assert_array_equal(out.reshape(-1, 16)[:, :payload].reshape(2, -1), x[:, half:])


def test_asynchronous_stores_and_reductions_into_a_peer():
    x = np.arange(8, dtype=np.uint32)
    complete = "shared::cluster.mbarrier::complete_tx::bytes"
    run_ptx(
        f"""{INIT} st.shared.v2.u32 [%s+8], {{10, 20}}; barrier.cluster.arrive; barrier.cluster.wait;
        xor.b32 %r1, %rank, 1; mapa.shared::cluster.u32 %r1, %s, %r1;
        mbarrier.arrive.expect_tx.shared.b64 _, [%s+65528], 12;
        st.async.weak.{complete}.v2.u32 [%r1], {{%rank, 7}}, [%r1+65528];
        red.async.relaxed.cluster.{complete}.add.u32 [%r1+8], 5, [%r1+65528];
        {WAIT} fence.proxy.async; mad.wide.u32 %d1, %rank, 16, %a0;
        cp.reduce.async.bulk.global.shared::cta.bulk_group.max.u32 [%d1], [%s], 16;
        cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;""",
        x, grid=2, cluster=2, block=1,
    )  # fmt: skip
    assert x.tolist() == [1, 7, 15, 20, 4, 7, 15, 20]


def run_on_tensor_memory(body, words, columns, image, ctas=1):
    """%r90 is the first column, %r91 its address for this warp, and %p0 the issuer. Returns `columns` of each lane."""
    group, sync = f"cta_group::{ctas}", "barrier.cluster.arrive; barrier.cluster.wait;"
    body = f"""setp.eq.u32 %p1, %w, 0; setp.eq.and.u32 %p0, %rank, 0, %p0; mov.b16 %h0, {2**ctas - 1};
        @%p1 tcgen05.alloc.{group}.sync.aligned.shared::cta.b32 [%s+65520], 128;
        bar.sync 0; ld.shared.u32 %r90, [%s+65520]; mad.lo.u32 %r91, %w, 0x200000, %r90; mov.b32 %r92, 0;
        tcgen05.st.sync.aligned.32x32b.x128.b32 [%r91], {{{", ".join(["%r92"] * 128)}}};
        tcgen05.wait::st.sync.aligned; {sync} {body}
        @%p0 tcgen05.commit.{group}.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64 [%s+65528], %h0;
        {wait_for("[%s+65528]", 1)} tcgen05.ld.sync.aligned.32x32b.x{columns}.b32 {registers(100, columns)}, [%r91];
        tcgen05.wait::ld.sync.aligned; {sync} @%p1 tcgen05.dealloc.{group}.sync.aligned.b32 %r90, 128;"""
    return run_on_registers(body, words, columns, image, ctas, arch="sm_100a")


NO_WORDS = np.zeros((128, 1), np.uint32)
VERSION = 1 << 46


def test_tcgen05_with_transposed_tf32():
    a, b = integers((128, 8), "float32"), integers((32, 8), "float32", 1)
    (image_a, desc_a), (image_b, desc_b) = (canonical(x, 0, 128, True, atom=32) for x in (a, b))
    mode, form = VERSION | 1 << 61, 1 << 4 | 2 << 7 | 2 << 10 | 1 << 14 | 3 << 15 | 4 << 17 | 8 << 24
    mma = f"@%p0 tcgen05.mma.cta_group::1.kind::tf32 [%r90], {desc_a | mode}, {desc_b + 1024 | mode}, {form}"
    body = f"{mma}, 0; mov.b32 %r93, 0x80000000; mov.pred %p2, 1; {mma}, {{%r92, %r92, %r92, %r93}}, %p2, 2;"
    out = run_on_tensor_memory(body, NO_WORDS, 32, np.concatenate([image_a[:16384], image_b])).view(np.float32)
    np.testing.assert_array_equal(out, -product(a, b.T) * np.array([1.25] * 127 + [1])[:, None])


@pytest.mark.parametrize("m", [32, 64, 128])
def test_weight_stationary_products_spread_n_over_the_lanes(m):
    a, b = integers((m, 32), "int8"), integers((64, 32), "uint8", 1)
    (image_a, desc_a), (image_b, desc_b) = (canonical(x, 0, 0, False) for x in (a, b))
    form = 2 << 4 | 1 << 7 | 8 << 17 | m // 16 << 24
    body = (
        f"@%p0 tcgen05.mma.ws.cta_group::1.kind::i8 [%r90], {desc_a | VERSION}, {desc_b + 1024 | VERSION}, {form}, 0;"
    )
    out = run_on_tensor_memory(body, NO_WORDS, m // 2, np.concatenate([image_a[:16384], image_b])).view(np.int32)
    np.testing.assert_array_equal(out, np.vstack(np.hsplit(product(a, b.T), 128 // m)))


@pytest.mark.parametrize(("a_type", "a_code", "b_type", "b_code"), [("e2m1", 5, "e3m2", 4), ("e2m3", 3, "e2m1", 5)])
def test_narrow_elements_with_a_and_the_scales_copied_to_tensor_memory(a_type, a_code, b_type, b_code):
    a, b = block_scaled(128, 32, a_type, 32), block_scaled(32, 32, b_type, 32, seed=1)
    padded = [np.pad(x.data.reshape(-1, 2, x.data.shape[1] // 2), [(0, 0), (0, 0), (0, 16)])[..., :16] for x in (a, b)]
    scales = np.zeros((32, 32), np.uint8)  # A's in byte 1 of four columns, and B's in byte 3 of the fifth
    scales[:, 1:16:4], scales[:, 19:20] = a.scales.reshape(4, 32).T, b.scales
    (image_a, descriptor), (image_b, _), (image_s, _) = (
        canonical(x.reshape(-1, 32), 0, 0, False) for x in (*padded, scales)
    )
    descriptor |= VERSION
    form = 3 << 4 | a_code << 7 | b_code << 10 | 4 << 17 | 1 << 23 | 1 << 27 | 1 << 29
    source = "b4x16_p64" if a_type == "e2m1" else "b6x16_p32"
    body = f"""@%p0 tcgen05.cp.cta_group::1.128x256b.b8x16.{source} [%r90+64], {descriptor};
        @%p0 tcgen05.cp.cta_group::1.32x128b.warpx4 [%r90+80], {descriptor + 1280};
        @%p0 tcgen05.cp.cta_group::1.32x128b.warpx4 [%r90+84], {descriptor + 1288};
        @%p0 tcgen05.mma.cta_group::1.kind::mxf8f6f4.block_scale
        [%r90], [%r90+64], {descriptor + 1024}, {form}, [%r90+80], [%r90+84], 0;"""
    out = run_on_tensor_memory(body, NO_WORDS, 32, np.concatenate([image_a[:16384], image_b[:4096], image_s[:4096]]))
    np.testing.assert_array_equal(out.view(np.float32), product(a.values, b.values.T))


def test_a_pair_with_128_rows_keeps_each_half_of_n_and_of_its_scales_in_64_lanes():
    a, b = block_scaled(128, 64, "e2m1", 16), block_scaled(128, 64, "e2m1", 16, seed=1)
    images = []
    for own in (slice(0, 64), slice(64, 128)):
        scales_a = np.pad(np.hstack(np.split(a.scales[own], 2)), ((0, 0), (0, 8)))
        scales_b = np.pad(b.scales.reshape(2, 2, 32, 4).transpose(0, 2, 1, 3).reshape(64, 8), ((0, 0), (0, 8)))
        images += [canonical(x, 0, 0, False)[0][:8192] for x in (a.data[own], b.data[own], scales_a, scales_b)]
    descriptor, form = canonical(a.data[:1], 0, 0, False)[1] | VERSION, 1 << 7 | 1 << 10 | 16 << 17 | 1 << 27
    body = f"""@%p0 tcgen05.cp.cta_group::2.32x128b.warpx4 [%r90+64], {descriptor + 1024};
        @%p0 tcgen05.cp.cta_group::2.64x128b.warpx2::01_23 [%r90+68], {descriptor + 1536};
        @%p0 tcgen05.mma.cta_group::2.kind::mxf4nvf4.block_scale.block16
        [%r90], {descriptor}, {descriptor + 512}, {form}, [%r90+64], [%r90+68], 0;"""
    out = run_on_tensor_memory(body, NO_WORDS, 64, np.concatenate(images), ctas=2).view(np.float32)
    expected = product(a.values, b.values.T).reshape(2, 64, 2, 64).transpose(0, 2, 1, 3)
    np.testing.assert_array_equal(out.reshape(expected.shape), expected)


@pytest.mark.parametrize(
    ("shape", "count", "place"),
    [
        ("16x64b.x4", 4, lambda g, t, i: (g + t % 2 * 8, 2 * i + t // 2)),
        ("16x128b.x2", 4, a_place(1)),
        ("16x256b.x1", 4, c_place),
    ],
)
def test_stores_of_16_lanes(shape, count, place):
    x = np.arange(1, 64 * 8 + 1, dtype=np.uint32).reshape(64, 8)
    body = f"tcgen05.st.sync.aligned.{shape}.b32 [%r91+0x100000], {registers(0, count)}; tcgen05.wait::st.sync.aligned;"
    out = run_on_tensor_memory(body, fragment(x, 128, count, place), 8, None).reshape(4, 2, 16, 8)
    assert not out[:, 0].any()
    np.testing.assert_array_equal(out[:, 1].reshape(64, 8), x)


@pytest.mark.parametrize("seed", range(3))
def test_cluster_launch_control_gives_out_each_cluster_once(seed):
    visits, first = np.zeros((3, 8), np.int32), blank(1, np.int32)
    body = f"""{INIT} mov.u32 %r1, %ctaid.x; sub.u32 %r1, %r1, %rank; mov.u32 %r2, %ctaid.y; mov.u32 %r3, 0;
        setp.eq.u32 %p1, %rank, 0; or.b32 %r5, %r1, %r2; setp.eq.and.u32 %p3, %r5, 0, %p1; mov.u32 %r6, 0;
        NEXT: mad.lo.u32 %r4, %r2, 8, %r1; add.u32 %r4, %r4, %rank; mad.wide.u32 %d1, %r4, 4, %a0;
        red.global.add.u32 [%d1], 1; add.u32 %r6, %r6, 1; @%p3 st.global.u32 [%a1], %r6;
        mbarrier.arrive.expect_tx.shared.b64 _, [%s+65528], 16; barrier.cluster.arrive; barrier.cluster.wait;
        @%p1 clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes.multicast::cluster::all.b128
        [%s], [%s+65528]; {wait_for("[%s+65528]", "%r3")} xor.b32 %r3, %r3, 1; .reg .b128 %q; ld.shared.b128 %q, [%s];
        clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 %p2, %q;
        clusterlaunchcontrol.query_cancel.get_first_ctaid.v4.b32.b128 {{%r1, %r2, _, _}}, %q; @%p2 bra NEXT;"""
    options = {"grid": (8, 3, 1), "cluster": 2, "block": 1, "arch": "sm_100a", "seed": seed}
    run_ptx(body, visits, first, **options)
    assert (visits == 1).all() and first >= 3
    with pytest.raises(sim.TrapError, match="must not issue another"):
        run_ptx(body.replace("@%p2 bra", "@!%p2 mov.u32 %r1, 0; @!%p2 mov.u32 %r2, 0; bra"), visits, first, **options)
