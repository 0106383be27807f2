"""Matrix products, in each form that xetile offers."""

import functools
import itertools
import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any
from unittest import mock

import numpy as np

import xetile as xt
from xetile.base.dtypes import FLOAT8
from xetile.cli.bench.cases import Case
from xetile.cli.bench.operations import epilogues
from xetile.cli.bench.work import Array, Host, Inputs, Judge, Way, Work, alike, by_numpy, ends, near, wide
from xetile.linalg.autotune.reference import Reference


def matmul(xp: Array, a: Array, b: Array) -> Array:
    return xp.matmul(a, b)


def _by_columns(b: Array) -> Array:
    """cuBLAS has its fast kernels for 8-bit types only for such a B. A copy, if one is needed, counts."""
    return b.mT.contiguous().mT


def _qlinear(torch: Array, a: Array, b: Array, one: Array, zero: Array) -> Array:
    """The way to oneDNN's int8 product that needs no AVX-512 VNNI. It wants a packed weight, and gives float32."""
    onednn = torch.ops.onednn
    packed = onednn.qlinear_prepack(b.mT.contiguous(), list(a.shape))  # It ignores a weight's strides.
    return onednn.qlinear_pointwise(a, 1.0, 0, packed, one, zero, None, 1.0, 0, torch.float32, "none", [], "")


def _peers(new: Inputs, batched: bool) -> dict[str, Way]:
    def with_scales(torch: Array, a: Array, b: Array) -> tuple[Array, ...]:
        return a, b, torch.ones(1, device=a.device), torch.zeros(1, dtype=torch.int64)

    def scaled(torch: Array, a: Array, b: Array, one: Array, _: Array) -> Array:
        return torch._scaled_mm(a, _by_columns(b), one, one, out_dtype=torch.bfloat16)

    if new.dtype in FLOAT8:
        return {"numpy": Way(matmul), "torch": Way(scaled, with_scales, devices=("card",))}
    if new.name not in ("int8", "uint8"):
        return alike(matmul)
    ways = {"numpy": Way(matmul), "dpnp": Way(lambda xp, a, b: xp.matmul(a, b, dtype="int32"))}
    if new.name == "int8" and not batched:
        ways["torch"] = Way(lambda xp, a, b: xp._int_mm(a, b))
        ways["torch by columns"] = Way(lambda xp, a, b: xp._int_mm(a, _by_columns(b)), devices=("card",))
        ways["torch qlinear"] = Way(_qlinear, with_scales, devices=("cpu",))
    return ways


def _bare(xp: Array, a: Array, b: Array, *_: Array) -> Array:
    return xp.gemm(a, b)


def _plan(xp: Array, a: Array, b: Array, tune: object = None) -> tuple[Array, ...]:
    return xp.plan_gemm(a, b, tune=tune), a, b


def _unsplit(xp: Array, a: Array, b: Array) -> tuple[Array, ...]:
    return _plan(xp, a, b, xp.plan_gemm(a, b).tune | {"dispatch_policy": "default", "global_kslicing_ratio": 1})


def _tuned(xp: Array, a: Array, b: Array) -> tuple[Array, ...]:
    """The winner stays out of the user's tuning file. It is timed again, so its luck in the search does not count."""
    with tempfile.TemporaryDirectory() as home, mock.patch.dict(os.environ, XETILE_HOME=home):
        return _plan(xp, a, b, xp.autotune(a, b, budget=15))


def _run(xp: Array, function: Callable[..., Array], *arrays: Array) -> Array:
    return function(*arrays)


_YARDSTICKS = {
    "float32": Way(_bare, lambda xp, *arrays: [xp.asarray(x, "float32") for x in arrays], yardstick=True),
    "unsplit": Way(_run, _unsplit, yardstick=True),
}


def gemm(new: Inputs, beside: str = "", out: bool = False, precision: str = "", **sizes: Any) -> Work:
    case = Case("gemm", **sizes)
    inputs, peers = case.inputs(new.dtype), _peers(new, case.batch > 1)
    options = {"precision": precision or "tf32"} if precision or new.name == "tf32" else {}
    ours = Way(lambda xp, a, b: xp.gemm(a, b, **options)) if options else Way(lambda xp, a, b: xp.gemm(a, b))
    if out:
        ours = Way(lambda xp, a, b, c: xp.gemm(a, b, out=c), lambda xp, a, b: (a, b, xp.zeros(shape, like=a)))
        shape = *inputs[0].shape[:-1], inputs[1].shape[-1]
        peers = dict.fromkeys(peers, Way(lambda xp, a, b, c: xp.matmul(a, b, out=c), lambda xp, a, b: (a, b, a @ b)))
    if beside:
        peers[f"xetile {beside}"] = _YARDSTICKS[beside]

    def check(a: Host, b: Host) -> Judge:
        reference = Reference(a, b, bits=10 * (new.name == "tf32"), boolean=new.name == "bool", brief=True)
        return lambda results: reference.fault(results[0])

    return Work(inputs, ours, peers, check, case.operations_in(new.dtype))


def gram(new: Inputs, rows: int, columns: int, outer: bool = False) -> Work:
    """`x.T @ x`, or the `outer` product `x @ x.T`."""

    def formula(xp: Array, x: Array) -> Array:
        return xp.matmul(x, x.T) if outer else xp.matmul(x.T, x)

    def check(x: Host) -> Judge:
        left = x if outer else x.T
        return near(wide(ends(left)) @ wide(left).T, new.tolerance, ends)

    operations = rows * columns * (rows if outer else columns) * (4 if new.dtype.kind == "c" else 1)
    return Work([new(rows, columns)], Way(formula), alike(formula), check, operations)


def _as(ours: Way, new: Inputs, **sizes: Any) -> Work:
    """The product, by another of our ways."""
    return replace(gemm(new, **sizes), ours=ours)


def autotune(new: Inputs, **sizes: Any) -> Work:
    """The cost model's choice, beside the autotuner's."""
    return replace(_as(Way(_run, _plan), new, **sizes), peers={"xetile tuned": Way(_run, _tuned)})


def growing(new: Inputs, n: int, k: int, most: int = 4096) -> Work:
    """Each call has one more row than the last."""

    def lengths(xp: Array, a: Array, b: Array) -> tuple[Array, ...]:
        return a, b, itertools.cycle(range(16, most))

    way = Way(lambda xp, a, b, rows: xp.matmul(a[: next(rows)], b), lengths)
    check = by_numpy(lambda xp, a, b: a[:16] @ b, new.tolerance)
    return Work([new(most, k), new(k, n)], way, dict.fromkeys(alike(matmul), way), check, streams=False)


def fused(new: Inputs, epilogue: Sequence[str] = (), addend: bool = False, **sizes: Any) -> Work:
    """With `addend`, the product is `2 * a @ b + 3 * c`. `a` is scaled so that the sums are near 1."""
    case = Case("fused", **sizes)
    a, b = case.inputs(new.dtype)
    matrix = new(*a.shape[:-1], b.shape[-1])
    kinds = ["matrix"] * addend + [epilogues.STEPS[name].operand for name in epilogue]
    operands = [matrix if kind == "matrix" else new(b.shape[-1]) for kind in kinds if kind]
    inputs, steps = [a._replace(scale=6 * case.k**-0.5), b, *operands], epilogues.chain(epilogue)
    flat = case.batch == 1
    if addend:
        ours = Way(lambda xp, a, b, c, *rest: xp.gemm(a, b, c, 2, 3, steps(*rest)))
        formula = epilogues.followed(lambda xp, a, b, c: 2 * xp.matmul(a, b) + 3 * c, 3, epilogue)
        name = "addmm" if flat else "baddbmm"
        torch = epilogues.followed(lambda xp, a, b, c: getattr(xp, name)(c, a, b, beta=3, alpha=2), 3, epilogue, True)
    else:
        ours = Way(lambda xp, a, b, *rest: xp.gemm(a, b, epilogue=steps(*rest)))
        formula, torch = epilogues.followed(matmul, 2, epilogue), epilogues.followed(matmul, 2, epilogue, True)
    biased = flat and not addend and epilogue[0] == "bias"
    if biased:
        torch = epilogues.followed(lambda xp, a, b, c: xp.addmm(c, a, b), 3, epilogue[1:], True)
    peers = alike(formula, torch, fusable=True) | {"xetile bare": Way(_bare, yardstick=True)}
    if biased and epilogue[1:2] in (["gelu"], ["relu"]):
        use_gelu = epilogue[1] == "gelu"
        inside = epilogues.followed(
            lambda xp, a, b, c: xp._addmm_activation(c, a, b, use_gelu=use_gelu), 3, epilogue[2:], True
        )
        peers["torch cuBLASLt"] = Way(inside, devices=("card",))

    def check(a: Host, b: Host, *rest: Host) -> Judge:
        def part(x: Host) -> Host:
            return x if x.ndim == 1 else ends(x if flat else x[-1])

        exact = formula(np, wide(part(a)), wide(b if flat else b[-1]), *(wide(part(x)) for x in rest))
        return near(wide(exact), 0.04 if "requantize" in epilogue else new.tolerance, part)

    return Work(inputs, ours, peers, check, case.operations)


def _laid_out(w: Array, weights: str) -> Array:
    if weights == "packed":
        return xt.pack(w)
    return xt.quantize(w, 8, format="fp8") if weights == "fp8" else xt.quantize(w, int(weights.removeprefix("int")))


def _int4_of_torch(torch: Array, a: Array, b: Array) -> tuple[Array, ...]:
    """The arguments of PyTorch's own kernel. Its speed does not depend on the codes, so they are random."""
    (k, n), group = b.shape, 128
    codes = torch.randint(256, (n, k // 2), dtype=torch.uint8, device=b.device)
    scales = torch.rand(k // group, n, 2, dtype=a.dtype, device=b.device)
    return a, torch._convert_weight_to_int4pack(codes, 8), group, scales


def weighted(new: Inputs, m: int, n: int, k: int, weights: str) -> Work:
    """A product with packed or quantised weights. The peers have the plain ones, as a linear layer stores them."""

    def check(a: Host, b: Host) -> Judge:
        stored = xt.asnumpy(_laid_out(xt.asarray(b), weights))
        return near(wide(ends(a)) @ stored.astype(np.float32), max(new.tolerance, 1e-4), ends)

    ours = Way(lambda xp, a, b: xp.gemm(a, b), lambda xp, a, b: (a, _laid_out(b, weights)))
    peers = {name: way._replace(yardstick=weights != "packed") for name, way in alike(matmul).items()}
    if weights == "int4" and new.name == "bf16":
        int4 = Way(lambda xp, *x: xp._weight_int4pack_mm(*x), _int4_of_torch)
        peers["torch int4"] = int4._replace(yardstick=True, devices=("card",))
    return Work([new(m, k), new(k, n, transposed=True)], ours, peers, check, 2 * m * n * k)


def optimized(new: Inputs, m: int, n: int, k: int) -> Work:
    """A linear layer after `xetile.torch.optimize`, beside the same layer before."""

    def layer(xp: Array, a: Array, b: Array) -> tuple[Array, ...]:
        import torch

        linear = torch.nn.Linear(k, n, bias=False, device="meta")
        linear.weight = torch.nn.Parameter(b.mT, requires_grad=False)
        model = torch.nn.Sequential(linear)
        return xt.torch.optimize(model) if xp is xt else model, a

    way = Way(_run, layer)
    return replace(_as(way, new, m=m, n=n, k=k, trans_b=True), peers={"torch": way})


def grouped(new: Inputs, experts: int, m: int, n: int, k: int) -> Work:
    """Each expert's share of the rows is drawn from an exponential distribution."""
    shares = np.random.default_rng(m).dirichlet(np.ones(experts))
    sizes = np.random.default_rng(experts).multinomial(m, shares).astype(np.int32)
    stops = sizes.cumsum().tolist()
    spans = [(g, slice(stop - size, stop)) for g, (size, stop) in enumerate(zip(sizes, stops, strict=True)) if size]

    def loop(xp: Array, a: Array, b: Array, out: Array) -> Array:
        for g, rows in spans:
            xp.matmul(a[rows], b[g], out=out[rows])
        return out

    def check(a: Host, b: Host, _: Host) -> Judge:
        chosen = [spans[0], spans[len(spans) // 2], spans[-1]]
        exact = np.stack([wide(a[rows.stop - 1]) @ wide(b[g]) for g, rows in chosen])
        return near(exact, new.tolerance, lambda x: x[[rows.stop - 1 for _, rows in chosen]])

    looped = Way(loop, lambda xp, a, b, _: (a, b, xp.empty((m, n), dtype=a.dtype, device=a.device)))
    peers = dict.fromkeys(("dpnp", "numpy", "torch"), looped)
    peers["torch grouped"] = Way(
        lambda xp, a, b, stops: xp._grouped_mm(a, b, stops),
        lambda xp, a, b, sizes: (a, b, sizes.cumsum(0, dtype=xp.int32)),
        devices=("card",),
    )
    inputs = new(m, k), new(experts, k, n, transposed=True), sizes
    return Work(inputs, Way(lambda xp, *x: xp.grouped_gemm(*x)), peers, check, 2 * m * n * k, streams=False)


def _recorded(xp: Array, a: Array, b: Array) -> tuple[Array, ...]:
    return (xp.record(lambda: xp.gemm(a, b)),)


OPERATIONS: dict[str, Callable[..., Work]] = {
    "gemm": gemm,
    "gemm.epilogue": fused,
    "gemm.weights": weighted,
    "matmul.gram": gram,
    "matmul.growing": growing,
    "grouped_gemm": grouped,
    "autotune": autotune,
    "plan_gemm": functools.partial(_as, Way(_run, _plan)),
    "record": functools.partial(_as, Way(_run, _recorded)),
    "torch.gemm": functools.partial(_as, Way(lambda xp, a, b: xp.torch.gemm(a, b))),
    "torch.optimize": optimized,
}
