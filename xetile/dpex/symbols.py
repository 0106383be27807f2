"""numba's types for tiles and 16-bit floats, and the way between numba's values and the tile language's."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from numba.core import cgutils, types
from numba.core.datamodel import models
from numba.core.typeconv import Conversion
from numba.np.numpy_support import as_dtype, from_dtype
from numba_dpex.core.descriptor import dpex_kernel_target

from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.compiler import context
from xetile.compiler.carrying import disagreement
from xetile.compiler.code import GLOBAL, I16, LOCAL, UNDEFINED, Struct
from xetile.compiler.context import emitter
from xetile.compiler.descriptors import Descriptor, Pointer
from xetile.compiler.facts import NATURAL
from xetile.compiler.group_tiles import GroupTile
from xetile.compiler.values import Scalar, Tile, joined, scalar, zeros
from xetile.compiler.work_group import Load
from xetile.core import Parameters
from xetile.dpex.groups import GroupTileType, Kept, LoaderType, PipelineType
from xetile.group.pipelines import Pipeline

CONTEXT = dpex_kernel_target.target_context


@contextlib.contextmanager
def rehearsal() -> Iterator[None]:
    """Tile operations go to a scratch module meanwhile."""
    real = emitter()
    scratch = real.target.emitter(Parameters((), ()))  # type: ignore[attr-defined]
    scratch.grid, scratch.sub_groups, scratch.log, scratch.line = real.grid, real.sub_groups, real.log, real.line
    scratch.guarded, scratch.real, scratch.is_open = True, real.real, real.is_open
    token = context.active.set(scratch)
    try:
        yield
    finally:
        context.active.reset(token)


class TileType(types.Type):
    """`registers` are the types in which the target carries it."""

    def __init__(self, x: Tile) -> None:
        self.shape, self.element, self.weak = x.shape, x.dtype, x.weak
        with rehearsal():
            self.registers = tuple(register.type for register in emitter().registers(self.zeros()))
        super().__init__(f"tile({x.shape[0]} x {x.shape[1]}, {x.dtype}{', weak' * x.weak})")

    key = property(lambda self: (self.name, *map(str, self.registers)))

    def zeros(self) -> Tile:
        return zeros(self.shape, self.element).marked(self.weak)

    def unify(self, _context: Any, other: Any) -> "TileType | None":
        """As in a tile kernel, a variable that holds floats of two types takes the type of their sum."""
        if not isinstance(other, TileType) or disagreement(self.zeros(), other.zeros()):
            return None
        with rehearsal():
            return TileType(joined(self.zeros(), other.zeros()))

    def can_convert_to(self, typing: Any, other: Any) -> Any:
        return Conversion.promote if self.unify(typing, other) == other else None


class Half(types.Type):
    """numba can copy one, and only tiles compute with it."""

    def __init__(self, dtype: DType) -> None:
        self.element = dtype
        super().__init__(str(dtype))


CONTEXT.data_model_manager.register(Half, lambda manager, kind: models.PrimitiveModel(manager, kind, I16))
CONTEXT.data_model_manager.register(
    TileType, lambda manager, kind: models.PrimitiveModel(manager, kind, Struct(kind.registers))
)
for _kept in GroupTileType, LoaderType, PipelineType:
    CONTEXT.data_model_manager.register(_kept, models.OpaqueModel)


def number_type(dtype: DType) -> Any:
    return Half(dtype) if dtypes.is_float(dtype) and dtype.itemsize == 2 else from_dtype(dtype)


def dtype_of(kind: Any) -> DType:
    return np.dtype(kind.element if isinstance(kind, Half | TileType) else as_dtype(kind))


def type_of(x: Any) -> Any:
    """Of what a tile operation gives."""
    if isinstance(x, Tile):
        return TileType(x)
    if isinstance(x, GroupTile | Load):
        return GroupTileType(x) if isinstance(x, GroupTile) else LoaderType(x)
    if isinstance(x, Pipeline):
        return PipelineType(x, number_type(x.steps.first().dtype))
    if isinstance(x, tuple | list):
        return types.BaseTuple.from_types(list(map(type_of, x)))
    if isinstance(x, Scalar | float):
        return number_type(scalar(x).dtype)
    if isinstance(x, np.dtype):
        return types.DType(number_type(x))
    if x is None or isinstance(x, int):
        return types.none if x is None else types.literal(x)
    raise TypeError(f"a numba-dpex kernel cannot hold {x!r}; use its own arrays and local accessors, or @tile.kernel")


def to_numba(x: Any, kind: Any) -> Any:
    emit = emitter()
    if isinstance(x, Tile):
        return cgutils.make_anonymous_struct(emit.code, emit.registers(x))
    if isinstance(x, tuple | list):
        return CONTEXT.make_tuple(emit.code, kind, list(map(to_numba, x, kind)))
    if isinstance(x, Scalar | float):
        return scalar(x).register
    return CONTEXT.get_constant(types.unliteral(kind), x) if isinstance(x, int) else CONTEXT.get_dummy_value()


def _matrix(value: Any, kind: Any) -> Descriptor:
    """Nothing is known of such an array's alignment, so Xe gathers from it."""
    emit, dtype = emitter(), dtype_of(kind.dtype)
    if kind.addrspace not in (GLOBAL, LOCAL):
        raise TypeError("a private array belongs to one work-item, and a tile to all; use a LocalAccessor")
    array = CONTEXT.make_array(kind)(CONTEXT, emit.code, value)
    shape, steps = (
        [Scalar(dtypes.int64, x) for x in cgutils.unpack_tuple(emit.code, y)] for y in (array.shape, array.strides)
    )
    extents = [1, 1] + [Scalar(dtypes.int32, x.astype(dtypes.int32).register, NATURAL) for x in shape]
    strides: list[Any] = [0, 0] + [x // dtype.itemsize for x in steps]
    if kind.layout == "C" or (kind.layout == "F" and kind.ndim < 3):
        strides[-1 if kind.layout == "C" else 2] = 1
    base = Pointer(dtype, emit.retype(array.data, dtype), read_only=not kind.mutable)
    reason = "numba-dpex made this view; pass the matrix as an argument, or index a batch by tile.group_id"
    batch = tuple(zip(extents[2:-2], strides[2:-2], strict=True))
    return Descriptor(base, extents[-2], extents[-1], strides[-2], strides[-1], batch=batch, gather_reason=reason)


def from_numba(value: Any, kind: Any) -> Any:
    code = emitter().code
    if isinstance(kind, TileType):
        registers = cgutils.unpack_tuple(code, value, len(kind.registers))
        return emitter().from_registers(kind.zeros(), registers).marked(kind.weak)
    if isinstance(kind, types.Array):
        return _matrix(value, kind)
    if isinstance(kind, types.BaseTuple):
        return tuple(map(from_numba, cgutils.unpack_tuple(code, value, len(kind)), kind))
    if isinstance(kind, types.Literal | types.NoneType):
        return getattr(kind, "literal_value", None)
    if isinstance(kind, types.DTypeSpec):
        return dtype_of(kind.dtype)
    if isinstance(kind, Half | types.Boolean | types.Integer | types.Float):
        return Scalar(dtype_of(kind), value)
    raise TypeError(f"a tile operation takes tiles, arrays, real numbers and constants, not a {kind}")


def lowered_cast(_context: Any, _builder: Any, source: TileType, kind: TileType, value: Any) -> Any:
    return to_numba(from_numba(value, source).astype(kind.element), kind)


def placeholder(kind: Any) -> Any:
    """A value of this type, for a rehearsal."""
    if isinstance(kind, Kept):
        return kind.placeholder()
    return from_numba(CONTEXT.get_value_type(kind)(UNDEFINED), kind)


def array_of(x: Descriptor, kind: Any) -> Any:
    """A kernel's argument, as numba indexes it."""
    emit, size = emitter(), x.dtype.itemsize
    strides = [*(stride for _, stride in x.batch), x.row_stride, x.col_stride]
    shape, steps = (list(y)[len(y) - kind.ndim :] for y in (x.shape, strides))
    array = CONTEXT.make_array(kind)(CONTEXT, emit.code)
    data = emit.code.bitcast(x.base.register, array.data.type)
    steps = [emit.wide(scalar(step, dtypes.int64) * size) for step in steps]
    return CONTEXT.populate_array(
        array, data=data, shape=list(map(emit.wide, shape)), strides=steps, itemsize=size
    )._getvalue()


def transposed(value: Any, kind: Any, result: Any) -> Any:
    code = emitter().code
    old, new = CONTEXT.make_array(kind)(CONTEXT, code, value), CONTEXT.make_array(result)(CONTEXT, code)
    shape, strides = (cgutils.unpack_tuple(code, x)[::-1] for x in (old.shape, old.strides))
    return CONTEXT.populate_array(new, data=old.data, shape=shape, strides=strides, itemsize=old.itemsize)._getvalue()
