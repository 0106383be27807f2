"""A stage as the lanes read it, for a tile that is no operand of wgmma."""

from dataclasses import dataclass
from typing import Any

from xetile.base import dtypes
from xetile.compiler.code import I16, I32, I64, stored_type
from xetile.compiler.elements import from_memory
from xetile.compiler.values import Fragment, Register, Scalar, facts_of, scalar
from xetile.targets.cuda.feeds import Feed
from xetile.targets.cuda.instructions import ROW, cuda
from xetile.tile import Index, Shape, Tile


@dataclass(frozen=True)
class Lines:
    """A loader whose rows are the lines of a stage."""

    address: Scalar
    feed: Feed

    dtype = property(lambda self: self.feed.dtype)

    def _read(self, line: Any, further: int, inner: Any, count: int) -> Register:
        """`further` lines are a multiple of 8. A place in a share's padding wraps round."""
        feed, code, bits = self.feed, cuda().code, 8 * count * self.dtype.itemsize
        panel, byte = inner // feed.length % feed.panels, inner % feed.length * self.dtype.itemsize
        address = self.address + line * ROW + (byte ^ (line & 7) << 4) + panel * (feed.lines * ROW)
        kind = I64 if bits == 64 else I32 if bits == 32 else I16
        return code.ptx(f"ld.shared.b{bits} $0, [$1+{further * ROW}];", [scalar(address).register], [kind])[0]

    def load(self, row: Index, col: Index, shape: Shape) -> Tile:
        emit, kind, memo = cuda(), stored_type(self.dtype), dict[Any, Any]()
        code, bits, row = emit.code, 8 * self.dtype.itemsize, row % self.feed.lines

        def element(word: Register, half: int = 0) -> Register:
            part = code.trunc(
                code.lshr(word, word.type(bits * half)), stored_type(dtypes.as_dtype(f"u{bits // 8}", ""))
            )
            return from_memory(code, code.bitcast(part, kind), self.dtype)

        def fragment(at: Fragment) -> Register:
            down, across = emit.place(Fragment(0, 0, at.half * at.turned, at.turned))
            if at.turned or facts_of(col).multiple % 2:
                return element(self._read(row + down, at.row, across + at.half * (not at.turned) + col + at.col, 1))
            pair = emit.once(memo, (at.row, at.col), lambda: self._read(row + down, at.row, across + col + at.col, 2))
            return element(pair, at.half)

        def by_rows(line: int, block: int) -> Register:
            return element(
                self._read(row + line % 8, line - line % 8, emit.lane * (shape[1] > 1) + col + 32 * block, 1)
            )

        x = Tile(shape, self.dtype, by_rows, fragment if min(shape) > 1 else None)
        x.in_fragments = emit.loads_fragments
        return x
