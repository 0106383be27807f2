"""UR's result codes, and the error that carries one."""

from enum import IntEnum
from typing import Any


class Result(IntEnum):
    """The values of `ur_result_t` that UR's encode functions return."""

    SUCCESS = 0
    INVALID_VALUE = 4
    UNSUPPORTED_FEATURE = 44
    INVALID_ARGUMENT = 45
    INVALID_NULL_HANDLE = 46
    INVALID_NULL_POINTER = 48
    INVALID_ENUMERATION = 53


class TensorMapError(ValueError):
    """A refused map. `rules` names every rule that it breaks, `rule` the first, and `result` is UR's code."""

    def __init__(self, message: str, rules: tuple[str, ...], result: Result) -> None:
        super().__init__(message)
        self.rules, self.rule, self.result = rules, rules[0], result

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.rules, self.result), vars(self)


def refusal(broken: dict[str, str], result: Result = Result.INVALID_VALUE) -> TensorMapError:
    """`broken` has, for each rule, a sentence with the argument, the cause and the mend."""
    reasons = ". ".join(f"{reason} (rule {rule})" for rule, reason in broken.items())
    return TensorMapError(f"{reasons} [UR_RESULT_ERROR_{result.name}]", tuple(broken), result)
