import ml_dtypes
import numpy as np

import xetile as xt


def on_device(*arrays):
    return [None if x is None else xt.asarray(x) for x in arrays]


def assert_close(got, exact, roundings=8):
    """Within a few roundings of the result's type, at the size of its largest element."""
    got = xt.asnumpy(got)
    assert got.shape == exact.shape
    eps = float(ml_dtypes.finfo(got.dtype).eps) * (roundings if got.itemsize > 2 else 1.5)
    np.testing.assert_allclose(got.astype("f8"), exact, rtol=0, atol=eps * np.nanmax(np.abs(exact), initial=0))
