"""The part of a matrix that one load, store or prefetch covers."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from xetile.base.dtypes import DType
from xetile.compiler.context import emitter
from xetile.compiler.descriptors import Descriptor, is_constant
from xetile.compiler.hints import Hints
from xetile.compiler.values import Index, Shape, facts_of


def _vouched(surface: Descriptor, down: Index, along: Index) -> Descriptor:
    """In a user's kernel, block messages serve only where the coordinates are known to meet their rules."""
    size, facts = surface.dtype.itemsize, facts_of(along)
    if not facts.natural or facts.multiple * size % 4:
        wanted = "a multiple of 4 bytes" if facts.natural else "0 or more"
        reason = f"its place along the contiguous axis is not known to be {wanted}"
        return replace(surface, blocks=False, gather_reason=reason)
    return replace(surface, whole_words=surface.whole_words and facts_of(down).multiple * size % 4 == 0)


@dataclass(frozen=True, eq=False)
class Window:
    surface: Descriptor
    row: Index
    col: Index
    shape: Shape
    hints: Hints
    load_point: Any = None  # of a load: where in the kernel it was asked for
    layout: Any = None  # the target's own, in place of the surface's strides
    line: str = ""  # of source, where the target reports on it

    @classmethod
    def of(
        cls, surface: Descriptor, row: Index, col: Index, shape: Shape, hints: Hints, loading: bool = False
    ) -> "Window":
        pairs = (row, surface.row_offset), (col, surface.col_offset)
        row, col = (at if is_constant(offset, 0) else at + offset for at, offset in pairs)
        if surface.blocks and emitter().guarded:
            surface = _vouched(surface, *((col, row) if surface.column_major else (row, col)))
        load_point = emitter().load_point() if loading else None  # after its coordinates
        return cls(surface, row, col, shape, hints, load_point)

    @property
    def dtype(self) -> DType:
        return self.surface.dtype

    @property
    def T(self) -> "Window":
        return replace(self, surface=self.surface.T, row=self.col, col=self.row, shape=(self.shape[1], self.shape[0]))

    def read(self, key: Any, emit: Callable[[], Any]) -> Any:
        """Emits a part of a load when it is first needed, or where it was asked for if memory may have changed."""
        return emitter().read(self.load_point, key, emit)
