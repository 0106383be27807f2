"""Which of NVIDIA's drivers serve with which cuda-bindings. The driver here is a stand-in."""

import pytest

pytest.importorskip("cuda.bindings")

from xetile.runtime.cuda import cards


def machine(monkeypatch, driver, bindings):
    answers = {"cuDriverGetVersion": driver, "cuDeviceGetName": b"H100\0"}
    monkeypatch.setattr(cards, "call", lambda name, *_: answers.get(name, 1))
    monkeypatch.setattr(cards.driver, "CUDA_VERSION", bindings)
    card = cards.Card(0)
    card.arch = "sm_90"
    return card.machine


@pytest.mark.parametrize(("driver", "bindings"), [(12040, 12090), (13000, 12080), (13000, 13050)])
def test_a_driver_serves_the_bindings_of_its_major_release_and_of_earlier_ones(monkeypatch, driver, bindings):
    assert machine(monkeypatch, driver, bindings).target.name == "sm_90"


@pytest.mark.parametrize(
    ("driver", "bindings", "mend"),
    [
        (12040, 13050, "pip install 'cuda-bindings<13'"),
        (12090, 13000, "pip install 'cuda-bindings<13'"),
        (13020, 14000, "pip install 'cuda-bindings<14'"),
        (12020, 13050, "install one for CUDA 12.4 or later"),
    ],
)
def test_an_older_driver_is_refused_with_the_mend(monkeypatch, driver, bindings, mend):
    with pytest.raises(RuntimeError, match=mend):
        machine(monkeypatch, driver, bindings)
