"""The 64-bit descriptor of a matrix in shared memory, as `wgmma` (sm_90) and `tcgen05` (sm_100) read it."""

from .rules import integer_in, one_of

# An address or an offset is stored in 14 bits, in units of 16 bytes.
_ADDRESSES = range(0, 1 << 18, 16)

# (swizzle bytes, atom bytes) -> bits 61 to 63. sm_90 has only the upper two of them.
_SWIZZLE_BITS = {(0, 16): 0, (128, 32): 1, (128, 16): 2, (64, 16): 4, (32, 16): 6}

_SM_100_VERSION = 1 << 46


def encode_smem_descriptor(
    *,
    arch: int,
    address: int = 0,
    leading_bytes: int,
    stride_bytes: int,
    swizzle_bytes: int,
    base_offset: int = 0,
    atom_bytes: int = 16,
    leading_is_address: bool = False,
) -> int:
    """Check the fields of a shared-memory matrix descriptor, and return its 64 bits.

    The address is the low 14 bits, so a kernel may encode address 0 and add `address >> 4` at run time.

    Args:
        arch: 90 for `wgmma`, or 100 for `tcgen05` on every chip that has it.
        address: The matrix's byte address in the CTA's shared memory.
        leading_bytes: The leading-dimension byte offset.
        stride_bytes: The stride-dimension byte offset.
        swizzle_bytes: 32, 64 or 128, or 0 for no swizzle.
        base_offset: Bits 7 to 9 of the address at which the swizzle pattern starts, if that is not
            a multiple of the pattern's size (8 rows of `swizzle_bytes`).
        atom_bytes: The size of the chunks that the swizzle moves. 32 is for transposed tf32 operands of `tcgen05`.
        leading_is_address: `leading_bytes` is an address, not an offset. Only sm_103a reads this, for K = 96.
    """
    context = "in a shared-memory descriptor"
    arch = integer_in("arch", arch, (90, 100), context)
    address = integer_in("address", address, _ADDRESSES, context)
    leading_bytes = integer_in("leading_bytes", leading_bytes, _ADDRESSES, context)
    stride_bytes = integer_in("stride_bytes", stride_bytes, _ADDRESSES, context)
    swizzle_bytes = integer_in("swizzle_bytes", swizzle_bytes, (0, 32, 64, 128), context)

    context = f"with arch={arch} and swizzle_bytes={swizzle_bytes}"
    has_wide_modes = (arch, swizzle_bytes) == (100, 128)
    atom_bytes = integer_in("atom_bytes", atom_bytes, (16, 32) if has_wide_modes else (16,), context)
    base_offset = integer_in("base_offset", base_offset, range(8 if swizzle_bytes else 1), context)
    if one_of("leading_is_address", leading_is_address, (False, True) if has_wide_modes else (False,), context):
        integer_in("atom_bytes", atom_bytes, (16,), "with leading_is_address")
        integer_in("base_offset", base_offset, (0,), "with leading_is_address")

    return (
        address >> 4
        | leading_bytes >> 4 << 16
        | stride_bytes >> 4 << 32
        | (_SM_100_VERSION if arch == 100 else 0)
        | base_offset << 49
        | leading_is_address << 52
        | _SWIZZLE_BITS[swizzle_bytes, atom_bytes] << 61
    )
