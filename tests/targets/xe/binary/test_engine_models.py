"""Split products as machine code, on models of a matrix engine that round in different ways."""

import numpy as np
import pytest

from xetile.linalg import engine_trial
from xetile.runtime.devices import default_device
from xetile.targets.interpreter import dpas

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("ocloc")]


def cut(x):
    """To float32, towards zero."""
    near = x.astype("f4")
    return np.where(abs(near) > abs(x), np.nextafter(near, np.float32(0)), near)


def flushed(x):
    return np.where(abs(x) < 2.0**-126, 0, x).astype("f4")


def to_nearest(left, right, sums):
    return (left.astype("f8") @ right + sums).astype("f4")


def towards_zero(left, right, sums):
    return cut(left.astype("f8") @ right + sums)


def flushing(left, right, sums):
    return flushed(to_nearest(flushed(left), flushed(right), flushed(sums)))


def towards_zero_after_each_product(left, right, sums):
    for k in range(left.shape[-1]):
        sums = cut(left[:, :, k, None].astype("f8") * right[:, None, k] + sums)
    return sums


@pytest.mark.parametrize(
    ("model", "passes"),
    [(to_nearest, True), (towards_zero, True), (flushing, True), (towards_zero_after_each_product, False)],
)
def test_the_trial_tells_a_good_engine_from_a_bad_one(emulate, monkeypatch, model, passes):
    emulate("pvc:binary")
    monkeypatch.setattr(dpas, "float_sums", model)
    monkeypatch.setattr(engine_trial, "_SIDE", 16)
    monkeypatch.setattr(engine_trial, "_DEPTH", 512)
    finding = engine_trial.inaccuracy(default_device(), np.dtype("f4"))
    assert finding == "" if passes else "times the native error" in finding
