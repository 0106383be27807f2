"""Weights that were laid out once for their device, and that stand for `b` in a product."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.core import Device, Operands, Size, Tensor, View
from xetile.core.device import compiling
from xetile.core.public import planned
from xetile.group.operands import Converted, Loader
from xetile.group.quantising import Padded
from xetile.group.weights import Codes
from xetile.linalg import copies, surfaces, traversal
from xetile.linalg.weights import picking, presplit
from xetile.linalg.weights.formats import INDEX, WORDS, Format
from xetile.runtime.devices import device_of_kind

_ACTIVATIONS = dtypes.float32, *dtypes.HALVES, *dtypes.FLOAT8
_ROWS = 8  # move at once: whole words of any format
Host = np.ndarray[Any, Any]


class Weights:
    """K by N matrices in a layout of their device's. They share no memory with the array that they were made from."""

    __array_ufunc__ = None

    def __init__(self, layout: Format, device: Device, space: str) -> None:
        self._format, self._device, count = layout, device, math.prod(layout.batch)
        views = (View.dense(part, dtype, (count, rows * cols)) for part, (dtype, rows, cols) in layout.parts.items())
        self._parts = {view.name: device.empty(view, space) for view in views}

    @classmethod
    def _over(cls, layout: Format, parts: dict[str, Tensor]) -> Self:
        """Weights in memory that already holds them."""
        weights = object.__new__(cls)
        weights._format, weights._device, weights._parts = layout, parts[WORDS].device, parts
        return weights

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._format.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return int(sum(part.nbytes for part in self._parts.values()))

    sycl_queue = property(lambda self: self._device.queue, doc="Of weights on a SYCL device.")

    def __repr__(self) -> str:
        return f"<{' x '.join(map(str, self.shape))} weights, {self._format}, for {self._format.target}>"

    def __matmul__(self, other: Any) -> Any:
        raise TypeError("packed or quantised weights go on the right of @; pack the transpose and swap the operands")

    def __rmatmul__(self, other: Any) -> Any:
        from xetile.linalg.matmul import matmul  # It imports this module.

        return matmul(other, self)

    def __getitem__(self, index: int) -> Self:
        """One matrix of 3-D weights, in the same memory."""
        if self.ndim == 2 or isinstance(index, bool) or not isinstance(index, int | np.integer):
            raise TypeError("an index of weights is one integer, for a matrix of 3-D ones; use .rows() or .columns()")
        if not -self.shape[0] <= index < self.shape[0]:
            raise IndexError(f"index is {index}, but there are {self.shape[0]} matrices; use a smaller one")
        return self._over(replace(self._format, batch=()), {part: x[index, None] for part, x in self._parts.items()})

    def rows(self, indices: Any, dtype: Any = None) -> Any:
        """The rows at these integers, each as a vector of N along a new last axis."""
        return self._pick(indices, 0, dtype)

    def columns(self, indices: Any, dtype: Any = None) -> Any:
        """The columns at these integers, each as a vector of K along a new last axis: tied embeddings."""
        return self._pick(indices, 1, dtype)

    @planned
    def _pick(self, indices: Any, axis: int, dtype: Any) -> Any:
        dtype = self._format.dtype if dtype is None else dtypes.as_real(dtype, "dtype")
        return self._device.result(picking.pick(self._format, self._named("w"), indices, axis, dtype))

    def _split(self) -> tuple[str, Collection[Tensor]]:
        return self._format.text, self._parts.values()

    def _joined(self, parts: Sequence[Tensor]) -> Self:
        return self._over(self._format, dict(zip(self._parts, parts, strict=True)))

    def _named(self, name: str) -> dict[str, Tensor]:
        return {name + part: array for part, array in self._parts.items()}

    def _outline(self) -> Tensor:
        """For checks of the shape, the type and the device. It is never read."""
        return self._parts[WORDS].restrided(self.shape, (0,) * self.ndim, self._format.dtype)

    def __deepcopy__(self, memo: Any) -> Self:
        twin = type(self)(self._format, self._device, self._parts[WORDS].space)
        for part, x in self._parts.items():
            copies.copy(x.view("x"), x.view("out"), {"x": x, "out": twin._parts[part]}, self._device)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        facts, hosts = self._taken_apart()
        version = 1 + (self.ndim > 2 or facts["floats"] is not None or bool(facts["scattered"]))
        return (
            {"version": version, "device": self._device.kind} | facts | {key: x.tobytes() for key, x in hosts.items()}
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] not in (1, 2):
            raise ValueError(
                f"these weights were saved in format {state['version']}, by a later xetile; upgrade this one"
            )
        self._assemble(state, state, device_of_kind(state["device"]), "device")

    def _taken_apart(self) -> tuple[dict[str, Any], dict[str, Host]]:
        """Plain facts and matrices, which any device and any later release can lay out again: see docs/weights.md."""
        layout, hosts = self._format, {}
        for part, (dtype, shape) in layout.plain_parts.items():
            source = self._loader(layout.dtype) if part == WORDS else Converted(layout.table("w", part), dtype)
            host = self._device.read(
                self._plain(Codes(source) if part == WORDS and layout.bits else source, shape, part)
            )
            if part == WORDS and layout.bits == 4:
                host = (pairs := np.pad(host.ravel(), (0, host.size % 2)))[::2] | pairs[1::2] << 4
            hosts[part.strip() or "elements"] = host
        return layout.facts, hosts

    def _assemble(self, facts: Mapping[str, Any], hosts: Mapping[str, Any], device: Device, space: str) -> None:
        """The inverse of `_taken_apart`. It takes only the bytes of `hosts`."""
        layout, arrays = Format.of(facts, device.machine.target), {}
        device.check_type(layout.dtype, "the weights' type")
        for part, (dtype, shape) in layout.plain_parts.items():
            host = np.frombuffer(hosts[part.strip() or "elements"], dtype)
            if part == WORDS and layout.bits == 4:
                host = np.stack([host & 15, host >> 4], 1).ravel()[: math.prod(shape)]
            arrays[part] = host.reshape(shape)
        Weights.__init__(self, layout := presplit.laid_out(layout, device, None), device, space)
        for part, host in arrays.items():
            source = padded((x := device.constant(host)).view("source"))
            self._fill(
                part, Converted(source, dtypes.int32) if part == WORDS and layout.bits else source, {"source": x}
            )

    def _loader(self, dtype: DType) -> Any:
        return self._format.loader(self._format.view("w"), dtype)

    def _move(self, source: Loader, out: Any, shape: tuple[int, ...], part: str, values: dict[str, Any]) -> None:
        piece = _ROWS if part == WORDS else 1, 1 if part == INDEX else self._format.target.width
        if all(shape):
            launch = traversal.copy_launch(source, out, shape, self._format.target, piece)
            self._device.prepare(launch)(values | self._named("w"))

    def _fill(self, part: str, source: Loader, values: dict[str, Any]) -> None:
        """From a loader of the padded matrices: elements or codes for the words, and as they are for the others."""
        layout = self._format
        out = self._loader(layout.dtype) if part == WORDS else layout.table("w", part)
        self._move(
            source, out, layout.batch + (layout.padded if part == WORDS else layout.parts[part][1:]), part, values
        )
        if layout.is_split:
            self._device.prepare(presplit.launch_of(source, layout, "w"))(values | self._named("w"))

    def _plain(self, source: Loader, shape: tuple[int, ...], part: str) -> Tensor:
        out = self._device.empty(view := View.dense("out", source.dtype, shape), self._parts[WORDS].space)
        self._move(source, surfaces.matrix(view), shape, part, {"out": out})
        return out

    def _expand(self, dtype: DType) -> Any:
        self._device.check_type(dtype, "dtype")
        return self._device.wrap(self._plain(self._loader(dtype), self.shape, WORDS))


def padded(view: View) -> Loader:
    return Padded(surfaces.matrix(view), *map(Size, view.shape[-2:]))


class PackedWeights(Weights):
    """Made by `pack`."""

    @property
    def dtype(self) -> DType:
        return self._format.dtype

    def unpack(self) -> Any:
        """The matrix as a plain array again."""
        return self._expand(self.dtype)


class QuantizedWeights(Weights):
    """Made by `quantize`."""

    @property
    def bits(self) -> int:
        return self._format.bits

    @property
    def group_size(self) -> int | None:
        """None where each column has one scale."""
        return self._format.group_size or None

    def dequantize(self, dtype: Any = dtypes.float32) -> Any:
        """The values that products use, as a plain array."""
        if not dtypes.is_float(kind := dtypes.as_dtype(dtype, "dtype")):
            raise TypeError(f"dtype is {kind}; use a floating type")
        return self._expand(kind)


def add_operands(data: Operands, names: tuple[str, str], a: Any, b: Any) -> tuple[View, View, Format | None, DType]:
    """The operands' views, the format of `b` if it is weights, and the promoted type."""
    if isinstance(a, Weights):
        raise TypeError(
            f"{names[0]} is packed or quantised, which only {names[1]} can be; pack the transpose and swap them"
        )
    left = data.add(names[0], a)
    if not isinstance(b, Weights):
        right = data.add(names[1], b)
        return left, right, None, dtypes.promote(left.dtype, right.dtype)
    for part, array in b._parts.items():
        data.add(names[1] + part, array, names[1])
    layout, target = b._format, data.device.machine.target
    if compiling.get():  # nothing will read them
        layout = replace(layout, target=target)
    if layout.target != target:
        raise ValueError(f"{names[1]} was laid out for {layout.target}, and this call is for {target}; make it again")
    if left.dtype.kind == "c" or (layout.bits and left.dtype not in _ACTIVATIONS):
        mend = "use a floating type of up to 32 bits" if layout.bits else "use a real type"
        raise TypeError(f"{names[0]} is {left.dtype}, which cannot multiply weights that are {layout}; {mend}")
    promoted = dtypes.promote(left.dtype, left.dtype if layout.bits else layout.dtype)
    return left, layout.view(names[1]), layout, promoted
