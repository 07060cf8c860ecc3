"""The floating-point ops as an author meets them: in a kernel, in errors and in queries."""

import ml_dtypes
import numpy as np
import pytest
import tvm
import tvm_ffi
from tvm.script import tirx as T

import tirx_cuda
from tirx_cuda.enums.llvm import FastmathFlags, FCmpPredicate, ICmpPredicate, RoundingMode
from tirx_cuda.enums.nvvm import FPRoundingMode, SaturationMode
from tirx_cuda.errors import InvalidArgumentError
from tirx_cuda.nvvm import queries
from tirx_cuda.nvvm.op import op_of

f32, f64, f16, bf16, i32, u32, u16 = (
    tvm.tirx.Var("x", dtype) for dtype in ("float32", "float64", "float16", "bfloat16", "int32", "uint32", "uint16")
)
E4M3, E2M1, E8M0 = "float8_e4m3fn", "float4_e2m1fn", "float8_e8m0fnu"


@T.prim_func
def mixture(
    x: T.Buffer((32, 2), "float32"),
    wide: T.Buffer((4, 32), "uint32"),
    narrow: T.Buffer((32,), "uint16"),
    small: T.Buffer((32,), "int8"),
    signed: T.Buffer((32,), "float32"),
    flags: T.Buffer((4, 32), "int32"),
):
    T.device_entry()
    _cta = T.cta_id([1])
    i = T.thread_id([32])
    pair: T.uint32 = T.nvvm.cvt_pack(x[i, 0], x[i, 1], dtype="bfloat16")
    wide[0, i] = T.nvvm.fma(pair, 0x4040_4000, pair, dtype="bfloat16", relu=True)
    wide[1, i] = T.nvvm.cvt_pair(T.nvvm.cvt_pack(x[i, 0], x[i, 1], dtype=E2M1), source=E2M1, dtype="float16")
    wide[2, i] = T.nvvm.fcmp(pair, 0, predicate=FCmpPredicate.olt, dtype="bfloat16")
    wide[3, i] = T.nvvm.cvt_pack_integers(i * 20, -i * 20, T.uint32(0xABCD), dtype="int8")
    narrow[i] = T.nvvm.cvt_pack(x[i, 0], x[i, 1], dtype=E4M3)
    small[i] = T.nvvm.cvt(T.nvvm.mul(x[i, 0], 40.0, fastmath=FastmathFlags.contract | FastmathFlags.nsz), dtype="int8")
    signed[i] = T.nvvm.copysign(x[i, 0], x[i, 1])
    flags[0, i] = T.Cast("int32", T.nvvm.icmp(i - 16, 3, predicate=ICmpPredicate.slt))
    flags[1, i] = T.Cast("int32", T.nvvm.icmp(i - 16, 3, predicate=ICmpPredicate.ult))
    flags[2, i] = T.Cast("int32", T.nvvm.fcmp(x[i, 0], x[i, 1], predicate=FCmpPredicate._true))
    flags[3, i] = T.Cast("int32", T.nvvm.fcmp(x[i, 0], x[i, 1], predicate=FCmpPredicate._false))


def test_a_kernel_computes_what_numpy_does():
    x = np.random.default_rng(0).uniform(-5, 5, (32, 2)).astype(np.float32)
    wide, narrow, small = np.zeros((4, 32), np.uint32), np.zeros(32, np.uint16), np.zeros(32, np.int8)
    signed, flags = np.zeros(32, np.float32), np.full((4, 32), -1, np.int32)
    tirx_cuda.compile(mixture, "tirx_cuda/b200").simulate(x, wide, narrow, small, signed, flags)

    def check(got, expected):
        np.testing.assert_array_equal(got.view(expected.dtype).reshape(expected.shape), expected)

    lane = np.arange(32, dtype=np.int32)
    rounded = x.astype(ml_dtypes.bfloat16).astype(np.float32)
    check(wide[0], np.maximum(rounded * [2, 3] + rounded, 0).astype(ml_dtypes.bfloat16))
    check(wide[1], x.astype(ml_dtypes.float4_e2m1fn).astype(np.float16))
    check(wide[2], np.where(x < 0, 0xFFFF, 0).astype(np.uint16))
    check(wide[3], np.clip(np.outer(lane, [20, -20, 0, 0]) + np.array([0, 0, -0x33, -0x55]), -128, 127).astype(np.int8))
    check(narrow, x.astype(ml_dtypes.float8_e4m3fn))
    check(small, np.clip(np.rint(x[:, 0] * 40), -128, 127).astype(np.int8))
    check(signed, np.copysign(x[:, 0], x[:, 1]))
    check(flags, np.array([lane < 19, (lane >= 16) & (lane < 19), lane >= 0, lane < 0], np.int32))


def test_a_kernel_prints_and_parses_back():
    assert tvm_ffi.structural_equal(tvm.script.from_source(mixture.script()), mixture)


def test_four_stochastic_values_fill_the_register_from_its_low_end():
    """PTX puts the first element of its vector in the highest bits."""
    call = T.nvvm.cvt_pack_stochastic([f32] * 4, u32, dtype=E4M3)
    assert "{%<values3>, %<values2>, %<values1>, %<values0>}" in op_of(call).parse(call).ptx.text


@pytest.mark.parametrize(
    ("call", "opcode"),
    [
        (lambda: T.nvvm.add(u32, u32, dtype="float16"), "add.rn.f16x2"),
        (lambda: T.nvvm.neg(u16, dtype="bfloat16"), "neg.bf16"),
        (lambda: T.nvvm.mul(T.uint64(1), 1, dtype="float32"), "mul.rn.f32x2"),
        (lambda: T.nvvm.add(f32, f32, rounding=FPRoundingMode.NONE), "add.f32"),
        (lambda: T.nvvm.add(f32, f32, rounding=FPRoundingMode.RZ, fastmath=FastmathFlags.fast), "add.rz.f32"),
        (lambda: T.nvvm.sqrt(f32, fastmath=FastmathFlags.afn), "sqrt.approx.f32"),
        (lambda: T.nvvm.rcp(f32, rounding=FPRoundingMode.RP, fastmath=FastmathFlags.afn), "rcp.rp.f32"),
        (lambda: T.nvvm.div(f64, f64, fastmath=FastmathFlags.fast), "div.rn.f64"),
        (lambda: T.nvvm.cvt(f16, dtype="float32", rounding=FPRoundingMode.RZ), "cvt.f32.f16"),
    ],
)
def test_the_instruction_that_a_call_selects(call, opcode):
    assert op_of(call()).parse(call()).ptx.mnemonic == opcode


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: T.nvvm.add(f32, f64), "a is float32 and b is float64"),
        (lambda: T.nvvm.add(i32, i32), "a is int32, but it must be one of .*float32"),
        (lambda: T.nvvm.add(u32, u32), "a is uint32, but .*uint32 with dtype='float16'"),
        (lambda: T.nvvm.add(f32, f32, dtype="float16"), "a is float32 with dtype='float16'"),
        (lambda: T.nvvm.mul(u32, 2.0, dtype="float16"), "b is 2.0, which does not fit uint32"),
        (lambda: T.nvvm.add(f64, f64, ftz=True), "ftz is set.* f64. Only f32, f32x2, f16, f16x2"),
        (lambda: T.nvvm.add(f16, f16, rounding=FPRoundingMode.RZ), "RZ, but for f16 it must be FPRoundingMode.RN"),
        (lambda: T.nvvm.add(f32, f32, rounding=RoundingMode.Dynamic), "Dynamic, but for f32 it must be"),
        (lambda: T.nvvm.add(f32, f32, rounding="rn"), "rounding is 'rn', but it must be nvvm.FPRoundingMode"),
        (lambda: T.nvvm.fma(f16, f16, f16, sat=True, relu=True), "exclude each other"),
        (lambda: T.nvvm.ex2_approx(bf16), "Pass ftz=True"),
        (lambda: T.nvvm.fmin(f32, f32, f32, xorsign_abs=True), "With three, use absolute"),
        (lambda: T.nvvm.fcmp(f32, f32, predicate=ICmpPredicate.eq), "FCmpPredicate"),
        (lambda: T.nvvm.icmp(i32, u32, predicate=ICmpPredicate.eq), "b's type is uint32"),
        (lambda: T.nvvm.cvt(i32, dtype="int8"), "astype"),
        (lambda: T.nvvm.cvt(bf16, dtype="int8"), "Go through float32"),
        (lambda: T.nvvm.cvt(f64, dtype="tf32"), "need a float32 operand"),
        (lambda: T.nvvm.cvt_pack(f32, f32, dtype=E8M0), "must be FPRoundingMode.RZ or RP"),
        (lambda: T.nvvm.cvt_pack(f32, f32, dtype=E4M3, saturation=SaturationMode.NONE), "for e4m3 .* satfinite"),
        (lambda: T.nvvm.cvt_pack(f32, f32, dtype="float16", rounding=FPRoundingMode.RS), "random_bits"),
        (lambda: T.nvvm.cvt_pair(u32, source=E4M3, dtype="float16"), "a's type is uint32, but .* uint16"),
        (lambda: T.nvvm.cvt_pair(u16, source=E8M0, dtype="float16"), "must be one of bfloat16"),
        (lambda: T.nvvm.cvt_pair(u16, u16, source=E4M3, dtype="float16"), "no .scaled"),
        (lambda: T.nvvm.cvt_pack_stochastic([f32] * 2, u32, dtype=E4M3), "takes 4"),
        (lambda: T.nvvm.cvt_pack_integers(u32, u32, dtype="int8"), "low's type is uint32"),
        (lambda: T.nvvm.cvt_pack_integers(i32, i32, u32, dtype="int16"), "fill the register"),
        (lambda: queries.should_ftz(f32), "not a call of a floating-point"),
        (lambda: queries.should_ftz(T.nvvm.icmp(i32, i32, predicate=ICmpPredicate.eq)), "not a call of a floating"),
        (lambda: queries.rounding_mode(T.nvvm.tanh_approx(f32)), "tanh.approx.f32 .* no rounding mode"),
        (lambda: queries.rounding_mode(T.nvvm.fmin(f32, f32)), "no rounding mode"),
        (lambda: queries.result_is_signed(T.nvvm.round_to_integer(f32)), "to an integer, not cvt.rni.f32.f32"),
        (lambda: queries.nan_gives_zero(T.nvvm.cvt(i32, dtype="float32")), "to an integer"),
        (lambda: queries.propagates_nan(T.nvvm.add(f32, f32)), "fmin"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(InvalidArgumentError, match=message):
        call()


def test_the_queries_follow_the_instruction_that_fast_math_selects():
    assert queries.is_approximate(T.nvvm.div(f32, f32, fastmath=FastmathFlags.afn))
    assert queries.is_approximate(T.nvvm.div_approx(f32, f32, full_range=True))
    assert queries.rounding_mode(T.nvvm.mul(f32, f32, fastmath=FastmathFlags.fast)) is RoundingMode.NearestTiesToEven
    tf32 = T.nvvm.cvt(f32, dtype="tf32", rounding=FPRoundingMode.RNA)
    assert queries.rounding_mode(tf32) is RoundingMode.NearestTiesToAway
