"""What the examples share. They run at an eighth of XeTLA's sizes, or with `--full` at those sizes."""

import sys
from typing import Any

import numpy as np

import xetile as xt

_rng = np.random.default_rng(0)


def size(full: int) -> int:
    return full if "--full" in sys.argv else max(1, full // 8)


def operand(*shape: int, dtype: Any = xt.bfloat16, scale: float = 1) -> tuple[Any, np.ndarray]:
    """Random values on the device, and the same in float64."""
    host = ((_rng.random(shape, "float32") - 0.5) * scale).astype(dtype)
    return xt.asarray(host), host.astype("float64")


def empty(*shape: int) -> Any:
    return xt.asarray(np.empty(shape, xt.bfloat16))


def softmax(x: np.ndarray) -> np.ndarray:
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def check(got: Any, exact: np.ndarray) -> None:
    """Every element must be right to a few roundings of bfloat16."""
    error = np.abs(xt.asnumpy(got).astype("float64") - exact).max() / np.abs(exact).max()
    if not error < 0.02:
        sys.exit(f"wrong: the largest error is {error:.3g} of the largest element")
    print(f"{got.shape}: the largest error is {error:.2g} of the largest element")
