"""Each documented rule of cuTensorMapEncodeTiled, from both sides of its limit."""

import pytest
from cuda.bindings.driver import CUtensorMapDataType, CUtensorMapInterleave, CUtensorMapSwizzle

from tirx_cuda.errors import InvalidArgumentError
from tirx_cuda.ffi import TensorMapEncodeTiledAttr
from tirx_cuda.nvvm.descriptors import check_tensor_map


def element(name, dtype):
    return {
        "descriptor_dtype": dtype,
        "force_cu_dtype": int(getattr(CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{name}")),
    }


def swizzle(name):
    return int(getattr(CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{name}"))


def check(descriptor_dtype="float16", rank=3, **changes):
    shape = {"extents": [256] * rank, "strides": [1 << 20] * (rank - 1), "box": [32] * rank}
    shape |= {name: changes.pop(name) for name in (*shape, "element_strides", "address") if name in changes}
    check_tensor_map(TensorMapEncodeTiledAttr(descriptor_dtype, rank, **changes), **shape)


INTERLEAVED = {"interleave": int(CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_32B), "swizzle": swizzle("32B")}
PACKED_FP4 = element("16U4_ALIGN8B", "float4_e2m1fn")
PADDED_FP4 = {"descriptor_dtype": "float4_e2m1fn", "box": [128, 8, 1]}
PADDED_FP6 = element("16U6_ALIGN16B", "float6_e2m3fn") | {"box": [128, 8, 1]}


@pytest.mark.parametrize(
    ("given", "field", "legal", "illegal", "message"),
    [
        ({}, "descriptor_dtype", "float8_e5m2", "int16", "descriptor_dtype is 'int16'"),
        ({}, "force_cu_dtype", 9, 11, "force_cu_dtype is 11, but for float16 elements it must be -1, 1, 6 or 9"),
        ({}, "rank", 1, 0, "rank is 0, .* from 1 to 5"),
        ({}, "rank", 5, 6, "rank is 6"),
        ({"interleave": 1}, "rank", 3, 2, "rank is 2, but with interleave=1 it must be 3, 4 or 5"),
        ({}, "interleave", 1, 3, "interleave is 3"),
        (PADDED_FP6, "interleave", 0, 1, "interleave is 1, .*16U6_ALIGN16B"),
        ({}, "swizzle", swizzle("128B_ATOM_64B"), 7, "swizzle is 7"),
        (INTERLEAVED, "swizzle", swizzle("32B"), 0, "swizzle is 0, but with interleave=2 it must be 1"),
        (PADDED_FP4, "swizzle", swizzle("128B_ATOM_32B"), swizzle("128B_ATOM_64B"), "swizzle is 6, .* 0, 3 or 4"),
        (PADDED_FP6, "swizzle", swizzle("128B_ATOM_64B"), swizzle("64B"), "swizzle is 2"),
        ({}, "l2_promotion", 3, 4, "l2_promotion is 4"),
        (element("TFLOAT32", "float32"), "oob_fill", 1, 2, "oob_fill is 2"),
        ({"descriptor_dtype": "float8_e4m3fn"}, "oob_fill", 0, 1, "oob_fill is 1, .* UINT8"),
        (PADDED_FP4, "oob_fill", 0, 1, "oob_fill is 1"),
        ({}, "address", 16, 8, "address is 8, .* multiple of 16"),
        (INTERLEAVED, "address", 32, 16, "address is 16, .* multiple of 32"),
        (PADDED_FP6, "address", 32, 16, "address is 16"),
        ({}, "extents", [1, None, 1], [1, None, 0], r"extents\[2\] is 0"),
        ({}, "extents", [1 << 32, 1, 1], [(1 << 32) + 1, 1, 1], r"extents\[0\] is 4294967297"),
        ({}, "extents", [1, 1, 1], [1, 1], "extents is .* of length 3"),
        (PACKED_FP4, "extents", [2, 1, 1], [3, 1, 1], r"extents\[0\] is 3, .* multiple of 2"),
        (PADDED_FP4, "extents", [None, 1, 1], [64, 1, 1], r"extents\[0\] is 64, .* multiple of 128"),
        ({}, "strides", [None, 16], [None, 24], r"strides\[1\] is 24, .* multiple of 16"),
        ({}, "strides", [0, (1 << 40) - 16], [0, 1 << 40], r"strides\[1\] is 1099511627776"),
        ({}, "strides", [16, 16], [-16, 16], r"strides\[0\] is -16"),
        ({}, "strides", [16, 16], [2, 16, 16], "strides is .* of length 2"),
        (INTERLEAVED, "strides", [32, 32], [16, 32], r"strides\[0\] is 16, .* multiple of 32"),
        (PADDED_FP4, "strides", [32, 32], [32, 48], r"strides\[1\] is 48"),
        ({}, "box", [256, 256, 1], [256, 257, 1], r"box\[1\] is 257"),
        ({}, "box", [8, 1, 1], [8, None, 1], r"box\[1\] is None"),
        ({}, "box", [8, 1, 1], [4, 1, 1], r"box\[0\] is 4, .* multiple of 8"),
        ({"interleave": 1}, "box", [4, 1, 1], [0, 1, 1], r"box\[0\] is 0"),
        ({"swizzle": swizzle("32B")}, "box", [16, 1, 1], [24, 1, 1], r"box\[0\] is 24, .* 8 or 16"),
        ({"swizzle": swizzle("64B")}, "box", [32, 1, 1], [40, 1, 1], r"box\[0\] is 40"),
        ({"swizzle": swizzle("128B")}, "box", [64, 1, 1], [72, 1, 1], r"box\[0\] is 72, .* from 8 to 64"),
        (PACKED_FP4 | {"swizzle": swizzle("128B")}, "box", [256, 1, 1], [16, 1, 1], r"box\[0\] is 16"),
        (PADDED_FP6, "box", [128, 1, 1], [256, 1, 1], r"box\[0\] is 256, .* be 128"),
        ({}, "element_strides", [1, 8, 1], [1, 9, 1], r"element_strides\[1\] is 9"),
    ],
)
def test_rule(given, field, legal, illegal, message):
    check(**given | {field: legal})
    with pytest.raises(InvalidArgumentError, match=message):
        check(**given | {field: illegal})
