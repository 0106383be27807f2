"""A linear layer's product, for calls that nothing in PyTorch follows."""

import json
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from xetile.core import ALIGNMENT, View
from xetile.core.device import compiling, recording
from xetile.linalg import execution
from xetile.linalg.gemm import describe, gemm
from xetile.linalg.weights.formats import SCALES
from xetile.runtime.openmp import PoolLauncher
from xetile.torch.library import define
from xetile.torch.operators import our_type
from xetile.torch.stored import Stored

_MOST_KNOWN = 1024
_PLAIN = Tensor, torch.nn.Parameter
Repeat = Callable[[list[int]], Tensor]  # It takes the addresses of a call's tensors.

# By the geometry of a call's tensors. It keeps no tensor and no address, so nothing in it can go stale.
_known: dict[Hashable, Repeat] = {}


def _repeat(launch: Callable[[Sequence[int]], None], out: View, dtype: torch.dtype) -> Repeat:
    new = torch.empty((), dtype=dtype, device="cpu").new_empty

    def call(addresses: list[int]) -> Tensor:
        result = new(out.shape)
        launch([*addresses, result.data_ptr()])
        return result

    return call


def _signature(tensors: Sequence[Tensor], addresses: list[int]) -> list[Hashable] | None:
    """None unless all are plain tensors on the host that can be used as they lie. It appends their addresses."""
    signature: list[Hashable] = []
    for x in tensors:
        if type(x) not in _PLAIN or not x.is_cpu or x.is_nested or x.layout is not torch.strided:
            return None
        address = x.data_ptr()
        if not address or address % x.itemsize or x.is_neg() or x.is_conj():
            return None
        addresses.append(address)
        signature += x.shape, x.stride(), x.dtype, address % ALIGNMENT
    return signature


def linear(x: Tensor, weight: Tensor | Stored, bias: Tensor | None) -> Tensor:
    """`x @ weight.T + bias`, in the type of `x`.

    On the host, a small layer takes no longer than `gemm`'s own checks. So a repeated kind of call skips them.
    """
    is_stored = isinstance(weight, Stored)
    tensors = [x, weight.words, weight.scales] if is_stored else [x, weight]
    if bias is not None:
        tensors.append(bias)
    addresses: list[int] = []
    signature = None if compiling.get() or recording.get() is not None else _signature(tensors, addresses)
    key = None if signature is None else (is_stored and weight.layout, *signature)
    if key in _known:
        return _known[key](addresses)
    b = weight.weights() if isinstance(weight, Stored) else weight.t()
    out_dtype = our_type(x.dtype, "the input")
    if key is None:
        return gemm(x, b, bias, out_dtype=out_dtype)
    problem, tune, data = describe(x, b, bias, 1, 1, (), None, out_dtype, None, None)
    launcher = execution.run(problem, tune, data)
    if isinstance(launcher, PoolLauncher):
        if len(_known) >= _MOST_KNOWN:
            _known.clear()
        names = ["a", "b", *["b" + SCALES] * is_stored, *["c"] * (bias is not None), "out"]
        _known[key] = _repeat(launcher.bound(data.values, names), problem.out, x.dtype)
    return data.result()


quantized_linear = define(
    "quantized_linear(Tensor x, Tensor words, Tensor scales, str layout, Tensor? bias) -> Tensor",
    lambda x, words, scales, layout, bias: linear(x, Stored(words, scales, layout), bias),
    lambda x, words, scales, layout, bias: x.new_empty((*x.shape[:-1], json.loads(layout)["shape"][1])),
)
