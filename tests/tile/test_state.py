"""Python's state, changed while a run-time loop or branch is staged, gives Python's result or is refused."""

import abc
import array
import collections
import contextvars
import functools
import io
import itertools
import logging
import queue
import random
import sys
import threading
import types
from pathlib import Path

import numpy as np
import pytest

import xetile as xt
from xetile import group, tile

ROW, ROWS, STEPS = -1, {"row": -1}, [-1]
HERE = sys.modules[__name__]


def column():
    return xt.asarray([[1], [2], [4]], "f4")


def bump(items, key=0):
    items[key] += 1
    return int(items[key])


def by_global():
    global ROW
    ROW += 1
    return 0


def by_default(state=[0]):  # noqa: B006
    return bump(state)


def by_keyword(*, state=[0]):  # noqa: B006
    return bump(state)


def by_own_attribute():
    by_own_attribute.calls = getattr(by_own_attribute, "calls", 0) + 1
    return 0


class Base:
    _count = 0


class Derived(Base):
    def __call__(self):
        Base._count += 1
        return 0

    @property
    def row(self):
        return bump(ROWS, "row")

    @staticmethod
    def step():
        return max(bump(ROWS, "row") for _ in range(1))


def counted(function):
    calls = [0]
    return functools.wraps(function)(lambda: bump(calls))


def with_state(state, step):
    return lambda: step(state)


def silent_generator():
    for _ in range(9):
        yield 0


def started(iterator, steps=1):
    for _ in range(steps):
        next(iterator)
    return iterator


def cached_state():
    state = functools.cache(lambda: [0])
    state()
    return lambda: bump(state())


HELPERS = {
    "global": lambda: by_global,
    "globals()": lambda: lambda: bump(globals(), "ROW"),
    "module": lambda: with_state(HERE, lambda module: bump(module.ROWS, "row")),
    "default": lambda: by_default,
    "keyword default": lambda: by_keyword,
    "function's attribute": lambda: by_own_attribute,
    "private class attribute": Derived,
    "property": lambda: with_state(Derived(), lambda x: x.row),
    "static method": lambda: with_state(Derived, lambda x: x.step()),
    "decorator": lambda: counted(len),
    "partial": lambda: functools.partial(bump, key="row", items={"row": 0}),
    "bound built-in": lambda: [0, 1, 2].pop,
    "cache": cached_state,
    "far down": lambda: with_state([[i] for i in range(30_000)], lambda x: bump(x[-1])),
    "large array": lambda: with_state(np.zeros(50_000, int), lambda x: bump(x, 25_000)),
    "array of objects": lambda: with_state(np.array([{"row": 0}]), lambda x: bump(x[0], "row")),
    "device array": lambda: with_state(xt.zeros(1, "i4"), bump),
    "large device array": lambda: with_state(xt.zeros(5000, "i4")[::2], lambda x: bump(x, 1200)),
    "bfloat16 array": lambda: with_state(xt.zeros(5000, xt.bfloat16), lambda x: x.__setitem__(2500, 1) or 0),
    "buffer": lambda: with_state(array.array("i", [0]), bump),
    "UserDict": lambda: with_state(collections.UserDict({0: 0}), bump),
    "deque": lambda: with_state(collections.deque([0, 1, 2]), lambda x: x.rotate() or x[0]),
    "queue": lambda: with_state(queue.Queue(), lambda x: x.put(0) or x.qsize()),
    "namespace": lambda: with_state(types.SimpleNamespace(row=0), lambda x: bump(vars(x), "row")),
    "thread's own": lambda: with_state(threading.local(), lambda x: setattr(x, "row", 1) or 0),
    "context": lambda: with_state(contextvars.ContextVar("row"), lambda x: x.set(1) and 0),
    "map": lambda: map(int, "012").__next__,
    "enumerate": lambda: with_state(enumerate(itertools.repeat(0)), lambda x: next(x)[0]),
    "cycle": lambda: started(itertools.cycle([0, 1, 2]), 4).__next__,
    "silent generator": lambda: started(silent_generator()).__next__,
    "text": lambda: with_state(io.StringIO("012"), lambda x: int(x.read(1))),
    "random": lambda: lambda: random.randrange(3),
    "NumPy's random": lambda: lambda: np.random.randint(3),  # noqa: NPY002
    "NumPy's generator": lambda: with_state(np.random.default_rng(0), lambda x: int(x.integers(3))),
}


def in_a_for(x, helper):
    for _ in range(x.rows):
        helper()


def in_a_condition(x, helper):
    i = 0
    while i + helper() < x.rows:
        i += 1


def in_a_branch(x, helper):
    if x.rows > 5:
        helper()


def in_a_choice(x, helper):
    tile.store(x, x.rows > 5 and helper(), 0, tile.zeros((1, 1)))


def in_an_epilogue(x, helper):
    group.gemm(x, x.T, x, epilogue=lambda y, row, col: y + helper())


def through_the_kernels_closure(x, helper):
    def outer():
        return inner()

    def inner():
        return helper()

    for _ in range(x.rows):
        outer()


def dict_of_the_kernel(x, _):
    state, total = {"row": -1}, tile.zeros((1, 1))

    def following():
        state["row"] += 1
        return tile.load(x, state["row"], 0, (1, 1))

    for _ in range(x.rows):
        total += following()
    tile.store(x, 0, 0, total)


def global_of_the_kernel(x, _):
    def following():
        global ROW
        ROW += 1

    for _ in range(x.rows):
        following()


def nonlocal_of_the_kernel(x, _):
    row = 0

    def following():
        nonlocal row
        row += 1

    for _ in range(x.rows):
        following()


def function_of_a_branch(x, _):
    if x.rows > 5:

        def row():
            return 0
    else:

        def row():
            return 1

    tile.store(x, row(), 0, tile.zeros((1, 1)))


def list_of_either(x, _):
    rows = alias = [0]
    if x.rows > 5:
        rows = [1]
    rows[0] += 1
    tile.store(x, alias[0], 0, tile.zeros((1, 1)))


def assert_refused(function, helper, words="holds has changed"):
    x = column()
    with pytest.raises(tile.KernelError, match=f'(?s){words}.*test_state.py", line'):
        tile.kernel(function)[1](x, helper)
    assert xt.asnumpy(x).ravel().tolist() == [1, 2, 4]


@pytest.mark.parametrize("kind", HELPERS)
def test_state_of_any_kind(kind):
    assert_refused(in_a_for, HELPERS[kind]())


@pytest.mark.parametrize(("mode", "skipped"), [("rb", 0), ("r+", 0), ("r", 1)])
def test_a_files_position(tmp_path, mode, skipped):
    (path := tmp_path / "rows").write_text("0\n1\n2\n0\n" * 9)
    with path.open(mode) as file:
        assert_refused(in_a_for, with_state(started(file, skipped), lambda x: int(next(x))))


def test_a_loop_may_write_to_a_file_and_hold_one_that_it_does_not_read(tmp_path):
    with (tmp_path / "log").open("w") as log, open(__file__) as source:
        tile.kernel(in_a_for)[1](column(), lambda: print(source.name, file=log))
    assert __file__ in (tmp_path / "log").read_text()


@pytest.mark.parametrize(
    "function",
    [
        in_a_condition,
        in_a_branch,
        in_a_choice,
        in_an_epilogue,
        through_the_kernels_closure,
        dict_of_the_kernel,
        global_of_the_kernel,
    ],
)
def test_a_change_in_any_place(function):
    assert_refused(function, by_default)


def test_names_that_cannot_leave():
    assert_refused(nonlocal_of_the_kernel, len, "nonlocal")
    assert_refused(function_of_a_branch, len, "'row' is not defined")
    assert_refused(list_of_either, len, "`rows` may be another variable's list")


def test_code_that_depends_on_how_often_it_is_staged():
    def staged_twice(x, helper):
        row = helper() * 0
        for i in range(x.rows):
            row = row - i
        tile.store(x, row, 0, tile.full((1, 1), helper()))

    assert_refused(staged_twice, by_default, "runs more than once")


class Sized(abc.ABC):  # noqa: B024
    @functools.cached_property
    def shape(self):
        return [1, 1]


def test_what_a_loop_may_do(capsys):
    sized, path, one, seen = Sized(), Path("a") / "b", functools.cache(lambda: np.ones(1)), []

    @tile.kernel
    def total(x, out, start):
        seen.append(start)
        sums, left = tile.zeros((1, 1)), x.rows

        def row():
            scratch = {"row": STEPS[0]}
            logging.getLogger("test").debug("%s %s", str(path), isinstance(3, Sized))
            print(left, file=sys.stderr)
            return tile.load(x, scratch["row"], 0, sized.shape) * one()[0]

        while (left := left - 1) >= 0:
            STEPS[0] += 1
            sums += row()
        tile.store(out, 0, 0, sums + 10 * left + start)

    for start in 0, 0.5:
        total[1](column(), out := xt.zeros(1, "f4"), start)
        assert xt.asnumpy(out)[0] == 7 - 10 + start and STEPS == [-1]


def test_an_unrolled_loop_sees_what_a_helper_assigns():
    row = None

    def move(to):
        nonlocal row
        row = to

    @tile.kernel
    def total(x):
        sums = tile.zeros((1, 1))
        for i in range(3):
            move(i)
            sums += tile.load(x, row, 0, (1, 1))
        tile.store(x, 0, 0, sums)

    total[1](x := column())
    assert xt.asnumpy(x)[0, 0] == 7
