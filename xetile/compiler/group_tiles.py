"""Tiles that a whole work-group owns.

Such a tile holds a recipe: given a *share*, which names some of its elements, the recipe gives them as an ordinary
tile. Loads and element-wise operations can serve any share, so the operation that uses a tile chooses its layout.
"""

import copy
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol, Self

from xetile.base.dtypes import DType, int32
from xetile.compiler.context import emitter
from xetile.compiler.operations import minimum
from xetile.compiler.values import Index, Register, Shape, Tile, Value, as_shape, broadcast_shape, full, lift

MOST_ELEMENTS = 1 << 18


class Share(Protocol):
    """The elements of a group tile that one sub-group works on at once."""

    @property
    def key(self) -> Hashable:
        """Equal for shares that name the same elements in the same places."""

    @property
    def T(self) -> "Share":
        """The same elements, as the transposed tile sees them."""

    def local_shape(self, shape: Shape) -> Shape: ...

    def indices(self, shape: Shape) -> tuple[Tile, Tile]: ...

    def load(self, source: Any, row: Index, col: Index, shape: Shape, hints: Any = None) -> Tile: ...

    def sliced(self, whole: Shape, rows: range, cols: range) -> "Share | None":
        """The share of a tile that gives this share of its slice, if there is one."""


Recipe = Callable[[Any], Tile]


class GroupTile(Value):
    """A matrix that the sub-groups of a work-group hold between them. All of them take part in each operation."""

    layout: Any = None  # the share that costs least, where it matters
    extents: tuple[Index, Index] = None, None  # the rows and columns that exist, where a load has clipped it
    folded: int | None = None  # the axis along which it has a value for each bin
    load: Any = None  # the `Load` that it is, or is the transpose of
    is_turned = False  # it is the transpose of that load
    is_zero = False
    follows_product = False
    is_transpose = False  # of its one source
    is_elementwise = False  # each element comes from the same place of its sources

    def __init__(self, shape: Shape, dtype: DType, recipe: Recipe, sources: Sequence["GroupTile"] = ()) -> None:
        self.shape, self.dtype, self.recipe, self.sources = as_shape(shape), dtype, recipe, tuple(sources)
        if shape[0] * shape[1] > MOST_ELEMENTS:
            raise ValueError(f"a group tile of {shape} is too large; keep to {MOST_ELEMENTS:,} elements, and loop")
        self.loads: frozenset[Any] = frozenset().union(*(x.loads for x in sources))  # that its recipe reads
        self.follows_product = any(x.follows_product for x in sources)
        self.regions = emitter().regions
        self.notes: dict[Any, Any] = {}  # what has been emitted for it

    def __repr__(self) -> str:
        return f"<a {self.shape} group tile of {self.dtype}>"

    @property
    def held(self) -> "GroupTile | None":
        """Its values, if they have been worked out and are still in scope."""
        region, found = self.notes.get("held", (None, None))
        return found if region in emitter().regions else None

    @property
    def current(self) -> "GroupTile":
        """The same elements, with as little work as they now need."""
        return self if (held := self.held) is None else held

    def part(self, share: Share) -> Tile:
        found: Tile = emitter().once(self.notes, share.key, lambda: self.current.recipe(share))
        return found

    def like(self, other: "GroupTile") -> Self:
        """Takes over what is known of a tile with the same elements."""
        self.extents, self.folded, self.weak = other.extents, other.folded, other.weak
        self.follows_product = other.follows_product
        return self

    def unclipped(self) -> Self:
        twin = copy.copy(self)
        twin.extents = None, None
        return twin

    def lifted(self, emit: Callable[..., Register], dtype: DType, operands: Sequence[Value]) -> "GroupTile":
        if any(isinstance(x, Tile) for x in operands):
            raise TypeError("a group tile cannot meet a sub-group's tile; use group.load, group.zeros or group.indices")
        tiles = [x for x in operands if isinstance(x, GroupTile)]

        def recipe(share: Share) -> Tile:
            part: Tile = lift(emit, dtype, *(x.part(share) if isinstance(x, GroupTile) else x for x in operands))
            return part

        result = _elementwise(broadcast_shape(tiles), dtype, recipe, tiles)
        if len(tiles) == len(operands):
            result.regions = max((x.regions for x in tiles), key=len)
        return result

    def spread(self, shape: Shape) -> "GroupTile":
        """Broadcast to this shape."""

        def recipe(share: Share) -> Tile:
            return full(share.local_shape(shape), self.part(share))

        return self if shape == self.shape else _elementwise(shape, self.dtype, recipe, [self]).marked(self.weak)

    def laid_out(self, layout: Any) -> "GroupTile":
        result = _elementwise(self.shape, self.dtype, self.check_whole("lay out").part, [self]).marked(self.weak)
        result.layout = layout
        return result

    @staticmethod
    def indices(shape: Shape, axis: int) -> "GroupTile":
        """Each element's place along an axis."""
        line = (1, shape[1]) if axis else (shape[0], 1)
        return GroupTile(line, int32, lambda share: share.indices(line)[axis])

    def check_whole(self, action: str) -> Self:
        if self.folded is not None:
            raise TypeError(f"cannot {action} a folded tile, which has a value for each bin; tile.reduce joins them")
        return self

    def _note_reshape(self) -> None:
        if self.load is None and "is reshaped" not in self.notes:
            self.notes["is reshaped"] = True
            emitter().group.reshapes += self.shape[0] * (self.shape[1] * self.dtype.itemsize + 16)

    @property
    def T(self) -> "GroupTile":
        self.check_whole("transpose")._note_reshape()
        result = GroupTile(self.shape[::-1], self.dtype, lambda share: self.part(share.T), [self])
        result.layout = None if self.layout is None else self.layout.T
        result.extents, result.weak, result.regions = self.extents[::-1], self.weak, self.regions
        result.is_transpose = True
        result.load, result.is_turned, result.is_zero = self.load, not self.is_turned, self.is_zero
        return result

    def __getitem__(self, key: Any) -> "GroupTile":
        """A part of it, by constant slices with no step."""
        keys = key if isinstance(key, tuple) else (key, slice(None))
        if len(keys) != 2 or not all(isinstance(x, slice) and x.step is None for x in keys):
            raise TypeError(f"a group tile takes two constant slices with no step, not {key!r}; choose with tile.where")
        rows, cols = (range(size)[x] for size, x in zip(self.shape, keys, strict=True))
        if not rows or not cols:
            raise ValueError(f"{key!r} leaves nothing of a {self.shape} tile; take at least one element")
        result: GroupTile = emitter().group.slice(self.check_whole("slice"), rows, cols)
        self._note_reshape()
        ends = zip(self.extents, (rows, cols), strict=True)
        height, width = (None if end is None else end - span.start for end, span in ends)
        result.extents, result.weak = (height, width), self.weak
        return result


def least(extents: list[Index]) -> Index:
    """Of those that are not None."""
    known = list({id(x): x for x in extents if x is not None}.values())
    return None if not known else known[0] if len(known) == 1 else minimum(known[0], least(known[1:]))


def _elementwise(shape: Shape, dtype: DType, recipe: Recipe, tiles: list[GroupTile]) -> GroupTile:
    result = GroupTile(shape, dtype, recipe, tiles)
    result.is_elementwise = True
    result.layout = next((x.layout for x in sorted(tiles, key=lambda x: x.folded is None) if x.layout), None)
    rows, cols = (least([x.extents[axis] for x in tiles if x.shape[axis] == shape[axis]]) for axis in (0, 1))
    result.extents = rows, cols
    axes = {x.folded for x in tiles if x.folded is not None}
    if len(axes) > 1 or any(shape[axis] > 1 for axis in axes):
        raise TypeError("a folded tile meets only tiles of its own shape; tile.reduce joins its bins")
    result.folded = next(iter(axes), None)
    return result
