"""The operators of tensor plans, over tiles. A complex tile has real and imaginary parts in alternate columns."""

import math
import operator
from collections.abc import Callable
from enum import IntEnum
from typing import Any

from xetile import tile
from xetile.base.dtypes import DType
from xetile.epilogue import complex_math, formulas
from xetile.epilogue.scaling import times
from xetile.group.complex import from_parts, is_imaginary, parts
from xetile.hardware.enums import reduce_op
from xetile.tile import Shape, Tile, shaping


class Operator(IntEnum):
    """ADD, MUL, MAX and MIN are binary, and the others unary."""

    IDENTITY = 1
    SQRT = 2
    ADD = 3
    MUL = 5
    MAX = 6
    MIN = 7
    RELU = 8
    CONJ = 9
    RCP = 10
    SIGMOID = 11
    TANH = 12
    EXP = 22
    LOG = 23
    ABS = 24
    NEG = 25
    SIN = 26
    COS = 27
    TAN = 28
    SINH = 29
    COSH = 30
    ASIN = 31
    ACOS = 32
    ATAN = 33
    ASINH = 34
    ACOSH = 35
    ATANH = 36
    CEIL = 37
    FLOOR = 38
    MISH = 39
    SWISH = 40
    SOFT_PLUS = 41
    SOFT_SIGN = 42


def _soft_plus(x: Tile) -> Any:
    return tile.maximum(x, 0) + tile.log1p(tile.exp(-abs(x)))


_SAME_NAME = "sqrt tanh exp log sin cos tan sinh cosh asin acos atan asinh acosh atanh ceil floor"
_REAL: dict[str, Callable[..., Any]] = {
    **{name: getattr(tile, name) for name in _SAME_NAME.split()},
    "conj": operator.pos,
    "neg": operator.neg,
    "abs": abs,
    "rcp": lambda x: 1 / x,
    "relu": lambda x: tile.where(x <= 0, 0, x),
    "sigmoid": formulas.sigmoid,
    "swish": formulas.silu,
    "soft_plus": _soft_plus,
    "mish": lambda x: formulas.finite_below(x) * tile.tanh(_soft_plus(x)),
    "soft_sign": lambda x: tile.where(abs(x) == math.inf, tile.copysign(1.0, x), x / (1 + abs(x))),
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "max": tile.maximum,
    "min": tile.minimum,
}
REAL_ONLY = Operator.CEIL, Operator.FLOOR
_REDUCTIONS = {
    Operator.ADD: reduce_op.sum,
    Operator.MUL: reduce_op.prod,
    Operator.MAX: reduce_op.max,
    Operator.MIN: reduce_op.min,
}


def apply(op: Operator, is_complex: bool, x: Tile, *more: Tile) -> Tile:
    result: Tile = x
    if op is Operator.IDENTITY:
        return result
    if not is_complex or op in (Operator.ADD, Operator.NEG):
        result = _REAL[op.name.lower()](x, *more)
    elif op is Operator.MUL:
        result = times(more[0], *parts(x))
    else:
        result = from_parts(x, *complex_math.FUNCTIONS[op.name.lower()](*map(parts, (x, *more))))
    return result


def identity(op: Operator, is_complex: bool, shape: Shape, dtype: DType) -> Tile:
    """What a reduction starts from."""
    start = tile.full(shape, shaping.identity(_REDUCTIONS[op], dtype), dtype)
    result: Tile = tile.where(is_imaginary(shape), 0, start) if is_complex and op is Operator.MUL else start
    return result
