"""The operators in NumPy, and operands for plans."""

import numpy as np
from support import random, wide

import xetile as xt
from xetile.tensor import Context, Plan


def soft_plus(x):
    """NumPy's complex log1p loses the digits of a small argument."""
    if not np.iscomplexobj(x):
        return np.logaddexp(0, x)
    return np.where(x.real < -1, 2 * np.arctanh(np.exp(x) / (2 + np.exp(x))), np.log1p(np.exp(x)))


UNARY = {
    **{name: getattr(np, name) for name in ("sqrt", "conj", "exp", "log", "abs", "ceil", "floor")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "identity": np.positive,
    "neg": np.negative,
    "rcp": np.reciprocal,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "swish": lambda x: x / (1 + np.exp(-x)),
    "soft_plus": soft_plus,
    "mish": lambda x: x * np.tanh(soft_plus(x)),
    "soft_sign": lambda x: x / (1 + abs(x)),
}
BINARY = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


class Tensor:
    """`.x` is on the device, with NaN before and after it; `.host` has its first values in 64 bits."""

    def __init__(self, modes, extents, dtype="f4", seed=0):
        values = random([extents[mode] for mode in modes], dtype, seed)
        guard = np.full(64, np.nan, dtype)
        self.whole = xt.asarray(np.concatenate([guard, values.ravel(), guard]))
        self.x, self.host, self.modes = self.whole[64:-64].reshape(values.shape), wide(values), modes

    def check(self, expected, tolerance=1e-5):
        whole = wide(xt.asnumpy(self.whole))
        assert np.isnan(whole[:64]).all() and np.isnan(whole[-64:]).all(), "a guard value was overwritten"
        got = whole[64:-64].reshape(self.host.shape)
        np.testing.assert_allclose(got, expected, 0, tolerance * np.abs(expected).max(), equal_nan=False)


def tensors(terms, extents, dtype="f4"):
    return [Tensor(modes, extents, dtype, seed) for seed, modes in enumerate(terms.split(","))]


def operation(make, *operands, **options):
    return make(*(item for x in operands for item in (x.x, x.modes)), **options)


def plan_of(make, *operands, limit=None, **options):
    return Plan(Context(), operation(make, *operands, **options), workspace_limit=limit)
