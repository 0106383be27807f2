"""An array of a type that dpnp lacks."""

import numbers
import operator
from typing import Any

import dpctl
import dpnp
import dpnp.tensor

from xetile.hardware import dtypes
from xetile.hardware.dtypes import DType
from xetile.runtime.launch import check_process


class Array:
    """bfloat16 numbers on a SYCL device, kept as their bits in a uint16 dpnp array. Views share that memory."""

    __slots__ = ("_bits",)
    __array_ufunc__ = None

    def __init__(self, bits: dpnp.ndarray) -> None:
        if not isinstance(bits, dpnp.ndarray) or bits.dtype != dtypes.uint16:
            raise TypeError("bits must be a uint16 dpnp array; to convert values, use xt.asarray(x, dtype=xt.bfloat16)")
        self._bits = bits

    @property
    def bits(self) -> dpnp.ndarray:
        return self._bits

    @property
    def dtype(self) -> DType:
        return dtypes.bfloat16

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
        return Array(self._bits.T)

    @property
    def mT(self) -> "Array":
        return Array(self._bits.mT)

    def transpose(self, *axes: Any) -> "Array":
        return Array(self._bits.transpose(*axes))

    def reshape(self, *shape: Any, order: str = "C") -> "Array":
        return Array(self._bits.reshape(*shape, order=order))

    def copy(self, order: str = "C") -> "Array":
        return Array(self._bits.copy(order=order))

    def __len__(self) -> int:
        return len(self._bits)

    def __getitem__(self, key: Any) -> "Array":
        return Array(self._bits[key])

    def __setitem__(self, key: Any, value: Any) -> None:
        if isinstance(value, numbers.Real | dtypes.bfloat16.type):
            self._bits[key] = dtypes.bfloat16.type(value).view(dtypes.uint16)
        elif isinstance(value, Array):
            self._bits[key] = value.bits
        else:
            raise TypeError(f"value is a {type(value).__name__}; use a number or xt.asarray(value, dtype=xt.bfloat16)")

    def _host(self) -> Any:
        check_process()
        return self._bits.asnumpy().view(dtypes.bfloat16)

    def __eq__(self, other: object) -> bool:
        raise TypeError("an xt.Array has no element-wise operations; compare x.astype('float32') or xt.asnumpy(x)")

    def __bool__(self) -> bool:
        return bool(self._host())

    def __float__(self) -> float:
        return float(self._host().item())

    def __array__(self, *_: Any, **__: Any) -> Any:
        raise TypeError("an xt.Array lives on a device; copy it to the host with xt.asnumpy")

    def astype(self, dtype: Any) -> Any:
        """A converted copy: a dpnp array, or an Array for bfloat16."""
        from xetile.linalg.copies import convert

        return convert(self, dtypes.as_dtype(dtype, "dtype"))

    def __matmul__(self, other: Any) -> Any:
        from xetile.linalg.matmul import matmul

        return matmul(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        from xetile.linalg.matmul import matmul

        return matmul(other, self)

    def __imatmul__(self, other: Any) -> Any:
        from xetile.linalg.matmul import matmul

        if unwrap(other, "x2")[0].ndim < 2:
            raise ValueError("@= needs a matrix on its right, so that the shape stays; use x = x @ y")
        return matmul(self, other, self)

    def __repr__(self) -> str:
        return f"Array({self._host()}, dtype=bfloat16)"


def unwrap(x: Any, argument: str) -> tuple[dpnp.tensor.usm_ndarray, DType]:
    """The memory of a device array, and the type of its elements."""
    if isinstance(x, dpnp.ndarray):
        return x.get_array(), x.dtype
    if isinstance(x, Array):
        return x.bits.get_array(), dtypes.bfloat16
    if isinstance(x, dpnp.tensor.usm_ndarray):
        return x, x.dtype
    kind = f"{type(x).__module__}.{type(x).__name__}".removeprefix("builtins.")
    raise TypeError(f"{argument} is a {kind}, not an array on a SYCL device; pass xt.asarray({argument})")


def wrap(array: dpnp.tensor.usm_ndarray, dtype: DType) -> Any:
    result = dpnp.ndarray._create_from_usm_ndarray(array)
    return Array(result) if dtype == dtypes.bfloat16 else result


def reshaped(x: Any, shape: tuple[int, ...]) -> Any:
    """Of a new row-major result. `reshape` takes as long as a small launch."""
    array, dtype = unwrap(x, "x")
    return wrap(dpnp.tensor.usm_ndarray(shape, array.dtype, buffer=array.usm_data), dtype)


def storage_type(dtype: DType) -> DType:
    return dtypes.uint16 if dtype == dtypes.bfloat16 else dtype


def check_support(dtype: DType, queue: dpctl.SyclQueue, argument: str) -> None:
    if dtypes.real_part(dtype) == dtypes.float64 and not queue.sycl_device.has_aspect_fp64:
        raise TypeError(f"{argument} is {dtype}, but {queue.sycl_device.name} lacks fp64; use 32-bit types")
