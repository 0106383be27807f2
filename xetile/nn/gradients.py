"""What the gradients of grouped products and of epilogues need, beyond the public operations."""

from dataclasses import dataclass
from typing import Any, Self

from xetile import tile
from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.core import cdiv
from xetile.core.public import planned
from xetile.epilogue.operation import Operation
from xetile.group.groups import running_totals
from xetile.kernels import group_sums
from xetile.linalg import traversal
from xetile.linalg.gemm import describe
from xetile.linalg.planning.loaders import plain_writer
from xetile.nn.arrays import Arrays, common_type
from xetile.tile import Index, Shape, Tile


@planned
def group_products(a: Any, b: Any, group_sizes: Any) -> Any:
    """`a[rows].T @ b[rows]` for each group of rows, as (G, K, N)."""
    a, b = (arrays := Arrays(a=a, b=b)).given
    sizes = arrays.add("group_sizes", group_sizes)
    ends, out = (
        arrays.empty(sizes.shape, dtypes.int32),
        arrays.empty((sizes.size, a.shape[1], b.shape[1]), common_type(a, b)),
    )
    if out.size:
        running_totals[1](sizes, ends)
        group_sums.group_products[sizes.size, *map(cdiv, out.shape[1:], group_sums.shape_for(a))](a, b, ends, out)
    return arrays.wrap(out)


@dataclass(frozen=True)
class _Zeros:
    """A loader."""

    dtype: DType
    column_major = False

    def at(self, *_: object) -> Self:
        return self

    def load(self, row: Index, col: Index, shape: Shape) -> Tile:
        return tile.zeros(shape, self.dtype)

    def prefetch(self, row: Index, col: Index, shape: Shape) -> None:
        """Nothing is read."""


@planned
def elementwise(x: Any, operation: Operation, dtype: DType) -> Any:
    """One step of an epilogue, on an array that is in memory. It is a product with no K, less its main loop."""
    (x,) = (arrays := Arrays(x=x)).given
    out, shape = arrays.empty(x.shape, dtype), (1, 1)[x.ndim :] + x.shape
    a, b = (x.restrided(sides, (0,) * len(sides)) for sides in ((*shape[:-1], 0), (0, shape[-1])))
    problem, _, data = describe(a, b, x, 1, 1, [operation], out.reshape(*shape), None, None, None)
    if out.size:
        problem, target = problem.as_matrices().simplified(), arrays.target
        piece = 1, 4 * target.width
        launch = traversal.copy_launch(
            _Zeros(problem.acc), plain_writer(problem, target), problem.out.shape, target, piece
        )
        data.device.prepare(launch)(data.values)
    return arrays.wrap(out)
