"""Products that a work-group finishes while their rows are still in its cache: GEMM with softmax, and the MLP."""

import functools
import math
from collections.abc import Callable
from typing import Any

from xetile import epilogue as ep
from xetile import group, tile
from xetile.core.public import planned
from xetile.epilogue import formulas
from xetile.group.scores import sum_type
from xetile.linalg.gemm import describe, gemm
from xetile.linalg.grouped import gated, group_table, multiply_groups
from xetile.linalg.steps import operations
from xetile.linalg.weights.classes import QuantizedWeights, Weights
from xetile.nn import rows
from xetile.nn.arrays import Arrays, as_rows, common_type, real
from xetile.nn.softmax import softmax_rows
from xetile.tile import Index, Tile

_ACTIVATIONS: dict[str, tuple[Callable[[], ep.Operation], Callable[[Any], Any]]] = {
    "relu": (ep.relu, lambda x: tile.where(x <= 0, 0, x)),
    "gelu": (ep.gelu, formulas.gelu),
    "silu": (ep.silu, formulas.silu),
}


_CACHED_WEIGHTS = 2 << 20  # bytes


def _meet() -> None:
    """After this, the sub-groups see one another's stores to global memory."""
    tile.fence(scope="group")
    tile.barrier()


@tile.kernel
def _gemm_softmax(a: Any, b: Any, out: Any, scratch: Any, scale: float, flipped: bool, walk: rows.Walk) -> None:
    logits, height = scratch[tile.group_id()], scratch.shape[1]
    blocks = tile.cdiv(out.rows, height)
    for task in range(tile.group_id(), out.shape[0] * blocks, tile.num_groups()):
        batch, top = task // blocks, task % blocks * height
        group.gemm(a[batch].advance(top, 0), b[batch], logits)
        _meet()
        result, step = out[batch].advance(top, 0), walk.shape[0]
        for row in range(tile.sub_group_id() * step, min(height, out.rows - top), tile.num_sub_groups() * step):
            softmax_rows(logits, result, rows.Rows(row, logits.cols, walk), scale, flipped)
        _meet()


@planned
def gemm_softmax(a: Any, b: Any, *, scale: float = 1.0, out: Any = None) -> Any:
    """The softmax of each row of `scale * a @ b`, in one launch. Both are matrices, or equal batches of them."""
    arrays, scale = Arrays(a=a, b=b), real(scale, "scale")
    a, b = arrays.given
    *batch, m, k = arrays.expect("a", ("batch", "m", "k")[-max(2, min(3, a.ndim)) :])
    n = arrays.expect("b", (*batch, k, "n"))[-1]
    out, dtype = arrays.result((*batch, m, n), common_type(a, b), out), sum_type(a, b)
    if out.size:
        groups, height, team = arrays.target.fused_team(m, n * dtype.itemsize, arrays.cores)
        scratch, walk = arrays.empty((groups, height, n), dtype), rows.plan(as_rows(out), arrays.target)[2]
        _gemm_softmax[groups](
            *(x if batch else x[None] for x in (a, b, out)), scratch, scale, scale < 0, walk, sub_groups=team
        )
    return arrays.wrap(out)


def _biased(x: Tile, bias: Any, col: Index) -> Any:
    return x if bias is None else x + tile.load(bias, 0, col, (1, x.shape[1]))


@tile.kernel
def _mlp(
    x: Any, w1: Any, b1: Any, w2: Any, b2: Any, out: Any, scratch: Any, activation: str, fixed: tile.Constant
) -> None:
    """A `fixed` number of rows at a time lets Xe store with block messages."""
    hidden, height, activate = scratch[tile.group_id()], fixed or scratch.shape[1], _ACTIVATIONS[activation][1]
    for top in range(tile.group_id() * height, x.rows, tile.num_groups() * height):
        shape = fixed or min(height, x.rows - top), None
        group.gemm(x.advance(top, 0), w1, hidden, 0, 0, shape, lambda y, _, col: activate(_biased(y, b1, col)))
        _meet()
        group.gemm(hidden, w2, out.advance(top, 0), 0, 0, shape, lambda y, _, col: _biased(y, b2, col))
        _meet()


def _checked_shapes(arrays: Arrays, x: Any, groups: tuple[int, ...]) -> tuple[int, int]:
    """The columns of the hidden layer and of the result."""
    if not x.ndim:
        raise ValueError("x is 0-dimensional; give it at least one axis")
    width = arrays.expect("w1", (*groups, x.shape[-1], "hidden"))[-1]
    outputs = arrays.expect("w2", (*groups, width, "outputs"))[-1]
    for name, shape in ("b1", (width,)), ("b2", (outputs,)), ("w3", (x.shape[-1], width)), ("b3", (width,)):
        arrays.expect(name, groups + shape, optional=True)
    return width, outputs


@planned
def mlp(
    x: Any,
    w1: Any,
    w2: Any,
    b1: Any = None,
    b2: Any = None,
    *,
    activation: str = "relu",
    w3: Any = None,
    b3: Any = None,
    group_sizes: Any = None,
    epilogue: Any = (),
    out: Any = None,
) -> Any:
    """`epilogue(activation(x @ w1 + b1) @ w2 + b2)`, with "relu", "gelu" or "silu".

    With `w3` it is gated: the hidden layer is `activation(x @ w1 + b1) * (x @ w3 + b3)`, and one launch makes it. The
    weights may be packed or quantised. With `group_sizes`, weights and biases have a first axis of experts, which share
    out the rows as in `xt.grouped_gemm`. The hidden layer has the result's type.
    """
    given = {"x": x, "w1": w1, "w2": w2, "b1": b1, "b2": b2, "w3": w3, "b3": b3}
    packed = {name: w for name, w in given.items() if name[0] == "w" and isinstance(w, Weights)}
    arrays = Arrays(**given | {name: w._outline() for name, w in packed.items()})
    given = dict(zip(given, arrays.given, strict=True))
    x, w1, w2, b1, b2, w3, b3 = (given | packed).values()
    if not isinstance(activation, str) or activation not in _ACTIVATIONS:
        raise ValueError(f"activation is {activation!r}; use one of {', '.join(_ACTIVATIONS)}")
    if b3 is not None and w3 is None:
        raise ValueError("b3 is given without w3; pass both for a gated layer, or neither")
    sizes = None if group_sizes is None else arrays.add("group_sizes", group_table(x, group_sizes))
    width, outputs = _checked_shapes(arrays, x, arrays.expect("group_sizes", ("experts",), optional=True))
    typed = (given[name] for name in ("w1", "w2", "w3") if not isinstance(packed.get(name), QuantizedWeights))
    count, dtype, last = math.prod(x.shape[:-1]), common_type(x, x, *typed), operations(epilogue)
    if sizes is not None:
        arrays.expect("x", ("rows", x.shape[-1]))
        b1, b2, b3 = (None if bias is None else bias[:, None] for bias in (b1, b2, b3))
    out = arrays.result((*x.shape[:-1], outputs), dtype, out)
    plain = not (packed or last) and w3 is None and sizes is None and (x.ndim == 2 or x.is_row_major)
    enough = count >= arrays.cores * arrays.target.habits.fused_rows
    if plain and enough and w1.size and w2.size and w1.nbytes + w2.nbytes <= _CACHED_WEIGHTS:
        groups, height, team = arrays.target.fused_team(count, width * dtype.itemsize, arrays.cores)
        scratch, fixed = arrays.empty((groups, height, width), dtype), height if team > 1 else 0
        _mlp[groups](as_rows(x), w1, b1, w2, b2, as_rows(out), scratch, activation, fixed, sub_groups=team)
        return arrays.wrap(out)
    first, second = ([] if bias is None else [ep.bias(bias)] for bias in (b1, b2))
    product: Callable[..., Any] = gemm if sizes is None else functools.partial(multiply_groups, table=sizes)
    hidden, first = arrays.empty((*x.shape[:-1], width), dtype), [*first, _ACTIVATIONS[activation][0]()]
    if last:  # its mistakes are found before anything is launched
        describe(hidden, w2, None, 1, 1, [*second, *last], out, None, None, None, sizes)
    if w3 is None:
        product(x, w1, epilogue=first, out=hidden)
    else:
        gated(as_rows(x), w1, w3, b3, first, as_rows(hidden), sizes)
    product(hidden, w2, epilogue=[*second, *last], out=out)
    return arrays.wrap(out)
