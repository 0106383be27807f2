"""Tune dicts, presets, swizzles and dispatch policies. Nothing here needs a device."""

from xetile.tuning.keys import param_adaptor_tag, param_optimizer_tag, tune_key, tune_key_value
from xetile.tuning.kslicing import KSlicing
from xetile.tuning.optimizers import decision_tree_optimizer, dummy_optimizer, optimize
from xetile.tuning.presets import (
    default_param_t,
    param_dict1_wg_t,
    param_dtype_bf16_bf16_bf16,
    param_kslicing_g1l1_t,
    param_kslicing_g1l2_t,
    param_kslicing_g2l1_t,
    param_memalignment_8_8_8,
    param_memlayout_rrr,
    param_memspace_ggg,
    param_performance_default,
    param_runtime_default,
)
from xetile.tuning.store import TuningFileError
from xetile.tuning.stream_k import plan_stream_k
from xetile.tuning.swizzles import DefaultSwizzle, SnakeSwizzle

__all__ = [
    "DefaultSwizzle",
    "KSlicing",
    "SnakeSwizzle",
    "TuningFileError",
    "decision_tree_optimizer",
    "default_param_t",
    "dummy_optimizer",
    "optimize",
    "param_adaptor_tag",
    "param_dict1_wg_t",
    "param_dtype_bf16_bf16_bf16",
    "param_kslicing_g1l1_t",
    "param_kslicing_g1l2_t",
    "param_kslicing_g2l1_t",
    "param_memalignment_8_8_8",
    "param_memlayout_rrr",
    "param_memspace_ggg",
    "param_optimizer_tag",
    "param_performance_default",
    "param_runtime_default",
    "plan_stream_k",
    "tune_key",
    "tune_key_value",
]
