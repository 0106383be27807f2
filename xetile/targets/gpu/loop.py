"""The GPUs' plain main loop, after XeTLA's: each sub-group keeps its tile of the result in registers for all of K."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from xetile import tile
from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.core import Backend, Workload, cdiv, round_up
from xetile.group.operands import Loader, Writer
from xetile.group.work import Visitor, Work
from xetile.tile import Index, Shape, Tile
from xetile.tuning.config import Config

_CACHE_LINE = 64
_BAND = 8  # rows of sums that move at once
ENGINE_DEPTH_BYTES = 32  # of K, in one instruction of a matrix engine


def _prefetch_share(source: Loader, row: Index, col: Index, shape: Shape, member: Index, members: int) -> None:
    """The `members` sub-groups that all need a tile each fetch a part: whole cache lines across, and a band down."""
    height, width = shape[::-1] if source.column_major else shape
    line = min(width, _CACHE_LINE // source.dtype.itemsize)
    across = math.gcd(members, cdiv(width, line))
    part = cdiv(height, members // across), cdiv(width, line) // across * line
    down, right = member // across * part[0], member % across * part[1]
    if source.column_major:
        source.prefetch(row + right, col + down, (part[1], part[0]))
    else:
        source.prefetch(row + down, col + right, part)


class _Feed(NamedTuple):
    """Where one sub-group's operands come from."""

    a: Loader
    b: Loader
    row: Index
    col: Index
    prefetch: Callable[[Index], None]


@dataclass(frozen=True)
class RegisterLoop:
    shape: Shape  # of the tile in registers
    passes: int  # how many such tiles, side by side, make the sub-group's tile
    team: Shape  # sub-groups in the work-group's tile
    slices: int  # local slices of K, each with a team of its own
    step: int
    dtype: DType
    engine: str
    ahead: int  # steps between a prefetch and its load
    sync: int  # steps between barriers, which keep the team on the same cache lines
    unchecked: tuple[bool, bool]  # whether A and B are faster where they are known to be inside
    edge_step: int  # where they then are not: gathers need registers for their addresses
    run: int  # of K, that is summed from zero

    stays_inside = True
    member = staticmethod(tile.sub_group_id)

    @property
    def members(self) -> int:
        return self.team[0] * self.team[1]

    def _place(self) -> tuple[Index, Index]:
        member = tile.sub_group_id() % self.members
        return member // self.team[1], member % self.team[1]

    def _corner(self, work: Work) -> tuple[Index, Index]:
        i, j = self._place()
        return work.row + i * self.shape[0], work.col + j * self.shape[1] * self.passes

    def _prefetch(self, a: Loader, b: Loader, row: Index, col: Index, k: Index) -> None:
        i, j = self._place()
        _prefetch_share(a, row, k, (self.shape[0], self.step), j, self.team[1])
        _prefetch_share(b, k, col, (self.step, self.shape[1]), i, self.team[0])

    @tile.function
    def _feed(self, a: Loader, b: Loader, work: Work, row: Index, col: Index) -> _Feed:
        """With its first steps prefetched."""
        left, right = a.at(work.batch, work.extents[0], work.k_end), b.at(work.batch, work.k_end, work.extents[1])
        feed = _Feed(left, right, row, col, functools.partial(self._prefetch, left, right, row, col))
        for k in range(work.k, work.k + self.ahead * self.step, self.step):
            feed.prefetch(k)
        return feed

    def _multiply(self, left: Any, right: Any, acc: Tile) -> Tile:
        if self.dtype.kind == "i":  # an unsafe cast may bring floats
            left, right = (x.astype(self.dtype) if dtypes.is_float(x.dtype) else x for x in (left, right))
        return tile.mma(left, right, acc, self.engine)

    @tile.function
    def _steps(self, feed: _Feed, start: Index, stop: Index, acc: Tile) -> Tile:
        for k in tile.at_least_once(start, stop, self.step):
            if self.ahead:
                feed.prefetch(k + self.ahead * self.step)
            left, right = (
                feed.a.load(feed.row, k, (self.shape[0], self.step)),
                feed.b.load(k, feed.col, (self.step, self.shape[1])),
            )
            acc = self._multiply(left, right, acc)
        return acc

    @tile.function
    def _in_step(self, feed: _Feed, start: Index, length: Index, acc: Tile) -> Tile:
        """All of the work-group has the same `length`, and so meets at the same barriers. A spare step adds zeros."""
        if self.run:
            for done in tile.at_least_once(0, length, self.run):
                part = tile.minimum(self.run, length - done)
                acc += replace(self, run=0)._in_step(feed, start + done, part, tile.zeros(self.shape, self.dtype))
            return acc
        if not self.sync or self.members == 1:
            return self._steps(feed, start, start + length, acc)
        for done in tile.at_least_once(0, length, self.sync * self.step):
            tile.barrier_arrive()
            acc = self._steps(feed, start + done, start + tile.minimum(done + self.sync * self.step, length), acc)
            tile.barrier_wait()
        return acc

    @tile.function
    def _product(self, a: Loader, b: Loader, work: Work, row: Index, col: Index) -> Tile:
        feed, acc = self._feed(a, b, work, row, col), tile.zeros(self.shape, self.dtype)
        if not any(self.unchecked):
            return self._in_step(feed, work.k, work.longest, acc)
        rows = work.row + self.unchecked[0] * self.team[0] * self.shape[0] <= work.extents[0]
        cols = work.col + self.unchecked[1] * self.team[1] * self.shape[1] * self.passes <= work.extents[1]
        inside = tile.where(rows & cols, tile.maximum(work.shortest, 0) // self.step * self.step, 0)
        left = a.at(work.batch, None, None) if self.unchecked[0] else feed.a
        right = b.at(work.batch, None, None) if self.unchecked[1] else feed.b
        if inside > 0:
            acc = self._in_step(feed._replace(a=left, b=right), work.k, inside, acc)
        return replace(self, step=self.edge_step)._in_step(feed, work.k + inside, work.longest - inside, acc)

    @tile.function
    def _sum_slices(self, acc: Tile, row: Index, col: Index, out: Writer) -> None:
        """Band by band through local memory, so that any tile fits. The first slice adds the others in order."""
        me = tile.sub_group_id()
        memory = tile.local_memory((self.slices - 1) * self.members * _BAND * self.shape[1], self.dtype)
        bands = tile.Descriptor(memory, None, None, self.shape[1])
        for top in range(0, self.shape[0], _BAND):
            band = acc[top : top + _BAND]
            if me >= self.members:
                tile.store(bands, (me - self.members) * _BAND, 0, band)
            tile.barrier()
            if me < self.members:
                for other in range(me, (self.slices - 1) * self.members, self.members):
                    band += tile.load(bands, other * _BAND, 0, band.shape)
                out.store(row + top, col, band)
            tile.barrier()

    @tile.function
    def multiply(self, a: Loader, b: Loader, work: Work, out: Writer) -> None:
        row, left = self._corner(work)
        for index in range(1 if self.passes == 1 else tile.scalar(self.passes)):
            col = left + index * self.shape[1]
            acc = self._product(a, b, work, row, col)
            if self.slices > 1:
                self._sum_slices(acc, row, col, out)
            else:
                out.store(row, col, acc)

    @tile.function
    def sweep(self, work: Work, visit: Visitor) -> None:
        (top, left), band = self._corner(work), math.gcd(self.shape[0], _BAND)
        for row in range(top, top + self.shape[0], band):
            visit(row, left, (band, self.shape[1] * self.passes))


def engine_of(work: Workload, tune: dict[str, Any], target: Backend) -> str:
    possible = target.uses_engine(*work.types, work.acc, "tf32" if work.tf32 else "xmx")
    if tune.get("mma_engine") == "xmx" and not possible:
        mend = "; or pass precision='tf32'" if target.tf32 and work.acc.name == "float32" else ""
        raise ValueError(
            f"tune: mma_engine is 'xmx', but {target.name} has no matrix instruction for {work.types[0]} times "
            f"{work.types[1]} in {work.acc}; use 'fpu'{mend}"
        )
    return str(tune.get("mma_engine", "xmx" if possible else "fpu"))


def passes(config: Config, work: Workload, target: Backend) -> int:
    """In how many parts, side by side, a sub-group works through its tile."""
    height, width = config.sg_tile_shape
    parts = (count for count in range(1, width + 1) if width % (count * target.lanes) == 0)
    room = target.register_bytes // (4 if work.run(config.mma_engine == "xmx") else 2)
    return next(
        (count for count in parts if height * width // count * work.acc.itemsize <= room), width // target.lanes
    )


def register_loop(
    work: Workload, config: Config, target: Backend, unchecked: tuple[bool, bool] = (False, False)
) -> RegisterLoop:
    (height, width), count = config.sg_tile_shape, passes(config, work, target)
    return RegisterLoop(
        shape=(height, width // count),
        passes=count,
        team=config.team,
        slices=config.local_kslicing_ratio,
        step=config.wg_tile_k,
        dtype=work.acc,
        engine="tf32" if work.tf32 and config.mma_engine == "xmx" else config.mma_engine,
        edge_step=math.gcd(config.wg_tile_k, ENGINE_DEPTH_BYTES // work.types[0].itemsize),
        ahead=config.prefetch_distance,
        sync=config.periodic_sync_interval,
        unchecked=unchecked,
        run=round_up(work.run(config.mma_engine == "xmx"), config.wg_tile_k),
    )
