"""The other folders' tests on emulated GPUs, as machine code: a covering few, and all of them in `make sweep`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
ROOT = HERE.parents[3]
FOLDERS = "tile", "nn", "epilogue", "group", "linalg", "tensor", "layout", *["dpex"] * (sys.version_info < (3, 12))
# Each has the words that choose among its cases.
COVERING = {
    "nn/test_layers.py::test_emulated": "",
    "nn/test_rows.py::test_emulated": "",
    "group/test_tiles.py": "benchmarks or clipped or loops or products_of or loaders",
    "nn/test_convolution.py::test_emulated": "",
    "nn/test_language_layers.py::test_rms_norm": "bmg",
    "nn/test_language_layers.py::test_rope": "dg2",
    "nn/test_language_layers.py::test_a_gated_mlp_is_two_launches": "pvc",
    "nn/test_serving.py::test_on_xe": "decoding-dg2 or pages-bmg",
    "epilogue/test_epilogue_paths.py::test_a_layer_on_an_emulated_gpu": "",
    "group/test_dispatch.py::test_on_the_emulated_gpus": "pvc",
    "linalg/test_splitting.py": "pvc or bmg",
    "linalg/test_gram.py": "",
    "linalg/test_pointwise.py::test_on_xe": "pvc or dg2",
    "nn/test_split_attention.py": "",
    "nn/test_attention_backward.py::test_on_xe": "",
    "nn/test_gradients.py::test_on_xe": "",
    "linalg/test_quantize_values.py::test_a_search_on_xe": "",
    "linalg/test_grouped.py::test_on_xe": "bmg",
    "linalg/test_weights_products.py::test_packed_weights_on_an_emulated_gpu": "",
    "linalg/test_weights_products.py::test_int4_weights_on_an_emulated_gpu": "",
    "tensor/test_tensor_kernels_on_xe.py::test_elementwise": "",
    "tensor/test_tensor_kernels_on_xe.py::test_reductions": "",
    "tensor/test_boxes.py::test_a_kernel_copies_through_local_memory": "",
    "tile/test_control_flow.py::test_a_function_means_what_it_does_in_python": "nested",  # It makes boolean phis.
    "tile/test_language.py::test_an_atomic_acts_once_and_tells_every_lane": "",
}
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("ocloc")]


def check(folder, *arguments):
    noted = folder / "launches.txt"
    paths = os.pathsep.join([str(HERE), str(ROOT)])
    environment = os.environ | {"XETILE_TEST_LAUNCHES": str(noted), "PYTHONPATH": paths}
    environment.setdefault("XETILE_TEST_KERNELS", str(Path(os.environ["XETILE_HOME"], "kernels")))
    command = [sys.executable, "-m", "pytest", "-p", "as_machine_code", "-q", "--tb=short", "--sweep", *arguments]
    done = subprocess.run(command, cwd=ROOT / "tests", env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert noted.exists(), "no launch was interpreted"


@pytest.mark.parametrize("test", COVERING)
def test_a_covering_few(tmp_path, test):
    check(tmp_path, test, "-k", COVERING[test])


@pytest.mark.sweep
@pytest.mark.parametrize("folder", FOLDERS)
def test_all(tmp_path, folder):
    check(tmp_path, folder)
