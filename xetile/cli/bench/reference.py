"""Check a product against float64 NumPy."""

import math

import ml_dtypes
import numpy as np

from xetile.cli.bench.cases import Host
from xetile.hardware.dtypes import float64, is_float

FULL_OPERATIONS, FULL_ELEMENTS = 30e9, 1 << 25  # past either, a sample of rows is checked
CHUNK = 1 << 22  # elements of b that are widened at a time


def _rows(batch: int, m: int, n: int, k: int) -> Host:
    count = max(8, int(min(FULL_OPERATIONS / (2 * k), FULL_ELEMENTS) / (batch * n)))
    if count >= m:
        return np.arange(m)
    return np.union1d([0, m - 1], np.random.default_rng(0).choice(m, count, replace=False))


class Reference:
    """`a @ b` in float64, and how far each element of a right answer may lie from it."""

    def __init__(self, a: Host, b: Host) -> None:
        self.shape = (*a.shape[:-1], b.shape[-1])
        a, b = (x if x.ndim == 3 else x[None] for x in (a, b))
        (batch, m, k), n = a.shape, b.shape[-1]
        self.rows = _rows(batch, m, n, k)
        self.expected = np.empty((batch, len(self.rows), n))
        self.slack = np.empty_like(self.expected)
        # Summing K terms of random sign loses about √K roundings of Σ|a||b|, which the two norms bound. The
        # worst case, K roundings, would pass a result of all zeros at the largest K.
        rounding = (2.0**-53 if a.dtype == float64 else 2.0**-24) if is_float(a.dtype) else 0.0
        loss = (4 * math.sqrt(k) + 2) * rounding
        step = max(1, CHUNK // k)
        for index in range(batch):
            left = a[index, self.rows].astype(float64)
            scale = loss * np.linalg.norm(left, axis=1)
            for start in range(0, n, step):
                right = b[index, :, start : start + step].astype(float64)
                self.expected[index, :, start : start + step] = left @ right
                self.slack[index, :, start : start + step] = np.outer(scale, np.linalg.norm(right, axis=0))

    def fault(self, result: Host) -> str | None:
        """What is wrong with `result`, or None."""
        if result.shape != self.shape:
            return f"its shape is {result.shape}, not {self.shape}"
        relative = absolute = 0.0
        if is_float(result.dtype):
            limits = ml_dtypes.finfo(result.dtype)
            relative, absolute = float(limits.eps) / 2, float(limits.smallest_subnormal)
        for index, matrix in enumerate(result if result.ndim == 3 else result[None]):
            got, expected = matrix[self.rows].astype(float64), self.expected[index]
            bound = self.slack[index] * (1 + relative) + relative * np.abs(expected) + absolute
            right = np.abs(got - expected) <= bound  # false for NaN
            if not right.all():
                row, column = np.unravel_index(right.argmin(), right.shape)
                return (
                    f"element ({self.rows[row]}, {column}) of matrix {index} is {got[row, column]:.9g}, "
                    f"not {expected[row, column]:.9g} ± {bound[row, column]:.2g}"
                )
        return None
