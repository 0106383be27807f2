"""GEMM with softmax, and the MLP. Each is one launch where a work-group's tiles can hold whole rows."""

import functools
import math
from collections.abc import Callable
from typing import Any

from xetile import epilogue as ep
from xetile import tile
from xetile.base.dtypes import DType
from xetile.core import Tensor, cdiv
from xetile.core.public import planned
from xetile.epilogue import formulas
from xetile.kernels import fused
from xetile.kernels.rows import Tiling
from xetile.kernels.softmax import Forward, Rescaled, Scaled
from xetile.kernels.sums import sum_type
from xetile.linalg.gemm import describe, gemm
from xetile.linalg.grouped import gated, group_table, multiply_groups
from xetile.linalg.steps import operations
from xetile.linalg.weights.classes import QuantizedWeights, Weights
from xetile.nn import rows
from xetile.nn.arrays import Arrays, as_rows, common_type, is_scaled_first, real

_REPEATED = 256  # of K, up to which a product is worked out twice
_LONGEST_HIDDEN = 4096  # that one running sum adds up
_ACTIVATIONS: dict[str, tuple[Callable[[], ep.Operation], Callable[[Any], Any]]] = {
    "relu": (ep.relu, lambda x: tile.where(x <= 0, 0, x)),
    "gelu": (ep.gelu, formulas.gelu),
    "silu": (ep.silu, formulas.silu),
}


def _are_fast(arrays: Arrays, dtype: DType, *operands: Tensor) -> bool:
    """Whether a product would take them as they are, with no copy."""
    target = arrays.target
    if not all(x.size and x.dtype == dtype for x in operands):
        return False
    return not (target.habits.repacks and any(target.wants_copy(x.view(""), "a") for x in operands))


def _softmax_in_tiles(arrays: Arrays, layer: Scaled, b: Tensor, sizes: tuple[int, int, int]) -> None:
    (*batch, m, n), shape = layer.out.shape, sizes[:2]
    rescaling = arrays.target.row_tiling(m * cdiv(n, shape[1]), shape[1], b.dtype, False, 1, arrays.cores)
    plan = rows.Plan(arrays, layer.out, 1, tiling=rescaling)
    notes, tiling = plan.notes(layer, n) if n > shape[1] else None, Tiling(shape, runs_down=n > m)
    grid = tiling.grid(math.prod(batch), cdiv(m, shape[0]), cdiv(n, shape[1]))
    is_repeated = notes is not None and plan.tiling.most_parts == 1 and b.shape[-2] <= _REPEATED
    fused.product_softmax[grid](layer, b, notes, not is_repeated, sizes[2], tiling)
    if is_repeated:
        fused.product_again[grid](layer, b, plan.summarise(layer, notes), sizes[2], tiling)
    elif notes is not None:
        rescaled = Rescaled(layer.out, layer.out, layer.scale, layer.is_scaled_first, notes[0])
        plan.finish(rescaled, plan.summarise(layer, notes))


@planned
def gemm_softmax(a: Any, b: Any, *, scale: float = 1.0, out: Any = None) -> Any:
    """The softmax of each row of `scale * a @ b`. Both are matrices, or equal batches of them."""
    arrays, scale = Arrays(a=a, b=b), real(scale, "scale")
    a, b = arrays.given
    *batch, m, k = arrays.expect("a", ("batch", "m", "k")[-max(2, min(3, a.ndim)) :])
    n = arrays.expect("b", (*batch, k, "n"))[-1]
    out, scaling = arrays.result((*batch, m, n), common_type(a, b), out), (scale, is_scaled_first(scale))
    sizes = arrays.target.softmax_product_tile(math.prod(batch) * m, n, k, out.dtype, arrays.cores)
    if sizes and _are_fast(arrays, out.dtype, a, b):
        _softmax_in_tiles(arrays, Scaled(a, out, *scaling), b, sizes)
    elif out.size:
        gemm(a, b, out=(logits := arrays.empty(out.shape, sum_type(out))))
        rows.run(arrays, Forward(as_rows(logits), as_rows(out), *scaling))
    return arrays.wrap(out)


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
    tiles = arrays.target.mlp_tile(count, x.shape[-1], outputs, dtype, arrays.cores) if plain else None
    if tiles and width <= _LONGEST_HIDDEN and _are_fast(arrays, dtype, as_rows(x), w1, w2):
        fused.mlp[cdiv(count, tiles[0])](as_rows(x), w1, b1, w2, b2, as_rows(out), _ACTIVATIONS[activation][1], tiles)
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
