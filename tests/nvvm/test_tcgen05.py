"""The Blackwell ops in a whole kernel, and the calls that they refuse."""

import re
import subprocess

import pytest
import tvm
import tvm_ffi
from support import oracles
from tvm.script import tirx as T

import tirx_cuda
from tirx_cuda import ffi
from tirx_cuda.backend.toolchain import tool
from tirx_cuda.enums import intrinsics, nvvm
from tirx_cuda.errors import InvalidArgumentError, TargetError
from tirx_cuda.nvvm.op import op_of
from tirx_cuda.nvvm.verify import verify

Shape, Usage, Space = nvvm.Tcgen05LdStShape, intrinsics.Tcgen05CollectorUsageOp, nvvm.NVVMMemorySpace
FP4 = "float4_e2m1fn"
ROW = next(
    row
    for row in oracles.load("instr_desc_block_scaled.jsonl")
    if (row["kind"], row["n_cta_groups"], row["is_sparse"]) == ("mxf8f6f4", 1, False)
)


def dense(dtype="float16", **changes):
    fields = {"d_dtype": "float32", "a_dtype": dtype, "b_dtype": dtype, "M": 128, "N": 64, "K": 16}
    return ffi.TCGen05InstrDescriptorAttrs(**fields | {"trans_a": False, "trans_b": False} | changes)


def scaled(**changes):
    fields = {name: value for name, value in ROW.items() if name not in ("kind", "descriptor")}
    return ffi.TCGen05InstrDescriptorBlockScaledAttrs(**fields | changes)


def fp4(**changes):
    return scaled(**{"a_dtype": FP4, "b_dtype": FP4, "K": 64, "trans_a": False, "trans_b": False} | changes)


@pytest.fixture(scope="module")
def func():
    attrs = scaled()

    @T.prim_func
    def kernel(out: T.Buffer((128, 8), "float32"), maps: T.Buffer((128,), "uint8"), a: T.uint64, byte: T.int32):
        T.device_entry()
        _cta = T.cta_id([1])
        thread = T.thread_id([128])
        # Two elements each: TVM prints a buffer of one as a local scalar.
        address = T.alloc_buffer((2,), "uint32", scope="shared")
        barrier = T.alloc_buffer((2,), "uint64", scope="shared")
        response = T.alloc_buffer((2,), "uint64", scope="shared", align=16)
        values = T.alloc_buffer((8,), "float32", scope="local")
        if thread < 32:
            T.nvvm.tcgen05_alloc(address.ptr_to([0]), 512)
        T.nvvm.barrier(0)
        d: T.uint32 = address[0]
        if thread == 0:
            T.nvvm.tcgen05_cp(
                d + 256, a, shape=nvvm.Tcgen05CpShape.SHAPE_32x128b, multicast=nvvm.Tcgen05CpMulticast.WARPX4
            )
            T.nvvm.tcgen05_mma_block_scaled(d, a, a, d + 256, d + 260, False, sfa_id=1, sfb_id=2, attrs=attrs)
            T.nvvm.tcgen05_mma_block_scaled(d, a, a, d + 256, d + 260, byte > 0, sfa_id=byte, sfb_id=byte, attrs=attrs)
            T.nvvm.tcgen05_commit(barrier.ptr_to([0]))
            T.nvvm.cluster_launch_try_cancel(response.ptr_to([0]), barrier.ptr_to([0]))
            T.nvvm.tensormap_replace(maps.data, out.data, field="global_address", space=Space.Global)
            T.nvvm.tensormap_replace(maps.data, byte, field="rank")
            T.nvvm.tensormap_replace_option(maps.data, option=intrinsics.TensormapElemType.BF16)
        T.nvvm.mbarrier_wait_parity(barrier.ptr_to([0]), 0)
        T.nvvm.tcgen05_fence(kind=nvvm.Tcgen05FenceKind.AFTER_THREAD_SYNC)
        T.nvvm.tcgen05_ld(values, d)
        T.nvvm.tcgen05_wait(values, kind=nvvm.Tcgen05WaitKind.LOAD)
        if T.nvvm.cluster_launch_query(response, query=nvvm.ClusterLaunchControlQueryType.IS_CANCELED):
            for column in T.unroll(8):
                out[thread, column] = values[column]
        if thread < 32:
            T.nvvm.tcgen05_dealloc(d, 512)

    return kernel


@pytest.fixture(scope="module")
def kernel(func):
    return tirx_cuda.compile(func, "tirx_cuda/b200")


def test_the_lowering_makes_the_descriptor_from_the_node(kernel):
    # The PTX ISA puts A's scale id at bit 29, and B's at bit 4.
    descriptors = [int(value, 16) for value in re.findall(r"mov\.b32 idesc, (\w+);", kernel.ptx)]
    assert descriptors == [ROW["descriptor"] | 1 << 29 | 2 << 4, ROW["descriptor"]]
    assert re.findall(r"bfi\.b32 idesc, %r\d+, idesc, (\d+), 2;", kernel.ptx) == ["29", "4"]


def test_the_machine_code_uses_the_tensor_core(kernel, tmp_path):
    (tmp_path / "kernel.cubin").write_bytes(kernel.cubin)
    sass = subprocess.run([tool("nvdisasm"), tmp_path / "kernel.cubin"], capture_output=True, text=True).stdout
    counts = {name: len(re.findall(rf"\b{name}\b", sass)) for name in ("UTCQMMA", "UTCCP", "UTCBAR", "LDTM")}
    assert counts == {"UTCQMMA": 2, "UTCCP": 1, "UTCBAR": 1, "LDTM": 1}


def test_ptx_gets_the_rank_less_one(kernel):
    assert re.search(
        r"sub\.u32 (\w+), %r\d+, 1;\s+tensormap\.replace\.tile\.rank\.b1024\.b32 \[%rd\d+\], \1;", kernel.ptx
    )


def test_the_kernel_prints_and_parses_back(func):
    assert tvm_ffi.structural_equal(tvm.script.from_source(func.script(show_meta=True)), func)


def test_a_node_that_was_changed_in_storage_is_refused_when_it_is_built(func):
    stored = tvm.ir.save_json(func)
    with pytest.raises(InvalidArgumentError, match=r"tcgen05_mma_block_scaled: M is 64, .* must be 128"):
        tirx_cuda.compile(tvm.ir.load_json(stored.replace('"M":128', '"M":64')), "tirx_cuda/b200")


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100", "sm_120a"])
def test_other_chips_are_refused(func, arch):
    with pytest.raises(TargetError, match=rf"T\.nvvm\.tcgen05_\w+ .* does not exist on {arch}"):
        verify(func, arch)


DESCRIPTOR = 1 << 46


def mma(a=DESCRIPTOR, d=0, attrs=None, **options):
    return T.nvvm.tcgen05_mma(d, a, DESCRIPTOR, True, attrs=attrs or dense(), **options)


def scaled_mma(attrs, **options):
    return T.nvvm.tcgen05_mma_block_scaled(0, DESCRIPTOR, DESCRIPTOR, 256, 260, True, attrs=attrs, **options)


def registers(count, dtype="float32"):
    return tvm.tirx.decl_buffer((count,), dtype, scope="local")


def test_k_96_needs_sm_103a_although_the_assembler_cannot_see_it():
    call = scaled_mma(fp4(K=96, M=256, N=64, n_cta_groups=2))
    assert op_of(call).parse(call).needs == {"sm_103a"}


def reduce(dtype="float32", count=2, reduced=None, **options):
    out = registers(1, reduced or dtype)[0]
    return T.nvvm.tcgen05_ld_reduce(registers(count, dtype), out, 0, reduction="max", **options)


def replace(value, field, **options):
    return T.nvvm.tensormap_replace(T.uint64(128), value, field=field, **options)


REFUSED = {
    "columns is 96, but it must be one of 32, 64": lambda: T.nvvm.tcgen05_alloc(0, 96),
    "columns is 1024": lambda: T.nvvm.tcgen05_dealloc(0, 1024),
    "Pass nvvm.CTAGroupKind.CTA_2": lambda: T.nvvm.tcgen05_alloc(0, 32, group=intrinsics.CTAGroupKind.CG_2),
    "the column of address is 512": lambda: T.nvvm.tcgen05_ld(registers(1), 512),
    "the lane of address is 128": lambda: T.nvvm.tcgen05_st(128 << 16, registers(1)),
    "the lane of address is 16, but it must be a multiple of 32": lambda: T.nvvm.tcgen05_shift(16 << 16),
    "the number of registers is 3": lambda: T.nvvm.tcgen05_ld(registers(3), 0),
    "the number of registers is 192": lambda: T.nvvm.tcgen05_st(0, registers(192)),
    "is 2, but for shape_16x256b": lambda: T.nvvm.tcgen05_ld(registers(2), 0, shape=Shape.SHAPE_16X256B),
    "the type of registers is float16": lambda: T.nvvm.tcgen05_ld(registers(2, "float16"), 0),
    "half_offset must be given": lambda: T.nvvm.tcgen05_ld(registers(2), 0, shape=Shape.SHAPE_16X32BX2),
    "with no other shape": lambda: T.nvvm.tcgen05_st(0, registers(2), half_offset=4),
    "the number of registers is 1": lambda: reduce(count=1),
    "shape is shape_16x64b, but with a reduction": lambda: reduce(shape=Shape.SHAPE_16X64B),
    "the type of reduced is int32": lambda: reduce(reduced="int32"),
    "absolute cannot be given with int32": lambda: reduce("int32", absolute=True),
    "multicast is none, but for shape_32x128b": lambda: T.nvvm.tcgen05_cp(
        0, DESCRIPTOR, shape=nvvm.Tcgen05CpShape.SHAPE_32x128b
    ),
    "multicast is 0": lambda: T.nvvm.tcgen05_commit(0, 0),
    "N is 12": lambda: mma(attrs=dense(N=12)),
    "must be TCGen05InstrDescriptorAttrs": lambda: mma(attrs=scaled()),
    "must be TCGen05InstrDescriptorBlockScaledAttrs": lambda: scaled_mma(dense()),
    "kind is i8, but with a_dtype float16 it must be f16": lambda: mma(kind=intrinsics.Tcgen05MMAKind.I8),
    "metadata must be given": lambda: mma(attrs=dense(is_sparse=True, K=32)),
    "metadata must be left out": lambda: mma(metadata=0),
    "trans_a is True, but with A in tensor memory": lambda: mma(a=0, attrs=dense(trans_a=True)),
    "the lane of d is 8": lambda: mma(d=8 << 16),
    "disabled_lanes has 8 registers, but cta_group::1 takes 4": lambda: mma(disabled_lanes=[0] * 8),
    "scale_d is 16": lambda: mma(scale_d=16),
    "the kind is f8f6f4, but with scale_d": lambda: mma(attrs=dense("float8_e5m2", K=32), scale_d=1),
    "with shift_a it must be a tensor-memory address": lambda: mma(shift_a=True),
    "M is 64, but with shift_a": lambda: mma(a=0, attrs=dense(M=64), shift_a=True),
    "collector is fill, but with shift_a": lambda: mma(a=0, shift_a=True, collector=Usage.FILL),
    "sparsity_selector is 1, but for dense": lambda: mma(sparsity_selector=1),
    "sfa_id is 1, .* 0 or 2": lambda: scaled_mma(fp4(), sfa_id=1),
    "sfb_id is 4": lambda: scaled_mma(scaled(), sfb_id=4),
    "block_size is 16": lambda: scaled_mma(scaled(), block_size=16),
    "N is 32, .* with .ws": lambda: T.nvvm.tcgen05_mma_ws(0, 0, DESCRIPTOR, True, attrs=dense(N=32)),
    "two 64-bit integers": lambda: T.nvvm.cluster_launch_query(
        registers(4, "uint32"), query=nvvm.ClusterLaunchControlQueryType.IS_CANCELED
    ),
    "value is 0, but it must be from 1 to 5": lambda: replace(0, "rank"),
    "value is 257": lambda: replace(257, "box_dim", dimension=0),
    "value is 24, but it must be a multiple of 16": lambda: replace(24, "global_stride", dimension=0),
    "the dimension of global_stride is 4": lambda: replace(32, "global_stride", dimension=4),
    "dimension must be given for global_dim": lambda: replace(32, "global_dim"),
    "dimension must be left out for rank": lambda: replace(2, "rank", dimension=0),
    "global_dim is a 32-bit integer": lambda: replace(T.int64(8), "global_dim", dimension=0),
    "global_address is a pointer": lambda: replace(T.uint32(16), "global_address"),
    "space is local": lambda: replace(2, "rank", space=Space.Local),
    "option is 3, but it must be intrinsics.TensormapElemType": lambda: T.nvvm.tensormap_replace_option(0, option=3),
    "to_proxy is alias": lambda: T.nvvm.fence_proxy_release(to_proxy=nvvm.ProxyKind.alias),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_bad_call_names_the_value_and_the_rule(message):
    with pytest.raises(InvalidArgumentError, match=rf"^T\.nvvm\.\w+: .*{message}"):
        REFUSED[message]()
