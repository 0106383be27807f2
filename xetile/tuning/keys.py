"""The keys of a tune dict, and the one spelling that each value has inside xetile."""

import difflib
import re
from collections.abc import Callable, Mapping
from enum import Enum, IntEnum
from functools import partial
from numbers import Integral, Number
from typing import Any

from xetile.base.dtypes import as_dtype, short_name
from xetile.hardware.enums import as_member, gpu_arch, mem_layout, mem_space, mma_engine
from xetile.tuning.swizzles import DefaultSwizzle, SnakeSwizzle

MAX_SUB_GROUPS = 32
_MAX_TILE = 1 << 16
RATIOS = ("global_kslicing_ratio", "local_kslicing_ratio")


PRECISIONS = "native", "split", "bf16x2", "bf16"


class tune_key(IntEnum):
    """What a tune dict can set."""

    data_type_a = 0
    memory_layout_a = 1
    memory_alignment_a = 2
    memory_space_a = 3
    data_type_b = 4
    memory_layout_b = 5
    memory_alignment_b = 6
    memory_space_b = 7
    data_type_c = 8
    memory_layout_c = 9
    memory_alignment_c = 10
    memory_space_c = 11
    data_type_acc = 12
    global_kslicing_ratio = 13
    local_kslicing_ratio = 14
    wg_tile_shape = 15
    wg_tile_k = 16
    sg_tile_shape = 17
    pre_processing = 18
    prefetch_distance = 19
    periodic_sync_interval = 20
    mma_engine = 21
    gpu_arch = 22
    epilogue_policy = 23
    dispatch_policy = 24
    group_swizzle_policy = 25
    param_optimizer_type = 26
    source_location = 27


class tune_key_value(IntEnum):
    """The values of `pre_processing`, `dispatch_policy` and `param_optimizer_type`."""

    pre_processing_default = 0
    pre_processing_mata_neg_filter = 1
    dispatch_policy_default = 2
    dispatch_policy_kslicing = 3
    dispatch_policy_stream_k = 4
    param_optimizer_dummy = 5
    param_optimizer_decision_tree = 6


class param_optimizer_tag(IntEnum):
    """The level that an optimiser configures."""

    kernel = 0
    work_group = 1


class param_adaptor_tag(IntEnum):
    """The parts that XeTLA builds from a tune dict."""

    kernel = 0
    work_group_gemm = 1
    work_group_epilogue = 2


def as_count(value: Any, argument: str, least: int = 1, most: int | None = None) -> int:
    """`value` as a plain int from `least` to `most`."""
    wanted = f"an integer of {least} or more" if most is None else f"an integer from {least} to {most}"
    if isinstance(value, bool | Enum) or not isinstance(value, Integral):
        raise TypeError(f"{argument}: {value!r} is a {type(value).__name__}; use {wanted}")
    count = int(value)
    if count < least or (most is not None and count > most):
        raise ValueError(f"{argument}: {count} is out of range; use {wanted}")
    return count


def _data_type(value: Any, key: str) -> str:
    return "tf32" if isinstance(value, str) and value == "tf32" else short_name(as_dtype(value, key))


def _member_name(enum_class: type[IntEnum], value: Any, key: str) -> str:
    return as_member(enum_class, value, key).name.rstrip("_")


def _family_value(prefix: str, value: Any, key: str) -> str:
    choices = [name.removeprefix(prefix) for name in tune_key_value.__members__ if name.startswith(prefix)]
    name = value.name if isinstance(value, tune_key_value) else value
    if not isinstance(name, str) or name.removeprefix(prefix) not in choices:
        raise ValueError(f"{key}: {name!r} is not a value of this key; use one of {', '.join(map(repr, choices))}")
    return name.removeprefix(prefix)


def _tile_shape(value: Any, key: str) -> tuple[int, int]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise TypeError(f"{key}: {value!r} is not a pair; give (m, n), such as (32, 64)")
    return as_count(value[0], f"{key}[0]", 1, _MAX_TILE), as_count(value[1], f"{key}[1]", 1, _MAX_TILE)


def _local_ratio(value: Any, key: str) -> int:
    ratio = as_count(value, key, 1, MAX_SUB_GROUPS)
    if ratio & (ratio - 1):
        below = 1 << (ratio.bit_length() - 1)
        raise ValueError(f"{key}: {ratio} is not a power of two; use {below} or {2 * below}")
    return ratio


def _swizzle(value: Any, key: str) -> DefaultSwizzle | SnakeSwizzle:
    if isinstance(value, DefaultSwizzle | SnakeSwizzle):
        return value
    match = re.fullmatch(r"default|snake(?::(\d{1,9}))?", value) if isinstance(value, str) else None
    if not match:
        raise ValueError(
            f"{key}: {value!r} is not a swizzle; use DefaultSwizzle(), SnakeSwizzle(width), 'default', 'snake' or "
            "'snake:WIDTH'"
        )
    try:
        return DefaultSwizzle() if value == "default" else SnakeSwizzle(int(match[1] or 8))
    except ValueError as error:
        raise ValueError(f"{key}: {error}") from None


def _epilogue(value: Any, key: str) -> tuple[Any, ...]:
    if value is None or (isinstance(value, str) and value == "default"):
        return ()
    operations = tuple(value) if isinstance(value, tuple | list) else (value,)
    for operation in operations:
        if operation is None or isinstance(operation, str | bytes | Number | Mapping | set | list | tuple):
            raise TypeError(f"{key}: {operation!r} is not an operation; use those of xetile.epilogue, or 'default'")
    return operations


def _text(value: Any, key: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{key}: {value!r} is a {type(value).__name__}; use a string")
    return value


def _precision(value: Any, key: str) -> str:
    if _text(value, key) not in PRECISIONS:
        raise ValueError(f"{key}: {value!r} is unknown; use one of {', '.join(PRECISIONS)}")
    return str(value)


_CHECKS: dict[str, Callable[[Any, str], Any]] = {
    **{f"data_type_{operand}": _data_type for operand in ("a", "b", "c", "acc")},
    **{f"memory_layout_{operand}": partial(_member_name, mem_layout) for operand in "abc"},
    **{f"memory_alignment_{operand}": partial(as_count, most=1 << 30) for operand in "abc"},
    **{f"memory_space_{operand}": partial(_member_name, mem_space) for operand in "abc"},
    "global_kslicing_ratio": partial(as_count, most=4096),
    "local_kslicing_ratio": _local_ratio,
    "wg_tile_shape": _tile_shape,
    "wg_tile_k": partial(as_count, most=_MAX_TILE),
    "sg_tile_shape": _tile_shape,
    "pre_processing": partial(_family_value, "pre_processing_"),
    "prefetch_distance": partial(as_count, least=0, most=64),
    "periodic_sync_interval": partial(as_count, least=0, most=1 << 16),
    "mma_engine": partial(_member_name, mma_engine),
    "gpu_arch": partial(_member_name, gpu_arch),
    "epilogue_policy": _epilogue,
    "dispatch_policy": partial(_family_value, "dispatch_policy_"),
    "group_swizzle_policy": _swizzle,
    "param_optimizer_type": partial(_family_value, "param_optimizer_"),
    "source_location": _text,
    "precision": _precision,
}


def _key_name(key: Any) -> str:
    if isinstance(key, tune_key):
        return key.name
    if not isinstance(key, str):
        raise TypeError(f"tune: {key!r} is not a key; use a member of tune_key or its name")
    if key not in _CHECKS:
        nearest = difflib.get_close_matches(key.lower(), _CHECKS, n=1, cutoff=0.5)
        mend = f"did you mean {nearest[0]!r}?" if nearest else f"the keys are {', '.join(_CHECKS)}"
        raise ValueError(f"tune: unknown key {key!r}; {mend}")
    return key


def _refuse_contradictions(tune: Mapping[str, Any]) -> None:
    policy = tune.get("dispatch_policy", "kslicing")
    for ratio in RATIOS:
        if policy != "kslicing" and tune.get(ratio, 1) > 1:
            raise ValueError(
                f"tune: {ratio} is {tune[ratio]}, but dispatch_policy {policy!r} does not slice K; "
                f"set dispatch_policy to 'kslicing', or {ratio} to 1"
            )
    if policy == "stream_k" and isinstance(tune.get("group_swizzle_policy"), SnakeSwizzle):
        raise ValueError(
            "tune: group_swizzle_policy is a snake, but dispatch_policy 'stream_k' orders the tiles itself; "
            "set either of them to 'default'"
        )


def normalize(tune: Mapping[Any, Any] | None) -> dict[str, Any]:
    """Check a tune dict, and return it with string keys and canonical, hashable values."""
    if tune is None:
        return {}
    if not isinstance(tune, Mapping):
        raise TypeError(f"tune: got a {type(tune).__name__}; pass a dict, such as {{'wg_tile_k': 32}}, or None")
    result: dict[str, Any] = {}
    for key, given in tune.items():
        name = _key_name(key)
        value = _CHECKS[name](given, name)
        if name in result and result[name] != value:
            raise ValueError(
                f"tune: {name} is given twice, by member and by name, as {result[name]!r} and {value!r}; keep one"
            )
        result[name] = value
    _refuse_contradictions(result)
    return result


def to_json(tune: Mapping[Any, Any] | None) -> dict[str, Any]:
    """The tune dict in the types that `json.dumps` takes."""
    data = normalize(tune)
    if data.get("epilogue_policy"):
        raise ValueError("epilogue_policy: operations cannot be written as JSON; leave this key out")
    for key, value in data.items():
        if isinstance(value, SnakeSwizzle):
            data[key] = f"snake:{value.width}"
        elif isinstance(value, DefaultSwizzle) or key == "epilogue_policy":
            data[key] = "default"
        elif isinstance(value, tuple):
            data[key] = list(value)
    return data


def from_json(data: Any) -> dict[str, Any]:
    """The checked tune dict that `to_json` wrote."""
    if not isinstance(data, dict):
        raise TypeError(f'tune: {data!r} is not a JSON object; write it as {{"key": value, ...}}')
    return normalize(data)
