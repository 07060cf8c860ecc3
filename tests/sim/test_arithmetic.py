"""Each instruction on registers against its definition in the PTX ISA, written on Python's integers and floats."""

import re

import numpy as np
import pytest
from support.simulation import run_ptx

EDGES = [0, 1, 2, 7, 8, 15, 16, 24, 31, 32, 33, 63, 64, 255, 256, 0x7FFF, 0x8000, 2**31 - 1, 2**31, 2**63, -2, -1]


def evaluate(statement, rows):
    """Runs a statement on rows of three integers. a16, a32 and a64 are the first, b and c the others, d the result."""
    names = re.sub(r"(?<= |{)([abcd])(16|32|64)\b", r"%\1_\2", statement)
    inputs = "".join(
        f"ld.global.b{bits} %{name}_{bits}, [%d1+{8 * i}];" for i, name in enumerate("abc") for bits in (16, 32, 64)
    )
    width = re.search(r"\bd(16|32|64)\b", statement)[1]
    registers = "".join(f".reg .b{bits} %a_{bits}, %b_{bits}, %c_{bits}, %d_{bits};" for bits in (16, 32, 64))
    data = np.array([[value % 2**64 for value in (*row, 0)] for row in rows], np.uint64)
    body = f"{registers} mad.wide.u32 %d1, %t, 32, %a0; {inputs} {names}; st.global.b{width} [%d1+24], %d_{width};"
    run_ptx(body, data, block=len(rows))
    return data[:, 3].tolist(), int(width)


def u(value, bits=32):
    return value % 2**bits


def s(value, bits=32):
    return u(value + 2 ** (bits - 1), bits) - 2 ** (bits - 1)


def clamp(value, low, high):
    return max(low, min(high, value))


def truncated(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def field(a, position, length, bits, signed):
    position, length = position & 255, length & 255
    sign = signed and length and a >> min(position + length - 1, bits - 1) & 1
    return sum((a >> position + i & 1 if i < length and position + i < bits else sign) << i for i in range(bits))


def insert(a, b, position, length):
    for i in range(min(length & 255, 32 - (position & 255))):
        b = b & ~(1 << (position & 255) + i) | (a >> i & 1) << (position & 255) + i
    return b


def permute(a, b, selectors):
    chosen = [(u(b) << 32 | u(a)) >> 8 * (selector & 7) & 255 for selector in selectors]
    return sum(
        (255 * (x >> 7) if each & 8 else x) << 8 * i for i, (x, each) in enumerate(zip(chosen, selectors, strict=True))
    )


def lookup(table, a, b, c):
    return sum((table >> (a >> i & 1) * 4 + (b >> i & 1) * 2 + (c >> i & 1) & 1) << i for i in range(32))


INTEGERS = {
    "add.sat.s32 d32, a32, b32": lambda a, b, c: clamp(s(a) + s(b), -(2**31), 2**31 - 1),
    "sub.s16 d16, a16, b16": lambda a, b, c: a - b,
    "add.s16x2 d32, a32, b32": lambda a, b, c: u(a + b, 16) | (a >> 16) + (b >> 16) << 16,
    "mul.hi.s32 d32, a32, b32": lambda a, b, c: s(a) * s(b) >> 32,
    "mul.hi.u64 d64, a64, b64": lambda a, b, c: u(a, 64) * u(b, 64) >> 64,
    "mul.hi.s64 d64, a64, b64": lambda a, b, c: s(a, 64) * s(b, 64) >> 64,
    "mul.wide.s16 d32, a16, b16": lambda a, b, c: s(a, 16) * s(b, 16),
    "mad.wide.u32 d64, a32, b32, c64": lambda a, b, c: u(a) * u(b) + c,
    "mad.wide.s32 d64, a32, -3, c64": lambda a, b, c: s(a) * -3 + c,
    "mad.hi.sat.s32 d32, a32, b32, c32": lambda a, b, c: clamp((s(a) * s(b) >> 32) + s(c), -(2**31), 2**31 - 1),
    "mul24.hi.s32 d32, a32, b32": lambda a, b, c: s(a, 24) * s(b, 24) >> 16,
    "mad24.lo.u32 d32, a32, b32, c32": lambda a, b, c: u(a, 24) * u(b, 24) + c,
    "or.b32 b32, b32, 2; div.s32 d32, a32, b32": lambda a, b, c: truncated(s(a), s(b | 2)),
    "or.b64 b64, b64, 2; rem.s64 d64, a64, b64": lambda a, b, c: a - truncated(s(a, 64), s(b | 2, 64)) * (b | 2),
    "or.b64 b64, b64, 1; div.u64 d64, a64, b64": lambda a, b, c: u(a, 64) // u(b | 1, 64),
    "min.relu.s32 d32, a32, b32": lambda a, b, c: max(min(s(a), s(b)), 0),
    "max.u16x2 d32, a32, b32": lambda a, b, c: max(u(a, 16), u(b, 16)) | max(u(a) >> 16, u(b) >> 16) << 16,
    "abs.s16 d16, a16": lambda a, b, c: abs(s(a, 16)),
    "sad.s32 d32, a32, b32, c32": lambda a, b, c: abs(s(a) - s(b)) + c,
    "dp4a.s32.u32 d32, a32, b32, c32": lambda a, b, c: c + sum(s(a >> i, 8) * u(b >> i, 8) for i in (0, 8, 16, 24)),
    "dp2a.hi.u32.s32 d32, a32, b32, c32": lambda a, b, c: c + u(a, 16) * s(b >> 16, 8) + (u(a) >> 16) * s(b >> 24, 8),
    "sub.cc.u32 a32, a32, b32; subc.u32 d32, c32, 5": lambda a, b, c: c - 5 - (u(a) < u(b)),
    "mad.lo.cc.u32 %r1, a32, b32, c32; madc.hi.u32 d32, a32, b32, 0": lambda a, b, c: u(a) * u(b) + u(c) >> 32,
    "shl.b16 d16, a16, b32": lambda a, b, c: a << min(u(b), 16),
    "shl.b64 d64, a64, b32": lambda a, b, c: a << min(u(b), 64),
    "shr.s32 d32, a32, b32": lambda a, b, c: s(a) >> u(b),
    "shr.u32 d32, a32, b32": lambda a, b, c: u(a) >> u(b),
    "shr.s64 d64, a64, b32": lambda a, b, c: s(a, 64) >> u(b),
    "shf.l.wrap.b32 d32, a32, b32, c32": lambda a, b, c: (b << 32 | u(a)) << c % 32 >> 32,
    "shf.r.clamp.b32 d32, a32, b32, c32": lambda a, b, c: (b << 32 | u(a)) >> min(u(c), 32),
    "bfe.s32 d32, a32, b32, c32": lambda a, b, c: field(a, b, c, 32, True),
    "bfe.u32 d32, a32, b32, c32": lambda a, b, c: field(a, b, c, 32, False),
    "bfe.s64 d64, a64, b32, c32": lambda a, b, c: field(a, b, c, 64, True),
    "bfi.b32 d32, a32, 0x12345678, b32, c32": lambda a, b, c: insert(a, 0x12345678, b, c),
    "bmsk.clamp.b32 d32, a32, b32": lambda a, b, c: 2 ** min(u(b), 32) - 1 << min(u(a), 32),
    "szext.clamp.s32 d32, a32, b32": lambda a, b, c: u(b) and s(a, min(u(b), 32)),
    "popc.b64 d32, a64": lambda a, b, c: u(a, 64).bit_count(),
    "clz.b32 d32, a32": lambda a, b, c: len(f"{u(a):032b}".partition("1")[0]),
    "brev.b32 d32, a32": lambda a, b, c: sum((a >> i & 1) << 31 - i for i in range(32)),
    "bfind.s32 d32, a32": lambda a, b, c: max([i for i in range(32) if a >> i & 1 != a >> 31 & 1], default=-1),
    "fns.b32 d32, a32, 4, 2": lambda a, b, c: [*(i for i in range(4, 32) if a >> i & 1), -1, -1][1],
    "cnot.b32 d32, a32": lambda a, b, c: u(a) == 0,
    "lop3.b32 d32, a32, b32, c32, 0xEA": lambda a, b, c: a & b | c,
    "lop3.b32 d32, a32, b32, c32, 0x1B": lambda a, b, c: lookup(0x1B, a, b, c),
    "prmt.b32 d32, a32, b32, c32": lambda a, b, c: permute(a, b, [c >> i & 15 for i in (0, 4, 8, 12)]),
    "prmt.b32.b4e d32, a32, b32, c32": lambda a, b, c: permute(a, b, [(c % 4 - i) % 8 for i in range(4)]),
    "prmt.b32.ecl d32, a32, b32, c32": lambda a, b, c: permute(a, b, [max(i, c % 4) for i in range(4)]),
    "cvt.s32.s8 d32, a32": lambda a, b, c: s(a, 8),
    "cvt.u64.s16 d64, a16": lambda a, b, c: s(a, 16),
    "cvt.sat.s8.u32 d32, a32": lambda a, b, c: min(u(a), 127),
    "cvt.sat.u32.s64 d32, a64": lambda a, b, c: clamp(s(a, 64), 0, 2**32 - 1),
    "cvt.pack.sat.s8.s32.b32 d32, a32, b32, c32": lambda a, b, c: (
        c << 16 | u(clamp(s(a), -128, 127), 8) << 8 | u(clamp(s(b), -128, 127), 8)
    ),
    "ld.global.s8 d64, [%d1]": lambda a, b, c: s(a, 8),
    "mov.b64 d64, {a16, b16, 7, c16}": lambda a, b, c: u(a, 16) | u(b, 16) << 16 | 7 << 32 | c << 48,
    "mov.b64 {_, d32}, a64": lambda a, b, c: a >> 32,
    "set.lt.u32.s32 d32, a32, b32": lambda a, b, c: -(s(a) < s(b)),
    "slct.b32.s32 d32, a32, b32, c32": lambda a, b, c: a if s(c) >= 0 else b,
    "setp.gt.s32 %p0, c32, 0; setp.lo.and.u32 %p1|%p2, a32, b32, !%p0; selp.b32 d32, 1, 0, %p2": lambda a, b, c: (
        u(a) >= u(b) and s(c) <= 0
    ),
}


@pytest.mark.parametrize("statement", INTEGERS)
def test_integers(statement):
    random = np.random.default_rng(0)
    pool = EDGES + random.integers(0, 2**64, len(EDGES), np.uint64).tolist()
    rows = [[pool[index] for index in row] for row in random.integers(0, len(pool), (512, 3))]
    results, width = evaluate(statement, rows)
    assert results == [u(INTEGERS[statement](*row), width) for row in rows]


def bits(dtype, *values):
    """The values side by side, the first lowest."""
    return int.from_bytes(np.array(values, dtype).tobytes(), "little")


def f(value):
    return bits("float32", value)


@pytest.mark.parametrize(
    ("statement", "operands", "expected"),
    [
        ("add.f32 d32, a32, b32", (f(np.inf), f(-np.inf)), 0x7FFFFFFF),
        ("mul.f32 d32, a32, b32", (0x7FC00123, f(2)), 0x7FFFFFFF),
        ("sub.f32 d32, a32, 0f3F000000", (f(3),), f(2.5)),
        ("add.rp.f32 d32, a32, b32", (f(1), f(2**-30)), f(1) + 1),
        ("mul.ftz.f32 d32, a32, b32", (f(2**-126), f(0.5)), 0),
        ("fma.rn.sat.f32 d32, a32, b32, c32", (f(2), f(3), f(1)), f(1)),
        ("fma.rn.relu.f16x2 d32, a32, b32, c32", (bits("f2", 2, 3), bits("f2", 4, -5), 0), bits("f2", 8, 0)),
        ("fma.rn.oob.f16 d16, a16, b16, c16", (0x7FF7, bits("f2", 4), bits("f2", 1)), 0),
        ("sub.bf16x2 d32, a32, b32", (bits("bfloat16", 9, 1), bits("bfloat16", 2, 3)), bits("bfloat16", 7, -2)),
        ("tanh.approx.f16x2 d32, a32", (bits("f2", 0, 20),), bits("f2", 0, 1)),
        ("ex2.approx.ftz.f32 d32, a32", (f(-3),), f(0.125)),
        ("div.full.f32 d32, a32, b32", (f(3), f(4)), f(0.75)),
        ("max.NaN.f32 d32, a32, b32", (f(3), f(np.nan)), 0x7FFFFFFF),
        ("min.xorsign.abs.f32 d32, a32, b32", (f(-3), f(2)), f(-2)),
        ("copysign.f32 d32, a32, b32", (f(-3), f(2)), f(-2)),
        ("set.gt.f16x2.f16x2 d32, a32, b32", (bits("f2", 1, 5), bits("f2", 2, 2)), bits("f2", 0, 1)),
        ("set.ltu.f32.f32 d32, a32, b32", (f(np.nan), f(0)), f(1)),
        ("cvt.rn.bf16x2.f32 d32, a32, b32", (f(1), f(257)), bits("bfloat16", 256, 1)),
        ("cvt.rn.satfinite.e4m3x2.f32 d16, a32, b32", (f(1000), f(-1)), bits("float8_e4m3fn", -1, 448)),
        ("cvt.rn.f16x2.e5m2x2 d32, a16", (bits("float8_e5m2", 3, -4),), bits("f2", 3, -4)),
        ("cvt.rna.tf32.f32 d32, a32", (f(1 + 2**-11),), f(1 + 2**-10)),
        ("cvt.rzi.s16.f32 d32, a32", (f(-1e9),), u(-32768)),
        ("cvt.rmi.f32.f32 d32, a32", (f(-0.5),), f(-1)),
        ("cvt.rz.f32.u64 d32, a64", (2**40 - 1,), f(2**40) - 1),
    ],
)
def test_floating_point_operands_and_modifiers(statement, operands, expected):
    assert evaluate(statement, [(*operands, 0, 0)[:3]])[0] == [expected]
