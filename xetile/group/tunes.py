"""A tune dict as the main loop in a user's kernel takes it."""

from typing import Any

from xetile.base import dtypes
from xetile.core import COL_MAJOR, ROW_MAJOR
from xetile.tuning.config import KEYS
from xetile.tuning.keys import RATIOS, normalize
from xetile.tuning.optimizers import optimize
from xetile.tuning.swizzles import DefaultSwizzle

_SETTLED = dict.fromkeys(RATIOS, 1) | {
    "group_swizzle_policy": DefaultSwizzle(),
    "pre_processing": "default",
    "precision": "native",
}


def _facts(letter: str, x: Any) -> dict[str, tuple[str, ...]]:
    name = dtypes.short_name(x.dtype)
    return {
        f"data_type_{letter}": (name, "tf32") if name == "fp32" and letter != "c" else (name,),
        f"memory_layout_{letter}": (COL_MAJOR if x.column_major else ROW_MAJOR,),
        f"memory_space_{letter}": ("local" if x.base.is_local else "global",),
    }


def checked_tune(tune: Any, a: Any, b: Any, out: Any) -> dict[str, Any]:
    """A key that describes the operands must be true of them. The kernel's own grid does the dispatching."""
    keys = normalize(tune)
    allowed = _facts("a", a) | _facts("b", b) | _facts("c", out) | {key: (x,) for key, x in _SETTLED.items()}
    allowed["dispatch_policy"] = "default", "kslicing"
    allowed["data_type_acc"] = (dtypes.short_name(dtypes.accumulator(dtypes.promote(a.dtype, b.dtype))),)
    for key in (key for key in keys if key in allowed and keys[key] not in allowed[key]):
        raise ValueError(f"tune: {key} is {keys[key]!r}, but this group.gemm has {allowed[key][0]!r}; drop the key")
    return optimize(keys) if "param_optimizer_type" in keys else keys


def loop_keys(tune: dict[str, Any]) -> dict[str, Any]:
    return {key: x for key, x in tune.items() if key in KEYS} | {"dispatch_policy": "default"}
