"""In-order queues, barriers, several queues at once, and other libraries that wait while they hold the GIL."""

import time
import weakref

import dpctl
import dpnp
import numpy as np
import pytest
from processes import run

import xetile as xt

IN_ORDER = """
    import ctypes, dpctl, faulthandler
    faulthandler.dump_traceback_later(200, exit=True)
    queue = dpctl.SyclQueue(property="in_order")
    large = dpnp.ones((2048, 2048), dtype="f4", sycl_queue=queue)
    thin = dpnp.ones((8, 4096), dtype="f4", sycl_queue=queue)
    def wait_with_the_gil():
        ctypes.PyDLL(dpctl._sycl_queue.__file__).DPCTLQueue_Wait(ctypes.c_void_p(queue.addressof_ref()))
"""


@pytest.mark.slow
def test_nothing_on_an_in_order_queue_needs_the_gil(tmp_path):
    script = """
    sliced = xt.plan_gemm(thin, thin.T, tune={"global_kslicing_ratio": 4})
    first, second = xt.gemm(large, large), sliced(thin, thin.T)
    assert (xt.asnumpy(first) == 2048).all() and (xt.asnumpy(second) == 4096).all()

    xt.gemm(large, large)
    wait_with_the_gil()

    third = xt.gemm(large, large) + 1  # dpnp keeps our result alive in its own way
    wait_with_the_gil()
    assert (xt.asnumpy(third) == 2049).all()
    """
    run(IN_ORDER + script, tmp_path)


@pytest.mark.slow
def test_threads_on_the_hosts_arrays_and_on_several_queues(tmp_path):
    script = """
        import dpctl, faulthandler, time
        from concurrent.futures import ThreadPoolExecutor
        faulthandler.dump_traceback_later(200, exit=True)
        queues = [None, dpctl.SyclQueue(), dpctl.SyclQueue(property="in_order")]
        def work(number, seconds=12):
            operands = [np.ones((n, n), "f4") for n in (8, 33, 200, 500)]
            if number >= 4:
                operands = [xt.asarray(x, sycl_queue=queues[number % 3]) for x in operands]
            end = time.monotonic() + seconds
            while True:
                for x in operands:
                    assert xt.asnumpy(xt.gemm(x, x))[-1, -1] == len(x)
                if time.monotonic() > end:
                    return
        for number in range(3, 7):
            work(number, 0)
        with ThreadPoolExecutor(12) as pool:
            print(len(list(pool.map(work, range(12)))))
    """
    assert run(script, tmp_path) == "12"


@pytest.mark.parametrize("replayed", [False, True])
def test_a_brief_product_stays_behind_a_barrier(replayed):
    queue, side = dpctl.SyclQueue(), 64
    whole = dpnp.zeros((1 << 18, side), dtype="f4", sycl_queue=queue)
    x, eye = whole[-side:], dpnp.eye(side, dtype="f4", sycl_queue=queue)
    product = xt.record(lambda: xt.gemm(x, eye)) if replayed else lambda: xt.gemm(x, eye)
    for value in range(1, 5):
        host = np.full(whole.shape, value, "f4")
        queue.wait()
        queue.submit_barrier([queue.memcpy_async(whole.get_array().usm_data, host, host.nbytes)])
        assert (xt.asnumpy(product()) == value).all()


def test_a_launchs_arrays_are_let_go_with_no_further_call():
    class Owner:
        pass

    queue = dpctl.SyclQueue(property="in_order")
    x = dpnp.ones((300, 300), dtype="f4", sycl_queue=queue)
    owner = Owner()
    owner.array, owner.__sycl_usm_array_interface__ = x, x.__sycl_usm_array_interface__
    borrowed = dpnp.tensor.usm_ndarray(x.shape, x.dtype, buffer=dpctl.memory.as_usm_memory(owner))
    result, watched = xt.gemm(borrowed, x), weakref.ref(owner)
    del owner, borrowed
    deadline = time.monotonic() + 60
    while watched() is not None and time.monotonic() < deadline:
        time.sleep(0.01)
    assert watched() is None and (xt.asnumpy(result) == 300).all()


def test_a_timing_blocks_since_the_cpu_runtime_leaves_a_core_idle_while_we_poll(monkeypatch):
    x = dpnp.ones((300, 300), dtype="f4")
    monkeypatch.setattr("xetile.runtime.sycl.stream.poll", lambda _: pytest.fail("it polled"))
    assert xt.benchmark(lambda: xt.nn.softmax(x), seconds=0.01) > 0
