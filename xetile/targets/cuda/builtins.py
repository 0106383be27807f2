"""The instructions of a warp that are not arithmetic: its place, shuffles, barriers, memory accesses and atomics."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from xetile.compiler.code import F32, F64, I8, I16, I32, I64, LOCAL, size_of
from xetile.compiler.hints import Hints
from xetile.hardware.enums import atomic_op, cache_hint, fence_op, fence_scope, memory_kind
from xetile.targets.cuda.code import GROUPS, PtxCode

_SCOPES = {fence_scope.group: "cta", fence_scope.gpus: "sys", fence_scope.system: "sys", fence_scope.sysacq: "sys"}
_CACHING = {cache_hint.uncached: ".cg", cache_hint.streaming: ".cs", cache_hint.read_invalidate: ".cs"}  # by L1's hint
_ATOMICS = {
    "iadd": "add.u", "smin": "min.s", "smax": "max.s", "umin": "min.u", "umax": "max.u", "fadd": "add.f",
    "bit_and": "and.b", "bit_or": "or.b", "bit_xor": "xor.b", "store": "exch.b",
    "cmpxchg": "cas.b", "fcmpxchg": "cas.b",
}  # fmt: skip
_CONSTANTS = {"iinc": 1, "idec": -1, "load": 0}  # these atomics add a constant


class CudaBuiltins:
    code: PtxCode
    virtual_group: Any = None  # in a persistent kernel, the work-group that it stands for now
    meeting: Callable[[], None] | None = None  # in a kernel with rings, its barrier
    is_feeder = False  # the warps that this code is for change no memory

    def __init__(self, code: PtxCode) -> None:
        self.code = code
        self.own_lane = code.and_(thread := self._special("tid.x"), I32(31))
        self._warp = self.broadcast(code.lshr(thread, I32(5)), 0)  # so that the compiler knows it to be uniform

    def _special(self, name: str) -> Any:
        return self.code.external(f"llvm.nvvm.read.ptx.sreg.{name}", I32, attributes=["readnone"])

    def group_id(self) -> Any:
        return self._special("ctaid.x") if self.virtual_group is None else self.virtual_group

    def persistence(self) -> tuple[Any, Any, Any]:
        """This work-group's place among those that the card runs, their count, and that of the launch's."""
        return self._special("ctaid.x"), self._special("nctaid.x"), self.code.pure(f"ld.param.u32 $0, [{GROUPS}];", I32)

    def sub_group_id(self) -> Any:
        return self._warp

    def lane(self) -> Any:
        return self.own_lane

    def broadcast(self, x: Any, lane: int) -> Any:
        return self.shuffle(x, I32(lane))

    def shuffle(self, x: Any, lane: Any) -> Any:
        if size_of(x.type) == 4:
            return self.code.pure("shfl.sync.idx.b32 $0, $1, $2, 31, -1;", x.type, x, lane)
        halves = " ".join(f"shfl.sync.idx.b32 {half}, {half}, $2, 31, -1;" for half in "ab")
        return self.code.pure(
            f"{{ .reg .b32 a, b; mov.b64 {{a, b}}, $1; {halves} mov.b64 $0, {{a, b}}; }}", x.type, x, lane
        )

    def converge(self) -> None:
        """Orders the lanes' accesses: one may load what another has stored."""
        self.code.ptx("bar.warp.sync -1;")

    def barrier(self) -> None:
        self.code.ptx("bar.sync 0;") if self.meeting is None else self.meeting()

    def drain(self) -> None:
        """Puts the copy engine's accesses in order with the warp's own."""
        if self.meeting is not None and not self.is_feeder:
            self.code.ptx("cp.async.bulk.wait_group 0; fence.proxy.async; bar.warp.sync -1;")

    def split_barrier(self, arrive: bool) -> None:
        if not arrive:
            self.barrier()

    def fence(self, kind: memory_kind, op: fence_op | None, scope: fence_scope) -> None:
        reach = "cta" if kind == memory_kind.shared_local else _SCOPES.get(scope, "gpu")
        if self.is_feeder:
            return
        self.drain()
        self.code.ptx(f"bar.warp.sync -1; fence.acq_rel.{reach}; bar.warp.sync -1;")

    def _address(self, pointer: Any, hints: Hints | None = None) -> tuple[str, Any]:
        if pointer.type.addrspace == LOCAL:
            return "shared", self.code.ptrtoint(pointer, I32)
        return "global" + (_CACHING.get(hints.l1, "") if hints else ""), self.code.ptrtoint(pointer, I64)

    def read(self, pointer: Any, wanted: Any, hints: Hints, further: int = 0) -> Any:
        """Zero in the lanes that do not want it."""
        kind, (space, address) = pointer.type.pointee, self._address(pointer, hints)
        held, bits = I16 if kind == I8 else kind, 8 * size_of(kind)
        text = f"mov.b{max(bits, 16)} $0, 0; @$2 ld.{space}.b{bits} $0, [$1+{further}];"
        (x,) = self.code.ptx(text, [address, wanted], [held], "readonly")
        return x if held == kind else self.code.trunc(x, kind)

    def write(self, pointer: Any, wanted: Any, value: Any, hints: Hints | None, further: int = 0) -> None:
        if self.is_feeder:
            return
        (space, address), bits = self._address(pointer, hints), 8 * size_of(value.type)
        self.code.ptx(
            f"@$1 st.{space}.b{bits} [$0+{further}], $2;",
            [address, wanted, self.code.zext(value, I16) if bits == 8 else value],
        )

    def read_words(self, pointer: Any, wanted: Any, count: int, hints: Hints) -> list[Any]:
        if count == 1:
            return [self.read(pointer, wanted, hints)]
        kind, (space, address), own = (
            pointer.type.pointee,
            self._address(pointer, hints),
            [f"${at}" for at in range(count)],
        )
        bits = 8 * size_of(kind)
        text = f"@${count + 1} ld.{space}.v{count}.b{bits} {{{', '.join(own)}}}, [${count}];"
        return self.code.ptx(
            "".join(f"mov.b{bits} {x}, 0; " for x in own) + text, [address, wanted], [kind] * count, "readonly"
        )

    def write_words(self, pointer: Any, wanted: Any, words: list[Any], hints: Hints) -> None:
        if len(words) == 1:
            return self.write(pointer, wanted, words[0], hints)
        (space, address), own = self._address(pointer, hints), ", ".join(f"${at + 2}" for at in range(len(words)))
        self.code.ptx(
            f"@$1 st.{space}.v{len(words)}.b{8 * size_of(words[0].type)} [$0], {{{own}}};", [address, wanted, *words]
        )
        return None

    def prefetch(self, pointer: Any, wanted: Any) -> None:
        self.code.ptx("@$1 prefetch.global.L2 [$0];", [self._address(pointer)[1], wanted])

    def atomic(self, op: atomic_op, pointer: Any, operands: list[Any], hints: Hints) -> Any:
        code, kind, name = self.code, pointer.type.pointee, op.name
        if self.is_feeder:
            return kind(None)
        if name in ("fmin", "fmax"):
            return self._by_swapping(name, pointer, operands[0], hints)
        if name in _CONSTANTS:
            name, operands = "iadd", [kind(_CONSTANTS[name])]
        elif name.endswith("sub"):
            name, operands = name[0] + "add", [(code.fneg if kind in (F32, F64) else code.neg)(operands[0])]
        (space, address), given = self._address(pointer), ", ".join(["$2", "$3"][: len(operands)])
        return code.ptx(
            f"atom.{space}.{_ATOMICS[name]}{8 * size_of(kind)} $0, [$1], {given};", [address, *operands], [kind]
        )[0]

    def _by_swapping(self, name: str, pointer: Any, operand: Any, hints: Hints) -> Any:
        """There is no atomic minimum or maximum of floats."""
        code, word = self.code, ir.IntType(8 * size_of(operand.type))
        before, again, after = code.block, code.append_basic_block(), code.append_basic_block()
        code.branch(again)
        code.position_at_end(again)
        (seen := code.phi(operand.type)).add_incoming(operand, before)
        new = code.intrinsic(name[1:] + "num", seen, operand)
        seen.add_incoming(found := self.atomic(atomic_op.fcmpxchg, pointer, [seen, new], hints), again)
        code.cbranch(code.icmp_unsigned("==", code.bitcast(found, word), code.bitcast(seen, word)), after, again)
        code.position_at_end(after)
        return found
