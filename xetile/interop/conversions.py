"""Converting to and from the types that are only stored, by tables of what ml_dtypes gives."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from xetile import tile
from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.core import Buffer, Device, Launcher, Operands, Tensor, View
from xetile.group.operands import Changed
from xetile.linalg import copies, surfaces, traversal
from xetile.runtime.array import holding


def is_narrow(x: Any) -> bool:
    return hasattr(type(x), "bits") and getattr(x, "dtype", None) in dtypes.NARROW


@dataclass(frozen=True)
class _LookedUp(Changed):
    """A byte is its own index. A float32's is its upper half, made odd if the lower is not zero, which rounds alike."""

    table: Any

    @property
    def dtype(self) -> DType:
        dtype: DType = self.table.dtype
        return dtype

    def changed(self, x: Any) -> Any:
        if x.dtype != dtypes.uint8:
            bits = x.view(dtypes.uint32)
            x = bits >> 16 | tile.minimum(bits & 0xFFFF, 1)
        return tile.gather(self.table, x.astype(dtypes.int32))


def _table(device: Device, narrow: DType, widening: bool) -> Tensor:
    with np.errstate(all="ignore"):
        if widening:
            return device.constant(np.arange(256, dtype=np.uint8).view(narrow).astype(np.float32))
        return device.constant(
            (np.arange(1 << 16, dtype=np.uint32) << 16).view(np.float32).astype(narrow).view(np.uint8)
        )


def _launcher(device: Device, source: View, out: View) -> Launcher:
    out, source = views = traversal.arranged(out, [source])
    loader = _LookedUp(surfaces.matrix(source), Buffer("table", out.dtype))
    return device.prepare(traversal.traversal(loader, surfaces.matrix(out), views, device.machine.target))


def _looked_up(x: Any, narrow: DType, widening: bool) -> Any:
    data = Operands()
    source, table = data.add("x", x), data.device.cached(_table, narrow, widening)
    data.allocate(out := View.dense("out", table.dtype, source.shape))
    if all(out.shape):
        data.device.cached(_launcher, source, out)(data.values | {"table": table})
    return data.result()


def convert(x: Any, dtype: DType) -> Any:
    """A copy of an array on a device in another type. The narrow types go through float32."""
    if is_narrow(x):
        if dtype == x.dtype:
            return x.copy("K")
        x = _looked_up(x.bits, x.dtype, True)
        if dtype == dtypes.float32:
            return x
    if dtype not in dtypes.NARROW:
        return copies.convert(x, dtype)
    floats = x if x.dtype == dtypes.float32 else copies.convert(x, dtypes.float32)
    return holding(_looked_up(floats, dtype, False), dtype)
