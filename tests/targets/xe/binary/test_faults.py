"""The interpreter notices wrong kernels and broken assembly, and names the kernel and the instruction."""

import ast
import re
from pathlib import Path

import numpy as np
import pytest
from opencl import Control, aligned
from support import random

from xetile.targets import interpreter
from xetile.targets.interpreter.dispatch import LocalMemory
from xetile.targets.interpreter.errors import KernelFaultError, NotModelledError

FLOW, GROUPS, MATRICES = (f"controls/{name}.cl" for name in ("flow", "groups", "matrices"))
slow = pytest.mark.slow


def stops(kernel, instruction, words, error=KernelFaultError):
    return pytest.raises(
        error, match=rf"kernel {kernel.name}, work-group.* instruction \d+, `.*{instruction}.*: {words}"
    )


def broken(kernel, pattern, replacement):
    """The last line that matches is changed."""
    *_, found = re.finditer(pattern, kernel.assembly)
    kernel.assembly = kernel.assembly[: found.start()] + found.expand(replacement) + kernel.assembly[found.end() :]
    return kernel


def test_it_shares_nothing_with_the_rest_of_xetile():
    trees = [ast.parse(path.read_text()) for path in Path(interpreter.__file__).parent.glob("*.py")]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    names = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    names |= {x.name for node in nodes if isinstance(node, ast.Import) for x in node.names}
    assert {".".join(x.split(".")[:3]) for x in names if x.startswith("xetile")} == {interpreter.__name__}


@slow
def test_an_access_out_of_bounds(part):
    kernel, frame = Control(part, GROUPS, "reversed"), np.zeros(80, "i4")
    with stops(kernel, "load.ugm", "an access is out of bounds: bytes 252 to 256 of an? (array|surface) of 252"):
        kernel(frame[:63], LocalMemory(256), local=64)
    with stops(kernel, "store.slm", "an access is out of bounds: bytes 252 to 256 of local memory of 128"):
        kernel(frame, LocalMemory(128), local=64)
    frame.flags.writeable = False
    with stops(kernel, "store.ugm", "it writes to an array that is read-only"):
        kernel(frame, LocalMemory(256), local=64)


@slow
@pytest.mark.parametrize(
    ("surface", "rule"),
    [
        ((32, 64, 8, 64, 0), "its base must be a multiple of 64"),
        ((0, 60, 8, 64, 0), "its width must be 64 to"),
        ((0, 2**24 + 16, 1, 2**24 + 16, 0), "its width must be 64 to"),
        ((0, 66, 8, 80, 0), "its width must be a multiple of 4"),
        ((0, 64, 0, 64, 0), "its height must be 1 to"),
        ((0, 64, 2**24 + 1, 64, 0), "its height must be 1 to"),
        ((0, 80, 8, 64, 0), "its pitch must be at least"),
        ((0, 64, 8, 72, 0), "its pitch must be .* a multiple of 16"),
        ((0, 64, 8, 64, 1), "its first column must be"),
    ],
)
def test_each_rule_for_a_2d_surface(ocloc, surface, rule):
    kernel = Control("pvc", MATRICES, "read_16b_8r16x2c")
    with stops(kernel, "load_block2d", f"a 2D block message breaks a rule: {rule}"):
        kernel(aligned(np.zeros(4096, "u1")), *surface, 0, np.zeros((16, 16), "u2"), local=16)


@slow
def test_2d_blocks_that_are_too_large_or_lack_lanes(ocloc):
    arguments = aligned(np.zeros(4096, "u1")), 0, 64, 8, 64, 0, 0, np.zeros((16, 16), "u2")
    kernel = Control("pvc", MATRICES, "read_16b_8r16x2c")
    with stops(kernel, "load_block2d", ".*all 16 lanes of a sub-group must send it"):
        kernel(*arguments, local=12)
    with stops(kernel, "load_block2d", "an access is out of bounds"):
        kernel(arguments[0][:500], *arguments[1:], local=16)
    for shape, words in (0x1071F, "at most 64 bytes"), (0x1270F, "at most 32 rows"), (0x10F0F, "takes 16 registers"):
        kernel = broken(Control("pvc", MATRICES, kernel.name), r"(r\d+\.7<1>):\w+ +\S+", rf"\1:ud {shape}:ud")
        with stops(kernel, "load_block2d", f".*{words}"):
            kernel(*arguments, local=16)


@slow
@pytest.mark.parametrize(("name", "words"), [("overwrites_early", "reads"), ("both_write", "writes")])
def test_a_race_in_local_memory(part, name, words):
    kernel = Control(part, GROUPS, name)
    with stops(kernel, "store.slm", f"a race in local memory: sub-group . overwrites what sub-group . {words}"):
        kernel(np.arange(32, dtype="i4"))


@slow
def test_a_race_after_a_barrier_is_taken_out(part):
    kernel = broken(Control(part, GROUPS, "reversed"), r"sync\.bar.*", "nop")
    with stops(kernel, "load.slm", "a race in local memory: sub-group 0 reads what sub-group 1 writes"):
        kernel(np.arange(32, dtype="i4"), LocalMemory(128))


@slow
def test_deadlocks(part):
    kernel = Control(part, GROUPS, "spins")
    with stops(kernel, "", "a deadlock: a loop waits"):
        kernel(np.zeros(1, "i4"), 7)
    kernel, x = Control(part, GROUPS, "parts_at_barrier"), np.zeros(32, "i4")
    if part in ("bmg", "cri"):  # Their barriers do without a sub-group that has ended.
        kernel(x)
        assert x.all()
    else:
        with stops(kernel, "sync.bar", "a deadlock: sub-group 0 waits at a barrier"):
            kernel(x)


@slow
def test_a_register_that_nothing_wrote(part):
    kernel = broken(Control(part, GROUPS, "reversed"), r".*load\.slm.*", "nop")
    with stops(kernel, "store.ugm", "a value that is stored comes from a register, or from memory, that nothing wrote"):
        kernel(np.arange(32, dtype="i4"), LocalMemory(128))
    kernel = broken(Control(part, FLOW, "collatz"), r"(cmp .*\)f\d\.\d +\S+ +)r\d+", r"\1r60")
    with stops(kernel, "", ".*nothing wrote; it was read by instruction .* r60"):
        kernel(np.zeros(32, "i4"))


@slow
def test_private_memory_that_nothing_wrote(part):
    kernel = Control(part, FLOW, "private_array")
    with stops(kernel, "store.ugm", ".*nothing wrote; it was read by instruction .*load"):
        kernel(np.full(32, 200, "i4"), np.zeros(32, "i4"), 200)


@slow
@pytest.mark.parametrize(
    ("pattern", "replacement", "words"),
    [
        (r"\bshl\b", "lrp", "the instruction lrp is"),
        (r"(\bshl .*?):[dq]\b", r"\1:bf8", "the type of .*:bf8 is"),
        (r"(\bshl +\S+ +\S+ +)r\d+", r"\1tm0", "the operand tm0"),
        (r"load\.slm", "load_quad.slm", "the message 'load_quad"),
        (r"sync\.bar", "sync.host", "the instruction sync.host is"),
    ],
)
def test_what_is_not_modelled_is_an_error(ocloc, pattern, replacement, words):
    kernel = broken(Control("pvc", GROUPS, "reversed"), pattern, replacement)
    with stops(kernel, "", words, NotModelledError):
        kernel(np.arange(32, dtype="i4"), LocalMemory(128))


@slow
def test_a_dpas_with_another_operand_gives_another_result(ocloc):
    a, b = aligned(random((8, 32), "i1")), aligned(random((8, 16, 4), "i1", 1))
    right, wrong = (aligned(np.zeros((8, 16), "i4")) for _ in range(2))
    (kernel := Control("pvc", MATRICES, "product"))(a, b, right, local=16)
    broken(kernel, r"(dpas.*):b", r"\1:ub")(a, b, wrong, local=16)
    np.testing.assert_array_equal(wrong - right, 256 * (a < 0).astype("i4") @ b.mT.reshape(32, 16))
