"""The CPU's slow path: a window that is not a plain block of memory goes through a zero-padded private copy."""

from collections.abc import Callable
from typing import Any

from xetile.compiler.code import I8, I32, I64, VOID, Code, Vector, size_of
from xetile.compiler.elements import Elements
from xetile.core import Backend, next_power_of_two
from xetile.targets.cpu import x86

CHUNK = 8  # private copies are whole chunks
SLACK = 64  # and have so many more bytes, since a masked copy moves whole registers
_MOST_MASKS = 8  # registers in a row


def can_mask(target: Backend, elements: Elements, width: int) -> bool:
    """AVX2 has masks only for words."""
    size = elements.dtype.itemsize
    is_short = width * size <= _MOST_MASKS * 4 * target.width
    return is_short and not (target.emulated or elements.stored) and (size >= 4 or target.width == 16)


def copy_masked(
    code: Code, target: Backend, first: Any, private: Any, geometry: list[Any], shape: tuple[int, int], reading: bool
) -> None:
    """As `copy`, for a window whose rows are contiguous and whose corner has the address `first`."""
    (row, col, _, _, rows, cols, row_stride, _), (height, width) = geometry, shape
    itemsize = size_of(private.type.pointee)
    size = min(4 * target.width, max(16, next_power_of_two(width * itemsize)))
    ends = code.neg(col), code.sub(cols, col)
    left, right = (code.mul(code.least(code.greatest(x, I64(0)), I64(width)), I64(itemsize)) for x in ends)
    starts = range(0, width * itemsize, size)
    masks = [
        x86.byte_mask(code, size, code.sub(left, I64(at)), code.sub(right, I64(at)), target.width == 16)
        for at in starts
    ]
    top = code.least(code.greatest(code.neg(row), I64(0)), I64(height))
    bottom = code.greatest(code.least(code.sub(rows, row), I64(height)), top)

    def each_register(start: Any, stop: Any, move: Callable[[Any, Any, Any], None]) -> None:
        with code.counting(start, stop) as r:
            outside = code.as_pointer_to(code.at(first, code.mul(r, row_stride)), I8)
            inside = code.as_pointer_to(code.at(private, code.mul(r, I64(width))), I8)
            for at, mask in zip(starts, masks, strict=True):
                move(code.as_pointer_to(code.at(inside, at), I32), code.at(outside, at), mask)

    def clear(inside: Any, *_: Any) -> None:
        x86.opaque(code)
        code.store(Vector(I32, size // 4)(None), code.as_pointer_to(inside, Vector(I32, size // 4)), align=1)

    def fill(inside: Any, outside: Any, mask: Any) -> None:
        code.store(words := x86.masked_load(code, outside, size, mask), code.as_pointer_to(inside, words.type), align=1)

    def drain(inside: Any, outside: Any, mask: Any) -> None:
        x86.masked_store(code, outside, code.read(inside, size // 4, align=1), mask)

    if reading:  # in the order of the rows, since a register may reach into the next
        each_register(I64(0), top, clear)
        each_register(top, bottom, fill)
        each_register(bottom, I64(height), clear)
    else:
        each_register(top, bottom, drain)


def copy(code: Code, elements: Elements, private: Any, geometry: list[Any], *, reading: bool, dense: bool) -> None:
    """`geometry` is the window's corner and shape, then the surface's extents and strides."""

    def body(code: Code, private: Any, *args: Any) -> None:
        row, col, height, width, rows, cols, row_stride, col_stride = args[:8]
        memory = elements.rebound(*args[8:])
        if reading:
            with code.counting(I64(0), code.mul(height, width), CHUNK) as index:
                x86.opaque(code)
                code.write(code.at(private, index), Vector(private.type.pointee, CHUNK)(None))
        left = code.greatest(col, I64(0))
        count = code.greatest(code.sub(code.least(code.add(col, width), cols), left), I64(0))
        with code.counting(code.greatest(row, I64(0)), code.least(code.add(row, height), rows)) as r:
            inside = code.at(private, code.add(code.mul(code.sub(r, row), width), code.sub(left, col)))
            start = code.add(code.mul(r, row_stride), code.mul(left, col_stride))
            if dense:
                outside = memory.address(code, start)
                _copy_run(code, *((inside, outside) if reading else (outside, inside)), count)
            else:
                with code.counting(I64(0), count) as c:
                    index = code.add(start, code.mul(c, col_stride))
                    if reading:
                        code.write(code.at(inside, c), memory.read(code, index))
                    else:
                        memory.write(code, index, code.read(code.at(inside, c)))

    name = f"{'fill' if reading else 'drain'}_{'dense' if dense else 'strided'}_{elements.name}"
    code.outlined(name, VOID, [private, *geometry, *elements.registers], body)


def _copy_run(code: Code, to: Any, source: Any, count: Any) -> None:
    whole = code.and_(count, I64(-CHUNK))
    for start, stop, size in (I64(0), whole, CHUNK), (whole, count, 1):
        with code.counting(start, stop, size) as done:
            x86.opaque(code)
            code.write(code.at(to, done), code.read(code.at(source, done), size))
