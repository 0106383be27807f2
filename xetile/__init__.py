"""XeTLA's GEMM stack in Python, on dpnp arrays. Names load on first use, so the tables need no device."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ml_dtypes import bfloat16

    from xetile.interop.arrays import asarray, asnumpy
    from xetile.interop.patch import patch_dpnp
    from xetile.linalg.autotune import autotune
    from xetile.linalg.gemm import gemm
    from xetile.linalg.matmul import matmul
    from xetile.linalg.packing import pack, quantize
    from xetile.linalg.plan import Plan, plan_gemm
    from xetile.linalg.weights import PackedWeights, QuantizedWeights
    from xetile.runtime.array import Array
    from xetile.tensor.einsum import einsum, permute, tensordot

__all__ = [
    "Array",
    "PackedWeights",
    "Plan",
    "QuantizedWeights",
    "asarray",
    "asnumpy",
    "autotune",
    "bfloat16",
    "einsum",
    "gemm",
    "matmul",
    "pack",
    "patch_dpnp",
    "permute",
    "plan_gemm",
    "quantize",
    "tensordot",
]

_HOMES = {
    "Array": "xetile.runtime.array",
    "PackedWeights": "xetile.linalg.weights",
    "QuantizedWeights": "xetile.linalg.weights",
    "pack": "xetile.linalg.packing",
    "quantize": "xetile.linalg.packing",
    "Plan": "xetile.linalg.plan",
    "asarray": "xetile.interop.arrays",
    "asnumpy": "xetile.interop.arrays",
    "autotune": "xetile.linalg.autotune",
    "bfloat16": "ml_dtypes",
    "einsum": "xetile.tensor.einsum",
    "permute": "xetile.tensor.einsum",
    "tensordot": "xetile.tensor.einsum",
    "gemm": "xetile.linalg.gemm",
    "matmul": "xetile.linalg.matmul",
    "patch_dpnp": "xetile.interop.patch",
    "plan_gemm": "xetile.linalg.plan",
}


def __getattr__(name: str) -> Any:
    if name in ("distributed", "epilogue", "group", "hardware", "layout", "nn", "tensor", "tile", "tuning"):
        return importlib.import_module(f"xetile.{name}")
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("xetile")
    if name not in _HOMES:
        raise AttributeError(f"module 'xetile' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
