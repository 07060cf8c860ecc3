"""Folding beyond what LLVM folds, what it leaves alone, and its place in the pipeline."""

import math
import operator
import re

import ml_dtypes
import numpy as np
import pytest
import tvm
from support.float_ops import constant, folded_bits, forms
from tvm.script import tirx as T

import tirx_cuda
from tirx_cuda.enums.llvm import FastmathFlags, FCmpPredicate
from tirx_cuda.enums.nvvm import FPRoundingMode, SaturationMode
from tirx_cuda.errors import TargetError
from tirx_cuda.nvvm.fold import fold_constants

RZ, RM, RP = FPRoundingMode.RZ, FPRoundingMode.RM, FPRoundingMode.RP
ELEMENTS = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f32": np.float32,
    "f64": np.float64,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e2m1": ml_dtypes.float4_e2m1fn,
    "ue8m0": ml_dtypes.float8_e8m0fnu,
}
FUNCTIONS = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "fma": lambda a, b, c: a * b + c,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "neg": operator.neg,
    "abs": np.abs,
    "copysign": np.copysign,
    "min": lambda *operands: np.min(operands, axis=0),
    "max": lambda *operands: np.max(operands, axis=0),
    "cvt": lambda *operands: np.concatenate(operands),
}


def register(type_, numbers):
    """The bits of exact numbers, the first in the lowest place."""
    element = type_.removesuffix("x2")
    array = np.array(numbers).astype(ELEMENTS.get(element) or f"{element[0].replace('s', 'i')}{int(element[1:]) // 8}")
    step = 4 if element == "e2m1" else 8 * array.itemsize
    return sum(int(bits) << step * lane for lane, bits in enumerate(array.view(f"u{array.itemsize}")))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_form_folds_its_lanes_and_operands_in_order(name):
    """The operands are such that no format has to round."""
    folded = 0
    for opcode, form in forms().items():
        instruction = form.ptx.instruction
        if instruction.name != name or re.search(r"approx|full|\.rs\.|oob|tf32|scaled", opcode):
            continue
        result, source = instruction.types[0], instruction.types[-1]
        signed = name not in ("sqrt", "cvt")
        numbers = np.array([[4, -1], [-2, 0.5], [1, 3]] if signed else [[4, 1], [2, 2]], np.float64)
        numbers = list(numbers[: len(form.dtypes), : 1 + source.endswith("x2")])
        operands = [
            constant(dtype, register("f32" if dtype == "float32" else source, lanes))
            for dtype, lanes in zip(form.dtypes, numbers, strict=True)
        ]
        magnitudes = bool({"abs", "xorsign.abs"} & set(instruction.flags))
        expected = FUNCTIONS[name](*(np.abs(numbers) if magnitudes else numbers))
        if "xorsign.abs" in instruction.flags:
            expected = np.copysign(expected, numbers[0] * numbers[1])
        if "relu" in instruction.flags:
            expected = np.maximum(expected, 0)
        if "sat" in instruction.flags and "f" in result:
            expected = np.clip(expected, 0, 1)
        assert folded_bits(fold_constants(form.op(*operands, **form.modifiers))) == register(result, expected), opcode
        folded += 1
    assert folded


def f16(value):
    return T.float16(value)


def f32_bits(bits):
    return constant("float32", bits)


def pair(low, high):
    return T.uint32(register("f16x2", [low, high]))


@pytest.mark.parametrize(
    ("call", "bits"),
    [
        (lambda: T.nvvm.add(T.nvvm.mul(1.5, 2.0), 1.0), 0x4080_0000),
        (lambda: T.nvvm.sub(1.0, 1.0, rounding=RM), 0x8000_0000),
        (lambda: T.nvvm.sub(1.0, 2.0**-30, rounding=RZ), 0x3F7F_FFFF),
        (lambda: T.nvvm.sub(0.1, f32_bits(0x3DCC_CCCD)), 0),  # a literal is rounded to its type first
        (lambda: T.nvvm.mul(3e38, 2.0, rounding=RZ), 0x7F7F_FFFF),
        (lambda: T.nvvm.mul(3e38, 2.0), 0x7F80_0000),
        (lambda: T.nvvm.mul(2.0**-100, -(2.0**-40)), 0x8000_0200),
        (lambda: T.nvvm.mul(2.0**-100, -(2.0**-40), ftz=True), 0x8000_0000),
        (lambda: T.nvvm.mul(2.0**-100, 2.0**-26, ftz=True), 0x0080_0000),
        (lambda: T.nvvm.add(math.inf, -math.inf, sat=True), 0),
        (lambda: T.nvvm.add(f16(2048), 1.0), 0x6800),
        (lambda: T.nvvm.mul(f16(2.0**-14), 0.5, ftz=True), 0),
        (lambda: T.nvvm.add(T.Broadcast(f16(1), 2), T.Broadcast(f16(2), 2)), 0x4200_4200),
        (lambda: T.nvvm.sub(T.uint32(0x6407_6403), 0x6400_6400, dtype="float16"), 0x4700_4200),
        (lambda: T.nvvm.fmin(math.nan, 1.0, propagate_nan=True), 0x7FFF_FFFF),
        (lambda: T.nvvm.cvt(2**24 + 1, dtype="float32", rounding=RP), 0x4B80_0001),
        (lambda: T.nvvm.cvt(T.int8(-3), dtype="float16"), 0xC200),
        (lambda: T.nvvm.cvt(-300.0, dtype="int8"), 0x80),
        (lambda: T.nvvm.cvt(1e6, dtype="float16"), 0x7C00),
        (lambda: T.nvvm.cvt(1e6, dtype="float16", saturation=SaturationMode.SATFINITE), 0x7BFF),
        (lambda: T.nvvm.cvt_pack(-1.0, 1000.0, dtype="float8_e4m3fn", relu=True), 0x7E00),
        (lambda: T.nvvm.cvt_pack(2.5, math.nan, dtype="float4_e2m1fn"), 0x74),
        (lambda: T.nvvm.cvt_pack(1.5, 3.0, dtype="float8_e8m0fnu", rounding=RP), 0x8180),
        (lambda: T.nvvm.fcmp(pair(1, 3), pair(2, 2), predicate=FCmpPredicate.ogt, dtype="float16"), 0xFFFF_0000),
        (lambda: T.nvvm.fcmp(f32_bits(1), 0.0, predicate=FCmpPredicate.oeq, ftz=True), 1),
        (lambda: T.nvvm.testp(f32_bits(1), kind="subnormal"), 1),
        (lambda: T.nvvm.testp(math.inf, kind="finite"), 0),
    ],
)
def test_folded_bits(call, bits):
    folded = fold_constants(call())
    assert (folded_bits(folded), folded.ty.dtype) == (bits, call().ty.dtype)


@pytest.mark.parametrize(
    "call",
    [
        lambda: T.nvvm.add(tvm.tirx.Var("x", "float32"), 1.0),
        lambda: T.nvvm.div(1.0, 3.0, fastmath=FastmathFlags.afn),
        lambda: T.nvvm.add(math.inf, -math.inf),
        lambda: T.nvvm.neg(math.nan),
        lambda: T.nvvm.fma(f16(-0.0), 1.0, -0.0, relu=True),
        lambda: T.nvvm.fma(f16(1), 1.0, 1.0, oob=True),
        lambda: T.nvvm.mul(f32_bits(0x3F7F_FFFF), 2.0**-126, ftz=True),
        lambda: T.nvvm.cvt(1.0, dtype="tf32"),
        lambda: T.nvvm.cvt_pair(T.Broadcast(T.float4_e2m1fn(1), 2), source="float4_e2m1fn", dtype="float16"),
        lambda: T.nvvm.cvt_pack(1.0, 2.0, 5, dtype="float16", rounding=FPRoundingMode.RS),
        lambda: T.nvvm.cvt_pack_stochastic([1.0, 2.0, 3.0, 4.0], 5, dtype="float8_e5m2"),
    ],
)
def test_a_call_whose_bits_are_not_certain_stays(call):
    original = call()
    assert fold_constants(original).same_as(original)


def test_approximate_ops_stay():
    approximate = [form for form in forms().values() if form.op.name.endswith("_approx")]
    assert len(approximate) > 20
    for form in approximate:
        call = form.op(*(constant(dtype, 0) for dtype in form.dtypes), **form.modifiers)
        assert fold_constants(call).same_as(call)


@T.prim_func
def constants(single: T.Buffer((4,), "float32"), double: T.Buffer((2,), "float64"), half: T.Buffer((1,), "float16")):
    T.device_entry()
    _cta = T.cta_id([1])
    _thread = T.thread_id([1])
    for i in T.unroll(2):
        single[i] = T.nvvm.div(T.nvvm.cvt(i + 1, dtype="float32"), 3.0, rounding=RZ)
    single[2] = T.nvvm.sub(1.0, 1.0, rounding=RM)
    single[3] = T.nvvm.ex2_approx(T.nvvm.add(1.0, 2.0))
    double[0] = T.nvvm.mul(T.float64(1e-20), 3.0)
    double[1] = T.nvvm.add(double[1], 1e-20)
    half[0] = T.nvvm.neg(T.float16(1.5))


def test_the_pipeline_folds_and_the_bits_reach_the_kernel():
    kernel = tirx_cuda.compile(constants, "tirx_cuda/h100")
    assert set(re.findall(r"\b(?:add|sub|mul|div|cvt|neg|ex2)\S*\.f\d+", kernel.ptx)) == {
        "ex2.approx.f32",
        "add.rn.f64",
    }
    single, double, half = np.ones(4, np.float32), np.zeros(2), np.zeros(1, np.float16)
    kernel.simulate(single, double, half)
    assert single.view(np.uint32).tolist() == [0x3EAA_AAAA, 0x3F2A_AAAA, 0x8000_0000, 0x4100_0000]
    assert (double.tolist(), half.tolist()) == ([1e-20 * 3, 1e-20], [-1.5])


def test_a_call_that_would_fold_still_needs_its_target():
    @T.prim_func
    def narrow(out: T.Buffer((1,), "uint8")):
        T.device_entry()
        _cta = T.cta_id([1])
        _thread = T.thread_id([1])
        out[0] = T.nvvm.cvt_pack(1.0, 2.0, dtype="float4_e2m1fn")

    with pytest.raises(TargetError, match=r"e2m1x2.*sm_90a"):
        tirx_cuda.compile(narrow, "tirx_cuda/h100")
