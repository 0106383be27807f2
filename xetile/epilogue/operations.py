"""The operations that users chain. Each checks its arguments now, and their shapes when it meets a product."""

import functools
import numbers
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from xetile import tile
from xetile.base import dtypes
from xetile.base.arrays import adopters, dtype_of
from xetile.base.dtypes import BYTES
from xetile.epilogue import complex_math, formulas, scaling, tracing
from xetile.epilogue.complex_ufuncs import evaluate
from xetile.epilogue.operation import ComplexNumber, Formula, Operand, Operation, Position
from xetile.layout.views import TensorView
from xetile.tile.surfaces.mapped import Mapped

_DEFAULT_SEED = 67280421310721  # XeTLA's
_MULTIPLY = Formula("multiply", lambda x, y: x * y, exact=True, complex_form=functools.partial(evaluate, "multiply"))
_SCALE_OFFSET = Formula(
    "scale, offset",
    lambda x, scale, offset: x * scale + offset,
    exact=True,
    complex_form=lambda z, scale, offset: evaluate("add", evaluate("multiply", z, scale), offset),
)
_COMPLEX_SILU = complex_math.FUNCTIONS["swish"]
_SURFACES = tile.Descriptor, Mapped
_GELUS = {"tanh": (formulas.gelu, formulas.gelu_slope), "none": (formulas.exact_gelu, formulas.exact_gelu_slope)}
_PLAIN_GELUS = {form: Operation("gelu", Formula(f"gelu {form}", x)) for form, (x, _) in _GELUS.items()}


def _array(label: str, argument: str, x: Any, by: str = "column", written: bool = False) -> Operand:
    if not isinstance(by, str) or by not in ("column", "row"):
        raise ValueError(f"ep.{label}: by is {by!r}; use 'column' or 'row'")
    if isinstance(x, _SURFACES):
        return Operand(argument, x, by == "row", written, x.dtype)
    if (torch := sys.modules.get("torch")) and torch.compiler.is_dynamo_compiling() and isinstance(x, torch.Tensor):
        return Operand(argument, x, by == "row", written)  # Adopting it would break the graph.
    array = x.buffer if type(x) is TensorView else x
    try:  # A distributed matrix has its array as `local`.
        dtype = dtype_of(array if type(array) in adopters else getattr(array, "local", array), argument)
    except TypeError as error:
        raise TypeError(f"ep.{label}: {error}") from None
    return Operand(argument, x, by == "row", written, dtype)


def _value(label: str, argument: str, x: Any, by: str = "column") -> Any:
    """A number or an array."""
    if type(x) in adopters:
        return _array(label, argument, x, by)
    if isinstance(x, tile.Scalar):
        return x
    if isinstance(x, tracing.NUMBERS) and by in ("column", "row"):
        if isinstance(x, int) and x.bit_length() > 1023:
            raise ValueError(f"ep.{label}: {argument} is too large for any floating-point type; use a smaller number")
        return int(x) if isinstance(x, int | np.integer) and abs(int(x)) < 2**63 else float(x)
    if isinstance(x, complex | np.complexfloating) and by in ("column", "row"):
        return ComplexNumber(argument, complex(x))
    return _array(label, argument, x, by)


def _dropout(name: str, function: Callable[..., Any]) -> Formula:
    """Both parts of a complex element go or stay together."""
    return Formula(name, function, complex_form=lambda z, *rest: tuple(function(part, *rest) for part in z))


def _mask(argument: str, x: Any, written: bool = False) -> Operand:
    mask = _array("dropout", argument, x, written=written)
    if mask.dtype.kind == "c":
        raise TypeError(f"ep.dropout: {argument} is {mask.dtype}; pass an array of booleans or real numbers")
    return mask


def _gelu_form(label: str, approximate: Any) -> tuple[Callable[..., Any], Callable[..., Any]]:
    if not isinstance(approximate, str) or approximate not in _GELUS:
        raise ValueError(f"ep.{label}: approximate is {approximate!r}; use 'tanh', or 'none' for the exact form")
    return _GELUS[approximate]


def bias(vector: Any, *, by: str = "column") -> Operation:
    """`x + vector`, with an element for each column, or for each row."""
    return Operation("bias", scaling.ADD, (_value("bias", "vector", vector, by),))


def scale(factor: Any, offset: Any = None, *, by: str = "column") -> Operation:
    """`x * factor + offset`. Each is a number, or a vector by column or by row."""
    if offset is None:
        return Operation("scale", _MULTIPLY, (_value("scale", "factor", factor, by),))
    return Operation(
        "scale", _SCALE_OFFSET, (_value("scale", "factor", factor, by), _value("scale", "offset", offset, by))
    )


def residual(other: Any) -> Operation:
    """`x + other`. It may be the `out` of the same call."""
    return Operation("residual", scaling.ADD, (_value("residual", "other", other),))


def multiply(other: Any) -> Operation:
    """`x * other`."""
    return Operation("multiply", _MULTIPLY, (_value("multiply", "other", other),))


def minimum(other: Any) -> Operation:
    """The lesser of `x` and `other`; NaN if either is."""
    return Operation(
        "minimum", Formula("minimum", tile.minimum, exact=True, ordered=True), (_value("minimum", "other", other),)
    )


def maximum(other: Any) -> Operation:
    """The greater of `x` and `other`; NaN if either is."""
    return Operation(
        "maximum", Formula("maximum", tile.maximum, exact=True, ordered=True), (_value("maximum", "other", other),)
    )


@functools.cache
def relu() -> Operation:
    """0 where `x` is at most 0, else `x`. NaN passes."""
    return Operation("relu", Formula("relu", lambda x: tile.where(x <= 0, 0, x), exact=True, ordered=True))


@functools.cache
def tanh() -> Operation:
    """The hyperbolic tangent of `x`."""
    return Operation("tanh", Formula("tanh", tile.tanh, complex_form=complex_math.FUNCTIONS["tanh"]))


@functools.cache
def sigmoid() -> Operation:
    """`1 / (1 + exp(-x))`."""
    return Operation("sigmoid", Formula("sigmoid", formulas.sigmoid, complex_form=complex_math.FUNCTIONS["sigmoid"]))


@functools.cache
def silu() -> Operation:
    """`x * sigmoid(x)`."""
    return Operation("silu", Formula("silu", formulas.silu, complex_form=_COMPLEX_SILU))


def gated_silu(up: Any) -> Operation:
    """`silu(x) * up`, where the product is the gate of a SwiGLU layer."""
    formula = Formula(
        "gated silu",
        lambda x, y: formulas.silu(x) * y,
        complex_form=lambda z, w: evaluate("multiply", _COMPLEX_SILU(z), w),
    )
    return Operation("gated_silu", formula, (_array("gated_silu", "up", up),))


def gelu(approximate: str = "tanh", *, derivative: Any = None) -> Operation:
    """GELU in XeTLA's tanh form, or exact with `approximate="none"`. It stores its slope at `x` to `derivative`."""
    function, slope = _gelu_form("gelu", approximate)
    if derivative is None:
        return _PLAIN_GELUS[approximate]

    def both(x: tile.Tile, store: formulas.Store) -> Any:
        store(slope(x))
        return function(x)

    out = _array("gelu", "derivative", derivative, written=True)
    if not dtypes.is_float(out.dtype):
        raise TypeError(f"ep.gelu: derivative is {out.dtype}; pass an array of floats")
    return Operation("gelu", Formula(f"gelu {approximate} and its slope", both), (out,))


def gelu_backward(inputs: Any, approximate: str = "tanh") -> Operation:
    """`x` times GELU's slope at `inputs`, which the forward pass had."""
    slope = _gelu_form("gelu_backward", approximate)[1]
    formula = Formula(f"gelu {approximate} backward", lambda x, y: x * slope(y.astype(x.dtype)))
    return Operation("gelu_backward", formula, (_array("gelu_backward", "inputs", inputs),))


def dropout(probability: float, *, mask: Any = None, seed: int | None = None, mask_out: Any = None) -> Operation:
    """Zeroes elements, and scales the rest by `1 / (1 - probability)`.

    With `mask`, it drops where that is above 0. Otherwise element i of the result, in C order, is dropped if word i of
    Philox 4x32-7 under `seed` is below `int(probability * 2**32)`, whatever the tiles and the device. `mask_out` gets 1
    there, and 0 elsewhere.
    """
    if not isinstance(probability, numbers.Real) or not 0 <= float(probability) < 1:
        raise ValueError(f"ep.dropout: probability is {probability!r}; use a number from 0 up to, but not, 1")
    factor = 1 / (1 - float(probability))
    if mask is not None:
        if seed is not None or mask_out is not None:
            raise ValueError("ep.dropout: a given mask needs no seed and no mask_out; pass either mask or those")
        given = _mask("mask", mask), factor, float(probability)
        return Operation("dropout", _dropout("masked dropout", formulas.masked_dropout), given)
    seed = _DEFAULT_SEED if seed is None else seed
    if not isinstance(seed, tile.Scalar) and not (isinstance(seed, int | np.integer) and 0 <= int(seed) < 2**64):
        raise ValueError(f"ep.dropout: seed is {seed!r}; use an integer from 0 to 2**64 - 1")
    stored = () if mask_out is None else (_mask("mask_out", mask_out, written=True),)
    key = seed.astype(dtypes.uint64) if isinstance(seed, tile.Scalar) else np.uint64(seed)
    arguments = Position(), key, np.uint64(float(probability) * 2**32), factor, *stored
    return Operation("dropout", _dropout("seeded dropout", formulas.seeded_dropout), arguments)


def requantize(dtype: Any = "int8", scale: Any = 1.0, zero_point: Any = 0, *, by: str = "column") -> Operation:
    """`round(x * scale) + zero_point`, halves to even, saturated to int8 or uint8. Last, it sets the type."""
    if (kind := dtypes.as_dtype(dtype, "ep.requantize: dtype")) not in BYTES:
        raise TypeError(f"ep.requantize: dtype is {kind}; use int8 or uint8")
    given = _value("requantize", "scale", scale, by), _value("requantize", "zero_point", zero_point, by)
    limits = float(np.iinfo(kind).min), float(np.iinfo(kind).max)
    return Operation("requantize", Formula("requantize", formulas.requantize), (*given, *limits), kind)


def apply(function: Callable[..., Any], *operands: Any) -> Operation:
    """`function(x, *operands)` for each element, in floats. An operand is a number or an array that broadcasts.

    The function is called here, on symbols, and may use Python's and NumPy's element-wise arithmetic.
    """
    if not callable(function):
        raise TypeError(f"ep.apply: function is a {type(function).__name__}; pass one such as `lambda x: 2 * x`")
    given = [_value("apply", f"operands[{place}]", x) for place, x in enumerate(operands)]
    return Operation("apply", *tracing.trace(function, given))
