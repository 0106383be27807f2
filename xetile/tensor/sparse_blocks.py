"""The blocks of one block-sparse execution: checked against their descriptors, and turned into addresses."""

import functools
from typing import Any, NamedTuple

import dpctl
import numpy as np

from xetile.runtime.array import unwrap
from xetile.runtime.data import Memory
from xetile.runtime.views import View, may_overlap
from xetile.tensor.descriptors import BlockSparseTensorDescriptor, same_strides


class Blocks(NamedTuple):
    name: str
    arrays: list[Memory]  # one for each block, or one for all
    addresses: np.ndarray[Any, Any]


@functools.lru_cache(maxsize=64)
def _geometries(descriptor: BlockSparseTensorDescriptor) -> list[tuple[tuple[int, ...], tuple[int, ...]]]:
    return [(descriptor.block_extents(block), strides) for block, strides in enumerate(descriptor.strides)]


def _check(where: str, given: tuple[Any, Any], wanted: tuple[Any, Any]) -> None:
    if given[0] != wanted[0]:
        raise ValueError(f"{where} has extents {given[0]}, but its sections have {wanted[0]}; pass such a block")
    if not same_strides(given[0], given[1], wanted[1]):
        raise ValueError(
            f"{where} has strides {given[1]}, but its descriptor has {wanted[1]}; "
            "give the descriptor order='C' or these strides"
        )


def checked(
    name: str, x: Any, descriptor: BlockSparseTensorDescriptor, queue: dpctl.SyclQueue, written: bool
) -> Blocks:
    """`x` is a list of blocks, or one array with the blocks along its first axis."""
    geometries, stacked = _geometries(descriptor), not isinstance(x, list | tuple)
    arrays = [unwrap(block, name if stacked else f"a block of {name}") for block in ([x] if stacked else x)]
    if (count := (arrays[0][0].shape or (-1,))[0] if stacked else len(arrays)) != len(geometries):
        raise ValueError(
            f"{name} has {max(count, 0)} blocks, but its descriptor lists {len(geometries)}; give each one"
        )
    for block, (array, dtype) in enumerate(arrays):
        if dtype != descriptor.dtype:
            raise TypeError(f"{name}[{block}] is {dtype}, but the plan is for {descriptor.dtype}; convert it")
        if array.sycl_queue is not queue and array.sycl_queue != queue:
            raise ValueError(f"{name}[{block}] is not on the plan's queue; move it with xt.asarray(x, sycl_queue=...)")
        if written and not array.flags.writable:
            raise ValueError(f"{name}[{block}] is read-only; pass a writable array")
        if not stacked and (array.shape, array.strides) != geometries[block]:
            _check(f"{name}[{block}]", (array.shape, array.strides), geometries[block])
    memory = [array for array, _ in arrays]
    if not stacked:
        return Blocks(name, memory, np.array([array._pointer for array in memory], np.int64))
    for wanted in set(geometries):
        _check(f"a block of {name}", (memory[0].shape[1:], memory[0].strides[1:]), wanted)
    if written and View.of(name, memory[0], descriptor.dtype).repeats:
        raise ValueError(f"the blocks of {name} share memory; pass a copy")
    return Blocks(name, memory, memory[0]._pointer + np.arange(count) * memory[0].strides[0] * memory[0].itemsize)


def check_apart(out: Blocks, addend: Blocks, *inputs: Blocks) -> None:
    """No block of the result may meet another block, unless that is its own addend."""
    in_place = np.array_equal(addend.addresses, out.addresses)
    entries = [
        (*array._byte_bounds, x.name, block, array)
        for x in (out, *inputs, *[addend] * (not in_place))
        for block, array in enumerate(x.arrays)
        if array.size
        and not (x is addend and len(x.arrays) == len(x.addresses) and x.addresses[block] == out.addresses[block])
    ]
    reaching: list[Any] = []
    for entry in sorted(entries, key=lambda entry: entry[:2]):
        reaching = [other for other in reaching if other[1] > entry[0]]
        for other in reaching:
            if out.name in (other[2], entry[2]) and may_overlap(other[4], entry[4]):
                raise ValueError(f"{other[2]}[{other[3]}] overlaps {entry[2]}[{entry[3]}]; keep the results apart")
        reaching.append(entry)
