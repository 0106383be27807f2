"""Each of the CPU's main loops, for each type and layout.

"cpu" is this machine's own instruction set. "avx512" runs the 16-wide kernels anywhere, with dot products modelled.
"""

import re
import textwrap
from pathlib import Path

import dpnp
import numpy as np
import processes
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Guarded, assert_product, bf16, check_gemm, random

import xetile as xt
from xetile.compiler import module as lowering
from xetile.core import SCRATCH
from xetile.linalg import execution
from xetile.runtime.sycl.device import device_of

TYPES = [("f4", "f4"), ("f8", "f8"), (bf16, bf16), ("f2", "f2"), ("i1", "i1"), ("u1", "u1"), ("u1", "i1"), ("i1", "u1")]
LAYOUTS = ["CCC", "fFc", "CfC", "FcC"]
WIDE = pytest.param("avx512", marks=pytest.mark.slow)


def loop_of(m, n, k, batch=()):
    plan = xt.plan_gemm(dpnp.empty((*batch, m, k), dtype="f4"), dpnp.empty((*batch, k, n), dtype="f4"))
    return re.search(r"main loop +(\w+)", str(plan))[1]


def test_small_thin_and_large_products_have_loops_of_their_own():
    assert [loop_of(8, 8, 8, (1000,)), loop_of(1, 999, 999), loop_of(999, 1, 999)] == ["direct", "thin", "thin"]
    assert loop_of(200, 200, 200) == "blocked"


@pytest.mark.parametrize(
    ("target", "turn"),
    [
        ("cpu", 0),
        ("cpu", 1),
        *(pytest.param(*x, marks=pytest.mark.slow) for x in (("cpu", 2), ("avx512", 0), ("avx512", 3))),
    ],
)
@pytest.mark.parametrize("kind", range(len(TYPES)), ids=[f"{np.dtype(a)}-{np.dtype(b)}" for a, b in TYPES])
def test_blocked(emulate, target, turn, kind):
    emulate(target)
    for size in (67, 99, 53), (131, 197, 1601):  # the second has several blocks of K for every type
        check_gemm(*size, TYPES[kind][0], LAYOUTS[(kind + turn) % 4], b_dtype=TYPES[kind][1])


@pytest.mark.parametrize("target", ["cpu", WIDE])
@pytest.mark.parametrize("kind", [0, 1, 2, 3, 4, 6])
def test_thin(emulate, target, kind):
    emulate(target)
    a, b = TYPES[kind]
    check_gemm([1, 2, 3, 7][kind % 4], 333, 4301, a, "cCc", b_dtype=b)
    check_gemm([4, 3, 1, 2][kind % 4], 333, 4301, a, "CFC" if kind % 2 else "ffC", b_dtype=b)


@pytest.mark.parametrize("target", ["cpu", WIDE])
@pytest.mark.parametrize("dtype", ["f4", bf16, "i1"])
@pytest.mark.parametrize(("m", "n", "layouts"), [(7, 333, "CCC"), (15, 333, "cCc"), (333, 13, "CCC"), (333, 7, "FCF")])
def test_short_and_narrow_results(emulate, target, dtype, m, n, layouts):
    emulate(target)
    check_gemm(m, n, 901, dtype, layouts)


@pytest.mark.parametrize(("m", "n", "tile"), [(1200, 1200, (12, 32)), (16, 1200, (8, 32)), (1200, 16, (12, 16))])
def test_the_register_tile_pads_a_short_or_narrow_result_little(emulate, m, n, tile):
    emulate("avx512")
    plan = xt.plan_gemm(dpnp.empty((m, 1200), dtype="f4"), dpnp.empty((1200, n), dtype="f4"))
    assert plan.tune["sg_tile_shape"] == tile


@pytest.mark.parametrize(
    ("m", "n", "k", "layouts"), [(333, 1, 257, "CCC"), (333, 3, 257, "FcF"), (1, 1, 20_001, "CFC")]
)
def test_a_thin_right_side(m, n, k, layouts):
    check_gemm(m, n, k, layouts=layouts)


@pytest.mark.parametrize("target", ["cpu", WIDE])
@pytest.mark.parametrize(("dtype", "layouts"), [("f4", "ccc"), (bf16, "CFC"), ("i1", "FCC"), ("f8", "CCF")])
def test_many_small_matrices(emulate, target, dtype, layouts):
    emulate(target)
    for size in (3, 5, 7), (4, 4, 4), (8, 8, 1):
        check_gemm(*size, dtype, layouts, batch=(7, 50))
    check_gemm(31, 29, 32, dtype, layouts, batch=(3,))


@pytest.mark.parametrize("layouts", ["sss", "rrr", "Csr"])
def test_any_strides(layouts):
    check_gemm(45, 70, 300, layouts=layouts, batch=(2,))


@settings(max_examples=60)
@given(sizes=st.tuples(*[st.sampled_from([0, 1, 2, 5, 12, 16, 31, 33, 64, 97, 257, 400])] * 3), batch=st.integers(1, 3))
def test_any_size(sizes, batch):
    check_gemm(*sizes, batch=(batch,), layouts="ccc")


@pytest.mark.parametrize(("a", "b"), [(-128, -128), (255, 255), (255, -128), (-128, 255)])
@pytest.mark.parametrize("target", ["cpu", WIDE])
def test_bytes_never_saturate(emulate, target, a, b):
    emulate(target)
    left, right = (np.full((40, 30_000), x, "i1" if x < 0 else "u1") for x in (a, b))
    assert (xt.asnumpy(xt.gemm(xt.asarray(left), xt.asarray(right.T))) == a * b * 30_000).all()


def test_alpha_and_beta():
    a, b, c = random((70, 600), "f4"), random((600, 50), "f4", 1), random((70, 50), "f4", 2)
    got = xt.asnumpy(xt.gemm(xt.asarray(a), xt.asarray(b), Guarded(c, "c").array, alpha=-0.5, beta=4))
    assert_product(got, np.c_[-0.5 * a, 4 * np.eye(70)], np.r_[b, c])
    poisoned = xt.asarray(np.full_like(c, np.nan))
    assert_product(xt.asnumpy(xt.gemm(xt.asarray(a), xt.asarray(b), poisoned, beta=0, out=poisoned)), a, b)


@pytest.mark.parametrize(("dtype", "top"), [("u4", 2**31), ("u8", 2**63)])
def test_large_unsigned_sums_are_not_negative(dtype, top):
    a, b = xt.asarray(np.full((1, 1), top, dtype)), xt.asarray(np.ones((1, 1), dtype))
    assert xt.gemm(a, b, out_dtype="f4").item() == top
    assert xt.gemm(a, b, alpha=0.5).item() == top // 2


def test_a_residual_in_place_is_planned_once(monkeypatch):
    a, x = xt.asarray(np.eye(40, dtype="f4")), xt.asarray(np.zeros((40, 40), "f4"))
    xt.gemm(a, a, x, out=x)
    monkeypatch.setattr(execution, "run", lambda *_: pytest.fail("the call was planned again"))
    xt.gemm(a, a, x, out=x)
    np.testing.assert_array_equal(xt.asnumpy(x), 2 * np.eye(40))


def test_tf32_is_opt_in():
    a = xt.asarray(np.full((40, 40), 1 + 2.0**-12, "f4"))
    assert (xt.asnumpy(xt.gemm(a, a, precision="tf32")) == 40).all()
    assert (xt.asnumpy(xt.gemm(a, a)) > 40.01).all()


def test_a_new_shape_compiles_nothing(monkeypatch):
    check_gemm(100, 200, 300)
    check_gemm(
        700, 800, 900
    )  # A brief product runs on this thread and a long one on the queue, each with its own build.
    monkeypatch.setattr(lowering, "stage", lambda *_: pytest.fail("a kernel was compiled"))
    for size in (101, 333, 90), (260, 512, 700), (48, 640, 64):
        check_gemm(*size, batch=(2,))


def test_scratch_is_bounded_and_reused(monkeypatch):
    monkeypatch.setenv("XETILE_DIRECT", "0")
    huge = dpnp.empty((8192, 8192), dtype="f4")
    assert (
        0 < int(re.search(r"([\d,]+) bytes of scratch", str(xt.plan_gemm(huge, huge)))[1].replace(",", "")) <= 64 << 20
    )
    x = huge[:300, :300]
    xt.gemm(x, x)
    scratch = device_of(x.sycl_queue).stream.workspaces[SCRATCH]
    xt.gemm(x, x)
    assert device_of(x.sycl_queue).stream.workspaces[SCRATCH] is scratch


def in_process(script, folder, **environment):
    processes.run(
        f"import os; os.chdir({str(folder)!r})\n" + textwrap.dedent(script),
        folder,
        PYTHONPATH=Path(__file__).parents[1],
        **environment,
    )


@pytest.mark.slow
def test_avx2_on_any_processor(tmp_path):
    script = """
        import dpnp, xetile as xt
        from support import bf16, check_gemm
        assert "AVX2" in str(xt.plan_gemm(dpnp.ones((2, 2)), dpnp.ones((2, 2))))
        for dtype in "f4", bf16, "i1":
            check_gemm(67, 99, 1601, dtype, "CFC")
            check_gemm(1, 99, 1601, dtype)
    """
    in_process(script, tmp_path, CL_CONFIG_CPU_TARGET_ARCH="core-avx2")


@pytest.mark.slow
def test_avx512_loops_keep_their_sums_in_registers(tmp_path):
    """The real instructions, built but not run, so that this holds on any processor."""
    script = """
        import dpctl, dpctl.program
        import numpy as np, xetile as xt
        for dtype in "f4", xt.bfloat16, "i1":
            with xt.compiling_for("avx512") as kernels:
                xt.gemm(*np.empty((2, 2048, 2048), dtype))
            dpctl.program.create_program_from_spirv(dpctl.SyclQueue("cpu"), kernels[0].code)
    """
    in_process(script, tmp_path, CL_CONFIG_CPU_TARGET_ARCH="sapphirerapids", CL_CONFIG_DUMP_ASM="True")
    blocks = [block for path in tmp_path.glob("*.s") for block in re.split(r"(?m)^\.LBB\w+:", path.read_text())]
    for instruction in "vfmadd231ps", "vdpbf16ps", "vpdpbusd":
        (loop,) = (block for block in blocks if len(re.findall(rf"{instruction}\s.*%zmm", block)) == 96)
        assert "(%rsp" not in loop.partition("\tj")[0]


def test_a_narrow_b_is_not_packed_for_one_row():
    a, b = random((1, 1216), "f4"), random((1216, 64), "f4", 1)
    plan = xt.plan_gemm(a, b)
    assert "thin" in str(plan)
    assert_product(plan(a, b), a, b)
