"""The blocks of one block-sparse execution: checked against their descriptors, and turned into addresses."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from xetile.core import Device, Tensor
from xetile.core.adoption import adopt
from xetile.core.calls import note_write
from xetile.tensor.plans.descriptors import BlockSparseTensorDescriptor, same_strides

_FEW = 8  # blocks whose bounds meet, up to which each pair is compared


class Blocks(NamedTuple):
    name: str
    arrays: list[Tensor]  # one for each block, or one for all
    addresses: np.ndarray[Any, Any]


def _check(where: str, given: tuple[Any, Any], wanted: tuple[Any, Any]) -> None:
    if given[0] != wanted[0]:
        raise ValueError(f"{where} has extents {given[0]}, but its sections have {wanted[0]}; pass such a block")
    if not same_strides(given[0], given[1], wanted[1]):
        raise ValueError(
            f"{where} has strides {given[1]}, but its descriptor has {wanted[1]}; "
            "give the descriptor order='C' or these strides"
        )


def _words(addresses: Iterable[int]) -> np.ndarray[Any, Any]:
    """An Intel GPU's addresses have their highest bit set."""
    return np.fromiter(addresses, np.uint64).view(np.int64)


def checked(name: str, x: Any, descriptor: BlockSparseTensorDescriptor, device: Device, written: bool) -> Blocks:
    """`x` is a list of blocks, or one array with the blocks along its first axis."""
    geometries, stacked = descriptor._geometries, not isinstance(x, list | tuple)
    arrays = [adopt(block, name if stacked else f"a block of {name}") for block in ([x] if stacked else x)]
    if (count := (arrays[0].shape or (-1,))[0] if stacked else len(arrays)) != len(geometries):
        raise ValueError(
            f"{name} has {max(count, 0)} blocks, but its descriptor lists {len(geometries)}; give each one"
        )
    for block, array in enumerate(arrays):
        if (dtype := array.dtype) != descriptor.dtype:
            raise TypeError(f"{name}[{block}] is {dtype}, but the plan is for {descriptor.dtype}; convert it")
        device.check_beside(array.device, f"{name}[{block}]", "context")
        if written and not array.writable:
            raise ValueError(f"{name}[{block}] is read-only; pass a writable array")
        if written:
            note_write(array)
        if not stacked and (array.shape, array.strides) != geometries[block]:
            _check(f"{name}[{block}]", (array.shape, array.strides), geometries[block])
    if not stacked:
        return Blocks(name, arrays, _words(array.pointer for array in arrays))
    for wanted in descriptor._distinct_geometries:
        _check(f"a block of {name}", (arrays[0].shape[1:], arrays[0].strides[1:]), wanted)
    if written and arrays[0].view(name).repeats:
        raise ValueError(f"the blocks of {name} share memory; pass a copy")
    step = arrays[0].strides[0] * arrays[0].itemsize
    return Blocks(name, arrays, _words([arrays[0].pointer]) + np.arange(count) * step)


class _Entry(NamedTuple):
    low: int  # of its bytes
    high: int
    name: str
    is_written: bool
    array: Tensor


def _clusters(entries: list[_Entry]) -> Iterator[list[_Entry]]:
    """Those whose bounds meet, as those of a dense matrix's blocks do."""
    cluster: list[_Entry] = []
    reach = 0
    for entry in sorted(entries, key=lambda entry: entry.low):
        if entry.low >= reach and cluster:
            yield cluster
            cluster = []
        cluster.append(entry)
        reach = max(reach, entry.high)
    yield cluster


def _runs(entry: _Entry, origin: int, number: int) -> np.ndarray[Any, Any]:
    """For each stretch of a block's memory, a row with its start and its end from `origin`, and `number`."""
    x = entry.array
    starts, length = np.array([entry.low - origin]), x.itemsize
    for step, extent in sorted(zip((abs(stride) * x.itemsize for stride in x.strides), x.shape, strict=True)):
        if step <= length:
            length += step * (extent - 1)
        else:
            starts = np.add.outer(np.arange(extent) * step, starts).ravel()
    return np.stack([starts, starts + length, np.full_like(starts, number)], 1)


def _suspects(cluster: list[_Entry]) -> Iterator[tuple[_Entry, _Entry]]:
    """Pairs of a written block and another. If any such pair overlaps, one of these does."""
    if len(cluster) <= _FEW:
        yield from (pair for pair in itertools.permutations(cluster, 2) if pair[0].is_written)
        return
    runs = np.concatenate([_runs(entry, cluster[0].low, number) for number, entry in enumerate(cluster)])
    starts, ends, numbers = runs[np.argsort(runs[:, 0])].T
    written = np.flatnonzero(np.array([entry.is_written for entry in cluster])[numbers])
    following = np.searchsorted(written, np.arange(len(starts)))  # of the written runs, the first from each run on
    for place in following - 1, following:
        others = written[np.clip(place, 0, len(written) - 1)]
        meet = (starts[others] < ends) & (starts < ends[others]) & (numbers[others] != numbers)
        yield from ((cluster[i], cluster[j]) for i, j in zip(numbers[others][meet], numbers[meet], strict=True))


def check_apart(out: Blocks, addend: Blocks, *inputs: Blocks) -> None:
    """No block of the result may meet another block, unless that is its own addend."""
    in_place = np.array_equal(addend.addresses, out.addresses)
    entries = [
        _Entry(*array.byte_bounds, f"{x.name}[{block}]", x.name == out.name, array)
        for x in (out, *inputs, *[addend] * (not in_place))
        for block, array in enumerate(x.arrays)
        if array.size
        and not (x is addend and len(x.arrays) == len(x.addresses) and x.addresses[block] == out.addresses[block])
    ]
    for cluster in _clusters(entries):
        if len(cluster) > 1 and any(entry.is_written for entry in cluster):
            for written, other in _suspects(cluster):
                if written.array.may_overlap(other.array):
                    raise ValueError(f"{written.name} overlaps {other.name}; keep the results apart")
