"""pip finds releases that suit both xetile and what its users have. These tests ask the package index."""

import json
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]


def resolved(*arguments):
    """The version of each package that pip would install."""
    command = sys.executable, "-m", "pip", "install", "--dry-run", "--quiet", "--no-build-isolation", "--report", "-"
    done = subprocess.run([*command, *arguments], cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return {x["metadata"]["name"]: x["metadata"]["version"] for x in json.loads(done.stdout)["install"]}


def stand_in(release, pins, folder):
    """A wheel of PyTorch for XPU that has nothing but its requirements."""
    version = f"{release}.0+xpu"
    requirements = "".join(f"Requires-Dist: {name}=={pinned}\n" for name, pinned in pins.items())
    path = folder / f"xpu_stand_in-{version}-py3-none-any.whl"
    files = {
        "METADATA": f"Metadata-Version: 2.1\nName: xpu_stand_in\nVersion: {version}\n{requirements}",
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    with zipfile.ZipFile(path, "w") as wheel:
        for name, text in files.items():
            wheel.writestr(f"xpu_stand_in-{version}.dist-info/{name}", text)
    return path


@pytest.mark.parametrize("file", sorted(ROOT.glob("tests/xpu/torch-*.txt")), ids=lambda file: file.stem)
def test_beside_pytorch_for_xpu(file, tmp_path):
    pins = dict(line.split("==") for line in file.read_text().splitlines() if not line.startswith("#"))
    versions = resolved("--ignore-installed", ".", stand_in(file.stem.removeprefix("torch-"), pins, tmp_path))
    assert {"xpu_stand_in", "xetile", "dpnp"} <= versions.keys()
    assert {name: versions[name] for name in pins} == pins
    assert versions["onemkl-sycl-vm"] == pins["mkl"]  # dpnp needs this part of oneMKL, and PyTorch does not pin it


def test_all_the_extras_together():
    pytest.importorskip("torch", reason="pip would download gigabytes of PyTorch; `make peers` installs it")
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert "xetile" in resolved(f".[{','.join(extras)}]")
