"""`compiling_for` compiles each call for any target, and launches nothing."""

import numpy as np
import pytest
from support import bf16

import xetile as xt
from xetile import nn

MAGIC = {"pvc": b"\x03\x02\x23\x07", "cpu": b"\x03\x02\x23\x07", "sm_90": b"// l"}


@pytest.mark.parametrize("target", MAGIC)
def test_each_call_is_compiled_once_and_not_launched(target):
    a, out = xt.asarray(np.ones((64, 64), bf16)), xt.asarray(np.zeros((64, 64), bf16))
    xt.gemm(a, a, out=xt.asarray(np.zeros((64, 64), bf16)))
    for _ in range(2):
        with xt.compiling_for(target) as kernels:
            xt.gemm(a, a, out=out), xt.gemm(a, a, out=out), nn.softmax(a)
        assert [(x.name, x.code[:4]) for x in kernels] == [("gemm", MAGIC[target]), ("finish", MAGIC[target])]
    assert not xt.asnumpy(out).any()
    assert (xt.asnumpy(xt.gemm(a, a, out=out)) == 64).all()


def test_weights_and_plans_made_outside_serve_inside():
    a = xt.asarray(np.ones((64, 64), bf16))
    weights, plan = xt.pack(a), xt.plan_gemm(a, a)
    with xt.compiling_for("sm_90") as kernels:
        assert xt.gemm(a, weights).shape == plan(a, a).shape == (64, 64)
    assert kernels and all(b"wgmma" in kernel.code for kernel in kernels)


def test_refusals():
    with pytest.raises(ValueError, match="target is 'sm_80'.*sm_90"), xt.compiling_for("sm_80"):
        pass
    with pytest.raises(RuntimeError, match="call it outside"), xt.compiling_for("pvc"):
        xt.autotune(*np.empty((2, 8, 8), "f4"))
