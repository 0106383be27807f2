"""Loads and stores of a window, in rows or in fragments. Each access is predicated, and so touches nothing outside."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from llvmlite import ir

from xetile.base import dtypes
from xetile.compiler.code import stored_type
from xetile.compiler.elements import from_memory, to_memory
from xetile.compiler.operations import maximum
from xetile.compiler.promotion import common_type
from xetile.compiler.values import Fragment, Register, cast, facts_of, scalar
from xetile.compiler.windows import Window
from xetile.tile import Shape, Tile

if TYPE_CHECKING:
    from xetile.targets.cuda.emitter import Cuda

_LINE = 128  # bytes


def fragments_of(shape: Shape) -> list[Fragment]:
    return [
        Fragment(row, col, half) for col in range(0, shape[1], 8) for row in range(0, shape[0], 8) for half in (0, 1)
    ]


class Accesses:
    """To one window. An access has a constant corner, and a pattern: each lane's place beside the corner."""

    def __init__(self, emit: "Cuda", window: Window) -> None:
        self.emit, self.window, self._memo = emit, window, dict[Any, Any]()
        surface, dtype = window.surface, window.dtype
        even = not emit.guarded or facts_of(window.col).multiple % 2 == 0
        self.in_pairs = (
            surface.blocks and surface.row_major and even and window.shape[1] % 2 == 0 and dtype.itemsize < 8
        )

    def _once(self, key: Any, emit: Callable[[], Any]) -> Any:
        if self.window.load_point is None:
            return self.emit.once(self._memo, key, emit)
        return self.window.read((id(self), key), emit)

    def _lanes(self, pattern: bool | None) -> list[Any]:
        """None is a row's pattern, and the others are those of a straight and of a turned fragment."""
        places = (0, self.emit.lane) if pattern is None else self.emit.place(Fragment(0, 0, 0, pattern))
        return [place if size > 1 else 0 for place, size in zip(places, self.window.shape, strict=True)]

    def _axis(self, pattern: bool | None, axis: int, corner: int) -> tuple[Any, Any]:
        """The offset in memory that an axis adds, and which lanes are inside along it."""
        window, surface = self.window, self.window.surface
        start, extent, stride = (
            (window.row, surface.rows, surface.row_stride)
            if axis == 0
            else (window.col, surface.cols, surface.col_stride)
        )

        def first() -> tuple[Any, Any, Any]:
            lanes = self._lanes(pattern)[axis]
            return lanes, (index := scalar(start + lanes)), index.astype(dtypes.int64) * stride

        def further() -> tuple[Any, Any]:
            lanes, index, offset = self._once((pattern, axis), first)
            inside = scalar(True if corner + 32 <= window.shape[axis] else lanes < window.shape[axis] - corner)
            if extent is not None:
                at, end = (
                    cast(x, common_type(index, scalar(extent), scalar(0))) for x in (index + corner, maximum(extent, 0))
                )
                inside &= at.view(f"u{at.dtype.itemsize}") < end.view(f"u{at.dtype.itemsize}")
            return offset + scalar(corner, dtypes.int64) * stride, inside

        found: tuple[Any, Any] = self._once((pattern, axis, corner), further)
        return found

    def element(self, pattern: bool | None, row: int, col: int) -> tuple[Any, Any]:
        (down, in_rows), (across, in_columns) = self._axis(pattern, 0, row), self._axis(pattern, 1, col)
        return (self.window.surface.base + down + across).register, (in_rows & in_columns).register

    def _access(self, pattern: bool | None, row: int, col: int) -> tuple[Any, Any, int]:
        """A pointer, the lanes that are inside, and the bytes that the instruction adds along a contiguous axis."""
        surface, size = self.window.surface, self.window.dtype.itemsize
        down, across = row * surface.column_major, col * surface.row_major
        pointer = self.element(pattern, row - down, col - across)[0]
        return pointer, self.element(pattern, row, col)[1], (down + across) * size

    def _read(self, pattern: bool | None, row: int, col: int, count: int = 1) -> Any:
        def emit() -> Any:
            (pointer, wanted, further), code = self._access(pattern, row, col), self.emit.code
            wide = pointer if count == 1 else code.as_pointer_to(pointer, ir.IntType(16 * self.window.dtype.itemsize))
            return self.emit.builtins.read(wide, wanted, self.window.hints, further)

        return self._once((pattern, row, col, count), emit)

    def row(self, row: int, block: int) -> Register:
        return from_memory(self.emit.code, self._read(None, row, 32 * block), self.window.dtype)

    def fragment(self, at: Fragment) -> Register:
        code, dtype = self.emit.code, self.window.dtype
        if self.in_pairs and not at.turned:
            pair, bits = self._read(False, at.row, at.col, 2), 8 * dtype.itemsize
            x = code.bitcast(
                code.trunc(code.lshr(pair, pair.type(bits * at.half)), ir.IntType(bits)), stored_type(dtype)
            )
        else:
            x = self._read(at.turned, at.row + at.half * at.turned, at.col + at.half * (not at.turned))
        return from_memory(code, x, dtype)

    def store(self, x: Tile) -> None:
        """All values are worked out first: they may be lazy loads of this very memory."""
        emit, items = self.emit, list[tuple[bool | None, int, int, Any]]()
        if not x.in_fragments or min(x.shape) == 1:
            items = [(None, row, 32 * block, to_memory(emit.code, x(row, block))) for row, block in x.cells]
        elif self.in_pairs:
            items = [(False, at.row, at.col, emit.pair(x, at)) for at in fragments_of(x.shape)[::2]]
        else:
            items = [
                (False, at.row, at.col + at.half, to_memory(emit.code, x.fragment(at))) for at in fragments_of(x.shape)
            ]
        emit.builtins.converge()
        for pattern, row, col, value in items:
            pointer, wanted, further = self._access(pattern, row, col)
            emit.builtins.write(pointer, wanted, value, self.window.hints, further)
        emit.builtins.converge()


def prefetch(emit: "Cuda", window: Window) -> None:
    """Each lane takes a row's cache lines to the second-level cache."""
    if window.surface.row_major and not window.surface.base.is_local:
        for left in range(0, window.shape[1], _LINE // window.dtype.itemsize):
            column = Accesses(emit, replace(window, col=window.col + left, shape=(window.shape[0], 1)).T)
            for top in range(0, window.shape[0], 32):
                emit.builtins.prefetch(*column.element(None, 0, top))
