"""Checks on the numbers that descriptors and messages are built from."""

import numpy as np

from xetile.base.dtypes import as_dtype


def as_integer(value: object, argument: str) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{argument} must be an integer, not {value!r}")
    return int(value)


def as_flag(value: object, argument: str) -> bool:
    """Any text would count as true, whatever it says."""
    if value is not None and not (isinstance(value, int | np.integer | np.bool_) and value in (0, 1)):
        raise TypeError(f"{argument} is {value!r}; use True or False")
    return bool(value)


def in_range(value: object, argument: str, low: int, high: int) -> int:
    number = as_integer(value, argument)
    if not low <= number <= high:
        raise ValueError(f"{argument}={number} is out of range; use {low} to {high}")
    return number


def one_of(value: object, argument: str, choices: tuple[int, ...]) -> int:
    number = as_integer(value, argument)
    if number not in choices:
        raise ValueError(f"{argument}={number} has no encoding; use one of {', '.join(map(str, choices))}")
    return number


def element_size(element: object, choices: tuple[int, ...] = (1, 2, 4, 8)) -> int:
    """The bytes in one element, which is given by its type or by that number."""
    if isinstance(element, str) and element == "tf32":
        element = 4
    elif not isinstance(element, int | np.integer):
        element = as_dtype(element, "element").itemsize
    return one_of(element, "element size in bytes", choices)
