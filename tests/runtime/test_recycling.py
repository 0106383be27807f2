"""A result's memory serves the next result once, and only once, nothing can reach it."""

import dpctl
import dpctl.memory
import dpnp
import numpy as np
import pytest

import xetile as xt
from xetile.core import View
from xetile.runtime.sycl import memory, recycling
from xetile.runtime.sycl.device import device_of

pytestmark = pytest.mark.skipif(not dpctl.SyclDevice().is_cpu, reason="only the CPU's results are recycled")
SIZE = 1 << 18


def new(queue, size=SIZE, usm_type="device"):
    return (device := device_of(queue)).wrap(device.empty(View.dense("", np.dtype("f4"), (size,)), usm_type))


def address(x):
    return x.get_array()._pointer


def test_a_loop_of_products_takes_no_new_memory(monkeypatch):
    x = dpnp.ones((300, 300), dtype="f4", sycl_queue=dpctl.SyclQueue())
    calls, allocate = [], memory.allocate
    monkeypatch.setattr(memory, "allocate", lambda *block: calls.append(block) or allocate(*block))
    for scale in range(2, 22):
        assert (xt.gemm(x, x, alpha=scale).asnumpy() == 300 * scale).all()
    assert 1 <= len(calls) <= 4


@pytest.mark.parametrize(
    "hold",
    [
        lambda x: x,
        lambda x: x[5:9],
        lambda x: x.get_array().usm_data,
        lambda x: dpctl.memory.MemoryUSMShared(x.get_array().usm_data),
        lambda x: dpctl.memory.as_usm_memory(x),
        lambda x: x.__dlpack__(),
        lambda x: memoryview(x.get_array().usm_data),
        lambda x: x.to_device(dpctl.SyclQueue()),
    ],
)
def test_whatever_refers_to_a_block_keeps_it(hold):
    x = new(queue := dpctl.SyclQueue(), usm_type="shared")
    first, held = address(x), hold(x)
    del x
    assert address(other := new(queue, usm_type="shared")) != first
    del held
    assert address(new(queue, usm_type="shared")) == first != address(other)


@pytest.mark.parametrize("library", [dpnp, xt])
@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_kernel_in_flight_keeps_it(library, elsewhere):
    queue = dpctl.SyclQueue()
    reader = dpctl.SyclQueue() if elsewhere else queue
    for _ in range(2):  # the first call builds its kernel
        (x := new(queue, 1024**2, "shared").reshape(1024, 1024))[...] = 1
        queue.wait()
        result = library.matmul(*[x.to_device(reader) if elsewhere else x] * 2)
        del x
        np.asarray(new(queue, 1024**2, "shared").get_array().usm_data)[...] = 0
        assert (result.asnumpy() == 1024).all()


def test_a_block_keeps_its_queue_size_and_kind():
    queues = dpctl.SyclQueue(), dpctl.SyclQueue()
    for queue, size, kind in [(q, n, k) for q in queues for n in (SIZE, SIZE + 1) for k in ("device", "host")] * 2:
        x = new(queue, size, kind)
        assert (x.sycl_queue, x.get_array().usm_data.nbytes, x.usm_type) == (queue, 4 * size, kind)
        del x


@pytest.mark.parametrize(("size", "kept"), [(1 << 16, 32), (40 << 20, 3)])
def test_only_the_last_blocks_are_kept(size, kept):
    recycler = recycling.Recycler()
    for kind in range(40):
        recycler.take(kind, lambda: dpctl.memory.MemoryUSMDevice(size))
    assert [block.kind for block in recycler._blocks] == list(range(40 - kept, 40))
