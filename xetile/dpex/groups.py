"""numba's types for group tiles, loaders and pipelines. Their values never reach numba, which only passes them on."""

from typing import Any, NamedTuple

from numba.core import types
from numba.core.typeconv import Conversion

from xetile import group, tile
from xetile.compiler.carrying import disagreement
from xetile.compiler.context import emitter
from xetile.compiler.group_tiles import GroupTile
from xetile.compiler.promotion import is_weak, joined_type
from xetile.compiler.values import Scalar
from xetile.compiler.work_group import Load, Site
from xetile.group.pipelines import Pipeline


class Kept(types.Type):
    """The type of a value that the lowering keeps for itself."""

    def placeholder(self) -> Any:
        raise TypeError(f"a tile operation cannot take a {self}; use it only in a `for`")


class GroupTileType(Kept):
    def __init__(self, x: GroupTile) -> None:
        self.shape, self.element, self.weak, self.folded = x.shape, x.dtype, x.weak, x.folded
        notes = f"{', weak' * x.weak}{'' if x.folded is None else f', folded along {x.folded}'}"
        super().__init__(f"group tile({x.shape[0]} x {x.shape[1]}, {x.dtype}{notes})")

    def placeholder(self) -> GroupTile:
        x = emitter().group.blank(self.shape, self.element)
        x.weak, x.folded = self.weak, self.folded
        return x

    def unify(self, _context: Any, other: Any) -> "GroupTileType | None":
        """As in a tile kernel, a variable that holds floats of two types takes the type of their sum."""
        if not isinstance(other, GroupTileType) or disagreement(x := self.placeholder(), y := other.placeholder()):
            return None
        dtype = joined_type(x, y)
        x.dtype, x.weak = dtype, is_weak(dtype, x, y)
        return GroupTileType(x)

    def can_convert_to(self, typing: Any, other: Any) -> Any:
        return Conversion.promote if self.unify(typing, other) == other else None


class LoaderType(Kept):
    def __init__(self, load: Load) -> None:
        self._load = load
        super().__init__(f"loader({load.shape[0]} x {load.shape[1]}, {load.source.dtype}, along axis {load.axis})")

    def placeholder(self) -> Load:
        surface = tile.Descriptor(tile.local_memory(1, self._load.source.dtype), 1, 1, 1)
        return Load(surface, 0, 0, self._load.shape, axis=self._load.axis)


class PipelineType(Kept, types.IteratorType):
    def __init__(self, pipeline: Pipeline, counter: Any) -> None:
        tiles = (GroupTileType(group.zeros(load.shape, load.source.dtype)) for load in pipeline.loads)
        self._item = types.Tuple([counter, *tiles])
        types.Type.__init__(self, f"pipeline of {self._item}")

    yield_type = property(lambda self: self._item)


def holds_kept(kind: Any) -> bool:
    if isinstance(kind, types.Pair):
        return holds_kept(kind.first_type)
    return any(map(holds_kept, kind)) if isinstance(kind, types.BaseTuple) else isinstance(kind, Kept)


class Step(NamedTuple):
    """What a pipeline's head passes on. Its tiles are fetched in the loop's body, which the last one does not reach."""

    site: Site
    k: Scalar
    is_valid: Scalar

    def items(self) -> tuple[Any, ...]:
        return self.k, *emitter().group.take(self.site, self.k)


class Walk:
    """A pipeline in a loop of numba's."""

    def __init__(self, pipeline: Pipeline) -> None:
        emit, self._steps, self._site = emitter(), pipeline.steps, pipeline.open()
        self._site.is_foreign = True
        self._first = self._steps.first()
        self._counter = emit.private_memory(1, self._first.dtype)
        emit.code.write(self._counter, self._first.register)

    def step(self) -> Step:
        code, first = emitter().code, self._first
        k = Scalar(first.dtype, code.read(self._counter), first.facts)
        code.write(self._counter, self._steps.after(k).register)
        return Step(self._site, k, self._steps.holds(k) | (k == first))
