"""The arrays and numbers of a call, checked, and parted from their geometry."""

from dataclasses import dataclass, field
from typing import Any

from xetile.base.arrays import adopt_in_place
from xetile.base.dtypes import DType
from xetile.core.adoption import adopt, check_is_argument
from xetile.core.calls import note_write
from xetile.core.device import Device
from xetile.core.tensor import Tensor
from xetile.core.views import View
from xetile.hardware.cache_hints import check_lsc_cache_hint
from xetile.layout.expressions import Table
from xetile.layout.maps import IndexMap
from xetile.layout.tensor_map import DataType, L2Promotion, TensorMap
from xetile.layout.views import TensorView

_PROMOTIONS = dict(zip(L2Promotion, (0, 64, 128, 256), strict=True))


def table_name(name: str, number: int) -> str:
    return f"{name} table {number}"


def _uploaded(device: Device, table: Table) -> Tensor:
    return device.constant(table.values)


def _restrided(x: Tensor, index: IndexMap, dtype: DType) -> Tensor:
    return x.restrided(index.lengths, index.steps, dtype, index.start * dtype.itemsize)


@dataclass
class Operands:
    """Adding an array keeps its memory here and gives its `View`, which is all that planning sees."""

    values: dict[str, Any] = field(default_factory=dict)  # by name, as a launch takes them
    arrays: dict[str, Tensor] = field(default_factory=dict)
    device: Device = None  # type: ignore[assignment]  # that of the first array
    maps: dict[str, IndexMap] = field(default_factory=dict)  # of those arrays that are a view's buffer
    spans: dict[str, tuple[int, int]] = field(default_factory=dict)  # and the offsets that its elements lie between

    def add(self, name: str, x: Any, argument: str = "", action: str = "load") -> View:
        """`x` is an array, a view or a tensor map. The cache hints of a view must suit `action`, if one is given."""
        argument = argument or name
        if isinstance(x, TensorMap):
            return self._tensor_of(name, x, argument, action)
        is_view = isinstance(x, TensorView)
        if is_view:
            check_is_argument(x.buffer)
        array = adopt_in_place(x.buffer, argument) if is_view else adopt(x, argument)
        if self.device is None:
            self.device = array.device
        elif array.device is not self.device:
            self.device.check_beside(array.device, argument, next(iter(self.arrays)), action == "store")
        self.values[name] = self.arrays[name] = array
        view = array.view(name)
        return self._viewed(view, x, argument, action) if is_view else view

    def _tensor_of(self, name: str, x: TensorMap, argument: str, action: str) -> View:
        shape, strides, dtype = x._tensor(argument)
        if x.array is None:
            raise ValueError(f"{argument} has a bare number as its global_address; encode it with a device array")
        self.add(name, x.array, argument, action)
        array = _restrided(self.arrays[name], IndexMap.strided(shape, strides), dtype)
        self.values[name] = self.arrays[name] = array
        tf32 = x.data_type in (DataType.TFLOAT32, DataType.TFLOAT32_FTZ)
        return array.view(name)._replace(tf32=tf32, promotion=_PROMOTIONS[x.l2_promotion])

    def _viewed(self, view: View, x: TensorView, argument: str, action: str) -> View:
        name, index, operation = view.name, x.descriptor._map, "set" if action == "load" else x.operation.name
        if x.coherence and action:
            try:
                check_lsc_cache_hint("atomic" if operation.startswith("atomic") else action, *x.coherence)
            except ValueError as error:
                raise ValueError(f"{argument} has a coherence that does not suit its use: {error}") from None
        if index.is_strided and operation == "set":
            array = self.values[name] = self.arrays[name] = _restrided(self.arrays[name], index, view.dtype)
            return array.view(name)._replace(hints=x.coherence)
        self.maps[name], self.spans[name] = index, x.descriptor._span
        self.values |= {
            table_name(name, i): self.device.cached(_uploaded, table) for i, table in enumerate(index.tables)
        }
        return view.mapped(index)._replace(operation=operation, hints=x.coherence)

    def add_output(self, name: str, x: Any, shape: tuple[int, ...] | None, argument: str = "") -> View:
        view, argument = self.add(name, x, argument, "store"), argument or name
        if shape is not None and view.shape != shape:
            raise ValueError(
                f"{argument} has shape {view.shape}, but the result has shape {shape}; pass an array of that shape"
            )
        if not self.arrays[name].writable:
            raise ValueError(f"{argument} is read-only, or requires a gradient; pass a writable array")
        if not isinstance(x, TensorView) and view.repeats:
            raise ValueError(f"the elements of {argument} share memory, as a broadcast's do; pass a copy")
        if isinstance(x, TensorView) and not view.operation.startswith("atomic") and x.descriptor._collides:
            raise ValueError(f"the elements of {argument} share memory; give the view an atomic operation")
        note_write(self.arrays[name])
        return view

    def _place(self, name: str) -> Any:
        x = self.arrays[name]
        return x.pointer, x.shape, x.strides, x.itemsize, self.maps.get(name)

    def _byte_bounds(self, name: str) -> tuple[int, int]:
        x = self.arrays[name]
        if name not in self.maps:
            return x.byte_bounds
        first, last = self.spans[name]
        return x.pointer + first * x.itemsize, x.pointer + (last + 1) * x.itemsize

    def clashes(self, name: str, operands: tuple[str, ...] = ()) -> str | None:
        """An array that a write to this one could spoil. One that is read element by element may be the very same."""
        low, high = self._byte_bounds(name)
        for other, x in self.arrays.items():
            if other != name and (bounds := self._byte_bounds(other))[0] < high and low < bounds[1]:
                exposed = other in operands or self._place(other) != self._place(name)
                if exposed and self.arrays[name].may_overlap(x):
                    return other
        return None

    @property
    def space(self) -> str:
        """Of a new result, as in dpnp."""
        return min((x.space for x in self.arrays.values()), key=("device", "shared", "host").index)

    def allocate(self, view: View) -> Tensor:
        """A new array, under the view's name."""
        array = self.values[view.name] = self.arrays[view.name] = self.device.empty(view, self.space)
        return array

    def result(self, out: Any = None) -> Any:
        """What a call returns: `out` if it was given one, or else the new array "out" in the caller's kind."""
        return self.device.result(self.values["out"]) if out is None else self.device.returned(out)
