"""Where LLVM has the intrinsic, it picks the same instruction and folds to the same bits."""

import itertools
import re
from typing import NamedTuple

import llvmlite.binding as llvm
import numpy as np
import pytest
import tvm
from support.float_ops import constant, folded_bits
from support.floats import operand_bits

from tirx_cuda.enums.llvm import FastmathFlags, FCmpPredicate, ICmpPredicate, RoundingMode
from tirx_cuda.enums.nvvm import FPRoundingMode, SaturationMode
from tirx_cuda.numerics import F32, F64
from tirx_cuda.nvvm import queries
from tirx_cuda.nvvm.fold import fold_constants
from tirx_cuda.nvvm.op import OPS

TYPES = {
    "f": ("float", "float32"),
    "d": ("double", "float64"),
    "f16": ("half", "float16"),
    "bf16": ("bfloat", "bfloat16"),
    "f16x2": ("<2 x half>", "float16x2"),
    "bf16x2": ("<2 x bfloat>", "bfloat16x2"),
    "i": ("i32", "int32"),
    "ui": ("i32", "uint32"),
    "ll": ("i64", "int64"),
    "ull": ("i64", "uint64"),
    "us": ("i16", "uint16"),
    "bool": ("i1", "bool"),
}
NARROW = {
    "e4m3": "float8_e4m3fn",
    "e5m2": "float8_e5m2",
    "e2m3": "float6_e2m3fn",
    "e3m2": "float6_e3m2fn",
    "e2m1": "float4_e2m1fn",
}
ROUNDINGS = {
    "rn": RoundingMode.NearestTiesToEven,
    "rz": RoundingMode.TowardZero,
    "rm": RoundingMode.TowardNegative,
    "rp": RoundingMode.TowardPositive,
}
WORDS = {
    **{word: {"rounding": mode} for word, mode in ROUNDINGS.items()},
    **{word: {word: True} for word in ("ftz", "sat", "relu")},
    "rna": {"rounding": RoundingMode.NearestTiesToAway},
    "rs": {"rounding": FPRoundingMode.RS},
    "satfinite": {"saturation": SaturationMode.SATFINITE},
    "nan": {"propagate_nan": True},
    "xorsign": {"xorsign_abs": True},
}


class Case(NamedTuple):
    """An LLVM intrinsic or instruction, and the op that should equal it."""

    name: str
    result: str
    operands: tuple[str, ...]
    op: str
    modifiers: dict

    def ir(self, values):
        types = [TYPES[type_][0] for type_ in self.operands]
        if not self.name.startswith("nvvm."):
            return f"{self.name} {types[0]} {', '.join(values)}"
        arguments = ", ".join(f"{type_} {value}" for type_, value in zip(types, values, strict=True))
        return f"call {TYPES[self.result][0]} @llvm.{self.name}({arguments})"

    def call(self, operands=None):
        dtypes = [TYPES[type_][1] for type_ in self.operands]
        if self.modifiers.get("source") == "float4_e2m1fn":
            dtypes = ["uint8"]  # LLVM has no 8-bit registers
        return OPS[self.op](*operands or map(tvm.tirx.Var, "abc", dtypes), **self.modifiers)


def intrinsics(pattern, result, operands, op, **modifiers):
    """The cases of a name in which `{a,b}` is a choice. The words of the name give the op its modifiers."""
    parts = [part.split(",") for part in re.split("[{}]", pattern)]
    for name in map("".join, itertools.product(*parts)):
        named = {key: value for word in name.split(".") for key, value in WORDS.get(word, {}).items()}
        yield Case(f"nvvm.{name}", result, tuple(operands), op, named | modifiers)


def foldable():
    for t, ftz in (("f", "{,.ftz}"), ("d", "")):
        for op, arity in (("add", 2), ("mul", 2), ("div", 2), ("fma", 3), ("rcp", 1)):
            yield from intrinsics(f"{op}.{{rn,rz,rm,rp}}{ftz}.{t}", t, [t] * arity, op)
        yield from intrinsics(f"sqrt.rn{ftz}.{t}", t, [t], "sqrt")
        for name, mode in (("floor", "rm"), ("ceil", "rp"), ("round", "rn")):
            yield from intrinsics(f"{name}{ftz}.{t}", t, [t], "round_to_integer", rounding=ROUNDINGS[mode])
        yield from intrinsics(f"saturate{ftz}.{t}", t, [t], "cvt", dtype=TYPES[t][1], sat=True)
        for integer in ("i", "ui", "ll", "ull"):
            yield from intrinsics(f"{t}2{integer}.{{rn,rz,rm,rp}}{ftz}", integer, [t], "cvt", dtype=TYPES[integer][1])
    for op in ("fmin", "fmax"):
        yield from intrinsics(f"{op}{{,.ftz}}{{,.nan}}{{,.xorsign.abs}}.f", "f", "ff", op)
        yield from intrinsics(f"{op}.d", "d", "dd", op)
    yield from intrinsics("fabs{,.ftz}.f32", "f", "f", "fabs")
    for predicate in FCmpPredicate:
        yield Case(f"fcmp {predicate.ir}", "bool", ("f", "f"), "fcmp", {"predicate": predicate})


def others():
    for op, arity in (("add", 2), ("fma", 3)):
        yield from intrinsics(f"{op}.{{rn,rz,rm,rp}}{{,.ftz}}.sat.f", "f", "f" * arity, op)
    yield from intrinsics("sqrt.{rz,rm,rp}{,.ftz}.f", "f", "f", "sqrt")
    yield from intrinsics("trunc{,.ftz}.f", "f", "f", "round_to_integer", rounding=ROUNDINGS["rz"])
    for t in ("f16", "f16x2", "bf16", "bf16x2"):
        ftz, clamp = ("", "{,.relu}") if "b" in t else ("{,.ftz}", "{,.relu,.sat}")
        yield from intrinsics(f"fma.rn{ftz}{clamp}.{t}", t, [t] * 3, "fma")
        for op in ("fmin", "fmax"):
            yield from intrinsics(f"{op}{ftz}{{,.nan}}{{,.xorsign.abs}}.{t}", t, [t] * 2, op)
    for name in ("lg2", "sin", "cos", "sqrt", "rsqrt"):
        yield from intrinsics(f"{name}.approx{{,.ftz}}.f", "f", "f", f"{name}_approx")
    yield from intrinsics("ex2.approx{,.ftz}.f32", "f", "f", "ex2_approx")
    yield from intrinsics("rcp.approx.ftz.f", "f", "f", "rcp_approx")
    yield from intrinsics("rcp.approx.ftz.d", "d", "d", "rcp_approx")
    yield from intrinsics("div.approx{,.ftz}.f", "f", "ff", "div_approx")
    yield from intrinsics("div.full{,.ftz}", "f", "ff", "div_approx", full_range=True)

    yield from intrinsics("d2f.{rn,rz,rm,rp}{,.ftz}", "f", "d", "cvt", dtype="float32")
    for integer, t in itertools.product(("i", "ui", "ll", "ull"), "fd"):
        yield from intrinsics(f"{integer}2{t}.{{rn,rz,rm,rp}}", t, [integer], "cvt", dtype=TYPES[t][1])
    clamps = "{,.relu}{,.satfinite}"
    yield from intrinsics(f"f2tf32.{{rn,rz}}{clamps}", "ui", "f", "cvt", dtype="tf32")
    yield from intrinsics("f2tf32.rna{,.satfinite}", "ui", "f", "cvt", dtype="tf32")
    for t in ("f16", "bf16"):
        dtype = TYPES[t][1]
        yield from intrinsics(f"f2{t}.{{rn,rz}}{clamps}", t, "f", "cvt", dtype=dtype)
        yield from intrinsics(f"ff2{t}x2.{{rn,rz}}{clamps}", f"{t}x2", "ff", "cvt_pack", dtype=dtype)
        yield from intrinsics(f"ff2{t}x2.rs{clamps}", f"{t}x2", "ffi", "cvt_pack", dtype=dtype)
    for t, dtype in NARROW.items():
        finite = "" if "8" in dtype else ".satfinite"
        yield from intrinsics(f"ff.to.{t}x2.rn{{,.relu}}{finite}", "us", "ff", "cvt_pack", dtype=dtype)
        yield from intrinsics(
            f"{t}x2.to.f16x2.rn{{,.relu}}", "f16x2", ["us"], "cvt_pair", source=dtype, dtype="float16"
        )
        if not finite:
            yield from intrinsics(
                f"f16x2.to.{t}x2.rn{{,.relu}}", "us", ["f16x2"], "cvt_pair", source="float16", dtype=dtype
            )
    scale, modes = "float8_e8m0fnu", "{rz,rp}{,.satfinite}"
    yield from intrinsics(f"ff.to.ue8m0x2.{modes}", "us", "ff", "cvt_pack", dtype=scale)
    yield from intrinsics(f"bf16x2.to.ue8m0x2.{modes}", "us", ["bf16x2"], "cvt_pair", source="bfloat16", dtype=scale)
    yield from intrinsics("ue8m0x2.to.bf16x2", "bf16x2", ["us"], "cvt_pair", source=scale, dtype="bfloat16")

    for predicate in ICmpPredicate:
        yield Case(f"icmp {predicate.ir}", "bool", ("ll", "ll"), "icmp", {"predicate": predicate})
    for flags, op in itertools.product(FastmathFlags.__members__.values(), ("add", "sub", "mul", "div")):
        yield Case(f"f{op} {flags.ir}", "f", ("f", "f"), op, {"fastmath": flags})


FOLDABLE = list(foldable())


@pytest.fixture(scope="module")
def machine():
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple("nvptx64-nvidia-cuda").create_target_machine(cpu="sm_100a", features="+ptx88")


def test_llvm_selects_the_same_instructions(machine):
    cases = [case for case in (*FOLDABLE, *others()) if case.name not in ("fcmp true", "fcmp false")]
    functions = []
    for index, case in enumerate(cases):
        names, result = [f"%{name}" for name in "abc"[: len(case.operands)]], TYPES[case.result][0]
        parameters = ", ".join(f"{TYPES[type_][0]} {name}" for type_, name in zip(case.operands, names, strict=True))
        functions.append(f"define {result} @case{index}({parameters}) {{ %r = {case.ir(names)} ret {result} %r }}")
    bodies = machine.emit_assembly(llvm.parse_assembly("\n".join(functions))).split(".visible .func")[1:]

    def words(opcode):
        """The order of qualifiers is free, and equality has no sign."""
        return sorted(re.sub(r"(eq|ne)\.[su]", r"\1.b", opcode).split("."))

    for case, body in zip(cases, bodies, strict=True):
        ours = OPS[case.op].parse(case.call()).ptx.mnemonic
        assert words(ours) in map(words, re.findall(r"^\s*([a-z]\S+)\s", body, re.MULTILINE)), (case.name, ours, body)


def fold_with_llvm(machine, case, rows):
    """The bits of the result for each row of operands, or None where LLVM does not fold."""
    source, result = TYPES[case.operands[0]][0], TYPES[case.result][0]
    integer = {"float": "i32", "double": "i64"}
    carrier = integer.get(result, result)
    lines = []
    for index, row in enumerate(rows):
        lines += [
            f"%r{index} = {case.ir([f'bitcast ({integer[source]} {bits} to {source})' for bits in row])}",
            f"%b{index} = bitcast {result} %r{index} to {carrier}",
            f"store volatile {carrier} %b{index}, ptr %out",
        ]
    module = llvm.parse_assembly("define void @f(ptr %out) {\n" + "\n".join(lines) + "\nret void }")
    passes = llvm.create_new_module_pass_manager()
    passes.add_sccp_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    stored = re.findall(r"store volatile \w+ (\S+),", str(module).replace("true", "1").replace("false", "0"))
    return [None if value.startswith("%") else int(value) % (1 << int(carrier[1:])) for value in stored]


@pytest.mark.parametrize("case", FOLDABLE, ids=lambda case: case.name)
def test_llvm_folds_to_the_same_bits(machine, case):
    fmt, dtype = {"f": F32, "d": F64}[case.operands[0]], TYPES[case.operands[0]][1]
    rows = list(zip(*operand_bits(fmt, len(case.operands), 28, seed=FOLDABLE.index(case)), strict=True))
    compared = 0
    for row, theirs in zip(rows, fold_with_llvm(machine, case, rows), strict=True):
        ours = folded_bits(fold_constants(case.call([constant(dtype, bits) for bits in row])))
        if theirs is None:
            continue
        if ours is None:
            assert case.result in "fd" and fmt.is_nan(np.array(theirs, fmt.storage)), row
        else:
            compared += 1
            assert hex(ours) == hex(theirs), [hex(bits) for bits in row]
    assert compared > len(rows) // 4


@pytest.mark.parametrize("case", FOLDABLE, ids=lambda case: case.name)
def test_the_queries_answer_what_the_intrinsics_name_says(machine, case):
    call, words = case.call(), case.name.split(".")
    assert queries.should_ftz(call) == ("ftz" in words)
    assert queries.denormal_mode(call) == ("preserve-sign" if "ftz" in words else "ieee")
    assert not queries.is_approximate(call)
    if "rounding" in case.modifiers:
        assert queries.rounding_mode(call) is case.modifiers["rounding"]
    if case.op in ("fmin", "fmax"):
        assert queries.propagates_nan(call) == ("nan" in words)
        assert queries.is_xorsign_abs(call) == ("xorsign" in words)
    if case.result in ("i", "ui", "ll", "ull"):
        assert queries.result_is_signed(call) == ("2u" not in case.name)
        nan = {"f": F32, "d": F64}[case.operands[0]].nan
        assert queries.nan_gives_zero(call) == (fold_with_llvm(machine, case, [[nan]]) == [0])
