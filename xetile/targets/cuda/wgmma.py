"""The tensor cores' products for a warp group. They run by themselves until they are waited for."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.compiler.values import Scalar, scalar
from xetile.targets.cuda.instructions import ROW, cuda, type_names
from xetile.targets.cuda.memory import fragments_of
from xetile.tile import Tile

STEPS = ROW // 32  # instructions along a row of K


class Shared(NamedTuple):
    """An operand in local memory, as boxes of `rows` rows of 128 swizzled bytes, one after another."""

    address: Scalar
    dtype: DType
    along_k: bool  # its rows are; otherwise they run along M or N, as only 16-bit operands' may
    rows: int = 64

    def descriptors(self, steps: int) -> list[Scalar]:
        box = self.rows * ROW // 16
        rest = 1 << 62 | 8 * ROW // 16 << 32 | (1 if self.along_k else box) << 16
        first = ((self.address & 0x3FFFF) >> 4).astype(dtypes.int64) | rest
        return [
            first + (step // STEPS * box + step % STEPS * 2 if self.along_k else step * ROW) for step in range(steps)
        ]


def no_sums(width: int, dtype: DType) -> Tile:
    return cuda().from_fragments((16, width), dtype, [scalar(0, dtype).register] * (width // 2))


def as_left(x: Tile) -> list[Scalar]:
    """A tile of 16-bit floats, as the words in which it can be the left operand."""
    return [Scalar(dtypes.int32, cuda().pair(x, at)) for at in fragments_of(x.shape)[::2]]


def start(sums: Tile, a: Shared | Sequence[Scalar], b: Shared, steps: int = STEPS, anew: bool = False) -> Tile:
    """Begins to add `a @ b` to the sums or, if `anew`, to put it in their place. Leave them alone until `wait`."""
    emit, count, values, texts = cuda(), sums.shape[1] // 2, list[Any](), []
    types = type_names(sums.dtype, a.dtype if isinstance(a, Shared) else b.dtype, b.dtype)
    name = f"wgmma.mma_async.sync.aligned.m64n{2 * count}k{32 // b.dtype.itemsize}.{types}"
    turned = [f", {int(not x.along_k)}" for x in (a, b) if isinstance(x, Shared) and b.dtype.itemsize == 2]
    options = ", 1, 1" * (sums.dtype.kind == "f") + "".join(turned)

    def named(*more: Any) -> str:
        values.extend(more)
        return ", ".join(f"${count + at}" for at in range(len(values) - len(more), len(values)))

    own, lefts = ", ".join(f"${at}" for at in range(count)), a.descriptors(steps) if isinstance(a, Shared) else a
    for step, right in enumerate(b.descriptors(steps)):
        left = named(lefts[step]) if isinstance(a, Shared) else f"{{{named(*lefts[4 * step : 4 * step + 4])}}}"
        texts.append(f"{name} {{{own}}}, {left}, {named(right)}, {int(step > 0 or not anew)}{options};")
    text, given = (
        f"wgmma.fence.sync.aligned; {' '.join(texts)} wgmma.commit_group.sync.aligned;",
        [x.register for x in values],
    )
    before = emit.registers(sums)
    after = emit.code.ptx(text, given, [x.type for x in before]) if anew else emit.code.ptx(text, given, tied=before)
    return emit.from_registers(sums, after)


def wait(sums: Tile, others: int = 0) -> Tile:
    """Until only the last `others` that were begun still run."""
    emit = cuda()
    return emit.from_registers(
        sums, emit.code.ptx(f"wgmma.wait_group.sync.aligned {others};", tied=emit.registers(sums))
    )


def pinned(x: Tile) -> Tile:
    """It is worked out here: not after a wait that follows, and not outside its branch."""
    emit = cuda()
    return emit.from_registers(x, emit.code.ptx("", tied=emit.registers(x)))
