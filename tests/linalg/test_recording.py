"""`record`, and the CPU's launches that go past SYCL."""

import gc
import threading

import numpy as np
import pytest
from support import assert_product, bf16, random, wide, xp

import xetile as xt
from xetile import epilogue as ep
from xetile import tile
from xetile.runtime.adoption import default_device


def chain(x, w):
    """Its logarithm is a function that only SYCL has, and its last product has workspaces."""
    y = xt.nn.rms_norm(xt.gemm(x, w, epilogue=[ep.gelu()]))
    y = xt.gemm(y, w, epilogue=[ep.apply(lambda x: np.log(x * x + 1))])
    return xt.gemm(xt.nn.softmax(y), w, tune={"global_kslicing_ratio": 2})


@pytest.mark.parametrize("target", ["cpu", pytest.param("pvc", marks=pytest.mark.slow)])
def test_a_replay_gives_the_bits_of_a_new_call(emulate, target):
    emulate(target)
    x, w = xt.asarray(random((40, 128), "f4")), xt.asarray(random((128, 128), "f4", 1))
    step = xt.record(lambda: chain(x, w))
    assert len(step) == 5
    for seed in 2, 3:
        gc.collect()
        x[...] = xp.asarray(random(x.shape, "f4", seed)) * 2
        expected = xt.asnumpy(chain(x, w))
        assert step() is step.result
        np.testing.assert_array_equal(xt.asnumpy(step.result), expected)


def test_recordings_nest_and_count_their_launches():
    x, one = xt.asarray(np.ones((64, 64), bf16)), xt.asarray(np.eye(64, dtype=bf16))
    total = xt.zeros((64, 64))
    inner = xt.record(lambda: xt.gemm(x, one, total, out=total))
    outer, before = xt.record(lambda: (inner(), inner())), default_device().launches
    outer()
    assert len(outer) == default_device().launches - before == 2 and (xt.asnumpy(total) == 5).all()


def test_what_cannot_be_replayed_is_refused():
    @tile.kernel
    def talkative(x):
        tile.print(x.rows)

    x = xt.zeros((4, 4))
    with pytest.raises(RuntimeError, match="talkative prints or checks, which xt.record cannot replay"):
        xt.record(lambda: talkative[1](x))
    with pytest.raises(TypeError, match="pass the call itself"):
        xt.record(x)
    assert len(xt.record(lambda: xt.gemm(x, x))) == 1


@pytest.mark.sycl
def test_a_brief_product_has_the_same_bits_through_sycl(monkeypatch):
    a, b = random((90, 300), "f4"), random((300, 70), "f4", 1)
    results = []
    for direct in "1", "0":
        monkeypatch.setenv("XETILE_DIRECT", direct)
        results.append(xt.asnumpy(xt.gemm(xt.asarray(a), xt.asarray(b), epilogue=[ep.gelu("none"), ep.tanh()])))
    np.testing.assert_array_equal(*results)


@pytest.mark.sycl
def test_a_brief_product_follows_the_queues_work():
    large, b = xt.asarray(np.ones((1500, 1500), "f4")), xt.asarray(np.ones((64, 64), "f4"))
    for count in range(1, 4):
        assert (xt.asnumpy(xt.gemm(((large @ large) * count)[:64, :64], b)) == 1500 * 64 * count).all()


@pytest.mark.sycl
def test_threads_share_the_crew():
    a, b, results = random((256, 64), "f4"), random((64, 256), "f4", 1), []
    x, y = xt.asarray(a), xt.asarray(b)
    threads = [
        threading.Thread(target=lambda z=z: results.extend(xt.gemm(*z) for _ in range(200)))
        for z in [(a, b), (x, y)] * 2
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(results) == 800 and len({xt.asnumpy(z).tobytes() for z in results}) == 1
    assert_product(xt.asnumpy(results[0]), wide(a), b)
