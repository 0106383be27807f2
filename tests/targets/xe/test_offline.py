import subprocess

import pytest

from xetile.runtime.offline import compile_offline, parse_report

HEADER = b"\x03\x02\x23\x07" + bytes(16)
ZE_INFO = """\
---
version:         '1.73'
kernels:
  - name:            gemm_big
    execution_env:
      grf_count:       128
      has_stack_calls: true
      simd_size:       32
      private_size:    96
      spill_size:      640
  - name:            gemm
    user_attributes:
      intel_reqd_sub_group_size: 16
    execution_env:
      grf_count:       256
      simd_size:       16
      slm_size:        1024
  - name:            old
    execution_env:
      grf_count:       128
      simd_size:       8
    per_thread_memory_buffers:
      - type:            scratch
        usage:           spill_fill_space
        size:            64
      - type:            global
        usage:           private_space
        size:            32
kernels_misc_info:
  - name:            gemm
    args_info:
...
"""
NESTED = """\
L0:
(W)     mov (1|M0)     r1.0<1>:d  0:w
L16:
        mad (16|M0)    r2.0<1>:f  r2.0<1;0>:f  r3.0<1;0>:f  r4.0<1>:f
(f0.0)  goto.b (16|M0) L48  L16
L48:
        add (16|M0)    r5.0<1>:d  r5.0<1;1,0>:d  1:w
L64:
        send.ugm (1|M0)  r10   r8  null:0  0x0  0x03F80283  {$6} // wr:1+0, rd:31; load_block2d.ugm.d16v.a64.ca.ca
        send.ugm (1|M0)  null  r6  null:0  0x0  0x02080203  {$5} // wr:1+0, rd:0; load_block2d.ugm.d16.a64.ca.ca
        sync.nop       null  {$6.dst}
        dpas.8x8 (16|M0)  r50:f  r50:f  r10:bf  r44.0:bf  {Atomic}
        dpas.8x8 (16|M0)  r58:f  r58:f  r10:bf  r48.0:bf  {$4}
(W&f0.0) jmpi          L64
L160:
(W&~f1.0) jmpi         L48
(W)     send.ugm (1|M0)  r7  r0  null:0  0x0  0x0210161F  {$1} // wr:1+0, rd:1; fence.ugm.evict.gpu
(W)     send.gtwy (1|M0) null  r127  null:0  0x0  0x02000010  {EOT} // wr:1+0, rd:0; end of thread
        illegal
"""


def sketch(text):
    """A report from assembly written on one line."""
    lines = (line if line.endswith(":") or line.startswith("(") else f"  {line}" for line in text.split("; "))
    return parse_report("gemm", ZE_INFO, "\n".join(lines))


@pytest.mark.parametrize(
    ("kernel", "figures"),
    [
        ("gemm", (16, 256, 0, 0, 1024, False)),
        ("gemm_big", (32, 128, 640, 96, 0, True)),
        ("old", (8, 128, 64, 32, 0, False)),
    ],
)
def test_figures_belong_to_the_named_kernel(kernel, figures):
    r = parse_report(kernel, ZE_INFO, NESTED)
    assert (r.simd_size, r.grf_count, r.spill_size, r.private_size, r.slm_size, r.has_stack_calls) == figures


def test_an_unknown_kernel_is_told_the_known_ones():
    with pytest.raises(ValueError, match=r"kernel='gem'.*gemm_big, gemm, old"):
        parse_report("gem", ZE_INFO, NESTED)


def test_loops_and_messages():
    report = parse_report("gemm", ZE_INFO, NESTED)
    assert len(report.instructions) == 13
    assert [len(loop) for loop in report.loops] == [2, 6]
    loop = report.main_loop
    assert [loop.count(name) for name in ("dpas", "dpas.8x8", "send", "send.slm", "mov")] == [2, 2, 2, 0, 0]
    assert loop.messages == {"load_block2d.ugm.d16v.a64.ca.ca": 1, "prefetch_block2d.ugm.d16.a64.ca.ca": 1}
    assert report.instructions.messages - loop.messages == {"fence.ugm.evict.gpu": 1, "end of thread": 1}


@pytest.mark.parametrize(
    ("text", "loops", "main"),
    [
        pytest.param("L0:; mad; (f0.0) while L0; L1:; mad; mad; (f0.0) while L1", [2, 3], 3, id="most mad"),
        pytest.param("L0:; dpas; (f0.0) jmpi L0; L1:; dpas; dpas; (f0.0) jmpi L1", [2, 3], 2, id="first dpas"),
        pytest.param("L0:; dpas; (f0.0) jmpi L0; add; (f1.0) jmpi L0", [4], 4, id="two ways back"),
        pytest.param("L0:; dpas; L1:; mad; (f0.0) jmpi L1; (f1.0) jmpi L0", [2], 4, id="dpas around a loop"),
        pytest.param("L0:; mad; (W&f0.0) jmpi L1; add; (W) jmpi L0; L1:; mov", [4], 4, id="exit in the middle"),
        pytest.param(
            "L0:; mad; (f0.0) jmpi L0; (f1.0) jmpi L2; L1:; dpas; send {EOT}; L2:; mov; (W) jmpi L1",
            [2],
            2,
            id="a block out of line",
        ),
    ],
)
def test_main_loop(text, loops, main):
    report = sketch(text)
    assert [len(loop) for loop in report.loops] == loops
    assert len(report.main_loop) == main


def test_straight_code_has_no_main_loop():
    with pytest.raises(ValueError, match="no loop"):
        len(sketch("(W&f0.0) jmpi L1; dpas; L1:; mov").main_loop)


def test_doubles_and_calls_are_seen_in_the_code():
    assert sketch("add (8|M0) r1.0<1>:df r2.0<1;1,0>:df 1.0:df").uses_double
    assert not sketch("add (8|M0) r1.0<1>:d r2.0<1;1,0>:f // not :df").uses_double
    assert sketch("calla (8|M0) r127.0 r60.0").has_stack_calls


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        ("warning: in kernel 'gemm': Stack call has been detected", True),
        ("warning: in kernel 'gemm_big': Stack call has been detected", False),
        ("warning: undefined symbol _Z3foov", True),
        ("Build succeeded.", False),
    ],
)
def test_calls_are_seen_in_the_log(log, expected):
    assert parse_report("gemm", ZE_INFO, NESTED, log).has_stack_calls == expected


def test_bad_input_and_a_missing_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(TypeError, match="spirv must be the module's bytes"):
        compile_offline("gemm.spv", "gemm", "pvc")
    with pytest.raises(ValueError, match="magic number"):
        compile_offline(b"", "gemm", "pvc")
    with pytest.raises(RuntimeError, match="ocloc is not on PATH"):
        compile_offline(HEADER, "gemm", "pvc")


@pytest.mark.parametrize(
    ("script", "seconds", "text"),
    [
        ("echo no such shape >&2; exit 3", 60, r"status 3\):\nno such shape"),
        ("echo nothing written", 60, "nothing written"),
        ("exec sleep 30", 0.05, "did not finish in 0.05 s"),
    ],
)
def test_a_failing_compiler_raises_with_its_log(monkeypatch, tmp_path, script, seconds, text):
    (tmp_path / "ocloc").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "ocloc").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setattr("xetile.targets.xe.ocloc.TIMEOUT_SECONDS", seconds)
    with pytest.raises(RuntimeError, match=text):
        compile_offline(HEADER, "gemm", "pvc")


SOURCE = """
float missing(float);
kernel void calls(global float *a) { a[get_global_id(0)] = missing(a[0]); }

__attribute__((intel_reqd_sub_group_size(16)))
kernel void sums(global float *a, int n) {
    local float staged[64];
    int i = get_global_id(0);
    staged[i & 63] = a[i];
    barrier(CLK_LOCAL_MEM_FENCE);
    float total = 0;
    __attribute__((opencl_unroll_hint(1)))
    for (int k = 0; k < n; k++) total = fma(a[i + k], staged[k & 63], total);
    a[i] = total;
}
"""


@pytest.fixture(scope="module")
def module(tmp_path_factory, ocloc):
    folder = tmp_path_factory.mktemp("opencl")
    (folder / "two.cl").write_text(SOURCE)
    arguments = ["compile", "-file", "two.cl", "-device", "pvc", "-spv_only", "-output", "two", "-output_no_suffix"]
    subprocess.run(["ocloc", *arguments], cwd=folder, check=True, capture_output=True, timeout=120)
    return (folder / "two.spv").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("device", ["pvc", "bmg", "dg2", "mtl"])
def test_a_real_build(module, device):
    report = compile_offline(module, "sums", device, "-cl-intel-256-GRF-per-thread")
    assert (report.simd_size, report.grf_count, report.slm_size, report.spill_size) == (16, 256, 256, 0)
    assert not report.has_stack_calls
    assert not report.uses_double
    assert report.main_loop.count("mad") == 1
    assert sorted(message[:8] for message in report.main_loop.messages.elements()) == ["load.slm", "load.ugm"]


@pytest.mark.slow
def test_a_real_unresolved_call(module):
    assert compile_offline(module, "calls", "pvc").has_stack_calls


@pytest.mark.slow
def test_a_real_unknown_device(module):
    with pytest.raises(RuntimeError, match="device='voodoo2' failed"):
        compile_offline(module, "sums", "voodoo2")
