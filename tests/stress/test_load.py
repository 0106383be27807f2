"""Threads, processes, unawaited chains, long runs and far offsets."""

import gc
import re

import dpctl
import dpnp
import numpy as np
import pytest
from processes import finish, run, start

import xetile as xt
from xetile.runtime.sycl import memory
from xetile.runtime.sycl.device import device_of


@pytest.mark.slow
def test_eight_threads_compile_and_multiply_at_once(tmp_path):
    script = """
        import threading
        from concurrent.futures import ThreadPoolExecutor
        dpnp.ones(2, dtype="f4") + 1  # dpnp deadlocks if threads race to its first element-wise call
        barrier = threading.Barrier(8)
        def work(number):
            rng, dtype = np.random.default_rng(number), ["f4", "f8", "i4", "c8"][number % 4]
            barrier.wait()
            for turn in range(40):
                size = 5 if turn % 2 else 70 + number + turn
                a, b = rng.integers(-3, 4, (2, size, size)).astype(dtype)
                tune = {"global_kslicing_ratio": 2} if dtype == "f4" and turn % 4 == 2 else None
                assert np.array_equal(xt.asnumpy(xt.gemm(xt.asarray(a), xt.asarray(b), tune=tune) + 1), a @ b + 1)
        with ThreadPoolExecutor(8) as pool:
            print(len(list(pool.map(work, range(8)))))
    """
    assert run(script, tmp_path, XETILE_HOME=tmp_path, OPENBLAS_NUM_THREADS=1) == "8"  # whose pool can hang


@pytest.mark.slow
def test_four_processes_on_one_cold_cache(tmp_path):
    script = "square(); square(70); print('xetile.targets.spirv.code' in sys.modules)"
    processes = [start(script, tmp_path, XETILE_HOME=tmp_path) for _ in range(4)]
    assert "True" in [finish(process) for process in processes]
    assert [entry.suffix for entry in (tmp_path / "kernels").iterdir()] == [".bin"] * 3  # with the crew's code
    assert run(script, tmp_path, XETILE_HOME=tmp_path) == "False"


@pytest.mark.parametrize("n", [6, 100, 400])
def test_unawaited_chain_with_dropped_temporaries(n):
    """It starts behind a slow product, and freed memory is soon filled with NaN."""
    rng = np.random.default_rng(0)
    host, order = rng.integers(-9, 9, (n, n)).astype("f4"), rng.permutation(n)
    x, shuffle = xt.asarray(host), xt.asarray(np.eye(n, dtype="f4")[order])
    xt.matmul(*[dpnp.ones((1500, 1500), dtype="f4")] * 2)
    for turn in range(100):
        x = xt.matmul(shuffle * 2, x + 1) / 2
        x = xt.matmul(shuffle, xt.matmul(shuffle, x))
        xt.gemm(shuffle, x, x, beta=0, out=x)
        x[0] = turn
        dpnp.full((n, n), np.nan, dtype="f4")
        host = (host + 1)[order][order][order][order]
        host[0] = turn
        if turn % 50 == 0:
            gc.collect()
    np.testing.assert_array_equal(x.asnumpy(), host)


def test_scratch_grows_under_work_in_flight():
    ones = dpnp.ones((900, 900), dtype="f4", sycl_queue=dpctl.SyclQueue())
    results = {n: xt.matmul(ones[:n, :n], ones[:n, :n]) for n in range(100, 901, 100)}
    for n, result in results.items():
        assert (result.asnumpy() == n).all()


@pytest.mark.slow
def test_100_000_calls_leave_memory_flat(tmp_path):
    script = """
        import resource
        small, large = dpnp.ones((16, 16), dtype="f4"), dpnp.ones((300, 300), dtype="f4")
        def resident_after(calls):
            for turn in range(calls // 4):
                xt.matmul(small, small)
                xt.gemm(small, small, small, alpha=turn + 2.0)
                xt.matmul(small, small[turn % 16], out=small[0].copy())
                xt.matmul(large[: turn % 3 + 1], large)
            small.sycl_queue.wait()
            return resident()
        def resident():
            with open("/proc/self/statm") as file:
                return int(file.read().split()[1]) * resource.getpagesize()
        before = resident_after(8_000)
        print(resident_after(100_000) - before)
    """
    assert int(run(script, tmp_path)) < 4 << 20  # 42 bytes a call


@pytest.mark.parametrize("n", [3, 70])
def test_offsets_beyond_2_to_the_31(n):
    """Only the pages that the views cover are ever touched."""
    base, pitch = dpnp.empty(2**32 + 2**20, dtype="i1").get_array(), 2**32 // (n - 1)
    a, b = np.random.default_rng(0).integers(-128, 128, (2, 2, n, n), "i1")

    def view(strides, offset):
        array = dpnp.tensor.usm_ndarray((2, n, n), "i1", strides, base, offset=offset)
        return dpnp.ndarray._create_from_usm_ndarray(array)

    far_rows, far_batch = view((n, pitch, 1), 0), view((-(2**31) - 7, n, 1), 2**32 + 2**16)
    far_rows[...], far_batch[...] = xt.asarray(a), xt.asarray(b)
    np.testing.assert_array_equal(xt.matmul(far_batch, far_rows).asnumpy(), b @ a)
    np.testing.assert_array_equal(xt.matmul(far_rows.mT, far_batch).asnumpy(), a.mT @ b)
    xt.matmul(far_rows, far_batch, out=(out := view((n, pitch, 1), 4 * n)))
    np.testing.assert_array_equal(out.copy().asnumpy(), a @ b)
    xt.matmul(xt.asarray(b), xt.asarray(a), out=out)
    np.testing.assert_array_equal(out.copy().asnumpy(), b @ a)


def test_scratch_is_bounded_at_8192_cubed():
    x = dpnp.empty((8192, 8192), dtype="f4")
    size = re.search(r"([\d,]+) bytes of scratch", str(xt.plan_gemm(x, x)))[1]
    assert 0 < int(size.replace(",", "")) <= 64 << 20


def test_scratch_is_reused(monkeypatch):
    monkeypatch.setenv("XETILE_DIRECT", "0")  # On an idle queue, so brief a product would not use the stream.
    x, out = dpnp.ones((2, 600, 600), dtype="f4", sycl_queue=dpctl.SyclQueue())
    xt.matmul(x, x, out)
    assert sum(block.nbytes for block in device_of(x.sycl_queue).stream.workspaces.values())
    monkeypatch.setattr(memory, "allocate", None)
    assert (xt.matmul(x, x + 1, out).asnumpy() == 1200).all()
