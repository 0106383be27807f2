"""A built wheel and a git URL install, and work outside the checkout, with no environment variable to set."""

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

JOB = """
import sys
import numpy as np
import xetile as xt
from xetile import tile

@tile.kernel
def doubled(x, out):
    tile.store(out, 0, 0, tile.load(x, 0, 0, (4, 16)) * 2)

def job(dtype):
    a, b = np.random.default_rng(0).integers(-9, 9, (2, 600, 600)).astype(dtype)
    np.testing.assert_array_equal(xt.gemm(a, b), a.astype("f8") @ b.astype("f8"))
    out = np.zeros((4, 16), dtype)
    doubled[1](a, out)
    np.testing.assert_array_equal(out, 2 * a[:4, :16])

job("f4")
assert "numba" not in sys.modules
import numba
assert numba.njit(lambda x: x + 1)(1) == 2
job("f8")
print(xt.__file__)
"""


def run(*command, cwd, **variables):
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("OCL_ICD_", "PYTHONPATH"))}
    done = subprocess.run(command, cwd=cwd, env=kept | variables, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def python(prefix, code, **variables):
    return run(prefix / "bin/python", "-c", code, cwd=prefix, XETILE_HOME=str(prefix / "home"), **variables)


def pip_install(prefix, *arguments):
    return run(sys.executable, "-m", "pip", "--python", prefix / "bin/python", "install", *arguments, cwd=prefix)


def environment(prefix):
    run(sys.executable, "-m", "venv", "--without-pip", prefix, cwd=prefix)
    return prefix


def install(wheel, prefix):
    """With none of its dependencies."""
    pip_install(environment(prefix), "--no-deps", "--no-index", wheel)
    return prefix


def install_beside_our_packages(source, prefix):
    """In a new environment with links to this one's 3 GB of packages. With no index, pip can change none of them.

    Intel's libraries are found relative to the prefix, so `lib` and `bin` are linked as well as site-packages.
    No `.pth` file is, and nothing of this environment's own xetile.
    """
    environment(prefix)
    ours = Path(sys.prefix)
    for folder, place in ((ours / "lib", "lib"), (ours / "bin", "bin"), (Path(sysconfig.get_path("purelib")), SITE)):
        for entry in folder.iterdir():
            link = prefix / place / entry.name
            if not (link.exists() or entry.suffix == ".pth" or "xetile" in entry.name or entry.name == "__pycache__"):
                link.symlink_to(entry)
    output = pip_install(prefix, "--no-index", "--no-build-isolation", source)
    assert f"Successfully installed xetile-{metadata.version('xetile')}" in output.splitlines()
    return prefix


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from a source distribution, so that both must be complete."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT, cwd=folder)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def prefix(wheel, tmp_path_factory):
    return install_beside_our_packages(wheel, tmp_path_factory.mktemp("env"))


@pytest.fixture
def prefix_from_git(wheel, tmp_path, tmp_path_factory):
    """The repository is made of the source distribution, so that it has the changes that are not yet committed."""
    run("tar", "--extract", "--strip-components=1", "--file", next(wheel.parent.glob("*.tar.gz")), cwd=tmp_path)
    git = "git", "-c", "user.name=xetile", "-c", "user.email=xetile@example.com", "-c", "commit.gpgsign=false"
    for command in ["init"], ["add", "."], ["commit", "--no-verify", "--message", "Add xetile"]:
        run(*git, *command, cwd=tmp_path)
    return install_beside_our_packages(f"git+{tmp_path.as_uri()}", tmp_path_factory.mktemp("env"))


@pytest.mark.parametrize("installed", ["prefix", "prefix_from_git"])
def test_a_product_and_a_tile_kernel_before_and_after_numba(request, installed):
    prefix = request.getfixturevalue(installed)
    (prefix / "job.py").write_text(JOB)
    location = run(prefix / "bin/python", "job.py", cwd=prefix, XETILE_HOME=str(prefix / "home"))
    assert Path(location).resolve().is_relative_to(prefix.resolve())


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
    """The Python under the environment may have a runtime, as in conda, so it is hidden before the `.pth` file runs."""
    code = f"import site, sys; sys.base_prefix = 'elsewhere'; site.main(); assert '_xetile_icd' in sys.modules; {SHOW}"
    command = install(wheel, tmp_path) / "bin/python", "-S", "-c", code
    assert run(*command, cwd=tmp_path, OCL_ICD_FILENAMES="gpu.so") == "gpu.so"
