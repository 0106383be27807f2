"""XeTLA's presets. Combine them with `|`, where the right side wins. Shapes are (m, n)."""

from collections.abc import Iterator, Mapping
from typing import Any

from xetile.tuning.keys import normalize, tune_key


def _merge(*tunes: Any) -> Any:
    """`|` in which a `tune_key` member and its name are the same key."""
    if not all(isinstance(tune, Mapping) for tune in tunes):
        return NotImplemented
    # A single side that spells a key both ways keeps both, for `normalize` to judge.
    return _Merged(
        (key.name if isinstance(key, tune_key) and key.name not in tune else key, value)
        for tune in tunes
        for key, value in tune.items()
    )


class _Mergeable:
    def __or__(self, other: Any) -> Any:
        return _merge(self, other)

    def __ror__(self, other: Any) -> Any:
        return _merge(other, self)


class _Merged(_Mergeable, dict[Any, Any]):
    """A dict that goes on merging as a preset does, so that a chain of `|` may end in member keys."""


class Preset(_Mergeable, Mapping[str, Any]):
    """A read-only tune dict."""

    def __init__(self, tune: Mapping[str, Any]) -> None:
        self._tune = normalize(tune)

    def __getitem__(self, key: str | tune_key) -> Any:
        return self._tune[key.name if isinstance(key, tune_key) else key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tune)

    def __len__(self) -> int:
        return len(self._tune)

    def __repr__(self) -> str:
        return f"Preset({self._tune})"


def _for_each_operand(prefix: str, value: Any) -> Preset:
    return Preset({f"{prefix}_{operand}": value for operand in "abc"})


param_dtype_bf16_bf16_bf16 = _for_each_operand("data_type", "bf16")
param_memlayout_rrr = _for_each_operand("memory_layout", "row_major")
param_memalignment_8_8_8 = _for_each_operand("memory_alignment", 8)
param_memspace_ggg = _for_each_operand("memory_space", "global")
param_performance_default = Preset({"wg_tile_k": 32, "prefetch_distance": 3, "periodic_sync_interval": 8})
param_runtime_default = Preset(
    {
        "pre_processing": "default",
        "mma_engine": "xmx",
        "gpu_arch": "Xe",
        "epilogue_policy": "default",
        "dispatch_policy": "default",
        "group_swizzle_policy": "default",
    }
)
default_param_t = Preset(
    param_dtype_bf16_bf16_bf16
    | param_memlayout_rrr
    | param_memalignment_8_8_8
    | param_memspace_ggg
    | param_performance_default
    | param_runtime_default
    | {
        "data_type_acc": "fp32",
        "global_kslicing_ratio": 1,
        "local_kslicing_ratio": 1,
        "wg_tile_shape": (256, 256),
        "sg_tile_shape": (32, 64),
        "param_optimizer_type": "dummy",
    }
)
param_kslicing_g1l1_t = Preset(default_param_t | {"dispatch_policy": "kslicing"})
param_kslicing_g2l1_t = Preset(param_kslicing_g1l1_t | {"global_kslicing_ratio": 2})
param_kslicing_g1l2_t = Preset(
    param_kslicing_g1l1_t | {"local_kslicing_ratio": 2, "wg_tile_shape": (64, 128), "sg_tile_shape": (16, 32)}
)
param_dict1_wg_t = Preset(default_param_t)
