"""A user's tile kernel, and the layers of `xetile.nn`, in float32."""

import runpy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import dpnp
import numpy as np
from measuring import Figure, awaited, bandwidth_shares, checked, normal, speedups, summary, verified, workload

import xetile as xt
from xetile import epilogue as ep
from xetile.runtime.sycl import recycling

FEW_CHANNELS = [  # (n, h, w, c), (k, r, s), stride, padding: DeepBench's speech layers, AlexNet's first, and a 1 x 31
    ((4, 161, 700, 1), (32, 5, 20), 2, 0),
    ((8, 48, 480, 1), (16, 3, 3), 1, 1),
    ((8, 224, 224, 3), (64, 11, 11), 4, 2),
    ((4, 128, 256, 2), (32, 3, 31), 1, (1, 15)),
]
GROUPED = [  # and the groups: MobileNetV2's and ConvNeXt's depthwise layers, and two of ResNeXt-50's
    ((8, 112, 112, 32), (32, 3, 3), 1, 1, 32),
    ((8, 56, 56, 144), (144, 3, 3), 2, 1, 144),
    ((8, 14, 14, 576), (576, 3, 3), 1, 1, 576),
    ((8, 28, 28, 192), (192, 7, 7), 1, 3, 192),
    ((8, 56, 56, 128), (128, 3, 3), 1, 1, 32),
    ((8, 14, 14, 512), (512, 3, 3), 1, 1, 32),
]


def tile_gemm() -> Iterator[Figure]:
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples/tile_gemm.py"))
    a, b = normal(1024, 1024), normal(1024, 1024)[::-1].copy()
    left, right, out = xt.asarray(a), xt.asarray(b), dpnp.empty(a.shape, dtype="f4")
    ours = checked(lambda: example["matmul"](left, right, out), a, b)
    ratio = speedups(ours, {"gemm": awaited(lambda: xt.gemm(left, right, out=out))}, 7, 0)[1]["gemm"]
    yield Figure("examples/tile_gemm.py over xt.gemm at 1024 cubed", ratio, "x", 0.5)


def _convolution(images: tuple, filters: tuple, stride: int, padding: object, groups: int = 1) -> float:
    """PyTorch gets the same data in whichever of its two layouts is the faster."""
    import torch

    x, w = normal(*images), normal(*filters, images[-1] // groups)
    last = [torch.from_numpy(y).permute(0, 3, 1, 2) for y in (x, w)]
    layouts = {"last": last, "first": [y.contiguous() for y in last]}
    peers = {name: lambda y=y: torch.conv2d(*y, None, stride, padding, 1, groups) for name, y in layouts.items()}
    left, right = xt.asarray(x), xt.asarray(w)
    exact = peers["last"]().permute(0, 2, 3, 1).numpy()
    ours = verified(lambda: xt.nn.conv2d(left, right, stride, padding, 1, groups), exact)
    seconds, ratios = speedups(ours, peers, 3, 0.1)
    print(f"  {images} {filters} stride {stride}: {seconds * 1e3:.1f} ms, {min(ratios.values()):.2f}x", flush=True)
    return min(ratios.values())


def convolutions() -> Iterator[Figure]:
    layers = [
        (tuple(case[key] for key in "nhwc"), tuple(case[key] for key in "krs"), case["stride"], case["pad"])
        for case in workload("convolutions")
    ]
    ratios = [_convolution(*layer) for layer in layers + FEW_CHANNELS + GROUPED]
    yield from summary("conv2d over PyTorch", ratios, 1.05, 0.7)
    yield from summary("of those, ResNet-50's layers", ratios[: len(layers)], None)


def _attention(shape: tuple[int, ...], causal: bool) -> dict[str, float]:
    import torch

    hosts = list(normal(3, *shape))
    (q, k, v), tensors = map(xt.asarray, hosts), [torch.from_numpy(x) for x in hosts]
    hidden = xt.asarray(np.triu(np.full((shape[2],) * 2, -np.inf, "f4"), 1))

    def in_dpnp() -> object:
        scores = (q * shape[-1] ** -0.5) @ k.mT
        scores = scores + hidden if causal else scores
        powers = dpnp.exp(scores - scores.max(axis=-1, keepdims=True))
        return powers @ v / powers.sum(axis=-1, keepdims=True)

    def in_torch() -> object:
        return torch.nn.functional.scaled_dot_product_attention(*tensors, is_causal=causal)

    ours = verified(lambda: xt.nn.attention(q, k, v, causal=causal), in_torch().numpy())
    return speedups(ours, {"PyTorch": in_torch}, 3)[1] | speedups(ours, {"dpnp": awaited(in_dpnp)}, 1)[1]


def attention() -> Iterator[Figure]:
    for shape, causal in ((4, 16, 1024, 64), False), ((2, 12, 1003, 76), True):
        for peer, ratio in _attention(shape, causal).items():
            yield Figure(
                f"attention {shape}{', causal,' * causal} over {peer}", ratio, "x", 3 if peer == "dpnp" else 0.85
            )


def rows() -> Iterator[Figure]:
    """The last shape's result is too large to be recycled, so its time includes the first touch of each page."""
    for shape in (16384, 768), (3072, 4096), (8192, 4096):
        host = normal(*shape)
        x, weight = xt.asarray(host), xt.asarray(host[0])
        powers, centred = np.exp(host), host - host.mean(1, keepdims=True)
        cases = {
            "softmax": (lambda: xt.nn.softmax(x), powers / powers.sum(1, keepdims=True)),
            "layer norm": (
                lambda: xt.nn.layer_norm(x, weight, weight),
                (centred / host.std(1, keepdims=True) + 1) * host[0],
            ),
        }
        for name, (call, exact) in cases.items():
            ours = verified(call, exact)
            if x.nbytes > recycling.MOST:
                ratio = speedups(ours, {"copy": awaited(x.copy)}, 5, 0)[1]["copy"]
                yield Figure(f"{name} {shape}, share of the bandwidth of dpnp's copy to a new array", ratio, "", 0.7)
            else:
                plain, streaming = bandwidth_shares(ours, 2 * x.nbytes)
                yield Figure(f"{name} {shape}, share of a plain copy's bandwidth", plain, f"({streaming:.2f})", 0.7)


def chains() -> Iterator[Figure]:
    """At the sizes of XeTLA's examples."""
    a, w, v = normal(8192, 256), normal(256, 256), normal(256, 256)[::-1].copy()
    x, w1, w2 = map(xt.asarray, (a, w, v))
    ours = verified(lambda: xt.nn.mlp(x, w1, w2), np.maximum(a @ w, 0) @ v)
    apart = awaited(lambda: xt.gemm(xt.gemm(x, w1, epilogue=[ep.relu()]), w2))
    yield Figure("the MLP over its two products", speedups(ours, {"apart": apart}, 9, 0)[1]["apart"], "x", 1)
    for steps, batch in (2, 512), (32, 16):
        ratios = _gru(steps, batch)
        yield Figure(f"the GRU of {steps} steps of {batch} over its products, one by one", ratios["whole"], "x", 1)
        yield Figure("  and over two bare products a step, with no gates", ratios["bare"], "x")


def _cell(x: Any, h: Any, gates: list[tuple[Any, ...]]) -> Any:
    """One step of a GRU as six products, with the gates in their epilogues."""
    from_x = [xt.gemm(x, w, epilogue=[ep.bias(b)]) for w, _, b, _ in gates]
    reset, update = (xt.gemm(h, gates[i][1], from_x[i], epilogue=[ep.bias(gates[i][3]), ep.sigmoid()]) for i in (0, 1))
    new = ep.bias(gates[2][3]), ep.multiply(reset), ep.residual(from_x[2]), ep.tanh()
    return xt.gemm(h, gates[2][1], epilogue=[*new, ep.apply(lambda n, z, old: n + z * (old - n), update, h)])


def _gru(steps: int, batch: int, inputs: int = 384, hidden: int = 704) -> dict[str, float]:
    import torch

    model, x, h0 = torch.nn.GRU(inputs, hidden, 3), normal(steps, batch, inputs), normal(3, batch, hidden)
    layers = [[xt.asarray(y.detach().numpy()) for y in layer] for layer in model.all_weights]
    gates = [list(zip(*([part.T for part in dpnp.split(y, 3)] for y in layer), strict=True)) for layer in layers]
    sequence, first = xt.asarray(x), xt.asarray(h0)
    exact = model(torch.from_numpy(x), torch.from_numpy(h0))[0].detach().numpy()

    def whole() -> Any:
        states = list(first)
        for step in sequence:
            for n in range(3):
                states[n] = _cell(states[n - 1] if n else step, states[n], gates[n])
        return states[-1]

    pairs = [(first[n] if n or side else sequence[0], layers[n][side].T) for n in range(3) for side in (0, 1)]
    others = {"whole": verified(whole, exact[-1]), "bare": awaited(lambda: [xt.gemm(*pair) for pair in pairs * steps])}
    return speedups(verified(lambda: xt.nn.gru(sequence, layers, first)[0], exact), others, 5, 0)[1]
