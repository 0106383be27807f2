"""The emitter for sm_90. A sub-group is a warp of 32 lanes.

A tile has rows, as on any GPU, and fragments, as the tensor cores want them. Each is emitted only when it is needed.
Loads and element-wise operations give either for the same price; otherwise the lanes trade registers.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llvmlite import ir

from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.compiler.code import I8, I32, I64, LOCAL, size_of
from xetile.compiler.descriptors import Pointer
from xetile.compiler.elements import from_memory, to_memory
from xetile.compiler.hints import Hints
from xetile.compiler.operations import to_tf32
from xetile.compiler.values import Fragment, Register, Scalar, Value
from xetile.compiler.windows import Window
from xetile.compiler.work_group import WorkGroup
from xetile.core import Backend, Parameters, round_up
from xetile.targets.cuda import memory
from xetile.targets.cuda.arithmetic import CudaArithmetic
from xetile.targets.cuda.builtins import CudaBuiltins
from xetile.targets.cuda.code import MAP, PtxCode
from xetile.targets.cuda.instructions import ROW, is_double_product, type_names
from xetile.targets.cuda.offline import Needs
from xetile.targets.cuda.tiling import room_of
from xetile.targets.cuda.work_group import CudaWorkGroup
from xetile.targets.gpu.emitter import Lanes
from xetile.tile import Shape, Tile

Recipe = Callable[[Fragment], Register]


class Cuda(Lanes):
    code: PtxCode
    math: CudaArithmetic
    builtins: CudaBuiltins
    loads_fragments = False  # where it is known that they will meet fragments
    _awaits = False
    outbox: Any = None  # for the stores that the copy engine makes
    given_slots = 0  # in it, that a main loop's writer needs
    warps, cluster, resident = 0, 1, 0  # as in `Needs`, where they differ from those of a plain kernel

    def __init__(self, target: Backend, parameters: Parameters) -> None:
        super().__init__(target, code := PtxCode.of(parameters))
        self.math, self.builtins = CudaArithmetic(code), CudaBuiltins(code)
        self.lane, self.warp = (Scalar(dtypes.int32, x) for x in (self.builtins.lane(), self.builtins.sub_group_id()))
        self.maps, self._least_resident = len(parameters.maps), 0
        self._joins, self._in_fragments, self.placed_bytes = itertools.count(), dict[Any, bool](), 0
        self._local = ir.GlobalVariable(code.module, ir.ArrayType(I8, 0), "local_memory", LOCAL)
        self._local.align = 1024  # the 128-byte swizzle repeats at that distance
        self._places: list[int] = []  # of the kernel's own local memory, in the order of its requests
        self._replayed: Iterator[int] | None = None

    def work_group(self, survey: WorkGroup) -> WorkGroup:
        return CudaWorkGroup(self, survey)

    @contextlib.contextmanager
    def as_feeder(self, feeder: WorkGroup) -> Iterator[None]:
        """The kernel is staged again meanwhile, for the warps that fill its rings."""
        worker, self.group, self._replayed = self.group, feeder, iter(self._places)
        self.builtins.is_feeder = feeder.is_busy = True
        self.local_bytes = self.named_barriers = 0
        yield
        self.group, self.builtins.is_feeder = worker, False

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        """What depends on the lane stays here meanwhile. LLVM would keep it in registers through the loops around."""
        before = self.lane
        self.lane = Scalar(dtypes.int32, self.code.ptx("mov.u32 $0, %laneid;", results=[I32])[0]) & 31
        self.builtins.own_lane = self.lane.register
        yield
        self.lane, self.builtins.own_lane = before, before.register

    def map_parameter(self, number: int) -> Scalar:
        return Scalar(dtypes.int64, self.code.pure(f"mov.b64 $0, {MAP}{number}; cvta.param.u64 $0, $0;", I64))

    def wanted_map(self, request: Any) -> Scalar:
        self.wanted_maps += [request] * (request not in self.wanted_maps)
        return self.map_parameter(self.maps + self.wanted_maps.index(request))

    all_maps = property(lambda self: self.maps + len(self.wanted_maps))

    @property
    def needs(self) -> Needs:
        return Needs(self.placed_bytes, self.warps or self.sub_groups, self.resident, self.cluster)

    @property
    def directives(self) -> str:
        lines = [f".maxntid {32 * self.needs.warps}, 1, 1"]
        lines += [f".minnctapersm {self._least_resident}"] * bool(self._least_resident)
        return "\n".join(lines + [".explicitcluster", f".reqnctapercluster {self.cluster}, 1, 1"] * (self.cluster > 1))

    def hold(self, resident: int) -> None:
        self._least_resident = self._least_resident or resident

    def await_earlier(self) -> None:
        """A kernel may start before the one before it has ended. It must touch no array until here, but to prefetch.

        A kernel that does not call this waits at its start.
        """
        self._awaits = True
        self.code.ptx("griddepcontrol.wait; griddepcontrol.launch_dependents;")

    def close(self) -> None:
        """The module's text is the kernel's key, so it must hold all that the PTX does."""
        if not self._awaits:
            with self.code.goto_block(first := self.code.function.entry_basic_block):
                self.code.position_at_start(first)
                self.await_earlier()
        self.code.module.add_named_metadata("launch", [f"{self.directives} {self.needs} {self.wanted_maps}"])
        super().close()

    def _reserve(self, size: int, alignment: int) -> int:
        start = round_up(self.placed_bytes, alignment)
        self.placed_bytes = start + size
        if self.placed_bytes > self.target.local_memory:
            raise ValueError(
                f"its group tiles and local memory need more than the {self.target.local_memory:,} bytes of sm_90; "
                "use smaller tiles"
            )
        return int(start)

    def _local_at(self, start: int, dtype: DType) -> Register:
        return self.retype(self.code.at(self.retype(self._local, dtypes.uint8), start), dtype)

    def has_room(self, size: int, resident: int) -> bool:
        return self.placed_bytes + size <= room_of(resident)

    def own_memory(self, count: int, dtype: DType) -> Register:
        """Local memory that only the warps which multiply use."""
        return self._local_at(self._reserve(count * dtype.itemsize, 16), dtype)

    def local_address(self, size: int, alignment: int = 16) -> Scalar:
        return Scalar(
            dtypes.int32, self.code.ptrtoint(self._local_at(self._reserve(size, alignment), dtypes.uint8), I32)
        )

    def _place_local(self, count: int, dtype: DType) -> Register:
        """A loader or a writer is not staged for the feeding warps, so what it asks for is not theirs."""
        if self._replayed is not None:
            return self._local_at(next(self._replayed), dtype)
        start = self._reserve(count * dtype.itemsize, 16)
        self._places += [start] * (not self.group.is_busy)
        return self._local_at(start, dtype)

    # The two layouts

    def place(self, at: Fragment) -> tuple[Scalar, Scalar]:
        single, paired = self.lane >> 2, (self.lane & 3) * 2 + at.half
        return (paired + at.row, single + at.col) if at.turned else (single + at.row, paired + at.col)

    def _reordered(self, registers: list[Register], key: Scalar) -> list[Register]:
        """Register i of each lane becomes its register `i ^ key`."""
        for bit in (1 << at for at in range(len(registers).bit_length() - 1)):
            swapped = (key & bit != 0).register
            registers = [self.code.select(swapped, registers[i ^ bit], x) for i, x in enumerate(registers)]
        return registers

    def _traded(
        self, registers: list[Register], key: Scalar, partner: Callable[[Scalar], Scalar], new: Scalar
    ) -> list[Register]:
        """Each lane's register i comes from the lane `partner(i)`, whose `key` is i, and which had it as its `new`."""
        moved = (
            self._across_lanes(x, functools.partial(self.builtins.shuffle, lane=partner(new ^ step).register))
            for step, x in enumerate(self._reordered(registers, key))
        )
        return self._reordered(list(moved), new)

    def from_lane(self, x: Register, lane: Register) -> Register:
        return self._across_lanes(x, lambda y: self.builtins.shuffle(y, lane))

    def fragment(self, x: Tile, at: Fragment) -> Register:
        (block, part), lane = divmod(at.col // 8, 4), self.lane
        rows = [min(at.row + row, x.shape[0] - 1) for row in range(8)]
        if x.shape[0] == 1:
            return self.from_lane(x(0, block), (self.place(at)[1] & 31).register)
        if x.shape[1] == 1 and x.in_fragments and at.turned:
            source = (self.place(at._replace(row=0))[0] << 2).register
            return self.from_lane(x.fragment(Fragment(at.row, 0, 0)), source)
        if x.shape[1] == 1:
            return self._reordered([x(row, 0) for row in rows], self.place(at)[0])[0]

        if x.in_fragments and at.turned:
            return self.once(x._memo, ("other way", at.row, at.col), lambda: self._turned(x, at))[at.half]

        def straight() -> list[Register]:
            return self._traded(
                [x(row, block) for row in rows],
                lane >> 2 & 6 | lane & 1,
                lambda i: (i & 6) << 2 | (lane & 3) << 1 | i & 1,
                lane >> 2,
            )

        def turned() -> list[Register]:
            return self._traded(
                [x(row, block) for row in rows[at.half :: 2]], lane >> 3, lambda i: i << 3 | lane >> 2, lane & 3
            )

        if at.turned:
            return self.once(x._memo, ("turned", at.row, block, at.half), turned)[part]
        return self.once(x._memo, ("straight", at.row, block), straight)[2 * part + at.half]

    def _turned(self, x: Tile, at: Fragment) -> list[Register]:
        """Both halves of a turned fragment, from those of the straight one."""
        halves, lane = [x.fragment(Fragment(at.row, at.col, half)) for half in (0, 1)], self.lane
        return self._traded(halves, lane >> 2 & 1, lambda i: (lane & 3) << 3 | i << 2 | lane >> 3, lane >> 2 & 1)

    def of_fragments(self, shape: Shape, dtype: DType, recipe: Recipe) -> Tile:
        """A tile whose rows come from its fragments."""
        lane, last = self.lane, (shape[1] - 1) & ~7

        def rows(top: int, block: int) -> list[Register]:
            parts = [x.fragment(Fragment(top, min(32 * block + 8 * (i >> 1), last), i & 1)) for i in range(8)]
            return self._traded(parts, lane >> 2, lambda row: row << 2 | lane >> 1 & 3, lane >> 2 & 6 | lane & 1)

        def row(row: int, block: int) -> Register:
            return self.once(x._memo, ("rows", row & ~7, block), lambda: rows(row & ~7, block))[row & 7]

        (x := Tile(shape, dtype, row, recipe)).in_fragments = True
        return x

    def from_fragments(self, shape: Shape, dtype: DType, registers: Sequence[Register]) -> Tile:
        """They are in the order of `fragments_of`, which is that of the tensor cores' sums."""
        found = dict(zip(memory.fragments_of(shape), registers, strict=True))
        return self.of_fragments(shape, dtype, found.get)

    def transposed(self, x: Tile) -> Tile:
        return self.of_fragments(
            x.shape[::-1], x.dtype, lambda at: x.fragment(Fragment(at.col, at.row, at.half, not at.turned))
        )

    def reduce_fragments(self, x: Tile, combine: Callable[[Any, Any], Any]) -> Tile:
        def band(top: int) -> Register:
            parts = [Scalar(x.dtype, x.fragment(at._replace(row=top))) for at in memory.fragments_of((8, x.shape[1]))]
            total = functools.reduce(combine, map(combine, parts[::2], parts[1::2]))
            for mask in 1, 2:
                total = combine(total, Scalar(total.dtype, self.exchange(total.register, mask)))
            return total.register

        return self.of_fragments((x.shape[0], 1), x.dtype, lambda at: None if at.turned else band(at.row))

    def pair(self, x: Tile, at: Fragment) -> Register:
        """Both halves of a fragment in one register."""
        return self.math.joined([to_memory(self.code, x.fragment(at._replace(half=half))) for half in (0, 1)])

    # Control flow

    def registers(self, x: Tile) -> list[Register]:
        return list(map(x.fragment, memory.fragments_of(x.shape))) if x.in_fragments else super().registers(x)

    def from_registers(self, like: Tile, registers: list[Register]) -> Tile:
        if like.in_fragments:
            return self.from_fragments(like.shape, like.dtype, registers)
        return super().from_registers(like, registers)

    def settle(self, x: Tile) -> Tile:
        return self.from_registers(x, self.registers(x))

    def touch(self, x: Tile) -> None:
        self.registers(x)

    def _agreed(self, join: int, values: list[Value]) -> list[Value]:
        """A tile crosses control flow in fragments if it comes so on any path. The next staging knows which do."""

        def agreed(place: int, x: Any) -> Any:
            if not isinstance(x, Tile):
                return x
            twin = Tile(x.shape, x.dtype, x, x.fragment)
            twin.in_fragments = self._in_fragments.setdefault(
                (join, place), x.in_fragments or (join, place) in self.loop_facts
            )
            if x.in_fragments and not twin.in_fragments:
                self.loop_facts[join, place] = True
            return twin

        return [agreed(*item) for item in enumerate(values)]

    def loop(
        self, start: list[Value], test: Callable[[list[Value]], Scalar], body: Callable[[list[Value]], list[Value]]
    ) -> list[Value]:
        join = next(self._joins)
        return super().loop(self._agreed(join, start), test, lambda values: self._agreed(join, body(values)))

    def branch(
        self, condition: Scalar, arm: Callable[[int], None], results: Callable[[int], list[Value]]
    ) -> list[Value]:
        join = next(self._joins)
        return super().branch(condition, arm, lambda side: self._agreed(join, results(side)))

    # Memory

    def load(self, window: Window) -> Tile:
        if window.surface.column_major and window.shape[0] >= (4 if window.shape[1] > 1 else 16):
            return self.load(window.T).T
        accesses = memory.Accesses(self, window)
        x = Tile(window.shape, window.dtype, accesses.row, accesses.fragment)
        x.window, x.in_fragments = window, self.loads_fragments
        return x

    def read_words(
        self, base: Register, address: Register, wanted: Register, count: int, hints: Hints
    ) -> list[Register]:
        return self.builtins.read_words(address, wanted, count, hints)

    def write_words(self, address: Register, wanted: Register, words: list[Register], hints: Hints) -> None:
        self.builtins.write_words(address, wanted, words, hints)

    def _pack(self, parts: list[Register]) -> Register:
        return self.math.joined(parts)

    def store(self, window: Window, x: Tile) -> None:
        if self.builtins.is_feeder:
            return
        if window.surface.column_major and window.shape[0] >= 4 and (x.flipped is not None or not x.in_fragments):
            window, x = window.T, x.T
        memory.Accesses(self, window).store(x)

    def named_barrier(self, producers: int, consumers: int, members: int) -> Callable[[bool, bool], None]:
        operands = f"{self.named_barriers}, {32 * members}"

        def signal(_produces: bool, consumes: bool) -> None:
            if not self.builtins.is_feeder:
                self.code.ptx(f"bar.warp.sync -1; bar.{'sync' if consumes else 'arrive'} {operands};")

        return signal

    def prefetch(self, window: Window) -> None:
        if not self.builtins.is_feeder:
            memory.prefetch(self, window.T if window.surface.column_major else window)

    def gather(self, base: Pointer, offsets: Tile, mask: Tile, hints: Hints) -> Tile:
        read = {
            at: self.builtins.read(self.code.at(base.register, offsets(*at)), mask(*at), hints) for at in offsets.cells
        }
        return Tile(offsets.shape, base.dtype, lambda *at: from_memory(self.code, read[at], base.dtype))

    def scatter(self, base: Pointer, offsets: Tile, mask: Tile, x: Tile, hints: Hints) -> None:
        items = [(self.code.at(base.register, offsets(*at)), mask(*at), to_memory(self.code, x(*at))) for at in x.cells]
        self.builtins.converge()
        for item in items:
            self.builtins.write(*item, hints)
        self.builtins.converge()

    def store_swizzled(self, address: Scalar, x: Tile) -> None:
        """Rows of at most 128 bytes, in local memory as a box with the 128-byte swizzle has them."""
        size, code = x.dtype.itemsize, self.code
        if x.in_fragments and size < 8:
            down, across = self.place(Fragment(0, 0, 0))
            items: list[Any] = [
                (at.row, down, across + at.col, self.pair(x, at)) for at in memory.fragments_of(x.shape)[::2]
            ]
        else:
            items = [
                (row & ~7, row & 7, self.lane + 32 * block, to_memory(code, x(row, block))) for row, block in x.cells
            ]
        for top, row, col, value in items:
            place, bits = address + row * ROW + (col * size ^ row << 4), 8 * size_of(value.type)
            given = [place.register, code.zext(value, I32) if bits == 8 else value, (col * size < ROW).register]
            code.ptx(f"{'@$2 ' * (size == 8)}st.shared.b{bits} [$0+{top * ROW}], $1;", given)

    def _atomic_if(self, wanted: Register, *arguments: Any) -> Register:
        self.builtins.converge()
        old = super()._atomic_if(wanted, *arguments)
        self.builtins.converge()
        return old

    # Products

    def mma(self, a: Tile, b: Tile, acc: Tile, engine: str) -> Tile:
        """A sum has no order, so a word may hold any steps of K, as long as they are the same in A and in B."""
        if is_double_product(acc.shape, a.shape[1], acc.dtype, engine):
            left, right = a.astype(acc.dtype), b.T.astype(acc.dtype)
        elif self.target.uses_engine(a.dtype, b.dtype, acc.dtype, engine):
            types = self.target.operand_types(a.dtype, b.dtype, acc.dtype, engine)
            left, right = (
                to_tf32(x) if engine == "tf32" else x.astype(y) for x, y in zip((a, b.T), types, strict=True)
            )
        else:
            return self.multiply_on_fpu(a, b, acc)
        share, (height, width), memo = max(1, 4 // left.dtype.itemsize), acc.shape, dict[Any, Any]()

        def words(x: Tile, top: int, k: int) -> list[Register]:
            top = min(top, (x.shape[0] - 1) & ~7)
            parts = [x.fragment(Fragment(top, k + 8 * (i >> 1), i & 1)) for i in range(2 * share)]
            if x.dtype == dtypes.float64:
                return parts
            return list(
                self.once(
                    memo, (x is left, top, k), lambda: [self.math.joined(parts[i : i + share]) for i in (0, share)]
                )
            )

        sums = dict(zip(places := memory.fragments_of(acc.shape), map(acc.fragment, places), strict=True))
        text = f"mma.sync.aligned.m16n8k{8 * share}.row.col.{type_names(acc.dtype, left.dtype, right.dtype, acc.dtype)}"
        text += " {$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$0, $1, $2, $3};"
        for k, col, top in itertools.product(range(0, a.shape[1], 8 * share), range(0, width, 8), range(0, height, 16)):
            own = [Fragment(top + 8 * (i >> 1), col, i & 1) for i in range(4)]
            rows = itertools.chain(*zip(words(left, top, k), words(left, top + 8, k), strict=True))
            tied = [sums.get(at, sums[own[0]]) for at in own]
            sums |= zip(
                own, self.code.ptx(text, [*rows, *words(right, col, k)], effect="readnone", tied=tied), strict=True
            )
        return self.from_fragments(acc.shape, acc.dtype, [sums[at] for at in places])
