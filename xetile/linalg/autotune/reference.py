"""Check a product against NumPy's in double precision. NumPy is only the reference: no result comes from here."""

import math
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from xetile.base.dtypes import FLOAT8, DType, bool_, complex128, float64, int64, is_float, real_part

Host = NDArray[Any]

FULL_OPERATIONS, FULL_ELEMENTS = 30e9, 1 << 25  # past either, a sample of rows is checked
CHUNK = 1 << 22  # elements of b that are widened at a time
_BRIEF, _BRIEF_MATRICES = 1 / 16, 32  # a brief check's share of those limits, and its most matrices


def _sample(total: int, count: int) -> Host:
    """About `count` indices, the first and the last among them."""
    if count >= total:
        return np.arange(total)
    return np.union1d([0, total - 1], np.random.default_rng(0).choice(total, count, replace=False))


def _magnitude(x: Host) -> int:
    return max(int(x.max(initial=0)), -int(x.min(initial=0)))


class Reference:
    """`a @ b` in double precision, and how far each element of a right answer may lie from it.

    The operands have the same batch axes and signed random elements. Integer sums wrap, as the device's do.
    `bits` is how many each product of two elements keeps, where that is fewer than its type has.
    """

    def __init__(self, a: Host, b: Host, *, bits: int = 0, boolean: bool = False, brief: bool = False) -> None:
        (*batch, m, k), n, types = a.shape, b.shape[-1], (real_part(a.dtype), real_part(b.dtype))
        self.shape, count = (*batch, m, n), math.prod(batch)
        self.matrices = {
            int(i): np.unravel_index(i, batch) for i in _sample(count, _BRIEF_MATRICES if brief else count)
        }
        elements = min(FULL_OPERATIONS / max(1, 2 * k), FULL_ELEMENTS) * (_BRIEF if brief else 1)
        self.rows = _sample(m, max(8, int(elements / max(1, len(self.matrices) * n))))
        wide = complex128 if "c" in (a.dtype.kind, b.dtype.kind) else float64
        self.exact = not any(map(is_float, types))
        if self.exact and _magnitude(a) * _magnitude(b) * k >= 2**53:
            wide = int64
        self.expected = np.empty((len(self.matrices), len(self.rows), n), wide)
        self.slack = np.empty(self.expected.shape)
        # Summing K terms of random sign loses about √K roundings of Σ|a||b|, which the two norms bound. The
        # worst case, K roundings, would pass a result of all zeros at the largest K.
        rounding = 0.0 if self.exact else 2.0**-53 if float64 in types else 2.0**-24
        bits = 10 if all(x in FLOAT8 for x in types) else bits  # NVIDIA's tensor cores keep about 14 of such sums.
        loss = (4 * math.sqrt(k) + 2) * rounding + (bits and 2.0**-bits)
        step = max(1, CHUNK // max(1, k))
        for place, index in enumerate(self.matrices.values()):
            left = a[index][self.rows].astype(wide)
            scale = loss * np.linalg.norm(left, axis=1)
            for start in range(0, n, step):
                right = b[index][:, start : start + step].astype(wide)
                self.expected[place, :, start : start + step] = left @ right
                self.slack[place, :, start : start + step] = np.outer(scale, np.linalg.norm(right, axis=0))
        if boolean:
            self.expected = np.minimum(self.expected, 1)

    def _converted(self, expected: Host, dtype: DType) -> Host:
        """Integer sums wrap in an integer result, and floats saturate."""
        if dtype == bool_ or (dtype.kind in "iu" and self.exact):
            return expected.astype(np.int64).astype(dtype)
        return np.clip(expected, np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else expected

    def fault(self, result: Host) -> str | None:
        """What is wrong with `result`, or None."""
        if result.shape != self.shape:
            return f"its shape is {result.shape}, not {self.shape}"
        relative, absolute = 0.0, 0.0 if self.exact else 0.5
        if is_float(real_part(result.dtype)):
            limits = ml_dtypes.finfo(real_part(result.dtype))
            relative, absolute = float(limits.eps) / 2, float(limits.smallest_subnormal)
        for place, (number, index) in enumerate(self.matrices.items()):
            got = result[index][self.rows].astype(complex128 if result.dtype.kind == "c" else float64)
            expected = self._converted(self.expected[place], result.dtype)
            bound = self.slack[place] * (1 + relative) + relative * np.abs(expected) + absolute
            with np.errstate(over="ignore", invalid="ignore"):  # a right answer may overflow its type; NaN is wrong
                right = (np.abs(got - expected) <= bound) | (np.isinf(got) & (got == expected.astype(result.dtype)))
            if self.exact and result.dtype.kind in "iu":  # A double cannot tell large integers apart.
                right = result[index][self.rows] == expected
            if not right.all():
                row, column = np.unravel_index(right.argmin(), right.shape)
                return (
                    f"element ({self.rows[row]}, {column}) of matrix {number} is {got[row, column]:.9g}, "
                    f"not {expected[row, column]:.9g} ± {bound[row, column]:.2g}"
                )
        return None
