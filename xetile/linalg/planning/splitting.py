"""Planning a float32 or complex64 product from bfloat16 parts. `group/parts.py` has the kernels' side.

Launches before the product split the operands. If they meet an element that is not finite, or is very large or very
small, they raise a flag. The native product is launched too, and the flag decides which of the two does any work.
"""

from dataclasses import replace
from typing import Any

from xetile.base import dtypes
from xetile.core import COL_MAJOR, Backend, Buffer, Launch, Size, View, layout_of, round_up
from xetile.group.complex import Conjugated, Rotated
from xetile.group.parts import RUN, Splitting, clear
from xetile.group.quantising import Padded
from xetile.linalg import surfaces, traversal
from xetile.linalg.planning.repacking import Copy, copy_of
from xetile.linalg.problem import FLAG, NOTHING, Problem

# For each precision: the part of A and the part of B in each term. The smallest terms come first.
TERMS = {
    "split": ((2, 0), (1, 1), (0, 2), (1, 0), (0, 1), (0, 0)),
    "bf16x2": ((1, 0), (0, 1), (0, 0)),
    "bf16": ((0, 0),),
}
_LINE = 128  # bytes, to which the parts' rows are padded


def check(problem: Problem, tune: dict[str, Any]) -> None:
    views, depth = (problem.a, problem.b), tune.get("wg_tile_k", RUN)
    if {dtypes.real_part(problem.dtype), problem.acc} != {dtypes.float32} or problem.weights:
        kind = "has packed or quantised weights" if problem.weights else f"is {problem.dtype}, summed in {problem.acc}"
        raise ValueError(
            f"precision: {problem.precision!r} splits float32 and complex64 products, and this one {kind}; leave it out"
        )
    if problem.tf32 or problem.filtered or any(x.tf32 for x in views):
        raise ValueError(f"precision: {problem.precision!r} goes with neither tf32 nor the negative filter; drop one")
    if tune.get("dispatch_policy") == "stream_k":
        raise ValueError(f"tune: stream-K cannot share out a product of precision {problem.precision!r}; use k-slicing")
    if RUN % depth and depth % 64:
        raise ValueError(f"tune: wg_tile_k is {depth}; for a split product use a power of two, or a multiple of 64")


def _count(problem: Problem) -> int:
    return 1 + max(part for part, _ in TERMS[problem.precision])


def _sizes(problem: Problem) -> tuple[int, int, int]:
    """Of the real product. A complex one is made real as `group/complex.py` says, and split after that."""
    (m, n, k), twice = problem.sizes, 1 + problem.is_complex
    return m, twice * n, twice * k


def _copies(problem: Problem, target: Backend) -> list[Copy]:
    """An operand's parts lie in its own order, unless 2D block messages would rather have rows."""
    m, n, k = _sizes(problem)
    depth, copies = round_up(k, RUN) * _count(problem), []
    for x, shape in (problem.a, (m, depth)), (problem.b, (depth, n)):
        by_rows = target.block_2d or problem.is_complex or layout_of(x) != COL_MAJOR
        like = View(x.name, dtypes.bfloat16, x.shape, x.strides)
        copies.append(Copy(x, copy_of(like, shape, by_rows, _LINE).out))
    return copies


def narrowed(problem: Problem, target: Backend) -> Problem:
    """The product of the parts, for when the flag is down."""
    a, b = (copy.out for copy in _copies(problem, target))
    return replace(problem, a=a, b=b, terms=TERMS[problem.precision], precision="", flag=0, copyable=NOTHING)


def native(problem: Problem) -> Problem:
    """The product for when the flag is up."""
    return replace(problem, precision="", flag=1, copyable=NOTHING)


def _loader(problem: Problem, x: View, is_b: bool) -> Any:
    if not problem.is_complex:
        return surfaces.matrix(x)
    pairs = Conjugated(surfaces.pairs(x)) if x.conjugate else surfaces.pairs(x)
    return Rotated(pairs) if is_b else pairs


def launches(problem: Problem, target: Backend) -> list[tuple[Launch, View]]:
    """Those that lower the flag and split the operands, each with the memory that it fills."""
    flag: Any = Buffer(FLAG.name, FLAG.dtype)
    found, (m, n, k) = [(Launch(clear, (flag,), target, 1), FLAG)], _sizes(problem)
    for is_b, (copy, sides) in enumerate(zip(_copies(problem, target), ((m, k), (k, n)), strict=True)):
        is_turned = copy.out.strides[-1] > 1
        source, out = (x.mT if is_turned else x for x in copy)
        shape = [size if stride else 1 for size, stride in zip(out.shape, out.strides, strict=True)]
        axis = int(is_b == is_turned)
        shape[axis - 2] //= _count(problem)
        loader = Padded(_loader(problem, source, bool(is_b)), *map(Size, sides[::-1] if is_turned else sides))
        writer = Splitting(surfaces.matrix(out), _count(problem), axis, flag)
        found.append((traversal.copy_launch(loader, writer, tuple(shape), target, (8, 2 * target.width)), copy.room))
    return found
