"""The row kernels through `compile`, on the simulator, against NumPy."""

import numpy as np
import pytest
from support.gemms import target
from tvm import te, tirx, topi

import tirx_cuda
from tirx_cuda.backend.assertions import checked_index
from tirx_cuda.backend.targets import CHIPS
from tirx_cuda.schedules.rows import samples
from tirx_cuda.schedules.rows.kernels.columns import ColumnReductionConfig
from tirx_cuda.schedules.rows.kernels.rows import RowReductionConfig
from tirx_cuda.schedules.rows.kernels.sort import SortConfig
from tirx_cuda.schedules.rows.kernels.top_k import TopKConfig
from tirx_cuda.schedules.rows.kernels.transpose import TransposeConfig
from tirx_cuda.schedules.rows.kernels.window import WindowConfig

CLUSTER = RowReductionConfig(threads_per_row=64, items=2, cluster=2)
SPLIT = RowReductionConfig(threads_per_row=64, items=1, split=True)


def compiled(*tensors, config=None):
    return tirx_cuda.compile(te.create_prim_func(tensors), target(), config)


def run(kernel, *inputs, shape, dtype, seed=0):
    out = np.full(shape, 99, np.float32).astype(dtype)
    kernel.simulate(*inputs, out, seed=seed)
    return out


def normal(*shape, dtype="float32"):
    return np.random.default_rng(0).standard_normal(shape).astype(dtype)


@pytest.mark.parametrize("config", [None, CLUSTER, SPLIT], ids=["default", "cluster", "split"])
def test_softmax_keeps_a_nan_in_its_row_and_gives_the_same_bits_on_each_run(config):
    x = normal(3, 1500)
    x[1, 777], x[2, :9] = np.nan, -np.inf
    kernel = tirx_cuda.compile(samples.function_of(samples.softmax, 3, 1500, "float32"), target(), config)
    first, second = (run(kernel, x, shape=x.shape, dtype="float32", seed=seed) for seed in (1, 2))
    weights = np.exp(x.astype(float))
    np.testing.assert_allclose(first, weights / weights.sum(1, keepdims=True), rtol=1e-5)
    assert first.tobytes() == second.tobytes()


def test_the_code_of_a_float64_maximum_grows_linearly_with_a_threads_terms():
    """Its step names the running maximum twice, to keep NaNs. A window's taps are all terms of one thread."""
    x, k = te.placeholder((4, 80), "float64"), te.reduce_axis((0, 8), "k")
    maximum = te.comm_reducer(lambda a, b: tirx.Select(tirx.any(a < b, tirx.isnan(b)), b, a), tirx.min_value)
    kernel = compiled(x, te.compute((4, 73), lambda i, j: maximum(x[i, j + k], k)), config=WindowConfig(taps=8))
    assert max(map(len, kernel.cuda.splitlines())) < 5000
    values = normal(4, 80, dtype="float64")
    expected = np.lib.stride_tricks.sliding_window_view(values, 8, 1).max(-1)
    np.testing.assert_array_equal(run(kernel, values, shape=(4, 73), dtype="float64"), expected)


@pytest.mark.parametrize("name", ["ceil", "log2"])
def test_the_functions_that_tvm_registers_under_another_prefix(name):
    x, values = te.placeholder((3, 40), "float32"), np.abs(normal(3, 40)) + 2
    out = run(compiled(x, getattr(topi, name)(x)), values, shape=(3, 40), dtype="float32")
    np.testing.assert_allclose(out, getattr(np, name)(values.astype(float)), rtol=1e-6)


def test_an_empty_output_overlaps_nothing():
    x = te.placeholder((te.var("rows"), 4100), "float64")
    kernel = compiled(x, te.compute((x.shape[0] - 2, 4100), lambda i, j: x[i + 2, j] * 2))
    memory = np.ones((3, 4100))
    kernel.simulate(memory[:2], memory[2:][:0])  # it starts where x ends, as the next allocation of a GPU may
    assert (memory == 1).all()


@pytest.mark.parametrize("shape", [(100_000, 768), (4096, 4096), (1024, 2048)])
def test_a_column_reduction_combines_its_parts_in_parallel(shape):
    """On an H100, one thread for all parts of a column is up to 9 times slower, and a cluster up to 3 times."""
    func = te.create_prim_func(samples.column_max(te.placeholder(shape, "bfloat16")))
    config = tirx_cuda.compile(func, "tirx_cuda/h100").variants[0].config
    assert config.split and config.threads_per_row >= 32


@pytest.mark.parametrize("config", [None, ColumnReductionConfig(threads_per_row=16, rows_per_cta=2, split=True)])
def test_a_bfloat16_sum_is_accumulated_in_float32(config):
    x = te.placeholder((1024, 8), "bfloat16")  # a bfloat16 accumulator would stop at 256
    out = run(compiled(x, topi.sum(x, 0), config=config), np.ones((1024, 8), "bfloat16"), shape=8, dtype="bfloat16")
    assert (out == 1024).all()


def test_one_kernel_takes_every_symbolic_shape():
    x = te.placeholder((tirx.Var("m", "int64"), tirx.Var("n", "int64")), "float16")
    kernel = compiled(x, topi.sum(x, 1))
    for shape in ((3, 64), (5, 37), (0, 8), (4, 0)):
        values = np.random.default_rng(0).integers(-3, 4, shape).astype("float16")
        np.testing.assert_array_equal(run(kernel, values, shape=shape[0], dtype="float16"), values.sum(1))


def test_topis_cumsum_takes_symbolic_shapes_along_an_outer_axis():
    x = te.placeholder((tirx.Var("m", "int64"), 3, tirx.Var("n", "int64")), "int32")
    values = np.random.default_rng(0).integers(-9, 9, (5, 3, 7), "int32")
    out = run(compiled(x, topi.cumsum(x, 0)), values, shape=values.shape, dtype="int32")
    np.testing.assert_array_equal(out, values.cumsum(0))


def test_a_running_maximum_across_warps():
    x, k = te.placeholder((2, 40), "int32"), te.reduce_axis((0, 40))
    best = te.compute(x.shape, lambda i, j: te.max(tirx.if_then_else(k <= j, x[i, k], tirx.min_value("int32")), k))
    values = np.random.default_rng(0).integers(-999, 999, (2, 40), "int32")
    out = run(compiled(x, best, config=RowReductionConfig(items=1)), values, shape=values.shape, dtype="int32")
    np.testing.assert_array_equal(out, np.maximum.accumulate(values, 1))


def gather(rows):
    table, ids = te.placeholder((rows, 8), "float16"), te.placeholder((3,), "int64")
    row = lambda i: checked_index(ids(i), tirx.const(rows, "int64"), "no such row")  # noqa: E731
    return compiled(table, ids, te.compute((3, 8), lambda i, j: table[row(i), j]))


def test_an_index_out_of_range_fails_its_assertion():
    kernel, table = gather(5), normal(5, 8, dtype="float16")
    np.testing.assert_array_equal(
        run(kernel, table, np.array([4, 0, 2]), shape=(3, 8), dtype="float16"), table[[4, 0, 2]]
    )
    with pytest.raises(tirx_cuda.Error, match="no such row"):
        run(kernel, table, np.array([4, 5, 2]), shape=(3, 8), dtype="float16")


def test_an_offset_may_need_64_bits():
    rows = (1 << 28) + 4
    table, out = np.zeros((rows, 8), "float16"), np.ones((3, 8), "float16")  # only the pages that are written exist
    table[-1] = np.arange(8)
    gather(rows).simulate(table, np.array([rows - 1, 3, rows - 1]), out, checks=False)
    np.testing.assert_array_equal(out, table[[-1, 3, -1]])


def test_an_elementwise_function_runs_in_place_and_a_transpose_refuses_to():
    x, values = te.placeholder((32, 32), "float32"), normal(32, 32)
    expected = values * 2
    compiled(x, x * 2.0).simulate(values, values)
    np.testing.assert_array_equal(values, expected)
    transpose = compiled(x, topi.transpose(x), config=TransposeConfig(tile_in=32, tile_out=32))
    np.testing.assert_array_equal(run(transpose, values, shape=(32, 32), dtype="float32"), expected.T)
    with pytest.raises(ValueError, match="overlaps"):
        transpose.simulate(values, values)


def test_vectors_need_the_alignment_that_the_buffer_declares():
    x, values = te.placeholder((64,), "float32"), normal(65)[1:]
    kernel = compiled(x, x + 1.0)
    assert "ld.global.v4" in kernel.ptx and "griddepcontrol.wait" in kernel.ptx
    with pytest.raises(ValueError, match="multiple of 16 bytes"):
        run(kernel, values, shape=64, dtype="float32")


@pytest.mark.parametrize(
    ("k", "config"), [(300, SortConfig(threads=64, items=2)), (5, TopKConfig(threads=32, items=4, split=True))]
)
def test_sorts_are_stable_and_take_nan_as_the_greatest_value(k, config):
    x, values = te.placeholder((1, 300), "float32"), normal(1, 300).round()
    values[0, [7, 200]] = np.nan
    kernel = compiled(x, topi.topk(x, k, ret_type="indices", dtype="int32"), config=config)
    expected = np.argsort(-np.nan_to_num(values, nan=np.inf), kind="stable")[:, :k]
    np.testing.assert_array_equal(run(kernel, values, shape=(1, k), dtype="int32"), expected)


@pytest.mark.parametrize("make", [samples.rms_norm, samples.transpose], ids=lambda make: make.__name__)
def test_large_tensors_are_estimated_near_the_dram_floor(make):
    func = samples.function_of(make, 12_000, 5120)
    arrays = [np.empty([int(size) for size in tensor.shape], str(tensor.dtype)) for tensor in func.params]
    floor = sum(array.nbytes for array in arrays) / CHIPS["h100"].memory_bytes_per_second
    assert floor / tirx_cuda.compile(func, "tirx_cuda/h100").profile(*arrays).seconds > 0.84


@pytest.mark.slow
def test_the_tuner_ranks_the_configs_of_a_row_kernel():
    result = tirx_cuda.tune(
        samples.function_of(samples.softmax, 64, 512), "tirx_cuda/h100", top=3, profile=True, jobs=1
    )
    assert result.problem.kind == "row kernel" and len(result.trials) > 1
    assert all(trial.profiled_seconds and not trial.failure for trial in result.trials)
