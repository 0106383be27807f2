"""The autotuner, and how later calls use its file. Where a verdict depends on times, the clock is scripted."""

import itertools
import json
import os
import random as stdlib_random
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from support import Guarded, assert_product, bf16, check_gemm, random

import xetile as xt
from xetile.linalg.autotune import search, trials, tuner
from xetile.linalg.autotune.reference import Reference
from xetile.linalg.planning import kernels
from xetile.linalg.planning import schedule as planning
from xetile.tuning import TuningFileError, store
from xetile.tuning.config import KEYS
from xetile.tuning.keys import to_json

pytestmark = pytest.mark.filterwarnings("error:autotune dropped")

M, N, K = 33, 35, 67
THREE = [{"wg_tile_shape": (side, 32)} for side in (12, 18, 24)]
FOURTH = {"wg_tile_shape": (30, 32)}


@pytest.fixture(autouse=True)
def no_timings():
    """Empties the tuning file, but keeps the home folder for the sake of its compiled kernels."""
    store.path().unlink(missing_ok=True)
    yield
    store.path().unlink(missing_ok=True)


@pytest.fixture
def clock(monkeypatch):
    """A candidate takes `clock.cost(tune)` seconds. `clock.timed` lists the tune dict of every timed call."""
    clock = SimpleNamespace(cost=lambda tune: 0.01, timed=[], now=0.0)
    checked, seconds, tunes = search.Search._checked, trials.Trials.seconds, {}

    def check(self, candidate, *rest):
        launcher = checked(self, candidate, *rest)
        tunes[launcher] = candidate.tune
        return launcher

    def scripted(self, launcher, calls=1):
        if launcher not in tunes:  # the call whose answer is checked
            return seconds(self, launcher, calls)
        clock.timed.append(tunes[launcher])
        clock.now += calls * (cost := clock.cost(tunes[launcher]))
        return cost

    monkeypatch.setattr(search.Search, "_checked", check)
    monkeypatch.setattr(trials.Trials, "seconds", scripted)
    for module in tuner, search:
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def operands(m=M, n=N, k=K, dtype="f4"):
    return xt.asarray(random((m, k), dtype)), xt.asarray(random((k, n), dtype, 1))


def place(a, b, **options):
    schedule = xt.plan_gemm(a, b, **options)._schedule
    return schedule.machine.identity, planning.tuning_key(schedule.problem, schedule.machine)


def stored(a, b, **options):
    return store.timings(*place(a, b, **options))


def favour(**keys):
    return lambda tune: 0.005 if keys.items() <= tune.items() else 0.01


def test_later_calls_use_the_winner_unasked(clock):
    a, b = operands()
    xt.gemm(a, b)
    earlier, clock.cost = xt.plan_gemm(a, b), favour(wg_tile_shape=(18, 32))
    best = xt.autotune(a, b, candidates=THREE)
    assert best["wg_tile_shape"] == (18, 32) != earlier.tune["wg_tile_shape"]
    assert xt.plan_gemm(a, b).tune == xt.plan_gemm(a, b, c=xt.gemm(a, b), alpha=2).tune == best
    assert "from the tuning file" in str(xt.plan_gemm(a, b))
    assert_product(xt.asnumpy(xt.gemm(a, b)), *map(xt.asnumpy, (a, b)))


def test_a_plan_keeps_its_configuration(clock, monkeypatch):
    a, b = operands()
    plan, clock.cost = xt.plan_gemm(a, b), favour(wg_tile_shape=(18, 32))
    xt.autotune(a, b, candidates=THREE)
    launched, launch_of = [], kernels.launch_of
    monkeypatch.setattr(kernels, "launch_of", lambda *args: launched.append(args[1].tune()) or launch_of(*args))
    plan(a, b)
    assert launched[-1] == plan.tune


def test_a_new_process_times_only_the_new_candidate():
    xt.autotune(*operands(), candidates=THREE, budget=300)
    before = stored(*operands())
    script = f"""
import numpy as np, xetile as xt
from xetile.linalg.autotune import search
race = search.Search._race
search.Search._race = lambda *args: print("timed") or race(*args)
a, b = (xt.asarray(np.ones(shape, "f4")) for shape in {[(M, K), (K, N)]})
xt.autotune(a, b, candidates={[*THREE, FOURTH]}, budget=300)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["timed"]
    *old, new = stored(*operands())
    assert (old, len(old), new.tune["wg_tile_shape"]) == (before, 4, (30, 32))


@pytest.mark.sycl
def test_the_search_follows_the_best_and_every_candidate_is_right(clock):
    a, b = (xt.asarray(np.ones(shape, "f4")) for shape in [(M, K), (K, N)])
    depth = xt.plan_gemm(a, b).tune["wg_tile_k"]
    clock.cost = lambda tune: 0.01 * (1 + abs(tune["wg_tile_k"] - 4 * depth) / depth)
    assert xt.autotune(a, b, budget=1e6)["wg_tile_k"] == 4 * depth  # two steps away
    tunes = [timing.tune for timing in stored(a, b)]
    for key in "wg_tile_shape", "sg_tile_shape", "prefetch_distance", "group_swizzle_policy", "dispatch_policy":
        assert len({tune[key] for tune in tunes}) > 1, key
    for tune in tunes:
        assert (xt.asnumpy(xt.gemm(a, b, tune=tune)) == 67).all()
    clock.timed.clear()
    xt.autotune(a, b, budget=1e6)
    assert not clock.timed


@pytest.mark.parametrize("size", [2, 40])
def test_tuning_does_not_change_an_accumulating_product(clock, size):
    host = np.kron(np.eye(size // 2), [[1, 2], [3, 4]]).astype("f4")
    a, c, clock.cost = xt.asarray(host), xt.asarray(np.ones_like(host)), favour(global_kslicing_ratio=2)
    assert xt.autotune(a, a, c, out=c, candidates=[{"global_kslicing_ratio": 2}])["dispatch_policy"] == "kslicing"
    assert (xt.asnumpy(c) == 1).all()
    assert xt.plan_gemm(a, a, c, out=c).tune["global_kslicing_ratio"] == 2
    xt.gemm(a, a, c, out=c)
    assert xt.asnumpy(c)[:2, :2].tolist() == [[8, 11], [16, 23]]


@pytest.mark.parametrize(
    ("dtype", "layouts", "batch", "options"),
    [
        ("f4", "rsf", (2, 3), {}),
        (bf16, "CFC", (), {"tune": {"pre_processing": "mata_neg_filter"}}),
        ("u1", "CCC", (), {}),
        ("?", "CCC", (), {}),
        ("c8", "CCF", (), {}),
    ],
    ids=str,
)
def test_any_operands_are_tuned_and_left_alone(clock, dtype, layouts, batch, options):
    hosts = [random((*batch, *shape), dtype) for shape in [(M, K), (K, N), (M, N)]]
    if dtype == "f4":
        hosts[0][..., 0] = np.nan  # the caller's numbers take no part in the check
    a, b, out = map(Guarded, hosts, layouts)
    clock.cost = favour(wg_tile_shape=(12, 32))
    best = xt.autotune(a.array, b.array, out=out.array, candidates=THREE[:1], **options)
    assert best["wg_tile_shape"] == (12, 32)
    assert xt.plan_gemm(a.array, b.array, out=out.array, **options).tune == best
    assert [x.read().tobytes() for x in (a, b, out)] == [x.tobytes() for x in hosts]


def test_an_epilogues_output_is_left_alone(clock):
    (a, b), saved, clock.cost = operands(), xt.asarray(np.zeros((M, N), "f4")), favour(wg_tile_shape=(18, 32))
    best = xt.autotune(a, b, epilogue=[xt.epilogue.gelu(derivative=saved)], candidates=THREE)
    assert not xt.asnumpy(saved).any()
    assert (best["wg_tile_shape"], xt.plan_gemm(a, b).tune) == ((18, 32), best)


@pytest.mark.parametrize("fault", ["short", "idle", "raises"])
def test_a_wrong_candidate_is_dropped_for_good(clock, monkeypatch, fault):
    launch_of = kernels.launch_of

    def planted(problem, config, machine):
        if config.tune()["wg_tile_shape"] != (18, 32):
            return launch_of(problem, config, machine)
        if fault == "short":
            a, b = problem.a._replace(shape=(M, K - 1)), problem.b._replace(shape=(K - 1, N))
            return launch_of(replace(problem, a=a, b=b), config, machine)
        return replace(launch_of(problem, config, machine), kernel=lambda *_: None if fault == "idle" else 1 / 0)

    monkeypatch.setattr(kernels, "launch_of", planted)
    (a, b), clock.cost = operands(), favour(wg_tile_shape=(18, 32))
    with pytest.warns(RuntimeWarning, match=r"dropped .*\(18, 32\)"):
        assert xt.autotune(a, b, candidates=THREE)["wg_tile_shape"] != (18, 32)
    assert [timing.seconds is None for timing in stored(a, b)] == [False, False, True, False]
    xt.autotune(a, b, candidates=THREE)  # with no second warning


def test_no_right_candidate_is_an_error(monkeypatch):
    monkeypatch.setattr(Reference, "fault", lambda self, result: "planted")
    with pytest.warns(RuntimeWarning, match="planted"), pytest.raises(RuntimeError, match="no configuration"):
        xt.autotune(*operands(), candidates=THREE)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("ratio", "wins"), [(1.1, False), (0.7, True)])
def test_noise_does_not_choose(clock, seed, ratio, wins):
    """The speed halves for stretches of calls, and each call is off by up to a tenth."""
    a, b = operands()
    untuned, rng = xt.plan_gemm(a, b).tune, stdlib_random.Random(seed)
    drift = (factor for factor in itertools.cycle((2, 1)) for _ in range(rng.randrange(5, 30)))
    clock.cost = lambda tune: 0.01 * (1 if tune == untuned else ratio) * next(drift) * rng.uniform(0.9, 1.1)
    assert (xt.autotune(a, b, candidates=THREE) != untuned) == wins


def test_times_from_a_slow_day_compare_with_earlier_ones(clock):
    (a, b), clock.cost = operands(), favour(wg_tile_shape=(18, 32))
    xt.autotune(a, b, candidates=THREE)
    clock.cost = lambda tune: 0.02 if tune["wg_tile_shape"] == (30, 32) else 0.1
    assert xt.autotune(a, b, candidates=[FOURTH])["wg_tile_shape"] == (30, 32)


def test_the_budget_ends_the_search_and_the_next_run_goes_on(clock):
    (a, b), clock.cost = operands(), lambda tune: 1.0
    xt.autotune(a, b, candidates=THREE, budget=28)
    assert (clock.now <= 28, len(stored(a, b))) == (True, 3)
    xt.autotune(a, b, candidates=THREE, budget=28)
    assert len(stored(a, b)) == 4
    with pytest.warns(RuntimeWarning, match="budget of 3 s ended before"):
        xt.autotune(*operands(m=40), budget=3)


def test_an_interrupt_keeps_the_timings_so_far(clock):
    def cost(tune):
        if tune["wg_tile_shape"] == (24, 32):
            raise KeyboardInterrupt
        return 0.01

    clock.cost = cost
    with pytest.raises(KeyboardInterrupt):
        xt.autotune(*operands(), candidates=THREE)
    assert len(stored(*operands())) == 3


def test_explicit_keys_stay_fixed_and_get_a_winner_of_their_own(clock):
    a, b = operands()
    untuned, fixed = xt.plan_gemm(a, b).tune, {"wg_tile_k": 16}
    clock.cost = lambda tune: 0.01 if tune == untuned else 0.02 if tune["wg_tile_shape"] == (18, 32) else 0.03
    best = xt.autotune(a, b, tune=fixed, candidates=THREE)
    assert (best["wg_tile_k"], best["wg_tile_shape"]) == (16, (18, 32))
    assert (xt.plan_gemm(a, b, tune=fixed).tune, xt.plan_gemm(a, b).tune) == (best, untuned)


def test_a_loser_is_not_used_just_because_it_shares_a_key(clock):
    (a, b), clock.cost = operands(), lambda tune: 0.05 if tune["wg_tile_k"] == 16 else 0.01
    before = xt.plan_gemm(a, b, tune={"wg_tile_k": 16}).tune
    xt.autotune(a, b, candidates=[{"wg_tile_k": 16, "wg_tile_shape": (1, 8)}])
    assert xt.plan_gemm(a, b, tune={"wg_tile_k": 16}).tune == before


@pytest.mark.sycl
@pytest.mark.parametrize(
    ("entry", "tune"),
    [
        ({"wg_tile_k": 60000}, {}),
        ({"pre_processing": "mata_neg_filter", "data_type_a": "int8", "param_optimizer_type": "dummy"}, {}),
        ({"global_kslicing_ratio": 2}, {"dispatch_policy": "default"}),
        ({"dispatch_policy": "stream_k"}, {"local_kslicing_ratio": 2}),
        ({"wg_tile_k": 16, "wg_tile_shape": (12, 32)}, {"wg_tile_k": 32}),
    ],
    ids=str,
)
def test_a_stored_entry_never_spoils_a_call(entry, tune):
    a, b = operands()
    before = xt.plan_gemm(a, b, tune=tune).tune
    store.record(*place(a, b), [store.Timing(entry, 1e-9)])
    assert xt.plan_gemm(a, b, tune=tune).tune == before
    check_gemm(M, N, K, tune=tune)


def test_different_problems_have_different_keys():
    def key(m=M, n=N, k=K, dtype="f4", flip=False, **options):
        a, b = operands(m, n, k, dtype)
        a, b = (b.T, a.T) if flip else (a, b)
        problem, _, data = tuner.describe(a, b, None, 1, 1, (), None, None, None, options)
        machine = data.device.machine
        return planning.tuning_key(planning.schedule(problem, options, machine).problem, machine)

    keys = [
        *(key(), key(m=N, n=M), key(k=K + 1), key(flip=True), key(dtype=bf16), key(data_type_a="tf32")),
        *(key(data_type_acc="fp64"), key(data_type_c="fp16"), key(pre_processing="mata_neg_filter")),
        *(key(memory_layout_c="col_major"), key(dtype="c8"), key(dtype="c8", flip=True, memory_layout_c="col_major")),
    ]
    assert len(set(keys)) == len(keys)


@pytest.mark.parametrize(("text", "message"), [('{"version": 1, "dev', "damaged"), ('{"version": 2}', "version 2")])
def test_an_unusable_file_is_reported_before_any_timing(monkeypatch, text, message):
    monkeypatch.delattr(search, "Trials")
    store.path().write_text(text)
    with pytest.raises(TuningFileError, match=message):
        xt.autotune(*operands())
    with pytest.warns(RuntimeWarning, match=message):
        check_gemm(M, N, K)
    assert store.path().read_text() == text


def test_a_home_that_cannot_be_written_is_reported_before_any_timing(monkeypatch):
    monkeypatch.delattr(search, "Trials")
    monkeypatch.setenv("XETILE_HOME", f"{os.devnull}/home")
    with pytest.raises(TuningFileError, match="cannot be written"):
        xt.autotune(*operands())


@pytest.mark.sycl
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"budget": 0}, ValueError, "budget is 0"),
        ({"budget": float("nan")}, ValueError, "budget is nan"),
        ({"budget": "30"}, TypeError, "budget is a str"),
        ({"candidates": FOURTH}, TypeError, "pass a list"),
        ({"candidates": [FOURTH, {"wg_tile": 8}]}, ValueError, r"candidates\[1\].*did you mean"),
        ({"candidates": [{"wg_tile_k": 60000}]}, ValueError, r"candidates\[0\].*use at most"),
        ({"candidates": [{"wg_tile_k": 8}], "tune": {"wg_tile_k": 16}}, ValueError, "but tune sets 16"),
        ({"candidates": [{"data_type_a": "tf32"}]}, ValueError, "changes what is computed"),
        ({"tune": {"wg_tile_k": 60000}}, ValueError, "use at most"),
        ({"out": np.zeros((M, N))}, TypeError, "out is on the host"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        xt.autotune(*operands(), **options)
    assert not store.path().exists()


@pytest.mark.parametrize("sizes", [(0, N, K), (M, N, 0)])
def test_an_empty_product_is_not_timed(sizes):
    assert xt.autotune(*operands(*sizes)) == xt.plan_gemm(*operands(*sizes)).tune
    assert not store.path().exists()


def test_progress_and_the_readable_file(clock, capsys, terminal):
    terminal()
    best = xt.autotune(*operands(), candidates=THREE, progress=True, budget=float("inf"))
    assert "4 candidates" in capsys.readouterr().err
    ((entry,),) = (problems.values() for problems in json.loads(store.path().read_text())["devices"].values())
    assert entry["timings"][0] == {"tune": to_json(best), "seconds": 0.01}


@pytest.mark.parametrize("prepare", ["pack", "quantize"])
def test_prepared_weights_have_timings_of_their_own(clock, prepare):
    (a, b), clock.cost = operands(n=64, k=128), favour(wg_tile_shape=(18, 32))
    weights = getattr(xt, prepare)(b)
    assert xt.autotune(a, weights, candidates=THREE)["wg_tile_shape"] == (18, 32)
    assert xt.plan_gemm(a, weights).tune["wg_tile_shape"] == (18, 32) != xt.plan_gemm(a, b).tune["wg_tile_shape"]


@pytest.mark.sycl
def test_the_search_on_a_gpu_varies_its_keys_too(emulate, monkeypatch):
    def attempt(search, candidate):
        search._keep(candidate, 1.0)
        return True

    a, b = operands(512, 1024, 1024, bf16)
    monkeypatch.setattr(search.Search, "attempt", attempt)
    monkeypatch.setattr("xetile.core.Device.prepare", lambda *_: None)
    emulate("pvc")
    xt.autotune(a, b)
    for key in set(KEYS) - {"mma_engine"}:
        assert len({timing.tune[key] for timing in stored(a, b)}) > 1, key


@pytest.mark.parametrize(
    ("a", "b", "dtype", "right", "wrong"),
    [
        (np.int8(100), np.int8(3), "i1", 44, 127),
        (np.float32(100), np.float32(3), "i1", 127, 44),
        (np.float32(300), np.float32(300), "f2", np.inf, -np.inf),
        (np.complex64(1 + 2j), np.complex64(1j), "c8", -2 + 1j, -2 - 1j),
    ],
)
def test_the_reference_converts_as_gemm_does(a, b, dtype, right, wrong):
    reference = Reference(a.reshape(1, 1), b.reshape(1, 1))
    assert [reference.fault(np.full((1, 1), x, dtype)) is None for x in (right, wrong)] == [True, False]


@pytest.mark.slow
def test_an_emulated_gpu_has_timings_of_its_own(clock, emulate):
    a, b = operands(64, 64, 128, bf16)
    on_cpu, clock.cost = xt.plan_gemm(a, b).tune, favour(periodic_sync_interval=0)
    emulate("pvc")
    assert xt.autotune(a, b, candidates=[{"periodic_sync_interval": 0}]) == xt.plan_gemm(a, b).tune
    assert xt.plan_gemm(a, b).tune["periodic_sync_interval"] == 0
    emulate("cpu")
    assert xt.plan_gemm(a, b).tune == on_cpu
