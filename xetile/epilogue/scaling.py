"""The steps that a GEMM adds by itself: alpha, beta, and the conversion to the result's type."""

import functools
from typing import Any

import numpy as np

from xetile import tile
from xetile.base.dtypes import DType
from xetile.epilogue.complex_ufuncs import evaluate
from xetile.epilogue.formulas import saturate
from xetile.epilogue.operation import Formula
from xetile.group.complex import times_i
from xetile.tile import Tile


def times(x: Tile, real: Any, imaginary: Any = None) -> Any:
    return x * real if imaginary is None else x * real + times_i(x) * imaginary


ALPHA = Formula("alpha", times, exact=True)
BETA = Formula("beta", lambda x, c, *beta: x + times(c, *beta), exact=True)
ADD = Formula("add", lambda x, y: x + y, exact=True, complex_form=functools.partial(evaluate, "add"))
BLANK = Formula("blank", lambda x, blank: tile.where(blank != 0, tile.scalar(0, x.dtype), x), exact=True)
TRUTH = Formula("truth", lambda x: (x != 0).astype(x.dtype), exact=True)


@functools.cache
def rounding_to(dtype: DType) -> Formula:
    return Formula(f"saturate to {dtype}", functools.partial(saturate, dtype=dtype), exact=True)


@functools.cache
def unsigned_to(dtype: DType) -> Formula:
    return Formula(f"unsigned to {dtype}", lambda x: x.view(np.dtype(f"u{x.dtype.itemsize}")).astype(dtype), exact=True)
