"""The layers of `xetile.nn`, other than attention."""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

import xetile as xt
from xetile.cli.bench.operations import epilogues
from xetile.cli.bench.work import Array, Formula, Inputs, Sizes, Way, Work, alike, by_autograd, by_numpy

_EPS = 1e-5


def softmax_of(xp: Array, x: Array, axis: int = -1) -> Array:
    powers = xp.exp(x - xp.amax(x, axis=axis, keepdims=True))
    return powers / xp.sum(powers, axis=axis, keepdims=True)


def _mean(xp: Array, x: Array) -> Array:
    return xp.mean(x, axis=-1, keepdims=True)


def _rows(new: Inputs, inputs: Sequence[Array], ours: Formula, formula: Formula, torch: Formula, sampled: int) -> Work:
    return Work(inputs, Way(ours), alike(formula, torch, fusable=True), by_numpy(formula, new.tolerance, sampled))


def softmax(new: Inputs, shape: Sizes, axis: int = -1) -> Work:
    return _rows(
        new,
        [new(*shape, scale=8)],
        lambda xp, x: xp.nn.softmax(x, axis),
        lambda xp, x: softmax_of(xp, x, axis),
        lambda xp, x: xp.softmax(x, axis),
        sampled=int(axis % len(shape) > 0),
    )


def softmax_backward(new: Inputs, shape: Sizes) -> Work:
    return _rows(
        new,
        [new(*shape)] * 2,
        lambda xp, dy, y: xp.nn.softmax_backward(dy, y),
        lambda xp, dy, y: y * (dy - xp.sum(dy * y, axis=-1, keepdims=True)),
        lambda xp, dy, y: xp._softmax_backward_data(dy, y, -1, y.dtype),
        sampled=2,
    )


def rms_of(xp: Array, x: Array, weight: Array) -> Array:
    return x / xp.sqrt(_mean(xp, x * x) + _EPS) * weight


def rms_norm(new: Inputs, shape: Sizes) -> Work:
    return _rows(
        new,
        [new(*shape), new(shape[-1])],
        lambda xp, x, weight: xp.nn.rms_norm(x, weight, _EPS),
        rms_of,
        lambda xp, x, weight: xp.rms_norm(x, shape[-1:], weight, _EPS),
        sampled=1,
    )


def layer_norm(new: Inputs, shape: Sizes) -> Work:
    return _rows(
        new,
        [new(*shape), new(shape[-1]), new(shape[-1])],
        lambda xp, x, weight, bias: xp.nn.layer_norm(x, weight, bias),
        lambda xp, x, weight, bias: rms_of(xp, x - _mean(xp, x), weight) + bias,
        lambda xp, x, weight, bias: xp.layer_norm(x, shape[-1:], weight, bias),
        sampled=1,
    )


def layer_norm_backward(new: Inputs, shape: Sizes) -> Work:
    """Each library has the statistics of its own forward pass."""

    def statistics(xp: Array, dy: Array, x: Array, weight: Array) -> tuple[Array, ...]:
        if xp is xt:
            return dy, x, *xp.nn.layer_norm(x, return_stats=True)[1:], weight
        if xp.__name__ == "torch":
            return dy, x, *xp.native_layer_norm(x, shape[-1:], weight, weight, _EPS)[1:], weight
        return dy, x, _mean(xp, x), 1 / xp.sqrt(xp.var(x, axis=-1, keepdims=True) + _EPS), weight

    def formula(xp: Array, dy: Array, x: Array, mean: Array, rstd: Array, weight: Array) -> Array:
        normal, slope = (x - mean) * rstd, dy * weight
        dx = rstd * (slope - _mean(xp, slope) - normal * _mean(xp, slope * normal))
        return dx, xp.sum(dy * normal, axis=0), xp.sum(dy, axis=0)

    def in_torch(xp: Array, dy: Array, x: Array, mean: Array, rstd: Array, weight: Array) -> Array:
        return xp.ops.aten.native_layer_norm_backward(dy, x, shape[-1:], mean, rstd, weight, weight, [True] * 3)

    peers = {name: way._replace(prepare=statistics) for name, way in alike(formula, in_torch).items()}
    ours = Way(lambda xp, *x: xp.nn.layer_norm_backward(*x), statistics)
    check = by_numpy(lambda xp, *x: formula(xp, *statistics(xp, *x)), new.tolerance)
    return Work([new(*shape), new(*shape), new(shape[-1])], ours, peers, check)


def rms_norm_backward(new: Inputs, shape: Sizes) -> Work:
    """PyTorch's forward pass is made beforehand, and autograd runs its backward one."""

    def statistics(xp: Array, dy: Array, x: Array, weight: Array) -> tuple[Array, ...]:
        rstd = xp.nn.rms_norm(x, None, _EPS, return_stats=True)[1] if xp is xt else (_mean(xp, x * x) + _EPS) ** -0.5
        return dy, x, rstd, weight

    def formula(xp: Array, dy: Array, x: Array, rstd: Array, weight: Array) -> Array:
        normal, slope = x * rstd, dy * weight
        return rstd * (slope - normal * _mean(xp, slope * normal)), xp.sum(dy * normal, axis=0)

    peers = {name: way._replace(prepare=statistics) for name, way in alike(formula).items()}
    peers["torch"] = by_autograd(lambda xp, x, weight: xp.rms_norm(x, shape[-1:], weight, _EPS))
    ours = Way(lambda xp, *x: xp.nn.rms_norm_backward(*x), statistics)
    check = by_numpy(lambda xp, *x: formula(xp, *statistics(xp, *x)), new.tolerance)
    return Work([new(*shape), new(*shape), new(shape[-1])], ours, peers, check)


def reduce_rows(new: Inputs, shape: Sizes, op: str = "sum") -> Work:
    def formula(xp: Array, x: Array) -> Array:
        return xp.sum(x, 0) if op == "sum" else xp.amax(x, 0)

    return _rows(new, [new(*shape)], lambda xp, x: xp.nn.reduce_rows(x, op), formula, formula, sampled=0)


def gemm_softmax(new: Inputs, m: int, n: int, k: int) -> Work:
    peers = alike(lambda xp, a, b: softmax_of(xp, a @ b), lambda xp, a, b: xp.softmax(a @ b, -1), fusable=True)
    peers["xetile apart"] = Way(lambda xp, a, b: xp.nn.softmax(xp.gemm(a, b)), yardstick=True)
    ours, check = Way(lambda xp, a, b: xp.nn.gemm_softmax(a, b)), by_numpy(peers["numpy"].call, new.tolerance, 1)
    return Work([new(m, k, scale=12 * k**-0.5), new(k, n)], ours, peers, check, 2 * m * n * k)


def mlp(new: Inputs, rows: int, width: int, hidden: int, activation: str = "relu", gated: bool = False) -> Work:
    step = epilogues.STEPS[activation]

    def layer(activate: Formula) -> Formula:
        def formula(xp: Array, x: Array, w1: Array, w2: Array, w3: Array = None) -> Array:
            inner = activate(xp, x @ w1)
            return (inner * (x @ w3) if gated else inner) @ w2

        return formula

    def ours(xp: Array, x: Array, w1: Array, w2: Array, w3: Array = None) -> Array:
        return xp.nn.mlp(x, w1, w2, activation=activation, w3=w3)

    def apart(xp: Array, x: Array, w1: Array, w2: Array, *gates: Array) -> Array:
        steps = [getattr(xp.epilogue, activation)(), *(xp.epilogue.multiply(xp.gemm(x, w3)) for w3 in gates)]
        return xp.gemm(xp.gemm(x, w1, epilogue=steps), w2)

    peers = alike(layer(step.formula), layer(step.in_torch or step.formula), fusable=True)
    peers["xetile apart"] = Way(apart, yardstick=True)
    inputs = new(rows, width, scale=12 * width**-0.5), new(width, hidden), new(hidden, width)
    check, operations = by_numpy(layer(step.formula), new.tolerance, 1), 2 * rows * width * hidden * (2 + gated)
    return Work([*inputs, *[new(width, hidden)] * gated], Way(ours), peers, check, operations)


def gru(new: Inputs, steps: int, batch: int, width: int, hidden: int, layers: int) -> Work:
    def stacked(weights: Sequence[Array]) -> list[Sequence[Array]]:
        return [weights[start : start + 4] for start in range(0, len(weights), 4)]

    def formula(xp: Array, x: Array, first: Array, *weights: Array) -> Array:
        sigmoid = epilogues.STEPS["sigmoid"].formula
        for h, (w_x, w_h, b_x, b_h) in zip(first, stacked(weights), strict=True):
            states = []
            for from_x in x @ w_x.T + b_x:
                from_h = h @ w_h.T + b_h
                reset, update = xp.split(sigmoid(xp, from_x[:, :-hidden] + from_h[:, :-hidden]), 2, axis=1)
                fresh = xp.tanh(from_x[:, -hidden:] + reset * from_h[:, -hidden:])
                h = fresh + update * (h - fresh)
                states.append(h)
            x = xp.stack(states)
        return x

    def module(torch: Array, x: Array, first: Array, *weights: Array) -> tuple[Array, ...]:
        model = torch.nn.GRU(width, hidden, layers, device=x.device, dtype=x.dtype).requires_grad_(False)
        for parameter, weight in zip(model.parameters(), weights, strict=True):
            parameter.copy_(weight)
        return model, x, first

    def split(xp: Array, x: Array, first: Array, *weights: Array) -> tuple[Array, ...]:
        parts = [[w[start : start + hidden] for start in range(0, 3 * hidden, hidden)] for w in weights]
        gates = [[(u.T, v.T, b, c) for u, v, b, c in zip(*layer, strict=True)] for layer in stacked(parts)]
        return list(x), list(first), gates

    def apart(xp: Array, inputs: list[Array], first: list[Array], gates: list[Array]) -> Array:
        states = first.copy()
        for x in inputs:
            for layer in range(layers):
                states[layer] = _cell(states[layer - 1] if layer else x, states[layer], gates[layer])
        return states[-1]

    sides = [side for layer in range(layers) for side in ([hidden if layer else width], [hidden], [], [])]
    weights = [new(3 * hidden, *side, scale=2 * hidden**-0.5) for side in sides]
    peers = alike(formula) | {"torch": Way(lambda xp, model, x, first: model(x, first)[0], module)}
    peers["xetile apart"] = Way(apart, split, yardstick=True)
    ours = Way(lambda xp, x, first, *weights: xp.nn.gru(x, stacked(weights), first)[0])
    operations = 6 * steps * batch * hidden * sum(map(sum, sides))
    inputs = new(steps, batch, width), new(layers, batch, hidden), *weights
    return Work(inputs, ours, peers, by_numpy(formula, new.tolerance), operations)


def _blend(fresh: Array, update: Array, old: Array) -> Array:
    return fresh + update * (old - fresh)


def _cell(x: Array, h: Array, gates: Sequence[Sequence[Array]]) -> Array:
    """One step of a GRU as six products, with the gates in their epilogues."""
    ep = xt.epilogue
    from_x = [xt.gemm(x, w, epilogue=[ep.bias(b)]) for w, _, b, _ in gates]
    reset, update = (xt.gemm(h, gates[i][1], from_x[i], epilogue=[ep.bias(gates[i][3]), ep.sigmoid()]) for i in (0, 1))
    fresh = ep.bias(gates[2][3]), ep.multiply(reset), ep.residual(from_x[2]), ep.tanh()
    return xt.gemm(h, gates[2][1], epilogue=[*fresh, ep.apply(_blend, update, h)])


def conv2d(
    new: Inputs, n: int, h: int, w: int, c: int, k: int, r: int, s: int, stride: int, pad: int | Sizes, groups: int = 1
) -> Work:
    """There are `n` images of `h` × `w` × `c`, and `k` filters of `r` × `s`. PyTorch tries both of its layouts."""
    above, beside = padding = (pad, pad) if isinstance(pad, int) else tuple(pad)
    rows, columns = (h + 2 * above - r) // stride + 1, (w + 2 * beside - s) // stride + 1

    def exact(xp: Array, images: Array, filters: Array) -> Array:
        padded = np.pad(images, [(0, 0), (above, above), (beside, beside), (0, 0)])
        total = np.zeros((groups, len(images) * rows * columns, k // groups))
        for i, j in itertools.product(range(r), range(s)):
            pixels = padded[:, i::stride, j::stride][:, :rows, :columns].reshape(-1, groups, c // groups)
            total += pixels.swapaxes(0, 1) @ filters[:, i, j].reshape(groups, k // groups, -1).mT
        return total.swapaxes(0, 1).reshape(-1, rows, columns, k)

    last = Way(
        lambda xp, x, y: xp.conv2d(x, y, None, stride, padding, 1, groups),
        lambda xp, *arrays: [x.permute(0, 3, 1, 2) for x in arrays],
        lambda result: result.transpose(0, 2, 3, 1),
    )
    first = last._replace(prepare=lambda xp, *arrays: [x.contiguous() for x in last.prepare(xp, *arrays)])
    ours = Way(lambda xp, x, y: xp.nn.conv2d(x, y, stride, padding, 1, groups))
    inputs = new(n, h, w, c), new(k, r, s, c // groups)
    operations = 2 * n * rows * columns * math.prod(inputs[1].shape)
    peers, check = {"torch": last, "torch channels first": first}, by_numpy(exact, new.tolerance, 1)
    return Work(inputs, ours, peers, check, operations, streams=stride == 1)


_ROWS = softmax, softmax_backward, rms_norm, rms_norm_backward, layer_norm, layer_norm_backward, reduce_rows
_LAYERS = *_ROWS, gemm_softmax, mlp, gru, conv2d
OPERATIONS: dict[str, Callable[..., Work]] = {f"nn.{layer.__name__}": layer for layer in _LAYERS}
