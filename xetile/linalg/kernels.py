"""From a problem and a configuration to a launch of the GEMM kernel. It needs no device."""

import math
from dataclasses import fields, replace
from typing import Any

from xetile.epilogue.scaling import ALPHA
from xetile.group import loops
from xetile.group.dispatch import Crew, Grid, Partials, Product, Sliced, Streamed, gemm
from xetile.group.weights import GRANULE
from xetile.group.work import Arena
from xetile.hardware import dtypes
from xetile.hardware.architectures import Target
from xetile.linalg.operands import Operands
from xetile.linalg.problem import Problem
from xetile.runtime.arguments import Size
from xetile.runtime.blocks import SIZE_LIMIT, layout_of, takes_blocks
from xetile.runtime.devices import Machine
from xetile.runtime.launch import COUNTERS, SCRATCH
from xetile.tile.launching import Launch
from xetile.tuning import cpu_choice, xe_choice
from xetile.tuning.config import ROW_MAJOR, STRIDED, Config, Workload
from xetile.tuning.kslicing import KSlicing, cdiv, round_up
from xetile.tuning.stream_k import plan_stream_k

_TINY = 1 << 13  # multiplications that take less time than the launch
_TINY_MIXED = 1 << 17  # or, among many pairs of types, less than a kernel for each would be worth


def _is_universal(problem: Problem, target: Target) -> bool:
    """A tiny product on the CPU uses one kernel for all types and layouts."""
    mixed = len({problem.a.dtype, problem.b.dtype, problem.out.dtype}) > 1 and problem.out.dtype != problem.acc
    size = math.prod(max(4, size) for size in problem.sizes) * math.prod(problem.batch)
    special = problem.weights or problem.filtered or problem.out.operation != "set" or problem.a.rounded is not None
    return target.is_cpu and not special and size <= (_TINY_MIXED if mixed else _TINY)


def workload(problem: Problem, target: Target) -> Workload:
    (m, n, k), views = problem.sizes, (problem.a, problem.b, problem.out)
    types, layouts = tuple(dtypes.real_part(view.read_as) for view in views[:2]), [layout_of(view) for view in views]
    aligned = (
        all(takes_blocks(view, target) for view in views[: 1 if problem.weights else 2])
        and not problem.filtered
        and problem.a.rounded is None
    )
    universal, twice = _is_universal(problem, target), 2 if problem.is_complex else 1
    if problem.tf32 or problem.dtype == dtypes.bool_:
        types = problem.dtype, problem.dtype
    if problem.is_complex:
        layouts, aligned = [layout if layout == ROW_MAJOR else STRIDED for layout in layouts], False
    if universal:
        types, layouts = (problem.acc, problem.acc), [STRIDED] * 3
    if problem.weights:  # quantised ones take the activations' type where the matrix engine wants that
        narrowed = problem.weights.bits and target.xmx
        types, layouts[1] = (types[0], problem.a.dtype if narrowed else types[1]), ROW_MAJOR
    return Workload(
        batch=math.prod(problem.batch),
        m=m,
        n=n * twice,
        k=k * twice,
        types=(types[0], types[1]),
        acc=problem.acc,
        layouts=(layouts[0], layouts[1], layouts[2]),
        tf32=problem.tf32,
        aligned=aligned,
        fixed=problem.is_complex or universal or problem.weights is not None,
        granule=GRANULE if problem.weights else twice,
        n_granule=target.width if problem.weights else twice,
        universal=universal,
        packed=problem.weights is not None,
        encoded=bool(problem.weights and problem.weights.bits),
        mapped=problem.is_mapped,
        frugal=problem.frugal,
        fused=any(step.formula is not ALPHA for step in problem.steps),
    )


def configurations(problem: Problem, tune: dict[str, Any], machine: Machine) -> list[Config]:
    work = workload(problem, machine.target)
    if (width := tune.get("wg_tile_shape", (0, 0))[1]) % work.n_granule:
        raise ValueError(
            f"tune: wg_tile_shape has {width} columns; for these operands use a multiple of {work.n_granule}"
        )
    if machine.target.is_cpu:
        return cpu_choice.candidates(work, tune, machine.target, machine.cores, machine.cache_bytes)
    return xe_choice.candidates(work, tune, machine.target, machine.cores)


def _partials(work: Workload, config: Config, target: Target, arena: Arena, slots: int, blocks: int) -> Partials:
    if target.is_cpu:
        tile, members = cpu_choice.register_tile(config.sg_tile_shape, work, target), 1
        rows, pitch = map(round_up, map(min, config.wg_tile_shape, (work.m, work.n)), tile)
    else:
        (rows, pitch), members = map(round_up, config.wg_tile_shape, config.sg_tile_shape), math.prod(config.team)
    sums, counters = (
        arena.take(SCRATCH, work.acc, rows * pitch, slots),
        arena.take(COUNTERS, dtypes.int32, members, blocks),
    )
    return Partials(sums, Size(rows), Size(pitch), counters, target.block_2d)


def _check_count(count: int, what: str) -> None:
    if count > SIZE_LIMIT:
        raise ValueError(
            f"tune: these tiles make {count:,} {what}, beyond the limit of {SIZE_LIMIT:,}; use larger tiles"
        )


def _sizes(first: int, second: int) -> tuple[Size, Size]:
    return Size(first), Size(second)


def _streamed(grid: Grid, work: Workload, config: Config, machine: Machine, arena: Arena) -> tuple[Streamed, int]:
    rows, cols = config.blocks(work)
    plan = plan_stream_k(work.batch * rows, cols, cdiv(work.k, config.wg_tile_k), machine.cores)
    _check_count(work.batch * rows * cols * plan.iters_per_tile, "k-steps")
    partials = _partials(work, config, machine.target, arena, 2 * plan.sk_groups, plan.sk_tiles)
    sizes = replace(plan, **{field.name: Size(getattr(plan, field.name)) for field in fields(plan)})
    return Streamed(grid, sizes, Size(rows), Size(work.k), Size(config.wg_tile_k), partials), plan.groups


def _sliced(grid: Grid, work: Workload, config: Config, machine: Machine, arena: Arena) -> tuple[Sliced, int]:
    swizzle, ratio, local = config.group_swizzle_policy, config.global_kslicing_ratio, config.local_kslicing_ratio
    padded, is_cpu = swizzle.padded_grid(*config.blocks(work)), machine.target.is_cpu
    parts, blocks = ratio * (local if is_cpu else 1), work.batch * math.prod(padded)
    _check_count(blocks * parts, "work-groups")
    slicing = KSlicing(Size(work.k), Size(ratio), Size(local) if is_cpu else local, work.granule)
    partials = _partials(work, config, machine.target, arena, blocks * parts, blocks) if parts > 1 else None
    return Sliced(grid, swizzle, _sizes(*padded), slicing, Size(parts) if partials else 1, partials), blocks * parts


def launch_of(problem: Problem, config: Config, machine: Machine) -> Launch:
    target, arena = machine.target, Arena()
    work = workload(problem, target)
    problem, work = (problem.transposed(), work.transposed()) if config.transposed else (problem, work)
    operands, batch = Operands(problem, work, config, target), (1,) * (2 - len(problem.batch)) + problem.batch
    (a, a_blocks), (b, b_blocks) = operands.a(), operands.b()
    grid = Grid(tuple(map(Size, batch)), _sizes(work.m, work.n), _sizes(*config.wg_tile_shape))
    policy, groups = (_streamed if config.dispatch_policy == "stream_k" else _sliced)(
        grid, work, config, machine, arena
    )
    if target.is_cpu:
        crew = Crew.of(groups, machine.cores, arena)
        product = Product(a, b, operands.writer(), loops.cpu_loop(work, config, machine, arena, crew.workers))
        return Launch(gemm, (product, policy, crew), target, int(crew.workers), 1, arena.sizes)
    product = Product(a, b, operands.writer(), loops.xe_loop(work, config, target, (a_blocks, b_blocks)))
    members = product.loop.members * config.local_kslicing_ratio
    return Launch(gemm, (product, policy, None), target, groups, members, arena.sizes)
