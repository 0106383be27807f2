"""The loaders and the writer of one launch."""

import functools
from dataclasses import replace
from typing import Any

from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.core import STRIDED, Backend, Cuts, Stride, View, Workload
from xetile.core.views import ANYWHERE
from xetile.epilogue.operation import Counting, Fused, Sink, Step
from xetile.epilogue.scaling import ALPHA, TRUTH
from xetile.group.complex import Conjugated, Rotated
from xetile.group.operands import Converted, Loader, NonNegative, Tf32
from xetile.group.parts import Order, Terms
from xetile.linalg import surfaces
from xetile.linalg.problem import POSITIONS, Problem
from xetile.tuning.config import Config
from xetile.tuning.kslicing import KSlicing


class Loaders:
    def __init__(self, problem: Problem, work: Workload, config: Config, target: Backend) -> None:
        self.problem, self.work, self.config, self.target = problem, work, config, target
        self.rounds = work.tf32 and (not target.tf32 or config.mma_engine == "fpu")
        slicing = KSlicing(work.k, config.global_kslicing_ratio, config.local_kslicing_ratio, work.granule)
        # Neither a block message nor a run of the staged loop may cross the edge of a slice.
        slices = [] if target.habits.cuts_anywhere else [part[2:4] for part in slicing.slices(1)]
        ends = [end for _, end in slices] + [config.wg_tile_k] * (config.dispatch_policy == "stream_k")
        self.k = Cuts([config.wg_tile_k, *(start for start, _ in slices)], ends)
        self.m, self.n = (
            Cuts(sizes, sizes[:1]) for sizes in zip(config.wg_tile_shape, config.sg_tile_shape, strict=True)
        )
        self.m = ANYWHERE if work.groups else self.m

    def _is_paired(self, view: View) -> bool:
        is_operand = view.name in (self.problem.a.name, self.problem.b.name)
        return self.problem.loads_pairs if is_operand else self.problem.is_complex

    def _plain(self, view: View, rows: Cuts, cols: Cuts, dtype: DType) -> Any:
        if self._is_paired(view):
            return surfaces.pairs(view, dtype if self.work.universal else None)
        if self.work.universal:
            return surfaces.any_matrix(view, dtype)
        view = surfaces.real_parts(view) if view.dtype.kind == "c" else view
        blocks, is_b = self.target.takes_blocks(view, rows, cols), rows is self.k
        return surfaces.matrix(view, blocks, blocks and is_b and self.target.has_whole_words(view, rows, cols))

    def _loader(self, view: View, rows: Cuts, cols: Cuts) -> tuple[Loader, bool]:
        boolean = self.problem.dtype == dtypes.bool_
        if not self.work.k:  # Xe's gathers read each matrix's first element in place of those outside
            view = view._replace(strides=(0,) * len(view.strides))
        loader = plain = self._plain(view, rows, cols, dtypes.bool_ if boolean else self.work.acc)
        if not self.problem.loads_pairs and view.dtype.kind != "c" and (runs := self.target.runs(view, rows, cols)):
            loader = replace(plain, runs=runs)
        if boolean:
            loader = Converted(loader, dtypes.bool_)
        if view.conjugate:
            loader = Conjugated(loader)
        if view.tf32 and not self.work.tf32:
            loader = Tf32(loader)
        if view.rounded is not None:
            loader = Converted(loader, view.rounded)
        if view.name == self.problem.filtered:
            loader = NonNegative(loader)
        return self._rounded(loader), getattr(plain, "blocks", False)

    def _rounded(self, loader: Loader) -> Loader:
        return Tf32(loader) if self.rounds else loader

    def _in_terms(self, loader: Loader, place: int) -> Loader:
        parts = tuple(term[place] for term in self.problem.terms)
        return Terms(loader, Order(parts), 1 - place) if parts else loader

    def a(self) -> tuple[Loader, bool]:
        """The loader, and whether it uses block messages."""
        loader, blocks = self._loader(self.problem.a, Cuts(self.m.starts), self.k)
        return self._in_terms(loader, 0), blocks

    def b(self) -> tuple[Loader, bool]:
        if self.problem.weights:
            return self._rounded(self.problem.weights.loader(self.problem.b, self.work.types[1])), True
        loader, blocks = self._loader(self.problem.b, self.k, Cuts(self.n.starts))
        return Rotated(loader) if self.problem.loads_pairs else self._in_terms(loader, 1), blocks

    def gather_reasons(self) -> tuple[str, ...]:
        """Of A, B and the result."""
        problem, cuts = self.problem, ((Cuts(self.m.starts), self.k), (self.k, Cuts(self.n.starts)), (self.m, self.n))

        def reason(view: View, rows: Cuts, cols: Cuts) -> str:
            if view is problem.b and problem.weights:
                return "" if self.work.blocks[1] and self.target.has_blocks else self.target.gather_reason(view)
            if self._is_paired(view) and (view := surfaces.side_by_side(view)) is None:  # type: ignore[assignment]
                return "its real and imaginary parts do not alternate along its rows"
            return self.target.gather_reason(surfaces.real_parts(view) if view.dtype.kind == "c" else view, rows, cols)

        return tuple(reason(view, *cut) for view, cut in zip((problem.a, problem.b, problem.out), cuts, strict=True))

    def _argument(self, step: Step, view: View) -> Any:
        row_stride, col_stride = view.strides[-2:]
        if view.name == POSITIONS:
            return Counting(Stride(0), surfaces.batch_strides(view), *(x and Stride(x) for x in view.strides[-2:]))
        if view.name in step.written:
            return Sink(self._plain(view, self.m, self.n, view.dtype))
        if self.problem.is_complex or view.mapping is not None or (row_stride and col_stride):
            loader = self._plain(view, self.m, self.n, view.dtype if view.dtype.kind != "c" else self.work.acc)
            return Conjugated(loader) if view.conjugate else loader
        return surfaces.broadcast(view, self.target.copies_boxes and self.target.takes_blocks(view, self.m, self.n))

    def writer(self, read_back: bool = False) -> Fused:
        """One that is `read_back` in the same launch stores by the sub-group's own means."""
        steps = tuple(step.with_views(functools.partial(self._argument, step)) for step in self.problem.steps)
        plain = all(step.formula is TRUTH or (step.formula is ALPHA and self.work.acc.kind == "f") for step in steps)
        arriving = self.work.acc if plain else dtypes.real_part(self.problem.out.dtype)
        out = self._plain(self.problem.out, self.m, self.n, arriving)
        return Fused(steps, out if read_back else self.target.operand(out, 2, self.work, self.config))


def plain_writer(problem: Problem, target: Backend) -> Fused:
    """For a kernel that makes the sums in a way of its own, and stores them from any row."""
    work = Workload(1, *problem.sizes, (problem.acc, problem.acc), problem.acc, (STRIDED, STRIDED, STRIDED))
    shape = 1, target.width
    return Loaders(problem, work, Config("", False, shape, 1, shape, "fpu", 0), target).writer(read_back=True)
