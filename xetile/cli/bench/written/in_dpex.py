# mypy: ignore-errors
"""In numba-dpex's language."""

from xetile import dpex


@dpex.kernel
def _add(item, x, y, out):
    row, column = item.get_id(0), item.get_id(1)
    out[row, column] = x[row, column] + y[row, column]


def add(x, y, out):
    dpex.call_kernel(_add, dpex.Range(*out.shape), x, y, out)
    return out
