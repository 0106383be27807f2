"""The CPU's accesses with an address for each element, or for each row."""

import itertools
from collections.abc import Callable
from typing import Any

from xetile.base import dtypes
from xetile.compiler.code import F32, GENERIC, I32, I64, Code, Vector, register_type, stored_type
from xetile.compiler.descriptors import Pointer
from xetile.compiler.elements import from_memory, to_memory
from xetile.compiler.emitter import Emitter, settled
from xetile.compiler.values import Register, Tile, scalar
from xetile.targets.cpu import x86

_UNROLLED = 16  # registers, beyond which a loop builds faster and runs little slower
Runs = list[tuple[Pointer, Any]]  # where each row starts, and whether it is valid


def in_private(cpu: Emitter, x: Tile) -> Register:
    """A copy in the work-item's own memory, whose rows are whole registers."""
    code, width = cpu.code, cpu.target.width
    memory = code.private(stored_type(x.dtype), len(x.cells) * width)
    for index, cell in enumerate(x.cells):
        code.write(code.at(memory, index * width), to_memory(code, x(*cell)))
    return memory


def each_element(
    cpu: Emitter, base: Pointer, offsets: Tile, mask: Tile, inputs: list[Tile], move: Callable[..., Register]
) -> Tile:
    """Calls `move(offset, *elements)` in a loop where the mask is true, and collects what it gives."""
    code, width = cpu.code, cpu.target.width
    like = Tile(offsets.shape, base.dtype, lambda *_: Vector(register_type(base.dtype), width)(None))
    results, wanted, *arrays = (in_private(cpu, x) for x in (like, mask, offsets, *inputs))
    with (
        code.counting(I64(0), I64(len(offsets.cells) * width)) as index,
        code.if_then(from_memory(code, code.read(code.at(wanted, index)), dtypes.bool_)),
    ):
        if (result := move(*(code.read(code.at(array, index)) for array in arrays))) is not None:
            code.write(code.at(results, index), result)
    rows = {cell: code.read(code.at(results, index * width), width) for index, cell in enumerate(like.cells)}
    return settled(like, {cell: from_memory(code, register, base.dtype) for cell, register in rows.items()})


def _lanes(cpu: Emitter, x: Tile, block: int) -> range:
    return range(min(cpu.target.width, x.shape[1] - block * cpu.target.width))


def _filled(code: Code, parts: list[Register], width: int) -> Register:
    return code.bundle(parts + parts[-1:] * (width - len(parts)))


def gather(cpu: Emitter, base: Pointer, offsets: Tile, mask: Tile) -> Tile:
    code, elements, registers = cpu.code, cpu.elements(base), {}
    if base.stored or len(offsets.cells) > _UNROLLED:
        return each_element(cpu, base, offsets, mask, [], lambda offset: elements.read(code, offset))
    code.write(zero := code.private(stored_type(base.dtype), 1), stored_type(base.dtype)(None))
    for cell in offsets.cells:
        lanes = ((code.part(mask(*cell), i), code.part(offsets(*cell), i)) for i in _lanes(cpu, offsets, cell[1]))
        parts = [code.read(_or_spare(code, wanted, elements.address(code, at), zero)) for wanted, at in lanes]
        registers[cell] = from_memory(code, _filled(code, parts, cpu.target.width), base.dtype)
    return settled(Tile(offsets.shape, base.dtype, offsets), registers)


def _or_spare(code: Code, wanted: Register, address: Register, spare: Register) -> Register:
    """Choosing a harmless address is cheaper than a branch that cannot be predicted."""
    generic = address.type.pointee.as_pointer(GENERIC)
    return code.select(wanted, *(code.addrspacecast(pointer, generic) for pointer in (address, spare)))


def scatter(cpu: Emitter, base: Pointer, offsets: Tile, mask: Tile, x: Tile) -> None:
    code, elements = cpu.code, cpu.elements(base)
    if base.stored or len(offsets.cells) > _UNROLLED:
        each_element(cpu, base, offsets, mask, [x], lambda offset, value: elements.write(code, offset, value))
        return
    spare = code.private(stored_type(base.dtype), 1)
    for cell, values in [(cell, to_memory(code, x(*cell))) for cell in x.cells]:
        for lane in _lanes(cpu, x, cell[1]):
            address = elements.address(code, code.part(offsets(*cell), lane))
            code.write(_or_spare(code, code.part(mask(*cell), lane), address, spare), code.part(values, lane))


def _pieces(count: int) -> list[range]:
    """Of a row, each with a length that is a power of two, the longest first."""
    lengths = [1 << bit for bit in reversed(range(count.bit_length())) if count >> bit & 1]
    return [
        range(start, start + length)
        for start, length in zip(itertools.accumulate([0, *lengths]), lengths, strict=False)
    ]


def read_run(cpu: Emitter, first: Register, count: int) -> Register:
    """Up to a register of neighbouring elements. The last one is repeated."""
    code, width = cpu.code, cpu.target.width
    if count >= width:
        return code.read(first, width)
    register = None
    for piece in _pieces(count):
        x = code.read(code.at(first, piece.start), len(piece))
        order = [min(max(lane - piece.start, 0), len(piece) - 1) for lane in range(width)]
        x = code.shuffle(x, order) if len(piece) > 1 else code.broadcast(x, width)
        joined = (lane + width * (lane >= piece.start) for lane in range(width))
        register = x if register is None else code.shuffle(register, joined, x)
    return register


def write_run(cpu: Emitter, first: Register, register: Register, count: int, streaming: bool) -> None:
    code = cpu.code
    if count < cpu.target.width:
        for piece in _pieces(count):
            x = code.shuffle(register, piece) if len(piece) > 1 else code.part(register, piece.start)
            code.write(code.at(first, piece.start), x)
    elif streaming and first.type.pointee in (I32, F32):
        x86.stream(code, first, register)
    else:
        code.write(first, register)


def _starts(cpu: Emitter, runs: Runs, spare: Register) -> list[Register]:
    return [_or_spare(cpu.code, scalar(valid).register, start.register, spare) for start, valid in runs]


def load_runs(cpu: Emitter, runs: Runs, count: int) -> Tile:
    code, dtype, width = cpu.code, runs[0][0].dtype, cpu.target.width
    code.write(zeros := code.private(stored_type(dtype), width), Vector(stored_type(dtype), width)(None))
    rows = [from_memory(code, read_run(cpu, start, count), dtype) for start in _starts(cpu, runs, zeros)]
    return Tile((len(runs), count), dtype, lambda row, _: rows[row])


def store_runs(cpu: Emitter, runs: Runs, x: Tile, streaming: bool) -> None:
    rows = [to_memory(cpu.code, x(row, 0)) for row in range(len(runs))]
    spare = cpu.code.private(stored_type(x.dtype), cpu.target.width)
    for start, register in zip(_starts(cpu, runs, spare), rows, strict=True):
        write_run(cpu, start, register, x.shape[1], streaming)
