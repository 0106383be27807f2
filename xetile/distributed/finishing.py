"""What happens to a finished sum: alpha, beta, c and the epilogue, cut to a rank's block and applied once."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from xetile import tile
from xetile.base import dtypes
from xetile.base.dtypes import accumulator
from xetile.core.adoption import adopt
from xetile.distributed import buffers
from xetile.distributed.matrix import Matrix, label
from xetile.distributed.partition import Partition, length
from xetile.epilogue import scale, scaling
from xetile.epilogue.operation import Formula, Operand, Operation, Position
from xetile.interop.arrays import asarray
from xetile.linalg.gemm import describe, gemm
from xetile.linalg.steps import operations

Readings = dict[str, tuple[tuple[int, ...], list[set[str]]]]  # each array's shape, and what each axis could stand for


def _describe(operation: Operation) -> str:
    """All of an operation that must be the same on every rank."""
    given = (x.argument if isinstance(x, Operand) else x for x in operation.arguments if not isinstance(x, Position))
    words = [str(float(x) if isinstance(x, int | float) else x) for x in given]
    rows = " by row" * any(isinstance(x, Operand) and x.by_row for x in operation.arguments)
    return f"{operation!r}({', '.join(words)}){rows}" + f" as {operation.formula.name}" * (
        operation.formula.name != operation.label
    )


def check_readings(call: str, readings: Sequence[Readings]) -> None:
    """An array that is whole on one rank and a part on another is a mistake."""
    for argument, (first, common) in readings[0].items():
        for rank, reading in enumerate(readings):
            shape, axes = reading[argument]
            if not all(common := [x & y for x, y in zip(common, axes, strict=True)]):
                raise ValueError(
                    f"{call}: {argument} has shape {shape} on rank {rank} and {first} on rank 0, which do not fit the "
                    "result in the same way; pass the whole array on every rank, or each rank's own part"
                )


class Finish:
    """Checks the arguments, and owns this rank's block of the result."""

    def __init__(
        self, a: Matrix, b: Matrix, partition: Partition, c: Any, alpha: Any, beta: Any, epilogue: Any, out_dtype: Any
    ) -> None:
        self._inputs, self._partition, self._queue = (a, b), partition, a.local.sycl_queue
        self._index = partition.block(a._team.rank)
        self.shape = length(self._index[0]), length(self._index[1])
        self.readings: Readings = {}
        given = operations(epilogue)
        chain = [self._place(f"epilogue[{at}], {operation!r}", operation) for at, operation in enumerate(given)]
        addend = None if c is None else self._cut("c", Operand("c", c)).array
        left = buffers.empty((self.shape[0], 0), a.dtype, self._queue)
        right = buffers.empty((0, self.shape[1]), b.dtype, self._queue)
        problem, _, _ = describe(left, right, addend, alpha, beta, chain, None, out_dtype, None, None)
        if problem.out.dtype.kind == "c":
            raise TypeError(f"out_dtype is {problem.out.dtype}, but a distributed product is real; use a real type")
        self.sums_type = accumulator(problem.dtype)
        factor, weight = complex(alpha).real, 0.0 if c is None else complex(beta).real
        self._chain = [
            *[scale(factor)] * (factor != 1),
            *[Operation("beta * c", scaling.BETA, (Operand("c", addend), weight))] * (weight != 0),
            *chain,
        ]
        self.facts = {
            "c": label(c) if isinstance(c, Matrix) else "None" if c is None else "an array",
            "alpha": str(factor),
            "beta": str(weight),
            "epilogue": f"[{', '.join(map(_describe, given))}]",
            "out_dtype": str(problem.out.dtype),
        }
        self.out = buffers.empty(self.shape, problem.out.dtype, self._queue)

    def __call__(self, left: Any, right: Any, sums: Any, rows: slice) -> None:
        """These rows of the block, from the last product and the sums before it, if any."""

        def strip(x: Any) -> Any:
            return replace(x, array=x.array[rows]) if isinstance(x, Operand) and x.array.shape[0] != 1 else x

        if length(rows) and self.shape[1]:
            chain = [replace(step, arguments=tuple(map(strip, step.arguments))) for step in self._chain]
            gemm(left, right, sums, epilogue=chain, out=self.out[rows])

    def _place(self, where: str, operation: Operation) -> Operation:
        """The operation as it acts on this rank's block."""
        arguments = [
            self._cut(f"{where}: {x.argument}", x) if isinstance(x, Operand) else x for x in operation.arguments
        ]
        if not arguments or not isinstance(arguments[0], Position):
            return replace(operation, arguments=tuple(arguments))
        formula, (rows, cols), pitch = operation.formula, self._index, max(1, self._partition.shape[1])
        starts = np.arange(rows.start * pitch, rows.stop * pitch, pitch, dtypes.int64)[:, None]
        offsets = np.arange(cols.start, cols.stop, dtype=dtypes.int64)[None]
        position = (Operand("position", asarray(x, sycl_queue=self._queue)) for x in (starts, offsets))

        def apply(x: tile.Tile, start: tile.Tile, offset: tile.Tile, *rest: Any) -> Any:
            return formula.apply(x, tile.full(x.shape, start + offset), *rest)

        placed = Formula(f"{formula.name}, in a block", apply)
        return replace(operation, formula=placed, arguments=(*position, *arguments[1:]))

    def _block_of(self, argument: str, x: Matrix) -> Any:
        if x._team is not self._inputs[0]._team:
            raise ValueError(f"{argument} and a are on different communicators; make them on the same one")
        if x._partition != self._partition:
            raise ValueError(
                f"{argument} is cut at rows {x._partition.rows} and columns {x._partition.cols}, but the result at "
                f"{self._partition.rows} and {self._partition.cols}; spread it as the result is, on grid "
                f"{self._partition.grid}"
            )
        return x.local

    def _cut(self, argument: str, operand: Operand) -> Operand:
        """With two axes, each the block's or of length 1. Given, each is whole, this rank's part, or of length 1."""
        given = self._block_of(argument, operand.array) if isinstance(operand.array, Matrix) else operand.array
        x, whole = buffers.on_sycl(given, argument), self._partition.shape
        shape = x.shape
        x = x[..., None] if operand.by_row else x
        x = x[(None,) * (2 - x.ndim)] if x.ndim < 2 else x
        if operand.written:
            if shape != self.shape:
                raise ValueError(
                    f"{argument} has shape {shape}, but is stored to; pass this rank's block, of shape {self.shape}"
                )
            if any(adopt(x, argument).may_overlap(adopt(y.local, "a")) for y in self._inputs) and x.size:
                raise ValueError(f"{argument} is stored to, but overlaps a or b; give it memory of its own")
            return replace(operand, array=x)
        axes = [
            {name for name, fit in {"whole": full, "own": own, "repeated": 1}.items() if size == fit}
            for size, full, own in zip(x.shape, whole, self.shape, strict=False)
        ]
        if x.ndim > 2 or not all(axes):
            raise ValueError(
                f"{argument} has shape {shape}, which broadcasts{' by row' * operand.by_row} neither to the result's "
                f"{whole} nor to this rank's block's {self.shape}; use a shape that does"
            )
        self.readings[argument] = shape, axes
        x = x[tuple(span if "whole" in axis else slice(None) for span, axis in zip(self._index, axes, strict=True))]
        return Operand(operand.argument, asarray(x, sycl_queue=self._queue))
