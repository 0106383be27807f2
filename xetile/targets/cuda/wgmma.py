"""The tensor cores' products for a warp group. They run by themselves until they are waited for."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.compiler.code import stored_type
from xetile.compiler.operations import to_tf32
from xetile.compiler.values import Fragment, Register, Scalar, scalar
from xetile.targets.cuda.instructions import ROW, cuda, type_names
from xetile.targets.cuda.memory import fragments_of
from xetile.tile import Shape, Tile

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


def pairs(x: Tile) -> list[Register]:
    """A tile of 16-bit elements, with both halves of each fragment in one register."""
    known: list[Register] | None = getattr(x, "pairs", None)
    return known or [cuda().pair(x, at) for at in fragments_of(x.shape)[::2]]


def from_pairs(shape: Shape, dtype: DType, words: list[Register]) -> Tile:
    code = cuda().code
    x = cuda().from_fragments(
        shape, dtype, [code.trunc(code.lshr(y, y.type(bits)), stored_type(dtype)) for y in words for bits in (0, 16)]
    )
    x.pairs = words  # type: ignore[attr-defined]
    return x


def as_left(x: Tile, dtype: DType) -> list[list[Register]]:
    """For each band of a tile, the words in which it can be the left operand: four for each step."""
    emit, x = cuda(), to_tf32(x) if dtype.itemsize == 4 else x.astype(dtype)
    if dtype.itemsize == 2:
        found = dict(zip(fragments_of(x.shape)[::2], pairs(x), strict=True))
        places = [(down, left) for left in range(0, x.shape[1], 8) for down in (0, 8)]
        return [[found[Fragment(top + down, left, 0)] for down, left in places] for top in range(0, x.shape[0], 16)]
    share = 4 // dtype.itemsize

    def word(row: int, left: int) -> Register:
        """A lane wants `share` neighbours, which the fragments of other lanes of its quad have."""
        parts = []
        for col in (left + (emit.lane & 3) * share + at for at in range(share)):
            holder = (emit.lane & 28 | col >> 1 & 3).register
            options = [Fragment(row, start, half) for start in range(left & ~7, left + 4 * share, 8) for half in (0, 1)]
            moved = [emit.from_lane(x.fragment(at), holder) for at in options]
            choice = (col >> 3) * 2 + (col & 1) - (left >> 3) * 2
            for number, other in enumerate(moved[1:], 1):
                moved[0] = emit.code.select((choice == number).register, other, moved[0])
            parts.append(moved[0])
        return emit.math.joined(parts)

    places = [(down, left) for left in range(0, x.shape[1], 4 * share) for down in (0, 8)]
    return [[word(top + down, left) for down, left in places] for top in range(0, x.shape[0], 16)]


def start(sums: Tile, lefts: Sequence[Any], b: Shared, dtype: DType, steps: int = STEPS, anew: bool = False) -> Tile:
    """Begins to add `a @ b` to the sums or, if `anew`, to put it in their place. Leave them alone until `wait`.

    `lefts` has each band of 16 rows of `a`, which is of `dtype`: where it lies in local memory, or its words.
    """
    emit, places, values, texts = cuda(), fragments_of(sums.shape), list[Register](), []
    sizes = f"m64n{sums.shape[1]}k{32 // dtype.itemsize}"
    name = f"wgmma.mma_async.sync.aligned.{sizes}.{type_names(sums.dtype, dtype, b.dtype)}"
    turned = [f", {int(not x.along_k)}" for x in (lefts[0], b) if isinstance(x, Shared) and dtype.itemsize == 2]
    options = ", 1, 1" * (sums.dtype.kind == "f") + "".join(turned)

    def named(*more: Register) -> str:
        values.extend(more)
        return ", ".join(f"${len(places) + at}" for at in range(len(values) - len(more), len(values)))

    bands = [[x.register for x in a.descriptors(steps)] if isinstance(a, Shared) else a for a in lefts]
    for step, descriptor in enumerate(b.descriptors(steps)):
        right = named(descriptor.register)
        for band, a in enumerate(bands):
            own = ", ".join(f"${number}" for number, at in enumerate(places) if at.row // 16 == band)
            left = named(a[step]) if isinstance(lefts[0], Shared) else f"{{{named(*a[4 * step : 4 * step + 4])}}}"
            texts.append(f"{name} {{{own}}}, {left}, {right}, {int(step > 0 or not anew)}{options};")
    text, before = f"wgmma.fence.sync.aligned; {' '.join(texts)} wgmma.commit_group.sync.aligned;", emit.registers(sums)
    after = emit.code.ptx(text, values, [x.type for x in before]) if anew else emit.code.ptx(text, values, tied=before)
    return emit.from_registers(sums, after)


def wait(sums: Tile, others: int = 0) -> Tile:
    """Until only the last `others` that were begun still run."""
    emit = cuda()
    return emit.from_registers(
        sums, emit.code.ptx(f"wgmma.wait_group.sync.aligned {others};", tied=emit.registers(sums))
    )


def pinned(x: Any) -> Tile:
    """It is worked out here: not after a wait that follows, and not outside its branch."""
    emit = cuda()
    return emit.from_registers(x, emit.code.ptx("", tied=emit.registers(x)))
