"""Configurations for the CPU, ranked by a cost model that counts cycles of arithmetic, packing and writing."""

import heapq
import itertools
import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from xetile.base.dtypes import BYTES, DType, bfloat16, float32, int8, int32, uint8
from xetile.core import COL_MAJOR, ROW_MAJOR, STRIDED, Workload, cdiv, round_up
from xetile.core.constants import Nominal, Pace
from xetile.group.weights import GRANULE
from xetile.targets.cpu import digits
from xetile.tuning.config import KEYS, Config, splits, turned

if TYPE_CHECKING:
    from xetile.targets.cpu.backend import CpuBackend

SCRATCH_BYTES = 56 << 20  # for all cores together
MAX_DEPTH = {"blocked": 2048, "thin": 16384}
FEW_ROWS = 16  # up to which packed weights are converted in registers, each time they are used
_WORKER_BYTES = 10 << 20
_SHORTEST = 1024  # of K, for a core to be worth sharing it with under stream-K
_KEPT = 6  # blocks for each way of dispatching
_REASONS = {
    "direct": "the matrices are small, so nothing is packed",
    "thin": "one side is thin, so the other operand is read once and not packed",
    "blocked": "the operands are packed for the caches",
}
_SMALL = 32  # no side of a small matrix is longer
_ONE_TILE = 16  # sides of a result that no length of K makes worth packing
_SHORT = 64  # rows of A
_LEANER = 0.9  # of the padded rows, for a shorter tile to be worth its further loads
_PADDED = 1.04  # of the padded columns, for a wider tile to be worth its fewer loads
_PACK_A = {ROW_MAJOR: 0.35, COL_MAJOR: 0.8, STRIDED: 3.5}  # cycles for an element
_PACK_B = {ROW_MAJOR: 0.25, COL_MAJOR: 0.6, STRIDED: 3.0}
_WRITE = {ROW_MAJOR: 0.3, COL_MAJOR: 2.0, STRIDED: 2.0}
_RESTART = 400  # cycles until the hardware prefetcher has found a new row, where a block has only a part of each
_UNEVEN = 0.15  # of a block: how long the others wait for the last core, since cores are seldom equally fast
_OF_A_TRIANGLE = 0.55  # of the whole product's time
_START, _SHARE = 300, 25_000  # cycles to begin a block, and to bring in a further core


def nominal(target: "CpuBackend") -> Nominal:
    return Nominal(float32, 4 * target.width, 4 / _PACK_B[ROW_MAJOR], 3e9, 4e-5)


def scales_sums(work: Workload, target: "CpuBackend") -> bool:
    """Whether quantised weights are multiplied as levels, which bfloat16 holds exactly, by its quicker instruction."""
    coding, is_native = work.coding, work.types[0] == bfloat16 and work.acc == float32 and "bf16" in target.dots
    return bool(
        coding and is_native and coding.has_whole_zeros and coding.group % GRANULE == 0 and work.typical.m > FEW_ROWS
    )


def panel_types(work: Workload, target: "CpuBackend", loop: str) -> tuple[DType, DType]:
    """What A and B are multiplied as. Where packing can change A's sign, all bytes use the mixed-sign instruction."""
    a, b = work.types
    if loop == "blocked" and work.acc == int32 and a == b and a in BYTES and "int8" in target.dots:
        return (uint8 if b == int8 else int8), b
    return (a, a) if scales_sums(work, target) else target.operand_types(a, b, work.acc)


def _word_bytes(work: Workload, target: "CpuBackend", loop: str) -> tuple[int, int]:
    """The size of a packed word, and the elements of K in it."""
    size = panel_types(work, target, loop)[0].itemsize
    return max(4, size), max(1, 4 // size)


def register_tile(wanted: tuple[int, int], work: Workload, target: "CpuBackend") -> tuple[int, int]:
    """The part of a sub-group's tile that fits in three quarters of the registers."""
    vectors = target.register_bytes // (target.width * work.acc.itemsize) * 3 // 4
    across = min(cdiv(wanted[1], target.width), max(1, vectors // min(wanted[0], 6)), 4)
    return min(wanted[0], vectors // across, 12), across * target.width


def _loop_for(work: Workload, target: "CpuBackend") -> str:
    is_one_tile = work.m > 1 and max(work.m, work.n) <= _ONE_TILE and work.layouts[:2] == (COL_MAJOR, ROW_MAJOR)
    is_small = max(work.m, work.n, work.k) <= _SMALL or (is_one_tile and work.types[0] == work.acc)
    if work.universal or work.no_scratch or (is_small and not work.packed):
        return "direct"
    repays_packing = work.layouts[1] == COL_MAJOR or panel_types(work, target, "blocked")[0] in BYTES
    return "thin" if not work.packed and work.m <= (4 if repays_packing else 8) else "blocked"


def _reads_columns(work: Workload, loop: str) -> bool:
    """Then each cut of K breaks the streams that the hardware's prefetcher follows."""
    return loop == "thin" and work.layouts[1] == COL_MAJOR


def _default_tile(work: Workload, target: "CpuBackend", loop: str) -> tuple[int, int]:
    wide = target.width * 4 // work.acc.itemsize  # columns in a hardware register
    if loop == "direct":
        return 4, target.width * (2 if work.n > target.width and not work.universal else 1)
    if loop == "thin" or (work.packed and work.m <= 4):
        rows = min(target.width // 2, 1 << (work.m - 1).bit_length())
        if _reads_columns(work, loop):  # each row keeps at least two dot products
            rows = min(rows, target.register_bytes // (4 * target.width * work.acc.itemsize))
        cols = 2 * wide if rows > 4 or (work.packed and rows == 4) else min(4 * wide, 1 << (work.n - 1).bit_length())
        return register_tile((rows, max(target.width, cols)), work, target)
    if work.n <= wide:
        return 12, wide
    if target.width == 8:
        return 6, 2 * wide
    fills = round_up(work.n, 4 * wide) <= _PADDED * round_up(work.n, 2 * wide) and work.m > _SHORT
    if target.spare_loads and fills and not work.packed and panel_types(work, target, loop)[0] == float32:
        return 6, 4 * wide  # 10 loads for 24 multiply-adds, where 12 rows take 14
    return (8 if round_up(work.m, 8) < _LEANER * round_up(work.m, 12) else 12), 2 * wide


def _block_cost(config: Config, work: Workload, target: "CpuBackend", traffic: float) -> Callable[[int, int], float]:
    """Cycles for a block of a given size, over the whole of K."""
    height, width = register_tile(config.sg_tile_shape, work, target)
    size, share = _word_bytes(work, target, config.loop)
    pack_a, pack_b, write = _PACK_A[work.layouts[0]], _PACK_B[work.layouts[1]], _WRITE[work.layouts[2]]
    if _reads_columns(work, config.loop):
        width, pack_b = 4, _PACK_B[ROW_MAJOR]
    restart = _RESTART * (config.loop == "thin" and work.layouts[1] == ROW_MAJOR and work.n > _SMALL)
    rate = 8 * target.width * share / size  # two instructions a cycle

    def cycles(m: int, n: int) -> float:
        m, n = min(m, work.m), min(n, work.n)
        return float(
            work.k * round_up(m, height) * round_up(n, width) / rate
            + (work.k * (m * pack_a + n * pack_b + restart * (n < work.n)) + m * n * write) * traffic
            + _START
        )

    return cycles


def _cycles(block: tuple[int, int], one: float, parts: int, stream: bool, work: Workload, cores: int) -> float:
    """For the busiest core, where one block takes `one` and is cut along K into `parts`, or by stream-K."""
    rows, cols = cdiv(work.m, block[0]), cdiv(work.n, block[1])
    blocks = work.batch * rows * cols
    if work.triangle:  # About so many blocks meet it, and those on the diagonal are half empty.
        blocks = work.batch * (rows * cols + rows + cols - math.gcd(rows, cols)) // 2
        one *= _OF_A_TRIANGLE * work.batch * rows * cols / blocks
    span = blocks / min(cores, max(1, blocks * work.k // _SHORTEST)) if stream else cdiv(blocks * parts, cores) / parts
    parts = cdiv(cores, blocks) + 2 if stream else parts
    summing = (parts > 1) * (min(block[0], work.m) * min(block[1], work.n) * 2 * parts * max(1, span) + _SHARE)
    slots = 2 * cores if stream else blocks * parts * (parts > 1)
    if slots * min(block[0], work.m) * min(block[1], work.n) * work.acc.itemsize > SCRATCH_BYTES // 2:
        one *= 2  # its partial sums are more than the scratch memory should hold
    span += _UNEVEN * (span if stream else 1 / parts) * (cores > 1)
    return float(span * one * (1.02 if stream else 1) + summing + (parts > 1 or blocks > work.batch) * _SHARE)


def _prefetch_distance(work: Workload, target: "CpuBackend", loop: str) -> int:
    """The hardware's prefetcher keeps up with a plain stream, but not with weights that must first be widened.

    Nor with the columns of a column-major B. That and quantised weights show only with AVX-512: AVX2 is too busy.
    """
    wide = target.width == 16
    if loop == "thin":
        return 32 * (wide and work.layouts[1] == COL_MAJOR)
    if digits.run_of(work, target):
        return 12 * (work.coding is not None and work.coding.bits == 4)
    if work.packed and work.m <= 4:
        widened = work.types[1].itemsize == 2 and panel_types(work, target, loop)[1] != work.types[1]
        return 4 * wide if work.encoded else 2 * widened
    return int(loop == "blocked")


def _base(work: Workload, target: "CpuBackend", cache: int, transposed: bool) -> Config:
    loop = _loop_for(work, target)
    size, share = _word_bytes(work, target, loop)
    most = {"direct": 1, "thin": 4096, "blocked": (384 if cache >= 1 << 20 else 256) * 4 // size * share}[loop]
    streams_columns = work.m <= 4 if work.packed else work.m == 1 and _reads_columns(work, loop)
    most = MAX_DEPTH[loop] if streams_columns else most
    if loop == "blocked" and work.m <= _SHORT and work.layouts[1] == ROW_MAJOR and not work.packed:
        most = 256 if share == 1 else 384  # packing B is most of the work, and a shallow block reads longer rows
    depth = round_up(cdiv(max(work.k, 1), cdiv(max(work.k, 1), most)), 16 * share)
    tile = _default_tile(work, target, loop)
    depth = 8 if loop == "direct" else work.fixed_run or round_up(depth, work.granule)
    return Config(
        loop,
        transposed,
        (work.m, round_up(work.n, work.n_granule)),
        depth,
        tile,
        "fpu",
        _prefetch_distance(work, target, loop),
    )


def _blocks(base: Config, work: Workload, target: "CpuBackend", cores: int) -> list[tuple[int, int]]:
    """Blocks that cut the result evenly, and whose packed A and sums fit a core's share of the scratch memory."""
    height, width = register_tile(base.sg_tile_shape, work, target)
    size, share = _word_bytes(work, target, base.loop)
    row_bytes = max(base.wg_tile_k // share, 512) * size * 4 // 3
    sum_bytes = work.acc.itemsize * (base.loop == "thin" or work.k > base.wg_tile_k)
    budget = min(_WORKER_BYTES, SCRATCH_BYTES // cores // 2)

    def lengths(extent: int, step: int, longest: int) -> list[int]:
        least = cdiv(extent, longest)
        counts = {
            least + 1,
            least * 3,
            least * cores,
            *(least << power for power in range(max(4, cores.bit_length() + 2))),
        }
        return sorted({round_up(cdiv(extent, count), step) for count in counts}, reverse=True)

    widest = 8192 // height if base.loop == "thin" else 8192  # a thin loop's sums stay in the first-level cache
    shapes = itertools.product(lengths(work.m, height, 4096), lengths(work.n, round_up(width, work.n_granule), widest))
    return [(m, n) for m, n in shapes if m * (row_bytes + n * sum_bytes) <= budget] or [(height, width)]


def _check(config: Config, work: Workload) -> None:
    if config.wg_tile_k > (most := MAX_DEPTH.get(config.loop, config.wg_tile_k)):
        raise ValueError(f"tune: wg_tile_k of {config.wg_tile_k} outgrows the caches; use at most {most}")
    if config.wg_tile_k % work.granule:
        raise ValueError(f"tune: wg_tile_k is {config.wg_tile_k}; for these operands use a multiple of {work.granule}")


def candidates(work: Workload, tune: dict[str, Any], target: "CpuBackend", pace: Pace, cache: int) -> list[Config]:
    """The likeliest configurations that honour `tune`, best first. The orientation depends on the problem alone."""
    cores = pace.cores
    sides = [(work, False)] + [(work.transposed(), True)] * (not work.fixed)
    bases = [(side, _base(side, target, cache, transposed)) for side, transposed in sides]
    work, base = min(bases, key=lambda pair: _block_cost(pair[1], pair[0], target, 1)(pair[0].m, pair[0].n))
    given = {key: value for key, value in (turned(tune) if base.transposed else tune).items() if key in KEYS}
    base = base.but(**given)
    _check(base, work)
    cost = _block_cost(base, work, target, pace.traffic)
    settled = "wg_tile_shape" in given or cost(work.m, work.n) < _SHARE
    blocks = {
        block: cost(*block) for block in ([base.wg_tile_shape] if settled else _blocks(base, work, target, cores))
    }
    most = 1 if _reads_columns(work, base.loop) and work.n >= _SHORT * cores else work.k // 256
    ratios = sorted({1, *(ratio for ratio in (2, cores // 2, cores) if 1 < ratio <= most)})
    ways, options = splits(given, ratios), []
    for split in ways:
        stream, ratio = split["dispatch_policy"] == "stream_k", split.get("global_kslicing_ratio", 1)
        parts = ratio * base.local_kslicing_ratio
        costs = [(_cycles(block, one, parts, stream, work, cores), block, split) for block, one in blocks.items()]
        options += heapq.nsmallest(_KEPT, costs, key=operator.itemgetter(0))
    reason = f"{_REASONS[base.loop]}; the least modelled cost of {len(ways) * len(blocks)} choices on {cores} cores"
    ranked = sorted(options, key=operator.itemgetter(0))
    return [
        base.but(wg_tile_shape=block, reason=reason, seconds=pace.seconds(cycles), **split)
        for cycles, block, split in ranked
    ]
