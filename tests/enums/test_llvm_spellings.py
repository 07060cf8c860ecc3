"""What LLVM itself parses and prints."""

import llvmlite.binding
import pytest

from tirx_cuda.enums import intrinsics, llvm


def reprint(source):
    module = llvmlite.binding.parse_assembly(source)
    module.verify()
    return str(module)


def in_function(statement):
    parameters = "ptr %p, ptr addrspace(1) %g, ptr addrspace(6) %t, i32 %i, float %x"
    return f"define void @f({parameters}) {{\n{statement}\nret void\n}}"


def replace(field):
    return f"call void @llvm.nvvm.tensormap.replace.{field}.p1(ptr addrspace(1) %g, i32 VALUE)"


MMA = "call void @llvm.nvvm.tcgen05.mma.tensor(ptr addrspace(6) %t, ptr addrspace(6) %t, i64 0, i32 0, i1 1, {})"


@pytest.mark.parametrize(
    ("family", "argument", "call"),
    [
        (intrinsics.Tcgen05MMAKind, "kind", MMA.format("i32 VALUE, i32 1, i32 0")),
        (intrinsics.Tcgen05CollectorUsageOp, "collector", MMA.format("i32 0, i32 1, i32 VALUE")),
        (intrinsics.TensormapElemType, "elemtype", replace("elemtype")),
        (intrinsics.TensormapInterleaveLayout, "interleave_layout", replace("interleave.layout")),
        (intrinsics.TensormapSwizzleMode, "swizzle_mode", replace("swizzle.mode")),
        (intrinsics.TensormapSwizzleAtomicity, "swizzle_atomicity", replace("swizzle.atomicity")),
        (intrinsics.TensormapFillMode, "fill_mode", replace("fill.mode")),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_an_immediate_prints_as_in_llvm(family, argument, call):
    for member in family:
        printed = reprint(in_function(call.replace("VALUE", str(member.value))))
        assert f"/* {argument}={member} */ i32 {member.value}" in printed


def test_a_calling_convention_is_what_llvm_prints_for_its_number():
    for member in llvm.CConv:
        printed = str(llvmlite.binding.parse_assembly(f"declare cc {member.value} void @f()"))
        assert f"declare {'' if member is llvm.CConv.C else member.ir + ' '}void @f" in " ".join(printed.split())


def atomic(member):
    return f"atomicrmw {member.ir} ptr %p, {'float %x' if member.name.startswith('f') else 'i32 %i'} monotonic"


def ordered(member):
    if member is llvm.AtomicOrdering.not_atomic:
        return f"load i32, ptr %p{member.ir}, align 4"
    if member is llvm.AtomicOrdering.unordered:
        return f"load atomic i32, ptr %p {member.ir}, align 4"
    return f"atomicrmw add ptr %p, i32 %i {member.ir}"


@pytest.mark.parametrize(
    ("family", "statement"),
    [
        (llvm.AtomicBinOp, atomic),
        (llvm.AtomicOrdering, ordered),
        (llvm.ICmpPredicate, lambda member: f"icmp {member.ir} i32 %i, 0"),
        (llvm.FCmpPredicate, lambda member: f"fcmp {member.ir} float %x, %x"),
        (llvm.FastmathFlags, lambda member: f"fadd {member.ir} float %x, %x"),
        (llvm.IntegerOverflowFlags, lambda member: f"add {member.ir} i32 %i, 1"),
        (llvm.GEPNoWrapFlags, lambda member: f"getelementptr {member.ir} i8, ptr %p, i32 %i"),
        (llvm.TailCallKind, lambda member: f"{member.ir} call void @g()"),
        (llvm.AsmDialect, lambda member: f'call void asm {member.ir} "", ""()'),
    ],
    ids=lambda value: value.__name__,
)
def test_instruction_keywords_survive_llvm(family, statement):
    for member in family.__members__.values():
        text = " ".join(statement(member).split())
        source = f"declare void @g()\n{in_function(text)}"
        assert text in str(llvmlite.binding.parse_assembly(source))


@pytest.mark.parametrize(
    ("family", "template"),
    [
        (llvm.Linkage, "@g = {} global [1 x i32]"),
        (llvm.Visibility, "@g = external {} global i32"),
        (llvm.UnnamedAddr, "@g = external {} global i32"),
    ],
)
def test_global_keywords_survive_llvm(family, template):
    for member in family:
        text = " ".join(template.format(member.ir).split())
        is_definition = family is llvm.Linkage and not member.ir.startswith("extern")
        assert text in reprint(text + " zeroinitializer" * is_definition)


def test_constrained_floating_point_takes_the_rounding_and_exception_names():
    for rounding in set(llvm.RoundingMode) - {llvm.RoundingMode.Invalid}:
        for exceptions in llvm.FPExceptionBehavior:
            names = f'metadata !"{rounding.ir}", metadata !"{exceptions.ir}"'
            call = f"call float @llvm.experimental.constrained.fadd.f32(float %x, float %x, {names})"
            assert names in reprint(in_function(call))


def test_debug_flags_are_what_llvm_prints_for_their_numbers():
    for member in llvm.DIFlags.__members__.values():
        if member:
            assert f"flags: {member.ir})" in reprint(f"!n = !{{!0}}\n!0 = !DIBasicType(flags: {member.value})")
    for member in llvm.DISubprogramFlags:
        source = f'!n = !{{!0}}\n!0 = distinct !DISubprogram(name: "f", spFlags: {member.value})'
        assert f"spFlags: {member.ir})" in str(llvmlite.binding.parse_assembly(source))
