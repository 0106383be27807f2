"""`call_kernel`: numba-dpex compiles the kernel, and dpctl launches it in order with dpnp's work."""

import functools
import inspect
import math
from collections.abc import Iterator, Sequence
from typing import Any

import dpctl
import dpctl.memory
import numba
import numpy as np
from numba.core.errors import TypingError
from numba.np.numpy_support import as_dtype
from numba_dpex import config
from numba_dpex.core.exceptions import UnsupportedKernelArgumentError
from numba_dpex.core.types import USMNdArray
from numba_dpex.core.types.kernel_api.index_space_ids import ItemType, NdItemType
from numba_dpex.kernel_api import LocalAccessor, NdRange, Range
from numba_dpex.kernel_api_impl.spirv.dispatcher import SPIRVKernelDispatcher
from numba_dpex.kernel_api_impl.spirv.target import CompilationMode

from xetile import tile
from xetile.compiler.sources import outer_names
from xetile.compiler.writes import written_parameters
from xetile.core import Tensor, View
from xetile.core.adoption import adopt
from xetile.core.device import CompiledKernel, check_not_recording, compiling
from xetile.dpex.compat import typing_arguments
from xetile.dpex.tile_kernels import TileRange, launch_over_tiles, read_only_error
from xetile.runtime.sycl import interpreted
from xetile.runtime.sycl.device import usm_array
from xetile.runtime.sycl.launching import built_kernel
from xetile.runtime.sycl.waits import wait_for

_MOST_ITEMS = 2**31  # along an axis, as numba-dpex tells the compiler


def _type_of(name: str, x: Any) -> Any:
    token = typing_arguments.set(True)
    try:
        kind = numba.typeof(x)
    except ValueError:
        kind = None
    finally:
        typing_arguments.reset(token)
    if isinstance(x, np.ndarray):
        raise UnsupportedKernelArgumentError(type=str(type(x)), value=f"{name}; pass dpnp.asarray({name})")
    if not isinstance(kind, USMNdArray | numba.types.Number | numba.types.Boolean):
        raise TypeError(f"{name} is a {type(x).__name__}; pass a dpnp array, a number or a LocalAccessor")
    return kind


def _flattened(x: Any, kind: Any) -> Iterator[bytes | Tensor | int]:
    """The kernel's parameters for one argument. An int asks for so many bytes of local memory."""
    if not isinstance(kind, USMNdArray):
        number = np.asarray(x, as_dtype(kind))
        yield from (part.tobytes() for part in ([number.real, number.imag] if number.dtype.kind == "c" else [number]))
        return
    if isinstance(x, LocalAccessor):
        view, memory = View.dense("", np.dtype(x._dtype), tuple(map(int, x._shape))), x._data.nbytes
    else:
        view, memory = x.view(""), x
    size = view.dtype.itemsize
    yield from (np.int64(part).tobytes() for part in (math.prod(view.shape), size))
    yield memory
    yield from (np.int64(part).tobytes() for part in (*view.shape, *(stride * size for stride in view.strides)))


def _for_dpctl(x: bytes | Tensor | int) -> Any:
    if isinstance(x, Tensor):
        return dpctl.memory.as_usm_memory(usm_array(x.restrided((1,), (1,)))) if x.size else x.owner
    return dpctl.RawKernelArg(x) if isinstance(x, bytes) else dpctl.WorkGroupMemory(x)


def _ranges(space: Any, arguments: Sequence[Any], device: dpctl.SyclDevice) -> list[list[int]]:
    """In dpctl's order, in which a kernel's axis 0 is the last."""
    ranges = [space] if isinstance(space, Range) else [space.global_range, space.local_range]
    if not all(0 <= extent < _MOST_ITEMS for extents in ranges for extent in extents):
        raise ValueError(f"index_space is {space}; give extents from 0 to {_MOST_ITEMS - 1:,}")
    if ranges[1:] and math.prod(ranges[1]) > device.max_work_group_size:
        raise ValueError(f"index_space has work-groups of {ranges[1]}; use at most {device.max_work_group_size} items")
    local = sum(x._data.nbytes for x in arguments if isinstance(x, LocalAccessor))
    if local > device.local_mem_size:
        raise ValueError(
            f"the local accessors have {local:,} bytes; use at most the device's {device.local_mem_size:,}"
        )
    return [list(extents)[::-1] for extents in ranges]


@functools.lru_cache(maxsize=1024)
def _built(queue: dpctl.SyclQueue, name: str, code: bytes, options: str) -> Any:
    return built_kernel(queue, code, options, name, name)


def _compiled(kernel: Any, kinds: list[Any]) -> Any:
    try:
        return kernel.get_compile_result(numba.void(*kinds))
    except TypingError as error:
        if any(x is tile or x is tile.load for x in outer_names(kernel.py_func).values()):
            error.add_note("A kernel that uses xetile.tile must be launched over dpex.tile_range(groups).")
        raise


@functools.lru_cache(maxsize=1024)
def _written(library: Any, name: str) -> frozenset[int]:
    return written_parameters(library.get_llvm_str(), name)


def _refuse_writes(compiled: Any, names: list[str], values: list[Any], kinds: list[Any]) -> None:
    """numba-dpex takes every array to be writable. Only those that the kernel's code writes to need be."""
    if all(x.writable for x in values if isinstance(x, Tensor)):
        return
    written = _written(compiled.library, compiled.kernel_device_ir_module.kernel_name)
    owners = [(name, x) for name, x, kind in zip(names, values, kinds, strict=True) for _ in _flattened(x, kind)]
    for name, x in (owners[place] for place in sorted(written)):
        if isinstance(x, Tensor) and not x.writable:
            raise read_only_error(name)


def _submit(kernel: Any, space: Any, after: Sequence[Any], arguments: tuple[Any, ...]) -> Any:
    """Gives the event of the launch, or None if nothing is left to wait for."""
    check_not_recording("numba-dpex compiles this kernel", "write it with @tile.kernel, or launch it outside")
    if (
        not isinstance(kernel, SPIRVKernelDispatcher)
        or kernel.targetoptions["_compilation_mode"] != CompilationMode.KERNEL
    ):
        raise TypeError(f"kernel_fn is {kernel!r}; pass a function that is marked @dpex.kernel")
    if not isinstance(space, Range | NdRange | TileRange):
        raise TypeError(f"index_space is a {type(space).__name__}; pass a Range, an NdRange or a tile_range")
    if not isinstance(after, tuple | list) or not all(isinstance(x, dpctl.SyclEvent) for x in after):
        raise ValueError(f"dependent_events is {after!r}; pass a tuple of dpctl.SyclEvent")
    names = list(inspect.signature(kernel.py_func).parameters)
    if (items := len(names) - len(arguments)) not in (0, 1):
        raise TypeError(f"kernel {kernel.__name__} has the parameters {names}; pass a value for each but its item")
    if isinstance(space, TileRange):
        wait_for(*after)
        return launch_over_tiles(kernel, space, bool(items), arguments)
    if isinstance(space, Range) and any(isinstance(x, LocalAccessor) for x in arguments):
        raise TypeError("a kernel with a LocalAccessor needs work-groups; launch it over an NdRange")
    kinds = list(map(_type_of, names[items:], arguments))
    item = ItemType(space.ndim) if isinstance(space, Range) else NdItemType(space.global_range.ndim)
    compiled = _compiled(kernel, [item] * items + kinds)
    name, code = compiled.kernel_device_ir_module
    values = [
        adopt(x, "") if isinstance(kind, USMNdArray) and not isinstance(x, LocalAccessor) else x
        for x, kind in zip(arguments, kinds, strict=True)
    ]
    _refuse_writes(compiled, names[items:], values, kinds)
    if context := compiling.get():
        if context[0].target.suffix != "spv":
            raise TypeError(
                f"numba-dpex's kernels are SPIR-V, which {context[0].target.name} cannot run; use @tile.kernel"
            )
        context[1].extend({CompiledKernel(kernel.__name__, code)} - set(context[1]))
        return None
    if not (arrays := [x for x in values if isinstance(x, Tensor)]):
        raise TypeError(f"kernel {kernel.__name__} has no array to tell its device; pass at least one")
    device = arrays[0].device
    ranges, target = _ranges(space, values, device.queue.sycl_device), device.machine.target
    if not all(ranges[0]):
        return None
    options = f"{config.BUILD_KERNEL_OPTIONS} {target.options(code, far=True) * (not target.emulated)}"
    parameters = [y for pair in zip(values, kinds, strict=True) for y in _flattened(*pair)]
    if target.interpreted:
        wait_for(*after)
        machine_code = interpreted.kernel_for(code, name, target.interpreted, options, kernel.__name__)
        return interpreted.run_over_items(device.stream, machine_code, parameters, ranges)
    built, given = _built(device.queue, name, code, options), list(map(_for_dpctl, parameters))
    local = ranges[1] if ranges[1:] else None
    with device.stream.lock:
        return device.stream.submit(
            lambda earlier: device.queue.submit_async(built, given, ranges[0], local, [*earlier, *after]),
            [x.owner for x in arrays],
        )


def call_kernel(kernel_fn: Any, index_space: Any, *kernel_args: Any) -> None:
    """Runs a kernel over a `Range`, an `NdRange` or a `tile_range`, and waits for it."""
    if (event := _submit(kernel_fn, index_space, (), kernel_args)) is not None:
        wait_for(event)


def call_kernel_async(kernel_fn: Any, index_space: Any, dependent_events: Any, *kernel_args: Any) -> tuple[Any, Any]:
    """Queues a kernel after these events, and gives its own event twice. Over a `tile_range` it waits all the same."""
    event = _submit(kernel_fn, index_space, dependent_events, kernel_args) or dpctl.SyclEvent()
    return event, event
