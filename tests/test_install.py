"""A built wheel works outside the checkout, with no environment variable to set."""

import os
import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
SITE = Path("lib/python{}.{}/site-packages".format(*sys.version_info))
SHOW = "import os; print(os.environ.get('OCL_ICD_FILENAMES'))"


def run(*command, cwd, **variables):
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("OCL_ICD_", "PYTHONPATH"))}
    done = subprocess.run(command, cwd=cwd, env=kept | variables, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def python(prefix, code, **variables):
    return run(prefix / "bin/python", "-c", code, cwd=prefix, XETILE_HOME=str(prefix / "home"), **variables)


def install(wheel, prefix):
    run(sys.executable, "-m", "venv", "--without-pip", prefix, cwd=prefix)
    pip = (sys.executable, "-m", "pip", "--python", prefix / "bin/python")
    run(*pip, "install", "--no-deps", "--no-index", wheel, cwd=prefix)
    return prefix


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from a source distribution, so that both must be complete."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT, cwd=folder)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def prefix(wheel, tmp_path_factory):
    """A new environment with the wheel in it, and links to this one's 3 GB of dependencies.

    Intel's libraries are found relative to the prefix, so `lib` and `bin` are linked as well as site-packages.
    No `.pth` file is, and nothing of this environment's own xetile.
    """
    prefix = install(wheel, tmp_path_factory.mktemp("env"))
    ours = Path(sys.prefix)
    for source, folder in ((ours / "lib", "lib"), (ours / "bin", "bin"), (Path(sysconfig.get_path("purelib")), SITE)):
        for entry in source.iterdir():
            link = prefix / folder / entry.name
            if not (link.exists() or entry.suffix == ".pth" or "xetile" in entry.name or entry.name == "__pycache__"):
                link.symlink_to(entry)
    return prefix


def test_dpctl_sees_the_cpu_without_importing_xetile(prefix):
    assert python(prefix, SHOW) == str(prefix / "lib/libintelocl.so")
    assert python(prefix, "import dpctl; print(dpctl.SyclDevice('opencl:cpu').is_cpu)") == "True"
    assert python(prefix, "import sys; print({'xetile', 'numpy'} & set(sys.modules))") == "set()"


def test_matmul_after_dpnp_has_queried_the_devices(prefix):
    code = (
        "import dpnp; a = dpnp.ones((5, 5), dtype='f4'); import xetile as xt; print(xt.matmul(a, a).sum(), xt.__file__)"
    )
    total, location = python(prefix, code).split(maxsplit=1)
    assert float(total) == 125
    assert Path(location).resolve().is_relative_to(prefix.resolve())


def test_the_command_and_its_data_are_packaged(prefix):
    assert run(prefix / "bin/xetile", "--version", cwd=prefix) == f"xetile {metadata.version('xetile')}"
    assert "llama3" in run(prefix / "bin/xetile", "bench", "--list", cwd=prefix)
    assert (prefix / SITE / "xetile/py.typed").exists()


def test_the_users_drivers_stay_and_children_add_no_duplicate(prefix):
    child = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {SHOW!r}])"
    assert python(prefix, child, OCL_ICD_FILENAMES="gpu.so") == f"gpu.so:{prefix}/lib/libintelocl.so"


def test_cuda_alone_imports_and_compiles(wheel, tmp_path):
    """With the SYCL packages absent."""
    install(wheel, tmp_path)
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if entry.name.startswith(("cuda", "llvmlite", "ml_dtypes", "numpy", "opt_einsum", "safetensors", "tqdm")):
            (tmp_path / SITE / entry.name).symlink_to(entry)
    code = """
import importlib.util, numpy as np, xetile as xt, xetile.runtime.cuda.libraries
assert not any(map(importlib.util.find_spec, ("dpctl", "dpnp", "numba", "numba_dpex")))
[getattr(xt, name) for name in (*xt.__all__, "tensor", "tile", "layout") if name != "patch_dpnp"]
with xt.compiling_for("sm_90") as kernels:
    xt.nn.softmax(xt.einsum("ab,bc", *np.empty((2, 256, 256), xt.bfloat16)))
print([b"wgmma" in kernel.code for kernel in kernels])
"""
    assert python(tmp_path, code) == "[True, False]"
    assert "absent" in run(tmp_path / "bin/xetile", "info", cwd=tmp_path)


def test_a_missing_runtime_is_harmless(wheel, tmp_path):
    assert python(install(wheel, tmp_path), SHOW, OCL_ICD_FILENAMES="gpu.so") == "gpu.so"
