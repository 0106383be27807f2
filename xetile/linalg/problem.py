"""A product as pure geometry: no memory, no device."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.core import SIZE_LIMIT, View, layout_of
from xetile.core.views import merge_axes
from xetile.epilogue.operation import Step
from xetile.linalg.weights.formats import Format
from xetile.tuning.keys import PRECISIONS

NOTHING, ARRAYS, VIEWS = "nothing", "arrays", "views too"  # a view may show an element many times
_SHORTEST_HALVED, _LEAST_HALVED = 64, 1 << 24  # of each side, and of their product, for a triangle to repay its mirror
FLAG = View.dense("a flag for the native product", dtypes.int32, (1,))
NATIVE, SPLIT = "native", "split"
POSITIONS = "positions"  # names a view whose offsets are read, and not its memory


def as_precision(precision: object, *others: str) -> str:
    """As a `Problem` has it."""
    if precision is not None and not (isinstance(precision, str) and precision in PRECISIONS + others):
        raise ValueError(f"precision is {precision!r}; use {', '.join(map(repr, PRECISIONS + others))} or None")
    return str(precision) if precision in PRECISIONS else ""


def result_shape(a: View, b: View) -> tuple[int, ...]:
    """As in NumPy: a vector's axis vanishes, and batches broadcast."""
    for x in (a, b):
        if not x.shape:
            raise ValueError(f"{x.name} is 0-dimensional; a product needs at least one axis, so scale with * instead")
    inner = b.shape[-min(2, len(b.shape))]
    if a.shape[-1] != inner:
        raise ValueError(
            f"{a.name} of shape {a.shape} has {a.shape[-1]} columns, but {b.name} of shape {b.shape} has {inner} rows; "
            "they must be equal (is one of them transposed?)"
        )
    try:
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise ValueError(
            f"the batch axes of {a.name}, {a.shape[:-2]}, and of {b.name}, {b.shape[:-2]}, do not broadcast; "
            "each pair must be equal or hold a 1"
        ) from None
    return (*batch, *a.shape[-2:-1], *(b.shape[-1:] if len(b.shape) > 1 else ()))


@dataclass(frozen=True)
class Problem:
    """`out = steps(a @ b)`. The one description of a product, from the call to its kernel.

    It starts with views as NumPy's matmul takes them, and the steps' views broadcast to `out`. From `as_matrices` on,
    every view has the same batch axes, and then two more.
    """

    a: View
    b: View
    out: View
    steps: tuple[Step, ...]
    dtype: DType  # that the operands are taken as
    acc: DType
    tf32: bool = False
    filtered: str = ""  # the name of the operand whose negative elements count as zero
    weights: Format | None = None  # how b is stored, if it is not a plain array
    no_scratch: bool = False  # there is no scratch memory to be had
    copyable: str = ARRAYS  # which operands may be copied first
    cast: bool = False  # the product is rounded to `dtype` first, and then converted to `out`, which is of another kind
    groups: View | None = None  # how many consecutive rows of a matrix `a` meet each matrix of `b`
    first: "Problem | None" = None  # a product of the same `a` and a like `b`, whose result the steps read
    is_gram: bool = False  # the result is symmetric or Hermitian
    precision: str = ""  # as the caller gives it; once the problem is settled, how its operands are split, if they are
    why: str = field(default="", compare=False)  # they are, or are not
    stays_native: bool = field(default=False, compare=False)  # the caller has forbidden that
    is_copied: bool = False  # the planner has chosen to split them, or to make real copies of complex ones
    terms: tuple[tuple[int, int], ...] = ()  # where they have been: the parts of A and B, as in `group/parts.py`
    is_rotated: bool = False  # it is complex, but `a` and `b` are real copies, as `group/complex.py` has them
    flag: int | None = None  # the value that `FLAG` must have for the launch to do anything

    def as_matrices(self) -> Self:
        a, b, out = self.a, self.b, self.out
        if self.groups is not None:  # the batch is as `GroupedGrid` has it
            a, out = (x.broadcast((2, *self.groups.shape, *x.shape[-2:])) for x in (a, out))
        if self.weights and self.dtype.kind in "bc":
            raise TypeError(f"packed or quantised weights give no {self.dtype} product; ask for a real type of number")
        batch_axes = max(len(a.shape), len(b.shape), 2) - 2
        axes = [*range(batch_axes), batch_axes if len(a.shape) > 1 else None, -1 if len(b.shape) > 1 else None]
        a, b = a.take([None, 0]) if len(a.shape) == 1 else a, b.take([0, None]) if len(b.shape) == 1 else b
        a, b = (x.broadcast(out.shape[:batch_axes] + x.shape[-2:]) for x in (a, b))
        steps = tuple(step.with_views(lambda x: x.broadcast(out.shape).take(axes)) for step in self.steps)
        return replace(self, a=a, b=b, out=out.take(axes), steps=steps, first=self.first and self.first.as_matrices())

    @property
    def batch(self) -> tuple[int, ...]:
        return self.out.shape[:-2]

    @property
    def sizes(self) -> tuple[int, int, int]:
        (m, k), n = self.a.shape[-2:], self.b.shape[-1]
        twice = 1 + self.is_rotated
        return m, n // twice, (k // (max(self.terms)[0] + 1) * len(self.terms) if self.terms else k) // twice

    @property
    def is_complex(self) -> bool:
        return self.dtype.kind == "c"

    @property
    def loads_pairs(self) -> bool:
        """Whether the loaders make a complex product real."""
        return self.is_complex and not self.is_rotated

    @property
    def has_triangle(self) -> bool:
        """Whether the launch stores only a triangle. A small real product is faster whole, and is as symmetric."""
        m, _, k = self.sizes
        is_large = min(m, k) >= _SHORTEST_HALVED and m * m * k >= _LEAST_HALVED
        return self.is_gram and bool(self.is_complex or self.precision or self.terms or is_large)

    @property
    def is_turnable(self) -> bool:
        """Whether A and B can change places."""
        return self.weights is None and self.groups is None and self.first is None and not self.is_rotated

    @property
    def is_mapped(self) -> bool:
        return any(view.mapping is not None for view in (self.a, self.b, *self.outputs))

    @property
    def outputs(self) -> list[View]:
        """The views that have the result's shape."""
        return [self.out, *(view for step in self.steps for view in step.views)]

    def with_outputs(self, change: Callable[[View], View]) -> Self:
        return replace(self, out=change(self.out), steps=tuple(step.with_views(change) for step in self.steps))

    def transposed(self) -> Self:
        terms = tuple((right, left) for left, right in self.terms)
        first = self.first and self.first.transposed()
        return replace(self.with_outputs(lambda x: x.mT), a=self.b.mT, b=self.a.mT, terms=terms, first=first)

    def unpacked(self) -> Self:
        """With packed floats as the plain matrices that they are, if they are. Those can change places."""
        if not self.weights or self.weights.bits or self.weights.dtype.itemsize < 2 or self.groups is not None:
            return self
        b = self.weights.matrix(self.b)
        return self if b is None else replace(self, b=b, weights=None, first=self.first and self.first.unpacked())

    def _folded(self) -> Self:
        """Where one B serves a batch axis and the rows continue along it, that axis joins M."""
        for axis in reversed(range(len(self.batch))):
            m, count = self.sizes[0], self.batch[axis]
            continues = m == 1 or all(x.strides[axis] == m * x.strides[-2] for x in (self.a, *self.outputs))
            if self.b.strides[axis] == 0 and continues and m * count <= SIZE_LIMIT:
                others = [i for i in range(len(self.batch)) if i != axis]

                def fold(
                    x: View, rest: list[int] = others, rows: int = axis if m == 1 else -2, height: int = m * count
                ) -> View:
                    x = x.take([*rest, rows, -1])
                    return x._replace(shape=(*x.shape[:-2], height, x.shape[-1]))

                return replace(self.with_outputs(fold), a=fold(self.a), b=self.b.take([*others, -2, -1]))._folded()
        return self

    def simplified(self) -> Self:
        """The same product with as few batch axes as possible."""
        if self.is_mapped or self.groups is not None:
            return self
        views = [self.a, self.b, *self.outputs]
        merged = dict(zip(views, merge_axes(views, len(self.batch)), strict=True))
        problem = replace(self.with_outputs(merged.__getitem__), a=merged[self.a], b=merged[self.b])._folded()
        return problem.transposed()._folded().transposed() if self.is_turnable else problem

    def check_limits(self) -> None:
        sizes = dict(zip("MNK", self.sizes, strict=True)) | {"the batch": math.prod(self.batch)}
        for name, size in sizes.items():
            if size > (limit := SIZE_LIMIT // (2 if self.is_complex else 1)):
                raise ValueError(f"{name} is {size:,}, beyond the limit of {limit:,}; split the product along it")

    def __str__(self) -> str:
        (m, n, k), batch = self.sizes, math.prod(self.batch)
        views = (("a", self.a), ("b", self.b), ("out", self.out))
        parts = [f"{name} {dtypes.short_name(x.dtype)} {layout_of(x)}{' view' * bool(x.mapping)}" for name, x in views]
        parts[1] = f"b {self.weights}" if self.weights else parts[1]
        sums = f"sums in {dtypes.short_name(self.acc)}" + " of tf32 products" * self.tf32
        sums += f", at precision {self.precision}" * bool(self.precision)
        count = f"batch {batch}" if self.groups is None else f"{self.batch[-1]} groups"
        kind = "a pair, " * bool(self.first) + "one triangle, " * self.has_triangle
        return f"{kind}{count}, m {m}, n {n}, k {k}; {', '.join(parts)}; {sums}"
