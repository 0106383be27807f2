"""The functions that follow NumPy's, and the plans of `xetile.tensor`."""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

import xetile as xt
from xetile.cli.bench.operations.products import matmul
from xetile.cli.bench.work import Array, Formula, Host, Inputs, Judge, Sizes, Way, Work, alike, by_numpy, near, wide

_LARGEST_CHECK = 1e9  # Past so many multiplications, a contraction is checked at one index of its result's first mode.


def _terms(einsum: str) -> tuple[list[str], str]:
    inputs, result = einsum.split("->")
    return inputs.split(","), result


def einsum(new: Inputs, einsum: str, extents: Mapping[str, int]) -> Work:
    """PyTorch returns a permuted view where it can, so on a card both sides must give a row-major result."""
    terms, result = _terms(einsum)
    products = math.prod(extents.values())

    def check(*inputs: Host) -> Judge:
        mode = result[0] if result and products > _LARGEST_CHECK else ""
        cuts = [tuple(slice(-1 if x == mode else None, None) for x in term) for term in terms]
        exact = np.einsum(einsum, *(wide(x[cut]) for x, cut in zip(inputs, cuts, strict=True)), optimize=True)
        return near(exact, new.tolerance, (lambda x: x[-1:]) if mode else np.asarray)

    plain = Way(lambda xp, *x: xp.einsum(einsum, *x))
    peers = dict.fromkeys(("dpnp", "cupy", "pytblis"), plain)
    peers["numpy"] = Way(lambda xp, *x: xp.einsum(einsum, *x, optimize=products > 1e5))
    peers["torch"] = Way(lambda xp, *x: xp.einsum(einsum, *x).contiguous())
    ours = Way(lambda xp, *x: xp.einsum(einsum, *x, order="C"))
    inputs = [new(*(extents[mode] for mode in term)) for term in terms]
    is_product = len(terms) == 2 and set(extents) - set(result)
    return Work(inputs, ours, peers, check, products * (8 if new.dtype.kind == "c" else 2) if is_product else 0)


def _function(name: str, new: Inputs, shapes: Sequence[Sizes]) -> Work:
    """A function that has the same name in each library. Those that xetile lacks are for `patch_dpnp`."""
    function = operator.attrgetter(name)

    def formula(xp: Array, *arrays: Array) -> Array:
        return function(xp)(arrays) if name == "linalg.multi_dot" else function(xp)(*arrays)

    call = matmul if name == "matmul" else formula
    return Work([new(*shape) for shape in shapes], Way(call), alike(call), by_numpy(call, new.tolerance))


def sliced(new: Inputs, heads: int, shared: int, depth: int, keys: int) -> Work:
    """Several query heads share each head of a cache that is half full."""
    way = Way(matmul, lambda xp, q, cache: (q, cache[..., :keys]))
    dense = Way(matmul, lambda xp, q, cache: (q[:, :, 0], xp.permute(cache[:, 0, :, :keys], (0, 1, 2))), yardstick=True)
    inputs = new(shared, heads // shared, 1, depth), new(shared, 1, depth, 2 * keys)
    check = by_numpy(lambda xp, q, cache: q @ cache[..., :keys], new.tolerance)
    return Work(inputs, way, dict.fromkeys(alike(matmul), way) | {"xetile dense": dense}, check)


def permute(new: Inputs, shape: Sizes, axes: Sizes) -> Work:
    """Each contender writes to a given array."""

    def copy(xp: Array, x: Array, out: Array) -> Array:
        xp.copyto(out, x.transpose(axes))
        return out

    ours = Way(lambda xp, x, out: xp.permute(x, axes, out=out))
    peers = alike(copy, lambda xp, x, out: out.copy_(x.permute(axes)))
    check = by_numpy(lambda xp, x, _: x.transpose(axes), 0)
    return Work([new(*shape), new(*(shape[axis] for axis in axes))], ours, peers, check)


def _planned(kind: str, modes: Sequence[str], call: Formula, **options: str) -> Way:
    """A plan over the first arrays, which have these modes. `call` takes the plan and all the arrays."""

    def prepare(xp: Array, *arrays: Array) -> tuple[Array, ...]:
        described = (x for pair in zip(arrays, modes, strict=False) for x in pair)
        operation = getattr(xp.tensor.OperationDescriptor, kind)(*described, **options)
        return xp.tensor.Plan(xp.tensor.Context(arrays[0]), operation), *arrays

    return Way(lambda xp, *arguments: call(*arguments), prepare)


def planned_permute(new: Inputs, shape: Sizes, axes: Sizes) -> Work:
    modes = "abcdefgh"[: len(shape)]
    ours = _planned("permutation", [modes, "".join(modes[x] for x in axes)], lambda plan, a, b: plan.permute(1, a, b))
    return replace(permute(new, shape, axes), ours=ours)


def contract(new: Inputs, **contraction: Array) -> Work:
    terms, result = _terms(contraction["einsum"])
    work = einsum(new, **contraction)
    if len(terms) == 2:
        way = _planned("contraction", [*terms, result], lambda plan, a, b, d: plan.contract(1, a, b, 0, None, d))
    else:
        way = _planned(
            "contraction_trinary", [*terms, result], lambda plan, *x: plan.contract_trinary(1, *x[:3], 0, None, x[3])
        )
    shape = [contraction["extents"][mode] for mode in result]
    return replace(work, ours=way._replace(prepare=lambda xp, *x: way.prepare(xp, *x, xp.zeros(shape, like=x[0]))))


def binary(new: Inputs, side: int, transposed: bool = False) -> Work:
    def formula(xp: Array, a: Array, c: Array, _: Array) -> Array:
        return 2 * (xp.swapaxes(a, 1, 2) if transposed else a) + 3 * c

    modes = ["ikj" if transposed else "ijk", "ijk"]
    ours = _planned("elementwise_binary", modes, lambda plan, a, c, d: plan.elementwise_binary(2, a, 3, c, d))
    return Work([new(side, side, side)] * 3, ours, alike(formula, fusable=True), by_numpy(formula, new.tolerance, 3))


def trinary(new: Inputs, side: int) -> Work:
    """`relu(a) * b + c`, with `a` permuted and `b` broadcast."""

    def formula(xp: Array, a: Array, b: Array, c: Array, _: Array) -> Array:
        return xp.swapaxes(xp.clip(a, 0, None), 0, 1) * b + c

    def call(plan: Array, a: Array, b: Array, c: Array, d: Array) -> Array:
        return plan.elementwise_trinary(1, a, 1, b, 1, c, d)

    ours = _planned("elementwise_trinary", ["jik", "jk", "ijk"], call, op_a="relu", op_ab="mul")
    cube = new(side, side, side)
    return Work([cube, new(side, side), cube, cube], ours, alike(formula), by_numpy(formula, new.tolerance))


def reduce(new: Inputs, side: int, kept: str, op: str = "add") -> Work:
    axes = tuple(axis for axis, mode in enumerate("ijk") if mode not in kept)

    def formula(xp: Array, a: Array, _: Array) -> Array:
        return xp.sum(a, axes) if op == "add" else xp.amax(a, axes)

    ours = _planned("reduction", ["ijk", kept], lambda plan, a, d: plan.reduce(1, a, 0, None, d), op_reduce=op)
    inputs = new(side, side, side), new(*[side] * len(kept))
    return Work(inputs, ours, alike(formula), by_numpy(formula, new.tolerance))


def block_sparse(new: Inputs, count: int, side: int, lists: bool = False) -> Work:
    """A tenth of A's `count` × `count` blocks are stored. B and the result have all of theirs."""
    everywhere, size = list(np.ndindex(count, count)), count * side
    stored = np.random.default_rng(0).permutation(everywhere)[: math.ceil(count * count / 10)]

    def prepare(xp: Array, *stacks: Array) -> tuple[Array, ...]:
        sparse, whole = (
            xp.tensor.BlockSparseTensorDescriptor([[side] * count] * 2, blocks, new.dtype, order="C")
            for blocks in (stored, everywhere)
        )
        operation = xp.tensor.OperationDescriptor.block_sparse_contraction(sparse, "ik", whole, "kj", whole, "ij")
        plan = xp.tensor.Plan(xp.tensor.Context(stacks[0]), operation)
        return plan, stacks[2], *(map(list, stacks) if lists else stacks)

    def call(xp: Array, plan: Array, result: Array, a: Array, b: Array, d: Array) -> Array:
        plan.block_sparse_contract(1, a, b, 0, None, d)
        return result

    def check(a: Host, b: Host, _: Host) -> Judge:
        row, columns = stored[0, 0], b.reshape(count, count, side, side)
        exact = sum(wide(block) @ wide(columns[k]) for block, (i, k) in zip(a, stored, strict=True) if i == row)
        return near(np.asarray(exact), new.tolerance, lambda x: x[row * count : (row + 1) * count])

    dense = Way(matmul, lambda xp, _, b, d: (b.reshape(size, size), b.reshape(size, size)), yardstick=True)
    inputs = new(len(stored), side, side), *[new(count * count, side, side)] * 2
    return Work(inputs, Way(call, prepare), {"xetile dense": dense}, check, 2 * len(stored) * side**2 * size, False)


def _box(storing: bool, new: Inputs, rows: int, columns: int) -> Work:
    """A box is copied from, or to, the corner of a matrix that is twice as large."""

    def prepare(xp: Array, x: Array, box: Array) -> tuple[Array, ...]:
        from xetile.layout.tensor_map import from_array

        return from_array(x, (rows, columns)), box.reshape(-1).view("uint8"), x if storing else box

    def call(xp: Array, tiles: Array, box: Array, result: Array) -> Array:
        (xt.tensor.store_box if storing else xt.tensor.load_box)(tiles, (0, 0), box)
        return result

    def assign(xp: Array, x: Array, box: Array) -> Array:
        corner = x[:rows, :columns]
        (corner if storing else box)[...] = box if storing else corner
        return x if storing else box

    inputs = new(2 * rows, 2 * columns), new(rows, columns)
    return Work(inputs, Way(call, prepare), alike(assign), by_numpy(assign, 0), streams=False)


_PATCHED = "dot", "vdot", "vecdot", "inner", "matvec", "vecmat", "linalg.multi_dot"
OPERATIONS: dict[str, Callable[..., Work]] = {
    "einsum": einsum,
    "matmul": functools.partial(_function, "matmul"),
    "matmul.sliced": sliced,
    "tensordot": functools.partial(_function, "tensordot"),
    "permute": permute,
    **{f"patch_dpnp.{name}": functools.partial(_function, name) for name in _PATCHED},
    "tensor.permute": planned_permute,
    "tensor.contract": contract,
    "tensor.contract_trinary": contract,
    "tensor.elementwise_binary": binary,
    "tensor.elementwise_trinary": trinary,
    "tensor.reduce": reduce,
    "tensor.block_sparse_contract": block_sparse,
    "tensor.load_box": functools.partial(_box, False),
    "tensor.store_box": functools.partial(_box, True),
}
