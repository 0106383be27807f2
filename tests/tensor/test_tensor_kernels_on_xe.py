"""Each kind of tensor kernel on an emulated GPU, and through Intel's offline compiler."""

import numpy as np
import pytest
from plan_model import plan_of, tensors
from sample_kernels import assert_clean, disassemble
from support import bf16
from viewing import Viewed, folded, padded

import xetile as xt
from xetile.core import View
from xetile.linalg import copies
from xetile.runtime.devices import default_device
from xetile.targets.xe.devices import GPUS
from xetile.tensor import BlockSparseTensorDescriptor, TensorDescriptor
from xetile.tensor import OperationDescriptor as Op
from xetile.tensor.plans.executors import executor_for

pytestmark = pytest.mark.slow
EXTENTS = {"a": 19, "b": 13, "c": 37, "d": 7, "e": 11}


def test_contraction(emulate):
    emulate("pvc")
    a, b, c = tensors("dabc,cde,eba", EXTENTS, bf16)
    plan_of(Op.contraction, a, b, c).contract(2, a.x, b.x, 0, None, c.x)
    c.check(2 * np.einsum("dabc,cde->eba", a.host, b.host), 1e-2)


def test_permute(emulate):
    a, b = tensors("abc,cba", EXTENTS)
    emulate("dg2")
    xt.permute(a.x, out=b.x)
    b.check(a.host.T, 0)


@pytest.mark.parametrize(("target", "dtype"), [("dg2", "f4"), ("pvc", "c8")])
def test_elementwise(emulate, target, dtype):
    emulate(target)
    a, c = tensors("cba,abc", EXTENTS, dtype)
    plan_of(Op.elementwise_binary, a, c, op_a="tanh", op_ac="mul").elementwise_binary(2, a.x, 3, c.x, c.x)
    c.check(6 * np.tanh(a.host.T) * c.host)


@pytest.mark.parametrize(("target", "terms"), [("pvc", "abc,a"), ("dg2", "abc,c")])
def test_reductions(emulate, target, terms):
    emulate(target)
    a, c = tensors(terms, EXTENTS)
    plan_of(Op.reduction, a, c).reduce(2, a.x, 3, c.x, c.x)
    c.check(2 * np.einsum(terms.replace(",", "->"), a.host) + 3 * c.host)


def test_atomic_views(emulate):
    emulate("pvc")
    a, out = Viewed(padded(21, 45)), Viewed(folded(45, 21), operation="atomic_add")
    xt.permute(a.view, out=out.view)
    out.assert_written(a.host.T)


def described(terms, dtype="f4"):
    extents = {"a": 72, "b": 56, "c": 88, "d": 24, "e": 200}
    return [x for term in terms.split(",") for x in (TensorDescriptor([extents[m] for m in term], dtype=dtype), term)]


def sparse(dtype="f4"):
    x = BlockSparseTensorDescriptor([[64, 48]] * 2, [(0, 0), (1, 0), (1, 1)], dtype)
    return Op.block_sparse_contraction(x, "mk", x, "kn", x, "mn")


def atomic():
    out = Viewed(folded(90, 70), operation="atomic_max").view
    return Op.permutation(TensorDescriptor((90, 70)), "ab", out, "ab")


OPERATIONS = {
    "bf16 contraction": lambda: Op.contraction(*described("dabc,cde,eba", bf16)),
    "f32 contraction": lambda: Op.contraction(*described("dabc,cde,eba")),
    "real operators": lambda: Op.elementwise_trinary(*described("cba,b,abc"), op_a="mish", op_b="tan", op_c="asinh"),
    "complex operators": lambda: Op.elementwise_binary(*described("cba,abc", "c8"), op_a="acos", op_c="mish"),
    "reduction along": lambda: Op.reduction(*described("abe,e"), op_a="exp"),
    "reduction down": lambda: Op.reduction(*described("abc,ab", "c8"), op_reduce="mul"),
    "block-sparse": sparse,
    "complex block-sparse": lambda: sparse("c8"),
    "complex contraction": lambda: Op.contraction(*described("dabc,cde,eba", "c8"), op_a="conj"),
    "atomic view": atomic,
}


@pytest.mark.usefixtures("ocloc")
@pytest.mark.parametrize(
    ("name", "arch"),
    [
        ("bf16 contraction", "pvc"),
        ("bf16 contraction", "dg2"),
        ("f32 contraction", "mtl"),
        ("real operators", "dg2"),
        ("complex operators", "bmg"),
        ("reduction along", "mtl"),
        ("reduction down", "pvc"),
        ("block-sparse", "bmg"),
        ("complex block-sparse", "pvc"),
        ("complex contraction", "bmg"),
        ("atomic view", "dg2"),
    ],
)
def test_plans_compile_cleanly(name, arch):
    with xt.compiling_for(arch):
        executor = executor_for(OPERATIONS[name](), default_device())
    if "sparse" in name:
        work = executor._launch((1, 1))[0]
    else:
        work = executor._recipe(executor._views, (1,) * executor._count).launches[0]
    report = disassemble(work, arch)
    assert_clean(report, GPUS[arch])
    assert name != "bf16 contraction" or report.main_loop.count("dpas")


@pytest.mark.usefixtures("ocloc")
def test_permute_compiles_cleanly():
    source, out = (View.dense(name, np.dtype("f4"), (72, 56, 88), name) for name in "CF")
    assert_clean(disassemble(copies.launch_of(source, out, GPUS["bmg"]), "bmg"), GPUS["bmg"])
