"""A kernel that does nothing but multiply, to measure what a device can do at best."""

from xetile import tile
from xetile.base import dtypes
from xetile.base.dtypes import DType, accumulator
from xetile.compiler.context import emitter
from xetile.core import Backend, Buffer, Launch, Size
from xetile.tile import Index, Shape
from xetile.tile.products import from_vnni, per_word


@tile.function
def _chain(
    memory: tile.Pointer, types: tuple[DType, DType], shape: Shape, words: int, trips: Index, moves: bool
) -> None:
    """Multiplies the same zeros again and again, with as many independent sums as the registers hold."""
    emitter().may_flush = True
    surface, acc = tile.Descriptor(memory, None, None, 64), tile.zeros(shape, memory.dtype)
    for trip in range(trips):
        row = (trip & 1) * 32 if moves else 0
        left = from_vnni(tile.load(surface, row, 0, (shape[0], words)).T, types[0]).T
        acc = tile.mma(left, from_vnni(tile.load(surface, row, 0, (words, shape[1])), types[1]), acc)
    tile.store(surface, 64, 0, acc)


def chain(target: Backend, dtype: DType, rows: int, words: int, groups: int, reloads: bool) -> tuple[Launch, int]:
    """As `Backend.peak`. A product is so many 32-bit `words` deep, and `reloads` its operands or keeps them."""
    acc = accumulator(dtype)
    types = target.operand_types(dtypes.uint8 if dtype == dtypes.int8 else dtype, dtype, acc)
    shape, trips = (rows, 2 * target.width * 4 // acc.itemsize), 8 if target.emulated else 1 << 15
    arguments = Buffer("x", acc), types, shape, words, Size(trips), reloads
    operations = 2 * shape[0] * shape[1] * words * per_word(types[0]) * trips * target.max_sub_groups * groups
    return Launch(_chain, arguments, target, groups, target.max_sub_groups), operations
