"""The sizes and types that routed problems can have."""

from ...errors import InvalidArgumentError

VECTOR = 8  # elements in 16 bytes
INDEX_DTYPES = ("int32", "int64")
MAX_EXPERTS = 1024  # each has a thread of the sort


def most_choices(width: int) -> int:
    """Of rows that are so wide. Their numbers, their tiles and their vectors are all counted in 32 bits."""
    return min(1 << 30, (1 << 34) // width)


def require_experts(count: int) -> None:
    if count > MAX_EXPERTS:
        raise InvalidArgumentError(f"There are {count} experts, but the limit is {MAX_EXPERTS}.")


def require_whole_vectors(**widths: int) -> None:
    for name, width in widths.items():
        if width % VECTOR:
            raise InvalidArgumentError(
                f"{name} is {width}, but rows move in pieces of 16 bytes, so it must be a multiple of {VECTOR}. "
                "Pad the weights with zeros."
            )
