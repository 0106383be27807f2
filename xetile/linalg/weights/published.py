"""Weights that are quantised already, as their makers pack them. Each reader gives a loader for each part."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from xetile.base import dtypes
from xetile.base.dtypes import BYTES, DType
from xetile.core import Buffer, Number, Operands, Size, Stride, View, cdiv
from xetile.core.adoption import adopt
from xetile.core.device import compiling
from xetile.group.operands import Converted, Loader
from xetile.group.quantising import Fields, Padded, Powers, Shifted
from xetile.linalg import surfaces
from xetile.linalg.weights.classes import padded
from xetile.linalg.weights.formats import FLOAT4, INDEX, SCALES, WORDS, ZEROS, Format

BLOCK = 128  # the default group size, and the side of a block of fp8 weights that share a scale
BITS = 4, 8
GPTQ = "gptq", "gptq_v2"
OTHER_BITS = (
    "xetile has only 4 and 8 bits; use weights of those, or dequantise these with the library that made them and "
    "pass the floats"
)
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

    def scales(self) -> View:
        """Plain factors. Formats that store their scales as bytes or words mean exponents by them."""
        view = self.array("scales")
        if view.dtype in BYTES or (view.dtype in _WORDS and self.w.dtype in dtypes.FLOAT8):
            raise TypeError(
                f"scales is {view.dtype}, which may hold factors or exponents; convert factors to float32, "
                "or pass exponents as uint8 with format='mxfp8' or 'mxfp4'"
            )
        return view

    @property
    def groups(self) -> int:
        """How many rows `scales` has for each matrix."""
        return (1, 1, *self.scales().shape[len(self.w.shape) - 2 :])[-2]

    def layout(self, k: int, n: int, bits: int, zero: int | None, size: int = BLOCK, **more: Any) -> Format:
        """`size` is for a caller who gave none."""
        if self.bits not in (None, bits):
            raise ValueError(f"bits is {self.bits}, but these weights have {bits}; leave it out")
        size = size if self.size is None else self.size
        target, more = self.data.device.machine.target, {"batch": self.w.shape[:-2]} | more
        return Format(target, dtypes.float32, k, n, bits, size * (size < k), zero, **more)

    def table(self, name: str, layout: Format, cols: int, types: Any = None) -> View:
        """An array with a row for each group."""
        view = self.scales() if name == "scales" and types is None else self.array(name, types)
        shape = (*layout.batch, layout.groups, cols)
        if layout.groups == 1 and view.shape == (*layout.batch, cols):
            return view.take([*range(len(layout.batch)), None, -1])
        if view.shape != shape:
            raise ValueError(
                f"{name} has shape {view.shape}, but {layout.k} rows with group_size={layout.group_size or None} need "
                f"{shape}; pass that shape, or another group_size"
            )
        return view

    def group_size(self, k: int, has_default: bool = True) -> int:
        """The caller's, or else the one that the number of scales leaves. 0 stands for all rows.

        The last group may be shorter, so several sizes can fit. The default is taken if it fits and the groups cannot
        be equal, and so are equal groups of a power of two. Otherwise just one of the usual sizes may fit.
        """
        if self.size is not None:
            return self.size
        groups = self.groups
        if groups <= 1:
            return 0
        fitting = range(cdiv(k, groups), (k - 1) // (groups - 1) + 1)
        if has_default and BLOCK in fitting and k % groups:
            return BLOCK
        if k % groups == 0 and (k // groups).bit_count() == 1:
            return k // groups
        usual = [size for size in fitting if size * groups == k or size % 16 == 0 or size.bit_count() == 1]
        if len(usual) == 1:
            return usual[0]
        if not fitting:
            raise ValueError(f"scales has {groups} groups, which {k} rows cannot have; pass a row for each group")
        sizes = f"anything from {fitting[0]} to {fitting[-1]}" if len(fitting) > 1 else fitting[0]
        raise ValueError(
            f"group_size is not given, and {k} rows in the {groups} groups of scales may mean {sizes}; "
            "pass the group_size that the weights were quantised with"
        )

    def shifted(self, source: Loader, name: str, by: int, dtype: DType) -> Loader:
        self.data.values[name] = by
        return Shifted(source, Number(name, dtype))


def levels(x: Source) -> Parts:
    """A byte for each. They are stored unsigned."""
    if x.w.dtype not in BYTES:
        raise TypeError(f"w is {x.w.dtype}, but with `scales` it holds levels; use int8, uint8 or an 8-bit float")
    bits, has_zeros = x.bits or 4, x.given["zero_points"] is not None
    shift = 2 ** (bits - 1) * (x.w.dtype == dtypes.int8)
    k, n = x.w.shape[-2:]
    layout = x.layout(k, n, bits, None if has_zeros else shift, x.group_size(k))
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
    (k, pairs), cols = x.array("w", BYTES).shape[-2:], x.scales().shape[-1:]
    n = cols[0] if cols and cdiv(cols[0], 2) == pairs else 2 * pairs
    layout = x.layout(k, n, 4, None, x.group_size(k))
    scales, zeros = x.table("scales", layout, n), x.table("zero_points", layout, pairs, BYTES)
    return layout, {
        SCALES: padded(scales),
        ZEROS: x.shifted(_fields(zeros, layout.groups, n, share=2, bits=4), "zero", 1, dtypes.float32),
        WORDS: _fields(x.w, k, n, share=2, bits=4),
    }


def _indexed(x: Source, k: int, n: int, bits: int) -> Parts:
    """GPTQ's `g_idx` tells the group size. Many only count the groups off, and are then dropped."""
    view, groups, shape = x.array("g_idx", dtypes.INTEGERS), x.groups, (*x.w.shape[:-2], k)
    if view.shape != shape:
        raise ValueError(f"g_idx has shape {view.shape}; give a group for each row, as {shape}")
    index = {INDEX: padded(view.take([*range(len(shape)), None]))}
    if compiling.get() or not all(shape):
        return x.layout(k, n, bits, None, cdiv(k, max(groups, 1)), scattered=groups), index
    host = x.data.device.read(x.data.arrays["g_idx"])
    if host.min() < 0 or host.max() >= groups:
        raise ValueError(f"g_idx runs from {host.min()} to {host.max()}, but scales has {groups} groups; mend it")
    first_matrix = host.reshape(-1, k)[0].astype(np.int64)
    layout = x.layout(k, n, bits, None, int(np.bincount(first_matrix).max()))
    if layout.groups == groups and (host == np.arange(k) // (layout.group_size or k)).all():
        return layout, {}
    return replace(layout, scattered=groups), index


def _gptq_bits(x: Source) -> int:
    """A row of zero points has `bits` for each column, and a column of `w` has as many for each entry of `g_idx`."""
    rows, n = x.array("w", _WORDS).shape[-2:]
    words = (1, *x.array("zero_points", _WORDS).shape)[-1]
    fitting = [bits for bits in range(2, 9) if n * bits == words * 32]
    fitting = fitting or [bits for bits in (2, 4, 8) if cdiv(n * bits, 32) == words]
    if x.given["g_idx"] is not None:
        k = (1, *x.array("g_idx").shape)[-1]
        fitting = [bits for bits in fitting if k * bits == rows * 32] or fitting
    if x.bits is None and len(fitting) > 1:
        choices = " or ".join(map(str, fitting))
        raise ValueError(f"bits is not given, and the shapes of w and zero_points fit {choices}; pass it")
    if len(fitting) == 1 and fitting[0] not in BITS and (x.bits is None or n * fitting[0] == words * 32):
        raise ValueError(f"w and zero_points have the shapes of {fitting[0]}-bit GPTQ, but {OTHER_BITS}")
    return x.bits or (fitting[0] if fitting else 4)


def gptq(x: Source, version: int = 1) -> Parts:
    """Words run down the columns, and those of the zero points along the rows.

    Version 1 subtracts one from each zero point of a word at once, so a zero point of 0 borrows from its neighbour.
    """
    bits, (rows, n) = _gptq_bits(x), x.w.shape[-2:]
    share = 32 // bits
    k = rows * share
    if x.given["g_idx"] is None:
        layout, parts = x.layout(k, n, bits, None, x.group_size(k, has_default=False)), dict[str, Loader]()
    else:
        layout, parts = _indexed(x, k, n, bits)
    scales, zeros = x.table("scales", layout, n), x.table("zero_points", layout, cdiv(n, share), _WORDS)
    ones = sum(1 << at for at in range(0, 32, bits)) if version == 1 else 0
    return layout, parts | {
        SCALES: padded(scales),
        ZEROS: _fields(zeros, layout.groups, n, share=share, bits=bits, added=ones),
        WORDS: _fields(x.w, k, n, axis=0, share=share, bits=bits),
    }


def awq(x: Source) -> Parts:
    """The layout of its "GEMM" kernels: words run along the rows, with the even columns first."""
    k, words = x.array("w", _WORDS).shape[-2:]
    layout = x.layout(k, 8 * words, 4, None, x.group_size(k, has_default=False))
    options = {"share": 8, "bits": 4, "order": _AWQ_ORDER}
    return layout, {
        SCALES: padded(x.table("scales", layout, layout.n)),
        ZEROS: _fields(x.table("zero_points", layout, words, _WORDS), layout.groups, layout.n, **options),
        WORDS: _fields(x.w, k, layout.n, **options),
    }


def _mx_layout(x: Source, name: str, k: int, n: int, bits: int, **more: Any) -> Format:
    if x.size not in (None, _MX_GROUP):
        raise ValueError(f"group_size is {x.size or None}, but {name}'s is {_MX_GROUP}; leave it out")
    return x.layout(k, n, bits, 0, _MX_GROUP, **more)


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
    layout = _mx_layout(x, "MXFP4", groups * _MX_GROUP, n, 4, floats=FLOAT4, batch=tuple(batch))
    return layout, {SCALES: Powers(padded(scales.mT)), WORDS: _fields(w.mT, layout.k, n, axis=0, share=2, bits=4)}


def _float8_codes(x: Source) -> Loader:
    return Converted(padded(x.w._replace(dtype=dtypes.uint8)), dtypes.int32)


def mxfp8(x: Source) -> Parts:
    """`w` is (K, N), and `scales` is (K / 32, N)."""
    k, n = x.array("w", dtypes.FLOAT8).shape[-2:]
    layout, scales = _mx_layout(x, "MXFP8", k, n, 8, floats=x.w.dtype), x.array("scales", {dtypes.uint8})
    shape = (*layout.batch, layout.groups, n)
    if scales.shape != shape:
        raise ValueError(
            f"scales has shape {scales.shape}, but w of shape {x.w.shape} needs {shape}, a row for each {_MX_GROUP} "
            "of its rows; checkpoints store both the other way round, so pass w.mT and scales.mT"
        )
    return layout, {SCALES: Powers(padded(scales)), WORDS: _float8_codes(x)}


def _float8_block(x: Source, k: int, n: int, sides: tuple[int, ...]) -> tuple[int, int] | None:
    """The rows (0 for all) and the columns that share a scale. None if scales with these sides have no one meaning."""
    rows, cols = (1, 1, *sides)[-2:]
    if cols == n:
        return x.group_size(k), 1
    if cols == 1 and (rows == 1 or x.size is not None):
        return x.size or 0, max(n, 1)
    if sides != (cdiv(k, BLOCK), cdiv(n, BLOCK)) or x.size not in (None, BLOCK):
        return None
    equal_sides = [side // count for side, count in zip((k, n), sides, strict=True) if count > 1]
    may_be_smaller = k % max(rows, 1) == n % max(cols, 1) == 0 and set(equal_sides) != {BLOCK}
    if x.size is None and (may_be_smaller or sides == (n, 1)):
        raise ValueError(
            f"scales has shape {sides}, which for w of shape {(k, n)} need not mean blocks of {BLOCK} by {BLOCK}; "
            f"if it does, pass group_size={BLOCK}, and otherwise give scales a column for each of w's"
        )
    return BLOCK, BLOCK


def float8(x: Source) -> Parts:
    """A scale is for the whole matrix, for a column, for a group of a column's rows, or for a block."""
    (*batch, k, n), scales = x.array("w", dtypes.FLOAT8).shape, x.scales()
    sides = scales.shape[len(batch) :]
    block = _float8_block(x, k, n, sides) if scales.shape[: len(batch)] == tuple(batch) and len(sides) <= 2 else None
    layout = x.layout(k, n, 8, 0, block[0] if block else BLOCK, floats=x.w.dtype)
    if block is None or layout.groups != x.groups:
        raise ValueError(
            f"scales has shape {scales.shape}, for w of shape {x.w.shape}; give each matrix one scale, a vector of "
            f"{n}, ({layout.groups}, {n}) for its groups, or {cdiv(k, BLOCK), cdiv(n, BLOCK)} for blocks of {BLOCK} "
            f"by {BLOCK}. Pass a checkpoint's scales transposed, as scales.mT, like its w. A single column of "
            "scales that is for groups of rows needs group_size"
        )
    scales = scales.take([*range(len(batch)), *[None] * (2 - len(sides)), *range(len(batch), len(scales.shape))])
    return layout, {SCALES: _fields(scales, layout.groups, n, block=(1, Size(block[1]))), WORDS: _float8_codes(x)}


# The reader of each format, and whether that has zero points.
FORMATS: dict[str, tuple[Callable[[Source], Parts], bool]] = {
    "xetla": (xetla, True),
    "gptq": (gptq, True),
    "gptq_v2": (functools.partial(gptq, version=2), True),
    "awq": (awq, True),
    "mxfp4": (mxfp4, False),
    "mxfp8": (mxfp8, False),
    "fp8": (float8, False),
}
