"""One route leads to SPIR-V on every Python and every llvmlite, and numba is no part of it."""

import re
import sys

import numpy as np
import pytest
from processes import run

from xetile.cli.compile import schedule_for
from xetile.targets.spirv import translation
from xetile.targets.spirv.builtins import SpirvBuiltins

OP_UNDEF, OP_CONSTANT = 1, 43
KERNEL = """
target triple = "spir64-unknown-unknown"
@local = internal addrspace(3) global [4096 x i32] undef

define spir_kernel void @kernel(i32 addrspace(1)* %out, i32 %n) {{
{}
  ret void
}}
"""
CONSTANT_ADDRESSES = """
  %place = getelementptr inbounds [4096 x i32], [4096 x i32] addrspace(3)* @local, i64 0, i64 777
  store volatile i32 %n, i32 addrspace(3)* %place
  %address = ptrtoint i32 addrspace(3)* %place to i32
  %sum = add i32 %address, 12345
  store i32 %sum, i32 addrspace(1)* %out
"""
# The optimiser makes this a switch on three bits.
NARROW_SWITCH = """
  %low = and i32 %n, 7
  switch i32 %low, label %done [i32 1, label %one
                                i32 6, label %six]
one:
  store volatile i32 1, i32 addrspace(1)* %out
  br label %done
six:
  store volatile i32 %n, i32 addrspace(1)* %out
  store volatile i32 6, i32 addrspace(1)* %out
  br label %done
done:
"""


def instructions(body):
    """Of the kernel's SPIR-V, each as its opcode and its operands."""
    builtins = SpirvBuiltins(None, 1)
    words = np.frombuffer(translation.to_spirv(KERNEL.format(body), builtins), "u4").tolist()[5:]
    while words:
        length, opcode = divmod(words[0], 1 << 16)
        yield opcode, words[1:length]
        words = words[length:]


@pytest.fixture
def texts(monkeypatch):
    """Each text that the translator is given, with the cache off."""
    seen, translated = [], translation.translated
    monkeypatch.setenv("XETILE_CACHE_MB", "0")
    monkeypatch.setattr(translation, "translated", lambda text, *rest: seen.append(text) or translated(text, *rest))
    return seen


def is_optimised(text):
    return "tail call" in text or " nuw " in text


@pytest.mark.parametrize(
    ("arch", "dtype", "size"), [("pvc", "bf16", 4096), ("dg2", "int8", 300), ("bmg", "fp32", 99), ("mtl", "fp16", 512)]
)
def test_the_translator_takes_a_product_as_it_is_optimised(texts, arch, dtype, size):
    staged = schedule_for(arch, dtype, size, size, size).launch.staged()
    translation.to_spirv(staged.source, staged.emitter.builtins)
    assert not is_optimised(staged.source)
    assert list(map(is_optimised, texts)) == [True]


def test_constant_addresses_reach_the_translator():
    code = list(instructions(CONSTANT_ADDRESSES))
    constants = {operands[2] for opcode, operands in code if opcode == OP_CONSTANT}
    assert OP_UNDEF not in dict(code)
    assert constants & {777, 4 * 777} and 12345 in constants


def test_a_width_that_spirv_lacks_is_kept_from_the_translator(texts):
    assert list(instructions(NARROW_SWITCH))
    assert not any(re.search(r"\bi3\b", text) for text in texts)


def test_what_the_translator_rejects_is_translated_as_it_was_written(monkeypatch):
    translated = translation.translated
    staged = schedule_for("pvc", "bf16", 64, 64, 64).launch.staged()
    monkeypatch.setattr(translation, "_optimise", lambda *_: None)
    plain = translation.to_spirv(staged.source, staged.emitter.builtins)
    monkeypatch.undo()

    def rejecting(text, extensions):
        return translated(text.replace("spir64", "x86_64") if is_optimised(text) else text, extensions)

    monkeypatch.setattr(translation, "translated", rejecting)
    assert translation.to_spirv(staged.source, staged.emitter.builtins) == plain


def test_a_product_never_imports_numba_and_runs_before_and_after_it(tmp_path):
    pytest.importorskip("numba")
    script = """
        square()
        with xt.compiling_for("pvc"):
            xt.gemm(*np.ones((2, 64, 64), xt.bfloat16))
        assert not any(name.startswith("numba") for name in sys.modules)
        import numba
        assert numba.njit(lambda x: np.sqrt(x).sum())(np.full(100, 4.0)) == 200
        square(dtype="f8")
    """
    run(script, tmp_path, XETILE_HOME=tmp_path, XETILE_DIRECT=0)


@pytest.mark.skipif(sys.version_info < (3, 12), reason="numba-dpex has a release for this Python")
def test_xetile_dpex_says_why_it_is_missing():
    with pytest.raises(ImportError, match=r"use Python 3.11, or write the kernel with @tile.kernel"):
        import xetile.dpex  # noqa: F401
