"""ptxas merges equal operations on an accumulator across a `wgmma`. Only the machine code shows that."""

import re

import pytest
from support.gemms import assert_exact, target

import tirx_cuda
from tirx_cuda import Gemm
from tirx_cuda.backend.accumulator_reuse import with_reuses_separated
from tirx_cuda.backend.toolchain import assemble, disassemble
from tirx_cuda.schedules import SplitConfig

WAIT = "{.reg .pred done;\nretry:\nmbarrier.try_wait.parity.shared::cta.b64 done, [barrier], 0;\n@!done bra retry;\n}\n"


def product(number, accumulate):
    """A product, of which each thread stores one element plus 1."""
    return f"""
        wgmma.fence.sync.aligned;
        wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {{d0, d1, d2, d3}}, a, b{number}, {accumulate}, 1, 1, 0, 0;
        wgmma.commit_group.sync.aligned;
        wgmma.wait_group.sync.aligned 0;
        add.f32 sum{number}, d0, 0f3F800000;
        st.global.f32 [out + {4 * number}], sum{number};
    """


def kernel(body):
    return f"""
        .version 9.0
        .target sm_90a
        .address_size 64
        .visible .entry products(.param .u64 address, .param .u64 descriptor) {{
        .reg .f32 d<4>, sum<2>;
        .reg .u64 out, a, b<2>;
        .shared .b64 barrier;
        ld.param.u64 out, [address];
        ld.param.u64 a, [descriptor];
        add.u64 b0, a, 64;
        add.u64 b1, a, 128;
        {body}
        }}
    """


def additions(ptx):
    return disassemble(assemble(ptx, "sm_90a").cubin).count("FADD")


@pytest.mark.parametrize("accumulate", [0, 1])
def test_each_product_gets_its_own_addition(accumulate):
    ptx = kernel(product(0, 0) + product(1, accumulate))
    assert additions(ptx) == 1, "ptxas no longer merges them, so accumulator_reuse.py can go."
    assert additions(with_reuses_separated(ptx)) == 2


def test_a_fence_keeps_its_guard():
    ptx = kernel(product(0, 0) + product(1, 0).replace("wgmma.fence", "@p wgmma.fence"))
    assert "pmevent.mask 0; @p wgmma.fence" in with_reuses_separated(ptx)


def test_a_wait_for_an_mbarrier_needs_no_separator():
    ptx = kernel(product(0, 0) + WAIT + product(1, 0))
    assert with_reuses_separated(ptx) == ptx and additions(ptx) == 2


def test_a_read_reaches_the_next_iteration_and_passes_a_wait_that_is_skipped():
    for body in (f"again:\n{product(0, 0)} bra again;", f"{product(0, 0)} bra past;\n{WAIT}past:\n{product(1, 0)}"):
        assert with_reuses_separated(kernel(body)).count("pmevent") == 1


def test_a_float8_gemm_of_one_step_promotes_every_product():
    """With one step the totals are known zeros, so the promotions of two blocks of rows look the same."""
    problem = Gemm(m=64, n=192, k=256, dtype="float8_e4m3fn", b_layout="nk")
    config = SplitConfig(tile_m=48, tile_n=128, tile_k=256, stages=3, consumers=1, split_k=8, swap=True)
    compiled = tirx_cuda.compile(problem, target(), config)
    between_products = re.findall(r"WARPGROUP\.DEPBAR(.*?)GMMA", compiled.sass, re.DOTALL)
    assert len(between_products) == 3 and all("FADD" in code for code in between_products)
    assert_exact(problem, kernel=compiled)


def test_a_16_bit_mainloop_is_left_alone():
    assert "pmevent" not in tirx_cuda.compile(Gemm(m=512, n=512, k=512), target()).ptx
