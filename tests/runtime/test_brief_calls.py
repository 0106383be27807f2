"""Brief calls on the SYCL CPU device run on the calling thread, and give the bits that a SYCL launch gives."""

import dpctl
import numpy as np
import pytest
from support import random

import xetile as xt
from xetile import nn, tile
from xetile.runtime.sycl.stream import Stream

pytestmark = pytest.mark.skipif(not dpctl.SyclDevice().is_cpu, reason="only the CPU runs kernels on the caller")
CALLS = {
    "softmax": nn.softmax,
    "softmax_backward": lambda x: nn.softmax_backward(x, x),
    "layer_norm": lambda x: nn.layer_norm(x, x[0], x[1]),
    "rms_norm": lambda x: nn.rms_norm(x, x[0]),
    "reduce_rows": nn.reduce_rows,
    "permute": xt.permute,
    "dot": lambda x: xt.einsum("ij,ij->", x, x),
    "squares": lambda x: xt.einsum("ij,ij->ij", x, x),
}


@pytest.fixture
def submissions(monkeypatch):
    noted, submit = [], Stream.submit
    monkeypatch.setattr(Stream, "submit", lambda *args: noted.append(args) or submit(*args))
    return noted


@pytest.mark.parametrize("name", CALLS)
def test_both_ways_give_the_same_bits(name, submissions, monkeypatch):
    x = xt.asarray(random((40, 1000), "f4"))
    x.sycl_queue.wait()
    at_once = xt.asnumpy(CALLS[name](x))
    assert not submissions
    monkeypatch.setenv("XETILE_DIRECT", "0")
    assert xt.asnumpy(CALLS[name](x)).tobytes() == at_once.tobytes()
    assert submissions


def doubled(x):
    tile.store(x, 0, 0, tile.load(x, 0, 0, (1, 16)) * 2)


@pytest.mark.parametrize(("streams", "width", "queued"), [(False, 16, 1), (True, 16, 0), (True, 1 << 25, 1)])
def test_a_users_kernel_is_queued_unless_it_streams_over_small_arrays(streams, width, queued, submissions):
    x = xt.asarray(np.ones((1, width), "i1"))
    x.sycl_queue.wait()
    tile.kernel(streams=streams)(doubled)[1](x)
    assert len(submissions) == queued
    assert xt.asnumpy(x[0, :16]).tolist() == [2] * 16


def test_streams_is_a_flag():
    with pytest.raises(TypeError, match="streams"):
        tile.kernel(streams="no")(doubled)
