"""What all targets share: a kernel's entry, its control flow, and the order in which lazy loads meet memory."""

import collections
import contextlib
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from llvmlite import ir

from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.compiler import half_atomics
from xetile.compiler.arithmetic import Arithmetic
from xetile.compiler.builtins import Builtins
from xetile.compiler.code import GLOBAL, LOCAL, Code, stored_type
from xetile.compiler.descriptors import Pointer
from xetile.compiler.elements import Elements
from xetile.compiler.hints import Hints
from xetile.compiler.snapshots import Snapshot
from xetile.compiler.values import Fragment, Index, Register, Scalar, Tile, Value, scalar
from xetile.compiler.windows import Window
from xetile.compiler.work_group import WorkGroup
from xetile.core import Backend
from xetile.hardware.enums import atomic_op, reduce_op


@dataclass
class _Place:
    """A point in the kernel, where code can still be added."""

    block: Any
    regions: tuple[int, ...]  # the loops and branch arms around it
    epoch: int  # changes wherever memory may


@dataclass
class LoadPoint:
    """Where in the kernel a load was asked for, and those of its parts that are emitted already."""

    place: _Place
    continuation: Any
    late: dict[Any, Any] = field(default_factory=dict)
    early: dict[Any, Any] = field(default_factory=dict)


class Emitter(ABC):
    math: Arithmetic
    builtins: Builtins
    grid: tuple[Index, ...] = (None,)
    sub_groups = 1
    is_open = False  # the launch leaves the number of sub-groups to the compiler
    guarded = False  # the kernel is a user's, who vouches for nothing
    written_arrays: frozenset[str] = frozenset()  # of a user's kernel, once it has run
    may_flush = False  # `mma` may count subnormal numbers as zero, since its caller finds where that shows
    real = dtypes.float32  # the default type of floats
    log: Any = None  # for `tile.print` and `tile.check`
    snapshot: Snapshot | None = None  # of the objects outside a user's kernel, when its staging began
    live_descriptors = named_barriers = 0  # so far
    line = ""  # of the user's source, where another front end is at work
    link: Callable[[str], str] = str  # completes the module's text with the functions of that front end

    def __init__(self, target: Backend, code: Code) -> None:
        self.target, self.code = target, code
        self._serial = itertools.count(1)
        self._regions: tuple[int, ...] = (0,)
        self._epoch = self.local_bytes = 0
        self._load_points: list[LoadPoint] = []
        self._replaying = False
        self.gathers: dict[str, None] = {}  # the accesses that take no block message, each with its reason
        self.loop_facts: dict[Any, Any] = {}  # what a loop's body has shown of its variables, for the next staging
        self.visits: collections.Counter[object] = collections.Counter()  # of each loop's statement
        self.borrowed: list[tuple[list[Any], list[Any]]] = []  # the lists that loops write to, and what they held
        self.arrays: dict[str, Register] = {}  # the address of each of the launch's, by name
        self.written: list[Register] = []  # the pointers that the tile language has stored through
        self.writes_by_address = False  # through a pointer that belongs to none of the launch's arrays
        self.group = WorkGroup(self)
        self.wanted_maps: list[Any] = []  # for a copy engine, of the arrays: the launch passes them after its own

    def work_group(self, survey: WorkGroup) -> WorkGroup:
        """The lowering of a surveyed kernel's group tiles. It sets `sub_groups`, where the launch left that open."""
        raise NotImplementedError

    # Lazy evaluation

    def once(self, memo: dict[Any, Any], key: Any, emit: Callable[[], Any]) -> Any:
        """`emit()`, or its earlier result if that is still in scope."""
        if key not in memo or memo[key][0] not in self._regions:
            memo[key] = self._regions[-1], emit()
        return memo[key][1]

    @property
    def regions(self) -> tuple[int, ...]:
        """Tells apart the loops and branch arms around this point."""
        return self._regions

    @property
    def epoch(self) -> int:
        """Changes wherever memory may."""
        return self._epoch

    @property
    def is_outermost(self) -> bool:
        """Whether no run-time loop or branch is around this point."""
        return len(self._regions) == 1

    def _here(self) -> _Place:
        return _Place(self.code.block, self._regions, self._epoch)

    def _go(self, place: _Place) -> None:
        self.code.position_at_end(place.block)
        self._regions, self._epoch = place.regions, place.epoch

    @contextlib.contextmanager
    def _visiting(self, place: _Place) -> Iterator[None]:
        home = self._here()
        self._go(place)
        yield
        place.block = self.code.block
        self._go(home)

    def load_point(self) -> LoadPoint:
        self._load_points.append(LoadPoint(self._here(), self.code.append_basic_block()))
        self.code.position_at_end(self._load_points[-1].continuation)
        return self._load_points[-1]

    def memory_changed(self) -> None:
        self._epoch = next(self._serial)

    def is_fresh(self, window: Window) -> bool:
        """Whether memory still holds what it held when the load was asked for."""
        return bool(window.load_point.place.epoch == self._epoch)

    @contextlib.contextmanager
    def earlier(self, load_point: LoadPoint) -> Iterator[None]:
        """Code goes to that point meanwhile."""
        with self._visiting(load_point.place):
            yield

    def read(self, load_point: LoadPoint, key: Any, emit: Callable[[], Any]) -> Any:
        if load_point.place.epoch == self._epoch and not self._replaying:
            return self.once(load_point.late, key, emit)
        if key not in load_point.early:
            with contextlib.nullcontext() if self._replaying else self._visiting(load_point.place):
                outer, self._replaying = self._replaying, True
                load_point.early[key] = emit()
                self._replaying = outer
        return load_point.early[key]

    def close(self) -> None:
        self.code.ret_void()
        for load_point in self._load_points:
            self.code.position_at_end(load_point.place.block)
            self.code.branch(load_point.continuation)

    # Control flow

    def enter_block(self, block: Any) -> None:
        """Goes on in a block of another front end's, which any other may lead to."""
        self._go(_Place(block, (0, next(self._serial)), next(self._serial)))

    def registers(self, x: Tile) -> list[Register]:
        """A tile as it crosses control flow."""
        return [x(*cell) for cell in x.cells]

    def from_registers(self, like: Tile, registers: list[Register]) -> Tile:
        return Tile(like.shape, like.dtype, lambda row, block: registers[row * like.blocks + block])

    def hold(self, resident: int) -> None:  # noqa: B027
        """Limits the registers, so that a core can hold so many work-groups, on a target where that is open."""

    def settle(self, x: Tile) -> Tile:
        """The tile, with its registers emitted here, so that the branches that follow share them."""
        return settled(x, {cell: x(*cell) for cell in x.cells})

    def touch(self, x: Tile) -> None:
        """Emits a tile's registers now. Otherwise a store follows their recipes by recursion, which has a limit."""
        for cell in x.cells:
            x(*cell)

    def _flatten(self, values: Sequence[Any]) -> list[list[Register]]:
        return [self.registers(x) if isinstance(x, Tile) else [x.register] for x in values]

    def _merge(self, likes: Sequence[Any], registers: list[list[Register]]) -> tuple[list[Value], list[list[Any]]]:
        phis = [[self.code.phi(x.type) for x in group] for group in registers]
        pairs = zip(likes, phis, strict=True)
        return [self.from_registers(x, p) if isinstance(x, Tile) else Scalar(x.dtype, p[0]) for x, p in pairs], phis

    @staticmethod
    def _feed(phis: list[list[Any]], registers: list[list[Register]], block: Any) -> None:
        for phi, register in zip(itertools.chain(*phis), itertools.chain(*registers), strict=True):
            phi.add_incoming(register, block)

    def loop(
        self, start: list[Value], test: Callable[[list[Value]], Scalar], body: Callable[[list[Value]], list[Value]]
    ) -> list[Value]:
        code, registers = self.code, self._flatten(start)
        before, (head, inside, after) = self._here(), (code.append_basic_block() for _ in range(3))
        code.branch(head)
        self._go(_Place(head, (*before.regions, next(self._serial)), next(self._serial)))
        values, phis = self._merge(start, registers)
        self._feed(phis, registers, before.block)
        code.cbranch(test(values).register, inside, after)
        code.position_at_end(inside)
        registers = self._flatten(body(values))
        self._feed(phis, registers, code.block)
        code.keep_rolled(code.branch(head))
        self._go(_Place(after, before.regions, next(self._serial)))
        return values

    def branch(
        self, condition: Scalar, arm: Callable[[int], None], results: Callable[[int], list[Value]]
    ) -> list[Value]:
        """Emits both arms, and then asks each for the values that it passes on."""
        code, before = self.code, self._here()
        *starts, after = (code.append_basic_block() for _ in range(3))
        code.cbranch(condition.register, *starts)
        ends, passed = [], []
        for side, start in enumerate(starts):
            self._go(_Place(start, (*before.regions, next(self._serial)), before.epoch))
            arm(side)
            ends.append(self._here())
        for side, end in enumerate(ends):
            with self._visiting(end):
                likes = results(side)
                passed.append(self._flatten(likes))
                code.branch(after)
        unchanged = all(end.epoch == before.epoch for end in ends)
        self._go(_Place(after, before.regions, before.epoch if unchanged else next(self._serial)))
        values, phis = self._merge(likes, passed[0])
        for registers, end in zip(passed, ends, strict=True):
            self._feed(phis, registers, end.block)
        return values

    # Memory

    def wide(self, index: Index) -> Register:
        return scalar(index, dtypes.int64).register

    def elements(self, pointer: Pointer) -> Elements:
        return Elements(pointer.dtype, pointer.register, *(x.register for x in pointer.stored or ()))

    def offset(self, pointer: Pointer, count: Register) -> Register:
        return self.elements(pointer).address(self.code, count)

    def retype(self, pointer: Register, dtype: DType) -> Register:
        return self.code.as_pointer_to(pointer, stored_type(dtype))

    def pointer_to(self, address: Register, dtype: DType) -> Register:
        """Into global memory. The driver's compiler can see that it is no array's of the launch."""
        return self.code.inttoptr(address, stored_type(dtype).as_pointer(GLOBAL))

    def is_local(self, pointer: Register) -> bool:
        return bool(pointer.type.addrspace == LOCAL)

    def private_memory(self, count: int, dtype: DType) -> Register:
        return self.code.private(stored_type(dtype), count)

    def local_memory(self, count: int, dtype: DType) -> Register:
        self.local_bytes += count * dtype.itemsize
        if self.local_bytes > self.target.local_memory:
            raise ValueError(
                f"count: {self.local_bytes:,} bytes of local memory in all exceed {self.target.name}'s "
                f"{self.target.local_memory:,}; use smaller tiles"
            )
        return self._place_local(count, dtype)

    def shared_with_front_end(self) -> None:
        """Another front end reads and writes local memory too, unseen by an emulator."""
        return

    def local_matrix(self, memory: Pointer, shape: tuple[int, int]) -> Pointer:
        """The base of a row-major matrix in this memory."""
        return memory

    def _place_local(self, count: int, dtype: DType) -> Register:
        kind = ir.ArrayType(stored_type(dtype), count)
        memory = ir.GlobalVariable(self.code.module, kind, f"local_{next(self._serial)}", LOCAL)
        memory.linkage, memory.initializer, memory.align = "internal", kind(ir.Undefined), 64
        return self.retype(memory, dtype)

    def atomic(self, op: atomic_op, dtype: DType, pointer: Register, operands: list[Register], hints: Hints) -> Any:
        if dtype.itemsize == 2:
            return half_atomics.on_half(self.builtins, self.math, op, dtype, pointer, operands, hints)
        return self.builtins.atomic(op, pointer, operands, hints)

    def named_barrier(self, producers: int, consumers: int, members: int) -> Callable[[bool, bool], None]:
        """A function that signals a new barrier as a producer, a consumer or both. A consumer then waits."""
        raise TypeError(
            f"{self.target} has no named barriers, which need the hardware of pvc, bmg or sm_90; use tile.barrier()"
        )

    # What each target defines

    @abstractmethod
    def splat(self, x: Register) -> Register:
        """A scalar in every column of a register."""

    @abstractmethod
    def columns(self, block: int) -> Register:
        """The numbers of a block's columns."""

    @abstractmethod
    def exchange(self, x: Register, mask: int) -> Register: ...

    @abstractmethod
    def permute(self, x: Register, first: int, step: int) -> Register:
        """Column j gets column `first + j * step`, round the register."""

    @abstractmethod
    def element(self, x: Tile, row: int, col: int) -> Register: ...

    @abstractmethod
    def transposed(self, x: Tile) -> Tile: ...

    @abstractmethod
    def to_vnni(self, x: Tile) -> Tile: ...

    @abstractmethod
    def unpack(self, word: Register, index: int, dtype: DType) -> Register: ...

    @abstractmethod
    def load(self, window: Window) -> Tile: ...

    @abstractmethod
    def store(self, window: Window, x: Tile) -> None: ...

    @abstractmethod
    def prefetch(self, window: Window) -> None: ...

    @abstractmethod
    def gather(self, base: Pointer, offsets: Tile, mask: Tile, hints: Hints) -> Tile: ...

    @abstractmethod
    def scatter(self, base: Pointer, offsets: Tile, mask: Tile, x: Tile, hints: Hints) -> None: ...

    @abstractmethod
    def atomic_scatter(
        self, op: atomic_op, base: Pointer, offsets: Tile, mask: Tile, operands: list[Tile], hints: Hints
    ) -> Tile: ...

    @abstractmethod
    def depth(self, a: DType, b: DType, acc: DType, engine: str) -> int:
        """Of K, in one instruction."""

    @abstractmethod
    def mma(self, a: Tile, b: Tile, acc: Tile, engine: str) -> Tile: ...

    def lane_extreme(self, op: reduce_op) -> Callable[[Register], Register] | None:
        """The instruction, if there is one, that gives a register's least or greatest float, not counting NaN."""
        return None

    folds_by_lane = False  # a register of a tile with one column may hold a value for each lane

    # What a target with fragments defines

    def fragment(self, x: Tile, at: Fragment) -> Register:
        """From the tile's rows."""
        raise NotImplementedError

    def reduce_fragments(self, x: Tile, combine: Callable[[Any, Any], Any]) -> Tile:
        """Along the rows, of a tile whose columns are whole fragments."""
        raise NotImplementedError

    def place(self, at: Fragment) -> tuple[Scalar, Scalar]:
        """The row and the column of each lane's element."""
        raise NotImplementedError

    def map_parameter(self, number: int) -> Scalar:
        """The address of one of the kernel's tensor maps."""
        raise NotImplementedError

    # What a target that stages operands defines

    def gather_runs(self, base: Pointer, offsets: Tile, valid: Any, count: int, is_skewed: bool = False) -> Tile:
        """Each column has the `count` neighbours from its offset on, or zeros. Its offset is always safe to read."""
        raise NotImplementedError

    # What a target with `habits.loads_runs` defines

    def fold(self, a: Tile, b: Tile, acc: Tile) -> Tile:
        raise TypeError(f"fold serves the CPU's dot products; on {self.target.name}, use mma")

    def load_runs(self, runs: list[tuple[Pointer, Any]], count: int) -> Tile:
        """A row of `count` neighbours from each pointer, or zeros if it is not valid."""
        raise TypeError(f"runs serve the CPU's vectors; on {self.target.name}, use gather")

    def store_runs(self, runs: list[tuple[Pointer, Any]], x: Tile, hints: Hints) -> None:
        raise TypeError(f"runs serve the CPU's vectors; on {self.target.name}, use scatter")


def settled(like: Tile, registers: dict[tuple[int, int], Register]) -> Tile:
    """A tile of registers that are already emitted."""
    return Tile(like.shape, like.dtype, lambda row, block: registers[row, block])
