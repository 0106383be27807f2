"""Integer helpers. Kernels call them on run-time values too, so they are plain arithmetic without branches."""

from typing import Any

SIZE_LIMIT = 2**31 - 2**24  # of an extent, so that 32-bit coordinates can overhang


def lesser(a: Any, b: Any) -> Any:
    return a * (a < b) + b * (a >= b)


def cdiv(a: Any, b: Any) -> Any:
    return (a + b - 1) // b


def round_up(a: Any, b: Any) -> Any:
    return cdiv(a, b) * b


def next_power_of_two(a: int) -> int:
    """The least one that is not below a constant."""
    return 1 << max(a - 1, 0).bit_length()
