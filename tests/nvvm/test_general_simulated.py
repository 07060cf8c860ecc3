"""Kernels of the general ops, compiled and run in the simulator, against NumPy."""

import re
import runpy
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from tvm.script import tirx as T

import tirx_cuda
from tirx_cuda.enums.llvm import AtomicBinOp, AtomicOrdering
from tirx_cuda.enums.nvvm import (
    BarrierReduction,
    DotAccumulateType,
    MatchSyncKind,
    MMALayout,
    MMATypes,
    NVVMMemorySpace,
    ProxyKind,
    ReduxKind,
    ShflKind,
    VoteSyncKind,
)

LANES = np.arange(32)


def run(func, *arrays):
    tirx_cuda.compile(func, "tirx_cuda/h100").simulate(*arrays)


# LLVM's definitions, of the old value and the operand.
ATOMICS = {
    AtomicBinOp.xchg: lambda old, x: x,
    AtomicBinOp.add: np.add,
    AtomicBinOp.sub: np.subtract,
    AtomicBinOp._and: np.bitwise_and,
    AtomicBinOp._or: np.bitwise_or,
    AtomicBinOp._xor: np.bitwise_xor,
    AtomicBinOp.nand: lambda old, x: ~(old & x),
    AtomicBinOp.max: np.maximum,
    AtomicBinOp.min: np.minimum,
    AtomicBinOp.umax: np.maximum,
    AtomicBinOp.umin: np.minimum,
    AtomicBinOp.uinc_wrap: lambda old, x: np.where(old >= x, 0, old + 1),
    AtomicBinOp.udec_wrap: lambda old, x: np.where((old == 0) | (old > x), x, old - 1),
    AtomicBinOp.usub_cond: lambda old, x: np.where(old >= x, old - x, old),
    AtomicBinOp.usub_sat: lambda old, x: np.where(old >= x, old - x, 0),
    AtomicBinOp.fadd: np.add,
    AtomicBinOp.fsub: np.subtract,
    AtomicBinOp.fmax: np.fmax,
    AtomicBinOp.fmin: np.fmin,
    AtomicBinOp.fmaximum: np.maximum,
    AtomicBinOp.fminimum: np.minimum,
}


def kinds_for(dtype):
    if dtype.startswith("float"):
        return [kind for kind in AtomicBinOp if kind.name.startswith("f")]
    foreign = {"uint32": ("f", "m"), "uint64": ("f", "m", "uinc", "udec")}.get(dtype, ("f", "u"))
    return [kind for kind in AtomicBinOp if not kind.name.startswith(foreign)]


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64", "uint64", "float16", "float32", "float64"])
def test_atomics_do_what_llvm_defines(dtype):
    kinds = kinds_for(dtype)

    def update_each(memory, operands, seen, lane):
        for row, kind in enumerate(kinds):
            T.buffer_store(seen, T.nvvm.atomic(memory.ptr_to([row, lane]), operands[lane], kind=kind), [row, lane])

    @T.prim_func
    def main(
        memory: T.Buffer((len(kinds), 32), dtype),
        operands: T.Buffer((32,), dtype),
        seen: T.Buffer((len(kinds), 32), dtype),
    ):
        T.device_entry()
        _cta = T.cta_id([1])
        lane = T.thread_id([32])
        update_each(memory, operands, seen, lane)

    if dtype.startswith("float"):
        edges = np.array([np.nan, -np.inf, -2.5, 0.25, 7], dtype)
    else:
        edges = np.array([0, 1, 5, np.iinfo(dtype).max, np.iinfo(dtype).min + 3], dtype)
    old, operands = edges[LANES % 5], edges[LANES // 5 % 5]
    memory, seen = np.tile(old, (len(kinds), 1)), np.zeros((len(kinds), 32), dtype)
    run(main, memory, operands, seen)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(memory, np.array([ATOMICS[kind](old, operands) for kind in kinds], dtype))
    np.testing.assert_array_equal(seen, np.tile(old, (len(kinds), 1)))


def test_contended_atomics_lose_no_update():
    @T.prim_func
    def main(
        counts: T.Buffer((2,), "uint64"), greatest: T.Buffer((2,), "float32"), tickets: T.Buffer((128,), "uint64")
    ):
        T.device_entry()
        cta = T.cta_id([2])
        thread = T.thread_id([64])
        # The Python numbers take the 64 bits of what the pointers point to.
        tickets[cta * 64 + thread] = T.nvvm.atomic(counts.ptr_to([0]), 1, kind=AtomicBinOp.add)
        T.nvvm.atomic(counts.ptr_to([1]), 3, kind=AtomicBinOp.usub_sat, ordering=AtomicOrdering.seq_cst)
        T.nvvm.atomic(greatest.ptr_to([0]), T.float32(thread * 37 % 64 + cta), kind=AtomicBinOp.fmax)
        T.nvvm.atomic_reduce(greatest.ptr_to([1]), 1, kind=AtomicBinOp.fadd)

    start = (1 << 32) - 5
    counts, greatest, tickets = np.array([start, 1000], "uint64"), np.zeros(2, "float32"), np.zeros(128, "uint64")
    run(main, counts, greatest, tickets)
    assert counts.tolist() == [start + 128, 1000 - 3 * 128]
    assert greatest.tolist() == [64, 128]
    assert sorted(tickets) == list(range(start, start + 128))


def test_warp_exchanges_and_bit_operations():
    signed, unsigned = DotAccumulateType.SIGNED, DotAccumulateType.UNSIGNED

    @T.prim_func
    def main(values: T.Buffer((32,), "int32"), out: T.Buffer((14, 32), "int64")):
        T.device_entry()
        _cta = T.cta_id([1])
        lane = T.thread_id([32])
        in_range = T.local_scalar("bool")
        x = values[lane]
        out[0, lane] = T.nvvm.shfl_sync(x, 3, kind=ShflKind.idx, width=8)
        out[1, lane] = T.nvvm.shfl_sync(x, 2, in_range=in_range, kind=ShflKind.up, width=16)
        out[2, lane] = T.int64(in_range)
        out[3, lane] = T.nvvm.shfl_sync(x, 2, kind=ShflKind.down, width=4)
        out[4, lane] = T.nvvm.shfl_sync(x, 5, kind=ShflKind.bfly)
        out[5, lane] = T.nvvm.vote_sync(x > 0, kind=VoteSyncKind.ballot)
        out[6, lane] = T.nvvm.match_sync(x & 3, kind=MatchSyncKind.any)
        out[7, lane] = T.nvvm.redux_sync(x, kind=ReduxKind.MIN)
        out[8, lane] = T.nvvm.redux_sync(T.uint32(x), kind=ReduxKind.UMIN)
        out[9, lane] = T.nvvm.barrier_reduce(1, x > 0, 32, kind=BarrierReduction.POPC)
        out[10, lane] = T.nvvm.prmt(x, 0, 0x0123)
        out[11, lane] = T.nvvm.lop3(x, 0x0F0F0F0F, 0x64006400, table=(0xF0 & 0xCC) | 0xAA)
        out[12, lane] = T.nvvm.dot_accumulate_4way(x, 0xFF010203, 7, a_type=signed, b_type=unsigned)
        out[13, lane] = T.nvvm.special_register(name="lanemask_lt")

    x, out = np.random.default_rng(0).integers(-(2**31), 2**31, 32).astype("int32"), np.zeros((14, 32), "int64")
    run(main, x, out)
    expected = [
        x[LANES // 8 * 8 + 3],
        x[np.where(LANES % 16 >= 2, LANES - 2, LANES)],
        LANES % 16 >= 2,
        x[np.where(LANES % 4 < 2, LANES + 2, LANES)],
        x[LANES ^ 5],
        (x > 0) @ (1 << LANES),
        (x[:, None] & 3 == x & 3) @ (1 << LANES),
        x.min(),
        x.view("uint32").min(),
        (x > 0).sum(),
        x.view("uint32").byteswap(),
        x & 0x0F0F0F0F | 0x64006400,
        x.view("int8").reshape(32, 4) @ [3, 2, 1, 255] + 7,
        (1 << LANES) - 1,
    ]
    np.testing.assert_array_equal(out, np.broadcast_arrays(*expected))


def test_copies_loads_and_stores_move_the_right_bytes():
    @T.prim_func
    def main(source: T.Buffer((32, 8), "float16"), out: T.Buffer((32, 8), "float16"), small: T.Buffer((32, 4), "int8")):
        T.device_entry()
        _cta = T.cta_id([1])
        lane = T.thread_id([32])
        staged = T.alloc_buffer((32, 8), "float16", scope="shared")
        halves = T.alloc_buffer((2, 4), "float16", scope="local")
        octets = T.alloc_buffer((4,), "int8", scope="local")
        T.nvvm.cp_async(staged.ptr_to([lane, 0]), source.ptr_to([lane, 0]), lane % 9 * 2)
        T.nvvm.cp_async_commit_group()
        T.nvvm.cp_async_wait_group(pending=0)
        T.nvvm.warp_sync()
        for part in T.unroll(2):
            T.nvvm.load(halves[part, 0:4], staged.ptr_to([31 - lane, 4 * part]), space=NVVMMemorySpace.Shared)
            T.nvvm.store(out.ptr_to([lane, 4 * part]), halves[part, 0:4])
        T.nvvm.load(octets, small.ptr_to([lane, 0]))
        T.nvvm.store(small.ptr_to([lane, 0]), [octets[3], octets[2], octets[1], -1])

    source, out = np.arange(1, 257).astype("float16").reshape(32, 8), np.full((32, 8), np.nan, "float16")
    before = np.arange(-64, 64, dtype="int8").reshape(32, 4)
    small = before.copy()
    run(main, source, out, small)
    np.testing.assert_array_equal(out, np.where(np.arange(8) < LANES[:, None] % 9, source, 0)[::-1])
    np.testing.assert_array_equal(small, np.column_stack([before[:, :0:-1], np.full(32, -1)]))


def test_bulk_copy_ldmatrix_and_mma_sync_multiply():
    @T.prim_func
    def main(a: T.Buffer((16, 16), "bfloat16"), b: T.Buffer((16, 8), "bfloat16"), c: T.Buffer((16, 8), "float32")):
        T.device_entry()
        _cta = T.cta_id([1])
        lane = T.thread_id([32])
        a_tile = T.alloc_buffer((16, 16), "bfloat16", scope="shared")
        b_tile = T.alloc_buffer((16, 8), "bfloat16", scope="shared")
        full = T.alloc_buffer((2,), "uint64", scope="shared")
        a_part = T.alloc_buffer((4,), "uint32", scope="local")
        b_part = T.alloc_buffer((2,), "uint32", scope="local")
        sums = T.alloc_buffer((4,), "float32", scope="local")
        if lane == 0:
            T.nvvm.mbarrier_init(full.data, 1)
            T.nvvm.fence_proxy(kind=ProxyKind.async_)
            T.nvvm.mbarrier_arrive_expect_tx(full.data, 768)
            T.nvvm.bulk_load(a_tile.data, a.data, 512, full.data)
            T.nvvm.bulk_load(b_tile.data, b.data, 256, full.data)
        T.nvvm.barrier(0)
        T.nvvm.mbarrier_wait_parity(full.data, 0)
        T.nvvm.ldmatrix(a_part, a_tile.ptr_to([lane % 16, lane // 16 * 8]))
        T.nvvm.ldmatrix(b_part, b_tile.ptr_to([lane % 16, 0]), layout=MMALayout.col)
        T.nvvm.mma_sync(sums, a_part, b_part, [1.0] * 4, shape="m16n8k16", a_type=MMATypes.bf16)
        T.nvvm.mma_sync(sums, a_part, b_part, sums, shape="m16n8k16", a_type=MMATypes.bf16)
        for half in T.unroll(2):
            T.nvvm.store(c.ptr_to([lane // 4 + 8 * half, lane % 4 * 2]), sums[2 * half : 2 * half + 2])

    random = np.random.default_rng(0)
    a, b = random.integers(-8, 8, (16, 16)), random.integers(-8, 8, (16, 8))
    c = np.full((16, 8), np.nan, "float32")
    run(main, a.astype(ml_dtypes.bfloat16), b.astype(ml_dtypes.bfloat16), c)
    np.testing.assert_array_equal(c, 2 * a @ b + 1)


def test_the_example_in_the_manual_runs(tmp_path):
    (example,) = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/ops.md").read_text(), re.DOTALL)
    (tmp_path / "example.py").write_text(example)
    assert runpy.run_path(str(tmp_path / "example.py"))["out"][0] == sum(range(512))
