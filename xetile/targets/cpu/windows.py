"""Convolution on the CPU with no im2col matrix, not even in the caches.

Under a row of taps, the windows of neighbouring pixels are overlapping runs of one image row. So a short copy of that
row, with a small stride from window to window, is the left operand of a product. Under dilated taps, each tap is a run
of its own.
"""

import functools
from dataclasses import dataclass, replace
from typing import Any

from xetile import tile
from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.core import Backend, Buffer, Launch, Machine, Size, Stride, View, cdiv, round_up
from xetile.group.operands import Writer
from xetile.layout.maps import Slide
from xetile.targets.cpu import subnormals
from xetile.tile import Index, Shape, Tile
from xetile.tile.products import from_vnni, per_word, to_vnni

_UNROLL = 4  # words of a run, in a trip of the innermost loop
_LONGEST = 2048  # of a run, which is summed from zero
_MOST_PIXELS, _MOST_COPIED = 14, 20 << 10  # of a tile, and the elements under its windows
_MOST_PACKED = 40 << 10  # words of the filters, that a work-group holds
_GROUPS_PER_CORE, _REPAYING = 6, 512  # and the pixels that repay a work-group's packing


@dataclass(frozen=True)
class _Filters:
    """Packed in blocks of `width`. A block has the words of each run, and then a row with its `note_tiny`."""

    w: Any
    strides: tuple[Index, ...]  # of a filter, of a row of its taps, and of a tap
    dtype: DType
    taps: int  # rows of them
    beside: int  # runs in such a row
    run: int  # elements of a filter, in each
    width: int
    words: Any = None  # once a work-group has room for them

    share = property(lambda self: per_word(self.dtype))
    pitch = property(lambda self: cdiv(self.run, self.share), doc="Words of a run.")
    runs = property(lambda self: self.taps * self.beside)
    size = property(lambda self: (self.runs * self.pitch + 1) * self.width, doc="Words of a block.")

    def rows(self, block: Index, tap: Index) -> tile.Descriptor:
        start = self.words + (block * self.size + tap * (self.pitch * self.width))
        return tile.Descriptor(start, None, None, self.width)

    def offset(self, run: Index, down: Index, across: Index) -> Index:
        """Of a run, in an array with these steps between runs."""
        return run * down if self.beside == 1 else run // self.beside * down + run % self.beside * across

    @tile.function
    def pack(self, block: Index, first: Index, end: Index) -> None:
        lanes, note = tile.target().width, self.rows(block, self.runs)
        tile.store(note, 0, 0, tile.zeros((1, lanes), note.dtype))
        for tap in range(tile.scalar(self.runs)):
            source = tile.Descriptor(self.w + self.offset(tap, *self.strides[1:]), self.run, end, 1, self.strides[0])
            out = self.rows(block, tap).set_shape(self.pitch, self.width)
            for word in range(0, tile.scalar(self.pitch), lanes):
                for col in range(0, tile.scalar(self.width), lanes):
                    x = tile.load(source, word * self.share, first + col, (lanes * self.share, lanes))
                    tile.store(out, word, col, words := to_vnni(x.astype(self.dtype)))
                    if self.share > 1:
                        subnormals.note_tiny(note, words)


@dataclass(frozen=True)
class _Axis:
    length: Index
    outputs: Index
    padding: Index
    stride: Index
    dilation: Index = 1


@dataclass(frozen=True)
class _Job:
    """A work-group takes `span` blocks of filters, over `share` lines of the result."""

    x: Any
    x_strides: tuple[Index, Index, Index | None]  # the last is None if a row's pixels have no gaps
    filters: _Filters
    out: Writer
    down: _Axis
    across: _Axis  # its stride and dilation are constants
    channels: int  # of a filter
    pixels: int  # of a tile
    each: Index  # filters in a group
    blocks: Index  # of all groups
    span: Index
    lines: Index
    share: Index

    step = property(lambda self: self.across.stride * self.channels, doc="From one window to the next.")
    leap = property(lambda self: self.across.dilation * self.channels, doc="From one run of a window to the next.")

    @property
    def reach(self) -> Any:
        """Of a tile's windows."""
        return (self.pixels - 1) * self.step + (self.filters.beside - 1) * self.leap + self.filters.run

    def _put(self, source: tile.Descriptor, row: Index, col: Index, to: Any, note: Any) -> None:
        """One register of words."""
        x = tile.load(source, row, col, (1, tile.target().width * self.filters.share)).astype(self.filters.dtype)
        words = to_vnni(x.T).T
        tile.store(tile.Descriptor(to.view(words.dtype), None, None, 0), 0, 0, words)
        if self.filters.share > 1:
            subnormals.note_tiny(note, words)

    @tile.function
    def _copy(self, image: Any, top: Index, start: Index, copy: tile.Descriptor, note: tile.Descriptor) -> None:
        """The rows under a tile's windows, with their padding."""
        length, channels, piece = self.across.length, self.channels, tile.target().width * self.filters.share
        tile.store(note, 0, 0, tile.zeros((1, tile.target().width), dtypes.int32))
        for tap in range(tile.scalar(self.filters.taps)):
            y, to = top + tap * self.down.dilation, copy.base + tap * copy.row_stride
            is_inside = (y >= 0) & (y < self.down.length)
            row, count = image + tile.where(is_inside, y, 0) * self.x_strides[1], tile.where(is_inside, length, 0)
            if self.x_strides[2] is None:
                for at in range(0, tile.scalar(self.reach), piece):
                    self._put(tile.Descriptor(row, None, count * channels, 0), 0, start * channels + at, to + at, note)
            else:
                source = tile.Descriptor(row, count, channels, self.x_strides[2])
                for pixel in range(tile.scalar(self.reach // channels)):
                    for at in range(0, channels, piece):
                        self._put(source, start + pixel, at, to + (pixel * channels + at), note)

    def _added(self, windows: tile.Descriptor, rows: tile.Descriptor, word: Index, count: int, acc: Tile) -> Tile:
        """`count` elements of each window: whole words, or half of one, whose other half could be an infinity."""
        filters, words = self.filters, cdiv(count, self.filters.share)
        left = tile.load(windows, 0, word * filters.share, (self.pixels, words * filters.share))
        if count % filters.share:
            left = from_vnni(to_vnni(left.T) & 0xFFFF, filters.dtype).T
        return tile.mma(left, from_vnni(tile.load(rows, word, 0, (words, filters.width)), filters.dtype), acc)

    @tile.function
    def _sums(self, copy: tile.Descriptor, block: Index) -> Tile:
        filters, shape = self.filters, (self.pixels, self.filters.width)
        unroll = _UNROLL if self.step >= _UNROLL * filters.share else 1  # or LLVM would keep what windows share
        whole, odd = divmod(filters.run, filters.share)
        looped = whole // unroll * unroll
        total = tile.zeros(shape, dtypes.float32)
        for tap in tile.at_least_once(0, filters.runs):
            windows, rows = (
                tile.Descriptor(copy.base + filters.offset(tap, copy.row_stride, self.leap), None, None, self.step),
                filters.rows(block, tap),
            )
            acc = tile.zeros(shape, dtypes.float32) if filters.runs * filters.run > _LONGEST else total
            for word in tile.at_least_once(0, looped, unroll) if looped else ():
                acc = self._added(windows, rows, word, unroll * filters.share, acc)
            for word, count in (looped, (whole - looped) * filters.share), (whole, odd):
                acc = self._added(windows, rows, word, count, acc) if count else acc
            total = total + acc if filters.runs * filters.run > _LONGEST else acc
        return total

    def _flushed_sums(self, copy: tile.Descriptor, block: Index) -> Tile:
        with subnormals.flushing():
            return self._sums(copy, block)

    def _place(self, block: Index) -> tuple[Index, Index, Index]:
        """Its group, its first filter, and the end of its group's."""
        group, own = divmod(block, cdiv(self.each, self.filters.width))
        return group, group * self.each + own * self.filters.width, (group + 1) * self.each

    @tile.function
    def run(self) -> None:
        filters, down, across, lanes = self.filters, self.down, self.across, tile.target().width
        part, band = divmod(tile.group_id(), cdiv(self.lines, self.share))
        count = tile.minimum(self.span, self.blocks - part * self.span)
        copy = tile.local_matrix((filters.taps, round_up(self.reach, 2 * lanes) + 2 * lanes), filters.dtype)
        note = tile.local_matrix((1, lanes), dtypes.int32).set_shape(None, None)
        for own in range(count):
            filters.pack(own, *self._place(part * self.span + own)[1:])
        for line in range(band * self.share, tile.minimum((band + 1) * self.share, self.lines)):
            image, y = divmod(line, down.outputs)
            for pixel in range(0, across.outputs, self.pixels):
                corner = y * down.stride - down.padding, pixel * across.stride - across.padding
                for own in range(count):
                    group, first, end = self._place(part * self.span + own)
                    if (own == 0) | (first == group * self.each):
                        self._copy(self.x + (image * self.x_strides[0] + group * self.channels), *corner, copy, note)
                    out, row = self.out.at((0, 0), (line + 1) * across.outputs, end), line * across.outputs + pixel
                    out.prefetch(row, first, (self.pixels, filters.width))
                    if filters.share == 1 or subnormals.has_noted(note, filters.rows(own, filters.runs)):
                        sums = self._sums(copy, own)
                    else:
                        sums = self._flushed_sums(copy, own)
                    out.store(row, first, sums)


def _convolve(job: _Job) -> None:
    words = tile.local_memory(_MOST_PACKED, dtypes.float32 if job.filters.share == 1 else dtypes.int32)
    replace(job, filters=replace(job.filters, words=words)).run()


@functools.cache
def _tile(pixels: int, filters: int, words: int, target: Backend) -> Shape:
    """The one that takes the fewest cycles for a line, in loads or in products. A filter takes so many `words`."""
    registers = target.register_bytes // (4 * target.width)

    def cost(shape: Shape) -> float:
        rows, n = shape[0], shape[1] // target.width
        return float(cdiv(pixels, rows) * cdiv(filters, shape[1]) * (max(rows * n, 12) + (rows + 2 * n) / 4))

    shapes = (
        (rows, n * target.width)
        for n in (1, 2, 3, 4)
        for rows in range(2, min(_MOST_PIXELS, (registers - n - 1) // n) + 1)
    )
    return min((shape for shape in shapes if shape[1] * words <= _MOST_PACKED), key=cost)


def suits(x: View, w: View, across: Slide, target: Backend) -> bool:
    """Of floats with up to 32 bits. Sliding filters do better with the shallowest, and a product with the deepest."""
    filters, taps, _, channels = w.shape
    run, each = across.taps * channels, filters // (x.shape[3] // channels)
    is_in_runs = w.strides[3] == 1 and (across.taps == 1 or w.strides[2] == channels)
    if target.operand_types(x.dtype, w.dtype, dtypes.float32)[0] == dtypes.bfloat16:
        is_worth = taps * run > 16 and channels <= 128
    else:
        is_worth = (4 if each == filters else target.width) < channels <= target.width**2 // 4
    copied = taps * (run * across.dilation + _MOST_PIXELS * across.stride * channels + 4 * target.width)
    fits = run <= _LONGEST and copied <= _MOST_COPIED and (taps * run + 1) * target.width <= _MOST_PACKED
    return is_in_runs and is_worth and fits and each >= target.width and taps * across.taps > 1


def launch_of(x: View, w: View, down: Slide, across: Slide, out: Writer, machine: Machine) -> Launch:
    target, (count, taps, _, channels) = machine.target, w.shape
    groups, lines = x.shape[3] // channels, x.shape[0] * down.outputs
    each, dtype = count // groups, target.operand_types(x.dtype, w.dtype, dtypes.float32)[0]
    beside, strides = across.taps if across.dilation > 1 else 1, (*map(Stride, w.strides[:2]), channels)
    filters = _Filters(Buffer(w.name, w.dtype), strides, dtype, taps, beside, across.taps // beside * channels, 1)
    pixels, width = _tile(across.outputs, each, filters.size, target)
    filters, blocks = replace(filters, width=width), groups * cdiv(each, width)
    span = cdiv(blocks, cdiv(blocks, _MOST_PACKED // filters.size))
    parts = cdiv(blocks, span)
    share = cdiv(lines, cdiv(machine.cores * _GROUPS_PER_CORE, parts))
    share = max(share, min(cdiv(_REPAYING, across.outputs), cdiv(lines, cdiv(machine.cores, parts))))
    job = _Job(
        x=Buffer(x.name, x.dtype),
        x_strides=(
            Stride(x.strides[0]),
            Stride(x.strides[1]),
            None if x.strides[2] == channels else Stride(x.strides[2]),
        ),
        filters=filters,
        out=out,
        down=_Axis(*map(Size, (down.length, down.outputs, down.padding[0], down.stride, down.dilation))),
        across=_Axis(
            Size(across.length), Size(across.outputs), Size(across.padding[0]), across.stride, across.dilation
        ),
        channels=channels,
        pixels=pixels,
        each=Size(each),
        blocks=Size(blocks),
        span=Size(span),
        lines=Size(lines),
        share=Size(share),
    )
    cycles = lines * across.outputs * blocks * (filters.size // target.width + 8) / (2 * machine.cores)
    return Launch(_convolve, (job,), target, parts * cdiv(lines, share), seconds=machine.pace.seconds(cycles))
