"""How modes become the axes of matrices, checked on the host by following the views' maps."""

import random

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from xetile.core import View
from xetile.linalg import traversal
from xetile.linalg.pointwise.modes import Labelled
from xetile.runtime.devices import default_device
from xetile.targets.xe.devices import GPUS
from xetile.tensor.kernels.contraction import Contraction

F8 = np.dtype("f8")


def places(view):
    index = list(np.indices(view.shape))
    return view.map.offset_at(index), view.map.valid_at(index)


def read(view, host):
    offsets, valid = places(view)
    return np.where(valid, host.ravel()[offsets * valid], 0)


def assert_stores(view, values, expected):
    offsets, valid = places(view)
    np.testing.assert_array_equal(np.sort(offsets[valid]), np.arange(expected.size))
    np.testing.assert_array_equal(values[valid], expected.ravel()[offsets[valid]])


def random_extents(rng, modes):
    extents = {mode: rng.choice([1, 2, 3, 5]) for mode in modes}
    return extents | {rng.choice(modes): rng.choice([4, 72, 96, 131, 200])}


@settings(max_examples=150)
@given(st.integers(0, 2**32), st.booleans())
def test_a_contraction_becomes_an_equal_product(seed, on_cpu):
    rng = random.Random(seed)
    extents = random_extents(rng, "abcdef")
    owners = {mode: rng.choice(["ab", "ao", "bo", "ao", "bo", "abo", "a"]) for mode in extents}
    terms = [[mode for mode in rng.sample("abcdef", 6) if name in owners[mode]] for name in "abo"]
    shapes = [tuple(extents[mode] for mode in term) for term in terms]
    a, b = (np.random.default_rng(seed).integers(-9, 9, shape) for shape in shapes[:2])
    labelled = (
        Labelled(View.dense(x, F8, shape), tuple(term)) for x, shape, term in zip("abo", shapes, terms, strict=True)
    )
    problem = Contraction(*labelled, (), F8).problem(default_device().machine.target if on_cpu else GPUS["pvc"])
    expected = np.einsum("{},{}->{}".format(*map("".join, terms)), a, b)
    assert_stores(problem.out, read(problem.a, a) @ read(problem.b, b), expected)


@settings(max_examples=100)
@given(st.integers(0, 2**32))
def test_a_permutation_visits_each_element_once(seed):
    rng = random.Random(seed)
    shape, order = (*random_extents(rng, "abcde").values(), 7), rng.sample(range(6), 6)
    host, source = np.arange(np.prod(shape)).reshape(shape), View.dense("x", F8, shape).take(order)
    out, source = traversal.arranged(View.dense("out", F8, source.shape), [source])
    assert_stores(out, read(source, host), host.transpose(order))
