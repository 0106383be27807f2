"""Weights that become a plain array first, so that a product can take the faster ways of such arrays."""

from typing import Any

from xetile.base import dtypes
from xetile.core import Backend, Launch, View
from xetile.linalg import surfaces, traversal
from xetile.linalg.planning.repacking import MOST_COPIED
from xetile.linalg.planning.splitting.method import memory_of, own_batch
from xetile.linalg.problem import NOTHING, Problem

_FEWEST, _FEWEST_FLOATS = 33, 25  # rows that repay it, for integer levels and for 8-bit floats


def plain_view(b: View) -> View:
    return View.dense(f"{b.name}, unpacked", b.dtype, (*own_batch(b), *b.shape[-2:])).broadcast(b.shape)


def launch_of(problem: Problem, target: Backend) -> Launch:
    """It fills the `plain_view` of the problem's weights."""
    out, weights = plain_view(problem.b), problem.weights
    source: Any = weights and weights.loader(problem.b, out.dtype)
    return traversal.copy_launch(
        source, surfaces.matrix(out), own_batch(out) + out.shape[-2:], target, (8, target.width)
    )


def is_worth(problem: Problem, target: Backend) -> bool:
    """Only 16-bit products dequantise on their way from a copy engine. Others would have no stages to read."""
    is_wide = problem.weights is not None and problem.weights.bits and problem.a.dtype == dtypes.float32
    if not (is_wide and target.copies_boxes and problem.groups is None and problem.first is None):
        return False
    may_copy = problem.copyable != NOTHING and memory_of(plain_view(problem.b)).nbytes <= MOST_COPIED
    fewest = _FEWEST_FLOATS if problem.weights and problem.weights.floats in dtypes.FLOAT8 else _FEWEST
    return may_copy and min(problem.sizes) >= fewest and all(problem.batch)
