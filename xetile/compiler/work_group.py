"""The operations on group tiles, as a first staging surveys them.

A kernel with group tiles is staged twice. The first time its group tiles emit nothing, and this class notes their
shapes and uses. The target then chooses the sub-groups, the layout and the way of each load from that survey, and
stages the kernel again with a subclass that emits code.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.compiler.facts import NATURAL
from xetile.compiler.group_tiles import GroupTile
from xetile.compiler.ranges import Range, Trips
from xetile.compiler.values import Index, Scalar, Shape, Tile, Value, scalar
from xetile.hardware.enums import reduce_op

if TYPE_CHECKING:
    from xetile.compiler.emitter import Emitter

LEFT, RIGHT = 0, 1


class Product(NamedTuple):
    shape: Shape  # of the sums
    depth: int
    types: tuple[DType, DType]
    dtype: DType  # of the sums
    engine: str
    layout: Any  # None for the kernel's own
    computed: tuple[bool, bool]  # whether each operand is more than a load


class Role(NamedTuple):
    """Of a load that a product takes as it is."""

    side: int
    is_turned: bool
    product: Product

    @property
    def summed_axis(self) -> int:
        return (self.side == LEFT) ^ self.is_turned


@dataclass(eq=False)
class Load:
    """A tile's place in a source. A pipeline replaces the coordinate along `axis` in each step."""

    source: Any
    row: Index
    col: Index
    shape: Shape
    hints: Any = None
    axis: int | None = None
    fills: bool = True  # across the walk, what lies outside the source must be zeros
    staged: bool | None = None  # whether it goes through local memory; None leaves that to the target
    is_clipped: bool = False
    is_lasting: bool = True  # its memory does not change while it is in use
    roles: set[Role | None] = field(default_factory=set, repr=False)  # None stands for any other use
    site: Any = field(default=None, repr=False)

    @property
    def role(self) -> Role | None:
        """If all its uses agree."""
        ways = {x and (x.side, x.is_turned, *x.product[2:6]) for x in self.roles}
        return min(self.roles, key=str) if len(ways) == 1 else None

    def place(self, k: Index) -> tuple[Index, Index]:
        return (k if self.axis == 0 else self.row), (k if self.axis == 1 else self.col)


@dataclass(eq=False)
class Site:
    """A `group.load`, or a pipeline, in the kernel's text."""

    loads: tuple[Load, ...]
    steps: Range | None = None  # of a pipeline
    stages: int | None = None
    sync: int = 0
    is_foreign: bool = False  # its loop is another front end's, so nothing can be added before it or at a trip's end
    number: int = 0
    depth: int = 0  # of the loops and branches around its tiles
    loops: int = 0  # around it, without a pipeline's own
    first: int = 0  # the operations between which its tiles are in use
    last: int = 0
    known: Any = field(default=None, repr=False)  # the same site in the survey

    def role_of(self, load: Load) -> Any:
        return self.known.loads[self.loads.index(load)].role


class Schedule(NamedTuple):
    persistent: bool | None = None
    resident: int | None = None
    turns: int = 1


class Variable(NamedTuple):
    read: Callable[[], GroupTile]
    write: Callable[[GroupTile], None]


@dataclass
class Region:
    """A run-time loop or branch of the kernel."""

    condition: Scalar | None
    is_loop: bool
    carried: list[tuple[Shape, DType]] = field(default_factory=list)
    sites: list[Site] = field(default_factory=list)  # those from just outside, whose tiles it uses
    endings: list[Callable[[], None]] = field(default_factory=list)  # of a trip or an arm


def _nothing(_share: Any) -> Tile:
    raise AssertionError("a survey works out no tile")


def _bytes(tiles: list[tuple[Shape, DType]]) -> int:
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in tiles)


def _replaced(values: Sequence[Any], others: Sequence[Any], likes: Sequence[Any]) -> list[Any]:
    """With `others` in the places where `likes` has group tiles."""
    rest = iter(others)
    return [next(rest) if isinstance(like, GroupTile) else x for x, like in zip(values, likes, strict=True)]


def _among(values: Sequence[Any], likes: Sequence[Any]) -> list[Any]:
    return [x for x, like in zip(values, likes, strict=True) if isinstance(like, GroupTile)]


class WorkGroup:
    def __init__(self, emit: "Emitter") -> None:
        self.emit = emit
        self.sites: list[Site] = []
        self.products: list[Product] = []
        self.shapes: list[tuple[Shape, DType, Any]] = []  # of the tiles that operations take, with their layouts
        self.stores: list[tuple[Any, Index, Index, Shape]] = []
        self.schedule = Schedule()
        self.is_chained = False  # a product takes the result of another
        self.reductions: list[int] = []  # the axis of each
        self.reshapes = 0  # bytes of the tiles that are sliced or transposed, and may so need local memory
        self.main_loops = 0  # the calls of `group.gemm`
        self.is_in_main_loop = False
        self.has_own_tiles = False  # outside those calls
        self.most_held: list[tuple[Shape, DType]] = []  # the tiles that loops and a product hold at once, at most
        self.regions: list[Region] = []
        self.tick = 0  # counts the operations
        self.uneven: dict[int, tuple[str, Any]] = {}  # by the id of its register, each value that differs by sub-group
        self.has_barriers = self.asks_size = False  # and whether the kernel tells its sub-groups apart, or counts them
        self.is_foreign = False  # another front end has the loops and branches, so any point may be in a loop
        self.is_busy = False  # with an operation, whose own loops and branches are no regions

    @property
    def is_used(self) -> bool:
        return bool(self.shapes)

    @property
    def is_open(self) -> bool:
        """Whether the number of sub-groups is the compiler's to choose, as the survey shows.

        A kernel that only calls `group.gemm` may count on having one, in whatever else it stores.
        """
        is_alone = self.main_loops == 1 and not self.emit.written
        return self.emit.is_open and not self.asks_size and (self.has_own_tiles or is_alone)

    @property
    def loops(self) -> int:
        return sum(region.is_loop for region in self.regions) + self.is_foreign

    def run(self, kernel: Callable[[], None]) -> None:
        kernel()

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """Around the code that an operation emits."""
        was_busy, self.is_busy = self.is_busy, True
        yield
        self.is_busy = was_busy

    @contextlib.contextmanager
    def using(self, *tiles: GroupTile, roles: Sequence[Role] = ()) -> Iterator[None]:
        """Around one operation of the kernel's. Its first tiles may have `roles`."""
        if self.is_busy:
            raise TypeError("a loader or a writer is called by one sub-group at a time, so it can use no group tile")
        self.tick += 1
        self.has_own_tiles |= bool(tiles) and not self.is_in_main_loop
        for x, role in zip(tiles, [*roles, *[None] * len(tiles)], strict=False):
            self.shapes += [(x.shape, x.dtype, x.layout)] * (role is None or x.load is None)
            for load in x.loads:
                load.roles.add(role if x.load is load else None)
                load.site.last = self.tick
                if load.site.depth < len(self.regions):
                    self.regions[load.site.depth].sites.append(load.site)
        with self.aside():
            yield
        self.tidy()

    def check_together(self, action: str, allowed: str = "") -> None:
        """Refuses an operation that only some of the sub-groups may come to, since they would wait for ever."""
        waiting = [region.condition.register for region in self.regions if region.condition is not None]
        seen: set[int] = set()
        while waiting and self.emit.guarded and self.uneven and not self.is_in_main_loop:
            if id(x := waiting.pop()) not in seen:
                seen.add(id(x))
                if id(x) not in self.uneven:
                    waiting += [y for y, _ in getattr(x, "incomings", [])] or getattr(x, "operands", [])
                elif (cause := self.uneven[id(x)][0]) != allowed:
                    raise TypeError(
                        f"{action} needs all sub-groups, but a loop or `if` around it depends on {cause}; move it out"
                    )

    def wrote(self) -> None:
        """The last operation has changed memory that the kernel can see."""

    def tidy(self) -> None:
        """Comes after each operation, loop and branch."""

    def blank(self, shape: Shape, dtype: DType, layout: Any = None) -> GroupTile:
        x = GroupTile(shape, dtype, _nothing)
        x.layout = layout
        return x

    # What a target defines

    def member(self) -> Scalar:
        """This sub-group's number among those that hold the tiles."""
        return Scalar(dtypes.int32, self.emit.builtins.sub_group_id(), NATURAL)

    def get(self, source: Any, row: Index, col: Index, shape: Shape, hints: Any) -> Tile | None:
        """A sub-group's part of a tile, if the target has a way of its own to load it."""
        return None

    def put(self, out: Any, row: Index, col: Index, x: Tile, hints: Any) -> bool:
        """Stores a sub-group's part of a tile, if the target has a way of its own. Only a fence then shows it."""
        return False

    def fetch(self, site: Site, k: Index = None) -> list[GroupTile]:
        """The tiles of a load, or of one step of a pipeline."""
        return [self.blank(load.shape, load.source.dtype) for load in site.loads]

    def trips(self, site: Site, step: Callable[[Index], Any]) -> Iterator[Trips]:
        """The loops of a pipeline. `step` gives what a trip gets."""
        assert site.steps is not None
        yield Trips(site.steps, step)

    def prefetch(self, source: Any, row: Index, col: Index, shape: Shape, layout: Any) -> None: ...

    def hold(self, x: GroupTile) -> GroupTile:
        return self.blank(x.shape, x.dtype, x.layout).like(x)

    def slice(self, x: GroupTile, rows: range, cols: range) -> GroupTile:
        result = GroupTile((len(rows), len(cols)), x.dtype, _nothing, [x])
        result.layout = x.layout
        return result

    def store(self, out: Any, row: Index, col: Index, x: GroupTile, hints: Any) -> None: ...

    def multiply(self, a: GroupTile, b: GroupTile, acc: GroupTile, engine: str) -> GroupTile:
        return self.blank(acc.shape, acc.dtype, acc.layout)

    def reduce(self, x: GroupTile, op: reduce_op, axis: int, skip_nan: bool, is_final: bool) -> GroupTile:
        """Unless it `is_final`, each bin keeps a value of its own."""
        return self.blank((1, x.shape[1]) if axis == 0 else (x.shape[0], 1), x.dtype, x.layout)

    def local_max(self, x: GroupTile) -> Scalar:
        zero = scalar(0, x.dtype).register
        return Scalar(x.dtype, self.emit.code.select(scalar(True).register, zero, zero))

    def crossing(self, x: GroupTile, like: GroupTile) -> Value:
        """What stands for the tile where paths join. It gets the layout of `like`."""
        return scalar(0, dtypes.int32)

    def arrived(self, like: GroupTile, value: Value, sources: Sequence[GroupTile] = ()) -> GroupTile:
        """The inverse of `crossing`. After a branch it is one of `sources`."""
        return self.blank(like.shape, like.dtype, like.layout)

    def entering(self, tiles: list[GroupTile]) -> list[Value]:
        """The values that a loop starts with."""
        return [self.crossing(x, x) for x in tiles]

    def carried(self, heads: list[GroupTile], results: list[GroupTile]) -> list[Value]:
        """The values that a trip passes on."""
        return list(map(self.crossing, results, heads))

    def left(self, heads: list[GroupTile]) -> None:
        """Comes just after a loop."""

    def branching(self, tiles: list[GroupTile]) -> None:
        """Comes just before a branch that may assign these tiles."""

    def variable(self, like: GroupTile) -> Variable:
        """For another front end: a place in the kernel's own layout, which any of its blocks can read and write."""
        return Variable(lambda: self.blank(like.shape, like.dtype), lambda _: None)

    def leave_block(self) -> None:
        """Comes last in each block of such a front end."""

    def finish(self) -> None:
        """Comes last in the kernel."""

    def ending(self) -> None:
        """Comes last in a trip or an arm."""
        endings, self.regions[-1].endings = self.regions[-1].endings, []
        for end in endings:
            end()

    # The operations

    def open(self, site: Site) -> Site:
        site.number, site.loops = len(self.sites), self.loops
        self.sites.append(site)
        for load in site.loads:
            load.site = site
        return site

    def take(self, site: Site, k: Index = None) -> list[GroupTile]:
        with self.using():
            site.depth, site.first, site.last = len(self.regions), self.tick, self.tick
            tiles = self.fetch(site, k)
        for x, load in zip(tiles, site.loads, strict=True):
            x.load, x.loads = load, frozenset([load])
        return tiles

    def rewrites(self, out: Any) -> bool:
        """Whether the kernel also loads group tiles from this surface's memory. Only a survey can tell."""
        return False

    def mma(self, a: GroupTile, b: GroupTile, acc: GroupTile, engine: str) -> GroupTile:
        self.check_together("a work-group's mma")
        for x in a, b, acc:
            if any(extent is not None for extent in x.check_whole("multiply").extents):
                raise TypeError("mma takes no clipped tile; load it without `clip`, which gives zeros outside")
        computed = a.load is None, b.load is None
        product = Product(acc.shape, a.shape[1], (a.dtype, b.dtype), acc.dtype, engine, acc.layout, computed)
        self.products.append(product)
        self.is_chained |= a.follows_product or b.follows_product
        held = [x for region in self.regions for x in region.carried]
        held += [(acc.shape, acc.dtype)] * (acc.is_zero or (acc.shape, acc.dtype) not in held)
        self.most_held = max(self.most_held, held, key=_bytes)
        with self.using(a, b, acc, roles=[Role(LEFT, a.is_turned, product), Role(RIGHT, b.is_turned, product)]):
            result = self.multiply(a, b, acc, engine)
        result.follows_product = True
        return result

    # Control flow

    def _leave(self, region: Region) -> None:
        self.tick += 1
        for site in region.sites:
            site.last = self.tick
        self.tidy()

    def loop(
        self, start: list[Value], test: Callable[[list[Value]], Scalar], body: Callable[[list[Value]], list[Value]]
    ) -> None:
        if self.is_busy:
            self.emit.loop(start, test, body)
            return
        tiles, heads = _among(start, start), list[GroupTile]()
        region = Region(None, True, [(x.shape, x.dtype) for x in tiles])
        with self.using(*tiles):
            firsts = self.entering(tiles)

        def tested(values: list[Value]) -> Scalar:
            self.regions.append(region)
            for like, value in zip(tiles, _among(values, start), strict=True):
                heads.append(self.arrived(like, value).like(like.unclipped()))
            region.condition = test(_replaced(values, heads, start))
            return region.condition

        def trip(values: list[Value]) -> list[Value]:
            results = body(_replaced(values, heads, start))
            with self.using(*_among(results, start)):
                passed = self.carried(heads, _among(results, start))
                self.ending()
            self.regions.pop()
            return _replaced(results, passed, start)

        self.emit.loop(_replaced(start, firsts, start), tested, trip)
        with self.aside():
            self.left(heads)
        self._leave(region)

    def branch(
        self,
        condition: Scalar,
        arm: Callable[[int], None],
        results: Callable[[int], list[Value]],
        assigned: Sequence[Any] = (),
    ) -> list[Value]:
        """`assigned` has what the variables that the arms assign hold before."""
        if self.is_busy:
            return self.emit.branch(condition, arm, results)
        regions, sides = [Region(condition, False) for _ in range(2)], list[list[Value]]()
        with self.using(*(tiles := _among(assigned, assigned))):
            self.branching(tiles)

        def inside(side: int) -> None:
            self.regions.append(regions[side])
            arm(side)
            self.regions.pop()

        def passed(side: int) -> list[Value]:
            self.regions.append(regions[side])
            sides.append(values := results(side))
            with self.using(*_among(values, values)):
                crossed = list(map(self.crossing, _among(values, values), _among(sides[0], values)))
                self.ending()
            self.regions.pop()
            return _replaced(values, crossed, values)

        merged = self.emit.branch(condition, inside, passed)
        regions[0].sites += regions[1].sites
        self._leave(regions[0])
        pairs = zip(*(_among(values, sides[0]) for values in (*sides, merged)), strict=True)
        joined = [self.arrived(x, value, (x, y)).like(x.unclipped()) for x, y, value in pairs]
        return _replaced(merged, joined, sides[0])
