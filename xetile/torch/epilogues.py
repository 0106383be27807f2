"""A product with built-in epilogues as PyTorch's operator.

The forward pass is the usual fused launch, which also stores the input of each step whose gradient needs it.
"""

import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xetile import epilogue as ep
from xetile import tile
from xetile.epilogue import formulas
from xetile.epilogue.operation import Formula, Operand, Operation, Position
from xetile.linalg.gemm import gemm
from xetile.linalg.grouped import grouped_gemm
from xetile.nn.gradients import elementwise
from xetile.torch import operators
from xetile.torch.library import Rules, define, refuse
from xetile.torch.operators import our_type

MOST = 8  # arrays in a chain
Slope = Callable[..., Any] | None  # of the slope, the step's input and its arguments; None where it is the slope itself


def _silu_slope(x: Any) -> Any:
    return formulas.sigmoid(x) + formulas.silu(x) * formulas.sigmoid(-formulas.finite_below(x))


def _if_less(slope: Any, x: Any, y: Any) -> Any:
    """As in PyTorch, equal ones share it."""
    return tile.where(x > y, 0, tile.where(x == y, slope / 2, slope))


def _like_forward(operation: Operation) -> tuple[Operation, tuple[Slope, ...]]:
    return operation, (lambda slope, x, *rest: operation.formula.apply(slope, *rest),)


_STEPS: list[tuple[Operation, tuple[Slope, ...]]] = [  # with the slopes by the input, and by each argument
    (ep.bias(0), (None, None)),
    (ep.scale(0), (lambda g, x, y: g * y, lambda g, x, y: g * x)),
    (ep.scale(0, 0), (lambda g, x, y, z: g * y, lambda g, x, y, z: g * x, None)),
    (ep.minimum(0), (_if_less, lambda g, x, y: _if_less(g, y, x))),
    (ep.maximum(0), (lambda g, x, y: _if_less(g, y, x), _if_less)),
    (ep.relu(), (lambda g, x: tile.where(x <= 0, 0, g),)),
    (ep.tanh(), (lambda g, x: 4 * g * formulas.sigmoid(2 * x) * formulas.sigmoid(-2 * x),)),
    (ep.sigmoid(), (lambda g, x: g * formulas.sigmoid(x) * formulas.sigmoid(-x),)),
    (ep.silu(), (lambda g, x: g * _silu_slope(x),)),
    (ep.gated_silu(np.zeros(1)), (lambda g, x, y: g * y * _silu_slope(x), lambda g, x, y: g * formulas.silu(x))),
    (ep.gelu(), (lambda g, x: g * formulas.gelu_slope(x),)),
    (ep.gelu("none"), (lambda g, x: g * formulas.exact_gelu_slope(x),)),
    _like_forward(ep.dropout(0)),
    _like_forward(ep.dropout(0, mask=np.zeros(1))),
]
_FORMULAS = {operation.formula.name: operation.formula for operation, _ in _STEPS}
_SLOPES = {operation.formula.name: slopes for operation, slopes in _STEPS}
_LINEAR = "multiply", "scale, offset", "seeded dropout", "masked dropout"  # in their input
_KEEP = Formula("keep", lambda x, store: (store(x), x)[1])


def _needs_input(name: str, is_learnt: bool) -> bool:
    """For the gradients of a step, whose arrays may be learnt too."""
    return name != "add" and (is_learnt or name not in _LINEAR)


def described(chain: Sequence[Any]) -> tuple[str, list[Tensor]] | None:
    """As JSON and its arrays, if each step has a gradient. A step is its formula, whether it is kept, and arguments."""
    steps = []
    arrays: list[Tensor] = []
    for operation in chain:
        if not isinstance(operation, Operation) or (name := operation.formula.name) not in _SLOPES:
            return None
        arguments: list[tuple[str, float]] = []
        is_learnt = False
        for x in operation.arguments:
            if isinstance(x, Operand) and isinstance(x.array, Tensor) and not x.written:
                arguments.append(("array", len(arrays)))
                arrays.append(x.array.unsqueeze(-1) if x.by_row else x.array)
                is_learnt = is_learnt or x.array.requires_grad
            elif isinstance(x, Position):
                arguments.append(("position", 0))
            elif isinstance(x, int | float | np.uint64):
                arguments.append(("word", int(x)) if isinstance(x, np.uint64) else ("number", x))
            else:
                return None
        steps.append((name, torch.is_grad_enabled() and _needs_input(name, is_learnt), tuple(arguments)))
    return (_as_json(tuple(steps)), arrays) if len(arrays) <= MOST else None


@torch.compiler.assume_constant_result
def _as_json(steps: Any) -> str:
    return json.dumps(steps)


def _arguments(coded: Sequence[Any], arrays: Sequence[Any]) -> tuple[Any, ...]:
    def array(at: int) -> Operand:
        return Operand("an array", arrays[at])

    makers: dict[str, Any] = {"array": array, "position": lambda _: Position(), "word": np.uint64, "number": float}
    return tuple(makers[kind](value) for kind, value in coded)


def _shapes(
    a: Tensor, b: Tensor, c: Tensor | None, sizes: Tensor | None, alpha: float, beta: float, dtype: Any,
    precision: str | None, chain: str, *_: object,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The result, and the inputs that are kept."""
    y = operators.gemm_shape(a, b if sizes is None else b[0], c, alpha, beta, dtype, precision)
    return y, y.new_empty((sum(is_kept for _, is_kept, _ in json.loads(chain)), *y.shape))


def _fused(*arguments: Any) -> tuple[Tensor, Tensor]:
    (y, kept), epilogue = _shapes(*arguments), []
    a, b, c, sizes, alpha, beta, _, precision, chain, *arrays = arguments
    rooms = iter(kept)
    for name, is_kept, coded in json.loads(chain):
        if is_kept:
            room = Operand("its input", next(rooms), written=True)
            epilogue.append(Operation("keep", _KEEP, (room,)))
        epilogue.append(Operation(name, _FORMULAS[name], _arguments(coded, arrays)))
    if sizes is None:
        return gemm(a, b, c, alpha, beta, epilogue, y, precision=precision), kept
    return grouped_gemm(a, b, sizes, epilogue, y), kept


def _step_slope(slope: Tensor, x: Tensor | None, step: str, by: int, *arrays: Tensor | None) -> Tensor:
    name, _, coded = json.loads(step)
    function: Any = _SLOPES[name][by]
    formula = Formula(f"the slope of {name} by {by}", lambda g, x, *rest: function(g, x.astype(g.dtype), *rest))
    given = 0.0 if x is None else _arguments([("array", 0)], [x])[0]
    operation = Operation(name, formula, (given, *_arguments(coded, arrays)))
    return elementwise(slope, operation, our_type(slope.dtype, "the slope"))


def _rows_of(x: Tensor | None, groups: Tensor, count: int) -> Tensor | None:
    """An array that has an axis of groups, with each row's own group's elements."""
    if x is None or x.ndim < 3:
        return x
    return x.expand(count, len(groups), -1)[groups.clamp(max=count - 1), torch.arange(len(groups), device=x.device)]


def _by_groups(slope: Tensor, x: Tensor, groups: Tensor, sizes: Tensor) -> Tensor:
    """From the slope by each row to that by an array of a grouped product. Rows past the last group have none."""
    if x.ndim == 3 and x.shape[1] == 1:
        return operators.group_products(slope.new_ones(len(slope), 1), slope, sizes)
    count = len(sizes)
    is_own = groups == torch.arange(count, device=x.device)[:, None] if x.ndim == 3 else groups < count
    return torch.where(is_own.unsqueeze(-1), slope, 0)


class _Rules(Rules):
    keeps = slice(1, None)

    @staticmethod
    def derivatives(ctx: Any, slope: Tensor, needed: Sequence[bool]) -> Sequence[Tensor | None]:
        (a, b, c, sizes), (*given, kept) = ctx.saved_tensors[:4], ctx.saved_tensors[9:]
        (alpha, beta, _, precision, chain), inputs = ctx.options[4:9], list(kept.unbind())
        arrays, by_arrays = given, list[Tensor | None]([None] * MOST)
        if sizes is not None:
            rows = torch.arange(len(a), device=a.device)
            groups = torch.searchsorted(sizes.clamp(min=0).cumsum(0), rows, right=True)
            arrays = [_rows_of(x, groups, len(sizes)) for x in given]
        for step in reversed(json.loads(chain)):
            name, is_kept, coded = step
            x = inputs.pop() if is_kept else None
            if x is None and _needs_input(name, any(kind == "array" and needed[9 + at] for kind, at in coded)):
                what = "a product with an epilogue that was traced without gradients"
                return [
                    refuse(slope, y, what) if need else None for y, need in zip(ctx.saved_tensors, needed, strict=False)
                ]
            for by, (kind, at) in reversed([*enumerate([("input", 0), *coded])]):
                if kind == "input" or (kind == "array" and needed[9 + at] and by < len(_SLOPES[name])):
                    found = slope if _SLOPES[name][by] is None else step_slope(slope, x, json.dumps(step), by, *arrays)
                    if kind == "input":
                        slope = found
                    else:
                        by_arrays[at] = found if sizes is None else _by_groups(found, given[at], groups, sizes)
        slope = slope.to(operators.product_type(a, b, None))
        if sizes is None:
            by_operands = operators.gemm_slopes(slope, (a, b, c), needed, alpha, beta, precision)
        else:
            by_operands = [*operators.grouped_slopes(slope, a, b, sizes, needed), None]
        return [*by_operands, *[None] * 6, *by_arrays]


_ARRAYS = ", ".join(f"Tensor? x{at}=None" for at in range(MOST))
fused = define(
    "fused(Tensor a, Tensor b, Tensor? c, Tensor? group_sizes, float alpha, float beta, ScalarType? out_dtype, "
    f"str? precision, str chain, {_ARRAYS}) -> (Tensor, Tensor)",
    _fused,
    _shapes,
    _Rules,
)
step_slope = define(
    f"step_slope(Tensor slope, Tensor? x, str step, int by, {_ARRAYS}) -> Tensor",
    _step_slope,
    lambda slope, *_: slope.new_empty(slope.shape),
)
