"""The ops inside TensorIR: through schedule primitives, and as a tensor intrinsic."""

import numpy as np
import pytest
import tvm
import tvm_ffi
from tvm.script import tirx as T

import tirx_cuda
from tirx_cuda.enums.nvvm import CacheEvictionPriority
from tirx_cuda.errors import TargetError


@T.prim_func(s_tir=True)
def swap_bytes(a: T.Buffer((256,), "uint32"), c: T.Buffer((256,), "uint32")):
    b = T.sblock_alloc_buffer((256,), "uint32")
    for i in range(256):
        with T.sblock("swap"):
            vi = T.axis.remap("S", [i])
            b[vi] = T.nvvm.prmt(a[vi], 0, 0x0123)
    for i in range(256):
        with T.sblock("mask"):
            vi = T.axis.remap("S", [i])
            c[vi] = T.nvvm.lop3(b[vi], a[vi], 0xFFFF, table=(0xF0 ^ 0xCC) & 0xAA)


@T.prim_func(s_tir=True)
def copy_four(source: T.handle, destination: T.handle):
    a = T.match_buffer(source, (4,), "uint32", offset_factor=4)
    b = T.match_buffer(destination, (4,), "uint32", scope="local", offset_factor=4)
    with T.sblock("root"):
        T.reads(a[0:4])
        T.writes(b[0:4])
        for i in range(4):
            with T.sblock("copy"):
                vi = T.axis.remap("S", [i])
                b[vi] = a[vi]


@T.prim_func(s_tir=True)
def load_four(source: T.handle, destination: T.handle):
    a = T.match_buffer(source, (4,), "uint32", offset_factor=4)
    b = T.match_buffer(destination, (4,), "uint32", scope="local", offset_factor=4)
    with T.sblock("root"):
        T.reads(a[0:4])
        T.writes(b[0:4])
        T.nvvm.load(b, T.address_of(a[0]), noncoherent=True, eviction=CacheEvictionPriority.NoAllocate)


def scheduled():
    tvm.s_tir.TensorIntrin.register("tests.load_four", copy_four, load_four, override=True)
    schedule = tvm.s_tir.Schedule(swap_bytes)
    schedule.compute_inline("swap")
    cta, thread, _ = schedule.split(*schedule.get_loops("mask"), [2, 32, 4])
    schedule.bind(cta, "blockIdx.x")
    schedule.bind(thread, "threadIdx.x")
    staged = schedule.cache_read("mask", 0, "local")
    schedule.compute_at(staged, thread)
    schedule.tensorize(schedule.get_loops(staged)[-1], "tests.load_four")
    return schedule.mod["main"]


def test_a_scheduled_and_tensorized_function_is_right():
    kernel = tirx_cuda.compile(scheduled(), "tirx_cuda/h100")
    assert "ld.global.nc.L1::no_allocate.v4.b32" in kernel.ptx
    a, c = np.random.default_rng(0).integers(0, 2**32, 256).astype("uint32"), np.zeros(256, "uint32")
    kernel.simulate(a, c)
    np.testing.assert_array_equal(c, (a.byteswap() ^ a) & 0xFFFF)


def test_a_scheduled_function_prints_and_parses_back():
    func = scheduled()
    assert tvm_ffi.get_first_structural_mismatch(tvm.script.from_source(func.script()), func) is None


def test_the_target_is_checked_inside_blocks():
    @T.prim_func(s_tir=True)
    def elect(out: T.Buffer((32,), "int32")):
        for i in T.thread_binding(32, "threadIdx.x"):
            with T.sblock("elect"):
                vi = T.axis.remap("S", [i])
                out[vi] = T.int32(T.nvvm.elect_sync())

    with pytest.raises(
        TargetError, match=r"elect_sync \(elect.sync\) does not exist on sm_80. It needs sm_90 or later"
    ):
        tvm.tirx.build(elect, "tirx_cuda/a100")
