"""An exception at any point of a call leaves later calls right."""

import gc
import itertools
import linecache
import sys

import dpctl
import numpy as np
import pytest
from processes import run

import xetile as xt
from xetile.runtime.sycl import device

PACKAGE = xt.__path__[0]


def interrupted(call, line):
    """Raises KeyboardInterrupt before the call's so-manyth line inside xetile. False if it has fewer."""
    lines = itertools.count()

    def trace(frame, event, _):
        # Python delivers no signal between the end of a `with` and the release of its lock, which count as that line.
        is_with = linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0).lstrip().startswith("with ")
        if event == "line" and not is_with and next(lines) == line:
            raise KeyboardInterrupt
        return trace if frame.f_code.co_filename.startswith(PACKAGE) else None

    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


@pytest.mark.parametrize("tune", [None, {"global_kslicing_ratio": 2}], ids=["repeat", "split"])
def test_the_next_product_is_exact(tune, monkeypatch):
    hosts = np.random.default_rng(0).integers(-3, 4, (4, 256, 1024)).astype("f4")
    queue = dpctl.SyclQueue()
    (a, b, c, d), expected = (xt.asarray(x, sycl_queue=queue) for x in hosts), hosts[2] @ hosts[3].T
    plan, b, d = xt.plan_gemm(a, b.T, tune=tune), b.T, d.T
    plan(a, b)
    for line in itertools.takewhile(lambda line: interrupted(lambda: plan(a, b), line), itertools.count()):
        np.testing.assert_array_equal(xt.asnumpy(plan(c, d)), expected, f"after line {line}")
    assert line > 50


@pytest.mark.slow
def test_dropped_queues_keep_little_memory(tmp_path):
    script = """
        import dpctl, gc, resource
        def product():
            x = dpnp.ones((1024, 1024), dtype="f4", sycl_queue=dpctl.SyclQueue())
            xt.gemm(x, x).sycl_queue.wait()
        def resident():
            return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()
        product()
        before = resident()
        sizes = [product() or resident() for _ in range(120)]
        print((min(sizes[100:]) - before) // 10**6)  # dpnp frees from a thread, which may lag
    """
    assert int(run(script, tmp_path)) < 200  # up to 128 MiB wait to be reused, and each queue would keep 10 MB


def test_a_queue_that_comes_back_still_works():
    x = np.ones((300, 300), "f4")
    weights = xt.pack(first := xt.asarray(x, sycl_queue=dpctl.SyclQueue()))
    for _ in range(40):
        xt.gemm(*[xt.asarray(x, sycl_queue=dpctl.SyclQueue())] * 2)
    gc.collect()
    assert len(device._devices) < 30
    assert (xt.asnumpy(xt.gemm(first, weights)) == 300).all()
