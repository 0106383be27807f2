"""Xe's built-ins spelt out lane by lane, for the CPU device. What is undefined on hardware is a fault here.

It sums a DPAS in order of k and rounds at each step. Hardware promises no order, so results agree only within rounding.
"""

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir

from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.compiler.code import F32, I32, I64, VOID, Code, size_of, stored_type
from xetile.compiler.context import source_line
from xetile.compiler.hints import Hints
from xetile.compiler.values import Scalar
from xetile.hardware.enums import atomic_op, fence_op, fence_scope, memory_kind
from xetile.hardware.surfaces import SURFACE_RULES, Surface
from xetile.targets.spirv.builtins import SpirvBuiltins
from xetile.targets.spirv.code import SpirvArithmetic, mangle
from xetile.targets.xe import faults
from xetile.targets.xe.builtins import Message, XeBuiltins
from xetile.targets.xe.watch import Watch


class _Lanes(SpirvBuiltins):
    """The inside of one modelled built-in."""

    def __init__(self, code: Code, lanes: int, report: Any) -> None:
        self.code, self.lanes, self.report = code, lanes, report

    def require(self, condition: Any, fault: str) -> None:
        with self.code.if_then(self.code.not_(condition)):
            self.code.write(self.report, I32(faults.FAULTS.index(fault) + 1))

    def require_whole_and_uniform(self, *values: Any) -> None:
        code = self.code
        present = code.external(mangle("sub_group_reduce_add", "i"), I32, I32(1))
        same = (code.icmp_signed("==", x, self.broadcast(x, 0)) for x in values)
        self.require(functools.reduce(code.and_, same), faults.NOT_UNIFORM)
        self.require(code.icmp_signed("==", present, I32(self.lanes)), faults.DIVERGENT)


class XeModel(XeBuiltins):
    def __init__(self, code: Code, lanes: int) -> None:
        super().__init__(code, lanes)
        self._report = code.function.args[-2]
        self._arrived = code.private(I32, 1)
        code.write(self._arrived, I32(0))
        self.watch, self._fenced = Watch(self, self._report), False

    def _model(self, name: str, result: Any, args: list[Any], body: Callable[..., Any]) -> Any:
        return self.code.outlined(
            name, result, [self._report, *args], lambda code, report, *xs: body(_Lanes(code, self.lanes, report), *xs)
        )

    read, write = SpirvBuiltins.read, SpirvBuiltins.write

    def prefetch(self, pointer: Any, hints: Hints) -> None:
        """Moves nothing, and no rule binds it."""

    def _check_surface(self, base: Any, surface: list[Any], x: Any, y: Any, size: int) -> None:
        code = self.code
        address = code.ptrtoint(base, I64)
        facts = Surface(*(Scalar(dtypes.int64, code.sext(v, I64)) for v in (address, *surface, code.mul(x, I32(size)))))  # type: ignore[arg-type]
        fault = code.select(code.icmp_signed("<", x, I32(0)), I32(faults.FAULTS.index(faults.NEGATIVE) + 1), I32(0))
        for rule, name in zip(SURFACE_RULES, faults.BROKEN_RULES, strict=True):
            fault = code.select(rule.holds(facts).register, fault, I32(faults.FAULTS.index(name) + 1))  # type: ignore[attr-defined]

        def body(lanes: _Lanes, fault: Any, *values: Any) -> None:
            with lanes.code.if_then(lanes.code.icmp_signed("!=", fault, I32(0))):
                lanes.code.write(lanes.report, fault)
            lanes.require_whole_and_uniform(*values)

        self._model("check_surface", VOID, [fault, address, *surface, x, y], body)

    def _inside(self, message: Message, surface: list[Any], x: Any, y: Any) -> Any:
        """The bytes of a message that lie inside its surface, all counted for the first lane."""
        code, size = self.code, message.bits // 8
        spans = (
            (code.mul(x, I32(size)), message.width * message.blocks * size, surface[0]),
            (y, message.rows, surface[1]),
        )
        width, height = (
            code.greatest(code.sub(code.least(code.add(at, I32(length)), end), code.greatest(at, I32(0))), I32(0))
            for at, length, end in spans
        )
        return code.zext(code.select(code.icmp_signed("==", self.lane(), I32(0)), code.mul(width, height), I32(0)), I64)

    def observe(self, pointer: Any, count: int, wanted: Any, storing: bool, line: str) -> None:
        size = self.code.select(wanted, I64(count * size_of(pointer.type.pointee)), I64(0))
        self.watch.count(pointer, False, storing, size)
        self.watch.check(pointer, size, storing, line)

    def block_2d(
        self, message: Message, base: Any, surface: list[Any], x: Any, y: Any, data: Any, hints: Hints
    ) -> None:
        element = ir.IntType(message.bits)
        self._check_surface(base, surface, x, y, message.bits // 8)

        if message.op == "read_transform":
            left = self.code.sub(surface[1], y)  # rows of the surface
            ragged = self.code.and_(left, I32(32 // message.bits - 1))
            whole = self.code.icmp_unsigned(">=", left, I32(message.rows))
            whole = self.code.or_(whole, self.code.icmp_signed("==", ragged, I32(0)))
            _Lanes(self.code, self.lanes, self._report).require(whole, faults.LOST_ROW)

        def body(lanes: _Lanes, base: Any, data: Any, width: Any, height: Any, pitch: Any, x: Any, y: Any) -> None:
            code, data = lanes.code, lanes.code.as_pointer_to(data, element)
            with code.counting(I32(0), I32(message.values * size_of(message.unit) // size_of(element))) as index:
                row, col = _place(code, message, index, lanes.lane())
                row, col = code.add(row, y), code.mul(code.add(col, x), I32(size_of(element)))
                offset = code.add(code.mul(code.zext(row, I64), code.zext(pitch, I64)), code.zext(col, I64))
                memory, register = code.as_pointer_to(code.at(base, offset), element), code.at(data, index)
                if message.op != "write":
                    code.write(register, element(0))
                with code.if_then(code.and_(code.icmp_unsigned("<", row, height), code.icmp_unsigned("<", col, width))):
                    to, source = (memory, register) if message.op == "write" else (register, memory)
                    code.write(to, code.read(source))

        name = message.name  # refuses a shape that does not exist, of a prefetch too
        if data is not None:
            self.watch.count(base, True, message.op == "write", self._inside(message, surface, x, y))
            self._model(f"model_{name}", VOID, [base, data, *surface, x, y], body)

    def _watch_1d(self, pointer: Any, count: int, storing: bool, line: str) -> None:
        def body(lanes: _Lanes, address: Any, mask: Any) -> None:
            lanes.require(lanes.code.icmp_signed("==", lanes.code.and_(address, mask), I64(0)), faults.MISALIGNED_1D)
            lanes.require_whole_and_uniform(address)

        code, size = self.code, I64(count * size_of(pointer.type.pointee))
        self._model("check_1d", VOID, [code.ptrtoint(pointer, I64), I64(15 if storing else 3)], body)
        self.watch.count(pointer, True, storing, size)
        self.watch.check(code.at(pointer, code.mul(self.lane(), I32(count))), size, storing, line)

    def block_1d(self, pointer: Any, count: int, line: str = "") -> Any:
        self._watch_1d(pointer, count, False, line)
        return SpirvBuiltins.block_1d(self, pointer, count)

    def block_write_1d(self, pointer: Any, values: Any, line: str = "") -> None:
        self._watch_1d(pointer, getattr(values.type, "count", 1), True, line)
        SpirvBuiltins.block_write_1d(self, pointer, values)

    def dpas(self, types: tuple[DType, DType], a: Any, b: Any, acc: Any) -> Any:
        depth, total = 32 // types[0].itemsize, dtypes.float32 if acc.type.element == F32 else dtypes.int32

        def body(lanes: _Lanes, a: Any, b: Any, acc: Any) -> Any:
            code, math = lanes.code, SpirvArithmetic(lanes.code)

            def value(vector: Any, index: int, kind: DType) -> Any:
                """The element at `index` of a lane's operand, counted from the lowest bits."""
                share = size_of(vector.type.element) // kind.itemsize
                x = code.part(vector, index // share)
                if kind == dtypes.float32:  # the engine ignores the bits that tf32 lacks
                    return code.bitcast(code.and_(code.bitcast(x, I32), I32(0xFFFFE000)), F32)
                x = code.trunc(code.lshr(x, x.type(index % share * 8 * kind.itemsize)), stored_type(kind))
                return math.convert(x, kind, total)

            lanes.require_whole_and_uniform(I32(0))
            share, sums = max(1, depth // self.lanes), []
            for row in range(acc.type.count):
                sums.append(code.part(acc, row))
                for k in range(depth):
                    lane, index = (k + row % 2 * 8, row // 2) if depth == 8 else (k // share, row * share + k % share)
                    left = lanes.broadcast(value(a, index, types[0]), lane)
                    sums[-1] = math.apply("add", total, sums[-1], math.apply("mul", total, left, value(b, k, types[1])))
            return code.bundle(sums)

        return self._model(f"model_dpas_{types[0]}_{types[1]}", acc.type, [a, b, acc], body)

    def split_barrier(self, arrive: bool) -> None:
        code = self.code
        expected = code.icmp_signed("==", code.read(self._arrived), I32(int(not arrive)))
        _Lanes(code, self.lanes, self._report).require(expected, faults.UNPAIRED_BARRIER)
        code.write(self._arrived, I32(int(arrive)))
        if not arrive:
            super().barrier()
            if self._fenced:  # by itself it orders no memory
                self.watch.next_turn()
            self._fenced = False

    def barrier(self) -> None:
        super().barrier()
        self.watch.next_turn()

    def fence(self, kind: memory_kind, op: fence_op | None, scope: fence_scope) -> None:
        self._fenced |= kind == memory_kind.shared_local
        super().fence(kind, None, scope)

    def atomic(self, op: atomic_op, pointer: Any, operands: list[Any], hints: Hints) -> Any:
        if op == atomic_op.store:
            self.watch.check(pointer, I64(size_of(pointer.type.pointee)), True, source_line())
        return SpirvBuiltins.atomic(self, op, pointer, operands, hints)


def _place(code: Code, message: Message, index: Any, lane: Any) -> tuple[Any, Any]:
    """The row and column, within a message, of the element at `index` in a lane's data."""
    if message.op == "read_transpose":
        return lane, index
    per_block = message.values * size_of(message.unit) * 8 // message.bits // message.blocks
    block, index = code.udiv(index, I32(per_block)), code.urem(index, I32(per_block))
    if message.width == 32:  # two bytes of each row
        row, col = code.lshr(index, I32(1)), code.add(code.shl(lane, I32(1)), code.and_(index, I32(1)))
    elif message.width == 8:  # lanes 8 to 15 hold the odd rows
        row, col = code.add(code.shl(index, I32(1)), code.lshr(lane, I32(3))), code.and_(lane, I32(7))
    else:  # a column, top to bottom; in memory order that is also a column of VNNI words
        row, col = index, lane
    return row, code.add(col, code.mul(block, I32(message.width)))
