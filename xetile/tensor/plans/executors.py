"""What plans for one operation share: its kernels, built when first needed, and the checks of each execution."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from xetile.base import dtypes
from xetile.core import ALIGNMENT, KEPT, SCRATCH, Device, Launcher, Operands, Tensor, View
from xetile.core.adoption import adopt
from xetile.core.calls import note_write
from xetile.tensor.plans import sparse_blocks, sparse_kernel, sparse_tables
from xetile.tensor.plans.operations import OperationDescriptor
from xetile.tensor.plans.recipes import Call, Recipe

Start = Callable[[], None]  # launches an execution that has been checked and built


def _parts(scalars: list[complex]) -> tuple[int, ...]:
    return tuple(2 if x.imag else int(x.real != 0) for x in scalars)


def _numbers(scalars: list[complex]) -> dict[str, Any]:
    return {f"scalar {i} {part}": y for i, x in enumerate(scalars) for part, y in enumerate((x.real, x.imag))}


class Executor(ABC):
    size: int  # of the workspace

    def __init__(self, operation: OperationDescriptor, device: Device, limit: float, rank: int) -> None:
        self.operation, self.device, self.machine, self.limit, self.rank = (
            operation,
            device,
            device.machine,
            limit,
            rank,
        )
        if dtypes.real_part(operation._widest) == dtypes.float64 and not self.machine.target.fp64:
            raise TypeError(f"operation has {operation._widest}, but this device lacks fp64; use 32-bit types")

    @abstractmethod
    def build(self) -> None:
        """The kernels that most executions need."""

    @abstractmethod
    def prepare(self, scalars: list[complex], tensors: dict[str, Any], workspace: Any) -> Start:
        """`tensors` ends with the addend, if the operation has one, and the result."""

    def _workspace(self, workspace: Any, arrays: Iterator[Tensor]) -> Tensor | None:
        if workspace is None:
            return None
        array = adopt(workspace, "workspace")
        if array.device is not self.device or not array.writable or not array.is_dense:
            raise ValueError(
                "workspace must be a contiguous, writable array on the plan's queue; make a new one beside the operands"
            )
        if array.nbytes < self.size:
            raise ValueError(f"workspace has {array.nbytes:,} bytes; give it the plan's {self.size:,}, or leave it out")
        if self.size and array.pointer % ALIGNMENT:
            raise ValueError(f"workspace is not aligned to {ALIGNMENT} bytes; pass a whole array, not a slice")
        if any(array.may_overlap(x) for x in arrays):
            raise ValueError("workspace overlaps an operand; give it memory of its own")
        note_write(array)
        return array


def _carved(workspace: Tensor, start: int, view: View) -> Tensor:
    return workspace.restrided(view.shape, view.strides, view.dtype, start)


class Dense(Executor):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        operands, kind = self.operation._operands, self.operation.kind
        names = "abcde" if len(operands) > 2 or kind == "permute" else "acd"
        self._descriptors = [x.descriptor for x in operands + operands[-1:] * (kind != "permute")]
        self._views = tuple(x._view._replace(name=name) for x, name in zip(self._descriptors, names, strict=False))
        self._count = len(self._views) - 1 if kind == "permute" or kind.startswith("elementwise") else 2
        self.size = self._recipe(self._views, (1,) * self._count).size
        self.limit = self.size  # whatever an execution's scalars and alignment
        self._launchers = functools.cache(self._build)

    def _recipe(self, views: tuple[View, ...], parts: tuple[int, ...], borders: tuple[View, ...] = ()) -> Recipe:
        views = (*(x._replace(operation="set") for x in views[:-1]), views[-1])
        return Call(self.operation, views, parts, self.machine, self.limit, self.rank, borders).recipe()

    def _build(self, *call: Any) -> tuple[Recipe, list[Launcher]]:
        recipe = self._recipe(*call)
        return recipe, [self.device.prepare(work) for work in recipe.launches]

    def build(self) -> None:
        for last in (1, 0)[: min(2, self._count)]:
            self._launchers(self._views, (*[1] * (self._count - 1), last), ())

    def _padded(self, data: Operands, out: View) -> tuple[View, tuple[View, ...]]:
        """The inside of a padded result, and the slabs around it."""
        assert self.operation._padding is not None
        pairs, extents = self.operation._padding[0], self._descriptors[-1].extents
        shape = tuple(extent + sum(pair) for extent, pair in zip(extents, pairs, strict=True))
        if out.shape != shape or out.mapping is not None:
            raise ValueError(f"b has extents {out.shape}; with its padding it must be a strided array of {shape}")
        array, borders = data.arrays["b"], list[View]()
        for axis, ((left, _), extent) in enumerate(zip(pairs, extents, strict=True)):
            before, inside, after = (
                array[(slice(None),) * axis + (slice(*x),)]
                for x in ((left,), (left, left + extent), (left + extent, None))
            )
            for slab in filter(lambda slab: slab.size, (before, after)):
                data.values[name := f"border {len(borders)}"] = slab
                borders.append(slab.view(name))
            array = inside
        data.values["b"] = array
        return array.view("b"), tuple(borders)

    def prepare(self, scalars: list[complex], tensors: dict[str, Any], workspace: Any) -> Start:
        (*inputs, out), data, padding = tensors, Operands(), self.operation._padding
        has_addend = self.operation.kind != "permute"
        left_out = has_addend and not scalars[-1] and tensors[inputs[-1]] is None
        views = {name: data.add(name, tensors[name]) for name in (inputs[:-1] if left_out else inputs)}
        views[out], borders = data.add_output(out, tensors[out], None), tuple[View, ...]()
        self.device.check_beside(data.device, "a", "context")
        if other := data.clashes(out, tuple(inputs[:-1] if has_addend else inputs)):
            raise ValueError(
                f"{out} overlaps {other}; give it memory of its own. Only an addend may be the very same array"
            )
        if padding is not None:
            views[out], borders = self._padded(data, views[out])
            scalars = [*scalars, padding[1]]
        for name, descriptor in zip(tensors, self._descriptors, strict=True):
            if name in views:
                own = (
                    views[name]
                    if padding is None or name != out
                    else descriptor._view._replace(name=out, dtype=views[out].dtype)
                )
                descriptor._check(own, data.arrays[name])
        room = self._workspace(workspace, iter(data.arrays.values()))
        geometry = tuple(views.get(name) or views[out]._replace(name=name) for name in tensors)
        recipe, launchers = self._launchers(geometry, _parts(scalars), borders)
        if room is None and recipe.arrays:  # other threads may use the queue's own between two launches
            room = self.device.empty(View.dense("", dtypes.uint8, (recipe.size,)))
        values = data.values | _numbers(scalars)
        if room is not None:
            *starts, scratch_start = recipe.starts
            values |= {x.name: _carved(room, start, x) for x, start in zip(recipe.arrays, starts, strict=True)}
            if recipe.size > scratch_start:
                values[SCRATCH] = _carved(room, scratch_start, View.dense(SCRATCH, dtypes.uint8, (1,)))

        def start() -> None:
            for launcher in launchers:
                launcher(values)

        return start


class Sparse(Executor):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._tables = sparse_tables.Tables(
            *(sparse_tables.Sparse(x.descriptor, x.modes) for x in self.operation._operands)
        )
        self._no_scratch, self._launchers = False, functools.cache(self._build)
        self._no_scratch = self._launch((1, 1))[0].scratch > self.limit
        self.size = self._launch((1, 1))[0].scratch
        self._last: tuple[bytes, Tensor | None] = b"", None

    def _launch(self, parts: tuple[int, ...]) -> Any:
        return sparse_kernel.launch_of(self._tables, self.operation._widest, parts, self.machine, self._no_scratch)

    def _build(self, parts: tuple[int, ...]) -> tuple[Launcher, dict[str, Tensor]]:
        work, tables = self._launch(parts)
        return self.device.prepare(work), {name: self.device.constant(table) for name, table in tables.items()}

    def build(self) -> None:
        for beta in (0, 1) if self._tables.count else ():
            self._launchers((1, beta))

    def prepare(self, scalars: list[complex], tensors: dict[str, Any], workspace: Any) -> Start:
        tensors = tensors | {"c": tensors["d"]} if tensors["c"] is None and not scalars[1] else tensors
        descriptors = [x.descriptor for x in self.operation._operands + self.operation._operands[-1:]]
        a, b, c, d = blocks = [
            sparse_blocks.checked(name, x, descriptor, self.device, name == "d")
            for (name, x), descriptor in zip(tensors.items(), descriptors, strict=True)
        ]
        room = self._workspace(workspace, (array for x in blocks for array in x.arrays))
        if not self._tables.count:
            return lambda: None
        addresses, (known, table) = np.concatenate([x.addresses for x in blocks]), self._last
        if addresses.tobytes() != known:
            sparse_blocks.check_apart(d, c, a, b)
            table = self.device.constant(addresses)
            self._last = addresses.tobytes(), table
        launcher, tables = self._launchers(_parts(scalars))
        values = tables | _numbers(scalars) | {sparse_kernel.ADDRESSES: table}
        values[KEPT] = [array for x in blocks for array in x.arrays]
        if room is not None and self.size:
            values[SCRATCH] = room
        return functools.partial(launcher, values)


def executor_for(operation: OperationDescriptor, device: Device, limit: float = math.inf, rank: int = 0) -> Executor:
    return (Sparse if operation.kind == "block_sparse_contract" else Dense)(operation, device, limit, rank)
