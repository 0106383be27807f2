"""Weights that were laid out once for their device, and that stand for `b` in a product."""

from typing import Any

import dpctl
import dpnp

from xetile.group.operands import Loader
from xetile.group.weights import Packed
from xetile.hardware import dtypes
from xetile.hardware.dtypes import DType
from xetile.linalg import surfaces, traversal
from xetile.linalg.formats import WORDS, Format
from xetile.runtime import launch
from xetile.runtime.array import check_support, unwrap, wrap
from xetile.runtime.data import Data, fresh
from xetile.runtime.views import View
from xetile.tile.machines import machine_of

_ACTIVATIONS = dtypes.float32, dtypes.float16, dtypes.bfloat16
_ROWS = 8  # move at once: whole words of any format


class Weights:
    """A K by N matrix in a layout of its device's. It shares no memory with the array that it was made from."""

    __array_ufunc__ = None
    ndim = 2

    def __init__(self, layout: Format, queue: dpctl.SyclQueue, usm_type: str) -> None:
        self._format = layout
        views = {
            part: View.dense(part, dtype, (rows * layout.padded[1],)) for part, (dtype, rows) in layout.parts.items()
        }
        self._parts = {part: wrap(fresh(view, queue, usm_type), view.dtype) for part, view in views.items()}

    @property
    def shape(self) -> tuple[int, int]:
        return self._format.k, self._format.n

    @property
    def nbytes(self) -> int:
        return int(sum(part.nbytes for part in self._parts.values()))

    @property
    def sycl_queue(self) -> dpctl.SyclQueue:
        return self._parts[WORDS].sycl_queue

    def __repr__(self) -> str:
        return f"<{self.shape[0]} x {self.shape[1]} weights, {self._format}, for {self._format.target}>"

    def __matmul__(self, other: Any) -> Any:
        raise TypeError("packed or quantised weights go on the right of @; pack the transpose and swap the operands")

    def __rmatmul__(self, other: Any) -> Any:
        from xetile.linalg.matmul import matmul

        return matmul(other, self)

    def _move(self, source: Loader, out: Any, shape: tuple[int, int], rows: int, values: dict[str, Any]) -> None:
        target = self._format.target
        values = values | {f"w{part}": unwrap(array, part)[0] for part, array in self._parts.items()}
        traversal.copy_launch(source, out, shape, target, (rows, target.width)).prepare(self.sycl_queue)(values)

    def _fill(self, part: str, source: Loader, values: dict[str, Any]) -> None:
        """From a loader of the padded matrix: elements or levels for the words, one row a group for the others."""
        layout = self._format
        if part == WORDS:
            self._move(source, layout.loader("w", layout.dtype), layout.padded, _ROWS, values)
        else:
            out = Packed(layout.paneled("w", part), dtypes.float32, 1)
            self._move(source, out, (layout.groups, layout.padded[1]), 1, values)

    def _expand(self, dtype: DType) -> Any:
        launch.check_process()
        check_support(dtype, self.sycl_queue, "dtype")
        view = View.dense("out", dtype, self.shape)
        out = fresh(view, self.sycl_queue, self._parts[WORDS].usm_type)
        if all(self.shape):
            self._move(self._format.loader("w", dtype), surfaces.matrix(view), self.shape, _ROWS, {"out": out})
        return wrap(out, dtype)


class PackedWeights(Weights):
    """Made by `pack`."""

    @property
    def dtype(self) -> DType:
        return self._format.dtype

    def unpack(self) -> Any:
        """The matrix as a plain array again."""
        return self._expand(self.dtype)


class QuantizedWeights(Weights):
    """Made by `quantize`."""

    @property
    def bits(self) -> int:
        return self._format.bits

    @property
    def group_size(self) -> int | None:
        """None where each column has one scale."""
        return self._format.group_size or None

    def dequantize(self, dtype: Any = dpnp.float32) -> Any:
        """The values that products use, as a plain array."""
        if not dtypes.is_float(kind := dtypes.as_dtype(dtype, "dtype")):
            raise TypeError(f"dtype is {kind}; use a floating type")
        return self._expand(kind)


def add_operands(data: Data, names: tuple[str, str], a: Any, b: Any) -> tuple[View, View, Format | None, DType]:
    """The operands' views, the format of `b` if it is weights, and the promoted type."""
    if isinstance(a, Weights):
        raise TypeError(
            f"{names[0]} is packed or quantised, which only {names[1]} can be; pack the transpose and swap them"
        )
    left = data.add(names[0], a)
    if not isinstance(b, Weights):
        right = data.add(names[1], b)
        return left, right, None, dtypes.promote(left.dtype, right.dtype)
    for part, array in b._parts.items():
        data.add(names[1] + part, array, names[1])
    layout, target = b._format, machine_of(data.queue).target
    if layout.target != target:
        raise ValueError(f"{names[1]} was laid out for {layout.target}, and this call is for {target}; make it again")
    if left.dtype.kind == "c" or (layout.bits and left.dtype not in _ACTIVATIONS):
        mend = "use float32, float16 or bfloat16" if layout.bits else "use a real type"
        raise TypeError(f"{names[0]} is {left.dtype}, which cannot multiply weights that are {layout}; {mend}")
    promoted = left.dtype if layout.bits else dtypes.promote(left.dtype, layout.dtype)
    return left, View.dense(names[1], layout.dtype, b.shape), layout, promoted
