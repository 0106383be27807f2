"""XeTLA's recorded answers, and a stand-in for a kernel's run-time integers."""

import json
import operator
from pathlib import Path

ORACLE = json.loads((Path(__file__).parents[1] / "data" / "xetla.json").read_text())


def as_tune(recorded):
    """An oracle dict in xetile's spelling: shapes as (m, n), policies by their short names."""
    tune = {key: tuple(reversed(value)) if isinstance(value, list) else value for key, value in recorded.items()}
    if "dispatch_policy" in tune:
        tune["dispatch_policy"] = tune["dispatch_policy"].removeprefix("dispatch_policy_")
    return tune


class RunTime:
    """A non-negative integer that can be computed with, but not branched on."""

    def __init__(self, value):
        assert value >= 0
        self.value = int(value)

    def __bool__(self):
        raise AssertionError("a kernel cannot branch on this")

    def __divmod__(self, other):
        return self // other, self % other

    def __rdivmod__(self, other):
        return other // self, other % self


def _method(function):
    return lambda self, other: RunTime(function(self.value, getattr(other, "value", other)))


for _name in "add", "sub", "mul", "floordiv", "mod", "and", "or", "lt", "le", "gt", "ge":
    _function = getattr(operator, f"__{_name}__")
    setattr(RunTime, f"__{_name}__", _method(_function))
    setattr(RunTime, f"__r{_name}__", _method(lambda a, b, function=_function: function(b, a)))


def values(results):
    return tuple(result.value for result in results)
