"""Runs a covering set of the card's tests under compute-sanitizer, whose reports then fail it."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

WGMMA = "card/test_wgmma.py"
SETS = [
    (WGMMA, "types_and_layouts and (bf16 or tf32)"),
    (WGMMA, "types_and_layouts and int8 or either_sign or other_results"),
    (WGMMA, "test_tiles"),
    (WGMMA, "applied_once or empty_slices or not_the_hardwares or second_launch"),
    ("card/test_loops.py", "decoding and 80 or attention_over and bfloat16 or im2col"),
    ("card/test_loops.py", "in_registers or mxfp4"),
    ("card/test_loops.py", "few_wide_rows or few_rows or meet_quantised and 19"),
    ("nn/test_convolution.py", "of_few_channels"),
    ("linalg/test_splitting_choice.py", "as_little"),
    ("linalg/test_grouped.py", "dispatch_policies or reach_outside"),
    ("tile/test_kernels.py", "main_loop or atomics or sub_tiles or any_tile_shape or tensor_map"),
    ("group/test_tiles.py", "not misuse"),
    ("nn/test_rows.py", "not emulated"),
    ("linalg/test_gram.py", "triangle"),
    ("linalg/test_splitting.py", "layouts or natively"),
    ("nn", "against_float64 or grouped_heads or stored_scores or seldom"),
    ("tensor/test_plans.py", "contract or reduce or permute"),
    ("tensor/test_rearranging.py", "permutations or contractions"),
    ("linalg/test_weights_products.py", "each_dispatch_policy or test_quantised_weights"),
]


def clean(tool, path, names):
    tests = [
        sys.executable,
        "-m",
        "pytest",
        "--card",
        "-q",
        "-m",
        "not slow",
        str(Path(__file__).parents[1] / path),
        "-k",
        names,
    ]
    options = ["--tool", tool, "--error-exitcode", "1", "--kernel-name", "kns=xetile", "--print-limit", "3"]
    done = subprocess.run(["compute-sanitizer", *options, *tests], capture_output=True, text=True, check=False)
    print(
        tool,
        path,
        names,
        done.stdout[-3000:] if done.returncode else done.stdout.splitlines()[-2:],
        done.stderr,
        flush=True,
    )
    return not done.returncode


if __name__ == "__main__":
    with ThreadPoolExecutor(2 * len(SETS)) as pool:
        runs = [pool.submit(clean, tool, *tests) for tool in ("memcheck", "racecheck") for tests in SETS]
    sys.exit(not all(run.result() for run in runs))
