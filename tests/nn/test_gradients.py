"""The kernels that only PyTorch's gradients launch."""

import itertools

import numpy as np
import pytest
from nn_support import assert_close, on_device
from sample_kernels import clean_reports
from support import bf16, random, wide

import xetile as xt
from xetile import epilogue as ep
from xetile.nn import gradients


def check(dtype, sizes=(5, 0, 37, 1)):
    a, b, ends = random((50, 21), dtype), random((50, 35), dtype, 1), np.cumsum([0, *sizes])
    exact = np.stack([wide(a[start:end]).T @ wide(b[start:end]) for start, end in itertools.pairwise(ends)])
    assert_close(gradients.group_products(*on_device(a, b, np.int32(sizes))), exact)
    on_b, bias = on_device(b, b[0])
    assert_close(gradients.elementwise(on_b, ep.bias(bias), np.dtype(dtype)), wide(b) + wide(b[0]))


def test_sums_of_groups_and_single_steps():
    check("f4")


@pytest.mark.slow
@pytest.mark.parametrize("target", ["pvc", "dg2"])
def test_on_xe(emulate, target):
    emulate(target)
    check(bf16)


def train(x):
    gradients.group_products(x, x, np.empty(8, "i4"))
    gradients.elementwise(x, ep.gelu_backward(x), x.dtype)
    for symmetric in True, False:
        xt.quantize(x, 4, 32, symmetric, search=True)


@pytest.mark.slow
@pytest.mark.usefixtures("ocloc")
@pytest.mark.parametrize("target", ["pvc", "dg2"])
def test_on_xe_nothing_spills(target):
    assert clean_reports(target, lambda: train(np.empty((2048, 2048), bf16)))
