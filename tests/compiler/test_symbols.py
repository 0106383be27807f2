"""Our machine code is the same whatever else the process has imported, and calls only what the system provides."""

import ctypes

import numpy as np
import pytest
from llvmlite import binding
from processes import run

from xetile.compiler import cache
from xetile.targets.cpu import native, symbols

# numba turns SVML on if it finds the library, which is there once a SYCL kernel has run.
NUMBA = """
import ctypes
ctypes.CDLL(sys.prefix + "/lib/libsvml.so")
import numba
from llvmlite import binding
assert numba.config.USING_SVML == binding.targets.has_svml()
"""
ROOTS = """
from xetile import epilogue as ep

def roots(dtype):
    a = np.full((64, 30), 2, dtype)
    return xt.gemm(a, a.T, epilogue=ep.apply(np.sqrt))

for dtype in "f4", "f8":
    assert (roots(dtype) == np.sqrt(np.array(120, dtype))).all()
x, y = xt.asarray(np.full((2, 64, 576), 3, "f4"))
xt.record(lambda: xt.nn.rms_norm(x, out=y))()
np.testing.assert_allclose(xt.asnumpy(y), 1, rtol=1e-5)
for arch in "pvc", "sm_90":
    with xt.compiling_for(arch) as kernels:
        roots("f4"), roots("f8")
    assert len(kernels) == 2
"""
CALLS = """
declare void @llvm.memcpy.p0i8.p0i8.i64(i8*, i8*, i64, i1)

define void @calls(double* %x, half* %narrow, i128* %wide, i8* %copy, i64 %size) {
  %value = load double, double* %x
  %rest = frem double %value, 3.0
  store double %rest, double* %x
  %half = fptrunc double %value to half
  store half %half, half* %narrow
  %dividend = load i128, i128* %wide, align 8
  %divisor = zext i64 %size to i128
  %quotient = sdiv i128 %dividend, %divisor
  store i128 %quotient, i128* %wide, align 8
  %bytes = bitcast double* %x to i8*
  call void @llvm.memcpy.p0i8.p0i8.i64(i8* %copy, i8* %bytes, i64 %size, i1 false)
  ret void
}
"""
MISSING = """
declare i32 @__svml_sqrtf8_ha()

define i32 @answer() {
  %x = call i32 @__svml_sqrtf8_ha()
  ret i32 %x
}
"""


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("XETILE_HOME", str(tmp_path))
    return tmp_path


def entries(home):
    return {path.name: path.read_bytes() for path in home.glob("kernels/*")}


def test_numba_changes_no_kernel_and_its_process_leaves_a_cache_that_others_can_use(tmp_path):
    pytest.importorskip("numba")
    first, second = tmp_path / "with numba", tmp_path / "without"
    run(NUMBA + ROOTS, tmp_path, XETILE_HOME=first)
    stored = entries(first)
    for home in first, second:
        run(ROOTS, tmp_path, XETILE_HOME=home)
        assert entries(home) == stored


def test_calls_that_llvm_makes_up_go_to_the_systems_libraries(home):
    libm = ctypes.CDLL("libm.so.6")
    binding.add_symbol("fmod", ctypes.cast(libm.hypot, ctypes.c_void_p).value)  # as another user of llvmlite might
    try:
        (address,) = native.functions("calls", lambda: CALLS, "calls")
    finally:
        binding.add_symbol("fmod", ctypes.cast(libm.fmod, ctypes.c_void_p).value)
    arrays = x, narrow, wide, copy = np.array([7.5]), np.zeros(1, "f2"), np.array([0, 8], "u8"), np.zeros(1)
    ctypes.CFUNCTYPE(None, *[ctypes.c_uint64] * 5)(address)(*(array.ctypes.data for array in arrays), 8)
    assert (x.item(), narrow.item(), wide.tolist(), copy.item()) == (1.5, 7.5, [0, 1], 1.5)
    assert {"fmod", "__divti3", "memcpy"} <= symbols.imports(native._object_file("calls", str)).keys()


def test_code_that_needs_a_missing_symbol_is_never_loaded(home):
    assert native.functions("missing", lambda: MISSING, "answer") == [0]


def test_an_entry_that_needs_a_missing_symbol_is_rebuilt(home):
    def answer():
        (address,) = native.functions("answer", lambda: "define i32 @answer() {\nret i32 42\n}", "answer")
        return ctypes.CFUNCTYPE(ctypes.c_int32)(address)()

    assert answer() == 42
    sound = entries(home)
    (path,) = home.glob("kernels/*")
    poisoned = native._host_machine().emit_object(binding.parse_assembly(MISSING))
    path.write_bytes(cache._seal(path.stem, poisoned) + poisoned)
    assert answer() == 42
    assert entries(home) == sound
