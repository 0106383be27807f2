"""Group tiles on the CPU. A tile lives in private memory, and an operation is a loop over its pieces.

An expression is worked out piece by piece where it is used, so a product and its epilogue are one loop. The first
sub-group does all the work.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from xetile import tile
from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.compiler.emitter import Emitter, LoadPoint
from xetile.compiler.group_tiles import GroupTile, least
from xetile.compiler.values import Value, facts_of
from xetile.compiler.work_group import Load, Site, Variable, WorkGroup
from xetile.core import cdiv, round_up
from xetile.group.layouts import Blocks
from xetile.group.sources import extents_in, is_column_major, prefetch_from, transposed
from xetile.hardware.enums import reduce_op
from xetile.targets.cpu import products, subnormals, sweeps
from xetile.targets.work_group import Lowering, clipped_to, reduced_shape
from xetile.tile import Descriptor, Index, Pointer, Scalar, Shape, Tile
from xetile.tile.products import per_word
from xetile.tile.shaping import combiner, identity, pad

_MOST_PRIVATE = 64 << 20  # bytes, for all of a work-group
_LONG = 64  # pieces of a sum, from which it is taken in runs
_TO_SECOND_LEVEL = "uncached", "cached"


class _Room(NamedTuple):
    """The memory of a tile."""

    surface: Descriptor
    is_turned: bool  # its columns are contiguous
    places: frozenset[int]  # the ids of the allocations that it may be


def _is_plain(surface: Any, row: Index, col: Index) -> bool:
    """Whether what lies within its extents from here on is inside it."""
    if type(surface) is not Descriptor:
        return False
    return all(facts_of(x).natural for x in (row, col, surface.col_offset)) and facts_of(surface.row_offset).natural


class CpuWorkGroup(Lowering):
    def __init__(self, emit: Emitter, survey: WorkGroup) -> None:
        super().__init__(emit, survey)
        self.layout = Blocks(turned=survey.is_chained if survey.products else self.is_by_columns)
        self._entries: list[LoadPoint] = []  # just before each loop around this point
        self._coming: list[tuple[Any, Index, Index, Shape]] = []  # the tiles that the next long sweep prefetches
        self._private_bytes = 0

    # Memory

    def _memory(self, count: int, dtype: DType) -> Pointer:
        self._private_bytes += count * dtype.itemsize * self.emit.sub_groups
        if self._private_bytes > _MOST_PRIVATE:
            raise ValueError(f"its group tiles need over {_MOST_PRIVATE:,} bytes on the CPU; use smaller ones, or loop")
        return Pointer(dtype, self.emit.private_memory(count, dtype))

    def _surface(self, base: Pointer, shape: Shape, is_turned: bool) -> Descriptor:
        length = shape[not is_turned]
        surface = Descriptor(base, None, None, 1 if min(shape) == 1 else round_up(length, self.emit.target.width))
        return surface.T if is_turned else surface

    def _room(self, shape: Shape, dtype: DType, is_turned: bool) -> _Room:
        lines, length = (1, max(shape)) if min(shape) == 1 else shape[::-1] if is_turned else shape
        base = self._memory(lines * round_up(length, self.emit.target.width), dtype)
        return _Room(self._surface(base, shape, is_turned), is_turned, frozenset([id(base.register)]))

    def _stowed(self, shape: Shape, room: _Room) -> GroupTile:
        x = GroupTile(shape, room.surface.dtype, lambda share: share.load(room.surface, 0, 0, shape))
        x.notes["room"], x.layout = room, Blocks(turned=room.is_turned) if min(shape) > 1 else None
        return x

    def _is_turned(self, x: GroupTile) -> bool:
        """Whether it is worked through column by column."""
        if min(x.shape) == 1:
            return x.shape[0] > 1
        return bool((x.layout or self.layout).turned)

    def _runs_down(self, x: GroupTile) -> bool:
        """Whether its columns lie together in the memory that it comes from."""
        x = x.current
        if x.is_transpose:
            return not self._runs_down(x.sources[0])
        if x.load is not None:
            return is_column_major(x.load.source)
        source = next((y for y in x.sources if y.shape == x.shape and x.is_elementwise), None)
        return self._is_turned(x) if source is None else self._runs_down(source)

    def part_of(self, load: Load, row: Index, col: Index, share: Any) -> Tile:
        is_inside = share.is_inside and load.is_clipped and max(load.shape) > 1 and _is_plain(load.source, row, col)
        return super().part_of(
            replace(load, source=load.source.set_shape(None, None)) if is_inside else load, row, col, share
        )

    def as_it_was(self, now: GroupTile, x: GroupTile, point: LoadPoint, share: Any) -> Tile:
        now.extents, now.load = x.notes.get("extents", (None, None)), x.load
        with self._earlier(point):
            held = self._keep_here(now, self._runs_down(now))
            x.notes["held"] = self.emit.regions[-1], held
        return held.part(share)

    # Sweeps

    @contextlib.contextmanager
    def _earlier(self, point: LoadPoint) -> Iterator[None]:
        before = self._now, self._coming, self._entries
        self._now, self._coming = self._unchanged.get(point.place.epoch, point.place.epoch), []
        self._entries = [x for x in self._entries if len(x.place.regions) < len(point.place.regions)]
        with self.emit.earlier(point):
            yield
        self._now, self._coming, self._entries = before

    def _hoisted(self, x: GroupTile) -> Any:
        """Work on a tile from outside a loop is done before that loop."""
        entry = next((point for point in self._entries if len(point.place.regions) >= len(x.regions)), None)
        return contextlib.nullcontext() if entry is None else self._earlier(entry)

    def _is_across(self, x: GroupTile, is_turned: bool) -> bool:
        """Whether it is a load that a sweep would have to transpose in its own narrow pieces."""
        is_large = x.load is not None and x.held is None and not x.sources and min(x.shape) >= self.emit.target.width
        return is_large and self._runs_down(x) != is_turned

    def _turn(self, x: GroupTile, is_turned: bool) -> None:
        room, side = self._room(x.shape, x.dtype, is_turned), self.emit.target.width
        rows, cols = map(sweeps.stretches, x.shape, x.extents, (side, side))

        def visit(share: Blocks) -> None:
            share = replace(share, turned=self._runs_down(x))
            share.store(room.surface, 0, 0, x.shape, x.part(share))

        self._first_only(lambda: sweeps.sweep(rows, cols, visit, self._runs_down(x)))
        x.notes["held"] = self.emit.regions[-1], self._stowed(x.shape, room).like(x)

    def _prepare(self, x: GroupTile, size: int, is_turned: bool, fuses: bool, keeps: bool = False) -> Shape | None:
        """Works out what a sweep over `size` elements must not repeat. It gives the piece of a product to fuse.

        With `keeps`, the tile has further uses, so nothing costly is fused.
        """
        if self._is_across(x, is_turned):
            self._turn(x, is_turned)
        if x.held is not None or not (x.sources or "product" in x.notes):
            return None
        is_small, is_outer = (
            math.prod(x.shape) < size,
            any(len(p.place.regions) >= len(x.regions) for p in self._entries),
        )
        piece: Shape | None
        piece, orientation = x.notes.get("product", (None, None))
        is_apart = piece is not None and (keeps or is_outer or not fuses or orientation != is_turned)
        if (is_small and not x.is_transpose) or is_apart or (x.is_costly and (keeps or is_outer)):
            self._keep(x)
            return None
        is_aligned = x.is_elementwise or x.is_transpose or piece is not None
        for source in x.sources:
            own = self._prepare(
                source, size, is_turned != x.is_transpose, fuses and is_aligned and piece is None, keeps
            )
            piece = piece or own
        return piece

    @tile.function
    def _first_only(self, work: Callable[[], None]) -> None:
        if self.emit.sub_groups == 1 or self.member() == 0:
            work()

    def _prefetching(self, x: GroupTile, is_turned: bool, piece: Shape, is_product: bool) -> Callable[[Blocks], None]:
        """A tile like `x` is prefetched piece for piece. During a product, any is, a few lines in each piece."""
        own = [y for y in self._coming if is_product or y[3] == x.shape]
        self._coming = [y for y in self._coming if not any(y is z for z in own)]
        shape = x.shape[::-1] if is_turned else x.shape
        bands, count = cdiv(shape[0], piece[0]), cdiv(shape[0], piece[0]) * cdiv(shape[1], piece[1])

        def prefetch(share: Blocks) -> None:
            top, left = share.rows.offset, share.cols.offset
            for source, row, col, sides in own:
                if is_column_major(source) if is_product else is_turned:
                    source, row, col, sides = transposed(source), col, row, sides[::-1]
                if is_product:
                    lines = cdiv(sides[0], count)
                    first = tile.minimum((left // piece[1] * bands + top // piece[0]) * lines, sides[0] - 1)
                    prefetch_from(source, row + first, col, (lines, sides[1]), _TO_SECOND_LEVEL)
                else:
                    prefetch_from(
                        source, row + top, col + left, (share.rows.length, share.cols.length), _TO_SECOND_LEVEL
                    )

        return prefetch

    def _sweep(
        self,
        x: GroupTile,
        is_turned: bool,
        visit: Callable[[Blocks], None],
        extents: Any = None,
        piece: Shape | None = None,
    ) -> None:
        """`visit` gets shares of `x`."""
        fused = self._prepare(
            x, math.prod(x.shape), is_turned, piece is None and not any(e is not None for e in extents or x.extents)
        )
        step = -1 if is_turned else 1
        shape, piece = x.shape[::step], fused or piece or sweeps.piece_of(x.shape[::step], x.dtype.itemsize)
        rows, cols = map(sweeps.stretches, shape, (extents or x.extents)[::step], piece)
        prefetch = self._prefetching(x, is_turned, piece, fused is not None)

        def visit_piece(share: Blocks) -> None:
            prefetch(share)
            visit(share.T if is_turned else share)

        self._first_only(lambda: sweeps.sweep(rows, cols, visit_piece, fused is not None))

    def _write(self, x: GroupTile, room: _Room) -> None:
        is_turned = self._is_turned(x) if min(x.shape) == 1 else room.is_turned
        self._sweep(x, is_turned, lambda share: share.store(room.surface, 0, 0, x.shape, x.part(share)))

    def _keep_here(self, x: GroupTile, is_turned: bool) -> GroupTile:
        self._write(x, room := self._room(x.shape, x.dtype, is_turned))
        return self._stowed(x.shape, room).like(x)

    def _keep(self, x: GroupTile) -> GroupTile:
        if "room" in x.notes or x.held is not None:
            return x.current
        with self._hoisted(x):
            regions, x.regions, costly, x.is_costly = x.regions, self.emit.regions, x.is_costly, False
            held = self._keep_here(x, self._is_turned(x))
            x.notes["held"], x.regions, x.is_costly = (self.emit.regions[-1], held), regions, costly
        return held

    def hold(self, x: GroupTile) -> GroupTile:
        return self._keep(x)

    def slice(self, x: GroupTile, rows: range, cols: range) -> GroupTile:
        result = GroupTile(
            (len(rows), len(cols)), x.dtype, lambda share: x.part(share.sliced(x.shape, rows, cols)), [x]
        )
        result.layout = x.layout
        return result

    def store(self, out: Any, row: Index, col: Index, x: GroupTile, hints: Any) -> None:
        extents, inside = x.extents, None
        if _is_plain(out, row, col) and all(
            size == 1 or end is not None for size, end in zip(x.shape, extents, strict=True)
        ):
            rows, cols = map(least, map(list, zip(extents, extents_in(out, row, col, x.shape), strict=True)))
            extents, inside = (rows, cols), out.set_shape(None, None) if max(x.shape) > 1 else None
        edge = clipped_to(out, row, col, x)

        def visit(share: Blocks) -> None:
            share.store(
                inside if inside is not None and share.is_inside else edge, row, col, x.shape, x.part(share), hints
            )

        is_turned = self._is_turned(x) if x.layout or min(x.shape) == 1 else is_column_major(out)
        self._sweep(x, is_turned, visit, extents)

    def prefetch(self, source: Any, row: Index, col: Index, shape: Shape, layout: Any) -> None:
        self._coming.append((source, row, col, shape))

    def fetch(self, site: Site, k: Index = None) -> list[GroupTile]:
        if site.steps is not None and site.stages != 1:
            self._coming += [(x.source, *x.place(k + site.steps.step), x.shape) for x in site.loads]
        return super().fetch(site, k)

    # Reductions

    def reduce(self, x: GroupTile, op: reduce_op, axis: int, skip_nan: bool, is_final: bool) -> GroupTile:
        """There is one bin."""
        if x.shape[axis] == 1:
            return self._stowed(x.shape, self._keep(x).notes["room"])
        is_turned, shape = self._is_turned(x), reduced_shape(x.shape, axis)
        kept = self._room(x.shape, x.dtype, is_turned) if x.is_costly and x.held is None else None
        for source in x.sources if kept else [x]:
            self._prepare(source, math.prod(x.shape), is_turned, False, True)
        room, step = self._room(shape, x.dtype, False), -1 if is_turned else 1
        piece = sweeps.piece_of(x.shape[::step], x.dtype.itemsize)
        sides = list(map(sweeps.stretches, x.shape[::step], x.extents[::step], piece))
        prefetch = self._prefetching(x, is_turned, piece, False)

        def term(share: Blocks) -> Tile:
            prefetch(share)
            share = share.T if is_turned else share
            if kept:
                share.store(kept.surface, 0, 0, x.shape, x.part(share))
            return x.part(share) if share.is_inside else self.masked(x, share, op, [axis])

        out = room.surface.T if is_turned else room.surface
        is_long = op == reduce_op.sum and x.shape[axis] > _LONG * piece[axis ^ is_turned]
        self._first_only(
            lambda: _reduce(sides, axis ^ is_turned, term, _Combining(op, x.dtype, skip_nan, is_long), out)
        )
        if kept:
            x.notes["held"] = self.emit.regions[-1], self._stowed(x.shape, kept).like(x)
        return self._stowed(shape, room)

    def local_max(self, x: GroupTile) -> Scalar:
        for axis in (1, 0):
            extents, x = x.extents, self.reduce(x, reduce_op.max, axis, True, True)
            x.extents = extents[0] if axis else None, None
        own = tile.load(x.notes["room"].surface, 0, 0, (1, 1))
        if self.emit.sub_groups == 1:
            return tile.item(own)
        shared = tile.local_matrix((1, 1), x.dtype)
        tile.barrier()
        self._first_only(lambda: tile.store(shared, 0, 0, own))
        tile.barrier()
        return tile.item(tile.load(shared, 0, 0, (1, 1)))

    # Products

    def _packed(self, x: GroupTile, dtype: DType, width: int, is_guarded: bool) -> products.Packed:
        """`x` has K down its rows."""
        plain = x.sources[0] if x.is_transpose else x
        room = plain.current.notes.get("room")
        is_ready = room is not None and x.dtype == dtype and dtype.itemsize >= 4 and min(x.shape) > 1
        if room is not None and is_ready and (not width or room.is_turned == x.is_transpose):
            return products.Packed(room.surface.T if x.is_transpose else room.surface, dtype, x.shape[1])

        def pack() -> products.Packed:
            runs_down, lanes, count = self._runs_down(x), self.emit.target.width, per_word(dtype)
            packed = products.room_for(self._memory, *x.shape, dtype, width, runs_down, is_guarded)
            piece = (
                (2 * count, width or 2 * lanes)
                if not runs_down
                else (lanes * count, lanes)
                if width
                else (2 * lanes * count, 2)
            )
            self._prepare(x, math.prod(x.shape), runs_down, False)
            rows, cols = map(sweeps.stretches, x.shape, (None, None), piece)
            y = x.astype(dtype)
            self._first_only(
                lambda: sweeps.sweep(rows, cols, lambda share: packed.write(share, y.part(share)), runs_down)
            )
            return packed

        with self._hoisted(x):
            found: products.Packed = self.emit.once(
                plain.notes, ("packed", x.is_transpose, dtype, width, is_guarded), pack
            )
        return found

    def multiply(self, a: GroupTile, b: GroupTile, acc: GroupTile, engine: str) -> GroupTile:
        target, is_turned = self.emit.target, bool((acc.layout or self.layout).turned)
        rounded: Any = tile.to_tf32 if engine == "tf32" else lambda x: x
        a, b = rounded(a), rounded(b)
        left, right = (b, _flipped(a)) if is_turned else (_flipped(a), b)
        types = target.operand_types(left.dtype, right.dtype, acc.dtype)
        height, blocks = products.register_tile(self.emit, (left.shape[1], right.shape[1]), acc.dtype)
        piece, is_guarded = (height, blocks * target.width), subnormals.are_flushed(a.dtype, b.dtype, acc.dtype, target)
        operands = self._packed(left, types[0], 0, is_guarded), self._packed(right, types[1], piece[1], is_guarded)
        has_tiny = is_guarded and subnormals.has_noted(*(x.tiny for x in operands))

        def recipe(share: Blocks) -> Any:
            own = share.T if is_turned else share
            sums = products.product(*operands, a.shape[1], own, acc.dtype, has_tiny)
            return sums if acc.is_zero else sums + acc.part(share)

        result = GroupTile(acc.shape, acc.dtype, recipe, [acc])
        result.layout, result.notes["product"] = Blocks(turned=is_turned), (piece, is_turned)
        result.notes["operands"] = frozenset(place for x in (a, b) for place in self._reads(x))
        return result

    # Control flow

    def _reads(self, x: GroupTile, is_aligned: bool = True) -> dict[int, bool]:
        """The allocations that a tile's recipe reads, and whether it reads each only at the place of the result."""
        x = x.current
        if "room" in x.notes:
            return dict.fromkeys(x.notes["room"].places, is_aligned)
        found: dict[int, bool] = {}
        for source in x.sources:
            own = self._reads(source, is_aligned and (x.is_elementwise or "product" in x.notes))
            found |= {place: aligned and found.get(place, True) for place, aligned in own.items()}
        return found | dict.fromkeys(x.notes.get("operands", ()), False)

    def crossing(self, x: GroupTile, like: GroupTile) -> Value:
        held, is_turned = self._keep(x), self._is_turned(like)
        if min(x.shape) > 1 and held.notes["room"].is_turned != is_turned:
            held = self._keep_here(held, is_turned)
        x.notes["crossed"] = held.notes["room"].places
        return Scalar(dtypes.int64, held.notes["room"].surface.base.register)

    def arrived(self, like: GroupTile, value: Any, sources: Sequence[GroupTile] = ()) -> GroupTile:
        is_turned = self._is_turned(like)
        surface = self._surface(Pointer(like.dtype, value.register), like.shape, is_turned)
        places = frozenset([id(value.register)]).union(*(x.notes["crossed"] for x in sources))
        return self._stowed(like.shape, _Room(surface, is_turned, places))

    def entering(self, tiles: list[GroupTile]) -> list[Value]:
        """The loop changes its own copy of each in place."""
        rooms = [self._keep_here(x, self._is_turned(x)).notes["room"] for x in tiles]
        self._entries.append(self.emit.load_point())
        return [Scalar(dtypes.int64, room.surface.base.register) for room in rooms]

    def carried(self, heads: list[GroupTile], results: list[GroupTile]) -> list[Value]:
        """A tile is written over once no other result needs it. Where there is no such order, one waits in a copy."""
        rooms = [head.notes["room"] for head in heads]
        waiting = {place: x for place, x in enumerate(results) if x.notes is not heads[place].notes}
        for place, x in waiting.items():
            self._prepare(x, math.prod(x.shape), self._is_turned(heads[place]), True)

        def is_free(place: int) -> bool:
            (own,) = rooms[place].places
            return all(self._reads(x).get(own) in (None, other == place or None) for other, x in waiting.items())

        while waiting:
            if (free := next(filter(is_free, waiting), None)) is not None:
                self._write(waiting.pop(free), rooms[free])
            else:
                place = next(
                    place for place, x in waiting.items() if any(r.places & self._reads(x).keys() for r in rooms)
                )
                waiting[place] = self._keep_here(waiting[place], self._is_turned(heads[place]))
        return [Scalar(dtypes.int64, room.surface.base.register) for room in rooms]

    def variable(self, like: GroupTile) -> Variable:
        """A read is a copy, since the tile may be used after the next write."""
        room = self._room(like.shape, like.dtype, self._is_turned(like))
        kept = functools.partial(self._stowed, like.shape, room)
        return Variable(lambda: self._keep_here(kept(), room.is_turned), lambda x: self._write(x, room))

    def leave_block(self) -> None:
        self._coming = []

    def left(self, heads: list[GroupTile]) -> None:
        self._entries.pop()

    def ending(self) -> None:
        super().ending()
        self._coming = []


def _flipped(x: GroupTile) -> GroupTile:
    return x.sources[0] if x.is_transpose else x.T


class _Combining(NamedTuple):
    op: reduce_op
    dtype: DType
    skip_nan: bool
    is_long: bool

    def __call__(self, total: Tile, x: Tile) -> Any:
        """A comparison is one instruction, where `fmax` is three."""
        if self.skip_nan and self.op in (reduce_op.min, reduce_op.max):
            return tile.where(x > total if self.op == reduce_op.max else x < total, x, total)
        return combiner(self.op, self.dtype, False)(total, x)


def _reduce(
    sides: list[list[sweeps.Stretch]], axis: int, term: Callable[[Blocks], Tile], how: _Combining, out: Descriptor
) -> None:
    """Each lane keeps a total of its own until the end of a row."""
    ignored = identity(how.op, how.dtype)

    def reduce_line(i: Index, outer: sweeps.Stretch) -> None:
        def step(inner: sweeps.Stretch, total: Tile, j: Index) -> Any:
            share = sweeps.share_at(i, outer, j, inner) if axis else sweeps.share_at(j, inner, i, outer)
            return how(total, pad(term(share), *total.shape, ignored))

        shape = (outer.length, sides[1][0].length) if axis else (sides[0][0].length, outer.length)
        total = zero = tile.full(shape, ignored, how.dtype)
        for inner in sides[axis]:
            total = sweeps.fold(inner, total, functools.partial(step, inner), zero, how.is_long)
        row, col = (i, 0) if axis else (0, i)
        tile.store(out, row, col, tile.reduce(total, how.op, axis))

    sweeps.each(sides[1 - axis], reduce_line)
