"""How packed and quantised weights lie in memory, and the loaders that read them."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import ml_dtypes
import numpy as np

from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.core import Backend, Buffer, Size, Stride, View, cdiv, round_up
from xetile.core.workload import Coding
from xetile.group.parts import RUN
from xetile.group.weights import GRANULE, Column, Groups, Packed, Paneled, Quantised

WORDS, SCALES, ZEROS, INDEX = "", " scales", " zeros", " index"  # what the names of the weights' arrays end in
PARTS, ODD = " parts", " flag"  # and those of a split matrix, whose flag is up if its parts cannot stand for it
FLOAT4: DType = np.dtype(ml_dtypes.float4_e2m1fn)


@dataclass(frozen=True)
class Format:
    """K by N matrices, each as panels of columns, one after another. A panel's rows are words of `share` rows each."""

    target: Backend
    dtype: DType  # of a packed matrix's elements; float32 for a quantised one
    k: int
    n: int
    bits: int = 0  # of a quantised element
    group_size: int = 0  # rows that share a scale; 0 for all
    zero: int | None = None  # the zero point, unless each scale has its own
    floats: DType | None = None  # of the levels, unless they are integers
    scattered: int = 0  # how many groups there are, where an index gives each row's
    batch: tuple[int, ...] = ()  # the number of matrices, of 3-D weights
    searched: bool = False  # its scales and zero points were searched for, and are held as bfloat16
    is_split: bool = False  # a float32 matrix has its bfloat16 parts beside it

    shape = property(lambda self: (*self.batch, self.k, self.n))

    @classmethod
    def of(cls, facts: Mapping[str, Any], target: Backend) -> Self:
        *batch, k, n = facts["shape"]
        floats = dtypes.as_stored(facts["floats"], "floats") if facts.get("floats") else None
        levels = facts["bits"], facts["group_size"], facts["zero"], floats, facts.get("scattered", 0)
        return cls(
            target, dtypes.as_dtype(facts["dtype"], "dtype"), k, n, *levels, tuple(batch), bool(facts.get("searched"))
        )

    @functools.cached_property
    def text(self) -> str:
        """It stands for the format in a key, since text keeps its hash."""
        return repr(self)

    @property
    def facts(self) -> dict[str, Any]:
        """All but the target, in plain values."""
        facts = {name: getattr(self, name) for name in ("shape", "bits", "group_size", "zero", "scattered")}
        facts |= {"searched": True} if self.searched else {}
        return facts | {"dtype": self.dtype.name, "floats": None if self.floats is None else self.floats.name}

    @property
    def coding(self) -> Coding | None:
        group = 1 if self.scattered else self.group_size
        return (
            Coding(self.bits, self.floats, group, self.zero is not None or self.searched, *self.batch)
            if self.bits
            else None
        )

    @property
    def share(self) -> int:
        return 32 // self.bits if self.bits else self.target.weight_format(self.dtype, self.n)[0]

    @property
    def width(self) -> int:
        return self.target.weight_format(self.dtype, self.n)[1]

    @property
    def padded(self) -> tuple[int, int]:
        return round_up(max(self.k, 1), GRANULE), round_up(max(self.n, 1), self.width)

    @property
    def groups(self) -> int:
        return self.scattered or (max(1, cdiv(self.k, self.group_size)) if self.group_size else 1)

    @property
    def _has_powers(self) -> bool:
        """MXFP4's scales are powers of two."""
        return self.floats is not None and self.bits == 4

    @property
    def parts(self) -> dict[str, tuple[DType, int, int]]:
        """The type of each array, and the rows and columns that it has for a matrix."""
        rows, cols = self.padded
        parts = {WORDS: (self.dtype if self.share == 1 else dtypes.int32, rows // self.share, cols)}
        table = dtypes.bfloat16 if self.searched or self._has_powers else dtypes.float32, self.groups, cols
        if self.bits:
            parts |= {SCALES: table} | ({ZEROS: table} if self.zero is None else {})
        if self.is_split:
            parts |= {
                PARTS: (dtypes.bfloat16, 3 * round_up(self.k, RUN), round_up(self.n, 64)),
                ODD: (dtypes.int32, 1, 1),
            }
        return parts | ({INDEX: (dtypes.int32, rows, 1)} if self.scattered else {})

    @property
    def plain_parts(self) -> dict[str, tuple[DType, tuple[int, ...]]]:
        """The type and the shape of each, with no padding and no words."""
        sides = {WORDS: (self.k, self.n), INDEX: (self.k, 1)}
        types = {part: x[0] for part, x in self.parts.items() if part not in (PARTS, ODD)}
        types |= {part: dtypes.float32 for part in types if self.searched}
        types |= {WORDS: dtypes.uint8 if self.bits else self.dtype}
        return {part: (x, self.batch + sides.get(part, (self.groups, self.n))) for part, x in types.items()}

    def paneled(self, name: str, part: str) -> Paneled:
        dtype, rows, cols = self.parts[part]
        if part == INDEX:
            return Column(Buffer(name + part, dtype), 1, Size(rows), 0)
        bytewise = part == WORDS and (dtype.itemsize == 1 or self.floats in dtypes.FLOAT8)
        panels: Paneled = self.target.panels(Buffer(name + part, dtype), self.width, rows, cols // self.width, bytewise)
        return panels

    def view(self, name: str) -> View:
        """As a product's operand. The stride of a batch counts matrices."""
        return View(name, self.dtype, self.shape, (*[1] * len(self.batch), self.n, 1))

    def parts_of(self, b: View) -> View:
        """Of a split matrix, as the operand of a product with the batch of `b`."""
        dtype, rows, pitch = self.parts[PARTS]
        return View(b.name + PARTS, dtype, (rows, self.n), (pitch, 1)).broadcast((*b.shape[:-2], rows, self.n))

    def matrix(self, b: View) -> View | None:
        """`b` with the strides of these weights, if they are strided matrices. Scales are left aside."""
        strides, (rows, cols) = self.paneled("", WORDS).strides(), self.padded
        if self.floats in dtypes.FLOAT8 and strides and strides[0] == 1:
            b, strides = b._replace(dtype=self.floats), (1, rows)
        elif self.share > 1:
            return None
        return strides and b._replace(strides=(*(step * rows * cols for step in b.strides[:-2]), *strides))

    def _steps(self, b: View) -> tuple[Stride, ...] | None:
        return tuple(map(Stride, (0,) * (4 - len(b.shape)) + b.strides[:-2])) if self.batch else None

    def table(self, name: str, part: str) -> Packed:
        """The loader and the writer of any part but the words."""
        return Packed(self.paneled(name, part), self.parts[part][0], 1, self._steps(self.view(name)))

    def loader(self, b: View, dtype: DType) -> Any:
        """For `view`, or a broadcast of it. Quantised weights come as `dtype`."""
        words, steps = self.paneled(b.name, WORDS), self._steps(b)
        if not self.bits:
            return Packed(words, self.dtype, self.share, steps)
        index = self.paneled(b.name, INDEX) if self.scattered else None
        scales, zeros = (
            Groups(self.paneled(b.name, part), self.group_size, index) if part in self.parts else self.zero
            for part in (SCALES, ZEROS)
        )
        return Quantised(words, dtype, self.share, steps, scales, zeros, self.floats)  # type: ignore[arg-type]

    def __str__(self) -> str:
        if not self.bits:
            return f"{dtypes.short_name(self.dtype)} packed"
        groups = f"in groups of {self.group_size}" if self.group_size else "by channel"
        groups = f"in {self.scattered} scattered groups" if self.scattered else groups
        levels = f"int{self.bits}" if self.floats is None else self.floats
        return f"{levels} {groups}" + " with zero points" * (self.zero is None)
