"""Scalars and tiles, and the element-wise arithmetic that they share.

Both are immutable. A tile is a grid of registers, each a part of one row. It holds a recipe for each register, not the
register, so an expression over tiles is emitted register by register and keeps few temporaries alive.
"""

import copy
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.compiler.context import emitter
from xetile.compiler.facts import Facts
from xetile.compiler.promotion import Number, Typed, common_type, is_weak, joined_type, natural_type

if TYPE_CHECKING:
    from xetile.compiler.windows import Window

Shape = tuple[int, int]
Register = Any  # what the lowering makes of one register or scalar
Index = Any  # a Python int, or an integer Scalar

_COMPARISONS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}
_BITWISE = {"and", "or", "xor", "not"}
_INTEGER_ONLY = _BITWISE | {"shl", "shr", "floordiv", "mod"}
_ANY_NUMBER = {*_COMPARISONS, "floor", "ceil", "add", "sub", "mul", "neg", "abs", "min", "max", "fma"}
_MOST_ELEMENTS = 1 << 14  # a tile's code is unrolled
_NOTHING = Facts()


def _operator(name: str, reflected: bool = False) -> Callable[[Any, Any], Any]:
    return lambda x, y: elementwise(name, y, x) if reflected else elementwise(name, x, y)


class Value(Typed):
    """Something that is known only when the kernel runs."""

    __array_ufunc__ = None
    is_costly = False  # to work out again: it is a quotient, or a function such as `exp`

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
    __rpow__ = _operator("pow", True)
    __lt__, __le__, __gt__, __ge__ = _operator("<"), _operator("<="), _operator(">"), _operator(">=")
    __eq__, __ne__ = _operator("=="), _operator("!=")
    __hash__ = object.__hash__

    def lifted(self, emit: Callable[..., Register], dtype: DType, operands: Sequence["Value"]) -> Any:
        """An element-wise operation, for a kind of value that holds no registers. None leaves it to `lift`."""
        return None

    def __neg__(self) -> Any:
        return elementwise("neg", self)

    def __pos__(self) -> Self:
        return self

    def __pow__(self, exponent: Any) -> Any:
        if type(exponent) is int and 0 < exponent <= 16:
            return self if exponent == 1 else self * self ** (exponent - 1)
        if type(exponent) is int and exponent >= 0 and not dtypes.is_float(self.dtype):
            return (self * self) ** (exponent // 2) * self ** (exponent % 2) if exponent else self * 0 + 1
        return elementwise("pow", self, exponent)

    def __float__(self) -> float:
        raise TypeError("this value is known only at run time; use the functions of xetile.tile, or astype")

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
            "this value is known only at run time: use &, |, ~, tile.where or tile.check; "
            "`if`, `and`, `or` and `not` take a scalar, in a function marked @tile.function"
        )

    def marked(self, weak: bool) -> Self:
        """The same value, weak or not."""
        if weak == self.weak:
            return self
        twin = copy.copy(self)
        twin.weak = weak
        return twin

    def astype(self, dtype: Any) -> Self:
        """Rounds floats to nearest even, truncates floats to integers, and wraps integers."""
        if (dtype := _real(dtype)) == self.dtype:
            return self.marked(False)
        result: Self = lift(lambda x: emitter().math.convert(x, self.dtype, dtype), dtype, self)
        if isinstance(result, Scalar) and dtype.kind == "i" and dtype.itemsize >= 4:
            result.facts = facts_of(self)
        return result

    def view(self, dtype: Any) -> Self:
        """The same bits as another type of the same size."""
        if (dtype := _real(dtype)) != self.dtype and dtypes.bool_ in (dtype, self.dtype):
            raise TypeError("a boolean has no bits to view; use astype")
        if self.weak and dtype.itemsize == 4:
            return self.astype(dtypes.float32).view(dtype)
        if dtype.itemsize != self.dtype.itemsize:
            raise TypeError(f"cannot view {self.dtype} as {dtype}, whose size differs; use astype")
        if dtype == self.dtype:
            return self
        result: Self = lift(lambda x: emitter().math.reinterpret(x, dtype), dtype, self)
        return result


class Scalar(Value):
    """One number, the same in every lane of a sub-group."""

    def __init__(self, dtype: DType, register: Register, facts: Facts = _NOTHING) -> None:
        self.dtype, self.register, self.facts = dtype, register, facts

    def __repr__(self) -> str:
        return f"<a run-time {self.dtype}>"

    @property
    def is_natural(self) -> bool:
        return self.facts.natural

    def __index__(self) -> int:
        raise TypeError(
            "this value is known only at run time, and a constant is needed here; a `for` over it must stand in a "
            "@tile.kernel or @tile.function that was defined in a file, which was not edited before its import ended"
        )


class Fragment(NamedTuple):
    """A register of a second layout, which NVIDIA's tensor cores have: one half of 8 by 8 elements.

    Lane l holds row `l // 4` and column `2 * (l % 4) + half`, counted from a corner at multiples of 8.
    """

    row: int
    col: int
    half: int
    turned: bool = False  # the lanes' rows and columns are exchanged


class Tile(Value):
    """A matrix in a sub-group's registers. A tile of one column fills each register with its row's value."""

    window: "Window | None" = None  # the memory that this is a load of
    flipped: "Tile | None" = None  # the tile that this is the transpose of
    words: "Tile | None" = None  # the VNNI words that this was unpacked from
    stowed: Any = None  # on the CPU, the private memory that holds a tile too large for the registers
    in_fragments = False  # its fragments cost less than its rows

    def __init__(
        self,
        shape: Shape,
        dtype: DType,
        recipe: Callable[[int, int], Register],
        fragments: Callable[[Fragment], Register] | None = None,
    ) -> None:
        self.shape, self.dtype, self._recipe, self._fragments = as_shape(shape), dtype, recipe, fragments
        self._memo: dict[Any, Any] = {}
        if shape[0] * shape[1] > _MOST_ELEMENTS:
            raise ValueError(
                f"a tile of {shape} is too large to compile; keep to {_MOST_ELEMENTS:,} elements, and loop"
            )

    def __repr__(self) -> str:
        return f"<a {self.shape} tile of {self.dtype}>"

    def __call__(self, row: int, block: int) -> Register:
        """The register at a row and a block of columns. An axis of length 1 is broadcast."""
        cell = row * (self.shape[0] > 1), block * (self.shape[1] > 1)
        return emitter().once(self._memo, cell, lambda: self._recipe(*cell))

    def fragment(self, at: Fragment) -> Register:
        """By the tile's recipe for it or, where it has none, from its rows."""
        rows, cols = (size > 1 for size in self.shape)
        at = Fragment(at.row * rows, at.col * cols, at.half * (rows if at.turned else cols), at.turned)
        emit, own = emitter(), self._fragments
        return emit.once(self._memo, at, lambda: (own and own(at)) or emit.fragment(self, at))

    def following(self, *sources: "Tile") -> Self:
        """It is made from these, element by element, so it is best had in the layout that one of them is."""
        self.in_fragments = any(x.in_fragments for x in sources)
        return self

    @property
    def blocks(self) -> int:
        return -(-self.shape[1] // emitter().target.width)

    @property
    def cells(self) -> list[tuple[int, int]]:
        return [(row, block) for row in range(self.shape[0]) for block in range(self.blocks)]

    @property
    def T(self) -> "Tile":
        if self.flipped is not None:
            return self.flipped.marked(self.weak)
        result = emitter().transposed(self)
        result.flipped, result.weak = self, self.weak
        return result

    def __getitem__(self, key: Any) -> "Tile":
        """A sub-tile, by constant slices. An integer keeps its axis, with a length of 1."""
        keys = key if isinstance(key, tuple) else (key, slice(None))
        if len(keys) != 2 or not all(isinstance(x, int | slice) for x in keys):
            raise TypeError(f"a tile takes two constant slices or integers, not {key!r}; choose with tile.where")
        rows, cols = (
            range(size)[x] if isinstance(x, slice) else range(range(size)[x], range(size)[x] + 1)
            for size, x in zip(self.shape, keys, strict=True)
        )
        if not rows or not cols:
            raise ValueError(f"{key!r} leaves nothing of a {self.shape} tile; take at least one element")
        part = Tile((len(rows), len(cols)), self.dtype, lambda row, block: self._columns(rows[row], cols, block))
        if all(
            size == 1 or (x.step == 1 < len(x) and x[0] % 8 == 0)
            for size, x in zip(self.shape, (rows, cols), strict=True)
        ):
            part._fragments = lambda at: self.fragment(at._replace(row=at.row + rows[0], col=at.col + cols[0]))
            part.following(self)
        part.weak = self.weak
        return part

    def _columns(self, row: int, cols: range, block: int) -> Register:
        """A register of these columns, from each register that holds one of them."""
        emit, width = emitter(), emitter().target.width
        wanted, step = cols[block * width : (block + 1) * width], cols.step * (len(cols) > 1)
        if self.shape[1] == 1 or (step == 1 and wanted[0] % width == 0):
            return self(row, wanted[0] // width)
        homes = dict.fromkeys(col // width for col in wanted)
        register = None
        for home in homes:
            moved = emit.permute(self(row, home), wanted[0], step)
            here = ((indices_of_lanes() * step + wanted[0]) // width == home)(0, 0)
            register = moved if register is None else emit.math.select(here, moved, register)
        return register


def indices_of_lanes() -> Tile:
    return Tile((1, emitter().target.width), dtypes.int32, lambda _row, _block: emitter().columns(0))


def _real(dtype: Any) -> DType:
    return dtype if isinstance(dtype, np.dtype) and dtype in dtypes.REAL else dtypes.as_real(dtype, "dtype")


def as_shape(shape: Any) -> Shape:
    if not isinstance(shape, tuple | list) or [type(size) is int and size > 0 for size in shape] != [True, True]:
        raise TypeError(f"a shape must be two positive constants, not {shape!r}; mark an argument as tile.Constant")
    return shape[0], shape[1]


def as_tile(x: Any, argument: str) -> Tile:
    if isinstance(x, Value) and not isinstance(x, Tile | Scalar):
        raise TypeError(f"{argument} is a group tile, but a sub-group's tile is needed here; make one with tile.load")
    if not isinstance(x, Tile):
        raise TypeError(f"{argument} is a {type(x).__name__}, not a tile; make one with tile.load or tile.full")
    return x


def as_index(x: Any, argument: str) -> Index:
    if not (isinstance(x, int | np.integer) or (isinstance(x, Scalar) and x.dtype.kind in "iub")):
        raise TypeError(f"{argument} is {x!r}; use an integer, and // in place of /")
    return x


def facts_of(x: Any) -> Facts:
    return x.facts if isinstance(x, Scalar) else Facts.of(int(x)) if isinstance(x, int | np.integer) else Facts()


def scalar(value: Any, dtype: Any = None) -> Scalar:
    """`value` as a Scalar. A Python int is 32 bits wide if it fits, and a Python float has the default type."""
    if isinstance(value, Scalar):
        return value if dtype is None else value.astype(dtype)
    if not isinstance(value, Number):
        raise TypeError(f"expected a number, not {type(value).__name__}")
    kind = natural_type(value) if dtype is None else _real(dtype)
    result = Scalar(kind, emitter().math.constant(value, kind), facts_of(value) if kind.kind == "i" else Facts())
    result.weak = dtype is None and is_weak(kind)
    return result


def _compared(name: str, x: Any, y: Any) -> Any:
    """A comparison of integers that no one type holds: a uint64 with a signed one, or any with a huge number."""
    if not isinstance(y, Value):
        return elementwise("==", x, x) & _COMPARISONS[name](0, y)
    if not isinstance(x, Value):
        return elementwise("==", y, y) & _COMPARISONS[name](x, 0)
    unsigned = elementwise(name, x.astype(dtypes.uint64), y.astype(dtypes.uint64))
    negative, answer = (x < 0, _COMPARISONS[name](-1, 0)) if x.dtype.kind == "i" else (y < 0, _COMPARISONS[name](0, -1))
    return unsigned | negative if answer else unsigned & ~negative


def broadcast_shape(values: Iterable[Any]) -> Shape:
    shapes = [x.shape for x in values]
    shape = max(rows for rows, _ in shapes), max(cols for _, cols in shapes)
    if any(size not in (1, full) for given in shapes for size, full in zip(given, shape, strict=True)):
        raise ValueError(f"tiles of shapes {' and '.join(map(str, shapes))} do not broadcast")
    return shape


def lift(emit: Callable[..., Register], dtype: DType, *operands: Value) -> Any:
    """Applies `emit` to the operands register by register."""
    for x in operands:
        if (result := x.lifted(emit, dtype, operands)) is not None:
            return result
    tiles = [x for x in operands if isinstance(x, Tile)]
    if not tiles:
        return Scalar(dtype, emit(*(x.register for x in operands if isinstance(x, Scalar))))
    if all(x.flipped is not None for x in tiles):
        return lift(emit, dtype, *(x.T if isinstance(x, Tile) else x for x in operands)).T
    shape = broadcast_shape(tiles)
    spread = [x if isinstance(x, Tile) else full((1, 1), x) for x in operands]
    return Tile(
        shape,
        dtype,
        lambda row, block: emit(*(x(row, block) for x in spread)),
        lambda at: emit(*(x.fragment(at) for x in spread)),
    ).following(*tiles)


def cast(x: Any, dtype: DType) -> Any:
    return x.astype(dtype) if isinstance(x, Value) else scalar(x, dtype)


def joined(x: Any, *others: Any) -> Any:
    """`x` in the type of a choice between it and the others."""
    dtype = joined_type(x, *others)
    return cast(x, dtype).marked(is_weak(dtype, x, *others))


def elementwise(name: str, *operands: Any) -> Any:
    try:
        dtype = common_type(*operands)
    except (TypeError, ValueError):
        if name not in _COMPARISONS or not all(isinstance(x, Value | int | np.integer) for x in operands):
            raise
        return _compared(name, *operands)
    if name in _INTEGER_ONLY and dtypes.is_float(dtype):
        raise TypeError(f"'{name}' needs integers, not {dtype}")
    if name not in _INTEGER_ONLY | _ANY_NUMBER and not dtypes.is_float(dtype):
        dtype = emitter().real
    if dtype == dtypes.bool_ and name not in _BITWISE:
        dtype = dtypes.int32
    result = dtypes.bool_ if name in _COMPARISONS else dtype
    value = lift(lambda *xs: emitter().math.apply(name, dtype, *xs), result, *(cast(x, dtype) for x in operands))
    if isinstance(value, Scalar) and result.kind == "i" and result.itemsize >= 4 and len(operands) == 2:
        value.facts = facts_of(operands[0]).after(name, facts_of(operands[1]))
    value.weak, value.is_costly = is_weak(result, *operands), name not in _ANY_NUMBER | _BITWISE | {"shl", "shr"}
    return value


def full(shape: Shape, value: Any, dtype: Any = None) -> Tile:
    """A tile of one number, or a tile broadcast to `shape`."""
    if isinstance(value, Tile):
        if any(size not in (1, wanted) for size, wanted in zip(value.shape, as_shape(shape), strict=True)):
            raise ValueError(f"a tile of shape {value.shape} does not broadcast to {shape}")
        value = value if dtype is None else value.astype(dtype)
        spread: Tile = (
            value if value.shape == tuple(shape) else Tile(shape, value.dtype, value, value.fragment).following(value)
        )
        return spread.marked(value.weak)
    number = scalar(value, dtype)
    result = Tile(shape, number.dtype, lambda _row, _block: emitter().splat(number.register), lambda _: number.register)
    result.weak = number.weak
    return result


def zeros(shape: Shape, dtype: Any = None) -> Tile:
    """A tile of zeros, such as the sums that a product starts from. Without a `dtype` they are the default floats."""
    return full(shape, 0.0, dtype)
