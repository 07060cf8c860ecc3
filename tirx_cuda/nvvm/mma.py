"""`mma.sync`: an MMA over the registers of one warp."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, get_args

from ..enums.nvvm import FPRoundingMode, MMAB1Op, MMAIntOverflow, MMALayout, MMATypes
from .archs import ALL, Archs, family, since
from .asm import Ptx
from .op import Example, op
from .operands import B32, B16s, Outs, Registers, Values, require_count, require_one_of, require_range

Shape = Literal[
    "m8n8k4", "m8n8k16", "m8n8k32", "m8n8k128",
    "m16n8k4", "m16n8k8", "m16n8k16", "m16n8k32", "m16n8k64", "m16n8k128", "m16n8k256",
]  # fmt: skip
NarrowFloat = Literal["e4m3", "e5m2", "e3m2", "e2m3", "e2m1"]  # MMATypes has no member for these

_NARROW: tuple[str, ...] = get_args(NarrowFloat)
_FLOAT8 = _NARROW[:2]
_ROUNDINGS = (FPRoundingMode.NONE, FPRoundingMode.RN, FPRoundingMode.RM, FPRoundingMode.RP, FPRoundingMode.RZ)
# The bits of an element in a register, and the types of the registers that may hold it.
_WORDS = ("uint32", "int32")
FRAGMENTS: dict[str, tuple[int, tuple[str, ...]]] = {
    "f16": (16, (*_WORDS, "float16x2")),
    "bf16": (16, (*_WORDS, "bfloat16x2")),
    "tf32": (32, (*_WORDS, "float32")),
    "f32": (32, ("float32",)),
    "f64": (64, ("float64",)),
    "s32": (32, ("int32",)),
    "s8": (8, (*_WORDS, "int8x4")),
    "u8": (8, (*_WORDS, "uint8x4")),
    **dict.fromkeys(("s4", "u4"), (4, _WORDS)),
    "b1": (1, _WORDS),
    **dict.fromkeys(_NARROW, (8, _WORDS)),
}


@dataclass(frozen=True)
class _Inputs:
    """Types of A and B that mix with each other."""

    types: tuple[str, ...]
    accumulators: tuple[str, ...]  # the default first
    shapes: dict[str, int]  # with the first architecture that has each

    def accumulator_in(self, registers: Registers) -> str:
        holds = (name for name in self.accumulators if registers.dtype in FRAGMENTS[name][1])
        return next(holds, self.accumulators[0])


_INPUTS = (
    _Inputs(("f16",), ("f32", "f16"), {"m8n8k4": 75, "m16n8k8": 75, "m16n8k16": 80}),
    _Inputs(("bf16",), ("f32",), {"m16n8k8": 80, "m16n8k16": 80}),
    _Inputs(("tf32",), ("f32",), {"m16n8k4": 80, "m16n8k8": 80}),
    _Inputs(("f64",), ("f64",), {"m8n8k4": 80, "m16n8k4": 90, "m16n8k8": 90, "m16n8k16": 90}),
    _Inputs(("s8", "u8"), ("s32",), {"m8n8k16": 75, "m16n8k16": 80, "m16n8k32": 80}),
    _Inputs(("s4", "u4"), ("s32",), {"m8n8k32": 75, "m16n8k32": 80, "m16n8k64": 80}),
    _Inputs(("b1",), ("s32",), {"m8n8k128": 75, "m16n8k128": 80, "m16n8k256": 80}),
    _Inputs(_NARROW, ("f32", "f16"), {"m16n8k16": 89, "m16n8k32": 89}),
)
_INPUTS_OF = {name: inputs for inputs in _INPUTS for name in inputs.types}


def extents(shape: str) -> tuple[int, int, int]:
    m, n, k = map(int, re.findall(r"\d+", shape))
    return m, n, k


def _register_counts(shape: str, a_type: str, c_type: str, d_type: str) -> dict[str, int]:
    m, n, k = extents(shape)
    lanes = 8 if (shape, a_type) == ("m8n8k4", "f16") else 32  # there, a warp does four products
    matrices = {"d": (m * n, d_type), "a": (m * k, a_type), "b": (k * n, a_type), "c": (m * n, c_type)}
    return {name: size * min(FRAGMENTS[type_][0], 32) // 32 // lanes for name, (size, type_) in matrices.items()}


def require_fragment(name: str, registers: Registers, element: str, count: int, shape: str) -> None:
    require_one_of(f"the type of {name}", registers.dtype, FRAGMENTS[element][1], f"for {element} elements")
    require_count(name, registers, count, f"{shape} with {element}")


def overflow_qualifier(overflow: MMAIntOverflow, a_type: str) -> str:
    if a_type not in ("s8", "u8", "s4", "u4"):
        require_one_of("overflow", overflow, (MMAIntOverflow.wrapped,), f"with a_type {a_type}")
    return ".satfinite" * (overflow is MMAIntOverflow.satfinite)


def bit_operation(b1_op: MMAB1Op, a_type: str) -> tuple[str, Archs]:
    allowed = (MMAB1Op.xor_popc, MMAB1Op.and_popc) if a_type == "b1" else (MMAB1Op.none,)
    require_one_of("b1_op", b1_op, allowed, f"with a_type {a_type}")
    qualifier = "" if b1_op is MMAB1Op.none else "." + b1_op.name.replace("_", ".")
    return qualifier, since(80) if b1_op is MMAB1Op.and_popc else ALL


def _examples() -> Iterator[Example]:
    for inputs in _INPUTS:
        name = inputs.types[0]
        for shape in inputs.shapes:
            mixed = [("f16", "f32")] * ((shape, name) == ("m8n8k4", "f16"))
            for c_type, d_type in [*zip(inputs.accumulators, inputs.accumulators, strict=True), *mixed]:
                elements = {"d": d_type, "a": name, "b": name, "c": c_type}
                counts = _register_counts(shape, name, c_type, d_type)
                yield {key: [FRAGMENTS[elements[key]][1][0]] * count for key, count in counts.items()} | {
                    "shape": shape,
                    "a_type": name if name in _NARROW else MMATypes[name],
                    "c_type": MMATypes[c_type],
                    "d_type": MMATypes[d_type],
                }


@op(examples=_examples)
def mma_sync(
    d: Outs,
    a: Values,
    b: Values,
    c: Values,
    *,
    shape: Shape,
    a_type: MMATypes | NarrowFloat,
    b_type: MMATypes | NarrowFloat | None = None,
    c_type: MMATypes | None = None,
    d_type: MMATypes | None = None,
    a_layout: MMALayout = MMALayout.row,
    b_layout: MMALayout = MMALayout.col,
    overflow: MMAIntOverflow = MMAIntOverflow.wrapped,
    b1_op: MMAB1Op = MMAB1Op.none,
    rounding: FPRoundingMode = FPRoundingMode.NONE,
) -> Ptx:
    """`d = a @ b + c` over a warp's fragments, each a flat list of registers. `d` and `c` may be the same.

    Elements of under 32 bits are packed into 32-bit registers, where each narrow float takes a byte.
    B's type defaults to A's, and the types of C and D follow from their registers.
    """
    a_name, b_name = str(a_type), str(b_type or a_type)
    require_one_of("a_type", a_name, _INPUTS_OF)
    inputs, why = _INPUTS_OF[a_name], f"with a_type {a_name}"
    require_one_of("b_type", b_name, inputs.types, why)
    require_one_of("shape", shape, inputs.shapes, why)
    c_name, d_name = str(c_type or inputs.accumulator_in(c)), str(d_type or inputs.accumulator_in(d))
    require_one_of("c_type", c_name, inputs.accumulators, why)
    if (shape, a_name) == ("m8n8k4", "f16"):
        require_one_of("d_type", d_name, dict.fromkeys((c_name, "f32")), f"with c_type {c_name}")
    else:
        require_one_of("d_type", d_name, (c_name,), f"with c_type {c_name}")
        require_one_of("a_layout", a_layout, (MMALayout.row,), "except for m8n8k4 with f16")
        require_one_of("b_layout", b_layout, (MMALayout.col,), "except for m8n8k4 with f16")
    counts = _register_counts(shape, a_name, c_name, d_name)
    for name, registers, element in (("d", d, d_name), ("a", a, a_name), ("b", b, b_name), ("c", c, c_name)):
        require_fragment(name, registers, element, counts[name], shape)
    require_one_of("rounding", rounding, _ROUNDINGS if a_name == "f64" else _ROUNDINGS[:1], why)

    popc, needs = bit_operation(b1_op, a_name)
    qualifiers = overflow_qualifier(overflow, a_name) + f".{rounding}" * (rounding is not FPRoundingMode.NONE)
    if a_name in _NARROW and not {a_name, b_name} <= set(_FLOAT8):
        require_one_of("shape", shape, ("m16n8k32",), "with 4-bit or 6-bit floats")
        qualifiers, needs = ".kind::f8f6f4", family(120)
    return Ptx(
        f"mma.sync.aligned.{shape}.{a_layout}.{b_layout}{qualifiers}.{d_name}.{a_name}.{b_name}.{c_name}{popc} "
        f"{d}, {a}, {b}, {c};",
        needs=needs & since(inputs.shapes[shape]),
    )


# The scale types of each kind, with the numbers of scales that a row may have.
_SCALES = {"mxf8f6f4": {"ue8m0": (1,)}, "mxf4": {"ue8m0": (2,)}, "mxf4nvf4": {"ue8m0": (2, 4), "ue4m3": (4,)}}


@op(
    needs=family(120),
    examples=lambda: [
        {"d": ["float32"] * 4, "a": ["uint32"] * 4, "b": ["uint32"] * 2, "c": ["float32"] * 4} | selectors
        for selectors in ({}, {"a_selector": ["uint16"] * 2, "b_selector": ["uint16"] * 2})
    ],
)
def mma_sync_block_scaled(
    d: Outs,
    a: Values,
    b: Values,
    c: Values,
    a_scales: B32,
    b_scales: B32,
    a_selector: B16s | None = None,
    b_selector: B16s | None = None,
    *,
    kind: Literal["mxf8f6f4", "mxf4", "mxf4nvf4"],
    a_type: NarrowFloat,
    b_type: NarrowFloat | None = None,
    scale_type: Literal["ue8m0", "ue4m3"] = "ue8m0",
    scale_vector: Literal[1, 2, 4] | None = None,
) -> Ptx:
    """`mma_sync` with a scale for each block of K: m16n8k32 for mxf8f6f4, and m16n8k64 for the packed 4-bit kinds.

    A selector is `[byte, thread]`, and says where in a quad's scale registers the scales lie. It defaults to zeros.
    """
    b_type, why = b_type or a_type, f"with kind {kind}"
    shape, types = ("m16n8k32", _NARROW) if kind == "mxf8f6f4" else ("m16n8k64", ("e2m1",))
    require_one_of("a_type", a_type, types, why)
    require_one_of("b_type", b_type, types, why)
    require_one_of("scale_type", scale_type, _SCALES[kind], why)
    vector = scale_vector or _SCALES[kind][scale_type][0]
    require_one_of("scale_vector", vector, _SCALES[kind][scale_type], f"{why} and {scale_type} scales")
    for name, registers, element in (("d", d, "f32"), ("a", a, a_type), ("b", b, b_type), ("c", c, "f32")):
        require_fragment(name, registers, element, 2 if name == "b" else 4, shape)
    for name, selector, threads in (("a_selector", a_selector, 2), ("b_selector", b_selector, 4)):
        if selector is not None:
            require_count(name, selector, 2, "[byte, thread]")
            require_range(selector[0], 0, 4 - vector, multiple=vector)
            require_range(selector[1], 0, threads - 1)
    return Ptx(
        f"mma.sync.aligned.{shape}.row.col.kind::{kind}.block_scale.scale_vec::{vector}X.f32.{a_type}.{b_type}.f32."
        f"{scale_type} {d}, {a}, {b}, {c}, {a_scales}, {a_selector or '{0, 0}'}, {b_scales}, {b_selector or '{0, 0}'};"
    )
