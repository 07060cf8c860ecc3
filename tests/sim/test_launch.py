"""Arguments, limits and malformed PTX."""

import contextlib
import re

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
from support.gemms import target
from support.simulation import integers, product, ptx_kernel, run_ptx

import tirx_cuda
from tirx_cuda import sim
from tirx_cuda.errors import InvalidArgumentError
from tirx_cuda.schedules import Gemm, HopperConfig

STORE_CTA = "mov.u32 %r1, %ctaid.x; mad.wide.u32 %d1, %r1, 4, %a0; st.global.u32 [%d1], 1;"


def test_only_the_chosen_clusters_run_and_report_progress():
    x, calls = np.zeros(8, np.int32), []
    run_ptx(STORE_CTA, x, grid=8, cluster=2, clusters=[3, 1], progress=lambda *done: calls.append(done))
    assert x.tolist() == [0, 0, 1, 1, 0, 0, 1, 1]
    assert calls == [(1, 2), (2, 2)]


def test_the_last_tile_of_a_product_with_offsets_past_2_to_the_32():
    m, n, k = 65664, 32768, 64
    config = HopperConfig(tile_m=128, tile_n=128, band=1)
    kernel = tirx_cuda.compile(Gemm(m=m, n=n, k=k, b_layout="nk"), target(sms=m * n // 128**2), config)
    a, b, c = (np.zeros(shape, "bfloat16") for shape in ((m, k), (n, k), (m, n)))
    a[-128:], b[:] = integers((128, k), "bfloat16"), integers((n, k), "bfloat16", seed=1)
    kernel.simulate(a, b, c, clusters=[-1])
    column = np.flatnonzero(c[-1])[0] // 128 * 128
    np.testing.assert_array_equal(c[-128:, column : column + 128], product(a[-128:], b[column : column + 128].T))


def test_views_keep_their_bounds():
    buffer = np.zeros((4, 8), np.int32)
    view = buffer[1:3, 4:7]
    run_ptx("st.global.u32 [%a0+40], 5;", view)
    assert view[1, 2] == buffer.sum() == 5
    with pytest.raises(sim.AddressError, match="byte 12 of `out` reach between"):
        run_ptx("st.global.u32 [%a0+12], 5;", view, names=["out"])
    view.flags.writeable = False
    with pytest.raises(sim.AddressError, match="read-only"):
        run_ptx("st.global.u32 [%a0], 5;", view)


def test_arrays_that_overlap_share_their_history():
    x = np.zeros(8, np.int32)
    body = "setp.eq.u32 %p0, %w, 0; @%p0 st.global.u32 [%a0+16], 1; @!%p0 ld.global.u32 %r1, [%a1];"
    run_ptx(body, x, x[5:], block=64)
    with pytest.raises(sim.RaceError):
        run_ptx(body, x, x[4:], block=64)


@pytest.mark.parametrize(
    ("options", "error", "pattern"),
    [
        ({"grid": (1, 1)}, InvalidArgumentError, "three integers"),
        ({"grid": (0, 1, 1)}, InvalidArgumentError, "`grid` is"),
        ({"block": (64, 32, 1)}, InvalidArgumentError, "at most 1024"),
        ({"block": (256, 1, 1)}, InvalidArgumentError, "maxntid"),
        ({"cluster": (2, 1, 1)}, InvalidArgumentError, "multiple of the cluster"),
        ({"clusters": [1]}, InvalidArgumentError, "0 to 0"),
        ({"args": []}, InvalidArgumentError, "takes 1 arguments"),
        ({"args": [3]}, InvalidArgumentError, "np.int32"),
        ({"args": [np.int32(3)]}, InvalidArgumentError, "takes 4 bytes"),
        ({"names": ["a", "b"]}, InvalidArgumentError, "2 names"),
        ({"kernel": "other"}, InvalidArgumentError, "entries: kernel"),
        ({"shared_bytes": 227 * 1024 + 1}, sim.BudgetError, "has 232448"),
    ],
)
def test_a_bad_launch_is_refused(options, error, pattern):
    good = {"grid": (1, 1, 1), "block": (32, 1, 1), "args": [np.zeros(1, np.int32)]}
    with pytest.raises(error, match=pattern):
        sim.launch(ptx_kernel(STORE_CTA, good["args"], directives=".maxntid 128"), **good | options)


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"dtype": "complex64"}, "dtype"),
        ({"dtype": 16}, "dtype"),
        ({"dims": (0, 8)}, "dims"),
        ({"strides": (24,)}, "multiples of 16"),
        ({"box": (257, 8)}, "from 1 to 256"),
        ({"box": (4, 8)}, "8 bytes"),
        ({"swizzle": 1}, "at most the swizzle's 32"),
        ({"dtype": "uint16", "oob_fill": 1}, "floats"),
        ({"dtype": 14}, "multiple of 128"),
    ],
)
def test_a_tensor_map_that_the_driver_refuses(options, pattern):
    good = {"dtype": "float16", "dims": (64, 8), "strides": (128,), "box": (32, 8)}
    with pytest.raises(InvalidArgumentError, match=pattern):
        sim.TensorMap(np.zeros((8, 64), np.float16), **good | options)


@pytest.mark.parametrize(
    ("statement", "error", "pattern"),
    [
        ("add.u32 %r1, %r2 %r3;", sim.PTXError, "expected `;`"),
        ("add.u32 %r1, %r2;", sim.PTXError, "too few"),
        ("add.u32 %r1, %r2, %r3, %r4;", sim.PTXError, "too many"),
        ("add.u32 %r1, %r2, %r300;", sim.PTXError, "`%r300` is no declared register"),
        ("add.u64 %r1, %d2, %d3;", sim.PTXError, "32 bits cannot hold"),
        ("bra NOWHERE;", sim.PTXError, "no label"),
        ("ld.global.v2.u32 {%r1}, [%d1];", sim.PTXError, "vector of 2"),
        ("add.fast.u32 %r1, %r2, %r3;", sim.UnsupportedError, "`.fast`"),
        ("vadd.u32.u32.u32 %r1, %r2, %r3;", sim.UnsupportedError, "the instruction `vadd"),
    ],
)
def test_malformed_or_unknown_ptx_is_an_error_with_its_line_even_if_it_never_runs(statement, error, pattern):
    with pytest.raises(error, match=f"PTX line 10: .*{pattern}"):
        run_ptx(f"exit;\n{statement}", legal=False)


SAMPLE = """mad.wide.u32 %d1, %t, 4, %a0; ld.global.v2.u16 {%h0, %h1}, [%d1]; mov.b32 %r1, {%h0, %h1};
cvt.rn.f32.s32 %r2, %r1; fma.rn.f32 %r2, %r2, 0f40000000, %r2; shfl.sync.bfly.b32 %r3|%p1, %r2, 1, 31, -1;
setp.lt.and.f32 %p0, %r2, %r3, %p1; @%p0 bra END; atom.global.add.u32 %r4, [%d1], 1; END: bar.sync 0, 32;
cvt.rn.f16x2.f32 %r5, %r2, %r3;
mma.sync.aligned.m16n8k8.row.col.f16.f16.f16.f16 {%r6, %r7}, {%r5, %r5}, {%r5}, {%r1, %r1};
cp.async.ca.shared.global [%s], [%a0], 4; mbarrier.init.shared.b64 [%s+8], 1; mul.wide.s32 %d2, %r1, 3;"""


@hypothesis.settings(max_examples=400)
@hypothesis.given(st.data())
def test_damaged_ptx_never_gives_another_kind_of_exception(data):
    x = np.zeros(32, np.int32)
    pieces = re.findall(r"[\w%]+|\W", ptx_kernel(SAMPLE, [x]))
    places = st.sampled_from([index for index, piece in enumerate(pieces) if not piece.isspace()])
    pieces[data.draw(places)] = data.draw(st.sampled_from(["", *sorted(set(pieces))]))
    with contextlib.suppress(tirx_cuda.Error):
        sim.launch("".join(pieces), grid=(1, 1, 1), block=(32, 1, 1), args=[x], shared_bytes=16, max_steps=500)
