"""Each operation of an epilogue, as other libraries spell it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import xetile as xt
from xetile.cli.bench.work import Array, Formula


class Step(NamedTuple):
    formula: Formula
    in_torch: Formula | None = None
    operand: str = ""  # It takes a "row" or a "matrix", or nothing.
    ours: Formula | None = None  # It makes the operation, if the name and the operand are not enough.


def _cubic(x: Array) -> Array:
    return 0.7978845608028654 * (x + 0.044715 * x * x * x)


def _gelu_backward(xp: Array, x: Array, inputs: Array) -> Array:
    tanh = xp.tanh(_cubic(inputs))
    slope = 0.7978845608028654 * (1 + 3 * 0.044715 * inputs * inputs)
    return x * 0.5 * (1 + tanh + inputs * (1 - tanh * tanh) * slope)


def _own(x: Array, y: Array) -> Array:
    return x + y * (x - y)


STEPS: dict[str, Step] = {
    "bias": Step(lambda xp, x, y: x + y, operand="row"),
    "scale": Step(lambda xp, x, y: x * y, operand="row"),
    "residual": Step(lambda xp, x, y: x + y, operand="matrix"),
    "multiply": Step(lambda xp, x, y: x * y, operand="matrix"),
    "maximum": Step(lambda xp, x, y: xp.maximum(x, y), operand="matrix"),
    "minimum": Step(lambda xp, x, y: xp.minimum(x, y), operand="matrix"),
    "relu": Step(lambda xp, x: xp.maximum(x, 0), lambda xp, x: x.relu()),
    "tanh": Step(lambda xp, x: xp.tanh(x)),
    "sigmoid": Step(lambda xp, x: 0.5 + 0.5 * xp.tanh(0.5 * x), lambda xp, x: x.sigmoid()),
    "silu": Step(lambda xp, x: x * STEPS["sigmoid"].formula(xp, x), lambda xp, x: xp.nn.functional.silu(x)),
    "gelu": Step(
        lambda xp, x: 0.5 * x * (1 + xp.tanh(_cubic(x))), lambda xp, x: xp.nn.functional.gelu(x, approximate="tanh")
    ),
    "gated_silu": Step(
        lambda xp, x, y: STEPS["silu"].formula(xp, x) * y, lambda xp, x, y: xp.nn.functional.silu(x) * y, "matrix"
    ),
    "gelu_backward": Step(
        _gelu_backward, lambda xp, x, y: xp.ops.aten.gelu_backward(x, y, approximate="tanh"), "matrix"
    ),
    "dropout": Step(
        lambda xp, x, y: xp.where(y > 0, 0, x / 0.5), operand="matrix", ours=lambda y: xt.epilogue.dropout(0.5, mask=y)
    ),
    "requantize": Step(
        lambda xp, x: xp.clip(xp.rint(x * 64), -128, 127).astype("int8"),
        lambda xp, x: (x * 64).round().clamp(-128, 127).to(xp.int8),
        ours=lambda: xt.epilogue.requantize("int8", 64.0),
    ),
    "apply": Step(lambda xp, x, y: _own(x, y), operand="matrix", ours=lambda y: xt.epilogue.apply(_own, y)),
}


def chain(names: Sequence[str]) -> Callable[..., list[object]]:
    """A function from the steps' operands to our epilogue. Users make theirs in each call, so that is timed."""
    makers = [(STEPS[name].ours or getattr(xt.epilogue, name), STEPS[name].operand) for name in names]

    def epilogue(*operands: Array) -> list[object]:
        left = iter(operands)
        return [make(next(left)) if operand else make() for make, operand in makers]

    return epilogue


def followed(product: Formula, count: int, names: Sequence[str], in_torch: bool = False) -> Formula:
    """`product` of the first `count` arrays, and then the steps, which take the other arrays."""
    steps = [((in_torch and STEPS[name].in_torch) or STEPS[name].formula, STEPS[name].operand) for name in names]

    def formula(xp: Array, *arrays: Array) -> Array:
        x, left = product(xp, *arrays[:count]), iter(arrays[count:])
        for step, operand in steps:
            x = step(xp, x, next(left)) if operand else step(xp, x)
        return x

    return formula if steps else product
