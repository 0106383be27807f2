"""An array of a type that dpnp lacks."""

import numbers
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.core.adoption import adopt
from xetile.core.device import check_not_recording, recording
from xetile.core.tensor import is_array
from xetile.interop import arithmetic, conversions
from xetile.linalg.matmul import matmul
from xetile.runtime import dlpack
from xetile.runtime.array import bits_type, is_held
from xetile.runtime.devices import default_device

_NUMBERS = numbers.Real | np.bool_ | dtypes.bfloat16.type


def _check_not_recording(what: str) -> None:
    check_not_recording(f"{what} an xt.Array is no launch of xetile's", "do it outside, or use xt.permute with out=")


def _operator(name: str, reflected: bool = False, in_place: bool = False) -> Callable[["Array", Any], Any]:
    def method(self: "Array", other: Any) -> Any:
        if not (is_array(other) or isinstance(other, _NUMBERS)):
            return NotImplemented
        left, right = (other, self) if reflected else (self, other)
        return arithmetic.arithmetic(name, left, right, self if in_place else None)

    return method


class Array:
    """bfloat16 or another of ml_dtypes' types on a device, kept as bits in a dpnp or CuPy array, which views share."""

    __module__ = "xetile.runtime.array"  # as stored pickles name it
    __slots__ = "_bits", "_dtype"
    __array_ufunc__ = None

    def __init__(self, bits: Any, dtype: Any = dtypes.bfloat16) -> None:
        dtype = dtype if dtype is dtypes.bfloat16 else dtypes.as_stored(dtype, "dtype")
        if not is_held(dtype):
            raise TypeError(f"dtype is {dtype}, which dpnp has; use a dpnp array")
        if not (hasattr(bits, "get_array") or type(bits).__module__ == "cupy") or bits.dtype != bits_type(dtype):
            raise TypeError(
                f"bits must be a {bits_type(dtype)} dpnp array; to convert values, use xt.asarray with that dtype"
            )
        self._bits = bits
        self._dtype: DType = dtype

    @property
    def bits(self) -> Any:
        return self._bits

    @property
    def dtype(self) -> DType:
        return self._dtype

    shape = property(operator.attrgetter("bits.shape"))
    strides = property(operator.attrgetter("bits.strides"), doc="In bytes, as dpnp's.")
    ndim = property(operator.attrgetter("bits.ndim"))
    size = property(operator.attrgetter("bits.size"))
    itemsize = property(operator.attrgetter("bits.itemsize"))
    nbytes = property(operator.attrgetter("bits.nbytes"))
    flags = property(operator.attrgetter("bits.flags"))
    device = property(operator.attrgetter("bits.device"))
    sycl_device = property(operator.attrgetter("bits.sycl_device"))
    sycl_queue = property(operator.attrgetter("bits.sycl_queue"))
    usm_type = property(operator.attrgetter("bits.usm_type"))

    @property
    def T(self) -> "Array":
        return Array(self._bits.T, self._dtype)

    @property
    def mT(self) -> "Array":
        return Array(self._bits.mT, self._dtype)

    def transpose(self, *axes: Any) -> "Array":
        return Array(self._bits.transpose(*axes), self._dtype)

    def _derived(self, bits: Any, what: str) -> "Array":
        if recording.get() is not None and bits.size and not adopt(bits, "x").may_overlap(adopt(self._bits, "x")):
            _check_not_recording(what)
        return Array(bits, self._dtype)

    def reshape(self, *shape: Any, order: str = "C") -> "Array":
        return self._derived(self._bits.reshape(*shape, order=order), "a reshaping that copies")

    def copy(self, order: str = "C") -> "Array":
        _check_not_recording("copying")
        return Array(self._bits.copy(order=order), self._dtype)

    def __copy__(self) -> "Array":
        return self.copy("K")

    def __deepcopy__(self, memo: Any) -> "Array":
        return self.copy("K")

    def __getstate__(self) -> dict[str, Any]:
        return {
            "version": 1 + (self._dtype != dtypes.bfloat16),
            "dtype": self._dtype.name,
            "bits": self._host().view(self._bits.dtype),
            "usm_type": adopt(self._bits, "x").space,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] not in (1, 2):
            raise ValueError(f"this array was saved in format {state['version']}, by a later xetile; upgrade this one")
        device = default_device()
        self._dtype = dtypes.as_stored(state.get("dtype", "bfloat16"), "dtype")
        self._bits = device.wrap(device.constant_like(state["bits"], state["usm_type"]))

    def __len__(self) -> int:
        return len(self._bits)

    def _checked(self, key: Any) -> Any:
        """With index arrays of any library as dpnp's. dpnp would clip an index that is out of range."""
        items = key if isinstance(key, tuple) else (key,)
        if not any(is_array(x) or isinstance(x, list) for x in items):
            return key
        hosts = [(y := adopt(x, "the index")).device.read(y) if is_array(x) else x for x in items]
        np.empty(self.shape, np.dtype([]))[tuple(hosts)]  # takes no memory, and raises NumPy's IndexError
        device = adopt(self._bits, "x").device
        arrays = (np.asarray(x, None if len(x) else np.intp) if isinstance(x, list) else x for x in hosts)
        return tuple(device.wrap(device.constant(x)) if isinstance(x, np.ndarray) else x for x in arrays)

    def __getitem__(self, key: Any) -> "Array":
        return self._derived(self._bits[self._checked(key)], "an indexing that copies")

    def __setitem__(self, key: Any, value: Any) -> None:
        """`value` is a number, or an array on the host or on this device, and is converted."""
        _check_not_recording("assigning to")
        if isinstance(value, _NUMBERS | self._dtype.type | np.ndarray | list):
            self._bits[self._checked(key)] = self._bits_of(np.asarray(value))
        elif not is_array(value):
            raise TypeError(f"value is a {type(value).__name__}; use a number or an array")
        elif not isinstance(value, Array) and (x := adopt(value, "value")).device.kind == "host":
            self[key] = x.device.read(x)
        else:
            same = isinstance(value, Array) and value.dtype == self._dtype
            self._bits[self._checked(key)] = (value if same else conversions.convert(value, self._dtype)).bits

    def _bits_of(self, host: np.ndarray[Any, Any]) -> Any:
        if host.dtype.kind in "cOSU":
            raise TypeError(f"value is {host.dtype}, which has no {self._dtype} form; use real numbers")
        bits, device = host.astype(self._dtype).view(self._bits.dtype), adopt(self._bits, "x").device
        return device.wrap(device.constant(bits)) if bits.ndim else bits[()]

    def _host(self) -> Any:
        _check_not_recording("reading")
        return (tensor := adopt(self._bits, "x")).device.read(tensor).view(self._dtype)

    @property
    def _is_on_cpu(self) -> bool:
        return hasattr(self._bits, "sycl_device") and bool(self.sycl_device.is_cpu)

    def __dlpack_device__(self) -> tuple[int, int]:
        """The CPU device's memory is the host's, where more libraries can take it."""
        place: tuple[int, int] = (dlpack.CPU, 0) if self._is_on_cpu else self._bits.__dlpack_device__()
        return int(place[0]), place[1]

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: Any = None
    ) -> Any:
        """It waits for the array's queue, so the consumer's `stream` need not."""
        place: Any = tuple(dl_device or self.__dlpack_device__())
        is_downloaded = place == (dlpack.CPU, 0) and copy is not False and (copy or not self._is_on_cpu)
        if is_downloaded:
            tensor = adopt(self._host().view(self._bits.dtype), "x")
        elif place in (self.__dlpack_device__(), self._bits.__dlpack_device__()):
            (tensor := adopt(self._bits.copy() if copy else self._bits, "x")).device.wait()
        else:
            raise BufferError(f"the array is on DLPack's device {self.__dlpack_device__()}, not on {place}")
        tensor = tensor.restrided(tensor.shape, tensor.strides, self._dtype)
        return dlpack.Exported(tensor, place, bool(copy or is_downloaded)).__dlpack__(max_version=max_version)

    __add__, __radd__, __iadd__ = _operator("add"), _operator("add", True), _operator("add", in_place=True)
    __sub__, __rsub__, __isub__ = _operator("sub"), _operator("sub", True), _operator("sub", in_place=True)
    __mul__, __rmul__, __imul__ = _operator("mul"), _operator("mul", True), _operator("mul", in_place=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __itruediv__ = _operator("div", in_place=True)

    def __neg__(self) -> Any:
        return self * -1

    def __eq__(self, other: object) -> bool:
        raise TypeError("an xt.Array has no comparisons; compare x.astype('float32') or xt.asnumpy(x)")

    def __bool__(self) -> bool:
        return bool(self._host())

    def __float__(self) -> float:
        return float(self._host().item())

    def __array__(self, *_: Any, **__: Any) -> Any:
        raise TypeError("an xt.Array lives on a device; copy it to the host with xt.asnumpy")

    def astype(self, dtype: Any) -> Any:
        """A converted copy: a dpnp array, or an Array for a type that dpnp lacks."""
        return conversions.convert(self, dtypes.as_stored(dtype, "dtype"))

    def __matmul__(self, other: Any) -> Any:
        return matmul(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return matmul(other, self)

    def __imatmul__(self, other: Any) -> Any:
        if adopt(other, "x2").ndim < 2:
            raise ValueError("@= needs a matrix on its right, so that the shape stays; use x = x @ y")
        return matmul(self, other, self)

    def __repr__(self) -> str:
        return f"Array({self._host()}, dtype={self._dtype})"
