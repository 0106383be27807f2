"""Convolution as an implicit GEMM: the im2col matrix is a view of the images, and is never stored."""

import functools
import math
from dataclasses import replace
from typing import Any

from xetile import layout
from xetile.base import dtypes
from xetile.base.checks import in_range
from xetile.base.dtypes import accumulator
from xetile.core import SIZE_LIMIT, Backend, Operands, Tensor, round_up
from xetile.core.adoption import adopt
from xetile.core.public import planned
from xetile.epilogue.operation import Operand, Operation, Position
from xetile.layout import make_embed_transform as embed
from xetile.layout import make_merge_transform as merge
from xetile.layout import make_pad_transform as pad
from xetile.layout import make_pass_through_transform as keep
from xetile.layout import make_unmerge_transform as unmerge
from xetile.layout import transform_tensor_descriptor as transform
from xetile.layout.maps import Slide, Windows
from xetile.layout.views import derived_view
from xetile.linalg import copies, execution
from xetile.linalg.gemm import describe, natural_type
from xetile.linalg.planning.repacking import MOST_COPIED
from xetile.linalg.problem import NATIVE, as_precision
from xetile.linalg.steps import operations
from xetile.nn import sliding
from xetile.nn.arrays import Arrays

_FULL_RUN = 16  # channels that fill registers by themselves
_RUN_BYTES = 16
_MOST_REACH, _MOST_STRIDE = 127, 8  # pixels, in an im2col tensor map


def _pair(value: Any, argument: str, low: int) -> tuple[int, int]:
    items = value if isinstance(value, tuple | list) else (value, value)
    if len(items) != 2:
        raise ValueError(f"{argument} is {value!r}; use an integer, or one for the height and one for the width")
    return in_range(items[0], argument, low, SIZE_LIMIT), in_range(items[1], argument, low, SIZE_LIMIT)


def _axes(x: Any, w: Any, stride: Any, padding: Any, dilation: Any) -> list[Slide]:
    strides, dilations = _pair(stride, "stride", 1), _pair(dilation, "dilation", 1)
    axes = [Slide(x.shape[1 + i], w.shape[1 + i], strides[i], (0, 0), dilations[i]) for i in (0, 1)]
    if padding == "same":
        needed = (
            max(0, (x.length - 1) // x.stride * x.stride + x.dilation * (x.taps - 1) + 1 - x.length) for x in axes
        )
        pads = [(total // 2, total - total // 2) for total in needed]
    elif isinstance(padding, tuple | list) and len(padding) == 2:
        pads = [_pair(side, "padding", 0) for side in padding]
    else:
        pads = [_pair(0 if padding == "valid" else padding, "padding", 0)] * 2
    return [axis._replace(padding=sides) for axis, sides in zip(axes, pads, strict=True)]


def _check_size(x: Tensor, down: Slide, across: Slide) -> None:
    """Kernels count the pixels of the result, and those along a padded side, in 31 bits."""
    count, _, _, channels = x.shape
    padded = tuple(axis.length + sum(axis.padding) for axis in (down, across))
    pixels = count * down.outputs * across.outputs
    if max(padded) > SIZE_LIMIT or count * math.prod(padded) * channels >= 2**63:
        cause = f"a padded side may have {SIZE_LIMIT:,} pixels, and all padded images fewer than 2**63 elements"
    elif pixels > SIZE_LIMIT:
        cause = f"the result would have {pixels:,} pixels, beyond the limit of {SIZE_LIMIT:,}"
    else:
        return
    raise ValueError(
        f"padding of {down.padding, across.padding} makes x's images {padded}, but {cause}; "
        "use less padding (less dilation, if it is 'same'), or fewer images"
    )


@functools.lru_cache(maxsize=256)
def _im2col(images: layout.ViewDescriptor, down: Slide, across: Slide, groups: int) -> layout.ViewDescriptor:
    """(group, image and output pixel, tap and channel)."""
    count, _, _, channels = images.lengths
    each = channels // groups
    x = transform(
        images,
        [keep(count), keep(down.length), keep(across.length), unmerge([groups, each])],
        [[0], [1], [2], [3]],
        [[1], [2], [3], [0, 4]],
    )
    taps, step, shift, sides, length = across.taps, across.stride, across.dilation, across.padding, across.length
    row_fits = (length + sum(sides) + step) * each <= SIZE_LIMIT
    if each % _FULL_RUN and across.dilation == 1 and groups == 1 and row_fits:  # a row of taps is one run of memory
        x = transform(
            x,
            [keep(1), keep(count), keep(down.length), merge([length, each]), layout.make_insert_transform(1)],
            [[0], [1], [2], [3, 4], []],
            [[0], [1], [2], [3], [4]],
        )
        taps, step, sides, length, each = taps * each, step * each, (sides[0] * each, sides[1] * each), length * each, 1
    same = [[axis] for axis in range(5)]
    x = transform(
        x, [keep(groups), keep(count), pad(down.length, *down.padding), pad(length, *sides), keep(each)], same, same
    )
    windows = (
        embed([down.outputs, down.taps], [down.stride, down.dilation]),
        embed([across.outputs, taps], [step, shift]),
    )
    x = transform(x, [keep(groups), keep(count), *windows, keep(each)], same, [[0], [1], [2, 4], [3, 5], [6]])
    pixels, depth = merge([count, down.outputs, across.outputs]), merge([down.taps, taps, each])
    return transform(x, [keep(groups), pixels, depth], [[0], [1, 2, 3], [4, 5, 6]], [[0], [1], [2]])


@functools.lru_cache(maxsize=256)
def _windows(images: layout.ViewDescriptor, down: Slide, across: Slide, depth: int) -> layout.ViewDescriptor:
    """As `_im2col` for one group, with `depth` channels, and marked for the copy engine."""
    *sides, channels = images.lengths
    same = [[axis] for axis in range(4)]
    padded = transform(images, [*map(keep, sides), pad(channels, 0, depth - channels)], same, same)
    strides = tuple(step * (length > 1) for step, length in zip(images._map.steps, sides, strict=False))
    x, windows = _im2col(padded, down, across, 1), Windows(sides[0], down, across, channels, depth, strides)
    return replace(x, _map=replace(x._map, windows=windows))


@functools.lru_cache(maxsize=256)
def _whole_windows(w: layout.ViewDescriptor, depth: int) -> layout.ViewDescriptor:
    """As `_filters`. Each filter is an image with one window."""
    rows = _windows(w, *(Slide(taps, taps, 1, (0, 0), 1) for taps in w.lengths[1:3]), depth)
    x = transform(rows, list(map(keep, rows.lengths)), [[0], [1], [2]], [[0], [2], [1]])
    return replace(x, _map=replace(x._map, windows=rows._map.windows))


def _window_depth(x: Any, w: Any, slides: list[Slide], target: Backend) -> int:
    """The channels of a tap, in whole fetches of a copy engine; 0 if there is none, or these break its rules."""
    if not (size := target.habits.window_bytes) or x.dtype != w.dtype:
        return 0
    reach = max(max(*s.padding, s.dilation * (s.taps - 1)) for s in slides)
    steps = [
        step * x.itemsize for y in (x, w) for step, length in zip(y.strides[:3], y.shape, strict=False) if length > 1
    ]
    fits = reach <= _MOST_REACH and all(s.stride <= _MOST_STRIDE for s in slides) and x.strides[3] == w.strides[3] == 1
    aligned = all(0 < step < 2**40 for step in steps) and math.gcd(x.pointer, w.pointer, *steps) % _RUN_BYTES == 0
    on_engine = target.uses_engine(x.dtype, w.dtype, accumulator(x.dtype), "xmx")
    depth = int(round_up(x.shape[3], size // x.itemsize))
    is_worth = on_engine or (x.dtype in (dtypes.float32, dtypes.float64) and 2 * depth <= 3 * x.shape[3])
    return depth if fits and aligned and is_worth else 0


@functools.lru_cache(maxsize=256)
def _filters(w: layout.ViewDescriptor, groups: int) -> layout.ViewDescriptor:
    """(group, tap and channel, filter)."""
    split = unmerge([groups, w.lengths[0] // groups])
    return transform(w, [split, merge(w.lengths[1:])], [[0], [1, 2, 3]], [[0, 2], [1]])


def _pixels(x: Any, shape: tuple[int, ...], groups: int, argument: str) -> layout.TensorView:
    """An array that broadcasts to the result's `shape`, as (group, image and pixel, filter)."""
    view, missing = x if isinstance(x, layout.TensorView) else layout.make_tensor_view(x), len(shape) - x.ndim
    if missing < 0 or any(own not in (1, full) for own, full in zip(x.shape, shape[missing:], strict=True)):
        raise ValueError(
            f"{argument} has shape {x.shape}, which does not broadcast to the result's {shape}; reshape it"
        )
    spread = [layout.make_insert_transform(full) for full in shape[:missing]]
    spread += [embed([full], [int(own > 1)]) for own, full in zip(x.shape, shape[missing:], strict=True)]
    view = layout.transform_tensor_view(
        view, spread, [[]] * missing + [[i] for i in range(x.ndim)], [[i] for i in range(4)]
    )
    split = unmerge([groups, shape[3] // groups])
    return layout.transform_tensor_view(view, [merge(shape[:3]), split], [[0, 1, 2], [3]], [[1], [0, 2]])


def _regrouped(index: int, operation: Operation, shape: tuple[int, ...], groups: int) -> Operation:
    def argument(x: Any) -> Any:
        if isinstance(x, Position):
            return Position((shape[3] // groups, shape[3], 1))
        if not isinstance(x, Operand) or (groups == 1 and x.array.shape == shape[3:] and not x.by_row):
            return x
        where = f"epilogue[{index}], {operation!r}: {x.argument}"
        if x.by_row:
            raise ValueError(
                f"{where} is by row, and images have no single kind of row; give it a shape that broadcasts"
            )
        if x.written and x.array.shape != shape:
            raise ValueError(
                f"{where} has shape {tuple(x.array.shape)}; it is stored to, so give it the result's {shape}"
            )
        return replace(x, array=_pixels(x.array, shape, groups, where))

    return replace(operation, arguments=tuple(map(argument, operation.arguments)))


def _is_worth_padding(x: Any, w: Any, target: Backend) -> bool:
    """A matrix engine waits for its loads unless a pixel's channels fill whole runs. One copy serves every tap."""
    on_engine = target.habits.repacks and target.uses_engine(x.dtype, w.dtype, accumulator(x.dtype), "xmx")
    ragged = x.shape[3] * x.itemsize % _RUN_BYTES > 0 or x.strides[3] != 1
    enough = x.shape[3] >= _FULL_RUN or target.copies_boxes
    return on_engine and ragged and enough and w.shape[1] * w.shape[2] > 1


def _with_whole_runs(x: Any, arrays: Arrays) -> Any:
    out = arrays.empty((*x.shape[:3], round_up(x.shape[3], _RUN_BYTES // x.itemsize)), x.dtype)
    x.device.cached(copies.padding_launcher, x.view("x"), out.view("out"))({"x": x, "out": out})
    return out


def _is_worth_unfolding(x: Any, w: Any, across: Slide, target: Backend) -> bool:
    """A stage is filled with a whole line for each tap, however few its channels are."""
    size = math.prod(x.shape[:2]) * across.outputs * across.taps * x.shape[3] * x.itemsize
    is_narrow = 4 * x.shape[3] * x.itemsize <= target.habits.window_bytes
    return x.dtype == w.dtype and x.dtype.kind != "c" and is_narrow and across.taps > 1 and size <= MOST_COPIED


def _unfolded(x: Any, across: Slide, arrays: Arrays) -> Any:
    """A copy in which a pixel's channels are those of a whole row of taps."""
    rows = derived_view(x, _im2col, Slide(x.shape[1], 1, 1, (0, 0), 1), across, 1)
    out = arrays.empty((*rows.shape[:2], round_up(rows.shape[2], _RUN_BYTES // x.itemsize)), x.dtype)
    source = (data := Operands()).add("x", rows)
    x.device.cached(copies.padding_launcher, source, out.view("out"))(data.values | {"out": out})
    return out.reshape(*x.shape[:2], across.outputs, out.shape[-1])


def _multiply(
    x: Any, w: Any, out: Any, slides: list[Slide], groups: int, chain: Any, arrays: Arrays, precision: str
) -> None:
    (down, across), shape = slides, out.shape
    if precision in ("", NATIVE) and sliding.suits(x, w, out, (down, across), arrays.target):
        chain = tuple(_regrouped(index, operation, shape, 1) for index, operation in enumerate(chain))
        return sliding.slide(x, w, out.reshape(1, math.prod(shape[:3]), shape[3]), (down, across), chain)
    if groups == 1 and _is_worth_unfolding(x, w, across, arrays.target):
        x, w = _unfolded(x, across, arrays), _unfolded(w, Slide(across.taps, across.taps, 1, (0, 0), 1), arrays)
        slides = [down, across := Slide(across.outputs, 1, 1, (0, 0), 1)]
    if groups == 1 and _is_worth_padding(x, w, arrays.target):
        x, w = (_with_whole_runs(y, arrays) for y in (x, w))
    depth = _window_depth(x, w, slides, arrays.target) if groups == 1 else 0
    a = derived_view(x, _windows, down, across, depth) if depth else derived_view(x, _im2col, down, across, groups)
    b = derived_view(w, _whole_windows, depth) if depth > x.shape[3] else derived_view(w, _filters, groups)
    chain = tuple(_regrouped(index, operation, shape, groups) for index, operation in enumerate(chain))
    pixels = out.reshape(*a.shape[:-1], shape[3]) if groups == 1 else _pixels(out, shape, groups, "the result")
    return execution.run(*describe(a, b, None, 1, 1, chain, pixels, None, precision or None, None))


@planned
def conv2d(
    x: Any, w: Any, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1, epilogue: Any = (),
    *, out_dtype: Any = None, out: Any = None, precision: str | None = None,
) -> Any:  # fmt: skip
    """The cross-correlation of NHWC images with filters (K, R, S, C / groups), as (N, H, W, K), in one product.

    `stride`, `padding` and `dilation` are an integer or (height, width). Either padding may be (before, after), and
    the whole may be "same" or "valid". Types and `epilogue` are as in `gemm`; its arrays broadcast to the result.
    `precision` is as in `matmul`.
    """
    x, w = (arrays := Arrays(False, x=x, w=w)).given
    precision = as_precision(precision)
    count, _, _, channels = arrays.expect("x", ("N", "H", "W", "C"))
    filters, groups = arrays.expect("w", ("K", "R", "S", "C / groups"))[0], in_range(groups, "groups", 1, SIZE_LIMIT)
    if filters % groups or channels != groups * w.shape[3]:
        raise ValueError(
            f"x has {channels} channels, and w has {filters} filters of {w.shape[3]}; with groups={groups} the "
            "channels must be groups times a filter's, and the filters a multiple of groups"
        )
    if not (w.size and all(x.shape[1:])):
        raise ValueError(f"x has shape {x.shape} and w {w.shape}; only the number of images may be 0")
    down, across = _axes(x, w, stride, padding, dilation)
    if min(down.outputs, across.outputs) < 1:
        raise ValueError(f"w's filters of {w.shape[1:3]} do not fit x's images of {x.shape[1:3]}; use more padding")
    _check_size(x, down, across)
    shape, chain = (count, down.outputs, across.outputs, filters), operations(epilogue)
    dtype = natural_type(x.dtype, w.dtype, chain) if out_dtype is None else dtypes.as_dtype(out_dtype, "out_dtype")
    if out is not None and out_dtype is not None and adopt(out, "out").dtype != dtype:
        raise TypeError(f"out is {adopt(out, 'out').dtype}, but out_dtype is {dtype}; give only one of them")
    try:
        result = arrays.result(shape, dtype if out is None else adopt(out, "out").dtype, out)
    except MemoryError:
        raise MemoryError(
            f"x of shape {x.shape} with a padding of {down.padding, across.padding} gives a result of shape {shape}, "
            "for which there is no memory; use less padding, or fewer images"
        ) from None
    if count:
        _multiply(x, w, result, [down, across], groups, chain, arrays, precision)
    return arrays.wrap(result)
