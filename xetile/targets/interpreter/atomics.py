"""Atomic operations, which the lanes of all running threads carry out one after another."""

import operator
from collections.abc import Callable

import numpy as np

from xetile.targets.interpreter.batch import Batch
from xetile.targets.interpreter.errors import KernelFaultError
from xetile.targets.interpreter.memory import gather, scatter
from xetile.targets.interpreter.threads import Array


def _swap_if(old: np.generic, expected: np.generic, new: np.generic) -> np.generic:
    return new if old == expected else old


# For each: NumPy's letter for the type of memory, the number of operands, and the new value from the old and those.
ATOMICS: dict[str, tuple[str, int, Callable[..., np.generic]]] = {
    "iinc": ("u", 0, lambda old: old + 1),
    "idec": ("u", 0, lambda old: old - 1),
    "load": ("u", 0, lambda old: old),
    "store": ("u", 1, lambda _, new: new),
    "iadd": ("u", 1, operator.add),
    "isub": ("u", 1, operator.sub),
    "smin": ("i", 1, min),
    "smax": ("i", 1, max),
    "umin": ("u", 1, min),
    "umax": ("u", 1, max),
    "icas": ("u", 2, _swap_if),
    "fadd": ("f", 1, operator.add),
    "fsub": ("f", 1, operator.sub),
    "fmin": ("f", 1, np.fmin),
    "fmax": ("f", 1, np.fmax),
    "fcas": ("f", 2, _swap_if),
    "and": ("u", 1, operator.and_),
    "or": ("u", 1, operator.or_),
    "xor": ("u", 1, operator.xor),
}


def apply(batch: Batch, name: str, threads: Array, addresses: Array, operands: Array, size: int) -> Array:
    """`operands` has a row of bytes for each access, and so has the result, which is what memory held before."""
    letter, _, update = ATOMICS[name]
    dtype = np.dtype(f"{letter}{size}")
    olds = np.empty((len(addresses), size), np.uint8)
    for space, chosen in batch.memory.parts(addresses, size, name != "load") if len(addresses) else ():
        places = space.places(threads[chosen], addresses[chosen])
        if space is batch.local:
            batch.races.read(threads[chosen], places, size, is_atomic=True)
        if space.unwritten is not None:
            if name != "store" and gather(space.unwritten, places, size).any():
                raise KernelFaultError(f"an atomic operation reads {space.name} that nothing wrote")
            scatter(space.unwritten, places, np.zeros_like(olds[chosen]))
        distinct, cells = np.unique(places, return_inverse=True)
        before = gather(space.data, distinct, size)
        values, found = list(before.view(dtype)[:, 0]), []
        for cell, *given in zip(cells.tolist(), *operands[chosen].view(dtype).T, strict=True):
            found.append(values[cell])
            values[cell] = update(values[cell], *given)
        olds[chosen] = np.array(found, dtype)[:, None].view(np.uint8)
        after = np.array(values, dtype)[:, None].view(np.uint8)
        if (after != before).any():
            scatter(space.data, distinct, after)
            batch.changes += 1
    return olds
