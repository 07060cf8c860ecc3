"""tcgen05 instruction descriptors, against CUTLASS's bits and the PTX ISA's tables."""

import contextlib
import itertools
import random
import re

import pytest
import tvm
import tvm_ffi
from support import oracles

from tirx_cuda.errors import InvalidArgumentError
from tirx_cuda.ffi import TCGen05InstrDescriptorAttrs, TCGen05InstrDescriptorBlockScaledAttrs
from tirx_cuda.nvvm.descriptors import decode_instr_descriptor, encode_instr_descriptor

E4M3, E2M3, E2M1, UE8M0 = "float8_e4m3fn", "float6_e2m3fn", "float4_e2m1fn", "float8_e8m0fnu"
# Kind -> D, A and B, scales, K.
TYPES = {
    "f16": ("float32", "float16", None, 16),
    "tf32": ("float32", "tf32", None, 8),
    "f8f6f4": ("float32", E4M3, None, 32),
    "i8": ("int32", "int8", None, 32),
    "mxf8f6f4": ("float32", E4M3, UE8M0, 32),
    "mxf4": ("float32", E2M1, UE8M0, 64),
    "mxf4nvf4": ("float32", E2M1, E4M3, 64),
}
ROWS = oracles.load("instr_desc_dense.jsonl") + oracles.load("instr_desc_block_scaled.jsonl")


def build(fields):
    node = TCGen05InstrDescriptorBlockScaledAttrs if "sfa_dtype" in fields else TCGen05InstrDescriptorAttrs
    return node(**{name: value for name, value in fields.items() if name not in ("kind", "descriptor")})


def attrs_of(kind, **changes):
    d, ab, scales, k = TYPES[kind]
    fields = {"d_dtype": d, "a_dtype": ab, "b_dtype": ab, "M": 128, "N": 64, "trans_a": False, "trans_b": False}
    fields["K"] = 2 * k if changes.get("is_sparse") else k
    return build(fields | ({"sfa_dtype": scales, "sfb_dtype": scales} if scales else {}) | changes)


@pytest.mark.parametrize("kind", TYPES)
def test_every_cutlass_row_encodes_and_decodes(kind):
    rows = [row for row in ROWS if row["kind"] == kind]
    assert rows
    for row in rows:
        assert encode_instr_descriptor(build(row)) == row["descriptor"], row
        attrs, options = decode_instr_descriptor(row["descriptor"], kind, n_cta_groups=row["n_cta_groups"])
        assert tvm_ffi.structural_equal(attrs, build(row)), row
        assert options == ({"block_size": 16} if (kind, row.get("sfa_dtype")) == ("mxf4nvf4", UE8M0) else {})


def steps(step):
    return list(range(step, 257, step))


# The ISA's table of kinds and shapes: kinds, .ws, CTA group, sparsities, M, N.
FLOATS, SCALED, EITHER = ["f16", "tf32", "f8f6f4"], ["mxf8f6f4", "mxf4", "mxf4nvf4"], [False, True]
SHAPES = [
    (FLOATS, False, 1, EITHER, [64, 128], steps(8)),
    (FLOATS, False, 2, EITHER, [128, 256], steps(16)),
    (["i8"], False, 1, EITHER, [64, 128], [8, 24, *steps(16)]),
    (["i8"], False, 2, EITHER, [128, 256], steps(32)),
    ([*FLOATS, "i8"], True, 1, [False], [32, 64, 128], [64, 128, 256]),
    ([*FLOATS, "i8"], True, 1, [True], [32, 64, 128], [64, 128]),
    (SCALED, False, 1, EITHER, [128], steps(8)),
    (SCALED, False, 2, [False], [128, 256], steps(16)),
    (SCALED, False, 2, [True], [256], steps(16)),
]


@pytest.mark.parametrize("kind", TYPES)
def test_exactly_the_shapes_of_the_isa_are_accepted(kind):
    legal = {
        shape
        for kinds, ws, groups, *ranges in SHAPES
        if kind in kinds
        for shape in itertools.product([ws], [groups], *ranges)
    }
    accepted = set()
    for shape in itertools.product(EITHER, [1, 2], EITHER, [0, 32, 64, 96, 128, 256, 512], [0, 4, *steps(8), 264]):
        ws, groups, sparse, m, n = shape
        with contextlib.suppress(InvalidArgumentError):
            encode_instr_descriptor(attrs_of(kind, n_cta_groups=groups, is_sparse=sparse, M=m, N=n), ws=ws)
            accepted.add(shape)
    assert accepted == legal


K96 = {"K": 96, "M": 256, "n_cta_groups": 2}


@pytest.mark.parametrize(
    ("kind", "changes", "options", "bits"),
    [
        ("f16", {"is_sparse": True}, {"sparsity_selector": 3}, 0b11),
        ("tf32", {"is_sparse": True}, {"sparsity_selector": 1}, 0b01),
        ("i8", {}, {"ws": True, "max_shift": 8}, 1 << 30),
        ("f16", {}, {"ws": True, "max_shift": 32}, 3 << 30),
        ("mxf8f6f4", {}, {"sfa_id": 1, "sfb_id": 3}, 1 << 29 | 3 << 4),
        ("mxf4", {}, {"sfa_id": 2}, 2 << 29),
        ("mxf4", K96, {"sfa_id": 3, "sfb_id": 1}, 3 << 29 | 1 << 4),
        ("mxf4nvf4", K96, {"sfb_id": 2}, 2 << 4),
    ],
)
def test_options_set_the_bits_that_the_isa_gives_them(kind, changes, options, bits):
    attrs = attrs_of(kind, **changes)
    descriptor = encode_instr_descriptor(attrs, **options)
    assert descriptor == encode_instr_descriptor(attrs) | bits
    ws = options.get("ws", False)
    assert decode_instr_descriptor(descriptor, kind, n_cta_groups=attrs.n_cta_groups, ws=ws)[1] == options


@pytest.mark.parametrize(
    ("kind", "changes", "options", "message"),
    [
        ("f16", {"a_dtype": "float32"}, {}, "a_dtype is 'float32', .* 'tf32'"),
        ("f16", {"b_dtype": "bfloat16"}, {}, "b_dtype is 'bfloat16', .* be 'float16'"),
        ("f8f6f4", {"b_dtype": "int8"}, {}, "b_dtype is 'int8', .* 'float8_e5m2'"),
        ("f16", {"a_dtype": "bfloat16", "b_dtype": "bfloat16", "d_dtype": "float16"}, {}, "d_dtype .* be 'float32'"),
        ("tf32", {"d_dtype": "float16"}, {}, "d_dtype is 'float16'"),
        ("i8", {"d_dtype": "float32"}, {}, "d_dtype is 'float32', .* be 'int32'"),
        ("i8", {"neg_a": True}, {}, "neg_a is True, but for kind::i8 it must be False"),
        ("i8", {"neg_b": True}, {}, "neg_b is True"),
        ("f16", {"sat_d": True}, {}, "sat_d is True"),
        ("f16", {"n_cta_groups": 3}, {}, "n_cta_groups is 3, .* 1 or 2"),
        ("f16", {"N": 12}, {}, "N is 12, .* a multiple of 8 from 8 to 256"),
        ("f16", {"K": 32}, {}, "K is 32, but for dense kind::f16 .* be 16"),
        ("f16", {"is_sparse": True, "K": 16}, {}, "K is 16, but for sparse kind::f16 .* be 32"),
        ("f8f6f4", {"trans_b": True, "N": 8}, {}, "N is 8, but for a transposed 8-bit B .* multiple of 16"),
        ("i8", {"trans_b": True, "N": 24}, {}, "N is 24, but for a transposed"),
        ("mxf8f6f4", {"trans_b": True, "N": 48, "n_cta_groups": 2}, {}, "N is 48, .* multiple of 32"),
        ("f8f6f4", {"a_dtype": E2M3, "trans_a": True}, {}, "trans_a is True, .* K-major"),
        ("mxf8f6f4", {"b_dtype": E2M1, "trans_b": True}, {}, "trans_b is True"),
        ("mxf4", {"trans_a": True}, {}, "trans_a is True"),
        ("mxf4nvf4", {"trans_b": True}, {}, "trans_b is True"),
        ("mxf8f6f4", {"a_dtype": "float16"}, {}, "a_dtype is 'float16', but with scale factors"),
        ("mxf8f6f4", {"d_dtype": "float16"}, {}, "d_dtype is 'float16'"),
        ("mxf8f6f4", {"sfa_dtype": E4M3, "sfb_dtype": E4M3}, {}, "sfa_dtype is 'float8_e4m3fn', .* 'float8_e8m0fnu'"),
        ("mxf4", {"sfa_dtype": "float16"}, {}, "sfa_dtype is 'float16'"),
        ("mxf4", {"sfb_dtype": E4M3}, {}, "sfb_dtype is 'float8_e4m3fn'"),
        ("mxf4", {"K": 128}, {}, "K is 128, .* 32, 64 or 96"),
        ("mxf4", {"a_dtype": E4M3}, {}, "K is 64, .* be 32"),
        ("mxf4", K96 | {"M": 128}, {}, "K is 96, .* M=128 it must be 64"),
        ("mxf4nvf4", K96 | {"is_sparse": True}, {}, "K is 96, .* be 128"),
        ("mxf4nvf4", {"K": 32}, {}, "K is 32, .* be 64"),
        ("mxf8f6f4", K96, {}, "K is 96, .* be 32"),
        ("f16", {}, {"block_size": 32}, "block_size is 32, but without scale factors"),
        ("mxf8f6f4", {}, {"block_size": 16}, "block_size is 16, .* be 32"),
        ("mxf4nvf4", {}, {"block_size": 32}, "block_size is 32, .* be 16"),
        ("mxf4", {}, {"block_size": 8}, "block_size is 8, .* 16 or 32"),
        ("mxf4", {}, {"sfa_id": 1}, "sfa_id is 1, .* 0 or 2"),
        ("mxf4", {}, {"sfb_id": 2, "block_size": 16}, "sfb_id is 2, .* be 0"),
        ("mxf4nvf4", K96, {"sfa_id": 1}, "sfa_id is 1, .* 0 or 2"),
        ("mxf8f6f4", {}, {"sfb_id": 4}, "sfb_id is 4"),
        ("f16", {}, {"sfa_id": 1}, "sfa_id is 1"),
        ("f16", {}, {"sparsity_selector": 1}, "sparsity_selector is 1, but for dense"),
        ("i8", {"is_sparse": True}, {"sparsity_selector": 1}, "sparsity_selector is 1"),
        ("f16", {}, {"max_shift": 8}, "max_shift is 8, but with ws=False"),
        ("f16", {}, {"ws": True, "max_shift": 4}, "max_shift is 4, .* 0, 8, 16 or 32"),
    ],
)
def test_a_broken_rule_names_the_field_its_value_and_what_is_allowed(kind, changes, options, message):
    with pytest.raises(InvalidArgumentError, match=message):
        encode_instr_descriptor(attrs_of(kind, **changes), **options)


def test_a_node_from_json_is_checked_too():
    stored = tvm.ir.save_json(attrs_of("f16")).replace('"N":64', '"N":512')
    with pytest.raises(InvalidArgumentError, match="N is 512"):
        encode_instr_descriptor(tvm.ir.load_json(stored))


def test_only_the_two_nodes_are_taken():
    with pytest.raises(InvalidArgumentError, match="must be a TCGen05InstrDescriptorAttrs"):
        encode_instr_descriptor({"M": 128})


def test_a_flipped_bit_is_refused_or_decodes_to_something_else():
    for row in random.Random(0).sample(ROWS, 40):
        for bit in range(32):
            flipped = row["descriptor"] ^ 1 << bit
            with contextlib.suppress(InvalidArgumentError):
                attrs, options = decode_instr_descriptor(flipped, row["kind"], n_cta_groups=row["n_cta_groups"])
                assert encode_instr_descriptor(attrs, **options) == flipped
                assert bit != 6


@pytest.mark.parametrize(
    ("kind", "flip", "message"),
    [
        ("f16", 1 << 23, "reserved bits 0x00800000"),
        ("f16", 2 << 7, "the code of a_dtype is 2"),
        ("f16", 1 << 32, "descriptor is"),
        ("mxf4", 1 << 23, "sfa_dtype is 'float8_e4m3fn'"),
        ("mxf8f6f4", 1 << 31, "K is 96"),
    ],
)
def test_decoding_names_the_bad_bits(kind, flip, message):
    with pytest.raises(InvalidArgumentError, match=re.escape(message)):
        decode_instr_descriptor(encode_instr_descriptor(attrs_of(kind)) ^ flip, kind)
