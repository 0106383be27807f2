"""Which operands of a product go through local memory, and whether a configuration can take them there."""

import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

from xetile.base.dtypes import DType
from xetile.core import COL_MAJOR, ROW_MAJOR, Backend, Workload
from xetile.targets.gpu.loop import ENGINE_DEPTH_BYTES, passes
from xetile.targets.xe.sharing import Operand, Sharing, sharing
from xetile.tile.products import per_word
from xetile.tuning.config import Config

STAGED, DIRECT = "xe, staged through local memory", "xe"
_LINE = 64  # bytes
_THIN = 8  # rows of A up to which no two sub-groups want the same part of B


def staged_types(work: Workload, engine: str, target: Backend) -> tuple[DType | None, DType | None]:
    """Those in which A and B would lie in local memory; None for an operand that is better loaded directly."""
    a, b = target.operand_types(*work.types, work.acc, "tf32" if work.tf32 else engine)
    if work.m <= _THIN or not work.k or work.direct:
        return None, None
    turning = engine == "xmx" and work.layouts[0] == COL_MAJOR and a.itemsize != 2  # would take many shuffles
    direct = target.block_2d and work.blocks[0] and not turning, target.block_2d and work.blocks[1] and not work.encoded
    return None if direct[0] else a, None if direct[1] else b


def _operands(config: Config, work: Workload, target: Backend) -> list[tuple[Operand, DType]]:
    extents = map(math.prod, zip(config.team, config.sg_tile_shape, strict=True))
    sides = zip(
        (True, False), extents, work.types, work.runs, staged_types(work, config.mma_engine, target), strict=True
    )
    return [
        (Operand(left, extent, config.wg_tile_k, per_word(dtype), source.itemsize, runs), dtype)
        for left, extent, source, runs, dtype in sides
        if dtype is not None
    ]


def ring_bytes(config: Config, work: Workload, target: Backend) -> int:
    return sum(2 * x.extent * x.step * dtype.itemsize for x, dtype in _operands(config, work, target))


def can_stage(config: Config, work: Workload, target: Backend) -> bool:
    operands, step = _operands(config, work, target), config.wg_tile_k
    whole = all(
        x.extent % target.lanes == 0 and step >= max(target.lanes, ENGINE_DEPTH_BYTES // dtype.itemsize, 8)
        for x, dtype in operands
    )
    plain = config.local_kslicing_ratio == passes(config, work, target) == step.bit_count() == 1
    return bool(operands) and whole and plain and ring_bytes(config, work, target) <= target.local_memory


def _sharings(config: Config, work: Workload, target: Backend) -> list[tuple[Sharing, Operand, DType]]:
    members = math.prod(config.team)
    return [(sharing(x, target.lanes, members), x, dtype) for x, dtype in _operands(config, work, target)]


def _words(share: Sharing, x: Operand) -> int:
    """The messages of one run."""
    return max(1, share.run * x.size // 4) if x.runs and x.runs.skewed else 1


class Counts(NamedTuple):
    """Of what a work-group does in a step besides its products; or the instructions that each of those takes."""

    loads: float
    mapped: float  # loads from a view, or of weights that are decoded
    divisions: float  # for each k of a view
    turned: float  # words whose parts change places
    writes: float  # to local memory
    reads: float
    barriers: float


# By the lanes. They were fitted to the loops of Intel's compiler, most of which they give to within a fifth.
_INSTRUCTIONS = {8: Counts(3, 3, 26, 2, 0.5, 7, 25), 16: Counts(4.5, 1, 20, 3.5, 2.6, 12, 40)}


def _counts(config: Config, work: Workload, target: Backend) -> Iterator[Counts]:
    (height, width), members = config.sg_tile_shape, math.prod(config.team)
    yield Counts(0, 0, 0, 0, 0, 0, members)
    for share, x, dtype in _sharings(config, work, target):
        team, is_mapped = math.prod(share.team), bool(x.runs and x.runs.mapped)
        loads, words = team * share.messages(target.lanes), x.extent * x.step / (x.share * target.lanes)
        is_whole = x.left == x.along_k or (not x.left and share.patch[1] == share.cell[0] == 1)
        yield Counts(
            loads=loads * _words(share, x),
            mapped=loads * (is_mapped or (work.encoded and not x.left)),
            divisions=team * is_mapped * share.part[1] / (share.patch[1] * share.cell[1]),
            turned=words * (x.share > 1 and not (x.along_k and share.run > 1)),
            writes=words / (math.prod(share.cell) / x.share if is_whole or not share.run else 1),
            reads=members * (height if x.left else width) * x.step * dtype.itemsize / (32 * target.lanes),
            barriers=0,
        )


def instructions(config: Config, work: Workload, target: Backend) -> float:
    """That the work-group issues in a step besides its products."""
    each = _INSTRUCTIONS[target.lanes]
    return sum(sum(map(operator.mul, counts, each)) for counts in _counts(config, work, target))


def cache_lines(config: Config, work: Workload, target: Backend) -> float:
    """That the work-group's gathers of a step touch, one after another."""
    total = 0.0
    for share, x, _ in _sharings(config, work, target):
        span = (
            share.patch[x.along_k] * share.cell[x.along_k]
            if x.runs and not x.runs.strided
            else 1
            if x.runs
            else target.lanes
        )
        loads = share.cell[1] // share.run if share.run and x.along_k else 1
        total += x.extent * x.step * loads / min(span, _LINE // x.size)
    return total


def fetched_bytes(config: Config, work: Workload, target: Backend) -> int:
    """Of registers, that a sub-group's part of a step and its addresses take."""
    return sum(
        share.messages(target.lanes)
        * target.lanes
        * (16 if x.runs and (x.runs.mapped or x.runs.skewed) else 2 if work.packed and not x.left else 8)
        + math.prod(share.part)
        * (dtype.itemsize if share.run > 1 and not (x.runs and x.runs.skewed) else max(4, dtype.itemsize))
        for share, x, dtype in _sharings(config, work, target)
    )


def accesses(work: Workload, config: Config, target: Backend, reasons: tuple[str, ...]) -> dict[str, str]:
    staged: dict[bool, Any] = {}
    if config.loop == STAGED:
        staged = {x.left: share.run * x.size for share, x, _ in _sharings(config, work, target)}

    def way(place: int, reason: str) -> str:
        if place == 2 and not reason and not (target.block_2d and work.layouts[2] == ROW_MAJOR):
            reason = "they store along rows alone" if target.block_2d else f"{target.name}'s have no bounds"
        if place < 2 and (size := staged.get(place == 0)) is not None:
            loads = (
                f"gathers of {size} bytes a lane"
                if size
                else "gathers"
                if reason or not target.block_2d
                else "block messages"
            )
            reason = reason or (
                "it is decoded once for all sub-groups" if target.block_2d else f"{target.name}'s have no bounds"
            )
            return f"{loads} into local memory, then block reads; no direct block message, as {reason}"
        return (
            f"{'scatters' if place == 2 else 'gathers'}; no block message, as {reason}" if reason else "block messages"
        )

    return {
        name: way(place, reason) for place, (name, reason) in enumerate(zip(("a", "b", "out"), reasons, strict=True))
    }
