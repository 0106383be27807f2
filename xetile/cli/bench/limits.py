"""What a device can do at best, measured by kernels that do nothing else.

A share of a limit is true only if the limit was measured as the case was. Reading is faster than copying, a cache is
faster than memory, and a shared machine's speed drifts. So these kernels move as many bytes as the case does, and
they run between its turns.
"""

import functools
import time

import numpy as np

import xetile as xt
from xetile import tile
from xetile.base.dtypes import accumulator, real_part
from xetile.cli.bench import internals
from xetile.cli.bench.contenders import Bench
from xetile.cli.bench.timing import Clock
from xetile.cli.bench.work import Array
from xetile.cli.type_names import TYPES

LEAST_BYTES = 16e6  # Fewer take so little time that a launch would be much of it.
MOST_BYTES = 1 << 30  # No cache holds as many, so more would move no faster.
_STREAMS = 4  # A sub-group reads so many runs of memory at once.


@tile.kernel
def _read(x: Array, sums: tile.Descriptor, members: int) -> None:
    member = tile.group_id() * members + tile.sub_group_id()
    shape = _STREAMS, 2 * tile.target().width
    total = tile.zeros(shape)
    for col in range(0, x.cols, shape[1]):
        total += tile.load(x, member * _STREAMS, col, shape)
    tile.store(sums, member, 0, tile.reduce(tile.reduce(total, "sum", axis=1), "sum", axis=0))


@tile.kernel
def _multiply_add(x: Array, rows: tile.Constant, trips: int) -> None:
    shape = rows, 2 * tile.target().width * 4 // x.dtype.itemsize
    sums, factor = tile.load(x, 0, 0, shape), tile.load(x, rows, 0, (1, shape[1]))
    for _ in range(trips):
        for _ in range(4):
            sums = tile.multiply_add(sums, sums, factor) if x.dtype.kind == "f" else sums * sums + factor
    tile.store(x, 0, 0, sums)


def _scaled(clock: Clock, factor: float) -> Clock:
    return lambda: clock() * factor


def _arithmetic(bench: Bench, dtype: str) -> list[Clock]:
    """Clocks of the time for one operation.

    Without a matrix engine, a GPU's product of tiles also passes elements between lanes, and so falls short of the peak
    of its vector units. Plain multiply-adds reach it.
    """
    multiply, count = internals.only_products(dtype)
    found, real = [_scaled(bench.clock(multiply, None), 1 / count)], real_part(TYPES[dtype])
    if real.itemsize >= (2 if real.kind in "iu" else 4) and not bench.target.is_cpu:
        real = accumulator(real)
        library, target = bench.library("device"), bench.target
        groups, rows, trips = 2 * bench.cores, 8, 8 if target.emulated else 2048
        x = library.put(np.zeros((rows + 1, 2 * target.width), real))
        call = functools.partial(_multiply_add[groups], x, rows, trips, sub_groups=target.max_sub_groups)
        count = 2 * 4 * trips * rows * (8 * target.width // real.itemsize) * target.max_sub_groups * groups
        found.append(_scaled(bench.clock(call, library), 1 / count))
    return found


def clocks(bench: Bench, dtype: str, operations: float, traffic: int, together: int = 1) -> dict[str, Clock]:
    """For "fma", "read" and "copy", a clock of the time that such a kernel needs for so much work.

    The case is timed as so many calls `together`, which share the cost of starting.
    """
    library, found = bench.library("device"), dict[str, Clock]()
    if operations:
        kinds = _arithmetic(bench, dtype)
        found["fma"] = lambda: operations * min(clock() for clock in kinds)
    if traffic * together >= LEAST_BYTES:
        members = 1 if bench.target.is_cpu else bench.target.max_sub_groups
        groups = 16 * bench.cores if bench.target.is_cpu else 2 * bench.cores
        rows = groups * members * _STREAMS
        length = (
            min(traffic * together, MOST_BYTES) // (4 * rows * 64) * 64 | 64
        )  # A power of two would alias in the caches.
        x, sums = library.put(np.ones((rows, length), np.float32)), library.put(np.ones((rows, 1), np.float32))
        read = functools.partial(_read[groups], x, sums, members, sub_groups=members)
        copy = functools.partial(xt.permute, x[: rows // 2], (0, 1), out=x[rows // 2 :])
        for name, call in ("read", read), ("copy", copy):
            found[name] = _scaled(bench.clock(call, library), traffic / (4 * rows * length))
    for clock in found.values():
        clock()  # The first call may compile.
    return found


def best_of(clock: Clock, seconds: float) -> float:
    """The least of the times that it gives in about so many seconds."""
    end, least = time.perf_counter() + seconds, clock()
    while time.perf_counter() < end:
        least = min(least, clock())
    return least
