"""Shared-memory matrix descriptors, against CUTLASS's bits and the PTX ISA."""

import numpy as np
import pytest
from support import oracles

from tirx_cuda.errors import InvalidArgumentError
from tirx_cuda.nvvm.descriptors import encode_smem_descriptor

SWIZZLES = {"none": (0, 16), "32B": (32, 16), "64B": (64, 16), "128B": (128, 16), "128B_base32B": (128, 32)}
PLAIN = {"arch": 100, "leading_bytes": 16, "stride_bytes": 1024, "swizzle_bytes": 128}


@pytest.mark.parametrize("integer", [int, np.int32])
def test_every_cutlass_row(integer):
    for row in oracles.load("smem_desc.jsonl"):
        swizzle_bytes, atom_bytes = SWIZZLES[row["swizzle"]]
        assert row["descriptor"] == encode_smem_descriptor(
            arch=int(row["arch"].removeprefix("sm")),
            address=integer(row["address"]),
            leading_bytes=integer(row["leading_byte_offset"]),
            stride_bytes=integer(row["stride_byte_offset"]),
            swizzle_bytes=swizzle_bytes,
            atom_bytes=atom_bytes,
        )


@pytest.mark.parametrize(("option", "bits"), [({"base_offset": 5}, 5 << 49), ({"leading_is_address": True}, 1 << 52)])
def test_options_set_the_bits_that_the_isa_gives_them(option, bits):
    assert encode_smem_descriptor(**PLAIN, **option) == encode_smem_descriptor(**PLAIN) | bits


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"arch": 80}, "arch is 80, .* 90 or 100"),
        ({"address": 8}, "address is 8, .* a multiple of 16 from 0 to 262128"),
        ({"address": 1 << 18}, "address is 262144"),
        ({"leading_bytes": -16}, "leading_bytes is -16"),
        ({"stride_bytes": 1 << 18}, "stride_bytes is 262144"),
        ({"stride_bytes": 16.0}, "stride_bytes is 16.0"),
        ({"swizzle_bytes": 3}, "swizzle_bytes is 3, .* 0, 32, 64 or 128"),
        ({"swizzle_bytes": False}, "swizzle_bytes is False"),
        ({"base_offset": 8}, "base_offset is 8, .* from 0 to 7"),
        ({"base_offset": 1, "swizzle_bytes": 0}, "base_offset is 1, .* be 0"),
        ({"atom_bytes": 32, "arch": 90}, "atom_bytes is 32, but with arch=90"),
        ({"atom_bytes": 32, "swizzle_bytes": 64}, "atom_bytes is 32"),
        ({"leading_is_address": True, "arch": 90}, "leading_is_address is True"),
        ({"leading_is_address": True, "swizzle_bytes": 64}, "leading_is_address is True"),
        ({"leading_is_address": True, "atom_bytes": 32}, "atom_bytes is 32, but with leading_is_address"),
        ({"leading_is_address": True, "base_offset": 1}, "base_offset is 1, but with leading_is_address"),
    ],
)
def test_a_value_that_does_not_fit_raises(changes, message):
    with pytest.raises(InvalidArgumentError, match=message):
        encode_smem_descriptor(**PLAIN | changes)
