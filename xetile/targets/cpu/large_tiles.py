"""Tiles that the CPU's registers cannot hold. They live in private memory, and loops work through them in parts."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from xetile.base.dtypes import DType
from xetile.compiler.code import I64, Code, stored_type
from xetile.compiler.elements import from_memory
from xetile.compiler.emitter import Emitter
from xetile.compiler.values import Register, Tile
from xetile.targets.cpu.scattered import in_private

Address = Callable[[Register, Register], Register]  # of the element at a row and a column
_STEPS = 4  # of K, in a trip


def is_large(cpu: Emitter, x: Tile) -> bool:
    return len(x.cells) * cpu.target.width * max(4, x.dtype.itemsize) > cpu.target.register_bytes


def addressing(code: Code, first: Register, pitch: Register) -> Address:
    return lambda row, col: code.at(code.at(first, code.mul(pitch, row)), col)


def stowed_in(cpu: Emitter, like: Tile, memory: Register) -> Tile:
    code, width, blocks = cpu.code, cpu.target.width, like.blocks

    def recipe(row: int, block: int) -> Register:
        return from_memory(code, code.read(code.at(memory, (row * blocks + block) * width), width), like.dtype)

    x = Tile(like.shape, like.dtype, recipe)
    x.stowed = memory
    return x


def copy(cpu: Emitter, source: Address, like: Tile) -> Register:
    """A private copy of whole registers."""
    code, width = cpu.code, cpu.target.width
    memory = code.private(stored_type(like.dtype), len(like.cells) * width)
    to = addressing(code, memory, I64(like.blocks * width))
    with code.counting(I64(0), I64(like.shape[0])) as row:
        for col in map(I64, range(0, like.shape[1], width)):
            code.write(to(row, col), code.read(source(row, col), width))
    return memory


def private_address(cpu: Emitter, x: Tile, memory: Register = None) -> Address:
    if memory is None:
        memory = in_private(cpu, x) if x.stowed is None else x.stowed
    return addressing(cpu.code, memory, I64(x.blocks * cpu.target.width))


def _bands(code: Code, length: int, size: int) -> Iterator[tuple[Register, int]]:
    """The start and the size of each: a loop over the whole ones, and then the rest."""
    if whole := length // size * size:
        with code.counting(I64(0), I64(whole), size) as start:
            yield start, size
    if length > whole:
        yield I64(whole), length - whole


def multiply(cpu: Emitter, a: Address, b: Address, depth: int, acc: Tile, dot: Callable[..., Any]) -> Tile:
    """`acc` plus the product of words, one register tile at a time."""
    code, width, dtype = cpu.code, cpu.target.width, acc.dtype
    result = code.private(stored_type(dtype), len(acc.cells) * width)
    before, after = private_address(cpu, acc), private_address(cpu, acc, result)
    height, across = register_tile(cpu, acc.blocks, dtype)

    def part(top: Register, rows: int, left: Register, blocks: int) -> None:
        cols = [code.mul(code.add(left, I64(block)), I64(width)) for block in range(blocks)]
        lines = [code.add(top, I64(row)) for row in range(rows)]
        sums = [code.read(before(line, col), width) for line in lines for col in cols]

        def steps(start: Register, sums: list[Register], count: int) -> list[Register]:
            for k in (code.add(start, I64(step)) for step in range(count)):
                right, done = [code.read(b(k, col), width) for col in cols], iter(sums)
                lefts = (cpu.splat(code.read(a(line, k))) for line in lines)
                sums = [dot(x, y, next(done)) for x in lefts for y in right]
            return sums

        if whole := depth // _STEPS * _STEPS:
            sums = code.folding(whole, _STEPS, sums, functools.partial(steps, count=_STEPS))
        places = (after(line, col) for line in lines for col in cols)
        for place, total in zip(places, steps(I64(whole), sums, depth - whole), strict=True):
            code.write(place, total)

    for left, blocks in _bands(code, acc.blocks, across):
        for top, rows in _bands(code, acc.shape[0], height):
            part(top, rows, left, blocks)
    return stowed_in(cpu, acc, result)


def register_tile(cpu: Emitter, blocks: int, dtype: DType) -> tuple[int, int]:
    vectors = cpu.target.register_bytes // (cpu.target.width * dtype.itemsize) * 3 // 4
    across = min(blocks, max(1, vectors // 6))
    return min(vectors // across, 12), across
