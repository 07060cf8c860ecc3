"""The kernels for repacked, plain and sparse weights, and for Blackwell's other scales, on drawn cases."""

import pytest
from support import drawn_weights
from support.blackwell import E2M1, E4M3, Main
from support.gemms import assert_exact, target

import tirx_cuda
from tirx_cuda import Gemm, InvalidArgumentError

COUNT = len(drawn_weights.KINDS)


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed % 7 > 0 or seed > COUNT)) for seed in range(2 * COUNT)]
)
def test_drawn(seed):
    drawn_weights.check_weights(seed)


@pytest.mark.parametrize(("dtype", "b_dtype", "tile_m"), [(E4M3, E2M1, 256), (E2M1, E4M3, 128)])
def test_mixed_widths_may_end_halfway_through_a_stage(dtype, b_dtype, tile_m):
    problem = Gemm(m=140, n=72, k=320, dtype=dtype, b_dtype=b_dtype, b_layout="nk", a_scale="mx", b_scale="mx")
    assert_exact(problem, Main(tile_m=tile_m, tile_n=64, stages=2), chip="b200")


@pytest.mark.parametrize(
    ("dtype", "layout", "depths", "step"),
    [
        (E4M3, "plain", (32, 416), 32),
        (E2M1, "blocked", (64, 576), 64),
    ],
)
def test_block_scaled_kernels_take_k_at_the_call(dtype, layout, depths, step):
    scales = {"a_scale": "mx", "b_scale": "mx", "a_scale_layout": layout}
    problem = Gemm(m=20, n=72, k=None, dtype=dtype, b_layout="nk", **scales)
    kernel = tirx_cuda.compile(problem, target("b200"))
    for k in depths:
        assert_exact(problem, kernel=kernel, k=k)
    if step > 32:
        with pytest.raises(InvalidArgumentError, match=f"multiple of {step}"):
            assert_exact(problem, kernel=kernel, k=96)
