"""A mistake in a kernel is an exception at its line, before anything is built."""

import traceback

import numpy as np
import pytest
from sample_kernels import run

from xetile import tile
from xetile.base import dtypes
from xetile.core import Size

F32 = dtypes.float32


def shapes_differ(x, n):
    tile.zeros((2, 16), F32) + tile.zeros((3, 16), F32)


def bad_product(x, n):
    tile.mma(tile.zeros((2, 4), F32), tile.zeros((8, 16), F32), tile.zeros((2, 16), F32))


def shape_is_not_constant(x, n):
    tile.load(tile.Descriptor(x, n, n, n), 0, 0, (n, 16))


def illegal_hint(x, n):
    tile.load(tile.Descriptor(x, n, n, n), 0, 0, (1, 16), ("write_back", "cached"))


def wrong_atomic(x, n):
    tile.atomic("iadd", x, 1)


def too_much_local_memory(x, n):
    tile.local_memory(1 << 20, F32)


def branch_in_plain_function(x, n):
    return 1 if n > 0 else 2


@pytest.mark.parametrize(
    ("kernel", "error", "words"),
    [
        (shapes_differ, ValueError, "do not broadcast"),
        (bad_product, ValueError, "mma cannot add"),
        (shape_is_not_constant, TypeError, "positive constants"),
        (illegal_hint, ValueError, "not a legal load hint"),
        (wrong_atomic, TypeError, "works on int32, uint32"),
        (too_much_local_memory, ValueError, "local memory"),
        (branch_in_plain_function, TypeError, "tile.function"),
    ],
)
def test_the_error_passes_through_the_line_at_fault(kernel, error, words):
    with pytest.raises(error, match=words) as caught:
        run(kernel, np.zeros(16, "f4"), Size(4))
    lines = [frame.lineno for frame in traceback.extract_tb(caught.tb) if frame.name == kernel.__name__]
    assert lines == [kernel.__code__.co_firstlineno + 1]


@tile.function
def type_changes(x, n):
    for _ in range(n):
        n = n * 0.5


@tile.function
def leaves_early(x, n):
    if n > 0:
        return


@pytest.mark.parametrize(("kernel", "words"), [(type_changes, "float32 on one path"), (leaves_early, "cannot return")])
def test_control_flow_that_cannot_be_staged(kernel, words):
    with pytest.raises(SyntaxError, match=words) as caught:
        run(kernel, np.zeros(16, "f4"), Size(4))
    assert (caught.value.filename, caught.value.lineno) == (__file__, kernel.__wrapped__.__code__.co_firstlineno + 2)


def test_operations_need_a_kernel():
    with pytest.raises(RuntimeError, match="only inside a kernel"):
        tile.zeros((1, 16), F32)
