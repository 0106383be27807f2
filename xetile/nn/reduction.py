"""XeTLA's row reduction: all rows of a matrix become one."""

from typing import Any

from xetile.core.public import planned
from xetile.hardware.enums import as_member, reduce_op
from xetile.kernels.rows import Reduction
from xetile.nn import rows
from xetile.nn.arrays import Arrays, as_rows


@planned
def reduce_rows(x: Any, op: Any = "sum", *, out: Any = None) -> Any:
    """The sum, prod, min or max over all axes but the last."""
    arrays, op = Arrays(x=x), as_member(reduce_op, op, "op")
    if not (x := arrays.given[0]).ndim:
        raise ValueError("x is 0-dimensional; give it at least one axis")
    matrix, out = as_rows(x), arrays.result(x.shape[-1:], x.dtype, out)
    if not matrix.shape[0] and op in (reduce_op.min, reduce_op.max):
        raise ValueError(f"x has no rows, so they have no {op.name}; give it at least one")
    if out.size:
        rows.reduce_columns(arrays, [Reduction(matrix, out)], op.name)
    return arrays.wrap(out)
