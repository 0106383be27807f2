"""Convolution for filters with few channels, where a matrix product would have too few columns or too short a K.

A sub-group holds the sums of some neighbouring pixels, with a filter in each lane, and slides the taps over them. A
pixel's channels either lie in the lanes too, in small groups, or are each broadcast to all filters.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

from xetile import tile
from xetile.base import dtypes
from xetile.compiler.context import emitter
from xetile.core import (
    Backend,
    Buffer,
    Device,
    Launch,
    Launcher,
    Size,
    Stride,
    Tensor,
    View,
    cdiv,
    next_power_of_two,
    round_up,
)
from xetile.group.operands import Writer
from xetile.layout.maps import Slide
from xetile.linalg import copies
from xetile.linalg.gemm import describe
from xetile.linalg.planning.loaders import plain_writer
from xetile.linalg.problem import Problem
from xetile.tile import Index, Tile
from xetile.tile.shaping import exchange_columns

_STAGED, _MOST_STAGED = 1 << 13, 3 << 12  # weights that a work-group keeps in local memory, and if it must
_UNROLLED = 64  # taps of a row times channels
_FEW_CHANNELS, _WIDEST = 4, 64  # of a filter whose channels are broadcast
_STAGED_ROWS, _AT_ONCE = 16, 25  # of the weights, and taps times channels, that a GPU loads together
_GPU_REGISTERS, _GPU_GROUPS, _RESIDENT = 28, 8, 2  # for a tile; and work-groups for each core, in all and at once
_TEAM = 8  # sub-groups that share the staged weights
_MOST_STEP = 16  # a stride or a dilation, each of which is a kernel of its own


def _from_row(surface: tile.Descriptor, row: Index) -> tile.Descriptor:
    return replace(surface, base=surface.base + row * surface.row_stride)


@dataclass(frozen=True)
class _Pass:
    """One image row under one row of taps."""

    channels: int  # of a filter
    in_lanes: bool
    taps: int
    stride: int
    dilation: int
    shape: tuple[int, int]  # of the sums
    length: Index  # of the row

    @property
    def reach(self) -> int:
        """The pixels under a tile's windows."""
        return (self.shape[0] - 1) * self.stride + (self.taps - 1) * self.dilation + 1

    def _pixel(self, row: tile.Descriptor, at: int, start: Index | None, col: Index, channel: int) -> Tile:
        """`row` begins at the first window or, if that has a `start`, at the image's edge."""
        place = at if start is None else tile.minimum(tile.maximum(start + at, 0), self.length - 1)
        x = tile.load(row, place, col, (1, self.shape[1])) if self.in_lanes else tile.load(row, place, channel, (1, 1))
        return (
            x.astype(dtypes.float32) if start is None else tile.where(place == start + at, x.astype(dtypes.float32), 0)
        )

    def _taps(self, row: Any, start: Index | None, col: Index, weights: Any, count: int, acc: Tile) -> Tile:
        """Each pixel is loaded once, and the taps that meet it come in a row. Lane i's channel j is `i ^ j`."""
        sums, loaded = [acc[i] for i in range(self.shape[0])], dict[tuple[int, int], Tile]()
        for channel in range(self.channels):
            pixels: dict[int, Tile] = {}
            for tap in sorted(range(count), key=lambda tap: tap * self.dilation % self.stride):
                w = tile.load(weights, tap * self.channels + channel, 0, (1, self.shape[1]))
                for i, total in enumerate(sums):
                    if (at := i * self.stride + tap * self.dilation) not in pixels:
                        if (key := (at, 0 if self.in_lanes else channel)) not in loaded:
                            loaded[key] = self._pixel(row, at, start, col, channel)
                        pixels[at] = exchange_columns(loaded[key], channel) if key[1] != channel else loaded[key]
                    sums[i] = emitter().settle(tile.multiply_add(pixels[at], w, total))
        return tile.concatenate_rows(sums)

    @tile.function
    def add(self, row: Any, start: Index | None, col: Index, weights: Any, acc: Tile) -> Tile:
        if self.taps * self.channels <= _UNROLLED:
            return self._taps(row, start, col, weights, self.taps, acc)
        for tap in tile.at_least_once(0, self.taps, 1):
            own, shift = _from_row(weights, tap * self.channels), tap * self.dilation
            if start is None:
                acc = self._taps(_from_row(row, shift), None, col, own, 1, acc)
            else:
                acc = self._taps(row, start + shift, col, own, 1, acc)
        return acc


@dataclass(frozen=True)
class _Down:
    length: Index
    taps: Index
    stride: Index
    padding: Index
    dilation: Index


@dataclass(frozen=True)
class _Job:
    """A work-group takes `span` filters over `share` lines of the result."""

    each: _Pass
    x: Any
    x_strides: tuple[Index, Index, Index]
    x_cols: Index | None  # where the channels end inside a tile
    w: Any
    w_strides: tuple[Index, ...]
    out: Writer
    down: _Down
    outputs: tuple[Index, Index]
    left: Index  # the padding
    lines: Index
    share: Index
    filters: Index
    span: Index
    room: tuple[int, int]
    waits: bool  # for its loads, as a GPU does, so that they are best sent all at once
    team: tuple[int, int]  # the sub-groups that take turns at its lines, and at the tiles of a line

    @property
    def _member(self) -> Index:
        return 0 if self.team == (1, 1) else tile.sub_group_id()

    @tile.function
    def _stage(self, room: Any, first: Index, end: Index) -> None:
        """A GPU waits for each gather, so there one takes several rows."""
        each, depth, members = self.each, self.room[0], math.prod(self.team)
        shape = min(cdiv(depth, members), _STAGED_ROWS) if self.waits else 1, each.shape[1]
        for top in range(self._member * shape[0], tile.scalar(depth), members * shape[0]):
            for col in range(first, end, each.shape[1]):
                row, own = tile.indices(shape)[0] + top, tile.indices(shape)[1] + col
                tap, channel = row // each.channels, row % each.channels
                place = own % each.channels ^ channel if each.in_lanes else channel
                index = zip((own, tap // each.taps, tap % each.taps, place), self.w_strides, strict=True)
                offsets: Any = sum(at * stride for at, stride in index)
                weights = tile.gather(self.w, offsets, (own < end) & (row < depth))
                tile.store(room, top, col - first, weights.astype(dtypes.float32))
        tile.barrier()

    @tile.function
    def _add_padded(self, row: Any, start: Index, col: Index, weights: Any, spare: Any, acc: Tile) -> Tile:
        """Channels that are broadcast come from a copy of the pixels, in float32 and with the padding."""
        each, width = self.each, spare.cols
        whole = tile.Descriptor(row.base, 1, each.length * each.channels, 0)
        tile.store(spare, 0, 0, tile.load(whole, 0, start * each.channels, (1, width)).astype(dtypes.float32))
        return each.add(tile.Descriptor(spare.base, None, None, each.channels), None, col, weights, acc)

    def _sums_at_once(self, image: Any, top: Index, start: Index, col: Index, weights: Any, add: Any) -> Tile:
        """With no branch: a row of the padding is read from the image's edge, and then left out."""
        each, down, acc = self.each, self.down, tile.zeros(self.each.shape, dtypes.float32)
        for tap in range(down.taps):
            y = top + tap * down.dilation
            nearest = tile.minimum(tile.maximum(y, 0), down.length - 1)
            row = tile.Descriptor(image + nearest * self.x_strides[1], None, self.x_cols, self.x_strides[2])
            added = add(row, start, col, _from_row(weights, tap * (each.taps * each.channels)), acc)
            acc = emitter().settle(tile.where(y == nearest, added, acc))
        return acc

    @tile.function
    def _sums(self, image: Any, top: Index, start: Index, col: Index, weights: Any, add: Any) -> Tile:
        each, down, acc = self.each, self.down, tile.zeros(self.each.shape, dtypes.float32)
        if isinstance(down.taps, int):
            return self._sums_at_once(image, top, start, col, weights, add)
        for tap in tile.at_least_once(0, down.taps, 1):
            y = top + tap * down.dilation
            if (y >= 0) & (y < down.length):
                row = tile.Descriptor(image + y * self.x_strides[1], None, self.x_cols, self.x_strides[2])
                if each.in_lanes and not self.waits and tap + down.stride >= down.taps:  # what only the next line needs
                    coming = tile.Descriptor(row.base + down.stride * self.x_strides[1], None, None, row.row_stride)
                    tile.prefetch(
                        coming, start, col, (each.shape[0] * each.stride, each.shape[1]), ("uncached", "cached")
                    )
                acc = add(row, start, col, _from_row(weights, tap * (each.taps * each.channels)), acc)
        return acc

    @tile.function
    def run(self) -> None:
        each, (height, width), room = self.each, self.outputs, tile.local_matrix(self.room, dtypes.float32)
        band, part = divmod(tile.group_id(), cdiv(self.filters, self.span))
        first, end = part * self.span, tile.minimum((part + 1) * self.span, self.filters)
        is_copied, reach = not (each.in_lanes or self.waits), round_up(each.reach * each.channels, 16)
        spare = tile.local_matrix((1, reach), dtypes.float32) if is_copied else None

        def inside(row: Any, start: Index, col: Index, weights: Any, acc: Tile) -> Tile:
            return each.add(_from_row(row, start), None, col, weights, acc)

        def padded(row: Any, start: Index, col: Index, weights: Any, acc: Tile) -> Tile:
            return self._add_padded(row, start, col, weights, spare, acc)

        emitter().hold(_RESIDENT)
        self._stage(room, first, end)
        below, beside = divmod(self._member, self.team[1])
        for line in range(band * self.share + below, tile.minimum((band + 1) * self.share, self.lines), self.team[0]):
            image, top = (
                self.x + line // height * self.x_strides[0],
                line % height * self.down.stride - self.down.padding,
            )
            out = self.out.at((0, 0), (line + 1) * width, end)
            for pixel in range(beside * each.shape[0], width, self.team[1] * each.shape[0]):
                start = pixel * each.stride - self.left
                for col in [first] if self.room[1] == each.shape[1] else range(first, end, each.shape[1]):
                    out.prefetch(line * width + pixel + each.shape[0], col, each.shape)
                    weights = tile.Descriptor(room.base + (col - first), None, None, self.room[1])
                    if (start >= 0) & (start + each.reach <= each.length):
                        acc = self._sums(image, top, start, col, weights, inside)
                    else:
                        acc = self._sums(image, top, start, col, weights, padded if is_copied else each.add)
                    out.store(line * width + pixel, col, acc)


def _slide(job: _Job) -> None:
    job.run()


def _is_small(x: Tensor, w: Tensor, out: Tensor, slides: tuple[Slide, Slide]) -> bool:
    """Whether its types are floats of up to 32 bits, and its offsets fit a word."""
    narrow = all(dtypes.is_float(y.dtype) and y.itemsize <= 4 for y in (x, w)) and out.dtype.kind not in "bc"
    near = max(slides[1].stride, slides[1].dilation) <= _MOST_STEP
    small = max(x.size, out.size, *(abs(step) * n for step, n in zip(w.strides, w.shape, strict=True))) < 2**30
    small &= all((s.length + sum(s.padding) + s.stride) * w.shape[3] < 2**30 for s in slides)
    return narrow and near and small and out.itemsize <= 4 and x.strides[3] == 1


def suits(x: Tensor, w: Tensor, out: Tensor, slides: tuple[Slide, Slide], target: Backend) -> bool:
    channels, depth = w.shape[3], math.prod(w.shape[1:])
    if not _is_small(x, w, out, slides):
        return False
    if target.convolves(x.view(""), w.view(""), slides[1]):
        return True
    if depth * target.width > _MOST_STAGED:
        return False
    if channels == x.shape[3]:
        dense = x.strides[2] == channels <= _FEW_CHANNELS and slides[1].dilation * slides[1].taps <= _WIDEST
        if target.habits.broadcasts:
            return dense and w.shape[0] > target.width // 2
        on_engine = target.uses_engine(x.dtype, w.dtype, dtypes.float32, "xmx")
        return dense and depth > channels and (channels == 1 or not on_engine)
    return w.shape[0] == x.shape[3] and target.width % channels == 0


def _tile(pixels: int, filters: int, depth: int, in_lanes: bool, target: Backend) -> tuple[int, int]:
    """The one that takes the fewest loads and products for a line."""
    registers = _GPU_REGISTERS if target.lanes > 1 else 28 if target.width == 16 else 16
    blocks = [1] if in_lanes else [1, 2, 4] if 4 * target.width * depth <= _STAGED else [1, 2]

    def cost(shape: tuple[int, int]) -> float:
        rows, n = shape[0], shape[1] // target.width
        return float(cdiv(pixels, rows) * cdiv(filters, shape[1]) * (max(rows * n, 8) + (rows + n) / 2))

    def most(n: int) -> int:
        """A row has a register for each block's sums, and one for the pixel that further taps will meet."""
        return 8 if in_lanes else (registers - n) // (n + 1)

    return min(((rows, n * target.width) for n in blocks for rows in range(2, most(n) + 1)), key=cost)


def _launcher(device: Device, problem: Problem, x: View, w: View, down: Slide, across: Slide) -> Launcher:
    machine, (filters, *_, channels), depth = device.machine, w.shape, math.prod(w.shape[1:])
    if machine.target.convolves(x, w, across):
        writer = plain_writer(problem.as_matrices(), machine.target)
        return device.prepare(machine.target.convolution(x, w, down, across, writer, machine))
    target, in_lanes, lines = machine.target, channels < x.shape[3], x.shape[0] * down.outputs
    shape = _tile(across.outputs, filters, depth, in_lanes, target)
    room = depth, max(1, _STAGED // depth // shape[1]) * shape[1] if target.habits.broadcasts else shape[1]
    parts = cdiv(filters, room[1])
    members = min(_TEAM, target.max_sub_groups)
    beside = min(members, next_power_of_two(cdiv(across.outputs, shape[0])))
    share = cdiv(lines, cdiv(machine.cores * (6 if target.habits.broadcasts else _GPU_GROUPS), parts))
    share = round_up(max(share, min(lines, cdiv(64, across.outputs))), members // beside)  # to repay the staging
    waits, has_registers = not target.habits.long_pieces, target.register_bytes >= 16 << 10
    taps = down.taps if waits and depth <= _AT_ONCE and has_registers else Size(down.taps)
    job = _Job(
        _Pass(channels, in_lanes, across.taps, across.stride, across.dilation, shape, Size(across.length)),
        Buffer(x.name, x.dtype),
        (Stride(x.strides[0]), Stride(x.strides[1]), x.strides[2]),
        Size(filters) if in_lanes and filters % shape[1] else None,
        Buffer(w.name, w.dtype),
        tuple(Size(step * (length > 1)) for step, length in zip(w.strides, w.shape, strict=True)),
        plain_writer(problem.as_matrices(), target),
        _Down(Size(down.length), taps, *map(Size, (down.stride, down.padding[0], down.dilation))),
        (Size(down.outputs), Size(across.outputs)),
        left=Size(across.padding[0]),
        lines=Size(lines),
        share=Size(share),
        filters=Size(filters),
        span=Size(round_up(cdiv(filters, parts), shape[1])),
        room=room,
        waits=waits,
        team=(members // beside, beside),
    )
    cycles = lines * across.outputs * cdiv(filters, target.width) * (depth + 8) / machine.cores
    return device.prepare(
        Launch(_slide, (job,), target, parts * cdiv(lines, share), members, seconds=machine.pace.seconds(cycles))
    )


def slide(x: Tensor, w: Tensor, out: Tensor, slides: tuple[Slide, Slide], epilogue: Any) -> None:
    """`out` and the epilogue's arrays are each a batch of one matrix, with a row for each pixel.

    A product with the same result checks the epilogue and writes through it.
    """
    a, b = x.restrided((1, out.shape[1], 1), (0, 0, 0), x.dtype), w.restrided((1, out.shape[2]), (0, 0), w.dtype)
    problem, _, data = describe(a, b, None, 1, 1, epilogue, out, None, None, None)
    launcher: Launcher = data.device.cached(_launcher, problem, x.view("a"), w.view("b"), *slides)
    if not data.clashes("out", ("a", "b")):
        launcher(data.values)
        return
    aside = data.allocate(problem.out)  # since an array of the epilogue overlaps the result
    launcher(data.values)
    copies.copy(aside.view("x"), problem.out, {"x": aside, "out": out}, data.device)
