"""XeTLA's own GEMM cases, with its tiles and layouts but signed data and tight bounds.

All of them run on the CPU. As the GPUs' machine code a covering few run, and `make sweep` runs the rest.
"""

import json
from pathlib import Path

import numpy as np
import pytest
from support import GPUS, Guarded, assert_product, random

import xetile as xt
from xetile import epilogue as ep
from xetile.base.dtypes import as_dtype

SUITES = json.loads((Path(__file__).parents[2] / "data" / "xetla.json").read_text())["gemm_tests"]["suites"]
CASES = {
    f"{suite}-{case['name']}": case | {"suite": suite}
    for suite, cases in SUITES.items()
    if "quantization" not in suite  # those are with the epilogues and the weights
    for case in cases
}
COVERING = {
    "pvc": ["bf16-Test0", "bf16-Test5", "bf16-Test11", "fp32-Test3", "tf32-case1", "int8-Test3", "bf16_stream_k-Test5"],
    "bmg": ["fp16-Test10", "unaligned_bf16-Test4", "tf32-case6", "default_config_kernel-Test9"],
    "dg2": ["bf16-Test4", "fp16-Test11", "int8-Test4", "default_config_group-Test11"],
    "mtl": ["fp16-Test2", "tf32-case3"],
}


def pytest_generate_tests(metafunc):
    sweep, slow = metafunc.config.getoption("--sweep"), pytest.mark.slow
    pairs = [("cpu", name) for name in CASES] + [
        (gpu, name) for gpu in GPUS for name in (CASES if sweep else COVERING[gpu])
    ]
    metafunc.parametrize(("target", "name"), [pytest.param(*pair, marks=slow) for pair in pairs])


def scaled(size, most):
    """Keeps the remainder that makes a size ragged or unaligned."""
    return size if size <= most + 64 else most + size % 64


def tune_of(case):
    tune = {
        "wg_tile_shape": (case["wg_m"], case["wg_n"]),
        "sg_tile_shape": (case["sg_m"], case["sg_n"]),
        "wg_tile_k": case["k_stride"],
        "global_kslicing_ratio": case.get("global_kslicing", 1),
        "local_kslicing_ratio": case.get("local_kslicing", 1),
    }
    if "xecores" in case:
        tune |= {"dispatch_policy": "stream_k", "prefetch_distance": 4, "periodic_sync_interval": 4}
    if case["suite"].startswith("default_config"):
        tune["param_optimizer_type"] = "decision_tree"
    if case.get("engine") == "fpu":
        tune["mma_engine"] = "fpu"
    return tune


def test_case(request, target, name):
    if target != "cpu":
        request.getfixturevalue("interpret")(target)
    case = CASES[name]
    tf32 = case["dtype_a"] == "tf32" or (case["dtype_a"], case.get("engine")) == ("fp32", "xmx")
    a_type, b_type, c_type = (as_dtype(case[f"dtype_{x}"].replace("tf32", "fp32"), x) for x in "abc")
    batch, m, n, k = (
        min(2, case.get("batch_size", 1)),
        scaled(case["m"], 256),
        scaled(case["n"], 512),
        scaled(case["k"], 1024),
    )
    a, b = random((batch, m, k), a_type), random((batch, k, n), b_type, 1)
    left, right = (
        xt.asarray(x) if case[f"layout_{side}"] == "row_major" else xt.asarray(x.mT.copy()).mT
        for x, side in ((a, "a"), (b, "b"))
    )
    out, tune = Guarded(np.zeros((batch, m, n), c_type), "c" if "unaligned" in name else "C"), tune_of(case)
    options = {"out": out.array, "tune": tune, "precision": "tf32" if tf32 else None}
    assert xt.plan_gemm(left, right, **options).tune.items() >= tune.items()
    xt.gemm(left, right, **options)
    assert_product(product := out.read(), a, b, tf32)
    if case.get("relu_bias"):
        bias = random(n, "f4", 2)
        xt.gemm(left, right, epilogue=[ep.relu(), ep.bias(xt.asarray(bias))], **options)
        relu = np.maximum(product.astype("f8"), 0)
        assert (np.abs(out.read().astype("f8") - (relu + bias)) <= 2.0**-7 * (relu + np.abs(bias)) + 1e-3).all()
