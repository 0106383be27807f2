"""What is no race against a peer: first calls, memory, and how time grows. Run it as `python bench/costs.py`."""

import functools
import os
import statistics
import subprocess
import sys
import tempfile
import tracemalloc

import dpctl
import dpnp
import numpy as np

import xetile as xt
from xetile import tensor
from xetile.cli.bench import Case, operands, race
from xetile.cli.bench.cases import workload
from xetile.runtime.sycl.device import device_of

_FIRST_CALL = """
import sys, time, dpnp, xetile as xt
a, gemm = dpnp.ones((256, 256), dtype="f4"), xt.gemm
a.sycl_queue.wait()
start = time.perf_counter()
result = gemm(a, a)
a.sycl_queue.wait()
seconds = time.perf_counter() - start
assert (result == 256).all()
print(seconds, int("xetile.targets.spirv.code" in sys.modules))
"""


def _scratch_bytes(queue: dpctl.SyclQueue) -> int:
    return sum(block.nbytes for block in device_of(queue).stream.workspaces.values())


def first_call() -> None:
    """In new processes, with dpnp and xetile already imported."""
    cold, warm = [], []
    for _ in range(5):
        with tempfile.TemporaryDirectory() as home:
            for times, compiles in (cold, 1), (warm, 0):
                environment = os.environ | {"XETILE_HOME": home}
                output = subprocess.check_output([sys.executable, "-c", _FIRST_CALL], env=environment)
                seconds, loaded_compiler = map(float, output.split())
                if loaded_compiler != compiles:
                    raise RuntimeError("the compiler must be loaded to compile a kernel, and only then")
                times.append(seconds)
    print(f"A first call: {statistics.median(cold):.2f} s with an empty cache, {statistics.median(warm):.2f} s from it")


def scratch() -> None:
    a = dpnp.ones((8192, 8192), dtype="f4", sycl_queue=dpctl.SyclQueue())
    if not (xt.gemm(a, a) == 8192).all():
        raise RuntimeError("a wrong result at 8192³")
    print(f"Scratch memory at 8192³: {_scratch_bytes(a.sycl_queue) / 2**20:.0f} MiB")
    most = 0
    for case in workload("contractions"):
        terms = case["einsum"].replace("->", ",").split(",")
        a, b, c = (tensor.TensorDescriptor([case["extents"][mode] for mode in term], order="C") for term in terms)
        operation = tensor.OperationDescriptor.contraction(a, terms[0], b, terms[1], c, terms[2])
        most = max(most, tensor.estimate_workspace_size(tensor.Context(), operation))
    print(f"Scratch memory of a contraction, at most: {most / 2**20:.0f} MiB")


def _awaited_product(a: dpnp.ndarray, b: dpnp.ndarray) -> object:
    return xt.matmul(a, b), a.sycl_queue.wait()


def growth() -> None:
    """Ten times the work, along each axis in turn."""
    usual, calls = {"batch": 1, "m": 512, "n": 1024, "k": 1024}, {}
    for axis in "", *usual:
        case = Case(axis, **{name: size * (10 if name == axis else 1) for name, size in usual.items()})
        a, b = map(xt.asarray, operands(case, np.dtype("f4")))
        calls[axis] = functools.partial(_awaited_product, a, b)
    seconds = race(calls, 7, pause=0)
    print("The time at ten times", ", ".join(f"{axis}: {seconds[axis] / seconds['']:.1f}×" for axis in usual))
    tracemalloc.start()
    for call in calls.values():
        call()
    extra = tracemalloc.get_traced_memory()[1] + _scratch_bytes(a.sycl_queue)
    tracemalloc.stop()
    print(f"Memory beyond operands and result, at most, in those: {extra / 2**20:.0f} MiB")


if __name__ == "__main__":
    growth()
    first_call()
    scratch()
