"""What an op takes as an operand, and what it refuses."""

import re

import numpy as np
import pytest
import tvm
import tvm_ffi
from support.variants import refusals
from tvm.script import tirx as T

import tirx_cuda
from tirx_cuda.enums import intrinsics
from tirx_cuda.enums.llvm import AtomicBinOp, AtomicOrdering
from tirx_cuda.enums.nvvm import (
    CacheEvictionPriority,
    CTAGroupKind,
    LdStMatrixEltType,
    LoadCacheModifierKind,
    MemScopeKind,
    MMAIntOverflow,
    MMALayout,
    MMATypes,
    NVVMMemorySpace,
    ReduxKind,
    SetMaxRegisterAction,
    SharedSpace,
    ShflKind,
    TMALoadMode,
    TMAReduxKind,
    TMAStoreMode,
    WGMMATypes,
)
from tirx_cuda.errors import InvalidArgumentError, TargetError
from tirx_cuda.nvvm.verify import verify

nvvm = T.nvvm


def buffer(count, dtype="uint32", scope="local"):
    return tvm.tirx.decl_buffer(count if isinstance(count, tuple) else (count,), dtype, scope=scope)


X, WIDE = tvm.tirx.Var("x", "int32"), tvm.tirx.Var("wide", "uint64")
SHARED, GLOBAL = buffer(64, scope="shared").data, buffer(64, scope="global").data
F32, F16 = buffer(4, "float32"), {"shape": "m16n8k16", "a_type": MMATypes.f16}


def test_a_list_may_be_a_buffer_a_slice_or_one_value():
    tile = buffer((2, 4))
    for given, listed in (
        (tile[1, 0:4], [tile[1, column] for column in range(4)]),
        (tile[0:2, X : X + 2], [tile[row, X + column] for row in range(2) for column in range(2)]),
        (tile, [tile[row, column] for row in range(2) for column in range(4)]),
        (tile[0, 1], [tile[0, 1]]),
    ):
        assert tvm_ffi.structural_equal(nvvm.load(given, GLOBAL), nvvm.load(listed, GLOBAL))


def test_a_python_number_takes_the_type_beside_it():
    def stored(address, values):
        return [str(value.ty.dtype) for value in nvvm.store(address, values).args[1].fields]

    assert stored(buffer(4, "float16", "global").data, [0, 1.5]) == ["float16"] * 2
    assert stored(buffer(4, "int64", "global").data, np.int32(1)) == ["int64"]
    assert stored(GLOBAL, [0, F32[0]]) == ["float32"] * 2
    assert stored(WIDE, 1) == stored(tvm.tirx.Var("untyped", "handle"), 1) == ["int32"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nvvm.barrier(), "T.nvvm.barrier: missing a required argument: 'id'. Its parameters are id, threads"),
        (lambda: nvvm.barrier(16), "id is 16, but it must be from 0 to 15"),
        (lambda: nvvm.barrier(0, 48), "threads is 48, but it must be a multiple of 32"),
        (lambda: nvvm.barrier(1 << 32), "id is 4294967296, which does not fit int32 or uint32"),
        (lambda: nvvm.barrier(WIDE), "id must be a 32-bit integer, but its type is uint64"),
        (lambda: nvvm.barrier(None), "id must be a 32-bit integer, but it is None"),
        (lambda: nvvm.barrier("0; trap"), "id must be a 32-bit integer, but it is '0; trap'"),
        (lambda: nvvm.barrier(0, aligned=1), "aligned is 1, but it must be bool"),
        (lambda: nvvm.cp_async_wait_group(pending=X), "pending is x, but it must be int"),
        (lambda: nvvm.cp_async_wait_group("pending=0; trap"), "pending is 0; trap, but it must be int"),
        (lambda: nvvm.mbarrier_init(SHARED, 0), "count is 0, but it must be from 1 to 1048575"),
        (lambda: nvvm.mbarrier_init(GLOBAL, 1), "barrier points into a buffer in global memory, but it must point"),
        (lambda: nvvm.mbarrier_init(buffer(2, scope="shared"), 1), "but it is a buffer. Index it"),
        (lambda: nvvm.mbarrier_wait_parity(SHARED, 2), "parity is 2"),
        (lambda: nvvm.mbarrier_test_wait(SHARED), "the phase is missing"),
        (lambda: nvvm.cp_async(SHARED, SHARED), "source points into a buffer in shared memory"),
        (lambda: nvvm.cp_async(SHARED, GLOBAL, 9, size=8), "source_size is 9, but it must be from 0 to 8"),
        (lambda: nvvm.bulk_load(SHARED, GLOBAL, 24, SHARED), "size is 24, but it must be a multiple of 16"),
        (lambda: nvvm.tma_load(SHARED, WIDE, [0], SHARED, 0), "multicast is 0"),
        (lambda: nvvm.tma_load(SHARED, WIDE, [], SHARED), "must be a list of 32-bit integers, but it is empty"),
        (lambda: nvvm.load(F32, SHARED), "address points into a buffer in shared memory, but it must point to global"),
        (lambda: nvvm.load(F32, T.uint32(0)), "the type of address is uint32, but in global memory"),
        (lambda: nvvm.load([X], GLOBAL), "registers is written, so it must be a local scalar or an element"),
        (lambda: nvvm.load(F32[0:X], GLOBAL), "a list of registers has a constant length"),
        (lambda: nvvm.load(buffer(1 << 30), GLOBAL), "constant length of at most 255"),
        (lambda: nvvm.store(GLOBAL, [X, WIDE]), "must have one type, but it mixes int32, uint64"),
        (lambda: nvvm.store(GLOBAL, X > 0), "the type of registers is bool"),
        (lambda: nvvm.store(GLOBAL, buffer(1, "float32x4")), "the type of registers is float32x4"),
        (lambda: nvvm.wgmma_fence(buffer(2, "float32x4")), "a register holds at most 64 bits"),
        (lambda: nvvm.wgmma(F32, SHARED, WIDE, a_type=WGMMATypes.f16), "it must be [a descriptor]"),
        (lambda: nvvm.store(GLOBAL, 0.5), "0.5, which does not fit uint32"),
        (lambda: nvvm.shfl_sync(WIDE, 0, kind=ShflKind.idx), "the type of value is uint64"),
        (lambda: nvvm.shfl_sync(X, 0, kind="idx"), "kind must be a member of enums.nvvm.ShflKind, not 'idx'"),
        (lambda: nvvm.redux_sync(X, kind=ReduxKind.UMAX), "the type of value is int32, but with kind umax"),
        (lambda: nvvm.atomic(GLOBAL, X, kind=AtomicBinOp.umin), "the type of value is int32, but with kind umin"),
        (lambda: nvvm.mma_sync(F32, buffer(4, "float32"), buffer(2), F32, **F16), "the type of a is float32"),
        (lambda: nvvm.tma_load(SHARED, WIDE, [0], SHARED, cta_group=CTAGroupKind.CTA_2), "CTAGroupKind.CG_2"),
        (lambda: nvvm.tma_reduce(WIDE, [0], SHARED, kind=intrinsics.TMAReductionOp.MAX), "Pass nvvm.TMAReduxKind.MAX"),
        (lambda: nvvm.bulk_reduce(WIDE, SHARED, 16, kind=TMAReduxKind.OR, dtype="int32"), "TMAReductionOp.OR"),
    ],
)  # fmt: skip
def test_an_error_names_the_value_and_the_rule(call, message):
    with pytest.raises(InvalidArgumentError, match=re.escape(message)):
        call()


def words(count):
    return "{" + ", ".join(f"%b32_{index}" for index in range(count)) + "}"


_TMA = "cp.async.bulk.tensor.{}.global{}.mbarrier::complete_tx::bytes{} [%b32_0], [%b64_0, {}], [%b32_1]{};"
_MMA = "mma.sync.aligned.{} {}, {}, {}, {};"
_CLUSTER, _CTA = SharedSpace.shared_cluster, SharedSpace.shared_cta
# A call that breaks one rule, the argument that its error names, and the PTX that it would stand for.
ILLEGAL = [
    (lambda: nvvm.load(buffer(3), GLOBAL), "number of registers", f"ld.global.v3.b32 {words(3)}, [%b64_0];"),
    (lambda: nvvm.load(buffer(8), SHARED, space=NVVMMemorySpace.Shared), "number of registers",
     f"ld.shared.v8.b32 {words(8)}, [%b32_9];"),
    (lambda: nvvm.load(F32[0], GLOBAL, ordering=AtomicOrdering.release), "ordering",
     "ld.release.gpu.global.b32 %f0, [%b64_0];"),
    (lambda: nvvm.load(F32[0], GLOBAL, ordering=AtomicOrdering.acquire, cache=LoadCacheModifierKind.CG), "cache",
     "ld.acquire.gpu.global.cg.b32 %f0, [%b64_0];"),
    (lambda: nvvm.load(F32[0], GLOBAL, cache=LoadCacheModifierKind.CG, eviction=CacheEvictionPriority.EvictLast),
     "cache", "ld.global.cg.L1::evict_last.b32 %f0, [%b64_0];"),
    (lambda: nvvm.load(F32[0], GLOBAL, cache=LoadCacheModifierKind.CV, noncoherent=True), "cache",
     "ld.global.cv.nc.b32 %f0, [%b64_0];"),
    (lambda: nvvm.load(F32[0], SHARED, WIDE, space=NVVMMemorySpace.Shared), "cache_policy",
     "ld.shared.L2::cache_hint.b32 %f0, [%b32_0], %b64_0;"),
    (lambda: nvvm.store(WIDE, X, space=NVVMMemorySpace.Constant), "space", "st.const.b32 [%b64_0], %b32_0;"),
    (lambda: nvvm.cp_async(SHARED, GLOBAL, size=8, cache=LoadCacheModifierKind.CG), "cache",
     "cp.async.cg.shared.global [%b32_0], [%b64_0], 8;"),
    (lambda: nvvm.atomic(GLOBAL, WIDE, kind=AtomicBinOp.uinc_wrap), "type of value",
     "atom.global.inc.u64 %b64_1, [%b64_0], %b64_2;"),
    (lambda: nvvm.atomic_reduce(GLOBAL, X, kind=AtomicBinOp.add, ordering=AtomicOrdering.acquire), "ordering",
     "red.acquire.gpu.global.add.s32 [%b64_0], %b32_0;"),
    (lambda: nvvm.atomic_reduce(GLOBAL, F32, kind=AtomicBinOp.fmax), "kind",
     "red.global.max.v4.f32 [%b64_0], {%f0, %f1, %f2, %f3};"),
    (lambda: nvvm.mbarrier_arrive(SHARED, scope=MemScopeKind.GPU), "scope",
     "mbarrier.arrive.release.gpu.shared.b64 _, [%b32_0];"),
    (lambda: nvvm.mbarrier_arrive(SHARED, state=buffer(1, "uint64")[0], space=_CLUSTER), "state",
     "mbarrier.arrive.shared::cluster.b64 %b64_0, [%b32_0];"),
    (lambda: nvvm.create_policy(priority=CacheEvictionPriority.NoAllocate), "priority",
     "createpolicy.fractional.L2::no_allocate.b64 %b64_0;"),
    (lambda: nvvm.setmaxnreg(count=100, action=SetMaxRegisterAction.increase), "count",
     "setmaxnreg.inc.sync.aligned.u32 100;"),
    (lambda: nvvm.redux_sync(X, kind=ReduxKind.MAX, nan=True), "nan", "redux.sync.max.NaN.s32 %b32_0, %b32_1, -1;"),
    (lambda: nvvm.ldmatrix(buffer(2), SHARED, element=LdStMatrixEltType.B8), "layout",
     f"ldmatrix.sync.aligned.m16n16.x1.shared.b8 {words(2)}, [%b32_9];"),
    (lambda: nvvm.tma_load(SHARED, WIDE, [0] * 2, SHARED, mode=TMALoadMode.TILE_GATHER4), "coordinates has 2",
     _TMA.format("2d.shared::cluster", ".tile::gather4", "", words(2), "")),
    (lambda: nvvm.tma_load(SHARED, WIDE, [0] * 2, SHARED, 3, space=_CTA), "multicast",
     _TMA.format("2d.shared::cta", "", ".multicast::cluster", words(2), ", %b16_0")),
    (lambda: nvvm.tma_load(SHARED, WIDE, [0] * 4, SHARED, im2col=[0], mode=TMALoadMode.IM2COL), "im2col",
     _TMA.format("4d.shared::cluster", ".im2col", "", words(4), ", {%b16_0}")),
    (lambda: nvvm.tma_store(WIDE, [0] * 2, SHARED, mode=TMAStoreMode.IM2COL), "number of coordinates",
     f"cp.async.bulk.tensor.2d.global.shared::cta.im2col_no_offs.bulk_group [%b64_0, {words(2)}], [%b32_9];"),
    (lambda: nvvm.bulk_reduce(WIDE, SHARED, 16, kind=intrinsics.TMAReductionOp.MAX, dtype="float32"), "dtype",
     "cp.reduce.async.bulk.global.shared::cta.bulk_group.max.f32 [%b64_0], [%b32_0], 16;"),
    (lambda: nvvm.mma_sync(F32, buffer(2), buffer(2), F32, **F16), "a has 2 registers",
     _MMA.format("m16n8k16.row.col.f32.f16.f16.f32", *map(words, (4, 2, 2, 4)))),
    (lambda: nvvm.mma_sync(F32, buffer(4), buffer(2), F32, a_layout=MMALayout.col, **F16), "a_layout",
     _MMA.format("m16n8k16.col.col.f32.f16.f16.f32", *map(words, (4, 4, 2, 4)))),
    (lambda: nvvm.mma_sync(F32, buffer(4), buffer(2), F32, b_type=MMATypes.bf16, **F16), "b_type",
     _MMA.format("m16n8k16.row.col.f32.f16.bf16.f32", *map(words, (4, 4, 2, 4)))),
    (lambda: nvvm.mma_sync(F32, buffer(4), buffer(2), F32, overflow=MMAIntOverflow.satfinite, **F16), "overflow",
     _MMA.format("m16n8k16.row.col.satfinite.f32.f16.f16.f32", *map(words, (4, 4, 2, 4)))),
    (lambda: nvvm.wgmma(buffer(20, "int32"), WIDE, WIDE, a_type=WGMMATypes.s8, d_type=WGMMATypes.s32), "is 40",
     f"wgmma.mma_async.sync.aligned.m64n40k32.s32.s8.s8 {words(20)}, %b64_0, %b64_1, 1;"),
    (lambda: nvvm.wgmma(F32, WIDE, WIDE, a_type=WGMMATypes.e4m3, b_layout=MMALayout.row), "K-major",
     f"wgmma.mma_async.sync.aligned.m64n8k32.f32.e4m3.e4m3 {words(4)}, %b64_0, %b64_1, 1, 1, 1, 0, 1;"),
]  # fmt: skip


@pytest.mark.parametrize(("call", "named", "ptx"), ILLEGAL, ids=[ptx.split()[0] for *_, ptx in ILLEGAL])
def test_we_refuse_a_combination_before_ptxas_does(call, named, ptx, tmp_path):
    with pytest.raises(InvalidArgumentError, match=named):
        call()
    (complaint,) = refusals([[ptx]], "sm_90a" if "wgmma" in ptx else "sm_100a", tmp_path).values()
    assert not re.search("Parsing error|not supported on", complaint)  # so it is the rule that it objects to


def kernel(body):
    """A TIRx kernel around lines of TVMScript."""
    lines = ["T.device_entry()", "cta = T.cta_id([1])", "thread = T.thread_id([32])", *body.splitlines()]
    source = '@T.prim_func\ndef main(a: T.Buffer((64,), "int32")):\n' + "".join(f"    {line}\n" for line in lines)
    return tvm.script.from_source(source.replace("TAKE", 'T.nvvm.atomic(a.data, 1, "kind=AtomicBinOp.add")'))


@pytest.mark.parametrize(
    "body", ["a[1] = TAKE % 3", "a[1] = TAKE - TAKE", "a[TAKE] += 1", "a[1] = T.int32(TAKE == TAKE)"]
)
def test_an_atomic_may_not_stand_where_tvm_could_copy_or_drop_it(body):
    with pytest.raises(InvalidArgumentError, match=r"T\.nvvm\.atomic stands inside a larger expression"):
        tirx_cuda.compile(kernel(body), "tirx_cuda/h100")


def test_an_atomic_alone_runs_once():
    body = "TAKE\nold = TAKE\nbound: T.let = TAKE\na[1 + thread] = old % 3 * 0\nif TAKE == 1000:\n    a[0] = 0"
    a = np.zeros(64, "int32")
    tirx_cuda.compile(kernel(body), "tirx_cuda/h100").simulate(a)
    assert a[0] == 4 * 32


def test_stored_ir_is_checked_when_it_is_built():
    stored = tvm.ir.save_json(kernel("T.nvvm.cp_async_wait_group(pending=3)"))
    with pytest.raises(InvalidArgumentError, match="pending is -1"):
        tirx_cuda.compile(tvm.ir.load_json(stored.replace("pending=3", "pending=-1")), "tirx_cuda/h100")


def test_a_value_that_unrolling_makes_constant_is_checked():
    with pytest.raises(InvalidArgumentError, match="id is 16"):
        tirx_cuda.compile(kernel("for i in T.unroll(17):\n    T.nvvm.barrier(i)"), "tirx_cuda/h100")


def test_a_list_operand_is_refused_in_a_vectorized_loop():
    with pytest.raises(InvalidArgumentError, match="cannot stand in a vectorized loop"):
        tirx_cuda.compile(kernel("for i in T.vectorized(4):\n    T.nvvm.store(a.ptr_to([i]), i)"), "tirx_cuda/h100")


def test_a_kernel_has_one_cta_group():
    one, two = (f'T.nvvm.tcgen05_relinquish_alloc_permit("group=CTAGroupKind.CTA_{count}")' for count in (1, 2))
    with pytest.raises(InvalidArgumentError, match="Give every tcgen05 op of a kernel the same group"):
        verify(kernel(f"{one}\n{two}"), "sm_100a")
    entry = '    with T.attr(0, "tirx.device_entry", True):\n        '
    verify(tvm.script.from_source(f"@T.prim_func\ndef main():\n{entry}{one}\n{entry}{two}"), "sm_100a")


@pytest.mark.parametrize("target", ["llvm", "tirx_cuda/h100"])
def test_host_code_cannot_call_an_op(target):
    @T.prim_func
    def main(a: T.Buffer((2,), "uint32")):
        T.nvvm.fence()
        with T.attr(0, "tirx.device_entry", True):
            _cta = T.cta_id([1])
            _thread = T.thread_id([32])
            a[0] = 1

    @T.prim_func
    def host_only():
        T.nvvm.fence()

    with pytest.raises(TargetError, match=r"T\.nvvm\.fence runs only in a CUDA kernel"):
        tvm.tirx.build(host_only if target == "llvm" else main, target)
