"""The distributed products: their arguments, and the ranks' agreement on them."""

import numbers
from typing import Any

from xetile.base import dtypes
from xetile.distributed import waiting
from xetile.distributed.finishing import Finish, check_readings
from xetile.distributed.matrix import Matrix, assemble, label
from xetile.distributed.pipelines import AllGather, Pipeline, ReduceScatter, Summa
from xetile.distributed.team import Call, Team

_PANEL = 512


def _check_types(a: Any, b: Any) -> None:
    for argument, x in ("a", a), ("b", b):
        if not isinstance(x, Matrix):
            raise TypeError(
                f"{argument} is a {type(x).__name__}, not a distributed Matrix; make it with scatter or Matrix(block)"
            )
        if not dtypes.is_float(x.dtype):
            raise TypeError(f"{argument} is {x.dtype}; use float32, float64, bfloat16 or float16")


def _check_pair(a: Matrix, b: Matrix) -> None:
    if a._team is not b._team:
        raise ValueError("a and b are on different communicators; make them on the same one")
    if a.local.sycl_queue != b.local.sycl_queue:
        raise ValueError("the blocks of a and b are on different SYCL queues; make both with sycl_queue=local_queue()")
    if a.shape[1] != b.shape[0]:
        raise ValueError(
            f"a of shape {a.shape} has {a.shape[1]} columns, but b of shape {b.shape} has {b.shape[0]} rows; "
            "they must be equal (is one of them transposed?)"
        )


def _width(panel: Any) -> int:
    if panel is None:
        return _PANEL
    if not isinstance(panel, numbers.Integral):
        raise TypeError(f"panel is a {type(panel).__name__}; use a positive integer, or None")
    if int(panel) < 1:
        raise ValueError(f"panel is {panel}; use a positive integer, or None")
    return int(panel)


def _product(
    kind: type[Pipeline], a: Any, b: Any, c: Any, alpha: Any, beta: Any, epilogue: Any, out_dtype: Any, panel: Any
) -> Matrix:
    team = next((x._team for x in (a, b, c) if isinstance(x, Matrix)), Team.latest)
    if team is None:  # no matrix exists yet, so every rank is here
        _check_types(a, b)
    assert team is not None
    call, facts, readings = Call(kind.name, team), {}, {}
    with call:
        _check_types(a, b)
        _check_pair(a, b)
        partition, width = kind.partition(a, b), _width(panel)
        finish = Finish(a, b, partition, c, alpha, beta, epilogue, out_dtype)
        pipeline = kind(a, b, finish, width)
        facts, readings = {"a": label(a), "b": label(b), "panel": str(width), **finish.facts}, finish.readings
    check_readings(kind.name, call.agree(facts, readings))
    pipeline.run(call)
    with call:
        waiting.drain(a.local.sycl_queue)
    call.agree()
    return assemble(finish.out, partition, team)


def matmul(
    a: Matrix,
    b: Matrix,
    c: Any = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    epilogue: Any = (),
    out_dtype: Any = None,
    panel: int | None = None,
) -> Matrix:
    """`epilogue(alpha * a @ b + beta * c)` by SUMMA, for `a` and `b` on one grid.

    The result is cut as the rows of `a` and the columns of `b` are. `c` may be a Matrix that is cut likewise. Each axis
    of another array, in `c` or the epilogue, is the whole result's, this rank's part of it, or of length 1. At most
    `panel` columns of `a` and rows of `b` travel at a time.
    """
    return _product(Summa, a, b, c, alpha, beta, epilogue, out_dtype, panel)


def all_gather_matmul(
    a: Matrix,
    b: Matrix,
    c: Any = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    epilogue: Any = (),
    out_dtype: Any = None,
    panel: int | None = None,
) -> Matrix:
    """As `matmul`, for `a` split by rows and `b` by columns. The result is split as `b` is.

    Every rank gets all of `a`, at most `panel` rows at a time.
    """
    return _product(AllGather, a, b, c, alpha, beta, epilogue, out_dtype, panel)


def matmul_reduce_scatter(
    a: Matrix,
    b: Matrix,
    c: Any = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    epilogue: Any = (),
    out_dtype: Any = None,
    panel: int | None = None,
) -> Matrix:
    """As `matmul`, for `a` split by columns and `b` by rows, at the same places. The result is split evenly by rows.

    The sums go round the ranks in a fixed order, half of `panel` rows at a time.
    """
    return _product(ReduceScatter, a, b, c, alpha, beta, epilogue, out_dtype, panel)
