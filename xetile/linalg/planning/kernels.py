"""From a problem and a configuration to a launch of the GEMM kernel. It needs no device."""

import functools
import math
from dataclasses import fields, replace
from typing import Any

from xetile import tile
from xetile.base import dtypes
from xetile.core import (
    COL_MAJOR,
    COUNTERS,
    ROW_MAJOR,
    SCRATCH,
    SIZE_LIMIT,
    STRIDED,
    WHOLE,
    Backend,
    Buffer,
    Launch,
    LaunchShape,
    Machine,
    Size,
    Stride,
    View,
    Workload,
    cdiv,
    layout_of,
    next_power_of_two,
)
from xetile.core.views import ANYWHERE
from xetile.epilogue.scaling import ALPHA
from xetile.group.dispatch import (
    AddingParts,
    BlockDispatch,
    Grid,
    LowerGrid,
    Partials,
    Product,
    StreamKDispatch,
    add_parts,
    gemm,
)
from xetile.group.flags import IfFlag
from xetile.group.groups import GroupedGrid
from xetile.group.pairs import PairDispatch
from xetile.group.parts import RUN
from xetile.group.weights import GRANULE
from xetile.group.work import Arena
from xetile.linalg.planning.loaders import Loaders
from xetile.linalg.planning.pieces import in_pieces
from xetile.linalg.problem import FLAG, Problem
from xetile.tuning import store
from xetile.tuning.config import KEYS, Config, turned
from xetile.tuning.kslicing import KSlicing
from xetile.tuning.stream_k import plan_stream_k

# The most multiplications for the one kernel that serves all types and layouts, and takes about 1 µs for 2,000.
_TINY_SINGLE = 1 << 10  # in float32, whose own kernel most programs need anyway
_TINY = 1 << 13
_TINY_MIXED = 1 << 17  # among many pairs of types, where a kernel for each would not repay its compiling


def is_universal(problem: Problem, target: Backend) -> bool:
    """A tiny product on the CPU uses one kernel for all types and layouts."""
    mixed = len({problem.a.dtype, problem.b.dtype, problem.out.dtype}) > 1 and problem.out.dtype != problem.acc
    size = math.prod(max(4, size) for size in problem.sizes) * math.prod(problem.batch)
    changed = problem.filtered or problem.out.operation != "set" or problem.a.rounded is not None or problem.terms
    is_single = problem.a.dtype == problem.b.dtype == problem.out.dtype == dtypes.float32
    most = _TINY_MIXED if mixed else _TINY_SINGLE if is_single else _TINY
    return target.habits.shares_tiny and problem.is_turnable and not changed and size <= most


def _unfolded(x: View) -> View:
    """To a copy engine that fetches windows, they are a dense matrix."""
    return View.dense(x.name, x.dtype, x.shape)._replace(windows=x.windows) if x.windows else x


def _plain(problem: Problem) -> tuple[View | None, ...]:
    """A, B and the result, where each is used just as it lies in memory."""

    def plain(x: View) -> bool:
        changed = x.mapping is not None or x.rounded is not None or x.conjugate or x.name == problem.filtered
        is_converted = problem.dtype.kind in "bc" and not (problem.is_rotated and x is not problem.out)
        return not (changed or is_converted or (x.tf32 and not problem.tf32) or x.operation != "set")

    b = problem.weights.matrix(problem.b) if problem.weights else problem.b
    a = None if problem.groups is not None and layout_of(problem.a) != ROW_MAJOR else _unfolded(problem.a)
    b = _unfolded(b.mT).mT if b and b.windows else b
    return tuple(x if x is not None and plain(x) else None for x in (a, b, problem.out))


def workload(problem: Problem, target: Backend) -> Workload:
    (m, n, k), views = problem.sizes, (problem.a, problem.b, problem.out)
    types, layouts = tuple(dtypes.real_part(view.read_as) for view in views[:2]), [layout_of(view) for view in views]
    cut = list(
        zip(views[: 1 if problem.weights else 2], (WHOLE if problem.groups is None else ANYWHERE, WHOLE), strict=False)
    )
    aligned = all(target.takes_blocks(*x) for x in cut) and not problem.filtered and problem.a.rounded is None
    operands = [None if problem.loads_pairs or x[0].dtype.kind == "c" else x for x in cut]
    blocks, runs = [bool(x and target.takes_blocks(*x)) for x in operands], [x and target.runs(*x) for x in operands]
    universal, twice = is_universal(problem, target), 2 if problem.is_complex else 1
    if problem.tf32 or problem.dtype == dtypes.bool_:
        types = problem.dtype, problem.dtype
    if problem.is_complex:
        layouts, aligned = [x if x == ROW_MAJOR else STRIDED for x in layouts], aligned and not problem.loads_pairs
    if universal:
        types, layouts = (problem.acc, problem.acc), [STRIDED] * 3
    if problem.weights:  # quantised ones take the activations' type where the matrix engine wants that
        narrowed = problem.weights.bits and target.xmx
        types, matrix = (
            (types[0], dtypes.promote(types[0], types[0]) if narrowed else types[1]),
            problem.weights.matrix(problem.b),
        )
        layouts[1] = COL_MAJOR if matrix and matrix.strides[-1] > 1 else ROW_MAJOR
    return Workload(
        batch=math.prod(problem.batch) if problem.groups is None else 1,
        m=m,
        n=n * twice,
        k=k * twice,
        types=(types[0], types[1]),
        acc=problem.acc,
        layouts=(layouts[0], layouts[1], layouts[2]),
        tf32=problem.tf32,
        aligned=aligned,
        fixed=problem.is_complex
        or universal
        or not (replace(problem, first=None) if target.copies_boxes else problem).is_turnable,
        granule=GRANULE if problem.weights else twice,
        n_granule=min(target.width, 16) if problem.weights else twice,
        universal=universal,
        packed=problem.weights is not None,
        coding=problem.weights.coding if problem.weights else None,
        mapped=problem.is_mapped,
        no_scratch=problem.no_scratch,
        fused=any(step.formula is not ALPHA for step in problem.steps),
        plain=_plain(problem),
        blocks=(blocks[0], types[1].itemsize < 8 if problem.weights else blocks[1]),
        runs=(runs[0], None if problem.weights else runs[1]),
        paired=bool(problem.first),
        fixed_run=len(problem.terms) * RUN if len(problem.terms) > 1 else 0,
        triangle=twice * problem.has_triangle,
        groups=0 if problem.groups is None else problem.batch[-1],
    )


def oriented(problem: Problem, tune: dict[str, Any], machine: Machine) -> tuple[Problem, dict[str, Any], bool]:
    """What the cost model sees. A complex result is best written along its rows, so a column-major one is turned."""
    if not all(problem.out.shape):  # never launched, but its keys are checked and its plan has a configuration
        a, b, out = (x._replace(shape=tuple(max(1, n) for n in x.shape)) for x in (problem.a, problem.b, problem.out))
        problem = replace(problem, a=a, b=b, out=out)
    fits = tune.get("sg_tile_shape", (0, 0))[0] % machine.target.lanes == 0
    if problem.is_complex and layout_of(problem.out) == COL_MAJOR and fits and problem.is_turnable:
        return problem.transposed(), turned(tune), True
    return problem, tune, False


@functools.lru_cache(8)  # One plan asks again after it has weighed copies of the operands.
def _shortlist(work: Workload, machine: Machine, constants: Any) -> list[Config]:
    return machine.target.shortlist(work, replace(machine, constants=constants))


def best_configuration(problem: Problem, tune: dict[str, Any], machine: Machine) -> Config:
    if tune.keys() & KEYS or problem.groups is not None or problem.first or problem.is_gram or problem.terms:
        return configurations(problem, tune, machine)[0]
    constants = machine.constants or store.constants(machine.identity)
    return _shortlist(workload(problem, machine.target), machine, constants)[0]


def configurations(problem: Problem, tune: dict[str, Any], machine: Machine) -> list[Config]:
    work = workload(problem, machine.target)
    if (width := tune.get("wg_tile_shape", (0, 0))[1]) % work.n_granule:
        raise ValueError(
            f"tune: wg_tile_shape has {width} columns; for these operands use a multiple of {work.n_granule}"
        )
    constants = machine.constants or store.constants(machine.identity)
    found = machine.target.configs(work.typical, tune, replace(machine, constants=constants))
    # Stream-K would share out empty blocks too, and would cut K elsewhere for an element and for its mirror image.
    if (work.groups or problem.first or problem.is_gram or problem.terms) and "dispatch_policy" not in tune:
        return [config for config in found if config.dispatch_policy != "stream_k"]
    return found


def _partials(work: Workload, shape: LaunchShape, arena: Arena, slots: int, blocks: int) -> Partials:
    sums = arena.take(SCRATCH, work.acc, math.prod(shape.sums), slots)
    if shape.adds_apart:
        return Partials(sums, *_sizes(*shape.sums), None, shape.blocks, min(next_power_of_two(slots // blocks), 32))
    return Partials(sums, *_sizes(*shape.sums), arena.take(COUNTERS, dtypes.int32, shape.members, blocks), shape.blocks)


def _check_count(count: int, what: str) -> None:
    if count > SIZE_LIMIT:
        raise ValueError(
            f"tune: these tiles make {count:,} {what}, beyond the limit of {SIZE_LIMIT:,}; use larger tiles"
        )


def _sizes(first: int, second: int) -> tuple[Size, Size]:
    return Size(first), Size(second)


def _stream_k(grid: Grid, work: Workload, config: Config, shape: LaunchShape, arena: Arena) -> tuple[Any, int]:
    rows, cols = config.blocks(work)
    plan = plan_stream_k(work.batch * rows, cols, cdiv(work.k, shape.step), shape.at_once)
    _check_count(work.batch * rows * cols * plan.iters_per_tile, "k-steps")
    partials = _partials(work, shape, arena, 2 * plan.sk_groups, plan.sk_tiles)
    sizes = replace(plan, **{field.name: Size(getattr(plan, field.name)) for field in fields(plan)})
    return StreamKDispatch(grid, sizes, Size(rows), Size(work.k), Size(shape.step), partials), plan.groups


def _by_blocks(grid: Grid, work: Workload, config: Config, shape: LaunchShape, arena: Arena) -> tuple[Any, int]:
    swizzle, ratio, local = config.group_swizzle_policy, config.global_kslicing_ratio, config.local_kslicing_ratio
    padded = _sizes(*swizzle.padded_grid(*config.blocks(work)))
    parts, blocks = ratio * (local if shape.local_groups else 1), work.batch * math.prod(padded)
    _check_count(count := blocks * parts, "work-groups")
    slicing = KSlicing(Size(work.k), Size(ratio), Size(local) if shape.local_groups else local, shape.granule)
    partials = _partials(work, shape, arena, count, blocks) if parts > 1 else None
    return BlockDispatch(
        grid, swizzle, padded, slicing, Size(parts) if partials else 1, partials, shape.local_groups
    ), count


def accesses(problem: Problem, config: Config, target: Backend) -> dict[str, str]:
    """How each array of the launch moves, where the target tells."""
    work = workload(problem, target)
    problem, work = (problem.transposed(), work.transposed()) if config.transposed else (problem, work)
    ways = target.accesses(work, config, Loaders(problem, work, config, target).gather_reasons())
    return dict(sorted((getattr(problem, role).name, way) for role, way in ways.items()))


def _grid(problem: Problem, work: Workload, config: Config, width: int) -> Grid:
    batch = (1,) * (2 - len(problem.batch)) + problem.batch
    sides = tuple(map(Size, batch)), _sizes(work.m, work.n), _sizes(*config.wg_tile_shape)
    if (sizes := problem.groups) is None:
        return LowerGrid(*sides, work.triangle) if work.triangle else Grid(*sides)
    stride = 1 if sizes.strides == (1,) else Stride(sizes.strides[0])
    base: Any = Buffer(sizes.name, sizes.dtype)
    return GroupedGrid(
        *sides, tile.Descriptor(base, 1, Size(work.groups), 0, stride), width * (1 if work.groups <= width else 4)
    )


def _if_flag(dispatch: Any, problem: Problem) -> Any:
    return dispatch if problem.flag is None else IfFlag(dispatch, Buffer(FLAG.name, FLAG.dtype), problem.flag)


def _with_adding(launch: Launch, dispatch: Any, blocks: int, loaders: Loaders) -> Launch:
    """The more parts there are, the smaller is a work-group's piece."""
    target, partials = launch.target, dispatch.partials
    piece = min(8, target.habits.awaited_words * 4 // (loaders.work.acc.itemsize * partials.most_awaited)), target.width
    counts = _sizes(*map(cdiv, loaders.config.wg_tile_shape, piece))
    arguments = _if_flag(AddingParts(dispatch, piece, counts), loaders.problem), loaders.writer(read_back=True)
    adding = Launch(add_parts, arguments, target, blocks * math.prod(counts), workspaces=launch.workspaces)
    return replace(launch, pieces=(launch, adding))


def launch_of(problem: Problem, config: Config, machine: Machine) -> Launch:
    target, arena = machine.target, Arena()
    work = workload(problem, target)
    problem, work = (problem.transposed(), work.transposed()) if config.transposed else (problem, work)
    loaders, shape = Loaders(problem, work, config, target), target.launch_shape(work, config, machine)
    shape = shape._replace(granule=max(shape.granule, len(problem.terms) * RUN))
    (a, a_blocks), (b, b_blocks) = loaders.a(), loaders.b()
    policy, turns = _stream_k if config.dispatch_policy == "stream_k" else _by_blocks, 2 if problem.first else 1
    dispatch, pieces = policy(
        _grid(problem, work, config, target.width), replace(work, batch=turns * work.batch), config, shape, arena
    )
    sharers, first_together = (1, dispatch.plan.sk_groups) if policy is _stream_k else (dispatch.parts, 0)
    if problem.first:
        first = Loaders(problem.first, own := workload(problem.first, target), config, target)
        role, place = ("a", 0) if config.transposed else ("b", 1)
        operand = target.operand(getattr(first, role)()[0], place, own, config)
        dispatch = PairDispatch(dispatch, Size(pieces // turns), role, operand, first.writer(read_back=True))
    loop, workers = target.main_loop(work, config, machine, arena, pieces // turns, (a_blocks, b_blocks))
    product = Product(target.operand(a, 0, work, config), target.operand(b, 1, work, config), loaders.writer(), loop)
    launch = Launch(
        gemm,
        (product, _if_flag(dispatch, problem), workers),
        target,
        workers.groups,
        workers.sub_groups,
        arena.sizes,
        seconds=turns * config.seconds,
    )
    if shape.adds_apart:
        return _with_adding(launch, dispatch, pieces // sharers, loaders)
    return in_pieces(launch, shape.at_once * sharers, first_together)
