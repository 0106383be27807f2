"""The tutorial's programs, on every target. Each checks its own result."""

import re
import runpy
from pathlib import Path

import pytest
from support import GPUS

import xetile as xt
from xetile.targets.cuda.offline import assemble
from xetile.tuning import store

PAGE = Path(__file__).parents[2] / "docs" / "kernels.md"


@pytest.fixture
def script(monkeypatch, tmp_path):
    monkeypatch.setattr(store, "path", lambda: tmp_path / "tuning.json")
    (path := tmp_path / "tutorial.py").write_text("\n".join(re.findall(r"(?s)```python\n(.*?)```", PAGE.read_text())))
    return path


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", *GPUS])
def test_the_programs_are_right(emulate, target, script, capsys):
    emulate(target)
    runpy.run_path(str(script))
    assert capsys.readouterr().out == "request 0 has the pages [[4 0 2]]\nrequest 1 has the pages [[5 0 0]]\n"
    assert store.path().exists() == (target == "cpu")  # the emulator's times mean nothing


@pytest.mark.slow
@pytest.mark.sycl
def test_none_spills_on_sm_90(script):
    with xt.compiling_for("sm_90") as kernels:  # nothing runs, so the assertions are left out
        exec(compile(script.read_text(), script, "exec", optimize=1), {})
    spills = {kernel.name: assemble(kernel.code).spill_size for kernel in kernels}
    assert {"linear", "attention", "grouped", "paged_attention"} < spills.keys() and not any(spills.values()), spills
