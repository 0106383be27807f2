"""A kernel means what Python and NumPy mean, or is refused."""

import itertools
import operator

import numpy as np
import pytest

import xetile as xt
from xetile import epilogue as ep
from xetile import tile


@tile.kernel
def binary(x, y, out, fn):
    tile.store(out, 0, 0, tile.full((1, 8), fn(tile.load(x, 0, 0, (1, 8)), tile.load(y, 0, 0, (1, 8)))))


def computed(fn, x, y=0, dtype="i8"):
    out = xt.asarray(np.zeros(len(x), dtype))
    binary[1](xt.asarray(x), xt.asarray(np.broadcast_to(y, len(x)).copy()), out, fn)
    return xt.asnumpy(out).tolist()


U8, U64 = np.uint8([0, 100, 255]), np.uint64([0, 2**63, 2**64 - 1])


@pytest.mark.parametrize(
    ("fn", "x", "y", "expected"),
    [
        (lambda u, _: (u > -1) & (u < 256), U8, 0, [1, 1, 1]),
        (operator.gt, U8, np.int8(-1), [1, 1, 1]),
        (lambda u, _: tile.minimum(u, 300), U8, 0, [0, 100, 255]),
        (lambda u, i: tile.where(u > 0, u, i), U8, np.int8(-1), [-1, 100, 255]),
        (lambda u, i: (u > i) & (i < u) & (u != i) & (u > -1) & (u < 2**64) & ~(u <= i), U64, -1, [1, 1, 1]),
        (lambda u, _: u >= 2**63, U64, 0, [0, 1, 1]),
        (lambda i, _: i & 0xFFFFFFFF, np.int32([-1]), 0, [2**32 - 1]),
        (lambda i, _: i // -128, np.int8([-128, 127]), 0, [1, -1]),
        (lambda i, j: i // j + i % j, np.int32([7, -(2**31), 7]), np.int32([0, -1, -2]), [0, -(2**31), -5]),
        (lambda i, j: (i << j) + (i >> j), np.int32([1, -8, 5]), np.int32([32, 40, -1]), [0, -1, 0]),
        (tile.cdiv, np.int32([2_000_000_000, 7, -7, 2**31 - 1]), np.int32([10**9, -2, 2, 2]), [2, -3, -3, 2**30]),
        (lambda i, _: i**21 + i**0 + tile.floor(i * 2**40 + 1), np.int64([3]), 0, [3**21 + 3 * 2**40 + 2]),
        (lambda u, _: tile.reduce(u, "sum", 1), U8, 0, [355] * 3),
    ],
)
def test_integers(fn, x, y, expected):
    assert computed(fn, x, y) == expected


def test_a_uint64_and_a_signed_integer_have_no_sum():
    with pytest.raises(tile.KernelError, match="uint64 and a signed integer; convert"):
        computed(operator.add, U64, -1)


def test_unsigned_sums_are_compared_as_unsigned():
    a, one = xt.asarray(np.uint64([[2**63 + 1], [3]])), xt.asarray(np.uint64([[1]]))
    for chain, expected in (
        ([ep.relu()], [2**63 + 1, 3]),
        ([ep.minimum(5)], [5, 3]),
        ([ep.bias(-4), ep.relu()], [2**63, 0]),
    ):
        assert xt.asnumpy(xt.gemm(a, one, epilogue=chain)).ravel().tolist() == expected


@tile.kernel
def ranged(out, start, stop, step):
    total, trips = tile.scalar(0, "i8"), 0
    for i in range(start, stop, step):
        total, trips = total + i, trips + 1
    tile.store(out, 0, 0, tile.concatenate_columns([tile.full((1, 1), x, "i8") for x in (total, trips)]))


@pytest.mark.parametrize(
    "bounds",
    [(2, -1, -1), (9, 0, -4), (0, 9, -1), (1, 9, 3), (1, 2 * 10**9, 2 * 10**9 - 2), (-1, -2 * 10**9, 2 - 2 * 10**9)],
)
def test_a_range_of_run_time_bounds(bounds):
    ranged[1](out := xt.asarray(np.zeros(2, "i8")), *bounds)
    assert xt.asnumpy(out).tolist() == [sum(range(*bounds)), len(range(*bounds))]


class Cursor:
    row = -1

    def following(self):
        self.row += 1
        return self.row


class Slotted:
    __slots__ = ("row",)
    following = Cursor.following

    def __init__(self):
        self.row = -1


def counting_closure():
    row = -1

    def following():
        nonlocal row
        return (row := row + 1)

    return following


def counting_dict():
    state = {"row": -1}
    return lambda: state.update(row=state["row"] + 1) or state["row"]


COUNTERS = {
    "attribute": lambda: Cursor().following,
    "slot": lambda: Slotted().following,
    "closure": counting_closure,
    "dict": counting_dict,
    "iterator": lambda: (lambda rows: lambda: next(rows))(itertools.count()),
    "cycle": lambda: (lambda rows: [next(rows) for _ in range(4)] and rows.__next__)(itertools.cycle((0, 1, 2))),
    "generator": lambda: (lambda rows: lambda: next(rows))(row for row in range(9)),
}


@pytest.mark.parametrize("kind", COUNTERS)
def test_state_that_a_loop_cannot_carry_is_refused(kind):
    @tile.kernel
    def walk(x):
        following, total = COUNTERS[kind](), tile.zeros((1, 1))
        for _ in range(x.rows):
            total += tile.load(x, following(), 0, (1, 1))
        tile.store(x, 0, 0, total)

    with pytest.raises(tile.KernelError, match="something that `following` holds has changed"):
        walk[1](xt.asarray([[1], [2], [4]], "f4"))


@tile.function
def add_rows(x, sums):
    for row in range(x.rows):
        if row > 0:
            sums[0] = sums[0] + tile.load(x, row, 0, (1, 1))


def test_a_list_that_a_loop_changes_is_the_callers():
    @tile.kernel
    def total(x):
        sums = [tile.zeros((1, 1))]
        add_rows(x, sums)
        tile.store(x, 0, 0, sums[0])

    total[1](x := xt.asarray([[1], [2], [4]], "f4"))
    assert xt.asnumpy(x)[0, 0] == 6


@tile.kernel
def used_later(q, out):
    i = tile.group_id()
    x, y = tile.load(q[i], i * 8, 0, (8, 32)), tile.load(q[i].advance(i, 0), i * 7, 0, (8, 32))
    acc = tile.zeros((8, 32))
    for _ in range(q.shape[0]):
        acc += x
    tile.store(q[i], i * 8, 0, acc)
    tile.store(out, i * 8, 0, y + acc)


@pytest.mark.parametrize("target", ["cpu", *(pytest.param(x, marks=pytest.mark.slow) for x in ("pvc", "bmg", "dg2"))])
def test_a_load_may_be_used_in_a_loop_and_after_a_store(emulate, target):
    emulate(target)
    q = np.arange(2 * 16 * 32, dtype="f4").reshape(2, 16, 32)
    used_later[2](xt.asarray(q), out := xt.asarray(np.zeros((16, 32), "f4")))
    np.testing.assert_array_equal(xt.asnumpy(out), 3 * np.vstack([q[0, :8], q[1, 8:]]))


def test_a_fault_of_the_compiler_is_reported_as_one(monkeypatch):
    monkeypatch.setattr("xetile.compiler.code.Code.ret_void", lambda self: None)
    with pytest.raises(tile.KernelError, match="by a fault of its own; please report"):
        computed(lambda x, y: x - y, U8)
