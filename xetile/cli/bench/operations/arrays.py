"""Making, converting and laying out arrays."""

import functools
from collections.abc import Callable

import xetile as xt
from xetile.cli.bench.work import Array, Inputs, Sizes, Way, Work, alike, by_numpy

_COPY = {"xetile copy": Way(lambda xp, x, *_: xp.permute(x, (0, 1)), yardstick=True)}


def zeros(new: Inputs, shape: Sizes) -> Work:
    """NumPy and PyTorch on a CPU may leave the work to the first touch of each page."""
    peers = alike(lambda xp, x: xp.zeros_like(x))
    check = by_numpy(peers["numpy"].call, 0)
    return Work([new(*shape)], Way(lambda xp, x: xp.zeros(shape, like=x)), peers, check, streams=False)


def asarray(new: Inputs, shape: Sizes) -> Work:
    """A conversion to float32 on the device."""
    peers = alike(lambda xp, x: x.astype("float32"), lambda xp, x: x.float())
    check = by_numpy(lambda xp, x: x, 1e-7, 1)
    return Work([new(*shape)], Way(lambda xp, x: xp.asarray(x, "float32")), peers, check)


def _lay_out(function: str, tolerance: float, new: Inputs, shape: Sizes) -> Work:
    """No library has the same layout, so the yardstick is a copy. The result is checked once it is expanded again."""

    def call(xp: Array, w: Array) -> Array:
        return getattr(xp, function)(w)

    return Work([new(*shape)], Way(call), _COPY, by_numpy(lambda xp, w: w, tolerance, 1))


def dequantize(new: Inputs, shape: Sizes) -> Work:
    ours = Way(lambda xp, weights: weights.dequantize(new.dtype), lambda xp, w: [xt.quantize(w, 8)])
    return Work([new(*shape)], ours, _COPY, by_numpy(lambda xp, w: w, 0.01, 1))


OPERATIONS: dict[str, Callable[..., Work]] = {
    "zeros": zeros,
    "asarray": asarray,
    "pack": functools.partial(_lay_out, "pack", 0),
    "quantize": functools.partial(_lay_out, "quantize", 1 / 13),  # Half a step of 4 bits is 1/14 of the largest.
    "quantize.dequantize": dequantize,
}
