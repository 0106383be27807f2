"""The product with a known answer that a GPU must get right before it is given its fast path."""

import numpy as np

from xetile.base import dtypes
from xetile.compiler.descriptors import Descriptor, Pointer
from xetile.compiler.staging import at_least_once, function
from xetile.compiler.values import Index, zeros
from xetile.core import Backend, Buffer, Device, Launch, Size
from xetile.tile import Tile, barrier, local_matrix
from xetile.tile.memory import load, prefetch, store
from xetile.tile.products import mma
from xetile.tile.sync import barrier_arrive, barrier_wait, group_id, sub_group_id

_M, _N, _K = 40, 80, 80  # ragged against the tile, and legal for block messages
_KINDS = _PLAIN, _TURNED, _ODD, _STAGED = "plain", "column-major B", "an odd K", "staged, and from above A's first row"
_ABOVE = 3
_TILE, _GROUPS, _MEMBERS = (16, 32), 3, 3


def _through_local(x: Tile) -> Tile:
    """Each sub-group has rows of its own."""
    room, row = local_matrix((_MEMBERS * x.shape[0], x.shape[1]), x.dtype), sub_group_id() % _MEMBERS * x.shape[0]
    barrier()
    store(room, row, 0, x)
    barrier()
    return load(room, row, 0, x.shape)


@function
def _product(a: Pointer, b: Pointer, out: Pointer, m: Index, n: Index, k: Index, kind: str) -> None:
    """Uses each kind of built-in that the GEMM does."""
    left, result = Descriptor(a, m, k, k, blocks=True), Descriptor(out, m, n, n, blocks=True)
    right = Descriptor(b, k - (kind == _ODD), n, n, blocks=True, whole_words=kind != _ODD)
    right = Descriptor(b, n, k, k, blocks=True).T if kind == _TURNED else right
    row, col, acc = group_id() * _TILE[0], sub_group_id() * _TILE[1], zeros(_TILE)
    row -= _ABOVE * (kind == _STAGED)
    for at in at_least_once(0, k, 32):
        barrier_arrive()
        prefetch(left, row, at + 32, (_TILE[0], 32))
        x, y = load(left, row, at, (_TILE[0], 32), ("cached", "cached")), load(right, at, col, (32, _TILE[1]))
        barrier_wait()
        acc = mma(*((_through_local(x), _through_local(y)) if kind == _STAGED else (x, y)), acc)
    store(result, row, col, acc, ("streaming", "write_back"))


def trial(device: Device, target: Backend, checked: bool = True) -> str | None:
    """What went wrong, or None. Small integers are exact in bfloat16, so the answer is too."""
    rng = np.random.default_rng(0)
    a, b = rng.integers(-8, 9, (_M, _K)), rng.integers(-8, 9, (_K, _N))
    for kind in _KINDS:
        expected, turned = (a[:, :, None] * b)[:, : _K - (kind == _ODD)].sum(axis=1), kind == _TURNED
        hosts = {"a": a.astype(dtypes.bfloat16), "b": (b.T if turned else b).astype(dtypes.bfloat16)}
        arrays = {name: device.constant(x) for name, x in (hosts | {"out": np.zeros((_M, _N), "f4")}).items()}
        arguments = *(Buffer(name, x.dtype) for name, x in arrays.items()), Size(_M), Size(_N), Size(_K), kind
        try:
            device.prepare(Launch(_product, arguments, target, _GROUPS, _MEMBERS))(arrays)
            result = device.read(arrays["out"])
        except Exception as error:  # a driver may refuse at the build, at the kernel's creation or at the launch
            return f"{type(error).__name__}: {str(error).partition(';')[0]}"
        if checked and not np.array_equal(result, expected):
            return "a product with a known answer came out wrong"
    return None
