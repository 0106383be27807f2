"""What the hardware demands of a 2D block message: the rules for its surface, and the shapes that exist.

These come from the Khronos extensions for 2D block IO. XeTLA's own, slightly different checks are in `limits`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple


class Surface(NamedTuple):
    """A matrix in memory and the column at which a block starts. `height` counts rows, all else bytes."""

    base: int
    width: int
    height: int
    pitch: int
    x: int


@dataclass(frozen=True)
class SurfaceRule:
    """`holds` never branches on its argument, so it works on arrays and symbolic values as it does on integers."""

    name: str
    holds: Callable[[Surface], bool]


_LIMIT = 1 << 24

SURFACE_RULES: tuple[SurfaceRule, ...] = (
    SurfaceRule("the base address must be a multiple of 64 bytes", lambda s: s.base % 64 == 0),
    SurfaceRule("the width must be 64 to 2^24 bytes", lambda s: (s.width >= 64) & (s.width <= _LIMIT)),
    SurfaceRule("the width must be a multiple of 4 bytes", lambda s: s.width % 4 == 0),
    SurfaceRule("the height must be 1 to 2^24 rows", lambda s: (s.height >= 1) & (s.height <= _LIMIT)),
    SurfaceRule("the pitch must be at least the width", lambda s: s.pitch >= s.width),
    SurfaceRule("the pitch must be a multiple of 16 bytes", lambda s: s.pitch % 16 == 0),
    SurfaceRule("the pitch must be below 2^24 bytes", lambda s: s.pitch < _LIMIT),
    SurfaceRule("x must be a multiple of 4 bytes", lambda s: s.x % 4 == 0),
)


def broken_rule(surface: Surface) -> str | None:
    """The name of the first rule that `surface` breaks, or None if a 2D block message may use it."""
    return next((rule.name for rule in SURFACE_RULES if not rule.holds(surface)), None)


_ANY_ROWS = (1, 2, 4, 8, 16, 32)
_FAMILIES = (  # ops, bits, rows, width, blocks
    (("read", "prefetch"), (8,), _ANY_ROWS, (32,), (1, 2)),
    (("read", "prefetch"), (8,), (8, 16, 32), (16,), (4,)),
    (("read", "prefetch"), (16,), _ANY_ROWS, (16,), (1, 2)),
    (("read", "prefetch"), (32,), _ANY_ROWS, (16,), (1,)),
    (("read", "prefetch"), (32,), _ANY_ROWS, (8,), (1, 2)),
    (("prefetch",), (8,), (32,), (16,), (1, 2)),
    (("read_transform",), (8,), (32,), (16,), (1, 2, 4)),
    (("read_transform",), (16,), (16, 32), (16,), (1, 2)),
    # The 32-row transpose is left out: the specification and the compiler disagree on which lane gets which row.
    (("read_transpose",), (32,), (16,), (8,), (1,)),
    (("write",), (8,), (1, 2, 4, 8), (16, 32), (1,)),
    (("write",), (16, 32), (1, 2, 4, 8), (16,), (1,)),
)

# (op, bits, rows, width, blocks) of each intel_sub_group_2d_block_<op>_<bits>b_<rows>r<width>x<blocks>c.
BLOCK_SHAPES: frozenset[tuple[str, int, int, int, int]] = frozenset(
    shape for ops, bits, rows, widths, blocks in _FAMILIES for shape in product(ops, bits, rows, widths, blocks)
)
