"""Packs narrow types into integer registers, so that kernels need none of CUDA's slow-to-compile headers."""

from collections.abc import Sequence

from tvm.tirx.script import builder as T

from ..enums.nvvm import NVVMMemorySpace
from .statements import Expr, cast, nvvm, registers
from .tiles import size_of

NARROW_FLOATS = ("float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")


def wide_type(dtype: str) -> str:
    """Return the type in which a thread does arithmetic on `dtype`."""
    return "float32" if dtype in NARROW_FLOATS else dtype


def pack(values: Sequence[Expr], dtype: str) -> list[Expr]:
    """Convert values to `dtype`, and pack them into the registers of one vector access.

    Their count is a power of two.
    """
    size = size_of(dtype)
    if size >= 4:
        return [cast(value, dtype) for value in values]
    if dtype in NARROW_FLOATS:
        floats = [cast(value, "float32") for value in values] * (2 if len(values) == 1 else 1)
        parts = [nvvm.cvt_pack(*floats[at : at + 2], dtype=dtype) for at in range(0, len(floats), 2)]
        size *= min(2, len(values))
    else:
        # TVM cannot cast a negative constant to an unsigned type, so the mask comes first.
        parts = [cast(cast(value, dtype), "int32") & (1 << 8 * size) - 1 for value in values]
    per_word = min(len(parts), 4 // size)
    words = []
    for first in range(0, len(parts), per_word):
        word = cast(parts[first], "uint32")
        for at in range(1, per_word):
            word |= cast(parts[first + at], "uint32") << cast(8 * size * at, "uint32")
        words.append(cast(word, f"uint{8 * size * per_word}"))
    return words


def unpack(words: Sequence[Expr], count: int, dtype: str) -> list[Expr]:
    """The inverse of `pack`. The values have `wide_type(dtype)`."""
    size = size_of(dtype)
    if size >= 4:
        return list(words)
    shifted = [cast(words[at * size // 4], "uint32") >> cast(at * size % 4 * 8, "uint32") for at in range(count)]
    return [_from_low_bits(bits, dtype) for bits in shifted]


def _from_low_bits(bits: Expr, dtype: str) -> Expr:
    if dtype == "bfloat16":
        return T.reinterpret("float32", bits << cast(16, "uint32"))
    if dtype == "float16":
        return nvvm.cvt_float16_bits(cast(bits, "uint16"))
    if dtype == "float8_e8m0fnu":  # The smallest E8M0 value is subnormal in float32, and 0xFF is NaN.
        exponent = bits & cast(0xFF, "uint32")
        is_end = T.Or(exponent == 0, exponent == 0xFF)
        return T.reinterpret("float32", exponent << cast(23, "uint32") | cast(is_end, "uint32") << cast(22, "uint32"))
    if dtype in NARROW_FLOATS:
        return _from_low_bits(nvvm.cvt_pair(cast(bits, "uint16"), source=dtype, dtype="float16"), "float16")
    return cast(cast(bits, f"uint{8 * size_of(dtype)}"), dtype)


def word_layout(size: int, dtype: str) -> tuple[int, str]:
    """The count and the type of the registers that hold `size` bytes of `dtype`."""
    word = dtype if size_of(dtype) >= 4 else f"uint{8 * min(4, size)}"
    return size // size_of(word), word


def loaded_words(size: int, dtype: str) -> list[Expr]:
    count, word = word_layout(size, dtype)
    words = registers(count, word, "loaded")
    return [words[at] for at in range(count)]


def load_shared(address: Expr, count: int, dtype: str, space: NVVMMemorySpace = NVVMMemorySpace.Shared) -> list[Expr]:
    """Load `count` values with one vector access, and return the packed registers."""
    words = loaded_words(count * size_of(dtype), dtype)
    nvvm.load(words, address, space=space)
    return words


def load_global(address: Expr, count: int, dtype: str, inside: Expr = True) -> list[Expr]:
    """Load `count` values with one vector access, and unpack them. They are zero if `inside` is false."""
    words = loaded_words(count * size_of(dtype), dtype)
    load_words(words, address, inside)
    return unpack(words, count, dtype)


def load_words(words: Sequence[Expr], address: Expr, inside: Expr) -> None:
    if inside is True:
        nvvm.load(words, address)
    else:
        nvvm.load_or_zero(words, address, inside)
