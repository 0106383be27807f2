"""The examples and the docs' snippets in new processes, from a cache that others have filled."""

import json
import os
from pathlib import Path

import pytest
from processes import start
from test_docs import ROOT, SNIPPETS

SCRIPT = """
    import json, os, runpy
    if os.environ["NUMBA_FIRST"] == "True":
        import numba
    for arguments in json.loads(os.environ["PROGRAMS"]):
        sys.argv = arguments
        sys.path.insert(0, os.path.dirname(arguments[0]))
        runpy.run_path(arguments[0], run_name="__main__")
    print("all ran")
"""


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["examples", "snippets"])
def test_each_runs_again_with_and_without_numba(kind, tmp_path):
    examples = ROOT / "examples"
    programs = [
        [examples / "llama.py", "--tokens", 2],
        [examples / "gpt2.py", "distilbert/distilgpt2", "--tokens", 2],
        [examples / "tile_gemm.py"],
    ]
    programs += [[path] for path in sorted(examples.glob("xetla/[01]*.py"))]
    if kind == "snippets":
        pages = sorted(filter(SNIPPETS.get, SNIPPETS), key="dpex.md".__eq__)  # That page imports numba.
        programs = [[tmp_path / f"{name}.py"] for name in pages]
        for name, (path,) in zip(pages, programs, strict=True):
            path.write_text("\n".join(SNIPPETS[name]))
    (tmp_path / "kernels").symlink_to(Path(os.environ["XETILE_HOME"], "kernels"))
    environment = {
        "XETILE_HOME": tmp_path,  # A page may autotune.
        "PROGRAMS": json.dumps([list(map(str, x)) for x in programs]),
        "PYTHONPATH": f"{ROOT}:{examples}",
    }
    for numba_first in True, False:
        process = start(SCRIPT, tmp_path, NUMBA_FIRST=numba_first, **environment)
        try:
            output, errors = process.communicate(timeout=900)
        finally:
            process.kill()
        assert process.returncode == 0 and output.endswith("all ran\n"), errors
