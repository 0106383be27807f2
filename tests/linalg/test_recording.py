"""`record`, and the CPU's launches that go past SYCL."""

import gc
import threading

import numpy as np
import pytest
from processes import run
from support import assert_product, bf16, random, wide, xp

import xetile as xt
from xetile import epilogue as ep
from xetile import tile
from xetile.runtime.devices import default_device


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


@pytest.mark.parametrize(
    "work",
    [
        lambda x: x.copy().__setitem__(..., x),
        lambda x: x[:2].__setitem__(..., x[2:]),
        lambda x: x.__setitem__(0, 1),
        lambda x: x[[1, 3]],
        lambda x: x.T.reshape(-1),
        lambda x: float(x[0, 0]),
        lambda x: xt.asarray(x.bits, usm_type="shared"),
        lambda x: xt.asarray(np.ones(3)),
        xt.asnumpy,
    ],
)
@pytest.mark.sycl
def test_work_that_is_no_launch_is_refused(work):
    x = xt.asarray(np.ones((4, 4)), bf16)
    with pytest.raises(RuntimeError, match="which xt.record cannot replay"):
        xt.record(lambda: work(x))


@pytest.mark.sycl
def test_views_conversions_and_arithmetic_are_replayed():
    x = xt.asarray(np.ones((4, 4)), bf16)
    step = xt.record(lambda: xt.asarray(x.reshape(2, 8)[1:].T * 2 + xt.zeros(1, bf16), "float16"))
    x[...] = 3
    assert (xt.asnumpy(step()) == 6).all()
    y = xt.asarray(np.ones(5))
    step = xt.record(lambda: xt.asarray(y, "float32"))
    y[...] = 2
    assert (xt.asnumpy(step()) == 2).all()


@pytest.mark.sycl
def test_a_resized_array_is_noticed():
    x = np.ones((64, 64), "f4")
    step = xt.record(lambda: xt.gemm(x, x))
    x.resize((2, 2), refcheck=False)
    with pytest.raises(RuntimeError, match="an array has been resized.+record again"):
        step()


@pytest.mark.slow
@pytest.mark.sycl
def test_a_thread_with_a_small_stack(tmp_path):
    script = """
        import threading
        def work(x):
            return xt.nn.softmax(xt.nn.attention(x, x, x))
        arrays = [make(np.ones((1, 2, 300, 128), "f4")) for make in (np.asarray, xt.asarray)]
        calls = [xt.record(lambda: work(x)) for x in arrays] + [lambda: work(arrays[0])]
        calls[-1]()
        threading.stack_size(128 << 10)
        for call in calls:
            thread = threading.Thread(target=lambda: print(np.allclose(xt.asnumpy(call()), 1 / 128)))
            thread.start()
            thread.join()
    """
    assert run(script, tmp_path).split() == ["True"] * 3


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
