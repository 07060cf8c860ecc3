"""printf, assert, breakpoints, the state at an error, and the names in reports."""

import pickle
import runpy
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import tvm
from support import simulated_gpu
from support.gemms import target
from support.simulation import blank, edited_ptx, integers, product, run_cuda, run_ptx, wait_for
from tvm.script import tirx as T

import tirx_cuda
from tirx_cuda import Gemm, InvalidArgumentError, sim
from tirx_cuda.enums.nvvm import NVVMMemorySpace
from tirx_cuda.schedules import BlackwellConfig, HopperConfig

H100, ROOT = "tirx_cuda/h100", Path(__file__).parents[2]


def line_of(text, path=Path(__file__)):
    """The first line that starts so, as a breakpoint."""
    lines = path.read_text().splitlines()
    return f"{path.name}:{next(at for at, line in enumerate(lines, 1) if line.strip().startswith(text))}"


def test_printf_takes_the_conversions_of_c(capsys):
    source = r"""extern "C" __global__ void kernel(int* counts, double x) {
        if (threadIdx.x % 2) counts[threadIdx.x / 2] = printf(
            "%d|%-4u|%#x|%lld|%hhd|%c|%5s|%.2f|%e|%g|%*d|100%%\n", -(int)threadIdx.x, 7u, 255, -5000000000ll, 257, 'q',
            "é", (float)x, x, x, 3, 9);
        if (threadIdx.x == 0) printf("plain\n");
    }"""
    run_cuda(source, counts := blank(2, np.int32), np.float64(1234.5), block=4)
    rest = "|7   |0xff|-5000000000|1|q|   é|1234.50|1.234500e+03|1234.5|  9|100%"
    assert sorted(capsys.readouterr().out.splitlines()) == [f"-1{rest}", f"-3{rest}", "plain"]
    assert counts.tolist() == [12, 12]


@pytest.mark.parametrize(("template", "message"), [("%d", "more conversions than arguments"), ("%n", "no conversion")])
def test_printf_refuses_a_wrong_format(template, message):
    with pytest.raises(sim.TrapError, match=message):
        run_cuda(f'extern "C" __global__ void kernel() {{ printf("{template}"); }}')


def test_an_assertion_of_cuda():
    source = 'extern "C" __global__ void kernel(int* x) {\n assert(x[threadIdx.x] < 5); }'
    run_cuda(source, x := np.zeros(64, np.int32), block=64)
    x[37] = 5
    with pytest.raises(sim.TrapError, match=r"at kernel.cu:\d+ failed, first in thread 37: x\[threadIdx.x\] < 5"):
        run_cuda(source, x, block=64)


MESSAGE = 'x is "too"\\ large: 100%d é ??/\n); } //'


@T.prim_func
def checked(X: T.Buffer((64,), "int32")):
    cta = T.nvgpu.Cta(64)
    with cta.launch(1):
        assert X[cta.thread] < 5 and cta.thread < 99, MESSAGE
        if X[cta.thread] > 0:
            T.cuda.printf("x[%d] = %d\n", cta.thread, X[cta.thread])


def test_printf_and_assert_in_tvmscript(capsys):
    kernel, x = tirx_cuda.compile(checked, H100), np.zeros(64, np.int32)
    x[40] = 4
    kernel.simulate(x)
    assert capsys.readouterr().out == "x[40] = 4\n"
    x[41] = 5
    with pytest.raises(sim.TrapError) as caught:
        kernel.simulate(x)
    place = line_of("assert X[cta.thread]")
    assert str(caught.value).startswith(
        f"The assertion at {place} failed, first in thread 41: {MESSAGE.splitlines()[0]}"
    )
    assert MESSAGE.splitlines()[1] in str(caught.value)


def test_printf_and_assert_through_tvm_build(tmp_path):
    (function := tmp_path / "function.json").write_text(tvm.ir.save_json(checked))
    (script := tmp_path / "script.py").write_text(f"""import numpy as np, tvm
built = tvm.compile(tvm.ir.load_json(open({str(function)!r}).read()), {H100!r})
for value in (4, 5):
    built(tvm.runtime.tensor(np.eye(1, 64, 3, "int32")[0] * value, tvm.cuda()))
""")
    done = simulated_gpu.run_command(None, "simulate", script)
    assert (done.returncode, done.stdout) == (1, "x[3] = 4\n")
    assert 'failed, first in thread 3: x is "too"' in done.stderr


def test_the_example(capsys):
    with pytest.warns(tirx_cuda.SlowCodeWarning, match="due to the call of printf"):
        runpy.run_path(str(ROOT / "examples" / "debug_values.py"), run_name="__main__")
    assert capsys.readouterr().out.endswith("The tile has a NaN at [[35, 3]]\n")


def copier(columns, dtype):
    @T.prim_func
    def kernel(X: T.Buffer((48, columns), dtype)):
        cta = T.nvgpu.Cta(64)
        first = T.nvgpu.Tiles(cta, 1, (8, 16), "int8")[0]  # noqa: F841
        stages = T.nvgpu.Tiles(cta, 3, (16, columns), dtype)
        pipeline = T.nvgpu.Pipeline(cta, 3, consumers=1)
        x_map = T.nvgpu.TensorMap.of(cta, X, stages[0].shape)
        with cta.launch(2):
            if cta.thread == 0:
                producer = pipeline.producer()
                for step in range(3):
                    x_map.load(stages[step], (16 * step, 0), producer.acquire(stages[0].size))
                    producer.advance()
            if cta.warp == 1:
                consumer = pipeline.consumer()
                for _ in range(3):
                    consumer.wait()
                    consumer.release()
                    consumer.advance()

    return tirx_cuda.compile(kernel, H100)


@pytest.mark.parametrize(
    ("columns", "dtype"), [(48, "int8"), (16, "float16"), (96, "bfloat16"), (256, "float8_e4m3fn"), (96, "float32")]
)
def test_a_breakpoint_shows_tiles_of_each_swizzle(columns, dtype):
    x, states = integers((48, columns), getattr(ml_dtypes, dtype, dtype)), []
    copier(columns, dtype).simulate(x, breakpoints={line_of("consumer.release()"): states.append})
    assert [(state.cta, state.warp) for state in states] == [(0, 1)] * 3 + [(1, 1)] * 3
    assert list(states[0]) == ["first", "stages"]
    for step, state in enumerate(states[:3]):
        assert state["stages"].dtype == x.dtype
        np.testing.assert_array_equal(state["stages"][step].view("u1"), x[16 * step :][:16].view("u1"))


def test_what_a_callback_raises_ends_the_simulation():
    def stop(state):
        raise LookupError(state.cta)

    with pytest.raises(LookupError, match="0"):
        copier(48, "int8").simulate(np.zeros((48, 48), "int8"), breakpoints={line_of("consumer.wait()"): stop})


@pytest.mark.parametrize(
    ("breakpoints", "message"),
    [
        (
            {line_of("consumer.advance()"): print},
            rf"nearest lines with one are \[.*{line_of('consumer.release()')[-3:]}\]",
        ),
        ({"values.py:1": print}, "lines are in .*test_seeing_values.py"),
        ({42: print}, "a place like"),
        ({"a.py:1": None}, "to a function"),
        (["a.py:1"], "must map places to functions"),
    ],
)
def test_a_breakpoint_that_could_never_stop_is_refused(breakpoints, message):
    with pytest.raises(InvalidArgumentError, match=message):
        copier(48, "int8").simulate(np.zeros((48, 48), "int8"), breakpoints=breakpoints)


def test_reports_name_the_pieces_and_keep_the_state():
    kernel, x = copier(96, "float32"), integers((48, 96), "float32")
    with (
        edited_ptx(
            lambda ptx: ptx.replace("mbarrier.arrive.expect_tx", "mbarrier.expect_tx").replace(" _, [", " [", 3)
        ),
        pytest.raises(sim.DeadlockError, match=r"phase 0 of the mbarrier at `pipeline.full\[0\]`") as caught,
    ):
        kernel.simulate(x)
    state = pickle.loads(pickle.dumps(caught.value)).state
    np.testing.assert_array_equal(state["stages"].reshape(x.shape), x)
    with pytest.raises(KeyError, match=r"no 'tiles'.* \['first', 'stages'\]"):
        state["tiles"]
    with pytest.raises(InvalidArgumentError, match="has not allocated tensor memory"):
        state.tensor_memory()


def test_a_report_gives_the_element_of_a_tile():
    @T.prim_func
    def kernel(X: T.Buffer((1,), "uint32")):
        cta = T.nvgpu.Cta(32)
        tiles = T.nvgpu.Tiles(cta, 2, (16, 128), "float16")
        with cta.launch(1):
            X[0] = T.nvvm.load_value(tiles[1].address_of(11, 90), dtype="uint32", space=NVVMMemorySpace.Shared)

    with pytest.raises(sim.UninitializedReadError, match=r"row 11, column 90 of `tiles\[1\]`") as caught:
        tirx_cuda.compile(kernel, H100).simulate(np.zeros(1, "uint32"))
    assert np.isnan(caught.value.state["tiles"]).all()


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_tensor_memory_and_the_tiles_of_a_template(dtype):
    """B is stored [K, N], which for float32 has a swizzle of its own."""
    a, b, states = integers((128, 32), dtype), integers((32, 64), dtype, 1), []
    problem = Gemm(m=128, n=64, k=32, dtype=dtype, out_dtype="float32", tf32=dtype == "float32")
    kernel = tirx_cuda.compile(problem, target("b200"), BlackwellConfig(tile_m=128, tile_n=64, stages=2))
    place = line_of("nvvm.tcgen05_dealloc", ROOT / "tirx_cuda/nvgpu/sm100/tmem.py")
    kernel.simulate(a, b, blank((128, 64), "float32"), breakpoints={place: states.append})
    (state,) = states
    np.testing.assert_array_equal(state.tensor_memory()[:, :64], product(a, b))
    np.testing.assert_array_equal(state["stages.a.tiles"][0, :, :32], a)
    np.testing.assert_array_equal(state["stages.weights[0].tiles"][0, :32], b)


def test_a_watched_fragment_costs_no_instruction():
    def counting(watches):
        @T.prim_func
        def kernel(X: T.Buffer((1,), "int32")):
            cta = T.nvgpu.Cta(128)
            with cta.launch(1):
                values = T.nvgpu.Accumulator(cta, 128, 16, "int32").result().like("int32")
                for block, group, half, pair in T.grid(2, 2, 2, 2):
                    values.set((block, group, half, pair), values.row(block, half) * 100 + values.column(group) + pair)
                if watches and cta.warp > 1:
                    values.watch("places")
                cta.sync()
                X[0] = 1

        return tirx_cuda.compile(kernel, H100)

    kernel, states = counting(True), []
    kernel.simulate(np.zeros(1, "int32"), breakpoints={line_of("X[0] = 1"): states.append})
    rows = np.r_[32:48, 96:112]
    np.testing.assert_array_equal(states[0].of_warp(2)["places"], rows[:, None] * 100 + np.arange(16))
    with pytest.raises(KeyError, match="Only warps 2, 3 have watched it"):
        states[0].of_warp(0)["places"]
    assert "IMAD" not in kernel.sass


@pytest.mark.parametrize(("swizzle", "name"), [(0, "no swizzle"), (1, "a swizzle of 32"), (2, "a swizzle of 64")])
def test_a_swizzle_that_differs_from_the_descriptor(swizzle, name):
    def multiply(swizzle, width):
        x = sim.TensorMap(
            np.ones((256, 64), "float16"), dtype="float16", dims=(64, 256), strides=(128,), box=(width, 4096 // width),
            swizzle=swizzle,
        )  # fmt: skip
        run_ptx(
            f"""setp.eq.u32 %p0, %t, 0; @%p0 mbarrier.init.shared.b64 [%s+8192], 1; bar.sync 0;
            @%p0 mbarrier.arrive.expect_tx.shared.b64 _, [%s+8192], 8192;
            @%p0 cp.async.bulk.tensor.2d.shared::cta.global.mbarrier::complete_tx::bytes
            [%s], [%a0, {{0, 0}}], [%s+8192];
            {wait_for("[%s+8192]")} shr.u32 %r1, %s, 4; mov.b64 %d1, {{%r1, 0x40000040}}; wgmma.fence.sync.aligned;
            wgmma.mma_async.sync.aligned.m64n8k16.f16.f16.f16 {{%r2, %r3}}, %d1, %d1, 0, 1, 1, 0, 0;
            wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;""",
            x,
            block=128,
        )

    multiply(3, 64)
    with pytest.raises(sim.LayoutError, match=f"with a swizzle of 128 bytes, but TMA wrote it with {name}") as caught:
        multiply(swizzle, 8 << swizzle if swizzle else 64)
    assert "`wgmma.mma_async" in str(caught.value)
    assert "cp.async.bulk.tensor" in str(caught.value)


def test_a_breakpoint_may_lie_in_another_kernel_of_the_function():
    kernel = tirx_cuda.compile(Gemm(m=None, n=1024, k=4096, dtype="float16", b_layout="nk"), H100)
    assert isinstance(kernel.variants[-1].config, HopperConfig)
    place, states = line_of("self.stores.store((", ROOT / "schedules/gemm/reductions/whole_k.py"), []
    arrays = np.zeros((1, 4096), "float16"), np.zeros((1024, 4096), "float16"), np.zeros((1, 1024), "float16")
    (ran,) = kernel.simulate(*arrays, clusters=[0], breakpoints={place: states.append})
    assert (isinstance(ran.config, HopperConfig), states) == (False, [])
