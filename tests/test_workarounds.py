"""Each of these fails when its workaround is no longer needed."""

import inspect

import numpy as np
import pytest
import tvm
from support import simulated_gpu
from tvm import te, topi
from tvm.s_tir import dlight
from tvm.script import tirx as T

import tirx_cuda
from tirx_cuda.nvgpu.statements import variable
from tirx_cuda.workarounds import Piece, is_row_major, keep_predicates_of_reductions


def holding(decorate):
    @decorate
    class Counter:
        def __init__(self):
            self.value = variable(variable(0) + 1)

    @T.prim_func
    def kernel():
        counter = Counter()
        T.evaluate(counter.value)

    return kernel


def test_the_public_meta_class_still_refuses_a_piece():
    assert isinstance(holding(lambda kind: type("Counter", (kind, Piece), {})), tvm.tirx.PrimFunc)
    with pytest.raises(tvm.error.DiagnosticError, match="meta_class"):
        holding(T.meta_class)


def test_tvmscript_still_inspects_the_whole_stack(monkeypatch):
    calls, stack = [], inspect.stack
    monkeypatch.setattr(inspect, "stack", lambda *args, **options: calls.append(args) or stack(*args, **options)[1:])

    @T.prim_func
    def kernel():
        T.evaluate(0)

    assert calls


def test_tvm_still_drops_the_only_predicate_of_a_reduction():
    x, k = te.placeholder((24, 32), "float32"), te.reduce_axis((0, 32))
    schedule = tvm.s_tir.Schedule(te.create_prim_func([x, te.compute((24,), lambda i: te.sum(x[i, k], k), "sums")]))
    rows, columns = schedule.get_loops(schedule.get_sblock("sums"))
    for loop, tag in zip(
        [*schedule.split(rows, [None, 16]), columns], ("blockIdx.x", "threadIdx.y", "threadIdx.x"), strict=True
    ):
        schedule.bind(loop, tag)

    def guards(func):
        return (
            tvm.s_tir.transform.LowerCrossThreadReduction()(tvm.IRModule({"main": func}))
            .script()
            .rpartition("T.sblock(")[2]
        )

    assert "< 24" not in guards(schedule.mod["main"])
    assert "< 24" in guards(keep_predicates_of_reductions(schedule.mod["main"]))
    out = np.empty(24, "float32")
    tirx_cuda.compile(schedule.mod["main"], "tirx_cuda/h100").simulate(np.ones((24, 32), "float32"), out)
    assert (out == 32).all()


@pytest.mark.parametrize("tail", [topi.add, topi.maximum])
def test_dlight_still_miscounts_a_reduction_over_one_element(tail):
    x, bias = te.placeholder((2, 1), "float32"), te.placeholder((1,), "float32")
    func = te.create_prim_func([x, bias, tail(topi.sum(x, 1), bias)])
    with tvm.target.Target({"kind": "cuda", "arch": "sm_90"}):
        stock = dlight.ApplyDefaultSchedule(dlight.gpu.Fallback())(tvm.IRModule({"main": func}))["main"]

    def result(func):
        out = np.empty(2, "float32")
        tirx_cuda.compile(func, "tirx_cuda/h100").simulate(np.float32([[1], [4]]), np.float32([2]), out)
        return out.tolist()

    expected = [3, 6] if tail is topi.add else [2, 4]
    assert result(func) == expected
    assert result(stock) != expected


def test_tvm_still_launches_a_cta_for_an_empty_grid():
    code = """
import numpy as np, tvm
from support.simulated_gpu import Recorder
from tirx_cuda.backend import pipeline
x, driver = tvm.te.placeholder((tvm.tirx.Var("rows", "int64"), 1024)), Recorder(simulate=False)
cdf = tvm.te.compute(x.shape, lambda i, j: tvm.tirx.call_pure_extern("float32", "normcdff", x(i, j)))
func = tvm.te.create_prim_func([x, cdf])  # no row kernel takes it
for pipeline.skip_empty_grids in (pipeline.skip_empty_grids, lambda host: host):
    tvm.compile(func, "tirx_cuda/h100")(*(tvm.runtime.empty((0, 1024), "float32", tvm.cuda()) for _ in "xy"))
    print(len(driver.launches))
driver.close()
"""
    assert simulated_gpu.run_python(code, env=simulated_gpu.environment()).split() == ["0", "1"]


def test_tvm_still_narrows_the_int64_operands_of_an_op(monkeypatch):
    def stored(value):
        @T.prim_func
        def kernel(Out: T.Buffer((2,), "int64")):
            cta = T.nvgpu.Cta(32)
            with cta.launch(1):
                if cta.thread == 7:
                    T.nvvm.store(Out.ptr_to([0]), value)
                    T.nvvm.store(Out.ptr_to([1]), [T.Cast("int64", cta.thread)])

        out = np.full(2, 1 << 40)
        tirx_cuda.compile(kernel, "tirx_cuda/h100").simulate(out)
        return out.tolist()

    assert stored(-5) == [-5, 7]
    monkeypatch.setattr("tirx_cuda.backend.pipeline.keep_int64_operands", lambda func: func)
    assert stored(6) == [6 + (1 << 40), 7 + (1 << 40)]


def test_tvm_does_not_see_that_a_layout_of_three_symbolic_sizes_is_trivial():
    shape = (tvm.tirx.const(7, "int64"), *(tvm.tirx.Var(name, "int64") for name in ("n1", "n2", "n3")))
    buffer = tvm.tirx.decl_buffer(shape)
    assert not buffer.ty.layout.is_trivial()
    assert is_row_major(buffer)
