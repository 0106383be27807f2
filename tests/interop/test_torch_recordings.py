"""Recordings of calls on PyTorch's tensors, whose memory may move, and which autograd may have saved."""

import pytest
from torch_support import close, network, normal, torch

import xetile as xt

pytestmark = pytest.mark.slow
MOVES = [
    lambda x: x.untyped_storage().resize_(1 << 20),
    lambda x: setattr(x, "data", x * 2),
    pytest.param(lambda x: x.share_memory_(), marks=pytest.mark.sycl),
]


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("which", ["operand", "result"])
def test_memory_that_moves_is_noticed(move, which):
    x = normal(64, 64)
    step = xt.record(lambda: xt.gemm(x, x.T))
    close(step(), x @ x.T, atol=1e-4, rtol=0)
    move(x if which == "operand" else step.result)
    with pytest.raises(RuntimeError, match="memory has moved.+record again"):
        step()


@pytest.mark.parametrize("given", [False, True])
def test_autograd_hears_of_a_replay(given):
    x, leaf = normal(8, 8), normal(8, 8, grad=True)
    step = xt.record(lambda: xt.gemm(x, x, out=torch.empty_like(x) if given else None))
    untouched, overwritten = (leaf * x).sum(), (leaf * step.result).sum()
    step()
    untouched.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        overwritten.backward()


@pytest.mark.parametrize("bits", [None, 4])
@pytest.mark.parametrize("grad", [False, True])
def test_a_layer_is_replayed_with_its_new_weights_or_refused(bits, grad):
    layer, x = xt.torch.optimize(network()[0], bits), normal(3, 200)
    with torch.set_grad_enabled(grad):
        step = xt.record(lambda: layer(x))
    before, negated = step().clone(), {name: -x for name, x in network()[0].state_dict().items()}
    layer.load_state_dict(negated)
    close(step(), -before)
    layer.load_state_dict(negated, assign=True)
    with pytest.raises(RuntimeError, match="a layer has got other parameters"):
        step()
