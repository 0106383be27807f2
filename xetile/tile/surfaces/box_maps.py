"""A tensor map inside a kernel: where the rows of its boxes lie, and the descriptor of its tensor."""

from dataclasses import dataclass, replace
from typing import Any, Self

from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.compiler.descriptors import Descriptor
from xetile.compiler.operations import indices, maximum, minimum, to_tf32, where
from xetile.compiler.values import Index, Scalar, Tile, scalar
from xetile.core import Buffer, Size, Stride
from xetile.core.adoption import adopt
from xetile.layout.tensor_map import DataType, Interleave, OobFill, TensorMap
from xetile.layout.tensor_map.geometry import Dimension
from xetile.layout.tensor_map.rules import MAX_RANK

_NAN_FILL = 0x7FF77FF7
_MAX_BOX = 2**31 - 1  # bytes; places in a box are 32 bits wide
_FAR = 1 << 20  # further than an im2col cursor gets in one box


@dataclass(frozen=True)
class _Axis:
    """A `Dimension` whose numbers arrive at run time."""

    extent: Index
    stride: Index
    step: Index
    count: Index
    has_window: Index
    lower: Index
    upper: Index

    @classmethod
    def of(cls, x: Dimension) -> Self:
        lower, upper = x.window or (0, 0)
        step, count, has_window, lower = map(Size, (x.step, x.count, x.window is not None, lower))
        return cls(Stride(x.extent), Stride(x.stride), step, count, has_window, lower, Stride(upper))

    def advance(self, start: Scalar, moves: Scalar) -> tuple[Scalar, Scalar]:
        """The position after so many moves from `start`, and how many rounds they complete."""
        room = minimum(maximum(self.upper - start, 1), _FAR).astype(dtypes.int32)
        first_round = where(self.has_window, (room + self.step - 1) // self.step, self.count)
        rounds, rest = divmod(maximum(moves - first_round, 0), self.count)
        again = where(self.has_window, self.lower, start) + rest * self.step
        early = moves < first_round
        return where(early, start + moves * self.step, again), where(early, 0, rounds + 1)


@dataclass(frozen=True)
class Origin:
    """Where one copy starts."""

    cell: Index  # along a row
    coords: tuple[Index, ...]  # for each axis
    offsets: tuple[Index, ...]
    smem_offset: Index

    def padded(self) -> Self:
        zeros = (0,) * (MAX_RANK - len(self.coords))
        return replace(self, coords=self.coords + zeros, offsets=self.offsets + zeros)


@dataclass(frozen=True)
class Walk:
    """A map's `Geometry`, all of it known only at run time."""

    base: Any  # the tensor's first byte
    cell: Index
    width: Index
    length: Index
    pitch: Index
    rows: Index
    swizzle: Index
    fill: Index
    rounds: Index  # whether a load rounds to tf32
    axes: tuple[_Axis, ...]

    def padded(self) -> Self:
        """With as many axes as any map has, so that one kernel serves all."""
        return replace(self, axes=self.axes + (_Axis.of(Dimension(1, 0, 1, 1)),) * (MAX_RANK - len(self.axes)))

    def locate(self, origin: Origin, row: Index) -> tuple[Scalar, Scalar]:
        """Where the tensor's row for this row of the box starts, and its bytes: none if it is out of bounds."""
        at, width, moves = scalar(0, dtypes.int64), self.width, scalar(row)
        for axis, start, offset in zip(self.axes, origin.coords, origin.offsets, strict=True):
            position, moves = axis.advance(scalar(start, dtypes.int64), moves)
            position += scalar(offset, dtypes.int64)
            at += position * axis.stride
            width = where((position >= 0) & (position < axis.extent), width, 0)
        return at, width


@dataclass(frozen=True)
class BoxMap:
    """A tensor map among a kernel's arguments. Maps that agree in all fields but `walk` share a kernel."""

    kind: str
    rank: int
    interleaved: bool
    dtype: DType
    walk: Walk
    nbytes: int = 0  # of the box, where a kernel is to know them

    @classmethod
    def of(cls, map: TensorMap, name: str, argument: str = "map") -> Self:
        """Each launch must give the `Tensor` of `map.array` under `name`."""
        if map.array is None:
            raise ValueError(
                f"{argument} has a bare number as its global_address, so there is no memory that it is known to reach; "
                "encode it with a device array"
            )
        if map.box_nbytes > _MAX_BOX:
            raise ValueError(f"{argument} has a box of {map.box_nbytes:,} bytes; use one of at most {_MAX_BOX:,}")
        geometry = map._geometry
        walk = Walk(
            base=Buffer(name, dtypes.uint8, read_only=not adopt(map.array, argument).writable),
            cell=Size(geometry.cell),
            width=Stride(geometry.width),
            length=Size(geometry.length),
            pitch=Size(geometry.pitch),
            rows=Size(geometry.rows),
            swizzle=Size(geometry.swizzle),
            fill=Size(_NAN_FILL if map.oob_fill is OobFill.REQUEST_ZERO_FMA else 0),
            rounds=Size(map.data_type in (DataType.TFLOAT32, DataType.TFLOAT32_FTZ)),
            axes=tuple(_Axis.of(x) for x in geometry.dimensions),
        )
        return cls(map.kind, map.rank, map.interleave is not Interleave.NONE, map.dtype, walk)


@dataclass(frozen=True, eq=False)
class MapSurface(Descriptor):
    """A plain tiled map in a user's kernel: its tensor's descriptor, through which boxes can be copied too."""

    boxes: Any = None
    box: tuple[int, ...] = ()  # in NumPy's order of axes
    tf32: bool = False
    nan_fill: bool = False

    def delivered(self, x: Tile, row: Index, col: Index) -> Tile:
        """A loaded tile, rounded and filled as the map says."""
        x = to_tf32(x) if self.tf32 else x
        if not self.nan_fill:
            return x
        i, j = indices(x.shape)
        i, j = i + (row + self.row_offset), j + (col + self.col_offset)
        bits = scalar(_NAN_FILL << 32 | _NAN_FILL, f"u{x.dtype.itemsize}")
        filled: Tile = where((i >= 0) & (i < self.rows) & (j >= 0) & (j < self.cols), x, bits.view(x.dtype))
        return filled
