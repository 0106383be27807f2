"""Configurations for the CPU, ranked by a cost model that counts cycles of arithmetic, packing and writing."""

import itertools
from dataclasses import replace
from typing import Any

from xetile.hardware.architectures import Target
from xetile.hardware.dtypes import DType, int8, int32, uint8
from xetile.hardware.engines import BYTES, operand_types
from xetile.tuning.config import COL_MAJOR, KEYS, ROW_MAJOR, STRIDED, Config, Workload, span_of_steps, splits, turned
from xetile.tuning.kslicing import cdiv

SCRATCH_BYTES = 56 << 20  # for all cores together
MAX_DEPTH = {"blocked": 2048, "thin": 16384}
_WORKER_BYTES = 10 << 20
_SMALL = 32  # no side of a small matrix is longer
_PACK_A = {ROW_MAJOR: 0.35, COL_MAJOR: 0.8, STRIDED: 3.5}  # cycles for an element
_PACK_B = {ROW_MAJOR: 0.25, COL_MAJOR: 0.6, STRIDED: 3.0}
_WRITE = {ROW_MAJOR: 0.3, COL_MAJOR: 2.0, STRIDED: 2.0}
_START, _SHARE = 300, 20_000  # cycles to begin a block, and to bring in a further core


def round_up(x: int, step: int) -> int:
    return int(cdiv(x, step) * step)


def panel_types(work: Workload, target: Target, loop: str) -> tuple[DType, DType]:
    """What A and B are multiplied as. Bytes of one sign go through the mixed-sign instruction where packing can adjust A."""
    a, b = work.types
    if loop == "blocked" and work.acc == int32 and a == b and a in BYTES and "int8" in target.dots:
        return (uint8 if b == int8 else int8), b
    return operand_types(target, a, b, work.acc)


def _word_bytes(work: Workload, target: Target, loop: str) -> tuple[int, int]:
    """The size of a packed word, and the elements of K in it."""
    size = panel_types(work, target, loop)[0].itemsize
    return max(4, size), max(1, 4 // size)


def register_tile(wanted: tuple[int, int], work: Workload, target: Target) -> tuple[int, int]:
    """The part of a sub-group's tile that fits in three quarters of the registers."""
    vectors = target.register_bytes // (target.width * work.acc.itemsize) * 3 // 4
    across = min(cdiv(wanted[1], target.width), max(1, vectors // min(wanted[0], 6)), 4)
    return min(wanted[0], vectors // across, 12), across * target.width


def _loop_for(work: Workload) -> str:
    if work.universal or (max(work.m, work.n, work.k) <= _SMALL and not work.packed):
        return "direct"
    return "thin" if not work.packed and work.m <= (4 if work.layouts[1] == COL_MAJOR else 8) else "blocked"


def _default_tile(work: Workload, target: Target, loop: str) -> tuple[int, int]:
    wide = target.width * 4 // work.acc.itemsize  # columns in a hardware register
    if loop == "direct":
        return 4, target.width * (2 if work.n > target.width and not work.universal else 1)
    if loop == "thin" or (work.packed and work.m <= 4):
        rows = min(4, 1 << (work.m - 1).bit_length())
        cols = 2 * wide if work.packed and rows == 4 else min(4 * wide, 1 << (work.n - 1).bit_length())
        return register_tile((rows, max(target.width, cols)), work, target)
    return (12 if target.width == 16 else 6), 2 * wide


def _block_cycles(config: Config, work: Workload, target: Target) -> float:
    """For one block and the whole of K."""
    (m, n), (height, width) = (
        map(min, config.wg_tile_shape, (work.m, work.n)),
        register_tile(config.sg_tile_shape, work, target),
    )
    size, share = _word_bytes(work, target, config.loop)
    pack_a, pack_b = _PACK_A[work.layouts[0]], _PACK_B[work.layouts[1]]
    if config.loop == "thin" and work.layouts[1] == COL_MAJOR:
        width, pack_b = 4, _PACK_B[ROW_MAJOR]
    arithmetic = round_up(m, height) * round_up(n, width) / (8 * target.width * share / size)
    return work.k * (arithmetic + m * pack_a + n * pack_b) + m * n * _WRITE[work.layouts[2]] + _START


def _cycles(config: Config, work: Workload, target: Target, cores: int) -> float:
    parts = config.global_kslicing_ratio * config.local_kslicing_ratio
    span = span_of_steps(replace(config, global_kslicing_ratio=parts), work, cores)
    area = min(config.wg_tile_shape[0], work.m) * min(config.wg_tile_shape[1], work.n)
    if config.dispatch_policy == "stream_k":
        parts = cdiv(cores, work.batch * config.blocks(work)[0] * config.blocks(work)[1]) + 2
    shared = parts > 1 or config.blocks(work) != (1, 1)
    summing = (parts > 1) * (area * 2 * parts * max(1.0, span) + _SHARE)
    return span * _block_cycles(config, work, target) + summing + shared * _SHARE


def _base(work: Workload, target: Target, cache: int, transposed: bool) -> Config:
    loop = _loop_for(work)
    size, share = _word_bytes(work, target, loop)
    most = {"direct": 1, "thin": 4096, "blocked": (384 if cache >= 1 << 20 else 256) * 4 // size * share}[loop]
    most = MAX_DEPTH[loop] if work.packed and work.m <= 4 else most
    depth = round_up(cdiv(max(work.k, 1), cdiv(max(work.k, 1), most)), 16 * share)
    tile = _default_tile(work, target, loop)
    depth = 8 if loop == "direct" else round_up(depth, work.granule)
    return Config(
        loop,
        transposed,
        (work.m, round_up(work.n, work.n_granule)),
        depth,
        tile,
        "fpu",
        {"direct": 0, "thin": 4, "blocked": 4 if work.packed and work.m <= 4 else 1}[loop],
    )


def scratch_bytes(config: Config, work: Workload, target: Target) -> int:
    """Roughly, for one core: the packed A, and the sums between blocks of K."""
    m, n = map(min, config.wg_tile_shape, (work.m, work.n))
    size, share = _word_bytes(work, target, config.loop)
    sums = config.loop == "thin" or work.k > config.wg_tile_k
    return m * (max(config.wg_tile_k // share, 512) * size * 4 // 3 + sums * n * work.acc.itemsize)


def _blocks(base: Config, work: Workload, target: Target, cores: int) -> list[tuple[int, int]]:
    """Blocks that cut the result evenly and fit a core's share of the scratch memory."""
    height, width = register_tile(base.sg_tile_shape, work, target)
    width, budget = round_up(width, work.n_granule), min(_WORKER_BYTES, SCRATCH_BYTES // cores // 2)

    def lengths(extent: int, step: int, longest: int) -> list[int]:
        least = cdiv(extent, longest)
        counts = {*range(least, least + 8), *(least * 3**x * 2**y for x in (0, 1) for y in range(8))}
        return sorted({round_up(cdiv(extent, count), step) for count in counts} | {step}, reverse=True)

    widest = 4096 // base.sg_tile_shape[0] * 2 if base.loop == "thin" else 8192  # a thin loop's sums stay in cache
    shapes = itertools.product(lengths(work.m, height, 4096), lengths(work.n, width, widest))
    fitting = [s for s in shapes if scratch_bytes(replace(base, wg_tile_shape=s), work, target) <= budget]
    return fitting or [(height, width)]


def candidates(work: Workload, tune: dict[str, Any], target: Target, cores: int, cache: int) -> list[Config]:
    """Every configuration that honours `tune`, the likeliest first. The orientation depends on the problem alone."""
    sides = [(work, False)] + [(work.transposed(), True)] * (not work.fixed)
    bases = [(side, _base(side, target, cache, transposed)) for side, transposed in sides]
    work, base = min(bases, key=lambda pair: _block_cycles(pair[1], pair[0], target))
    given = {key: value for key, value in (turned(tune) if base.transposed else tune).items() if key in KEYS}
    base = replace(base, **given)
    if base.wg_tile_k > MAX_DEPTH.get(base.loop, base.wg_tile_k):
        raise ValueError(f"tune: wg_tile_k of {base.wg_tile_k} outgrows the caches; use at most {MAX_DEPTH[base.loop]}")
    shapes = [base.wg_tile_shape] if "wg_tile_shape" in given else _blocks(base, work, target, cores)
    ratios = sorted({1, *(ratio for ratio in (2, cores // 2, cores) if 1 < ratio <= work.k // 256)})
    options = [replace(base, wg_tile_shape=shape, **split) for split in splits(given, ratios) for shape in shapes]
    ranked = sorted(options, key=lambda config: _cycles(config, work, target, cores))
    why = {
        "direct": "the matrices are small, so nothing is packed",
        "thin": "one side is thin, so the other operand is read once and not packed",
        "blocked": "both operands are packed for the caches",
    }[base.loop]
    cycles = _cycles(ranked[0], work, target, cores)
    reason = f"{why}; the least modelled cost of {len(ranked)} choices on {cores} cores, {cycles:.3g} cycles"
    return [replace(ranked[0], reason=reason), *ranked[1:]]
