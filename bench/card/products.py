"""Products beside cuBLAS. Both take the same random operands, and our result is checked."""

import functools
import itertools

import numpy as np
import torch
from racing import ROTATED_BYTES, Cases, Race, is_near, normal, on_host, rotating

import xetile as xt
from xetile import epilogue as ep
from xetile.cli.bench.cases import workloads
from xetile.linalg.autotune.search import _varied
from xetile.linalg.gemm import describe
from xetile.linalg.planning import schedule

TUNING_SECONDS, CANDIDATES = 2, 16  # for each shape, whose first candidates are compiled beforehand
TYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "int8": torch.int8, "tf32": torch.float32, "f32": torch.float32}


def operands(case, dtype):
    """As `xetile.cli.bench.operands`, but made on the card."""

    def matrix(rows, cols, transposed):
        x = normal(*(case.batch,) * (case.batch > 1), *((cols, rows) if transposed else (rows, cols)), dtype=dtype)
        return x.mT if transposed else x

    if case.order == "F":
        return matrix(case.n, case.k, case.trans_b), matrix(case.k, case.m, case.trans_a)
    return matrix(case.m, case.k, case.trans_a), matrix(case.k, case.n, case.trans_b)


def is_product(result, a, b, sums=2.0**-17):
    """In about 64 rows, of the first matrix, one in the middle and the last, against float64."""
    rows = torch.linspace(0, a.shape[-2] - 1, 61, device="cuda").long().unique()
    for index in {0, len(a) // 2, -1} if a.ndim > 2 else [...]:
        left, right = a[index][rows].double(), b[index].double()
        exact, size = left @ right, left.abs() @ right.abs()
        bound = torch.finfo(result.dtype).eps * exact.abs() + sums * size if result.is_floating_point() else 0
        if not ((result[index][rows] - exact).abs() <= bound).all():
            return False
    return True


def each_shape(make) -> Cases:
    return {case.name: functools.partial(make, case) for case in workloads()}


def plain(name: str) -> Cases:
    def make(case):
        tf32 = torch.backends.cuda.matmul.allow_tf32 = name == "tf32"
        (a, b), peer = operands(case, TYPES[name]), torch._int_mm if name == "int8" else torch.matmul
        try:
            peer(a, b)
        except RuntimeError:  # its int8 product takes no batch, few rows, or odd sizes
            return None
        return Race(
            lambda: xt.gemm(a, b, precision="tf32" if tf32 else None),
            {"": lambda: peer(a, b)},
            lambda result: is_product(result, a, b, 2.0 ** (-10 if tf32 else -17)),
            case.operations,
        )

    return each_shape(make)


def _fused_in_torch(a, b, bias, residual):
    product = torch.addmm(bias, a, b) if a.ndim == 2 else a @ b + bias
    return torch.nn.functional.gelu(product, approximate="tanh") + residual


def fused() -> Cases:
    torch._dynamo.config.recompile_limit = 64
    forms = {"eager": _fused_in_torch, "compiled": torch.compile(_fused_in_torch, dynamic=True)}

    def make(case):
        a, b = operands(case, torch.bfloat16)
        bias, residual = normal(b.shape[-1]), normal(*a.shape[:-1], b.shape[-1])
        chain, first = [ep.bias(bias), ep.gelu(), ep.residual(residual)], (0,) * (a.ndim - 2)
        exact = _fused_in_torch(a[first][:64].double(), b[first].double(), bias.double(), residual[first][:64])
        return Race(
            lambda: xt.gemm(a, b, epilogue=chain),
            {name: functools.partial(form, a, b, bias, residual) for name, form in forms.items()},
            lambda result: is_near(result[first][:64], exact),
            case.operations,
        )

    return each_shape(make)


def float8() -> Cases:
    """With a scale for each tensor, and with sums that the peer, too, moves to float32 as it goes."""

    def make(m, n, k):
        a, b = normal(m, k, dtype=torch.float8_e4m3fn), normal(n, k, dtype=torch.float8_e4m3fn).T
        scales = [torch.tensor(x, device="cuda") for x in (0.5, 2.0)]
        return Race(
            lambda: xt.gemm(a, b, epilogue=[ep.scale(x) for x in scales]),
            {"": lambda: torch._scaled_mm(a, b, *scales, out_dtype=torch.bfloat16)},
            lambda result: is_product(result, a.bfloat16(), b.bfloat16(), 2.0**-12),
            2 * m * n * k,
        )

    shapes = (4096,) * 3, (6144,) * 3, (8192,) * 3, (4096, 14336, 4096), (8192, 4096, 16384), (16384, 8192, 4096)
    return {" x ".join(map(str, shape)): functools.partial(make, *shape) for shape in shapes}


def decoding() -> Cases:
    """The weights of the workloads' decoding shapes, in groups of 128."""

    def make(m, n, k):
        a, w = normal(m, k), [normal(n, k).T for _ in range(-(-ROTATED_BYTES // (2 * n * k)))]
        small = [xt.quantize(w[at % len(w)]) for at in range(-(-ROTATED_BYTES * 2 // (n * k)))]
        return Race(
            lambda at=0: xt.gemm(a, small[at]),
            {"": lambda at=0: a @ w[at % len(w)]},
            lambda result: is_product(result, a, small[0].dequantize()),
            timer=rotating(len(small)),
        )

    sides = {(x.n, x.k) for x in workloads() if x.order == "C" and x.batch == 1 and x.m <= 16}
    return {f"{m} x {n} x {k}": functools.partial(make, m, n, k) for n, k in sorted(sides) for m in (1, 4, 16)}


def grouped() -> Cases:
    """Each expert's share of the rows is drawn from an exponential distribution."""

    def make(count, m, n, k):
        sizes = np.random.default_rng(count).multinomial(m, np.random.default_rng(m).dirichlet(np.ones(count)))
        a, b, given = normal(m, k), normal(count, n, k).mT, torch.tensor(sizes, dtype=torch.int32, device="cuda")
        ends = given.cumsum(0, dtype=torch.int32)
        return Race(
            lambda: xt.grouped_gemm(a, b, given),
            {"": lambda: torch._grouped_mm(a, b, ends)},
            lambda result: is_near(
                result, torch.cat([x.float() @ y.float() for x, y in zip(a.split(list(sizes)), b, strict=True)])
            ),
            2 * m * n * k,
        )

    layers = (8, 14336, 4096), (16, 6400, 4096), (32, 2880, 2880), (64, 1408, 2048), (128, 1536, 2048), (128, 2048, 768)
    return {
        f"{count} experts, {m} x {n} x {k}": functools.partial(make, count, m, n, k)
        for (count, n, k), m in itertools.product(layers, (512, 4096, 32768))
    }


def candidates() -> Cases:
    def make(case):
        a, b = operands(case, torch.bfloat16)
        problem, _, data = describe(a, b, None, 1, 1, (), None, None, None, None)
        tunes = schedule.choices(schedule.settle(problem, {}, machine := data.device.machine), {}, machine)
        return Race(
            lambda: [xt.plan_gemm(a, b, tune=x) for x in itertools.islice(_varied(tunes), CANDIDATES)], {}, bool
        )

    return each_shape(make)


def tuned() -> Cases:
    def make(case):
        a, b = operands(case, torch.bfloat16)
        untuned = xt.plan_gemm(a, b)
        best = xt.plan_gemm(a, b, tune=xt.autotune(a, b, budget=TUNING_SECONDS))
        return Race(lambda: untuned(a, b), {"": lambda: best(a, b)}, lambda result: is_product(result, a, b))

    return each_shape(make)


def host() -> Cases:
    def make(size):
        a, b = normal(size, size), normal(size, size)
        return Race(
            lambda: xt.gemm(a, b), {"": lambda: torch.matmul(a, b)}, lambda x: is_product(x, a, b), timer=on_host(200)
        )

    return {f"{size} x {size} x {size}": functools.partial(make, size) for size in (64, 1024)}
