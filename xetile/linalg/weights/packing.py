"""`pack` and `quantize`."""

from typing import Any

from xetile.base import dtypes
from xetile.base.checks import as_flag
from xetile.base.dtypes import BYTES
from xetile.core import Operands, Size, View
from xetile.core.adoption import adopt
from xetile.group.quantising import Levels, Ranges, Searched, greatest_level
from xetile.linalg.weights import presplit, published
from xetile.linalg.weights.classes import PackedWeights, QuantizedWeights, padded
from xetile.linalg.weights.formats import WORDS, ZEROS, Format
from xetile.tuning.keys import as_count

LIMIT = 1 << 22  # of K and N, so that the one panel of Xe is a legal surface


class _Default(int):
    """Where the caller gives no other, a published format has its own."""


_BITS, _GROUP_SIZE = _Default(4), _Default(published.BLOCK)


def _matrices(data: Operands, x: Any, most: int = 3) -> View:
    view = data.add("w", adopt(x, "w"))
    if not 2 <= len(view.shape) <= most:
        raise ValueError(f"w has shape {view.shape}; pass a matrix, with a row for each step of K, or a stack of them")
    if view.dtype == dtypes.float64 and not data.device.machine.target.fp64:
        raise TypeError("w is float64, and this device lacks the fp64 feature; use float32")
    data.values["source"] = data.arrays["w"]  # "w" will name the weights
    return view._replace(name="source")


def _within_limit(layout: Format) -> Format:
    if max(layout.shape) >= LIMIT:
        raise ValueError(f"w has shape {layout.shape}, beyond the limit of {LIMIT:,} a side; split it")
    return layout


def pack(w: Any, *, precision: str | None = None) -> PackedWeights:
    """Lays a K by N matrix, or a stack of them, out once for its device, so that products with it as `b` need not.

    Where large products are split by default, a float32 matrix also gets its bfloat16 parts, which take one and a half
    times its memory. `precision="split"` demands them, and "native" forbids them.
    """
    view = _matrices(data := Operands(), w)
    if view.dtype not in (*dtypes.FLOATS, *dtypes.FLOAT8, *BYTES):
        raise TypeError(f"w is {view.dtype}; pack takes floats, int8 and uint8")
    layout = Format(data.device.machine.target, view.dtype, view.shape[-2], view.shape[-1], batch=view.shape[:-2])
    weights = PackedWeights(presplit.laid_out(_within_limit(layout), data.device, precision), data.device, data.space)
    weights._fill(WORDS, padded(view), data.values)
    return weights


def _measured(x: published.Source, symmetric: bool, float8: bool, search: bool) -> QuantizedWeights:
    if not dtypes.is_float(x.w.dtype):
        raise TypeError(f"w is {x.w.dtype}; pass floats, or pass `scales` with data that is already quantised")
    (k, n), bits, floats = x.w.shape[-2:], 8 if float8 else x.bits or 4, dtypes.float8_e4m3fn if float8 else None
    zero = 0 if float8 else 2 ** (bits - 1) if symmetric else None
    layout = _within_limit(x.layout(k, n, bits, zero, floats=floats, searched=search))
    weights, source = QuantizedWeights(layout, x.data.device, x.data.space), padded(x.w)
    for part in [*layout.parts][1:]:
        facts = source, Size(layout.group_size or k), Size(k), bits, symmetric, part == ZEROS
        weights._fill(part, Searched(*facts) if search else Ranges(*facts, greatest_level(bits, floats)), x.data.values)
    weights._fill(WORDS, Levels(source, weights._loader(dtypes.float32)), x.data.values)
    return weights


def _check_given(name: str | None, given: dict[str, Any], symmetric: bool) -> None:
    has_scales, has_zeros = (given[key] is not None for key in ("scales", "zero_points"))
    if has_zeros and not has_scales:
        raise ValueError("zero_points is given without scales; pass both with quantised data, or neither with floats")
    if given["g_idx"] is not None and name not in published.GPTQ:
        raise ValueError("g_idx belongs to format='gptq' or 'gptq_v2'; name that format, or leave g_idx out")
    if name is not None and (has_zeros != (wanted := published.FORMATS[name][1]) or not (has_scales or name == "fp8")):
        raise ValueError(
            f"format is {name!r}, which has scales and {'' if wanted else 'no '}zero_points; pass just those"
        )
    if not symmetric and not has_zeros and (has_scales or name is not None):
        raise ValueError("symmetric is False, but the quantised data has no zero_points; pass them")


def quantize(
    w: Any,
    bits: int = _BITS,
    group_size: int | None = _GROUP_SIZE,
    symmetric: bool = True,
    *,
    scales: Any = None,
    zero_points: Any = None,
    format: str | None = None,
    g_idx: Any = None,
    search: bool = False,
) -> QuantizedWeights:
    """K by N matrices in 4 or 8 bits, with a scale for each column and each `group_size` rows (None: for each column).

    Floats are rounded to the nearest level; `symmetric=False` adds a zero point to each scale, and `format="fp8"` makes
    the levels 8-bit floats. `search=True` looks for better scales than those of a group's extremes.

    With `scales`, `w` is already quantised, and an element is `(w - zero_points) * scales`.
    `format` then names its packing, if it has one: "gptq" or "gptq_v2" (with `g_idx`), "awq", "mxfp4", "mxfp8" or
    "xetla". Where the shapes leave `bits` or `group_size` in doubt, it must be given.
    """
    if format is not None and not (isinstance(format, str) and format in published.FORMATS):
        raise ValueError(f"format is {format!r}; leave it out, or use one of {', '.join(published.FORMATS)}")
    view = _matrices(data := Operands(), w, 3 + (format == "mxfp4"))
    if as_count(bits, "bits") not in published.BITS:
        raise ValueError(
            f"bits is {bits}; use 4 or 8" if scales is None else f"bits is {bits}, but {published.OTHER_BITS}"
        )
    if not isinstance(symmetric, bool):
        raise TypeError(f"symmetric is a {type(symmetric).__name__}; use True or False")
    if as_flag(search, "search") and (scales is not None or format is not None):
        raise ValueError("search is for floats that become integer levels; leave out either it, or scales and format")
    if format is None and scales is not None and view.dtype in dtypes.FLOAT8:
        format = "fp8"
    _check_given(format, given := {"scales": scales, "zero_points": zero_points, "g_idx": g_idx}, symmetric)
    whole = group_size is None or (
        format in (*published.GPTQ, "awq") and isinstance(group_size, int) and group_size == -1
    )
    size = 0 if whole else None if group_size is _GROUP_SIZE else as_count(group_size, "group_size")
    source = published.Source(data, view, given, None if bits is _BITS else int(bits), size)
    if scales is None:
        return _measured(source, symmetric, format == "fp8", bool(search))
    layout, parts = (published.levels if format is None else published.FORMATS[format][0])(source)
    weights = QuantizedWeights(_within_limit(layout), data.device, data.space)
    for part, loader in parts.items():
        weights._fill(part, loader, data.values)
    return weights
