"""Users' kernels as machine code: named barriers, mistakes, numba-dpex's kernels and random ones."""

import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from support import GPUS, assert_product, bf16, random

import xetile as xt
from xetile import tile
from xetile.cli.main import main

sys.path.append(str(Path(__file__).parents[3] / "tile"))
import test_random_kernels as kernels
from test_named_barriers import pipeline

pytestmark = pytest.mark.slow
needs_dpex = pytest.mark.skipif(sys.version_info >= (3, 12), reason="numba-dpex has no wheel")


@pytest.mark.parametrize("part", ["pvc", "bmg", "cri"])
def test_consumers_see_what_the_producer_stored(interpret, part):
    interpret(part)
    x, out = random((20, 32), "i1").astype("f4"), np.zeros((5, 32), "f4")
    pipeline[3](x, out)
    np.testing.assert_array_equal(out, np.outer([0, 1, 2, 3, 0], x.sum(0)))


@tile.kernel(sub_groups=2)
def careless(x, out, mistake: tile.Constant):
    buffer, me = tile.local_matrix((1, 16), "f4"), tile.sub_group_id()
    full = tile.named_barrier([0], [1])
    for row in range(x.rows):
        if me == 0 and mistake != "no producer":
            tile.store(buffer, 0, 0, tile.load(x, row, 0, (1, 16)))
        if me == 1 or mistake != "no producer":
            full.arrive_wait()
        if me == 1:
            tile.store(out, row, 0, tile.load(buffer, 0, 0, (1, 16)))


@tile.kernel
def strays(x, out):
    tile.store(out, 0, 0, tile.load(tile.Descriptor(x.base, None, None, 16), x.rows, 0, (1, 16)))


def test_mistakes_stop_the_launch(interpret):
    interpret("pvc")
    x, out = xt.asarray(random((4, 16), "f4")), xt.zeros((4, 16), "f4")
    with pytest.raises(RuntimeError, match="in the kernel careless, .*slm.*: a race in local memory"):
        careless[1](x, out, "the buffer is never given back")
    with pytest.raises(RuntimeError, match="in the kernel careless, .*sync.bar.*: a deadlock"):
        careless[1](x, out, "no producer")
    with pytest.raises(RuntimeError, match="in the kernel strays, .*load.*: an access is out of bounds"):
        strays[1](x, out)


@tile.kernel
def by_address(addresses, out):
    base = tile.Pointer.at_address(tile.item(tile.load(addresses, 0, 0, (1, 1))), "f4")
    tile.store(out, 0, 0, tile.load(tile.Descriptor(base, 1, 16, 16), 0, 0, (1, 16)))


def test_an_array_that_is_reached_by_its_address(interpret):
    interpret("dg2")
    x, out = xt.asarray(random((1, 16), "f4")), xt.zeros((1, 16), "f4")
    by_address[1](xt.asarray(np.array([[x.get_array()._pointer]])), out)
    np.testing.assert_array_equal(xt.asnumpy(out), xt.asnumpy(x))


def test_more_arguments_than_a_gpu_takes_are_refused(interpret):
    interpret("dg2")
    x = np.full((8, 8), 100, "f4")
    assert (xt.gemm(x, x, epilogue=[xt.epilogue.minimum(900.0 - step) for step in range(200)]) == 701).all()
    with pytest.raises(ValueError, match="an Intel GPU takes at most 2,048"):
        xt.gemm(x, x, epilogue=[xt.epilogue.minimum(900.0 - step) for step in range(260)])


def test_a_replay(interpret):
    launches, a = interpret("bmg"), random((24, 64), bf16)
    x, out = xt.asarray(np.zeros_like(a)), xt.zeros((24, 24), "f4")
    replay = xt.record(lambda: xt.gemm(x, x.T, out=out))
    x[...] = xt.asarray(a)
    before = len(launches)
    replay()
    assert len(launches) > before
    assert_product(xt.asnumpy(out), a, a.T)


def test_the_commands_check_but_time_nothing(interpret, capsys):
    interpret("dg2")
    assert main(["check", "--quick", "--dtypes", "uint64"]) == 0
    assert "machine code for dg2, interpreted" in capsys.readouterr().out
    assert (main(["bench", "--shapes", "8x8x8"]), main(["tune", "--calibrate"])) == (2, 2)


@needs_dpex
@pytest.mark.parametrize("part", ["pvc", "dg2"])
def test_tiles_in_numba_dpex(interpret, part):
    from examples.dpex_gemm import layer

    interpret(part)
    a, b, bias = (random(shape, "i1").astype("f2") / 64 for shape in ((40, 64), (64, 96), (1, 96)))
    got = layer(*map(xt.asarray, (a, b, bias)), xt.zeros((40, 96), "f4"))
    np.testing.assert_array_equal(xt.asnumpy(got), np.maximum(a.astype("f8") @ b.astype("f8") + bias, 0))


@needs_dpex
@pytest.mark.parametrize("part", ["bmg", "dg2"])
def test_numba_dpexs_own_kernels(interpret, part):
    from xetile import dpex

    @dpex.kernel
    def mirrored(item, x, shared, total):
        row, col = item.get_local_id(0), item.get_local_id(1)
        shared[row, col] = x[item.get_global_id(0), item.get_global_id(1)]
        dpex.kernel_api.group_barrier(item.get_group())
        x[item.get_global_id(0), item.get_global_id(1)] = shared[3 - row, 7 - col]
        dpex.kernel_api.AtomicRef(total, 0).fetch_add(shared[row, col])

    @dpex.kernel
    def numbered(item, x, step):
        i, j, k = item.get_id(0), item.get_id(1), item.get_id(2)
        x[i, j, k] = (i * 100 + j * 10 + k) // step

    launches, host = interpret(part), random((8, 24), "i2").astype("i4")
    x, total, shared = xt.asarray(host), xt.zeros(1, "i4"), dpex.kernel_api.LocalAccessor((4, 8), np.int32)
    cube, before = xt.zeros((2, 3, 12), "i4"), len(launches)
    dpex.call_kernel(mirrored, dpex.NdRange((8, 24), (4, 8)), x, shared, total)
    dpex.call_kernel(numbered, dpex.Range(2, 3, 6), cube[:, :, ::-2], 3)
    assert len(launches) == before + 2 and xt.asnumpy(total)[0] == host.sum()
    np.testing.assert_array_equal(xt.asnumpy(x), host.reshape(2, 4, 3, 8)[:, ::-1, :, ::-1].reshape(8, 24))
    np.testing.assert_array_equal(
        xt.asnumpy(cube)[:, :, ::-2], np.tensordot([100, 10, 1], np.indices((2, 3, 6)), 1) // 3
    )


def across_lanes(tiles):
    """What moves values between lanes, where the compiler has had faults."""
    column = st.integers(0, 7).map(lambda at: f"{at}:{at + 1}")
    return st.one_of(
        kernels.grown(tiles),
        kernels.formats("({}[:, {}] {} {})", tiles, column, st.sampled_from("*+^"), tiles),
        kernels.formats("({}[1:2, {}].astype('i8') * {})", tiles, column, tiles),
        kernels.formats("tile.cumsum({}.astype('i8'), {})", tiles, st.integers(0, 1)),
        kernels.formats("(tile.reduce({}, 'max', 1) - {})", tiles, tiles),
    )


def with_jumps(statements):
    condition = st.sampled_from(["j == n", "j > 1", "j == 1 or j == back + 5", "tile.item(p[0:1, 3:4]) > 0"])
    jump = kernels.formats("if {}:\n    {}", condition, st.sampled_from(["break", "continue"]))
    body = kernels.blocks(statements | jump)
    return kernels.nested(statements) | kernels.formats("for j in range(n + 2):\n    i = j\n    {}", body)


TILES = st.recursive(st.sampled_from("pq") | kernels.LOADS, across_lanes, max_leaves=4)
SIMPLE = kernels.SIMPLE | kernels.formats("{0} = {1}.astype({0}.dtype)", st.sampled_from("pq"), TILES)
BODIES = st.lists(st.recursive(SIMPLE, with_jumps, max_leaves=5), min_size=3, max_size=5)


@pytest.mark.parametrize("start", [0, *(pytest.param(x, marks=pytest.mark.sweep) for x in range(1, 8))])
@pytest.mark.parametrize("part", [*GPUS, pytest.param("cri", marks=pytest.mark.sweep)])
def test_random_kernels_agree_with_numpy(interpret, monkeypatch, tmp_path, part, start):
    interpret(part)
    monkeypatch.setattr(kernels.NUMPY, "cumsum", np.cumsum, raising=False)
    monkeypatch.setattr(kernels.NUMPY, "reduce", lambda x, _, axis: x.max(axis, keepdims=True), raising=False)

    @seed(f"{part} {start}")
    @settings(max_examples=8)
    @given(BODIES, st.tuples(*[st.sampled_from(kernels.TYPES)] * 2))
    def holds(body, types):
        body = [line.replace("'f8'", "'f4'") for line in body] if part == "dg2" else body
        kernels.check(tmp_path / "kernel.py", body, types)

    holds()
