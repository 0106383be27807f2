"""The workloads, and seeded operands for them."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, fields
from importlib import resources
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xetile.cli.type_names import DTYPES as DTYPES
from xetile.cli.type_names import result_type
from xetile.hardware.arguments import as_flag
from xetile.hardware.dtypes import DType, float32, float64, real_part

Host = NDArray[Any]

MAX_BYTES, MAX_OPERATIONS = 4e9, 300e9  # the limits of "all", with bytes counted in float32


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


def workloads() -> list[Case]:
    rows = json.loads(resources.files(__package__).joinpath("gemm.json").read_text())["cases"]
    return [Case(**{field.name: row[field.name] for field in fields(Case)}) for row in rows]


def select(*shapes: str) -> list[Case]:
    """The cases for each of "quick", "all", "MxNxK" or a part of a workload's name, in order and once each."""
    known = workloads()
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
    chosen, known = list(dict.fromkeys([names] if isinstance(names, str) else names)), list(known)
    for name in chosen:
        if name not in known:
            raise ValueError(f"{argument}: {name!r} is unknown; choose from {', '.join(known)}")
    return chosen


def operands(case: Case, dtype: DType) -> tuple[Host, Host]:
    """Signed random `a` and `b` such that a row-major `a @ b` is the case's work.

    Every library returns a row-major result, and a column-major C is a row-major Cᵀ. So a case of order F gives
    op(B)ᵀ and op(A)ᵀ: all three matrices then lie in memory as the case says.
    """
    rng = np.random.default_rng(0)

    def real(shape: tuple[int, ...]) -> Host:
        values = rng.random(shape) if real_part(dtype) == float64 else rng.random(shape, dtype=np.float32)
        values -= 0.5
        return values

    def matrix(rows: int, columns: int, transposed: bool) -> Host:
        shape = (case.batch,) * (case.batch > 1) + ((columns, rows) if transposed else (rows, columns))
        stored: Host
        if dtype.kind == "b":  # About half of the results are then false.
            stored = rng.random(shape, dtype=np.float32) ** 2 * case.k < 1
        elif dtype.kind in "iu":
            byte = np.iinfo(f"{dtype.kind}1")
            stored = rng.integers(byte.min, byte.max + 1, shape, dtype=byte.dtype)
        else:
            stored = real(shape) + 1j * real(shape) if dtype.kind == "c" else real(shape)
        stored = stored.astype(dtype, copy=False)
        return stored.mT if transposed else stored

    if case.order == "F":
        return matrix(case.n, case.k, case.trans_b), matrix(case.k, case.m, case.trans_a)
    return matrix(case.m, case.k, case.trans_a), matrix(case.k, case.n, case.trans_b)
