"""Names in place of enums, and what bad input is told."""

import numpy as np
import pytest

from xetile import hardware as hw
from xetile.hardware.enums import as_member


@pytest.mark.parametrize("value", ["global", "global_", hw.mem_space.global_])
def test_global_goes_by_either_spelling(value):
    assert as_member(hw.mem_space, value, "space") is hw.mem_space.global_


@pytest.mark.parametrize("element", [2, np.int8(2), "bf16", "bfloat16", np.float16, np.dtype("u2")])
def test_an_element_is_a_size_or_a_type(element):
    assert hw.load_message(element, 1024, "cached", "cached").descriptor == 0x03F80203


def test_small_numpy_integers_do_not_overflow():
    assert hw.atomic_message("fadd", 4, np.int8(16), "uncached", "write_back").descriptor == 0x04040593
    assert hw.get_tdesc("tf32", 0, np.int8(100), 1, np.int8(100)).decode().width == 400


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: hw.get_cache_hint("writeback"), ValueError, "hint='writeback'.*nearest is 'write_back'.*streaming"),
        (lambda: hw.get_argument_type("bf16"), ValueError, "nearest is 'BF16'"),
        (lambda: hw.get_fence_op(hw.cache_hint.none), TypeError, "op must be a fence_op.*evict"),
        (lambda: hw.get_fence_scope(3), TypeError, "scope must be a fence_scope"),
        (lambda: hw.get_load_cache_hint_code("cached", None), TypeError, "l2 must be a cache_hint"),
        (lambda: hw.get_store_cache_hint_code("cached", "cached"), ValueError, r"store.*\(streaming, write_back\)"),
        (lambda: hw.get_atomic_opcode("fmin"), ValueError, "op=fmin.*iadd, fadd or fmax"),
        (lambda: hw.get_execSize_code(True), TypeError, "lanes must be an integer"),
        (lambda: hw.get_element_size_code("complex128"), ValueError, "element size in bytes=16"),
        (lambda: hw.mma_argument_type(np.float64), ValueError, "dtype=float64 has no DPAS form"),
        (lambda: hw.TDescriptor([0] * 15), ValueError, "16 values, not 15"),
        (lambda: hw.TDescriptor([-1] * 16), ValueError, r"words\[0\]=-1"),
        (lambda: hw.get_tensor_pitch_x([0] * 16), TypeError, "desc must be a TDescriptor"),
        (lambda: hw.set_tensor_pitch_x(hw.TDescriptor(), 2**32), ValueError, "pitch_x=4294967296"),
        (lambda: hw.set_tensor_width_x(hw.TDescriptor(), 1.0), TypeError, "width_x must be an integer"),
        (lambda: hw.set_tensor_offset_y(hw.TDescriptor(), 2**31), ValueError, "offset_y=2147483648"),
        (lambda: hw.set_tensor_base_address(hw.TDescriptor(), 2**32, bits=32), ValueError, "address="),
        (lambda: hw.set_tensor_base_address(hw.TDescriptor(), 0, bits=16), ValueError, "bits=16.*32, 64"),
        (lambda: hw.get_tdesc(4, 0, 2**30, 1, 16), ValueError, "width=1073741824"),
        (lambda: hw.get_tdesc(4, 0, 16, 1, 16, block_height=257), ValueError, "block_height=257"),
        (lambda: hw.get_tdesc(4, 0, 16, 1, 16, block_width=8, space="local"), ValueError, "have no block"),
        (lambda: hw.load_message(2, 1025), ValueError, "elements=1025.*1 to 1024"),
        (lambda: hw.load_message(4, 16, transpose=True, vnni=True), ValueError, "cannot be combined"),
        (lambda: hw.store_message(4, 129), ValueError, "elements=129.*1 to 128"),
        (lambda: hw.atomic_message("iadd", 1, 16), ValueError, "2, 4, 8"),
    ],
)
def test_bad_input_is_named(call, error, text):
    with pytest.raises(error, match=text):
        call()
