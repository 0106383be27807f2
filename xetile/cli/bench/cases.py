"""The cases: the shapes of products, and the jobs that `workloads/suite.toml` describes."""

import itertools
import json
import math
import random
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, fields
from importlib import resources
from typing import Any

import numpy as np

from xetile.base.checks import as_flag
from xetile.base.dtypes import DType, float32
from xetile.cli.bench.work import Host, Input
from xetile.cli.type_names import result_type

Table = Mapping[str, Any]  # It holds whatever JSON or TOML can.

MAX_BYTES, MAX_OPERATIONS = 4e9, 300e9  # The limits of "all", and of the suite on a CPU.
_WORKLOADS = resources.files(__package__) / "workloads"


@dataclass(frozen=True)
class Job:
    """One operation, with its sizes and options, in one type and through one interface."""

    group: str
    operation: str
    name: str
    arguments: Table
    dtype: str
    interface: str = "device"  # The library whose arrays xetile is given, or "patch_dpnp".
    clock: str = "device"  # On a GPU, "host" leaves out the kernels, and "graph" the launches.

    def __str__(self) -> str:
        return f"{self.operation} {self.name}"


@dataclass(frozen=True)
class Case:
    """C[batch, m, n] = op(A) op(B), where `order` is the memory order of all three matrices."""

    name: str
    m: int
    n: int
    k: int
    batch: int = 1
    trans_a: bool = False
    trans_b: bool = False
    order: str = "C"
    quick: bool = False

    def __post_init__(self) -> None:
        if min(self.batch, self.m, self.n, self.k) < 1:
            raise ValueError(f"shapes: {self.name!r} has nothing to time; make every size at least 1")
        as_flag(self.trans_a, "trans_a"), as_flag(self.trans_b, "trans_b")
        if self.order not in ("C", "F"):
            raise ValueError(f"order: {self.order!r} is not a memory order; use 'C' or 'F'")

    @property
    def operations(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k

    def operations_in(self, dtype: DType) -> int:
        """A complex multiply-add is four real ones."""
        return self.operations * (4 if dtype.kind == "c" else 1)

    def nbytes(self, dtype: DType) -> int:
        """The size of A, B and C together."""
        result = result_type(dtype)
        return self.batch * ((self.m + self.n) * self.k * dtype.itemsize + self.m * self.n * result.itemsize)

    def inputs(self, dtype: DType) -> tuple[Input, Input]:
        """`a` and `b` such that a row-major `a @ b` is the case's work.

        Every library returns a row-major result, and a column-major C is a row-major Cᵀ. So a case of order F gives
        op(B)ᵀ and op(A)ᵀ: all three matrices then lie in memory as the case says.
        """
        batch = (self.batch,) if self.batch > 1 else ()
        sides = [(self.m, self.trans_a), (self.n, self.trans_b)]
        (rows, turn_a), (columns, turn_b) = sides if self.order == "C" else reversed(sides)
        scale = self.k**-0.5 if dtype.kind == "b" else 1  # About a third of the results are then false.
        return (
            Input((*batch, rows, self.k), dtype, scale, turn_a),
            Input((*batch, self.k, columns), dtype, scale, turn_b),
        )

    def job(self, dtype: str) -> Job:
        arguments = {key: value for key, value in asdict(self).items() if key not in ("name", "quick")}
        return Job("products", "gemm", self.name, arguments, dtype)


def operands(case: Case, dtype: DType) -> tuple[Host, Host]:
    """The case's inputs, with seeded and signed random elements."""
    rng = np.random.default_rng(0)
    a, b = case.inputs(dtype)
    return a.draw(rng), b.draw(rng)


def workload(name: str) -> list[Table]:
    return list(json.loads((_WORKLOADS / f"{name}.json").read_text())["cases"])


def select(*shapes: str) -> list[Case]:
    """The cases for each of "quick", "all", "MxNxK" or a part of a workload's name, in order and once each."""
    known = [Case(**{field.name: row[field.name] for field in fields(Case)}) for row in workload("gemm")]
    chosen: list[Case] = []
    for shape in shapes:
        if shape == "quick":
            chosen += [case for case in known if case.quick]
        elif shape == "all":
            chosen += [c for c in known if c.nbytes(float32) <= MAX_BYTES and c.operations <= MAX_OPERATIONS]
        elif sizes := re.fullmatch(r"(\d+)x(\d+)x(\d+)", shape):
            chosen.append(Case(shape, int(sizes[1]), int(sizes[2]), int(sizes[3])))
        elif shape and (named := [case for case in known if shape in case.name]):
            chosen += named
        else:
            raise ValueError(f"shapes: no workload's name has {shape!r}; use quick, all, MxNxK or a name from --list")
    return list(dict.fromkeys(chosen))


def among(names: Iterable[str], known: Iterable[str], argument: str) -> list[str]:
    """`names` once each, all of which must be known."""
    chosen, known = list(dict.fromkeys([names] if isinstance(names, str) else names)), list(dict.fromkeys(known))
    for name in chosen:
        if name not in known:
            raise ValueError(f"{argument}: {name!r} is unknown; choose from {', '.join(known)}")
    return chosen


def _words(arguments: Table) -> list[str]:
    def text(value: object) -> str:
        if not isinstance(value, list):
            return str(value)
        return ("x" if all(isinstance(x, int) for x in value) else ",").join(map(text, value))

    shown = {key: value for key, value in arguments.items() if value not in ("", [], None) and value is not False}
    return [key if value is True else f"{key}={text(value)}" for key, value in shown.items()]


def _drawn(bounds: list[Any], rng: random.Random) -> object:
    """A size between two bounds, with every power of two as likely; or a list of such sizes."""
    if isinstance(bounds[0], list):
        return [_drawn(pair, rng) for pair in bounds]
    return round(math.exp(rng.uniform(math.log(bounds[0]), math.log(bounds[1]))))


def _jobs_of(group: str, entry: Table, sets: Table, rng: random.Random) -> Iterator[Job]:
    def listed(key: str, default: str = "") -> list[str]:
        return [name for word in entry.get(key, default).split() for name in sets.get(word, word).split()]

    rows: list[Table] = entry.get("each", [{}])
    if "workload" in entry:
        kept = (row for row in workload(entry["workload"]) if row["quick"] or not entry.get("quick"))
        rows = [{key: row[key] for key in ("name", *listed("fields"))} for row in kept]
    options = entry.get("vary", {})
    axes: list[list[Any]] = [
        listed("operations"),
        listed("dtypes"),
        listed("interfaces", "device"),
        rows,
        *options.values(),
    ]
    draws = [[rng.choice(axis) for axis in axes] for _ in range(entry.get("draws", 0))]
    for operation, dtype, interface, row, *values in draws or itertools.product(*axes):
        sizes = {key: value for key, value in row.items() if key != "name"}
        extra = {key: _drawn(bounds, rng) for key, bounds in entry.get("between", {}).items()}
        extra |= dict(zip(options, values, strict=True))
        name = " ".join(([row["name"]] if "name" in row else _words(sizes)) + _words(extra))
        yield Job(group, operation, name, sizes | extra, dtype, interface, entry.get("clock", "device"))


def suite(seed: int) -> list[Job]:
    """Every job, for any device. The seed decides only those of the group "random"."""
    groups = tomllib.loads((_WORKLOADS / "suite.toml").read_text())
    sets, rng = groups.pop("sets"), random.Random(seed)
    return [job for group, entries in groups.items() for entry in entries for job in _jobs_of(group, entry, sets, rng)]
