"""From a configuration to its main loop, with the scratch memory that the loop needs."""

from dataclasses import replace
from typing import Any

from xetile.base import dtypes
from xetile.core import COL_MAJOR, ROW_MAJOR, SCRATCH, Machine, Size, Stride, Workload, cdiv, round_up
from xetile.group.weights import GRANULE
from xetile.group.work import Arena
from xetile.targets.cpu import costs, digits
from xetile.targets.cpu.loops import Blocked, CpuLoop, Direct, Thin
from xetile.targets.cpu.panels import Panels
from xetile.tuning.config import Config

_UNROLL = 4  # words of K in a trip of the innermost loop
_DEEP = 1024  # a K that repays longer steps
_STREAMS = 8  # rows of B that a thin loop reads at once


def cpu_loop(work: Workload, config: Config, machine: Machine, arena: Arena, workers: int) -> CpuLoop:
    target: Any = machine.target
    shape = costs.register_tile(config.sg_tile_shape, work, target)
    if config.loop == "direct":
        return Direct(shape, min(_UNROLL * 2, round_up(config.wg_tile_k, _UNROLL)), work.acc, work.run(False))
    if run := digits.run_of(work, target):
        shape, runs = (min(shape[0], 2), min(shape[1], 2 * target.width)), cdiv(work.k, run)
        sizes = (dtypes.int8, digits.DIGITS * run), (dtypes.float32, digits.NOTES)
        bytes_, notes = (arena.take(SCRATCH, dtype, runs * shape[0] * count, workers) for dtype, count in sizes)
        return digits.Digits(shape, run, work.acc, bytes_, notes, config.prefetch_distance)
    types = costs.panel_types(work, target, config.loop)
    share, word = max(1, 4 // types[0].itemsize), types[0] if types[0].itemsize >= 4 else dtypes.int32
    m, n = (
        round_up(min(block, size), step)
        for block, size, step in zip(config.wg_tile_shape, (work.m, work.n), shape, strict=True)
    )
    words = round_up(cdiv(min(config.wg_tile_k, max(work.k, 1)), share), 4 * target.width)

    def panels(side: int, count: int, pitch: int) -> Panels:
        stride = shape[side] * pitch if pitch else round_up(shape[side], target.width) * words + target.width
        memory = arena.take(SCRATCH, word, count // shape[side] * stride, workers)
        return Panels(
            memory, Stride(stride), types[side], shape[side], pitch, config.prefetch_distance * (config.loop != "thin")
        )

    if config.loop == "thin":
        left = panels(0, m, costs.MAX_DEPTH["thin"] + target.width)
        step = (4 if work.k >= _DEEP else 2) * target.width * share if work.layouts[1] == COL_MAJOR else _STREAMS
        sums, totals = (arena.take(SCRATCH, work.acc, m * n * used, workers) for used in (1, work.k > config.wg_tile_k))
        return Thin(shape, step, work.acc, Size(config.wg_tile_k), left, sums, totals, config.prefetch_distance)
    capacity = next(size for size in (384, 1024, costs.MAX_DEPTH["blocked"]) if size >= words)  # few kernels
    left = panels(0, m, 0 if work.layouts[0] == COL_MAJOR else capacity + target.width)
    width = min(n, max(1, machine.cache_bytes // 2 // (words * word.itemsize * shape[1])) * shape[1])
    width = round_up(cdiv(n, cdiv(n, width)), shape[1])
    repacked = not work.packed or (work.typical.m > costs.FEW_ROWS and (work.encoded or types[1] != work.types[1]))
    eager = work.layouts[0] == ROW_MAJOR and repacked and config.prefetch_distance > 0
    flipped = work.acc.kind == "i" and target.operand_types(*work.types, work.acc) != types
    return Blocked(
        shape=shape,
        step=_UNROLL * share
        if repacked
        else min(GRANULE, _UNROLL * share * (8 if shape[0] <= 2 and work.encoded else 2)),
        dtype=work.acc,
        depth=Size(config.wg_tile_k),
        width=Size(width),
        a_panels=replace(left, ahead=0) if eager else left,
        b_panels=panels(1, width, 0) if repacked else None,
        sums=arena.take(SCRATCH, work.acc, m * n * (work.k > config.wg_tile_k), workers),
        excess=arena.take(SCRATCH, work.acc, width, workers) if flipped else None,
        ahead=config.prefetch_distance,
        eager=eager,
        scales_sums=costs.scales_sums(work, target),
    )
