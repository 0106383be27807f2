"""How packed and quantised weights lie in memory."""

from dataclasses import dataclass

from xetile.hardware import dtypes
from xetile.hardware.architectures import Target
from xetile.hardware.dtypes import DType
from xetile.hardware.engines import operand_types
from xetile.tuning.kslicing import cdiv

GRANULE = 64  # K is padded with zeros to a multiple of this, and is cut only at such multiples


@dataclass(frozen=True)
class Format:
    """A K by N matrix as panels of `width` columns, one after another. A panel's rows are words of `share` rows each."""

    dtype: DType  # of a packed matrix's elements; float32 for a quantised one
    k: int
    n: int
    width: int
    share: int
    bits: int = 0  # of a quantised element
    group_size: int = 0  # rows that share a scale
    offsets: bool = False  # whether each scale has a zero point of its own

    @classmethod
    def packed(cls, dtype: DType, k: int, n: int, target: Target) -> "Format":
        acc = dtypes.int32 if dtype.kind in "iu" else dtypes.float32
        narrow = dtype.itemsize < 4 and (dtype.kind in "iu" or operand_types(target, dtype, dtype, acc)[0] == dtype)
        return cls(dtype, k, n, _panel_width(dtype, n, target), 4 // dtype.itemsize if narrow else 1)

    @classmethod
    def quantised(cls, bits: int, group_size: int, offsets: bool, k: int, n: int, target: Target) -> "Format":
        return cls(dtypes.float32, k, n, _panel_width(dtypes.float32, n, target), 32 // bits, bits, group_size, offsets)

    @property
    def word(self) -> DType:
        return self.dtype if self.share == 1 else dtypes.int32

    @property
    def shape(self) -> tuple[int, int, int]:
        """Of the words: panels, rows and columns."""
        return max(1, cdiv(self.n, self.width)), max(1, cdiv(self.k, GRANULE)) * GRANULE // self.share, self.width

    @property
    def scales_shape(self) -> tuple[int, int, int]:
        return self.shape[0], cdiv(self.shape[1] * self.share, self.group_size), self.width

    def __str__(self) -> str:
        if not self.bits:
            return f"{dtypes.short_name(self.dtype)} packed"
        return f"int{self.bits} in groups of {self.group_size}" + " with zero points" * self.offsets


def _panel_width(dtype: DType, n: int, target: Target) -> int:
    """The CPU's panels are as wide as its main loop's tile. Xe's one panel is a legal 2D surface."""
    if target.is_cpu:
        return target.width * (1 if dtype.itemsize == 8 else 2)
    return int(max(1, cdiv(n, 64)) * 64)
