"""XeTLA's GEMM stack in Python. Names load on first use, so the tables need no device and no compiler."""

import importlib
from typing import TYPE_CHECKING, Any

from ml_dtypes import bfloat16, float8_e4m3fn, float8_e5m2

if TYPE_CHECKING:
    from xetile.core.timing import benchmark
    from xetile.core.traffic import counting_traffic
    from xetile.interop.array import Array
    from xetile.interop.arrays import asarray, asnumpy
    from xetile.interop.creation import empty, zeros
    from xetile.interop.patch import patch_dpnp
    from xetile.linalg.autotune.tuner import autotune
    from xetile.linalg.gemm import gemm
    from xetile.linalg.grouped import grouped_gemm
    from xetile.linalg.matmul import matmul
    from xetile.linalg.plan import Plan, plan_gemm
    from xetile.linalg.weights.classes import PackedWeights, QuantizedWeights
    from xetile.linalg.weights.packing import pack, quantize
    from xetile.linalg.weights.saving import load_weights, save_weights
    from xetile.runtime.compiling import compiling_for
    from xetile.runtime.recording import Recording, record
    from xetile.tensor.einsum.functions import einsum, permute, tensordot

__version__ = "0.1.0"
__all__ = [
    "Array", "PackedWeights", "Plan", "QuantizedWeights", "Recording", "asarray", "asnumpy", "autotune", "benchmark",
    "bfloat16", "compiling_for", "counting_traffic", "einsum", "empty", "float8_e4m3fn", "float8_e5m2", "gemm",
    "grouped_gemm", "load_weights", "matmul", "pack", "patch_dpnp", "permute", "plan_gemm", "quantize", "record",
    "save_weights", "tensordot", "zeros",
]  # fmt: skip
_ROOMS = "distributed", "dpex", "epilogue", "group", "hardware", "layout", "nn", "tensor", "tile", "torch", "tuning"
_HOMES = {
    "core.timing": ["benchmark"],
    "core.traffic": ["counting_traffic"],
    "interop.arrays": ["asarray", "asnumpy"],
    "interop.creation": ["empty", "zeros"],
    "interop.patch": ["patch_dpnp"],
    "linalg.autotune.tuner": ["autotune"],
    "linalg.gemm": ["gemm"],
    "linalg.grouped": ["grouped_gemm"],
    "linalg.matmul": ["matmul"],
    "linalg.plan": ["Plan", "plan_gemm"],
    "linalg.weights.classes": ["PackedWeights", "QuantizedWeights"],
    "linalg.weights.packing": ["pack", "quantize"],
    "linalg.weights.saving": ["load_weights", "save_weights"],
    "interop.array": ["Array"],
    "runtime.compiling": ["compiling_for"],
    "runtime.recording": ["Recording", "record"],
    "tensor.einsum.functions": ["einsum", "permute", "tensordot"],
}


def __getattr__(name: str) -> Any:
    if name in _ROOMS:
        return importlib.import_module(f"xetile.{name}")
    if (home := next((home for home, names in _HOMES.items() if name in names), None)) is None:
        raise AttributeError(f"module 'xetile' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"xetile.{home}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
