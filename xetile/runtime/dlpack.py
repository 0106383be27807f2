"""Reading and writing DLPack capsules. One that is read is only looked at, so its own destructor releases it."""

import ctypes
import struct
from types import SimpleNamespace
from typing import Any

import numpy as np

from xetile.base import dtypes
from xetile.base.arrays import MISFIT
from xetile.core import Device, Tensor, View
from xetile.runtime.capsules import capsule_contents, capsule_name

CPU, CUDA, PINNED, MANAGED, ONE_API = 1, 2, 3, 13, 14  # kinds of device
VERSION = 1, 0

_HEAD = struct.Struct("PiiiBBHPPQ")  # DLTensor: data, device, rank, type, shape, strides, and offset in bytes
_PREFIX = struct.Struct("IIPPQ")  # before it in a versioned capsule: the version, the owner, its deleter, and flags
_READ_ONLY, _COPIED = 1, 2
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_FLOAT8 = "e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"  # from code 7 on
_CODES = {x: code for x in dtypes.ALL for code, kind in _KINDS.items() if x.name == f"{kind}{8 * x.itemsize}"}
_CODES |= {dtypes.bool_: 6} | {np.dtype(f"float8_{name}"): code for code, name in enumerate(_FLOAT8, 7)}
_TYPES = {(code, 8 * x.itemsize): x for x, code in _CODES.items() if x in dtypes.ALL}


def _opened(capsule: Any, argument: str) -> tuple[int, int]:
    """The address of its DLTensor, and its flags."""
    name = capsule_name(capsule) if type(capsule).__name__ == "PyCapsule" else None
    if name == b"dltensor":
        return capsule_contents(capsule), 0
    if name == b"dltensor_versioned":
        major, *_, flags = _PREFIX.unpack(ctypes.string_at(start := capsule_contents(capsule), _PREFIX.size))
        if major == VERSION[0]:
            return start + _PREFIX.size, flags
    raise TypeError(f"{argument}.__dlpack__() gave no unused capsule of DLPack 0 or 1; pass another kind of array")


def tensor_of(capsule: Any, device: Device, owner: Any, argument: str) -> Tensor:
    """A copy that the producer made counts as read-only, since a write would be lost."""
    start, flags = _opened(capsule, argument)
    data, _, _, rank, code, bits, lanes, extents, steps, offset = _HEAD.unpack(ctypes.string_at(start, _HEAD.size))
    if (dtype := _TYPES.get((code, bits))) is None or lanes != 1:
        raise TypeError(
            f"{argument} has a type that xetile lacks (DLPack's code {code}, of {bits} bits); "
            "convert it to one such as float32"
        )
    shape = struct.unpack(f"{rank}q", ctypes.string_at(extents, 8 * rank))
    strides = (
        struct.unpack(f"{rank}q", ctypes.string_at(steps, 8 * rank)) if steps else View.dense("", dtype, shape).strides
    )
    return checked(
        Tensor(data + offset, shape, strides, dtype, device, owner, not flags & (_READ_ONLY | _COPIED)), argument
    )


def checked(x: Tensor, argument: str) -> Tensor:
    """Of another library's memory. It marks a tensor that is not aligned."""
    if not all(x.shape):
        return x
    if not x.pointer:
        raise ValueError(f"{argument} has no memory of its own; pass a plain copy")
    if x.pointer % (x.itemsize >> (x.dtype.kind == "c")):
        x.marks |= MISFIT
        x.strides = tuple(stride * x.itemsize for stride in x.strides)
    return x


def as_numpy(x: Tensor) -> np.ndarray[Any, Any]:
    """A NumPy array at the same addresses, which keeps them alive. Only host memory may be read through it."""
    interface = {
        "version": 3,
        "data": (x.pointer or 64, not x.writable),
        "shape": x.shape,
        "typestr": f"|V{x.itemsize}",
    }
    interface["strides"] = x.strides if x.marks & MISFIT else tuple(stride * x.itemsize for stride in x.strides)
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=x.owner)).view(x.dtype)


class Exported:
    """A tensor whose work has ended, for any library's `from_dlpack`."""

    def __init__(self, tensor: Tensor, place: tuple[int, int], is_copy: bool = False) -> None:
        self._tensor, self._place, self._is_copy = tensor, place, is_copy

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._place

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: Any = None
    ) -> Any:
        """NumPy makes the capsule and its deleter, and the device and the type are then put right."""
        x = self._tensor
        if x.dtype not in _CODES:
            raise BufferError(f"DLPack has no {x.dtype} with a byte for each element; convert it with astype")
        if tuple(dl_device or self._place) != self._place or (copy and self._place[0] != CPU):
            raise BufferError(f"the array is on DLPack's device {self._place}; take it there with no copy")
        carrier = x.dtype if x.dtype.kind == "c" else np.dtype(f"u{x.itemsize}")
        array = as_numpy(x.restrided(x.shape, x.strides, carrier))
        capsule = (array.copy() if copy else array).__dlpack__(max_version=max_version)
        if (copy or self._is_copy) and capsule_name(capsule) == b"dltensor_versioned":
            flags = ctypes.c_uint64.from_address(capsule_contents(capsule) + _PREFIX.size - 8)
            flags.value |= _COPIED
        head = (ctypes.c_char * _HEAD.size).from_address(_opened(capsule, "x")[0])
        data, _, _, rank, _, *rest = _HEAD.unpack(bytes(head))
        _HEAD.pack_into(head, 0, data, *self._place, rank, _CODES[x.dtype], *rest)
        return capsule
