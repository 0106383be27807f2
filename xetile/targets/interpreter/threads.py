"""The registers of many hardware threads, as arrays with a row for each. A thread runs one sub-group.

Beside each bit of a register lies a shadow bit, which is set while the bit holds what nothing wrote. Compiled code
copies such bits harmlessly, as when it spills half a vector. So the shadow follows the values, and the run stops only
where one of them is stored, forms an address or decides a branch.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

LANES = 32  # of the widest instruction
# Where each kind of register starts in a thread's row, in bytes. A flag has a byte for each of its bits.
FLAGS, ADDRESS, CONTROL, STATE, SCALAR, MESSAGE = 0, 256, 320, 384, 448, 512
PRODUCT = 576  # the accumulator after an integer `mul`, with all 64 bits of each lane
EXPONENTS = 832  # the further bits of exponent that the division macros keep
ACCUMULATOR, GENERAL = 1856, 2880

_ROUNDING_AND_DENORMALS, _USUAL_MODE = 0x4F1, 0x4C0  # of cr0.0
_DTYPES = [np.dtype(code) for code in "bBhHiIlLefd"]


class Threads:
    """The `rows` that are at one instruction execute it together."""

    def __init__(self, active: Array, file_bytes: int) -> None:
        count = len(active)
        self.simd = active.shape[1]
        self.file = np.zeros((count, GENERAL + file_bytes), np.uint8)
        self.typed = {dtype: self.file.view(dtype) for dtype in _DTYPES}
        self.unwritten = np.full_like(self.file, 0xFF)
        self.shadows = {size: self.unwritten.view(f"u{size}") for size in (1, 2, 4, 8)}
        # A byte is 1 here if it has a shadow in any thread, so that most instructions need not look at the shadows.
        self.doubtful = bytearray([1]) * self.file.shape[1]
        self.first_readers: dict[int, int] = {}  # by an operand's start: the instruction that its shadow came from
        self.active = np.zeros((count, LANES), bool)
        self.active[:, : self.simd] = active
        self.called = self.active.copy()  # the lanes that entered the present function
        self.resumes_at = np.full((count, LANES), -1, np.int32)  # of a lane that has branched away
        self.has_usual_floats = False
        self.pc = 0
        self.everyone = np.arange(count)
        self.select(self.everyone)

    def select(self, ids: Array) -> None:
        """Neighbours are taken as a slice, which copies nothing."""
        self.ids = ids
        first, last = int(ids[0]), int(ids[-1])
        self.rows: slice | Array = slice(first, last + 1) if last - first + 1 == len(ids) else ids
        self.is_converged = bool(self.active[self.rows, : self.simd].all())

    def set_active(self, lanes: Array) -> None:
        self.active[self.rows] = lanes
        self.is_converged = bool(lanes[:, : self.simd].all())

    def enabled(self, first: int, count: int) -> Array | None:
        """None stands for all lanes."""
        if self.is_converged and first + count <= self.simd:
            return None
        return self.active[self.rows, first : first + count]

    def preset(self, start: int, content: Array) -> None:
        """What the hardware puts there before the first instruction."""
        content = content.view(np.uint8)
        stop = start + content.shape[-1]
        self.file[:, start:stop] = content
        self.unwritten[:, start:stop] = 0
        self.review(start, stop)

    def review(self, start: int, stop: int) -> None:
        self.doubtful[start:stop] = self.unwritten[:, start:stop].any(axis=0).tobytes()

    def review_float_mode(self) -> None:
        self.has_usual_floats = bool((self.float_modes(slice(None)) == _USUAL_MODE).all())

    def float_modes(self, rows: slice | Array) -> Array:
        modes: Array = self.typed[np.dtype(np.uint32)][rows, CONTROL // 4, None] & _ROUNDING_AND_DENORMALS
        return modes
