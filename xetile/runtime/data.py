"""The arrays and numbers of a call, checked, and parted from their geometry."""

import functools
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import dpctl
import dpnp.exceptions
import dpnp.tensor

from xetile.hardware.cache_hints import check_lsc_cache_hint
from xetile.hardware.dtypes import DType
from xetile.layout.expressions import Table
from xetile.layout.maps import IndexMap
from xetile.layout.tensor_map import DataType, L2Promotion, TensorMap
from xetile.layout.views import TensorView
from xetile.runtime import launch, memory
from xetile.runtime.array import storage_type, unwrap
from xetile.runtime.views import View, may_overlap

Memory: TypeAlias = dpnp.tensor.usm_ndarray
_PROMOTIONS = dict(zip(L2Promotion, (0, 64, 128, 256), strict=True))


def fresh(view: View, queue: dpctl.SyclQueue, usm_type: str) -> Memory:
    return memory.empty(view.shape, view.strides, storage_type(view.dtype), queue, usm_type)


def table_name(name: str, number: int) -> str:
    return f"{name} table {number}"


@functools.lru_cache(maxsize=64)
def _on_device(table: Table, queue: dpctl.SyclQueue) -> Memory:
    return dpnp.tensor.asarray(table.values, sycl_queue=queue)


def _restrided(array: Memory, index: IndexMap, dtype: DType) -> Memory:
    start = array._element_offset * array.itemsize // dtype.itemsize + index.start
    result = Memory(index.lengths, dtype, index.steps or None, array.usm_data, start)
    result.flags.writable = array.flags.writable
    return result


@dataclass
class Data:
    values: dict[str, Any] = field(default_factory=dict)  # by name, as a launch takes them
    arrays: dict[str, Memory] = field(default_factory=dict)
    queue: dpctl.SyclQueue = None
    maps: dict[str, IndexMap] = field(default_factory=dict)  # of those arrays that are a view's buffer
    spans: dict[str, tuple[int, int]] = field(default_factory=dict)  # and the offsets that its elements lie between

    def add(self, name: str, x: Any, argument: str = "", action: str = "load") -> View:
        """`x` is an array, a view or a tensor map. The cache hints of a view must suit `action`, if one is given."""
        argument = argument or name
        if isinstance(x, TensorMap):
            return self._tensor_of(name, x, argument, action)
        array, dtype = unwrap(x.buffer if isinstance(x, TensorView) else x, argument)
        if self.queue is None:
            launch.check_process()
            self.queue = array.sycl_queue
        elif array.sycl_queue != self.queue:
            first = next(iter(self.arrays))
            raise (dpnp.exceptions.ExecutionPlacementError if action == "store" else ValueError)(
                f"{argument} and {first} are on different SYCL queues; "
                f"move one with xt.asarray({argument}, sycl_queue={first}.sycl_queue)"
            )
        self.values[name] = self.arrays[name] = array
        view = View.of(name, array, dtype)
        return self._viewed(view, x, argument, action) if isinstance(x, TensorView) else view

    def _tensor_of(self, name: str, x: TensorMap, argument: str, action: str) -> View:
        shape, strides, dtype = x._tensor(argument)
        if x.array is None:
            raise ValueError(f"{argument} has a bare number as its global_address; encode it with a device array")
        self.add(name, x.array, argument, action)
        array = _restrided(self.arrays[name], IndexMap.strided(shape, strides), storage_type(dtype))
        self.values[name] = self.arrays[name] = array
        tf32 = x.data_type in (DataType.TFLOAT32, DataType.TFLOAT32_FTZ)
        return View.of(name, array, dtype)._replace(tf32=tf32, promotion=_PROMOTIONS[x.l2_promotion])

    def _viewed(self, view: View, x: TensorView, argument: str, action: str) -> View:
        name, index, operation = view.name, x.descriptor._map, "set" if action == "load" else x.operation.name
        if x.coherence and action:
            try:
                check_lsc_cache_hint("atomic" if operation.startswith("atomic") else action, *x.coherence)
            except ValueError as error:
                raise ValueError(f"{argument} has a coherence that does not suit its use: {error}") from None
        if index.is_strided and operation == "set":
            array = self.values[name] = self.arrays[name] = _restrided(
                self.arrays[name], index, storage_type(view.dtype)
            )
            return View.of(name, array, view.dtype)._replace(hints=x.coherence)
        self.maps[name], self.spans[name] = index, x.descriptor._span
        self.values |= {table_name(name, i): _on_device(table, self.queue) for i, table in enumerate(index.tables)}
        return view.mapped(index)._replace(operation=operation, hints=x.coherence)

    def add_output(self, name: str, x: Any, shape: tuple[int, ...] | None, argument: str = "") -> View:
        view, argument = self.add(name, x, argument, "store"), argument or name
        if shape is not None and view.shape != shape:
            raise ValueError(
                f"{argument} has shape {view.shape}, but the result has shape {shape}; pass an array of that shape"
            )
        if not self.arrays[name].flags.writable:
            raise ValueError(f"{argument} is read-only; pass a writable array")
        if not isinstance(x, TensorView) and view.repeats:
            raise ValueError(f"the elements of {argument} share memory, as a broadcast's do; pass a copy")
        if isinstance(x, TensorView) and not view.operation.startswith("atomic") and x.descriptor._collides:
            raise ValueError(f"the elements of {argument} share memory; give the view an atomic operation")
        return view

    def _place(self, name: str) -> Any:
        x = self.arrays[name]
        return x._pointer, x.shape, x.strides, x.itemsize, self.maps.get(name)

    def _apart(self, first: str, second: str) -> bool:
        """Whether two arrays, or the parts of them that their views reach, share no byte."""
        (low, high), (other_low, other_high) = map(self._byte_bounds, (first, second))
        return high <= other_low or other_high <= low or not may_overlap(self.arrays[first], self.arrays[second])

    def _byte_bounds(self, name: str) -> tuple[int, int]:
        x = self.arrays[name]
        if name not in self.maps:
            low, high = x._byte_bounds
            return low, high
        first, last = self.spans[name]
        return x._pointer + first * x.itemsize, x._pointer + (last + 1) * x.itemsize

    def clashes(self, name: str, operands: tuple[str, ...] = ()) -> str | None:
        """An array that a write to this one could spoil. One that is read element by element may be the very same."""
        for other in self.arrays:
            exposed = other != name and (other in operands or self._place(other) != self._place(name))
            if exposed and not self._apart(name, other):
                return other
        return None

    @property
    def usm_type(self) -> str:
        """Of a new result, as in dpnp."""
        return str(min((x.usm_type for x in self.arrays.values()), key=("device", "shared", "host").index))
