"""When the planner splits a product of its own accord, and what it says."""

import numpy as np
import pytest
from support import Guarded, assert_product, random, wide

import xetile as xt
from xetile.cli.compile import schedule_for
from xetile.cli.type_names import TYPES
from xetile.core import Device
from xetile.core.device import devices
from xetile.linalg import engine_trial
from xetile.linalg.planning.splitting import choice
from xetile.runtime.devices import default_device


def verdict(a, b, **options):
    return next(line for line in str(xt.plan_gemm(a, b, **options)).splitlines() if line.startswith("splitting"))


@pytest.mark.parametrize(
    ("arch", "dtype", "sizes", "tune", "words"),
    [
        ("sm_90", "fp32", (2048, 2048, 2048), None, "6 products of bfloat16 parts, as the cost model expects"),
        ("sm_90", "fp32", (64, 4096, 4096), None, "none, as the cost model expects 0."),
        ("sm_90", "fp32", (4096, 4096, 8), None, "none, as the product is too small"),
        ("sm_90", "fp32", (2048, 2048, 2048), {"mma_engine": "fpu"}, "none, as the tune keys"),
        ("sm_90", "fp32", (2048, 2048, 2048), {"precision": "native"}, "none, as precision='native'"),
        ("sm_90", "fp64", (8192, 8192, 8192), None, "16 products of int8 residues, as the cost model expects"),
        ("sm_90", "fp64", (2048, 2048, 2048), None, "none, as the cost model expects"),
        ("pvc", "fp32", (4096, 4096, 4096), None, "none, as no trial"),
        ("bmg", "fp64", (4096, 4096, 4096), None, "none, as no trial"),
        ("mtl", "fp32", (4096, 4096, 4096), None, "none, as mtl has no matrix engine"),
    ],
    ids=str,
)
def test_the_reasons(arch, dtype, sizes, tune, words):
    assert words in schedule_for(arch, TYPES[dtype], *sizes, tune=tune).summary({})


@pytest.fixture
def tried(emulate, monkeypatch, tmp_path):
    """An emulated GPU that passes for a real one, on which the model expects a gain. It lists the trials made."""
    emulate("pvc")
    trials = []
    monkeypatch.setattr(Device, "has_real_times", True)
    monkeypatch.setattr(choice, "_LEAST", 0)
    monkeypatch.setattr(choice, "expected_gain", lambda *_: 2.0)
    monkeypatch.setattr(engine_trial.cache, "cached", _only_verdicts_in(tmp_path, engine_trial.cache.cached))
    monkeypatch.setattr(engine_trial, "inaccuracy", lambda _, dtype: trials.append(dtype) or "")
    monkeypatch.setattr(engine_trial, "gain", lambda *_: 2.0)
    forget()
    yield trials
    forget()


def _only_verdicts_in(home, cached):
    def call(key, *arguments):
        with pytest.MonkeyPatch.context() as patch:
            if key.startswith("the trial"):
                patch.setenv("XETILE_HOME", str(home))
            return cached(key, *arguments)

    return call


def forget():
    for device in devices:
        device.known.clear()


def operands():
    hosts = random((64, 64), "f4"), random((64, 64), "f4", 1)
    return hosts, [xt.asarray(x) for x in hosts]


@pytest.mark.sycl
def test_xe_splits_once_a_trial_has_confirmed_it_and_the_verdict_lasts(tried, monkeypatch):
    arrays = operands()[1]
    assert "6 products" in verdict(*arrays) and xt.pack(arrays[1]).nbytes > 2 * arrays[1].nbytes
    monkeypatch.setattr(engine_trial, "gain", lambda *_: 0.5)
    forget()
    assert "6 products" in verdict(*arrays) and tried == [np.float32]


@pytest.mark.sycl
@pytest.mark.parametrize(
    ("name", "finding", "words"), [("gain", 1.02, "1.02 times the native speed"), ("inaccuracy", "it errs", "it errs")]
)
def test_a_trial_that_finds_against_it(tried, monkeypatch, name, finding, words):
    monkeypatch.setattr(engine_trial, name, lambda *_: finding)
    arrays = operands()[1]
    assert "none, as" in verdict(*arrays) and words in verdict(*arrays)
    assert xt.pack(arrays[1]).nbytes == arrays[1].nbytes


def test_the_trial_measures_the_device(monkeypatch):
    monkeypatch.setattr(engine_trial, "_TIMED", 256)
    assert engine_trial.inaccuracy(default_device(), np.dtype("f4")) == ""
    assert 0 < engine_trial.gain(default_device(), np.dtype("f4")) < 100


@pytest.mark.slow
@pytest.mark.sycl
def test_without_memory_for_its_temporaries_a_product_goes_native(tried, monkeypatch):
    hosts, arrays = operands()
    out = xt.asarray(np.zeros((64, 64), "f4"))
    split, native = (xt.asnumpy(xt.gemm(*arrays, out=out, precision=x)).copy() for x in (None, "native"))
    assert (split != native).any()
    new = Device.new

    def grudging(self, view, space):
        if view.nbytes > 32 << 10:
            raise MemoryError
        return new(self, view, space)

    monkeypatch.setattr(Device, "new", grudging)
    xt.gemm(*arrays, out=out, precision="native", alpha=0)
    np.testing.assert_array_equal(xt.asnumpy(xt.gemm(*arrays, out=out, precision=None)), native)
    assert_product(native, *hosts)
    with pytest.raises(MemoryError):
        xt.gemm(*arrays, out=out, precision="split")


@pytest.fixture
def copying(monkeypatch):
    """Any target makes real copies, of however small a complex product."""
    monkeypatch.setattr(choice, "_LEAST_COPIED", 0)
    monkeypatch.setattr(choice, "_PAIRS", 100)
    kind = type(default_device().machine.target)
    monkeypatch.setattr(kind, "habits", kind.habits._replace(repacks=True))
    forget()
    yield
    forget()


@pytest.mark.parametrize(
    ("target", "dtype", "m", "layouts", "way"),
    [
        ("cpu", "c8", 5, "CCC", "real and imaginary parts"),
        ("cpu", "c16", 5, "CFC", "a real copy"),
        pytest.param("cpu", "c16", 3, "sCF", "real and imaginary parts", marks=pytest.mark.slow),
        pytest.param("cpu", "c8", 300, "CsF", "a real copy", marks=pytest.mark.slow),
        pytest.param("cpu", "c8", 70, "ssC", "real copies", marks=pytest.mark.slow),
        pytest.param("pvc", "c16", 70, "CFC", "a real copy", marks=pytest.mark.slow),
        pytest.param("dg2", "c8", 9, "FCC", "real and imaginary parts", marks=pytest.mark.slow),
    ],
)
def test_a_complex_product_on_a_gpu_copies_as_little_as_it_can(emulate, copying, target, dtype, m, layouts, way):
    emulate(target)
    hosts = random((m, 65), dtype), random((65, 67), dtype, 1), random((m, 67), dtype, 2)
    hosts[1][3, -1] = np.inf
    a, b, out = map(Guarded, hosts, layouts)
    assert way in str(xt.plan_gemm(a.array, b.array, out=out.array))
    xt.gemm(a.array, b.array, out.array, 1j, 2, out=out.array)
    got, exact = out.read(), 1j * wide(hosts[0]) @ wide(hosts[1][:, :-1]) + 2 * hosts[2][:, :-1]
    assert not np.isfinite(got[:, -1]).any()
    np.testing.assert_allclose(got[:, :-1], exact, atol=300 * np.finfo(dtype).eps)


@pytest.mark.parametrize("order", ["C", pytest.param("F", marks=pytest.mark.slow)])
@pytest.mark.parametrize("conjugates", [(True, False), (False, True), (True, True)], ids=str)
def test_real_copies_of_conjugates_and_of_gram_matrices(copying, order, conjugates):
    torch = pytest.importorskip("torch")
    place = "cpu" if default_device().machine.target.is_cpu else "cuda"
    big, small = (torch.from_numpy(random(shape, "c8")).to(place) for shape in ((2, 90, 70), (2, 90, 3)))
    big = big if order == "C" else big.mT.contiguous().mT
    for pair in (big, small), (small, big), (big[0], big[0]):
        a, b = (x.conj() if is_conjugated else x for x, is_conjugated in zip(pair, conjugates, strict=True))
        got = xt.gemm(a.mT, b).cpu().numpy()
        assert_product(got, *(x.resolve_conj().cpu().numpy() for x in (a.mT, b)))
    np.testing.assert_array_equal(got, got.T if all(conjugates) else got.conj().T)
