"""The ops reach exactly the floating-point instructions that the assembler takes, target by target."""

import itertools
import re

import pytest
from support.float_ops import forms

from tirx_cuda.backend.toolchain import assemble
from tirx_cuda.errors import ToolchainError

FLOATS = ["f16", "bf16", "f32", "f64", "f16x2", "bf16x2", "f32x2"]
INTEGERS = [f"{sign}{bits}" for sign in "su" for bits in (8, 16, 32, 64)]
PAIRS = ["f16x2", "bf16x2", "e4m3x2", "e5m2x2", "e2m3x2", "e3m2x2", "e2m1x2", "ue8m0x2"]
IEEE = ["", "rn", "rz", "rm", "rp"]
ORDERS = [order + unordered for order in ("eq", "ne", "lt", "le", "gt", "ge") for unordered in ("", "u")]
KINDS = ["finite", "infinite", "number", "notanumber", "normal", "subnormal"]
REGISTERS = {"e2m1x2": "b8", "f16x2": "b32", "bf16x2": "b32", "f32x2": "b64", "s8": "b16", "u8": "b16"}

# Spellings that assemble, and that the ops leave out.
LEFT_OUT = [
    r"cvt\.r[nzmp](\.ftz)?\.f(32|64)\.bf16",  # exact, so there is nothing to round
    r"cvt\.(f16\.bf16|bf16\.f16)",  # inexact, so the op names its rounding
    r"fma\.rn\.sat\.oob\..*|fma\.r[zmp](\.oob)?(\.relu)?\.bf16.*|rcp\.r.\.ftz\.f64",  # not in the PTX ISA
]


def register(type_):
    return REGISTERS.get(type_) or ("b16" if type_.endswith("x2") else "b" + re.sub(r"\D", "", type_))


def opcodes(name, modes, flags, types):
    optional = [("", flag) for flag in flags]
    return [".".join(filter(None, parts)) for parts in itertools.product([name], modes, *optional, [types])]


def candidates():
    """Opcodes and their operands, from a grammar that is much looser than PTX's."""
    for type_ in FLOATS:
        r = register(type_)
        for names, modes, flags, arity in [
            ("add sub mul", IEEE, ["ftz", "sat"], 2),
            ("fma", IEEE, ["ftz", "sat", "oob", "relu"], 3),
            ("div", [*IEEE, "approx", "full"], ["ftz"], 2),
            ("rcp sqrt rsqrt sin cos lg2 ex2 tanh neg abs", [*IEEE, "approx"], ["ftz"], 1),
            ("min max", [""], ["ftz", "NaN", "xorsign.abs"], 2),
            ("copysign", [""], ["ftz"], 2),
        ]:
            for name in names.split():
                yield from ((opcode, [r] * (arity + 1)) for opcode in opcodes(name, modes, flags, type_))
        yield from ((opcode, ["pred", r]) for opcode in opcodes("testp", KINDS, [], type_))
        name, result, types = ("set", "b32", f"u32.{type_}") if "x2" in type_ else ("setp", "pred", type_)
        yield from ((opcode, [result, r, r]) for opcode in opcodes(name, [*ORDERS, "num", "nan"], ["ftz"], types))
    for name, narrow in itertools.product(("add", "sub", "fma"), ("f16", "bf16")):
        operands = ["b32", *["b16"] * (1 + (name == "fma")), "b32"]
        yield from ((opcode, operands) for opcode in opcodes(name, IEEE, ["ftz", "sat"], f"f32.{narrow}"))
    for name in ("min", "max"):
        yield from ((opcode, ["b32"] * 4) for opcode in opcodes(name, [""], ["ftz", "NaN"], "abs.f32"))

    modes = [*IEEE, "rna", "rni", "rzi", "rmi", "rpi"]
    for types in [*itertools.product(FLOATS[:4] + INTEGERS, repeat=2), ("tf32", "f32")]:
        if set(types) - set(INTEGERS):
            flags = ["ftz", "sat", "relu", "satfinite"] if "f32" in types else ["ftz", "sat"]
            yield from ((opcode, map(register, types)) for opcode in opcodes("cvt", modes, flags, ".".join(types)))
    for result, source in itertools.product(PAIRS, [*PAIRS, "f32"]):
        for opcode in opcodes("cvt", [*IEEE, "rs"], ["relu", "satfinite", "scaled::n2::ue8m0"], f"{result}.{source}"):
            extra = ["b32"] * ((source == "f32") + (".rs." in opcode)) + ["b16"] * ("scaled" in opcode)
            yield opcode, [register(result), register(source), *extra]


def assembled(statements, arch):
    """The opcodes of the statements that draw no error."""
    registers = "".join(f".reg .{type_} %{type_};" for type_ in ("pred", "b8", "b16", "b32", "b64"))
    head = f".version 9.2\n.target {arch}\n.address_size 64\n.entry kernel() {{ {registers}\n"
    with pytest.raises(ToolchainError, match="aborted due to errors") as refusal:
        assemble(head + "\n".join(statements) + "\n}", arch)
    refused = {int(line) for line in re.findall(r"line (\d+); error", str(refusal.value))}
    return [statement for line, statement in enumerate(statements, 5) if line not in refused]


@pytest.fixture(scope="module")
def statements():
    """What assembles on the target that has everything."""
    return assembled([f"{opcode} %{', %'.join(operands)};" for opcode, operands in candidates()], "sm_100a")


@pytest.mark.parametrize(
    "arch",
    ["sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_100f", "sm_100a", "sm_103a", "sm_110a", "sm_120"],
)
def test_the_ops_reach_what_assembles_and_nothing_else(statements, arch):
    accepted = {statement.split()[0] for statement in assembled([*statements, "neg.rn.f32 %b32, %b32;"], arch)}
    expected = {opcode for opcode in accepted if not re.fullmatch("|".join(LEFT_OUT), opcode)}
    reached = {
        opcode for opcode, form in forms().items() if opcode in form.ptx.text and arch in form.op.needs & form.ptx.needs
    }
    assert not reached ^ expected, f"refused: {sorted(reached - expected)}, out of reach: {sorted(expected - reached)}"
