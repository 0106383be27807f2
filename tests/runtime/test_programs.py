"""The table of programs. A call that differs from a known one in any one thing must get what a fresh plan gives."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import dpctl
import dpnp
import numpy as np
import pytest

import xetile as xt
from xetile import epilogue as ep
from xetile import tile
from xetile.core import public, table
from xetile.tuning import store

QUEUES = [dpctl.SyclQueue(), dpctl.SyclQueue(property="in_order")]


@tile.kernel
def shifted(x, out, by, factor, times: tile.Constant):
    tile.store(out, 0, 0, tile.load(x, by, 0, (8, 16)) * factor * times)


def run_kernel(x, y, out, number, flag):
    shifted[1](x, y, int(number), number, flag)
    return y


CALLS = {
    "gemm": lambda x, y, out, number, flag: xt.gemm(x, y, y, number, flag, out=out),
    "epilogue": lambda x, y, out, number, flag: xt.gemm(x, y, epilogue=[ep.scale(number), *[ep.relu()] * (flag == 1)]),
    "einsum": lambda x, y, out, number, flag: xt.einsum("ij,jk" if flag else "ij,kj", x, y, out=out),
    "softmax": lambda x, y, out, number, flag: xt.nn.softmax(x, flag, scale=number, out=out),
    "kernel": run_kernel,
}
CHOICES = {
    "place": [None, *QUEUES],
    "step": [1, 2, -1],
    "start": [0, 1, 16],
    "turned": [False, True],
    "dtype": ["f4", "i4"],
    "out": [None, "apart", "same", "shifted", "read-only"],
    "number": [2, 2.0, 1, 0, 0.5, -3, 4, True],
    "flag": [0, 1, True, 1.0],
}


def outcome(call, place, step, start, turned, dtype, out, number, flag):
    """What the call gives or raises, and all the memory that it could reach."""
    host = np.random.default_rng(0).integers(-3, 4, 3 * 1024).astype(dtype)
    memory = host if place is None else dpnp.asarray(host, sycl_queue=place)
    x = memory[start : start + 8 * 32].reshape(8, 32)[:, ::step][:, :8]
    y, apart = memory[1024:1088].reshape(8, 8), memory[2048:2112].reshape(8, 8)
    apart.flags["W"] = out != "read-only"
    given = {None: None, "same": y, "shifted": memory[1028:1092].reshape(8, 8)}.get(out, apart)
    try:
        result = call(x.T if turned else x, y, given, number, flag)
    except (TypeError, ValueError) as error:
        return type(error), str(error), xt.asnumpy(memory).tobytes()
    where = getattr(result, "sycl_queue", None), result is given, result.dtype
    return where, xt.asnumpy(result).tobytes(), xt.asnumpy(memory).tobytes()


def fresh(call, case):
    known = dict(table.programs)
    table.programs.clear()
    try:
        return outcome(call, **case)
    finally:
        table.programs.update(known)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("places", [[None], pytest.param([*QUEUES, None], marks=pytest.mark.slow)], ids=["host", "all"])
def test_one_change_at_a_time(name, places):
    rng, choices = random.Random(name), CHOICES | {"place": places}
    first = {key: values[0] for key, values in choices.items()}
    for base in first, first | {"out": "apart", "flag": 1}:
        changes = [(key, value) for key, values in choices.items() for value in values]
        for key, value in rng.sample(changes, len(changes)):
            outcome(CALLS[name], **base)
            case = base | {key: value}
            assert outcome(CALLS[name], **case) == fresh(CALLS[name], case), case


def test_a_repeat_is_not_planned_again_whatever_its_numbers(monkeypatch):
    x = np.arange(64, dtype="f4").reshape(8, 8)
    calls = [lambda n: xt.gemm(x, x, alpha=n), lambda n: xt.gemm(x, x, epilogue=ep.scale(n))]
    for call in calls:
        call(0.25)
    monkeypatch.setattr(public, "Planner", None)
    for call, number in itertools.product(calls, (0.5, -1.5)):
        np.testing.assert_array_equal(call(number), x @ x * number)


def test_the_tuning_file_takes_part(monkeypatch, tmp_path):
    x, plans, planner = np.ones((8, 8), "f4"), [], public.Planner
    xt.gemm(x, x)
    monkeypatch.setattr(public, "Planner", lambda *args: plans.append(args) or planner(*args))
    monkeypatch.setenv("XETILE_HOME", str(tmp_path))
    for count in 1, 2:
        store.record_kernel("a device", f"call {count}", {"a configuration": 1.0})
        xt.gemm(x, x)
        xt.gemm(x, x)
        assert len(plans) == count


def test_values_on_the_host_are_checked_in_each_call():
    x, tables, positions = np.ones((1, 1, 1, 2), "f4"), np.ones((8, 1), "f4"), np.array([[7]])
    xt.nn.rope(x, tables, tables, positions=positions)
    positions += 1
    with pytest.raises(ValueError, match="positions has 8"):
        xt.nn.rope(x, tables, tables, positions=positions)


def test_the_table_is_bounded_under_threads(monkeypatch):
    monkeypatch.setattr(table, "MOST_PROGRAMS", 5)
    x = np.arange(24 * 4, dtype="f4").reshape(24, 4)

    def work(seed):
        for rows in np.random.default_rng(seed).integers(2, 24, 150):
            np.testing.assert_array_equal(xt.gemm(x[:rows], x[:4], alpha=seed + 0.5), x[:rows] @ x[:4] * (seed + 0.5))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert len(table.programs) == 5


def test_a_program_needs_no_device_and_reuses_its_temporaries():
    x = np.empty((256, 256), xt.bfloat16)
    chain = "ab,bc,cd,de,ef,fg", *[x] * 6
    with xt.compiling_for("sm_90"):
        text = str(xt.einsum.program(*chain, optimize=["einsum_path", (0, 1), (0, 4), (0, 3), (0, 2), (0, 1)]))
    assert (text.count("launch gemm"), text.count("allocate temporary")) == (5, 2)
    assert text.endswith("return result 0 as bfloat16 (256, 256)")


def test_what_a_kernel_computes_while_it_is_compiled_is_no_part_of_its_program():
    @tile.kernel
    def fill(out):
        total = xt.gemm(np.ones((1, 3), "f4"), np.full((3, 1), 2, "f4"))
        tile.store(out, 0, 0, tile.full((1, 4), float(total[0, 0]), "f4"))

    out = np.zeros((1, 4), "f4")
    replay = xt.record(lambda: fill[1](out))
    assert len(replay) == 1 and (out == 6).all()
    fill[1](wide := np.zeros((1, 4), "f8"))
    assert (wide == 6).all()
