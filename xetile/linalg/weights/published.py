"""Weights that are quantised already, as their makers pack them. Each reader gives a loader for each part."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from xetile.core import Buffer, Number, Operands, Size, Stride, View, cdiv
from xetile.core.device import compiling
from xetile.group.operands import Converted, Loader
from xetile.group.quantising import Fields, Padded, Powers, Shifted
from xetile.hardware import dtypes
from xetile.hardware.dtypes import BYTES, DType
from xetile.linalg import surfaces
from xetile.linalg.weights.classes import padded
from xetile.linalg.weights.formats import FLOAT4, INDEX, SCALES, WORDS, ZEROS, Format
from xetile.runtime.adoption import adopt

BLOCK = 128  # rows and columns of fp8 weights that share a scale
_MX_GROUP = 32
_AWQ_ORDER = 0, 4, 1, 5, 2, 6, 3, 7
_WORDS = {dtypes.int32, dtypes.uint32}
Parts = tuple[Format, dict[str, Loader]]


def _fields(view: View, rows: int, cols: int, **options: Any) -> Loader:
    strides: Any = surfaces.batch_strides(view), *map(Stride, view.strides[-2:])
    return Padded(Fields(Buffer(view.name, view.dtype), *strides, **options), Size(rows), Size(cols))


@dataclass
class Source:
    """The arguments of `quantize`. `bits` and `size` are None where the caller has left them out."""

    data: Operands
    w: View
    given: dict[str, Any]
    bits: int | None
    size: int | None  # of a group; 0 for all rows

    def array(self, name: str, types: Any = None) -> View:
        view = self.w if name == "w" else self.data.add(name, adopt(self.given[name], name))
        if types is not None and view.dtype not in types:
            raise TypeError(f"{name} is {view.dtype}; in this format it is {' or '.join(sorted(map(str, types)))}")
        if view.dtype.kind in "bc" or (view.dtype == dtypes.float64 and not self.data.device.machine.target.fp64):
            raise TypeError(f"{name} is {view.dtype}; use float32")
        return view

    def layout(self, k: int, n: int, bits: int, zero: int | None, size: int | None = None, **more: Any) -> Format:
        """`size` is for a caller who gave none."""
        if self.bits not in (None, bits):
            raise ValueError(f"bits is {self.bits}, but these weights have {bits}; leave it out")
        size = self.size if self.size is not None else BLOCK if size is None else size
        target, more = self.data.device.machine.target, {"batch": self.w.shape[:-2]} | more
        return Format(target, dtypes.float32, k, n, bits, size * (size < k), zero, **more)

    def table(self, name: str, layout: Format, cols: int, types: Any = None) -> View:
        """An array with a row for each group."""
        view, shape = self.array(name, types), (*layout.batch, layout.groups, cols)
        if layout.groups == 1 and view.shape == (*layout.batch, cols):
            return view.take([*range(len(layout.batch)), None, -1])
        if view.shape != shape:
            raise ValueError(
                f"{name} has shape {view.shape}, but {layout.k} rows with group_size={layout.group_size or None} need "
                f"{shape}; pass that shape, or another group_size"
            )
        return view

    def size_by_scales(self, k: int) -> int | None:
        """Of a group, where the number of scales tells it: a power of two if one fits, as the last may be shorter."""
        groups = (1, 1, *self.array("scales").shape)[-2]
        size = 1 << max(cdiv(k, max(groups, 1)) - 1, 0).bit_length()
        return size if cdiv(k, size) == groups or not groups else cdiv(k, groups)

    def shifted(self, source: Loader, name: str, by: int, dtype: DType, mask: int | None = None) -> Loader:
        self.data.values[name] = by
        return Shifted(source, Number(name, dtype), mask)


def levels(x: Source) -> Parts:
    """A byte for each. They are stored unsigned."""
    if x.w.dtype not in BYTES:
        raise TypeError(f"w is {x.w.dtype}, but with `scales` it holds levels; use int8, uint8 or an 8-bit float")
    bits, has_zeros = x.bits or 4, x.given["zero_points"] is not None
    shift = 2 ** (bits - 1) * (x.w.dtype == dtypes.int8)
    layout = x.layout(x.w.shape[-2], x.w.shape[-1], bits, None if has_zeros else shift)
    parts = {SCALES: padded(x.table("scales", layout, layout.n))}
    if has_zeros:
        parts[ZEROS] = x.shifted(padded(x.table("zero_points", layout, layout.n)), "zero", shift, dtypes.float32)
    if bits == 4 and all(x.w.shape) and not compiling.get():
        host = x.data.device.read(x.data.arrays["w"])
        if (found := (int(host.min()), int(host.max())))[0] < -shift or found[1] > 15 - shift:
            raise ValueError(
                f"w runs from {found[0]} to {found[1]}; 4 bits of {x.w.dtype} hold {-shift} to {15 - shift}"
            )
    return layout, parts | {WORDS: x.shifted(padded(x.w), "shift", shift, dtypes.int32)}


def xetla(x: Source) -> Parts:
    (k, pairs), cols = x.array("w", BYTES).shape[-2:], x.array("scales").shape[-1:]
    n = cols[0] if cols and cdiv(cols[0], 2) == pairs else 2 * pairs
    layout = x.layout(k, n, 4, None)
    scales, zeros = x.table("scales", layout, n), x.table("zero_points", layout, pairs, BYTES)
    return layout, {
        SCALES: padded(scales),
        ZEROS: x.shifted(_fields(zeros, layout.groups, n, share=2, bits=4), "zero", 1, dtypes.float32),
        WORDS: _fields(x.w, k, n, share=2, bits=4),
    }


def _scattered(x: Source, layout: Format) -> Parts:
    """GPTQ's `g_idx`. Many checkpoints have one that only counts the groups off, and it is then dropped."""
    view, groups = x.array("g_idx", dtypes.INTEGERS), (1, 1, *x.array("scales").shape)[-2]
    if view.shape != (*layout.batch, layout.k):
        raise ValueError(f"g_idx has shape {view.shape}; give a group for each row, as {(*layout.batch, layout.k)}")
    if not compiling.get():
        host = x.data.device.read(x.data.arrays["g_idx"])
        if (host == np.arange(layout.k) // (layout.group_size or layout.k or 1)).all():
            return layout, {}
        if host.min() < 0 or host.max() >= groups:
            raise ValueError(f"g_idx runs from {host.min()} to {host.max()}, but scales has {groups} groups; mend it")
    return replace(layout, scattered=groups), {INDEX: padded(view.take([*range(len(view.shape)), None]))}


def gptq(x: Source) -> Parts:
    """Words run down the columns. Those of the zero points run along the rows, and hold each less one."""
    rows, n = x.array("w", _WORDS).shape[-2:]
    bits = x.bits or (8 if n > 4 and x.array("zero_points").shape[-1:] == (cdiv(n, 4),) else 4)
    k = rows * (share := 32 // bits)
    layout, parts = x.layout(k, n, bits, None, x.size_by_scales(k)), dict[str, Loader]()
    if x.given["g_idx"] is not None:
        layout, parts = _scattered(x, layout)
    scales, zeros = x.table("scales", layout, n), x.table("zero_points", layout, cdiv(n, share), _WORDS)
    points = _fields(zeros, layout.groups, n, share=share, bits=bits)
    return layout, parts | {
        SCALES: padded(scales),
        ZEROS: x.shifted(points, "zero", 1, dtypes.int32, 2**bits - 1),
        WORDS: _fields(x.w, k, n, axis=0, share=share, bits=bits),
    }


def awq(x: Source) -> Parts:
    """The layout of its "GEMM" kernels: words run along the rows, with the even columns first."""
    k, words = x.array("w", _WORDS).shape[-2:]
    layout, options = x.layout(k, 8 * words, 4, None, x.size_by_scales(k)), {"share": 8, "bits": 4, "order": _AWQ_ORDER}
    return layout, {
        SCALES: padded(x.table("scales", layout, layout.n)),
        ZEROS: _fields(x.table("zero_points", layout, words, _WORDS), layout.groups, layout.n, **options),
        WORDS: _fields(x.w, k, layout.n, **options),
    }


def mxfp4(x: Source) -> Parts:
    """`w` is (N, K / 32, 16) or (N, K / 2), and `scales` is (N, K / 32)."""
    w, scales = x.array("w", {dtypes.uint8}), x.array("scales", {dtypes.uint8})
    *batch, n, groups = (0, 0, *scales.shape)[-max(2, min(3, len(scales.shape))) :]
    if w.shape not in ((*batch, n, groups, 16), (*batch, n, groups * 16)):
        raise ValueError(f"w has shape {w.shape}, and scales {scales.shape}; give (N, K / 32, 16) and (N, K / 32)")
    if len(w.shape) > len(scales.shape):
        if groups > 1 and n and w.strides[-2] != 16 * w.strides[-1]:
            raise ValueError("the blocks of w do not follow one another in memory; pass a row-major copy")
        w = w._replace(shape=(*batch, n, groups * 16), strides=(*w.strides[:-2], w.strides[-1]))
    if x.size not in (None, _MX_GROUP):
        raise ValueError(f"group_size is {x.size or None}, but MXFP4's is {_MX_GROUP}; leave it out")
    layout = x.layout(groups * _MX_GROUP, n, 4, 0, _MX_GROUP, floats=FLOAT4, batch=tuple(batch))
    return layout, {SCALES: Powers(padded(scales.mT)), WORDS: _fields(w.mT, layout.k, n, axis=0, share=2, bits=4)}


def float8(x: Source) -> Parts:
    """A scale is for the whole matrix, for a column, for a group of a column's rows, or for a block."""
    (*batch, k, n), scales = x.array("w", dtypes.FLOAT8).shape, x.array("scales")
    sides = scales.shape[len(batch) :] if scales.shape[: len(batch)] == tuple(batch) else (-1, -1)
    layout = x.layout(k, n, 8, 0, x.size_by_scales(k) if len(sides) == 2 else 0, floats=x.w.dtype)
    if len(sides) > 2 or (rows := (1, 1, *sides)[-2]) != layout.groups or (1, *sides)[-1] not in (n, cdiv(n, BLOCK), 1):
        raise ValueError(
            f"scales has shape {scales.shape}, for w of shape {x.w.shape}; give each matrix one scale, "
            f"a vector of {n}, ({layout.groups}, {n}) for its groups, "
            f"or {cdiv(k, BLOCK), cdiv(n, BLOCK)} for blocks of {BLOCK} by {BLOCK}"
        )
    scales = scales.take([*range(len(batch)), *[None] * (2 - len(sides)), *range(len(batch), len(scales.shape))])
    block = 1, Size({1: max(n, 1), n: 1}.get(scales.shape[-1], BLOCK))
    codes = Converted(padded(x.w._replace(dtype=dtypes.uint8)), dtypes.int32)
    return layout, {SCALES: _fields(scales, rows, n, block=block), WORDS: codes}


# The reader of each format, and whether that has zero points.
FORMATS: dict[str, tuple[Callable[[Source], Parts], bool]] = {
    "xetla": (xetla, True),
    "gptq": (gptq, True),
    "awq": (awq, True),
    "mxfp4": (mxfp4, False),
    "fp8": (float8, False),
}
