"""Copies through local memory, and contractions that make them. sm_90 does; off the card, a model of Xe stands in."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import bf16, epsilon, random, wide

import xetile as xt
from xetile.linalg import permuting
from xetile.targets.xe.backend import XeBackend


@pytest.fixture(autouse=True, scope="module")
def permuting_target(request):
    with pytest.MonkeyPatch.context() as patch:
        if not request.config.getoption("--card"):
            patch.setattr(XeBackend, "habits", XeBackend.habits._replace(permutes=True))
            patch.setenv("XETILE_EMULATE", "bmg")
        yield


@pytest.mark.parametrize(
    ("shape", "order", "dtype"),
    [
        ((67, 131), (1, 0), "u2"),
        ((5, 7, 9, 11, 6), (4, 3, 2, 1, 0), "u1"),
        ((3, 40, 5, 24), (2, 0, 1, 3), "u2"),
        ((2, 9001), (1, 0), "f8"),
        ((24, 5, 28, 7), (1, 3, 0, 2), "f4"),
        ((9, 33, 20), (2, 0, 1), "c16"),
    ],
)
def test_permutations_keep_every_element(shape, order, dtype):
    x = random(shape, dtype)
    spec = "abcde"[: len(shape)] + "->" + "".join("abcde"[axis] for axis in order)
    out = xt.asarray(np.zeros([2 + shape[axis] for axis in order], dtype))
    xt.einsum(spec, xt.asarray(x), out=out[(slice(1, -1),) * len(shape)])
    np.testing.assert_array_equal(xt.asnumpy(out), np.pad(x.transpose(order), 1))


def test_a_reversed_and_broadcast_source():
    x, out = random((90, 1, 70), "f4"), xt.asarray(np.zeros((70, 3, 90), "f4"))
    xt.einsum("abc->cba", xt.asarray(x)[::-1, :, ::-1], out=out[:, 1:2])
    np.testing.assert_array_equal(xt.asnumpy(out), np.pad(x[::-1, :, ::-1].T, ((0, 0), (1, 1), (0, 0))))


@settings(max_examples=100)
@given(
    st.lists(st.integers(2, 300), min_size=1, max_size=6).flatmap(
        lambda x: st.tuples(st.just(x), st.permutations(range(len(x))))
    )
)
def test_a_box_fits_its_work_group_and_its_array(case):
    shape, order = case
    box = permuting._box(shape, [order, range(len(shape))], 2, 4096)
    assert 2 <= np.prod(box) <= 4096 and all(1 <= x <= y for x, y in zip(box, shape, strict=True))


@pytest.mark.parametrize(
    ("spec", "extents"),
    [
        ("fbea,cedf->dcba", {"a": 17, "b": 16, "c": 18, "d": 15, "e": 6, "f": 8}),
        ("dac,bcd->ba", {"a": 40, "b": 24, "c": 41, "d": 48}),
        ("zaced,zeb->dzcba", {"z": 2, "a": 9, "b": 24, "c": 13, "d": 12, "e": 24}),
        ("abba,cad->dbc", {"a": 18, "b": 16, "c": 9, "d": 8}),
    ],
)
def test_rearranged_contractions(spec, extents):
    a, b = (random([extents[x] for x in term], bf16, at) for at, term in enumerate(spec.split("->")[0].split(",")))
    got = xt.einsum(spec, xt.asarray(a), xt.asarray(b), order="C")
    np.testing.assert_allclose(wide(xt.asnumpy(got)), np.einsum(spec, wide(a), wide(b), optimize=True), 2**-7, 1e-3)


@pytest.mark.slow
def test_a_plan_keeps_its_copies_in_its_workspace():
    shapes = (8, 16, 32, 16), (16, 16, 4, 16), (8, 32, 4, 16)
    hosts = [random(shape, bf16, seed) for seed, shape in enumerate(shapes)]
    a, b, c = map(xt.asarray, hosts)
    operation = xt.tensor.OperationDescriptor.contraction(a, "aebf", b, "dfce", c, "abcd")
    exact = np.einsum("aebf,dfce->abcd", *map(wide, hosts[:2])) + 2 * wide(hosts[2])
    for limit in None, 0:
        plan = xt.tensor.Plan(xt.tensor.Context(a), operation, workspace_limit=limit)
        assert (plan.required_workspace_size >= a.nbytes) == (limit is None)
        workspace = xt.zeros(max(plan.required_workspace_size, 1), "u1")
        got = plan.contract(1, a, b, 2, c, xt.zeros(shapes[2], bf16), workspace)
        np.testing.assert_allclose(wide(xt.asnumpy(got)), exact, rtol=2**-7, atol=1e-3)
        assert xt.asnumpy(workspace).any() == (limit is None)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["c8", "c16"])
def test_a_complex_plan_copies_its_conjugated_factor(dtype):
    shapes = (8, 16, 32, 16), (4, 16, 4, 16), (8, 32, 4, 4)
    hosts = [random(shape, dtype, seed) for seed, shape in enumerate(shapes)]
    a, b, c = map(xt.asarray, hosts)
    operation = xt.tensor.OperationDescriptor.contraction(a, "aebf", b, "dfce", c, "abcd", op_a="conj")
    plan = xt.tensor.Plan(xt.tensor.Context(a), operation)
    assert plan.required_workspace_size >= a.nbytes
    workspace = xt.asarray(np.full(plan.required_workspace_size + 4096, 255, "u1"))
    got = plan.contract(1j, a, b, 2, c, c, workspace[:-4096])
    exact = 1j * np.einsum("aebf,dfce->abcd", wide(hosts[0]).conj(), wide(hosts[1])) + 2 * wide(hosts[2])
    np.testing.assert_allclose(xt.asnumpy(got), exact, atol=2000 * epsilon(dtype))
    assert (xt.asnumpy(workspace[:-4096]) != 255).any() and (xt.asnumpy(workspace[-4096:]) == 255).all()
