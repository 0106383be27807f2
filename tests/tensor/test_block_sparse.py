import itertools

import numpy as np
import pytest
from support import random, wide, xp

import xetile as xt
from xetile.core import Tensor
from xetile.tensor import BlockSparseTensorDescriptor as Sparse
from xetile.tensor import Context, Plan
from xetile.tensor import OperationDescriptor as Op

UNEVEN = {"m": [3, 41, 1], "n": [35, 2, 17], "k": [5, 1, 33], "i": [2, 3], "j": [4, 1], "b": [2, 1]}
EVEN = dict.fromkeys("mnk", (8, 8, 8))


class Blocks:
    def __init__(self, modes, sections, dtype="f4", order="C", seed=0, density=0.6):
        cuts, rng = [sections[mode] for mode in modes], np.random.default_rng(seed)
        places = [x for x in itertools.product(*(range(len(cut)) for cut in cuts)) if rng.random() < density]
        rng.shuffle(places)
        self.modes, self.descriptor = modes, Sparse(cuts, places, dtype, order=order)
        self.slices = [
            tuple(slice(sum(cut[:i]), sum(cut[: i + 1])) for cut, i in zip(cuts, x, strict=True)) for x in places
        ]
        values = random(self.descriptor.extents, dtype, seed)
        self.dense = np.zeros_like(wide(values))
        for where in self.slices:
            self.dense[where] = values[where]
        self.x = [xt.asarray(np.array(values[where], order=order)) for where in self.slices]

    def check(self, dense):
        for block, where in zip(self.x, self.slices, strict=True):
            np.testing.assert_allclose(xt.asnumpy(block), dense[where], 0, 1e-5 * abs(dense).max(), equal_nan=False)


def plan_of(*operands):
    return Plan(Context(), Op.block_sparse_contraction(*(y for x in operands for y in (x.descriptor, x.modes))))


def check(terms, dtype="f4", order="C", alpha=2):
    a, b, c = (Blocks(modes, UNEVEN, dtype, order, seed) for seed, modes in enumerate(terms.split(",")))
    d = Blocks(c.modes, UNEVEN, dtype, order, 2)
    plan_of(a, b, c).block_sparse_contract(alpha, a.x, b.x, 3, c.x, d.x)
    d.check(alpha * np.einsum(f"{a.modes},{b.modes}->{c.modes}", a.dense, b.dense) + 3 * c.dense)
    c.check(c.dense)


@pytest.mark.parametrize(
    ("terms", "dtype", "order", "alpha"),
    [
        ("mk,kn,mn", "f4", "C", 2),
        ("bmk,bkn,bmn", "f4", "C", 2),
        ("mk,kn,mn", "f8", "F", 2),
        ("imjk,kbjn,mnbi", "f4", "F", 2),
        ("mkb,nkb,mbn", "c8", "C", 1 - 2j),
    ],
)
def test_uneven_sections(terms, dtype, order, alpha):
    check(terms, dtype, order, alpha)


@pytest.mark.slow
def test_on_an_emulated_gpu(emulate):
    emulate("pvc")
    check("mk,kn,mn")


def test_a_long_row_times_a_diagonal_grows_with_its_blocks(monkeypatch):
    """The blocks are views of dense matrices, so the bounds of each meet those of all others."""
    count, compared = 300, []
    may_overlap = Tensor.may_overlap
    monkeypatch.setattr(Tensor, "may_overlap", lambda *pair: compared.append(1) or may_overlap(*pair))
    row = Sparse([[2], [2] * count], [(0, i) for i in range(count)], strides=[(4 * count, 1)] * count)
    diagonal = Sparse([[2] * count] * 2, [(i, i) for i in range(count)], order="C")
    plan = Plan(Context(), Op.block_sparse_contraction(row, "mk", diagonal, "kn", row, "mn"))
    host, b = random((2, 4 * count), "f4"), random((count, 2, 2), "f4", 1)
    dense = xt.asarray(host)
    a, d = ([dense[:, at : at + 2] for at in range(first, 4 * count, 4)] for first in (0, 2))
    plan.block_sparse_contract(1, a, xt.asarray(b), 0, None, d)
    exact = np.einsum("mik,ikn->min", wide(host).reshape(2, count, 4)[..., :2], b)
    np.testing.assert_allclose(xt.asnumpy(dense).reshape(2, count, 4)[..., 2:], exact, atol=1e-5)
    assert len(compared) < count
    for at in 1, 3, 6, 8:
        with pytest.raises(ValueError, match="overlaps"):
            plan.block_sparse_contract(1, a, xt.asarray(b), 0, None, [dense[:, at : at + 2], *d[1:]])


def test_stacked_blocks_in_place_take_one_launch(launches):
    a, b, c = (Blocks(modes, EVEN, seed=seed) for seed, modes in enumerate(["mk", "kn", "mn"]))
    c.x = xp.stack(c.x)
    plan_of(a, b, c).block_sparse_contract(2, xp.stack(a.x), b.x, 3, c.x, c.x)
    c.check(2 * a.dense @ b.dense + 3 * c.dense)
    assert launches() == 1


def test_no_stored_blocks_and_zero_scalars():
    full, none = Blocks("mk", EVEN), Blocks("kn", EVEN, density=0)
    b, c = Blocks("kn", EVEN), Blocks("mn", EVEN, seed=1)
    plan_of(full, none, c).block_sparse_contract(1, full.x, [], 3, c.x, c.x)
    c.check(3 * c.dense)
    assert plan_of(full, b, Blocks("mn", EVEN, density=0)).block_sparse_contract(1, full.x, b.x, 1, [], []) == []
    for block in c.x:
        block.fill(np.nan)
    plan_of(full, b, c).block_sparse_contract(1, full.x, b.x, 0, None, c.x)
    c.check(full.dense @ b.dense)


@pytest.mark.parametrize("limit", [None, 0])
def test_workspace(limit):
    a, b, c = (Blocks(modes, UNEVEN, seed=seed) for seed, modes in enumerate(["mk", "kn", "mn"]))
    plan = Plan(Context(), plan_of(a, b, c).operation, workspace_limit=limit)
    assert limit is None or plan.required_workspace_size == 0
    room = xp.full(plan.required_workspace_size + 64, 85, dtype="u1")
    plan.block_sparse_contract(2, a.x, b.x, 3, c.x, c.x, room[:-64])
    c.check(2 * a.dense @ b.dense + 3 * c.dense)
    assert (room[-64:] == 85).all()


def test_descriptors():
    x = Sparse([[3, 5], [4, 2]], [(1, 0), (0, 1)])
    assert (x.extents, x.block_extents(0), x.strides, x.nbytes) == ((8, 6), (5, 4), ((1, 5), (1, 3)), 104)
    for message, call in {
        "twice": lambda: Sparse([[3]], [(0,), (0,)]),
        "stay in them": lambda: Sparse([[3]], [(1,)]),
        "no section": lambda: Sparse([[]], []),
        "strides has": lambda: Sparse([[3]], [(0,)], strides=[]),
        "make them equal": lambda: Op.block_sparse_contraction(x, "ab", x, "bc", x, "ac"),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()


def test_a_wrong_execution_writes_nothing():
    a, b, c = (Blocks(modes, EVEN, density=1) for modes in ("mk", "kn", "mn"))
    plan, good = plan_of(a, b, c), {"alpha": 1, "a": a.x, "b": b.x, "beta": 1, "c": c.x, "d": c.x}
    for error, message, change in [
        (ValueError, "8 blocks", {"a": a.x[1:]}),
        (ValueError, "extents", {"a": [x[1:] for x in a.x]}),
        (ValueError, "strides", {"a": [x.T for x in a.x]}),
        (TypeError, "float64", {"b": [x.astype("f8") for x in b.x]}),
        (ValueError, "overlaps", {"a": c.x}),
        (ValueError, "overlaps", {"c": c.x[::-1]}),
        (ValueError, "overlaps", {"c": c.x[:1] * 9, "d": c.x[:1] * 9}),
    ]:
        with pytest.raises(error, match=message):
            plan.block_sparse_contract(**good | change)
    c.check(c.dense)


def test_blocks_larger_than_a_tile():
    sections = {"m": [401, 2], "n": [3, 530], "k": [700, 1]}
    a, b, c = (Blocks(modes, sections, seed=seed, density=1) for seed, modes in enumerate(["mk", "kn", "mn"]))
    plan_of(a, b, c).block_sparse_contract(2, a.x, b.x, 3, c.x, c.x)
    c.check(2 * a.dense @ b.dense + 3 * c.dense)
