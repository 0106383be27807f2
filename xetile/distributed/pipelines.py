"""The three algorithms. Each allocates when it is made, and moves the next panel while a kernel works on this one.

Their steps have one order: mark the queue, launch the product, wait for the mark, and only then touch the host buffers
that the work before the mark used.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from mpi4py import MPI

from xetile.distributed import buffers, waiting
from xetile.distributed.finishing import Finish
from xetile.distributed.matrix import Matrix
from xetile.distributed.partition import Bounds, Pair, Panel, Partition, even, length, panels, ring, shifted
from xetile.distributed.team import Call
from xetile.linalg.gemm import gemm


class _Feed:
    """Brings an operand's panels to a line of ranks. One is on the device while the next arrives in host memory."""

    def __init__(self, x: Matrix, axis: int, pieces: Sequence[Panel]) -> None:
        self._block, self._axis, self._pieces, self._team = x.local, axis, pieces, x._team
        self._place = divmod(x._team.rank, x.grid[1])[axis]
        self._is_shared = x.grid[axis] > 1
        sent = max(length(piece.span) for piece in pieces) * self._is_shared
        used = max((length(piece.span) for piece in pieces if piece.owner != self._place), default=0)
        self._host = buffers.Buffer(sent * x.local.shape[1 - axis], x.dtype, x.local.sycl_queue, "host")
        self._device = buffers.Buffer(used * x.local.shape[1 - axis], x.dtype, x.local.sycl_queue, "device")

    def _shape(self, step: int) -> Pair:
        size, (rows, cols) = length(self._pieces[step].span), self._block.shape
        return (rows, size) if self._axis else (size, cols)

    def _own(self, step: int) -> Any:
        inside = self._pieces[step].inside
        return self._block[:, inside] if self._axis else self._block[inside]

    def stage(self, step: int) -> None:
        if self._is_shared and self._pieces[step].owner == self._place:
            buffers.copy(self._own(step), self._host.array(self._shape(step)))

    def broadcast(self, step: int, line: MPI.Intracomm) -> MPI.Request:
        if not self._is_shared:
            return MPI.Request()
        return self._team.broadcast(line, self._host.bytes(self._shape(step)), self._pieces[step].owner)

    def take(self, step: int) -> Any:
        if self._pieces[step].owner == self._place:
            return self._own(step)
        panel = self._device.array(self._shape(step))
        buffers.copy(self._host.array(self._shape(step)), panel)
        return panel


def _stream(
    call: Call, queue: Any, feeds: Sequence[tuple[_Feed, MPI.Intracomm]], steps: int, multiply: Callable[..., None]
) -> None:
    """Calls `multiply(step, *panels)` for each step, and broadcasts the next step's panels meanwhile."""

    def launch(step: int) -> None:
        taken = [feed.take(step) for feed, _ in feeds if step >= 0]
        for feed, _ in feeds if step + 1 < steps else ():
            feed.stage(step + 1)  # ahead of the product, or the broadcast would have to wait for it
        staged = waiting.mark(queue)
        if step >= 0:
            multiply(step, *taken)
        waiting.reach(staged)

    for step in range(-1, steps):
        call.attempt(launch, step)
        if step + 1 < steps:
            waiting.complete([feed.broadcast(step + 1, line) for feed, line in feeds])


class Pipeline:
    name: str

    @staticmethod
    def partition(a: Matrix, b: Matrix) -> Partition:
        """The result's, after checking that the operands are spread as this algorithm needs."""
        raise NotImplementedError

    def __init__(self, a: Matrix, b: Matrix, finish: Finish, panel: int) -> None:
        self._a, self._b, self._finish, self._queue = a, b, finish, a.local.sycl_queue

    def run(self, call: Call) -> None:
        raise NotImplementedError


def _check_split(argument: str, x: Matrix, axis: int) -> None:
    if x.grid[1 - axis] != 1:
        raise ValueError(
            f"{argument} is on grid {x.grid}, but must be split by {('rows', 'columns')[axis]} alone; "
            f"make it with grid={((-1, 1), (1, -1))[axis]}"
        )


def _most(bounds: Bounds, panel: int, ranks: int) -> int:
    """A single rank moves nothing, and so has no use for panels."""
    return panel if ranks > 1 else max(1, bounds[-1])


class Summa(Pipeline):
    """Panels of A go along the grid's rows, and those of B along its columns. The sums stay where they are."""

    name = "matmul"

    @staticmethod
    def partition(a: Matrix, b: Matrix) -> Partition:
        if a.grid != b.grid:
            raise ValueError(
                f"a is on grid {a.grid}, but b on {b.grid}; use one grid for both, "
                "or all_gather_matmul or matmul_reduce_scatter"
            )
        return Partition(a._partition.rows, b._partition.cols)

    def __init__(self, a: Matrix, b: Matrix, finish: Finish, panel: int) -> None:
        super().__init__(a, b, finish, panel)
        cols, rows = a._partition.cols, b._partition.rows
        most = _most(cols, panel, a._team.size)
        left, right = panels(cols, most, rows), panels(rows, most, cols)
        self._feeds, self._steps = (_Feed(a, 1, left), _Feed(b, 0, right)), len(left)
        in_place = finish.out.dtype == finish.sums_type or self._steps == 1
        self._sums = finish.out if in_place else buffers.empty(finish.shape, finish.sums_type, self._queue)

    def _multiply(self, step: int, left: Any, right: Any) -> None:
        before = self._sums if step else None
        if step + 1 < self._steps:
            gemm(left, right, before, out=self._sums)
        else:
            self._finish(left, right, before, slice(0, self._finish.shape[0]))

    def run(self, call: Call) -> None:
        feeds = list(zip(self._feeds, call.team.lines(self._a.grid), strict=True))
        _stream(call, self._queue, feeds, self._steps, self._multiply)


class AllGather(Pipeline):
    """Each panel of A's rows goes to all ranks, and finishes those rows of the result."""

    name = "all_gather_matmul"

    @staticmethod
    def partition(a: Matrix, b: Matrix) -> Partition:
        _check_split("a", a, 0)
        _check_split("b", b, 1)
        return Partition((0, a.shape[0]), b._partition.cols)

    def __init__(self, a: Matrix, b: Matrix, finish: Finish, panel: int) -> None:
        super().__init__(a, b, finish, panel)
        self._pieces = panels(a._partition.rows, _most(a._partition.rows, panel, a._team.size))
        self._feed = _Feed(a, 0, self._pieces)

    def _multiply(self, step: int, left: Any) -> None:
        self._finish(left, self._b.local, None, self._pieces[step].span)

    def run(self, call: Call) -> None:
        _stream(call, self._queue, [(self._feed, call.team.comm)], len(self._pieces), self._multiply)


class ReduceScatter(Pipeline):
    """Strips of sums go round a ring, and each rank adds its product. One is summed, one leaves and one arrives."""

    name = "matmul_reduce_scatter"

    @staticmethod
    def partition(a: Matrix, b: Matrix) -> Partition:
        _check_split("a", a, 1)
        _check_split("b", b, 0)
        if a._partition.cols != b._partition.rows:
            raise ValueError(
                f"the columns of a are cut at {a._partition.cols}, but the rows of b at {b._partition.rows}; "
                "give each rank the same part of both"
            )
        return Partition(even(a.shape[0], a._team.size), (0, b.shape[1]))

    def __init__(self, a: Matrix, b: Matrix, finish: Finish, panel: int) -> None:
        super().__init__(a, b, finish, panel)
        team, rows = a._team, self.partition(a, b).rows
        self._top, self._last = rows[team.rank], team.size - 1
        self._turns = ring(rows, max(1, panel // 2), team.rank) if self._last else [(slice(0, a.shape[0]), 0)]
        elements = max((length(span) for span, _ in self._turns), default=0) * b.shape[1] if self._last else 0
        self._sums = [buffers.Buffer(elements, finish.sums_type, self._queue, "host") for _ in range(3)]

    def _shape(self, turn: int) -> Pair:
        return length(self._turns[turn][0]), self._b.shape[1]

    def _launch(self, turn: int) -> None:
        (span, hops), earlier = self._turns[turn], waiting.mark(self._queue)
        sums = self._sums[turn % 3].array(self._shape(turn)) if self._last else None
        left, right, before = self._a.local[span], self._b.local, sums if hops else None
        if hops == self._last:
            self._finish(left, right, before, shifted(span, self._top))
        else:
            gemm(left, right, before, out=sums)
        waiting.reach(earlier)

    def run(self, call: Call) -> None:
        team, hops = call.team, [self._last, *(hops for _, hops in self._turns), 0]
        for turn, previous, following in zip(itertools.count(), hops, hops[2:]):
            call.attempt(self._launch, turn)
            requests = []
            if following > 0:
                requests.append(team.receive(self._sums[(turn + 1) % 3].bytes(self._shape(turn + 1)), team.rank - 1))
            if previous < self._last:
                requests.append(team.send(self._sums[(turn - 1) % 3].bytes(self._shape(turn - 1)), team.rank + 1))
            waiting.complete(requests)
