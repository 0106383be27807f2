"""One chain through every loop, layout, type, dispatch policy and target."""

import json
from pathlib import Path

import numpy as np
import pytest
from epilogue_oracle import check_layer, dropped, on_device, philox, small
from support import GPUS, Guarded, bf16, random, wide

import xetile as xt
from xetile import epilogue as ep

SLICED = {"dispatch_policy": "kslicing", "global_kslicing_ratio": 2, "local_kslicing_ratio": 2}
STREAMED = {"dispatch_policy": "stream_k"}
SUITES = json.loads((Path(__file__).parents[1] / "data/xetla.json").read_text())["gemm_tests"]["suites"]


@pytest.mark.parametrize(
    ("rounds", "counter", "key", "answer"),
    [
        (7, [0] * 4, [0] * 2, "5f6fb709 0d893f64 4f121f81 4f730a48"),
        (7, [2**32 - 1] * 4, [2**32 - 1] * 2, "5207ddc2 45165e59 4d8ee751 8c52f662"),
        (
            7,
            [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
            [0xA4093822, 0x299F31D0],
            "4dfccaba 190a87f0 c47362ba b6b5242a",
        ),
        (10, [0] * 4, [0] * 2, "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
    ],
)
def test_the_reference_philox_gives_random123s_known_answers(rounds, counter, key, answer):
    assert " ".join(f"{word:08x}" for word in philox(counter, key, rounds)) == answer


def test_dropout_follows_its_seed_and_probability():
    a, b = on_device(np.ones((3, 11, 1), "f4"), np.ones((1, 13), "f4"))
    for probability, seed in (0.5, None), (0.5, 0), (0.9, 2**64 - 1), (0, 1), (1 - 2**-40, 1):
        got = xt.asnumpy(xt.gemm(a, b, epilogue=[ep.dropout(probability, seed=seed)]))
        mask = dropped(got.shape, probability, 67280421310721 if seed is None else seed)
        np.testing.assert_array_equal(got, np.where(mask, 0, np.float32(1 / (1 - probability))))


CASES = {
    "universal": {"m": 5, "n": 7, "k": 9, "layouts": "rsfsr", "batch": (2,)},
    "universal float16": {"m": 5, "n": 7, "k": 9, "dtype": "f2", "layouts": "FcrsF"},
    "direct": {"m": 29, "n": 31, "k": 17, "layouts": "CCCsr", "batch": (3,)},
    "one row": {"m": 1, "n": 203, "k": 67},
    "one column": {"m": 203, "n": 1, "k": 67},
    "rows from a batch": {"m": 1, "n": 70, "k": 67, "batch": (3,), "layouts": "CFCCC"},
    "transposed": {"m": 45, "n": 37, "k": 40, "dtype": bf16, "layouts": "FFFCF", "tune": {"sg_tile_shape": (16, 16)}},
    "float64": {"m": 19, "n": 37, "k": 40, "dtype": "f8", "layouts": "ccsrf", "tune": {"sg_tile_shape": (2, 16)}},
}


@pytest.mark.parametrize("case", CASES)
def test_a_layer(case):
    check_layer(**CASES[case])


@pytest.mark.parametrize(
    "tune",
    [
        {"sg_tile_shape": (3, 32), "wg_tile_shape": (18, 32), "wg_tile_k": 32},
        SLICED | {"sg_tile_shape": (2, 16), "wg_tile_shape": (32, 48)},
        STREAMED | {"sg_tile_shape": (4, 16), "wg_tile_shape": (16, 64), "wg_tile_k": 16},
    ],
    ids=["blocks of K", "k-slicing", "stream-K"],
)
def test_the_chain_applies_once_and_drops_the_same_elements(tune):
    check_layer(41, 53, 150, tune=tune)


def test_a_dense_batch_joins_the_rows_only_if_every_array_lets_it():
    a, b, tune = small((3, 14, 40)), small((40, 35), seed=1), {"sg_tile_shape": (2, 16)}
    for shape, folded in ((3, 14), "batch 1, m 42"), ((14,), "batch 3, m 14"):
        rows = small(shape, seed=2)
        chain = [ep.bias(xt.asarray(rows), by="row"), ep.dropout(0.5, seed=3)]
        plan = xt.plan_gemm(*on_device(a, b), epilogue=chain, tune=tune)
        assert folded in str(plan)
        exact = np.where(dropped((3, 14, 35), 0.5, 3), 0, 2 * (a @ b + rows[..., None]))
        np.testing.assert_array_equal(xt.asnumpy(plan(*on_device(a, b))), exact)


def test_a_layer_on_avx512(emulate):
    emulate("avx512")
    check_layer(19, 37, 40, bf16, tune={"sg_tile_shape": (2, 32)})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "dtype", "layouts", "tune"),
    [
        ("pvc", bf16, "CCCCC", SLICED),
        ("bmg", "f2", "CCCCC", STREAMED),
        ("dg2", bf16, "CCCcC", {}),
        ("mtl", "f4", "CCFsr", {}),
    ],
    ids=GPUS,
)
def test_a_layer_on_an_emulated_gpu(emulate, target, dtype, layouts, tune):
    emulate(target)
    tiles = {"sg_tile_shape": (8, 16), "wg_tile_shape": (16, 32), "wg_tile_k": 16}
    check_layer(40, 24, 144, dtype, layouts, tune=tiles | tune)


@pytest.mark.slow
@pytest.mark.parametrize("target", GPUS)
def test_xetlas_int8_quantization_cases_scaled_down(emulate, target):
    emulate(target)
    for case in SUITES["int8_quantization"][: None if target == "pvc" else 1]:
        m, n, k = case["m"] // 200, -(-case["n"] // 256) * 16, -(-case["k"] // 512) * 32
        a, b = random((m, k), case["dtype_a"]), random((k, n), case["dtype_b"], 1)
        scale, offset = np.resize([2**-8, 2**-10], n).astype("f4"), np.arange(n, dtype="f4") + 0.5
        layouts = ("C" if case[f"layout_{x}"] == "row_major" else "F" for x in "ab")
        left, right, out = *map(Guarded, (a, b), layouts), Guarded(np.zeros((m, n), case["dtype_c"]))
        tune = {"sg_tile_shape": (8, 16), "wg_tile_shape": (16, 32), "wg_tile_k": 32}
        xt.gemm(left.array, right.array, epilogue=ep.scale(*on_device(scale, offset)), out=out.array, tune=tune)
        limits = np.iinfo(case["dtype_c"])
        exact = np.clip(np.rint(wide(a) @ wide(b) * scale + offset), limits.min, limits.max)
        np.testing.assert_array_equal(out.read(), exact, case["name"])
