"""What a call costs beyond its arithmetic."""

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator

import dpctl
import dpnp
from measuring import Figure, awaited, checked, normal, speedups

import xetile as xt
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


def latency() -> Iterator[Figure]:
    host = normal(16, 16)
    a, out = xt.asarray(host), xt.asarray(host)
    plan = xt.plan_gemm(a, a, out=out)
    ours = {"xt.matmul": lambda: xt.matmul(a, a), "a reused plan": lambda: plan(a, a, out=out)}
    seconds, ratios = speedups(
        awaited(lambda: dpnp.matmul(a, a)), {name: checked(call, host, host) for name, call in ours.items()}
    )
    yield Figure("16 x 16, called and awaited: dpnp.matmul", seconds * 1e6, "us")
    for name, ratio in ratios.items():
        yield Figure(
            f"16 x 16, called and awaited: {name}, time over dpnp.matmul's",
            ratio,
            "x",
            most=0.4 if "plan" in name else 1,
        )


def brief() -> Iterator[Figure]:
    import torch

    a, b = normal(512, 512), normal(512, 16)
    (x, y), tensors = map(xt.asarray, (a, b)), [torch.from_numpy(z) for z in (a, b)]
    peers = {"numpy": lambda: a @ b, "torch": lambda: torch.matmul(*tensors), "dpnp": awaited(lambda: x @ y)}
    ratios = speedups(checked(lambda: xt.gemm(x, y), a, b), peers)[1]
    yield Figure("512 x 16 x 512, called and awaited, over the best peer", min(ratios.values()), "x", 0.6)


def first_call() -> Iterator[Figure]:
    """In new processes, with dpnp and xetile already imported."""
    cold, warm = [], []
    for _ in range(5):
        with tempfile.TemporaryDirectory() as home:
            for times, compiles in (cold, 1), (warm, 0):
                output = subprocess.check_output(
                    [sys.executable, "-c", _FIRST_CALL], env=os.environ | {"XETILE_HOME": home}
                )
                seconds, loaded_compiler = map(float, output.split())
                if loaded_compiler != compiles:
                    raise RuntimeError("the compiler must be loaded to compile a kernel, and only then")
                times.append(seconds)
    yield Figure("first call, with an empty cache", statistics.median(cold), "s", most=3)
    yield Figure("first call, from the disk cache", statistics.median(warm), "s", most=0.5)


def scratch() -> Iterator[Figure]:
    queue = dpctl.SyclQueue()
    a = dpnp.ones((8192, 8192), dtype="f4", sycl_queue=queue)
    if not (xt.gemm(a, a) == 8192).all():
        raise RuntimeError("a wrong result at 8192 x 8192 x 8192")
    yield Figure(
        "scratch memory at 8192 x 8192 x 8192",
        sum(block.nbytes for block in device_of(queue).stream.workspaces.values()) / 2**20,
        "MiB",
        most=64,
    )


def numpy_call() -> Iterator[Figure]:
    a = normal(16, 16)
    x = xt.asarray(a)
    checked(lambda: xt.gemm(a, a), a, a)
    seconds, ratios = speedups(lambda: xt.gemm(a, a), {"dpnp": checked(lambda: xt.gemm(x, x), a, a)}, 25, 0)
    yield Figure(
        "16 x 16 on NumPy's arrays, time over that on dpnp's, awaited",
        1 / ratios["dpnp"],
        "x",
        most=1 + 20e-6 / (seconds * ratios["dpnp"]),
    )
