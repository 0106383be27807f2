"""Scalars and tiles, and the element-wise arithmetic that they share.

Both are immutable. A tile is a grid of registers, each a part of one row. It holds a recipe for each register, not the
register, so an expression over tiles is emitted register by register and keeps few temporaries alive.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from xetile.hardware import dtypes
from xetile.hardware.dtypes import DType
from xetile.tile.context import emitter

if TYPE_CHECKING:
    from xetile.tile.memory import Window

Shape = tuple[int, int]
Register = Any  # what the lowering makes of one register or scalar
Index = Any  # a Python int, or an integer Scalar

_COMPARISONS = {"<", "<=", ">", ">=", "==", "!="}
_BITWISE = {"and", "or", "xor", "not"}
_INTEGER_ONLY = _BITWISE | {"shl", "shr", "floordiv", "mod"}
_FLOAT_ONLY = {"div", "exp", "log", "tanh", "erf", "sqrt", "rint", "pow"}


def _operator(name: str, reflected: bool = False) -> Callable[[Any, Any], Any]:
    return lambda x, y: elementwise(name, y, x) if reflected else elementwise(name, x, y)


class Value:
    """Something that is known only when the kernel runs."""

    dtype: DType
    __array_ufunc__ = None

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", True)
    __and__, __rand__ = _operator("and"), _operator("and", True)
    __or__, __ror__ = _operator("or"), _operator("or", True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", True)
    __lshift__, __rlshift__ = _operator("shl"), _operator("shl", True)
    __rshift__, __rrshift__ = _operator("shr"), _operator("shr", True)
    __lt__, __le__, __gt__, __ge__ = _operator("<"), _operator("<="), _operator(">"), _operator(">=")
    __eq__, __ne__ = _operator("=="), _operator("!=")
    __hash__ = object.__hash__

    def __neg__(self) -> Any:
        return elementwise("neg", self)

    def __abs__(self) -> Any:
        return elementwise("abs", self)

    def __invert__(self) -> Any:
        return elementwise("not", self)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __bool__(self) -> bool:
        raise TypeError(
            "this value is known only at run time: use &, |, ~ or tile.where, "
            "or an `if` statement in a function marked @tile.function"
        )

    def astype(self, dtype: DType) -> Self:
        """Rounds floats to nearest even, truncates floats to integers, and wraps integers."""
        if dtype == self.dtype:
            return self
        result: Self = lift(lambda x: emitter().math.convert(x, self.dtype, dtype), dtype, self)
        return result

    def view(self, dtype: DType) -> Self:
        """The same bits as another type of the same size."""
        if dtype.itemsize != self.dtype.itemsize:
            raise TypeError(f"cannot view {self.dtype} as {dtype}, whose size differs; use astype")
        if dtype == self.dtype:
            return self
        result: Self = lift(lambda x: emitter().math.reinterpret(x, dtype), dtype, self)
        return result


class Scalar(Value):
    """One number, the same in every lane of a sub-group."""

    def __init__(self, dtype: DType, register: Register) -> None:
        self.dtype, self.register = dtype, register

    def __index__(self) -> int:
        raise TypeError("this value is known only at run time, and a constant is needed here")


class Tile(Value):
    """A matrix in a sub-group's registers. A tile of one column fills each register with its row's value."""

    window: "Window | None" = None  # the memory that this is a load of
    flipped: "Tile | None" = None  # the tile that this is the transpose of
    words: "Tile | None" = None  # the VNNI words that this was unpacked from

    def __init__(self, shape: Shape, dtype: DType, recipe: Callable[[int, int], Register]) -> None:
        if len(shape) != 2 or not all(type(size) is int and size > 0 for size in shape):
            raise TypeError(f"a tile's shape must be two positive constants, not {shape}")
        self.shape, self.dtype, self._recipe = shape, dtype, recipe
        self._memo: dict[Any, Any] = {}

    def __call__(self, row: int, block: int) -> Register:
        """The register at a row and a block of columns. An axis of length 1 is broadcast."""
        cell = row * (self.shape[0] > 1), block * (self.shape[1] > 1)
        return emitter().once(self._memo, cell, lambda: self._recipe(*cell))

    @property
    def blocks(self) -> int:
        return -(-self.shape[1] // emitter().target.width)

    @property
    def cells(self) -> list[tuple[int, int]]:
        return [(row, block) for row in range(self.shape[0]) for block in range(self.blocks)]

    @property
    def T(self) -> "Tile":
        if self.flipped is not None:
            return self.flipped
        result = Tile((self.shape[1], self.shape[0]), self.dtype, emitter().transpose(self))
        result.flipped = self
        return result

    def __getitem__(self, rows: slice) -> "Tile":
        """Some of the rows."""
        chosen = range(self.shape[0])[rows]
        return Tile((len(chosen), self.shape[1]), self.dtype, lambda row, block: self(chosen[row], block))


def scalar(value: Any, dtype: DType | None = None) -> Scalar:
    """`value` as a Scalar. A Python int is 32 bits wide if it fits, and a Python float is float32."""
    if isinstance(value, Scalar):
        return value if dtype is None else value.astype(dtype)
    if not isinstance(value, int | float | np.number | np.bool_):
        raise TypeError(f"expected a number, not {type(value).__name__}")
    dtype = _natural_type(value) if dtype is None else dtype
    return Scalar(dtype, emitter().math.constant(value, dtype))


def _natural_type(number: Any) -> DType:
    if isinstance(number, bool | np.bool_):
        return dtypes.bool_
    if isinstance(number, int | np.integer):
        return dtypes.int32 if -(2**31) <= number < 2**31 else dtypes.int64
    return dtypes.float32


def common_type(*operands: Any) -> DType:
    """Python numbers take the type of the values beside them. An integer beside a float takes the float's type."""
    known = [x.dtype for x in operands if isinstance(x, Value)]
    loose = [_natural_type(x) for x in operands if not isinstance(x, Value)]
    if floats := [dtype for dtype in known + loose if dtypes.is_float(dtype)]:
        return dtypes.float64 if dtypes.float64 in floats else dtypes.float32
    integers = [dtype for dtype in known if dtype != dtypes.bool_] or known + loose
    return max(integers, key=lambda dtype: (dtype != dtypes.bool_, dtype.itemsize, dtype.kind))


def lift(emit: Callable[..., Register], dtype: DType, *operands: Value) -> Any:
    """Applies `emit` to the operands register by register."""
    tiles = [x for x in operands if isinstance(x, Tile)]
    if not tiles:
        return Scalar(dtype, emit(*(x.register for x in operands if isinstance(x, Scalar))))
    if all(x.flipped is not None for x in tiles):
        return lift(emit, dtype, *(x.T if isinstance(x, Tile) else x for x in operands)).T
    shape = max(x.shape[0] for x in tiles), max(x.shape[1] for x in tiles)
    if any(size not in (1, full) for x in tiles for size, full in zip(x.shape, shape, strict=True)):
        raise ValueError(f"tiles of shapes {' and '.join(str(x.shape) for x in tiles)} do not broadcast")
    spread = [x if isinstance(x, Tile) else full((1, 1), x) for x in operands]
    return Tile(shape, dtype, lambda row, block: emit(*(x(row, block) for x in spread)))


def cast(x: Any, dtype: DType) -> Any:
    return x.astype(dtype) if isinstance(x, Value) else scalar(x, dtype)


def elementwise(name: str, *operands: Any) -> Any:
    dtype = common_type(*operands)
    if name in _INTEGER_ONLY and dtypes.is_float(dtype):
        raise TypeError(f"'{name}' needs integers, not {dtype}")
    if name in _FLOAT_ONLY and not dtypes.is_float(dtype):
        dtype = dtypes.float32
    if dtype == dtypes.bool_ and name not in _BITWISE:
        dtype = dtypes.int32
    result = dtypes.bool_ if name in _COMPARISONS else dtype
    return lift(lambda *xs: emitter().math.apply(name, dtype, *xs), result, *(cast(x, dtype) for x in operands))


def full(shape: Shape, value: Any, dtype: DType | None = None) -> Tile:
    """A tile of one number, or a tile broadcast to `shape`."""
    if isinstance(value, Tile):
        return value if value.shape == shape else Tile(shape, value.dtype, value)
    number = scalar(value, dtype)
    return Tile(shape, number.dtype, lambda _row, _block: emitter().splat(number.register))


def zeros(shape: Shape, dtype: DType) -> Tile:
    return full(shape, 0, dtype)
