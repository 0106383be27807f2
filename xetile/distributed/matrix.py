"""A matrix in blocks, and its ways from and to rank 0."""

from collections.abc import Iterator
from typing import Any

import dpctl
import numpy as np
from mpi4py import MPI

from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.core.adoption import adopt
from xetile.distributed import buffers, waiting
from xetile.distributed.partition import Pair, Partition, grid_for, length, shifted, strips
from xetile.distributed.team import Call, Team, check_comm, team_of
from xetile.interop.arrays import asarray, asnumpy
from xetile.runtime.sycl.device import device_of

_MESSAGE = 16 << 20  # bytes of a block that travel at a time, unless one row is more


def _matrix(x: Any, argument: str) -> tuple[Any, DType]:
    """A NumPy or device array of two axes, and its type."""
    if not isinstance(x, np.ndarray):
        try:
            x = buffers.on_sycl(x, argument)
        except TypeError:
            raise TypeError(f"{argument} is a {type(x).__name__}; pass a NumPy, dpnp or xetile array") from None
    if x.ndim != 2:
        raise ValueError(f"{argument} has shape {x.shape}, but a matrix has two axes; reshape it")
    return x, dtypes.as_dtype(x.dtype if x.dtype.isnative else x.dtype.newbyteorder("="), argument)


class Matrix:
    """A matrix of which each rank holds one block. Rank r sits at `divmod(r, grid[1])`."""

    __slots__ = ("_local", "_partition", "_serial", "_team")
    __array_ufunc__ = None

    def __init__(self, block: Any, comm: MPI.Intracomm | None = None, *, grid: Pair | None = None) -> None:
        """From each rank's own block. A device array is not copied; a NumPy array goes to `local_queue(comm)`."""
        team = team_of(comm)
        call, facts, shape = Call("Matrix", team), {}, None
        with call:
            check_comm(comm)
            sides, (block, dtype) = grid_for(team.size, grid), _matrix(block, "block")
            facts, shape = {"grid": str(sides), "the type of block": str(dtype)}, block.shape
            if isinstance(block, np.ndarray):
                device_of(team.queue).check_type(dtype, "block")
                block = asarray(block, sycl_queue=team.queue)
        shapes = call.agree(facts, shape)
        self._set(block, Partition.of_blocks(shapes, sides), team)

    def _set(self, block: Any, partition: Partition, team: Team) -> "Matrix":
        self._local, self._partition, self._team, self._serial = block, partition, team, next(team.serials)
        return self

    @property
    def local(self) -> Any:
        """This rank's block, on its device."""
        return self._local

    @property
    def index(self) -> tuple[slice, slice]:
        """Where `local` lies in the whole matrix."""
        return self._partition.block(self._team.rank)

    @property
    def shape(self) -> Pair:
        return self._partition.shape

    @property
    def dtype(self) -> DType:
        return adopt(self._local, "local").dtype

    @property
    def grid(self) -> Pair:
        return self._partition.grid

    @property
    def comm(self) -> MPI.Intracomm:
        return self._team.given

    def gather(self) -> np.ndarray[Any, Any] | None:
        """The whole matrix as a NumPy array on rank 0, and None on the others."""
        team, queue, whole = self._team, self._local.sycl_queue, None
        call = Call("gather", team)
        with call:
            stage = _stage(self._partition, self.dtype, team, queue)
            whole = np.empty(self.shape, self.dtype) if team.rank == 0 else None
        call.agree({"the matrix": label(self)})
        for rank, index, rows, shape in _messages(self._partition, self.dtype, team):
            if rank == team.rank:
                with call:
                    buffers.copy(self._local[rows], stage.array(shape))
                    queue.wait()
            if rank != 0:
                data = stage.bytes(shape)
                waiting.complete([team.send(data, 0) if whole is None else team.receive(data, rank)])
            if whole is not None:
                whole[index] = stage.host(shape)
        call.agree()
        return whole

    def __array__(self, *_: Any, **__: Any) -> Any:
        raise TypeError("a distributed Matrix is spread over ranks; use its .local block, or .gather() on every rank")

    def __repr__(self) -> str:
        return f"Matrix(shape={self.shape}, dtype={self.dtype}, grid={self.grid})"


def assemble(block: Any, partition: Partition, team: Team) -> Matrix:
    """From parts that all ranks have already agreed on."""
    return Matrix.__new__(Matrix)._set(block, partition, team)


def label(x: Matrix) -> str:
    """The same on all ranks for the same matrix, and for no other."""
    return f"matrix {x._serial} ({x.dtype}, {x.shape})"


def _messages(partition: Partition, dtype: DType, team: Team) -> Iterator[tuple[int, tuple[slice, slice], slice, Pair]]:
    """The strips that this rank handles: the owner, the place in the matrix, the rows in the block, and the shape."""
    for rank in range(team.size) if team.rank == 0 else [team.rank]:
        rows, cols = partition.block(rank)
        if width := length(cols):
            for strip in strips(rows, max(1, _MESSAGE // (width * dtype.itemsize))):
                yield rank, (strip, cols), shifted(strip, rows.start), (length(strip), width)


def _stage(partition: Partition, dtype: DType, team: Team, queue: dpctl.SyclQueue) -> buffers.Buffer:
    elements = max((rows * cols for *_, (rows, cols) in _messages(partition, dtype, team)), default=0)
    return buffers.Buffer(elements, dtype, queue, "host")


def scatter(x: Any, comm: MPI.Intracomm | None = None, *, grid: Pair | None = None) -> Matrix:
    """Rank 0's NumPy or device array, in even blocks. The other ranks pass None."""
    team = team_of(comm)
    call, facts, traits = Call("scatter", team), {}, None
    with call:
        check_comm(comm)
        facts = {"grid": str(sides := grid_for(team.size, grid))}
        if team.rank == 0:
            x, dtype = _matrix(x, "x")
            x, traits = asnumpy(x), (x.shape, dtypes.ALL.index(dtype))
        elif x is not None:
            raise ValueError("x is given, but only rank 0's is sent; pass None, or use Matrix(block) for own blocks")
    size, kind = call.agree(facts, traits)[0]
    partition, dtype = Partition.of_shape(size, sides), dtypes.ALL[kind]
    with call:
        device_of(team.queue).check_type(dtype, "x")
        height, width = map(length, partition.block(team.rank))
        block, stage = buffers.empty((height, width), dtype, team.queue), _stage(partition, dtype, team, team.queue)
    call.agree()
    for rank, index, rows, shape in _messages(partition, dtype, team):
        if team.rank == 0:
            stage.host(shape)[...] = x[index]
        if rank != 0:
            data = stage.bytes(shape)
            waiting.complete([team.send(data, rank) if team.rank == 0 else team.receive(data, 0)])
        if rank == team.rank:
            with call:
                buffers.copy(stage.array(shape), block[rows])
                team.queue.wait()
    call.agree()
    return assemble(block, partition, team)


def local_queue(comm: MPI.Intracomm | None = None) -> dpctl.SyclQueue:
    """The queue of this rank's device, which its rank on the node picks."""
    team = team_of(comm)
    call = Call("local_queue", team)
    with call:
        check_comm(comm)
        queue = team.queue
    call.agree()
    return queue
