"""Tiles as an author indexes and slices them, and as TVM's own primitives see them."""

import numpy as np
import pytest
from support.simulation import integers
from tvm.script import tirx as T
from tvm.script.tirx import tile as Tx

import tirx_cuda


def simulate(func, *arrays):
    tirx_cuda.compile(func, "tirx_cuda/h100").simulate(*arrays)
    return arrays[-1]


@pytest.mark.parametrize("width", [24, 32, 128])
def test_tvms_primitives_and_indexing_agree_with_tma(width):
    @T.prim_func
    def kernel(
        A: T.Buffer((16, width), "float16"), B: T.Buffer((16, width), "float16"), C: T.Buffer((16, width), "float16")
    ):
        cta = T.nvgpu.Cta(32)
        tiles = T.nvgpu.Tiles(cta, 2, (16, width), "float16")
        c_map = T.nvgpu.TensorMap.of(cta, C, (16, width))
        with cta.launch(1):
            Tx.cta.copy(tiles[0].buffer(), A[:, :])
            Tx.cta.copy(tiles[1].buffer(), B[:, :])
            cta.sync()
            for at in T.serial(width // 2):
                row, column = cta.thread // 2, at * 2 + cta.thread % 2
                tiles[1].set((row, column), tiles[1][row, column] + tiles[0][row, column])
            cta.sync()
            if cta.thread < 8:
                tiles[1][8:16, :].set((cta.thread, width - 3), tiles[0].T[cta.thread + 9, 5])
            T.nvgpu.fence_async_proxy()
            cta.sync()
            if cta.thread == 0:
                c_map.store(tiles[1], (0, 0))
                T.nvgpu.commit_stores()
                T.nvgpu.wait_for_stores()

    a, b = (integers((16, width), np.float16, seed=seed) for seed in range(2))
    expected = a + b
    expected[8:, -3] = a[5, 9:17]
    np.testing.assert_array_equal(simulate(kernel, a, b, np.full_like(a, np.nan)), expected)


def test_slices_in_an_unrolled_loop_on_a_grid_of_three_axes():
    @T.prim_func
    def kernel(
        A: T.Buffer((3, 128, 128), "float16"), B: T.Buffer((32, 128), "float16"), C: T.Buffer((3, 128, 32), "float32")
    ):
        cta = T.nvgpu.Cta(128, cluster=2)
        a = T.nvgpu.Tiles(cta, 1, (64, 128), "float16")[0]
        b = T.nvgpu.Tiles(cta, 1, (16, 128), "float16")[0]
        c = T.nvgpu.Tiles(cta, 1, (64, 16), "float32")[0]
        loaded = T.nvgpu.Barriers(cta, 1, 1)
        a_map = T.nvgpu.TensorMap.of(cta, A, a.shape)
        b_map = T.nvgpu.TensorMap.of(cta, B, b.shape)
        c_map = T.nvgpu.TensorMap.of(cta, C, c.shape)
        with cta.launch((2, 2, 3)):
            if cta.thread == 0:
                loaded.expect(0, a.size + b.size)
                a_map.load(a, (cta.indices[2], cta.rank * 64, 0), loaded[0])
                b_map.load(b, (cta.indices[1] * 16, 0), loaded[0])
            loaded.wait(0, 0)
            sums = T.nvgpu.Accumulator(cta, 64, 16)
            for i in T.unroll(7):
                sums.multiply(a[:, i * 16 : i * 16 + 16], b.columns((i + 1) * 16, 16).T, accumulate=i > 0)
            sums.result().store(c)
            T.nvgpu.fence_async_proxy()
            cta.sync()
            if cta.thread == 0:
                c_map.store(c, (cta.indices[2], cta.index * 64, cta.indices[1] * 16))
                T.nvgpu.commit_stores()
                T.nvgpu.wait_for_stores()

    a, b = integers((3, 128, 128), np.float16), integers((32, 128), np.float16, seed=1)
    out = simulate(kernel, a, b, np.full((3, 128, 32), np.nan, np.float32))
    np.testing.assert_array_equal(out, a[..., :112].astype(np.float64) @ b[:, 16:].T)
