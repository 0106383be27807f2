"""The tile language that xetile's kernels are written in. Private: its names may change between releases.

A kernel is written for one sub-group. Scalars are uniform across its lanes, and tiles are opaque.
"""

from xetile.tile.context import target
from xetile.tile.kernel import Launch
from xetile.tile.memory import Descriptor, Pointer, gather, load, local_memory, prefetch, scatter, store
from xetile.tile.operations import (
    concatenate_columns,
    concatenate_rows,
    erf,
    exchange_columns,
    exp,
    fold,
    from_vnni,
    indices,
    interleave_rows,
    log,
    maximum,
    minimum,
    mma,
    multiply_add,
    per_word,
    power,
    rint,
    row_sum,
    sqrt,
    tanh,
    to_tf32,
    to_vnni,
    where,
)
from xetile.tile.staging import at_least_once, function
from xetile.tile.sync import atomic, barrier, barrier_arrive, barrier_wait, fence, group_id, sub_group_id
from xetile.tile.values import Index, Scalar, Shape, Tile, full, scalar, zeros
