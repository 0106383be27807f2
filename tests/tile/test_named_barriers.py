import re

import numpy as np
import pytest
from sample_kernels import clean_reports
from support import ON_CARD, random

import xetile as xt
from xetile import tile


@tile.kernel(sub_groups=5)
def pipeline(x, out):
    """Sub-group 0 feeds rows to three others through one buffer. The last takes no part."""
    buffer, me = tile.local_matrix((1, 32), "f4"), tile.sub_group_id()
    full, free = tile.named_barrier([0], range(1, 4)), tile.named_barrier(range(4), [0])
    total = tile.zeros((1, 32))
    for row in range(x.rows):
        if me == 0:
            tile.store(buffer, 0, 0, tile.load(x, row, 0, (1, 32)))
        full.arrive_wait()
        if 0 < me < 4:
            total += me * tile.load(buffer, 0, 0, (1, 32))
        free.arrive_wait()
    tile.store(out, me, 0, total)


X = np.zeros((8, 32), "f4")


@pytest.mark.skipif(not ON_CARD, reason="only a GPU runs a work-group's sub-groups at the same time")
def test_consumers_see_what_the_producer_stored():
    x, out = random((500, 32), "i1").astype("f4"), xt.zeros((5, 32), "f4")
    pipeline[200](xt.asarray(x), out)
    np.testing.assert_array_equal(xt.asnumpy(out), np.outer([0, 1, 2, 3, 0], x.sum(0)))


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["pvc", "bmg"])
def test_xes_signals_carry_each_role_and_its_counts(ocloc, arch):
    (report,) = clean_reports(arch, lambda: pipeline[1](X, X))
    assert report.instructions.messages["signal barrier"] == 4 and report.instructions.count("sync.bar") == 2
    # The disassembler prints a word as a decimal float where seven digits hold it exactly.
    texts = re.findall(r"mov \(1\|M0\) +r\d+\.2<1>:\w+ +(0x\w+|\d\.\d+e-\d+):", report.assembly)
    words = {int(x, 16) if x.startswith("0x") else int(np.float32(x).view("u4")) for x in texts}
    signals = {(x >> 16 & 0xFF, x >> 24, x >> 14 & 3) for x in words}  # producers, consumers and XeTLA's role
    assert signals >= {(1, 3, 1), (1, 3, 2), (4, 1, 1), (4, 1, 0)}


def test_nvidias_barriers_count_their_members_threads():
    with xt.compiling_for("sm_90") as kernels:
        pipeline[1](X, X)
    found = set(re.findall(rb"bar\.(?:sync|arrive) \d+, \d+", kernels[0].code))
    assert found == {b"bar.%s %d, 128" % (kind, number) for kind in (b"sync", b"arrive") for number in (1, 2)}


@pytest.mark.sycl
@pytest.mark.parametrize("target", ["cpu", "pvc"])
def test_the_cpu_and_its_emulator_refuse(emulate, target):
    emulate(target)
    with pytest.raises(tile.KernelError, match=r"has no named barriers.*use tile.barrier"):
        pipeline[1](X, X.copy())


@pytest.mark.parametrize(
    ("target", "members", "count", "words"),
    [
        ("dg2", [0], 1, "no named barriers"),
        ("pvc", 1, 1, "list the numbers"),
        ("pvc", [], 1, "producers is empty"),
        ("pvc", [2], 1, "each of producers"),
        ("sm_90", [0], 16, "at most 15"),
    ],
)
def test_refusals(target, members, count, words):
    @tile.kernel(sub_groups=2)
    def make(x):
        for _ in range(count):
            tile.named_barrier(members, [1])

    with xt.compiling_for(target), pytest.raises(tile.KernelError, match=words):
        make[1](X)
