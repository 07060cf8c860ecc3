"""`tvm.build` and `compile` of plain functions, down to the PTX on the simulator."""

import re
import subprocess
import sys

import numpy as np
import pytest
import tvm
from support.functions import aligned, assert_same, function, make_arguments, on_cpu, on_simulator, summed, tensor
from support.gemms import target
from tvm import te, topi
from tvm.script import ir as I
from tvm.script import tirx as T

import tirx_cuda
from tirx_cuda.errors import InvalidArgumentError, TargetError
from tirx_cuda.schedules import HopperConfig, PortableConfig, SplitConfig

pytestmark = pytest.mark.filterwarnings("error::tirx_cuda.FallbackWarning", "ignore:build is deprecated")


def linear(m=72, dtype="float16"):
    x, w, bias = tensor(m, 64, dtype=dtype, name="x"), tensor(40, 64, dtype=dtype, name="w"), tensor(40, dtype=dtype)
    return function(w, bias, x, topi.nn.relu(topi.nn.dense(x, w, bias)), global_symbol="linear")


def check(func, chip="h100", config=None, **sizes):
    arguments = make_arguments(func, **sizes)
    expected = on_cpu(func, arguments)
    ran = on_simulator(func, arguments, chip, config)
    assert_same(arguments[-1], expected)
    return ran


def source_of(module):
    return "".join(imported.inspect_source("cuda") for imported in module.imports)


def wide(value):
    return value.astype("float32")


@pytest.mark.parametrize(
    "build",
    [
        lambda func: tvm.build(func, target="tirx_cuda/h100"),
        lambda func: tvm.compile(func, "tirx_cuda/h100").mod,
        lambda func: tvm.build(func, {"kind": "cuda", "arch": "sm_90"}, pipeline="tirx_cuda"),
    ],
)
def test_every_way_in_gives_the_kernel_of_compile(build):
    def code(source):
        return re.findall(r"\w+", re.sub(r".*@(src|shared).*", "", source[source.index("__global__") :]))

    built, kernel = build(linear()), tirx_cuda.compile(linear(), "tirx_cuda/h100")
    assert "wgmma.mma_async" in kernel.ptx
    assert code(source_of(built)) == code(kernel.cuda)
    assert built.implements_function("linear")


def test_the_function_keeps_its_signature():
    rows = te.var("rows")
    func = linear(rows, "bfloat16").with_attr("author", "me")
    rebuilt = tirx_cuda.compile(func, target()).tir
    assert [parameter.name for parameter in rebuilt.params] == [parameter.name for parameter in func.params]
    assert (rebuilt.attrs["global_symbol"], rebuilt.attrs["author"]) == ("linear", "me")
    assert rebuilt.params[2].shape[0].same_as(rows)
    assert check(func, rows=1)[0].config != check(func, rows=2100)[0].config


def test_bad_tensors_are_refused_before_the_launch():
    kernel, (w, bias, x, out) = tirx_cuda.compile(linear(), target()), make_arguments(linear())
    shifted = aligned(np.zeros(x.size + 1, x.dtype))[1:].reshape(x.shape)
    for wrong, reason in [(shifted, "multiple of 16 bytes"), (x[:-1], "shape"), (np.asfortranarray(x), "strides")]:
        with pytest.raises(InvalidArgumentError, match=reason):
            kernel.simulate(w, bias, wrong, out)
    with pytest.raises(InvalidArgumentError, match="overlaps"):
        kernel.simulate(w, bias, x, x.reshape(-1)[: out.size].reshape(out.shape))


def test_a_config_is_used_or_refused():
    config = HopperConfig(tile_m=128, tile_n=64)
    assert check(linear(), config=config)[0].config == config
    with pytest.raises(InvalidArgumentError, match="illegal"):
        tirx_cuda.compile(linear(), target(), HopperConfig(tile_n=12))
    with pytest.raises(InvalidArgumentError, match="it is for a Gemm, and not a Rows"):
        tirx_cuda.compile(function(x := tensor(8), topi.exp(x)), target(), config)
    with pytest.raises(InvalidArgumentError, match="config is for a template, and none takes main"):
        tirx_cuda.compile(function(x := tensor(32, 32, dtype="float64"), topi.nn.dense(x, x)), target(), config)


@pytest.mark.parametrize("chip", ["a100", "b200"])
def test_other_chips(chip):
    assert isinstance(check(linear(), chip)[0].config, PortableConfig) == (chip == "a100")


def test_attention_scores_with_a_host_loop_and_a_causal_mask():
    scale = te.var("scale", "float32")
    q, keys = tensor(te.var("n"), 6, 16), tensor(24, 2, 16)
    scores = summed([6, q.shape[0], 24], 16, lambda h, i, j, k: wide(q[i, h, k]) * wide(keys[j, h // 3, k]))
    out = te.compute(
        scores.shape, lambda h, i, j: te.if_then_else(j <= i + 24 - q.shape[0], scores[h, i, j] * scale, -h)
    )
    assert len(check(function(q, keys, scale, out), config=SplitConfig(), n=9)) == 2


def test_every_extent_symbolic():
    m, n, k = te.var("m"), te.var("n"), te.var("k")
    a, b = tensor(k, m), tensor(n, k)
    func = function(a, b, topi.transpose(topi.matmul(a, b, True, True)))
    for sizes, is_general in [((16, 24, 32), False), ((5, 3, 7), True), ((8, 8, 0), True)]:
        a, b, out = arguments = make_arguments(func, **dict(zip("mnk", sizes, strict=True)))
        ran = on_simulator(func, arguments)[-1]
        assert_same(out, b @ a)
        assert ("Repack" in type(ran.config).__name__) == is_general


@T.prim_func(s_tir=True)
def on_views(a: T.handle, B: T.Buffer((32, 24), "float16"), c: T.handle):
    a_pitch, c_pitch = T.int32(), T.int32()
    A = T.match_buffer(a, (20, 32), "float16", strides=(a_pitch, 1), offset_factor=1)
    C = T.match_buffer(c, (20, 24), "float32", strides=(c_pitch, 1))
    for i, j in T.grid(20, 24):
        total = T.float32(0)
        for k in range(32):
            total += T.Cast("float32", A[i, k] * B[k, j])
        C[i, j] = total - C[i, j]


def test_strided_buffers_updated_in_place():
    a, b, c = make_arguments(on_views)
    wide_a, wide_c = aligned(np.hstack([-a, a])), aligned(np.hstack([c, c]))
    on_simulator(on_views, [wide_a[:, 32:], b, wide_c[:, :24]])
    assert_same(wide_c, np.hstack([wide(a) @ wide(b) - c, c]))
    with pytest.raises(InvalidArgumentError, match="strides of a"):
        on_simulator(on_views, [aligned(np.zeros((20, 33), "float16"))[:, :32], b, c])


@T.prim_func(s_tir=True)
def experts(
    X: T.Buffer((3, 40, 32), "float16"),
    W: T.Buffer((3, 24, 32), "float16"),
    sizes: T.Buffer((3,), "int32"),
    Y: T.Buffer((3, 40, 24), "float16"),
):
    for g, i, j in T.grid(3, 40, 24):
        if i < sizes[g]:
            Y[g, i, j] = T.float16(0)
            for k in range(32):
                Y[g, i, j] += X[g, i, k] * W[g, j, k]


def test_masked_groups():
    arguments = make_arguments(experts)
    arguments[2][:] = [17, -1, 99]
    expected = on_cpu(experts, arguments)
    on_simulator(experts, arguments)
    assert_same(arguments[-1], expected)


def test_swiglu_is_computed_in_float32():
    x, w = tensor(20, 64), tensor(48, 64)
    gate, up = topi.split(topi.nn.dense(x, w), 2, axis=1)
    func = function(x, w, gate * topi.sigmoid(gate) * up)
    x, w, out = arguments = make_arguments(func)
    on_simulator(func, arguments)
    gate, up = np.split(x.astype(np.float64) @ w.T, 2, axis=1)
    np.testing.assert_allclose(out, gate / (1 + np.exp(-gate)) * up, rtol=2**-10, atol=2**-24)


def test_int8_requantised():
    a, b, scales = tensor(20, 64, dtype="int8"), tensor(32, 64, dtype="int8"), tensor(32, dtype="int32")
    c = topi.nn.dense(a, b, out_dtype="int32")
    check(function(a, b, scales, topi.cast(topi.clip(topi.right_shift(c * scales * 9, 1), -128, 127), "int8")))


def test_4_bit_weights_in_words():
    x, packed, scales = tensor(3, 128), tensor(64, 16, dtype="uint32"), tensor(64, 4)

    def decode(j, k):
        return ((packed[j, k // 8] >> (k % 8 * 4).astype("uint32") & 15).astype("float16") - 7).astype("float16")

    weights = te.compute((64, 128), lambda j, k: decode(j, k) * scales[j, k // 32])
    func = function(x, packed, scales, topi.nn.dense(x, weights, out_dtype="float32"))
    arguments = make_arguments(func)
    arguments[1][:] = np.random.default_rng(0).integers(0, 1 << 32, (64, 16))
    expected = on_cpu(func, arguments)
    on_simulator(func, arguments)
    assert_same(arguments[-1], expected)


def test_float8_block_scales():
    a, b = (tensor(rows, 272, dtype="float8_e4m3fn") for rows in (20, 136))
    sa, sb = tensor(3, 20, dtype="float32"), tensor(2, 3, dtype="float32")
    c = summed((20, 136), 272, lambda i, j, k: wide(a[i, k]) * wide(b[j, k]) * sa[k // 128, i] * sb[j // 128, k // 128])
    func = function(a, b, sa, sb, c)
    a, b, sa, sb, out = arguments = make_arguments(func)
    on_simulator(func, arguments)
    scaled_b = wide(b) * np.kron(sb, np.ones((128, 128)))[:136, :272]
    assert_same(out, (wide(a) * sa.T.repeat(128, 1)[:, :272]) @ scaled_b.T)


@pytest.mark.parametrize(
    ("stored", "block", "scale"),
    [("float8_e4m3fn", 32, "float8_e8m0fnu"), ("float4_e2m1fn", 32, "float8_e8m0fnu"), ("uint8", 16, "float8_e4m3fn")],
)
def test_block_scaled_formats(stored, block, scale):
    packed, element = stored == "uint8", "float4_e2m1fn" if stored == "uint8" else stored
    matrices = [tensor(rows, 256 // (1 + packed), dtype=stored) for rows in (20, 40)]
    scales = [tensor(rows, 256 // block, dtype=scale) for rows in (20, 40)]

    def value(side, row, k):
        if packed:
            nibble = (matrices[side][row, k // 2] >> (k % 2 * 4).astype("uint8") & 15).astype("uint8")
        number = tvm.tirx.reinterpret(element, nibble) if packed else matrices[side][row, k]
        return wide(number) * wide(scales[side][row, k // block])

    func = function(*matrices, *scales, summed((20, 40), 256, lambda i, j, k: value(0, i, k) * value(1, j, k)))
    random, out = np.random.default_rng(0), aligned(np.zeros((20, 40), "float32"))
    numbers = [aligned(random.integers(-3, 4, (rows, 256)).astype(element)) for rows in (20, 40)]
    factors = [aligned((2.0 ** random.integers(-1, 2, (rows, 256 // block))).astype(scale)) for rows in (20, 40)]
    as_bytes = [
        aligned(elements.view(np.uint8)[:, ::2] | elements.view(np.uint8)[:, 1::2] << 4) for elements in numbers
    ]
    on_simulator(func, [*(as_bytes if packed else numbers), *factors, out], "b200")
    a, b = (wide(elements) * wide(factor).repeat(block, 1) for elements, factor in zip(numbers, factors, strict=True))
    assert_same(out, a @ b.T)


def test_float32_stays_float32_unless_tf32_is_allowed():
    a, b = tensor(20, 32, dtype="float32"), tensor(24, 32, dtype="float32")
    func = function(a, b, topi.nn.dense(a, b))
    fine, identity = np.full((20, 32), 1 + 2.0**-20, "float32"), np.eye(24, 32, dtype="float32")
    for tf32, expected in ((False, 1 + 2.0**-20), (True, 1)):
        out = np.zeros((20, 24), "float32")
        (variant,) = on_simulator(func.with_attr("tirx_cuda.tf32", tf32), [fine, identity, out])
        assert variant.config is not None
        assert (out == expected).all()


def test_a_part_of_a_tensor_is_a_computed_operand():
    a, b = tensor(16, 17, name="A"), tensor(16, 16)
    func = function(a, b, summed((16, 16), 16, lambda i, j, k: a[i, k + 1] * b[k, j]))
    assert check(func)[0].config is not None  # the plain matcher refuses a part of a tensor


def test_a_near_miss_warns_and_is_right():
    a, b = tensor(16, 16), tensor(16, 16)
    func = function(a, b, product := topi.matmul(a, b), topi.nn.relu(product))
    with pytest.warns(tirx_cuda.FallbackWarning, match="looks like a matmul"):
        assert check(func)[0].config is None


def test_rows_that_tma_cannot_read_warn():
    a, b = tensor(9, 7), tensor(7, 5)
    with pytest.warns(tirx_cuda.FallbackWarning, match=r"mma\.sync"):
        check(function(a, b, topi.matmul(a, b)))


def test_the_rest_of_a_module_is_scheduled_by_tvm():
    x = tensor(te.var("n"), 40, dtype="float32")
    squares = function(x, topi.sum(x * x, axis=1), global_symbol="squares")
    built = tvm.build(tvm.IRModule({"linear": linear(), "squares": squares}), "tirx_cuda/h100")
    assert {"linear", "squares"} == set(re.findall(r"__global__.* ([a-z]+)_kernel", source_of(built)))
    check(squares, n=3)


@pytest.mark.parametrize("s_tir", [False, True])
def test_what_cannot_be_scheduled_is_no_host_loop(s_tir):
    @T.prim_func
    def running_sum(A: T.Buffer((8,), "float32")):
        for i in range(7):
            A[i + 1] += A[i]

    with pytest.raises(InvalidArgumentError, match="running_sum would run as a loop on the host"):
        tvm.build(running_sum.with_attr("s_tir", s_tir), "tirx_cuda/h100")


def test_scheduled_functions_and_their_helpers_are_left_alone():
    @I.ir_module
    class Module:
        @T.prim_func(s_tir=True, private=True)
        def twice(x: T.float32) -> T.float32:
            return x * 2

        @T.prim_func(s_tir=True)
        def main(A: T.Buffer((24,), "float32")):
            for i in T.thread_binding(24, thread="threadIdx.x"):
                A[i] = Module.twice(A[i])

    assert "__launch_bounds__(24)" in source_of(tvm.build(Module, "tirx_cuda/h100"))


def test_the_pipeline_checks_ops_on_a_plain_cuda_target():
    hopper_only = tirx_cuda.compile(linear(), target()).tir
    with pytest.raises(TargetError, match=r"wgmma.*sm_100a"):
        tvm.build(hopper_only, {"kind": "cuda", "arch": "sm_100a"}, pipeline="tirx_cuda")


_OTHER_TARGETS = """
import importlib.metadata, sys
sys.modules["torch"] = None  # it only slows the import down
if sys.argv[1] == "without":
    everything = importlib.metadata.entry_points
    importlib.metadata.entry_points = lambda **kw: [entry for entry in everything(**kw) if entry.name != "tirx_cuda"]
import tvm
from tvm import topi
from tvm.s_tir import dlight
assert ("tirx_cuda" in sys.modules) == (sys.argv[1] == "with")
a, b = (tvm.te.placeholder((32, 32), "float16") for _ in "ab")
mod = tvm.IRModule({"main": tvm.te.create_prim_func([a, b, topi.matmul(a, b)])})
print(tvm.tirx.build(mod, "llvm").inspect_source())
with tvm.target.Target({"kind": "cuda", "arch": "sm_90"}) as target:
    print(tvm.tirx.build(dlight.ApplyDefaultSchedule(dlight.gpu.Matmul())(mod), target).imports[0].inspect_source())
"""


def test_other_targets_build_as_they_do_without_the_plugin():
    ours, stock = (
        subprocess.check_output([sys.executable, "-c", _OTHER_TARGETS, side]) for side in ("with", "without")
    )
    assert b"__global__" in stock
    assert re.sub(rb'"0x\w+', b"", ours) == re.sub(rb'"0x\w+', b"", stock)  # alias scopes are named by addresses


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_narrow_infinities_and_nans_reach_tvms_own_kernels(dtype):
    x, values = tensor(3, dtype=dtype), [-np.inf, np.inf, np.nan]
    low, high, nan = (tvm.tirx.const(value, dtype) for value in values)
    out = te.compute((3,), lambda i: tvm.tirx.Select(i == 0, low, tvm.tirx.Select(i == 1, high, nan)))
    tirx_cuda.compile(function(x, out), "tirx_cuda/h100").simulate(np.zeros(3, dtype), actual := np.zeros(3, dtype))
    np.testing.assert_array_equal(actual.astype(float), values)
