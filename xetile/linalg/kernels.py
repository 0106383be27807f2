"""From a problem and a configuration to a launch of the GEMM kernel. It needs no device."""

import math
from dataclasses import fields, replace
from typing import Any

from xetile.epilogue.operation import Broadcast, Counting, Fused, Sink, Step
from xetile.epilogue.scaling import ALPHA, TRUTH
from xetile.group import dispatch
from xetile.group.complex import Rotated
from xetile.group.operands import Converted, Loader, NonNegative, Tf32
from xetile.group.weights import GRANULE
from xetile.group.work import Arena, MainLoop, round_up
from xetile.hardware import dtypes
from xetile.hardware.architectures import Target
from xetile.hardware.dtypes import DType
from xetile.linalg import loops, surfaces
from xetile.linalg.problem import SIZE_LIMIT, Problem, layout_of
from xetile.linalg.surfaces import Cuts
from xetile.runtime.arguments import Buffer, Size, Stride
from xetile.runtime.devices import Machine
from xetile.runtime.launch import COUNTERS, SCRATCH
from xetile.runtime.views import View
from xetile.tile import Launch
from xetile.tuning import cpu_choice, xe_choice
from xetile.tuning.config import ROW_MAJOR, STRIDED, Config, Workload
from xetile.tuning.kslicing import KSlicing, cdiv
from xetile.tuning.stream_k import plan_stream_k

POSITIONS = "positions"  # names a view whose offsets are read, and not its memory
_TINY, _TINY_MIXED = (
    1 << 13,
    1 << 17,
)  # multiplications that take less time than a launch, or than a new kernel is worth


def _is_universal(problem: Problem, target: Target) -> bool:
    """A tiny product on the CPU uses one kernel for all types and layouts."""
    mixed = len({problem.a.dtype, problem.b.dtype, problem.out.dtype}) > 1 and problem.out.dtype != problem.acc
    size = math.prod(max(4, size) for size in problem.sizes) * math.prod(problem.batch)
    return target.is_cpu and not (problem.weights or problem.filtered) and size <= (_TINY_MIXED if mixed else _TINY)


def _taken_as(view: View, problem: Problem) -> DType:
    """An operand keeps its type if converting it later gives the same sums."""
    own = dtypes.real_part(view.dtype)
    return dtypes.bool_ if problem.dtype == dtypes.bool_ else own


def workload(problem: Problem, target: Target) -> Workload:
    (m, n, k), views = problem.sizes, (problem.a, problem.b, problem.out)
    types, layouts = tuple(_taken_as(view, problem) for view in views[:2]), [layout_of(view) for view in views]
    aligned = all(surfaces.takes_blocks(view, target) for view in views[: 1 if problem.weights else 2])
    universal, twice = _is_universal(problem, target), 2 if problem.is_complex else 1
    if problem.tf32:
        types = dtypes.float32, dtypes.float32
    if problem.is_complex:
        layouts, aligned = [layout if layout == ROW_MAJOR else STRIDED for layout in layouts], False
    if universal:
        types, layouts = (problem.acc, problem.acc), [STRIDED] * 3
    if problem.weights:
        types, layouts[1] = (types[0], _weights_type(problem, target)), ROW_MAJOR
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
        fused=any(step.formula is not ALPHA for step in problem.steps),
    )


def _weights_type(problem: Problem, target: Target) -> DType:
    """Quantised weights become the activations' type where that lets them use the matrix engine."""
    assert problem.weights is not None
    return problem.a.dtype if problem.weights.bits and target.xmx else problem.weights.dtype


def configurations(problem: Problem, tune: dict[str, Any], machine: Machine) -> list[Config]:
    work = workload(problem, machine.target)
    if machine.target.is_cpu:
        return cpu_choice.candidates(work, tune, machine.target, machine.cores, machine.cache_bytes)
    return xe_choice.candidates(work, tune, machine.target, machine.cores)


class _Operands:
    """Makes the loaders and the writer of one launch."""

    def __init__(self, problem: Problem, work: Workload, config: Config, target: Target) -> None:
        self.problem, self.work, self.target = problem, work, target
        self.rounds = work.tf32 and (target.is_cpu or config.mma_engine == "fpu")
        slicing = KSlicing(work.k, config.global_kslicing_ratio, config.local_kslicing_ratio, work.granule)
        slices = [part[2:4] for part in slicing.slices(1)] if not target.is_cpu else []
        ends = [end for _, end in slices] + [config.wg_tile_k] * (config.dispatch_policy == "stream_k")
        self.k = Cuts([config.wg_tile_k, *(start for start, _ in slices)], ends)
        self.m, self.n = (
            Cuts(sizes, sizes[:1]) for sizes in zip(config.wg_tile_shape, config.sg_tile_shape, strict=True)
        )

    def _plain(self, view: View, rows: Cuts, cols: Cuts, dtype: DType) -> Any:
        if self.problem.is_complex:
            real = None if self.work.universal else surfaces.side_by_side(view)
            return surfaces.matrix(real) if real else surfaces.pairs(view, dtype if self.work.universal else None)
        if self.work.universal:
            return surfaces.any_matrix(view, dtype)
        view = surfaces.real_parts(view) if view.dtype.kind == "c" else view
        return surfaces.matrix(view, surfaces.takes_blocks(view, self.target, rows, cols))

    def _loader(self, view: View, rows: Cuts, cols: Cuts) -> tuple[Loader, bool]:
        boolean = self.problem.dtype == dtypes.bool_
        if not self.work.k:  # Xe's gathers read each matrix's first element in place of those outside
            view = view._replace(strides=(0,) * len(view.strides))
        loader = plain = self._plain(view, rows, cols, dtypes.bool_ if boolean else self.work.acc)
        if boolean:
            loader = Converted(loader, dtypes.bool_)
        if view.name == self.problem.filtered:
            loader = NonNegative(loader)
        return self._rounded(loader), getattr(plain, "blocks", False)

    def _rounded(self, loader: Loader) -> Loader:
        return Tf32(loader) if self.rounds else loader

    def a(self) -> tuple[Loader, bool]:
        return self._loader(self.problem.a, Cuts(self.m.starts), self.k)

    def b(self) -> tuple[Loader, bool]:
        if self.problem.weights:
            return self._rounded(self.problem.weights.loader(self.problem.b.name, self.work.types[1])), True
        loader, blocks = self._loader(self.problem.b, self.k, Cuts(self.n.starts))
        return Rotated(loader) if self.problem.is_complex else loader, blocks

    def _argument(self, view: View, step: Step) -> Any:
        if view.name == POSITIONS:
            return Counting(Stride(0), surfaces.batch_strides(view), *map(Stride, view.strides[-2:]))
        if view.name in step.written:
            return Sink(self._plain(view, self.m, self.n, view.dtype))
        if self.problem.is_complex or 0 not in view.strides[-2:]:
            return self._plain(view, self.m, self.n, view.dtype if view.dtype.kind != "c" else self.work.acc)
        strides = (stride if stride in (0, 1) else Stride(stride) for stride in view.strides[-2:])
        return Broadcast(Buffer(view.name, view.dtype), surfaces.batch_strides(view), *strides)

    def writer(self) -> Fused:
        steps = tuple(
            step.with_views(lambda view, step=step: self._argument(view, step)) for step in self.problem.steps
        )  # type: ignore[misc]
        plain = all(step.formula is TRUTH or (step.formula is ALPHA and self.work.acc.kind == "f") for step in steps)
        dtype = (
            self.work.acc if plain else dtypes.real_part(self.problem.out.dtype)
        )  # of the tiles that reach the writer
        return Fused(steps, self._plain(self.problem.out, self.m, self.n, dtype))


def _partials(
    work: Workload, config: Config, target: Target, arena: Arena, slots: int, blocks: int
) -> dispatch.Partials:
    if target.is_cpu:
        tile, members = cpu_choice.register_tile(config.sg_tile_shape, work, target), 1
        rows, pitch = map(round_up, map(min, config.wg_tile_shape, (work.m, work.n)), tile)
    else:
        (rows, pitch), members = map(round_up, config.wg_tile_shape, config.sg_tile_shape), math.prod(config.team)
    sums = arena.take(SCRATCH, work.acc, rows * pitch, slots)
    return dispatch.Partials(
        sums, Size(rows), Size(pitch), arena.take(COUNTERS, dtypes.int32, members, blocks), target.block_2d
    )


def _dispatch(problem: Problem, work: Workload, config: Config, machine: Machine, arena: Arena) -> tuple[Any, int]:
    """The policy, and how many work-groups it has."""
    batch = (1,) * (2 - len(problem.batch)) + problem.batch
    grid = dispatch.Grid(tuple(map(Size, batch)), (Size(work.m), Size(work.n)), tuple(map(Size, config.wg_tile_shape)))  # type: ignore[arg-type]
    target, blocks = machine.target, config.blocks(work)
    if config.dispatch_policy == "stream_k":
        plan = plan_stream_k(work.batch * blocks[0], blocks[1], cdiv(work.k, config.wg_tile_k), machine.cores)
        _check_count(work.batch * math.prod(blocks) * plan.iters_per_tile, "k-steps")
        partials = _partials(work, config, target, arena, 2 * plan.sk_groups, plan.sk_tiles)
        sizes = replace(plan, **{field.name: Size(getattr(plan, field.name)) for field in fields(plan)})
        return dispatch.Streamed(
            grid, sizes, Size(blocks[0]), Size(work.k), Size(config.wg_tile_k), partials
        ), plan.groups
    padded, local = config.group_swizzle_policy.padded_grid(*blocks), config.local_kslicing_ratio
    parts, count = config.global_kslicing_ratio * (local if target.is_cpu else 1), work.batch * math.prod(padded)
    _check_count(count * parts, "work-groups")
    slicing = KSlicing(
        Size(work.k), Size(config.global_kslicing_ratio), Size(local) if target.is_cpu else local, work.granule
    )
    shared = _partials(work, config, target, arena, count * parts, count) if parts > 1 else None
    padding = Size(padded[0]), Size(padded[1])
    return dispatch.Sliced(
        grid, config.group_swizzle_policy, padding, slicing, Size(parts) if shared else 1, shared
    ), count * parts


def _check_count(count: int, what: str) -> None:
    if count > SIZE_LIMIT:
        raise ValueError(
            f"tune: these tiles make {count:,} {what}, beyond the limit of {SIZE_LIMIT:,}; use larger tiles"
        )


def launch_of(problem: Problem, config: Config, machine: Machine) -> Launch:
    target, arena = machine.target, Arena()
    work = workload(problem, target)
    problem, work = (problem.transposed(), work.transposed()) if config.transposed else (problem, work)
    for key, size, step in (
        ("wg_tile_k", config.wg_tile_k, work.granule),
        ("wg_tile_shape", config.wg_tile_shape[1], work.n_granule),
    ):
        if size % step and (target.is_cpu or key == "wg_tile_shape" or problem.is_complex):
            raise ValueError(f"tune: {key} cuts {problem} at {size}; use a multiple of {step}")
    operands = _Operands(problem, work, config, target)
    (a, a_blocks), (b, b_blocks) = operands.a(), operands.b()
    policy, groups = _dispatch(problem, work, config, machine, arena)
    loop: MainLoop
    if target.is_cpu:
        workers = min(machine.cores, groups)
        loop = loops.cpu_loop(work, config, machine, arena, workers)
        chunk = Size(max(1, groups // (64 * workers)))
        crew = dispatch.Crew(Size(groups), chunk, Size(workers), arena.take(COUNTERS, dtypes.int32, 1))
        return Launch(
            dispatch.gemm,
            (dispatch.Product(a, b, operands.writer(), loop), policy, crew),
            target,
            workers,
            1,
            arena.sizes,
        )
    loop = loops.xe_loop(work, config, target, (a_blocks, b_blocks))
    product, members = dispatch.Product(a, b, operands.writer(), loop), loop.members * config.local_kslicing_ratio
    return Launch(dispatch.gemm, (product, policy, None), target, groups, members, arena.sizes)
