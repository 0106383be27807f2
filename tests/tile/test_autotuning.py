"""`@tile.autotune` and `xt.benchmark`."""

import json
import time

import numpy as np
import pytest
from support import Guarded, random

import xetile as xt
from xetile import tile
from xetile.core.adoption import adopt
from xetile.tuning import store


@pytest.fixture(autouse=True)
def home(monkeypatch, tmp_path):
    (tmp_path / "kernels").symlink_to(store.path().parent / "kernels")
    monkeypatch.setenv("XETILE_HOME", str(tmp_path))


@tile.kernel
def accumulate(x, total, rows: tile.Constant, waste, factor):
    row, y = tile.group_id() * rows, tile.zeros((rows, 16))
    for _ in range(waste):
        y = tile.sin(y + 1)
    x = tile.load(x, row, 0, (rows, 16)) * factor + (y > 2)
    tile.store(total, row, 0, tile.load(total, row, 0, (rows, 16)) + x)


def config(rows=1, waste=0, factor=1):
    return {"rows": rows, "waste": waste, "factor": factor}


def launch(kernel, rows=10):
    """Gives the number of launches."""
    x, grids = random((rows, 16), "f4"), []
    total = Guarded(x, "r")
    kernel[lambda given: grids.append(1) or tile.cdiv(rows, given["rows"])](xt.asarray(x), total.array)
    np.testing.assert_array_equal(total.read(), 2 * x)
    return len(grids)


def test_the_fastest_right_one_runs_once_and_is_remembered():
    configs = [config(waste=400_000), config(factor=2), config(rows=2000), config(rows=2, waste=10)]
    with pytest.warns(RuntimeWarning, match="leaves out") as caught:
        assert launch(kernel := tile.autotune(configs, key=["x"])(accumulate)) > 4
    assert kernel.config == configs[3]
    assert "its total differs" in str(caught[0].message) and len(caught) == 2
    assert (
        launch(kernel) == launch(again := tile.autotune(configs, "x")(accumulate)) == 1 and again.config == configs[3]
    )
    with pytest.warns(RuntimeWarning):
        assert launch(kernel, 12) > 4
    document = json.loads(store.path().read_text())
    assert (document["version"], document["devices"], len(*document["kernels"].values())) == (1, {}, 2)


def test_a_key_says_what_is_timed_again_and_a_new_configuration_is_checked():
    assert launch(kernel := tile.autotune([config()], key=[])(accumulate)) > 1
    assert launch(kernel, 12) == 1
    with pytest.warns(RuntimeWarning, match="differs"):
        launch(tile.autotune([config(), config(factor=3)], key=[])(accumulate))


def test_an_interrupt_leaves_the_arrays_as_they_were():
    def grid(given):
        if given["rows"] == 2:
            raise KeyboardInterrupt
        return 4

    x, total = xt.asarray(np.ones((4, 16), "f4")), xt.zeros((4, 16), "f4")
    with pytest.raises(KeyboardInterrupt):
        tile.autotune([config(), config(2)])(accumulate)[grid](x, total)
    assert not xt.asnumpy(total).any()


def test_inside_compiling_for_the_first_is_compiled():
    x = np.zeros((4, 16), "f4")
    with xt.compiling_for("sm_90") as kernels:
        tile.autotune([config(), config(2)])(accumulate)[1](x, x)
    assert len(kernels) == 1 and not store.path().exists()


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: tile.autotune([]), "configs is"),
        (lambda: tile.autotune([{"rows": 1}, {"waste": 1}]), "the same keys"),
        (lambda: tile.autotune([{"row": 1}])(accumulate), "configs names 'row'"),
        (lambda: tile.autotune([config()], key=["y"])(accumulate), "key names 'y'"),
        (lambda: tile.autotune([config()], tolerance=-1), "tolerance"),
        (lambda: tile.autotune([config()])(launch), "put @tile.kernel below"),
        (lambda: tile.autotune([config()])(accumulate)[1](1, 2, rows=3), "rows is set by"),
        (lambda: tile.autotune([config(0)])(accumulate)[1](*[xt.zeros(1, "f4")] * 2), "positive constants"),
        (lambda: xt.benchmark(3), "pass the call itself"),
        (lambda: xt.benchmark(print, 0), "seconds is 0"),
    ],
)
def test_refusals(call, words):
    with pytest.raises((TypeError, ValueError), match=words):
        call()


def test_a_damaged_entry_is_named():
    store.path().write_text('{"version": 1, "devices": {}, "kernels": {"a": {"b": {"c": "fast"}}}}')
    with pytest.raises(store.TuningFileError, match="'fast' is not a duration"):
        launch(tile.autotune([config()])(accumulate))


def test_a_benchmark_waits_for_a_kernel_that_returns_nothing():
    x, total = xt.zeros((1, 16), "f4"), xt.zeros((1, 16), "f4")
    short, long = (xt.benchmark(lambda n=n: accumulate[1](x, total, 1, n, 1), 0.05) for n in (4, 4_000_000))
    assert 0 < 5 * short < long


@pytest.mark.sycl
def test_a_benchmark_leaves_out_the_first_calls():
    naps = iter([0.3, 0.3, 0.01, 0.01, 0.01])
    assert 0.01 <= xt.benchmark(lambda: time.sleep(next(naps)), 0.001) < 0.3


def test_a_write_to_a_bare_address_is_made_once():
    @tile.autotune([{"amount": 1}, {"amount": 1}])
    @tile.kernel
    def count(table, amount):
        address = tile.item(tile.load(table, 0, 0, (1, 1)))
        tile.atomic("iadd", tile.Pointer.at_address(address, "i4") + 1, amount)

    counts = xt.zeros(2, "i4")
    with pytest.warns(RuntimeWarning, match="first configuration"):
        count[1](xt.asarray([adopt(counts, "counts").pointer], "i8"))
    assert xt.asnumpy(counts).tolist() == [0, 1]


def test_a_changed_helper_is_checked_afresh():
    def tuned(helper):
        @tile.autotune([config(waste=100_000), config(factor=2)])
        @tile.kernel
        def outer(x, total, rows: tile.Constant, waste, factor):
            inner(x, total, rows, waste, helper(factor))

        return outer

    inner = tile.function(accumulate.__wrapped__)
    launch(kernel := tuned(lambda factor: 1))
    assert kernel.config["factor"] == 2
    with pytest.warns(RuntimeWarning, match="its total differs"):
        launch(tuned(lambda factor: factor))
