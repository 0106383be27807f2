"""Planning a new M from the ranking of a nearby one."""

import random

import numpy as np
import pytest

import xetile as xt
from xetile.core.targets import machine_named
from xetile.linalg.gemm import describe
from xetile.linalg.planning import kernels, schedule
from xetile.targets.cuda import costs

MACHINE = machine_named("sm_90", "target")


def problem(m, n, k):
    with xt.compiling_for("sm_90"):
        a, b = np.empty((m, k), xt.bfloat16), np.empty((k, n), xt.bfloat16)
        return schedule.settle(describe(a, b, None, 1, 1, (), None, None, None, None)[0], {}, MACHINE)


def test_it_costs_little_more_than_the_best_of_all():
    draw = random.Random(0)
    for _ in range(30):
        given = problem(int(2 ** draw.uniform(0, 13)), 8 * draw.randint(1, 900), 8 * draw.randint(1, 900))
        best = kernels.configurations(given, {}, MACHINE)[0].seconds
        assert best <= kernels.best_configuration(given, {}, MACHINE).seconds <= 1.1 * best


def test_a_nearby_m_needs_no_new_ranking(monkeypatch):
    first = kernels.best_configuration(problem(290, 1024, 512), {}, MACHINE)
    monkeypatch.setattr(costs, "candidates", lambda *_: pytest.fail("all choices were weighed"))
    assert kernels.best_configuration(problem(310, 1024, 512), {}, MACHINE).seconds > first.seconds
