"""IR that a release stored still gives the right numbers."""

import gzip
from pathlib import Path

import pytest
import tvm
from support.gemms import assert_exact

import tirx_cuda
from tirx_cuda import Gemm

COMMON = {"m": 130, "n": 72, "b_layout": "nk", "out_dtype": "float32"}
STORED = {
    "hopper-0.1": ("h100", Gemm(k=80, dtype="float16", **COMMON)),
    "blackwell-0.1": ("b200", Gemm(k=128, dtype="float8_e4m3fn", a_scale="mx", b_scale="mx", **COMMON)),
}


@pytest.mark.parametrize("name", STORED)
def test_a_stored_kernel_is_exact(name):
    chip, problem = STORED[name]
    text = gzip.decompress((Path(__file__).parent / f"data/ir/{name}.json.gz").read_bytes()).decode()
    assert_exact(problem, kernel=tirx_cuda.compile(tvm.ir.load_json(text), f"tirx_cuda/{chip}"))
