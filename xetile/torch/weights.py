"""A linear layer's weight, laid out for its device. That is done again whenever the tensor has changed or moved."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from xetile import epilogue as ep
from xetile.core import ALIGNMENT, View
from xetile.core.device import compiling, recording
from xetile.linalg import execution
from xetile.linalg.gemm import describe, gemm
from xetile.linalg.weights.classes import Weights
from xetile.linalg.weights.packing import pack, quantize
from xetile.runtime.adoption import adopt
from xetile.runtime.openmp import PoolLauncher

_CALLS = 256  # kinds of input that a weight remembers its launches for


class _Form(NamedTuple):
    version: int
    weights: Weights
    calls: dict[Any, Callable[[int], torch.Tensor]]  # from the address of an input on the host, to its result


# By storage, as a compiled graph may hand an operator another tensor over the same memory.
_laid_out: weakref.WeakKeyDictionary[Any, dict[Any, _Form]] = weakref.WeakKeyDictionary()


def laid_out(weight: torch.Tensor, bits: int, group_size: int) -> _Form:
    """`bits` is 0 for packed weights, and `group_size` for one scale in each column."""
    if (forms := _laid_out.get(storage := weight.untyped_storage())) is None:
        forms = _laid_out[storage] = {}
    key = weight.data_ptr(), weight.shape, weight.stride(), weight.dtype, bits, group_size
    version, found = 0 if weight.is_inference() else weight._version, forms.get(key)
    if found is None or found.version != version:
        matrix = adopt(weight, "weight").transpose()
        found = forms[key] = _Form(version, quantize(matrix, bits, group_size or None) if bits else pack(matrix), {})
    return found


def forget(weight: torch.Tensor) -> None:
    _laid_out.pop(weight.untyped_storage(), None)


def _again(launch: Callable[[int, int], None], out: View, dtype: torch.dtype) -> Callable[[int], torch.Tensor]:
    new = torch.empty((), dtype=dtype, device="cpu").new_empty

    def call(address: int) -> torch.Tensor:
        launch(address, (result := new(out.shape)).data_ptr())
        return result

    return call


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, bits: int, group_size: int) -> Any:
    """On the host, a small layer takes no longer than `gemm`'s own checks. So a repeated kind of input skips them."""
    form, key = laid_out(weight, bits, group_size), None
    if type(x) is torch.Tensor and x.is_cpu and not (x.is_neg() or compiling.get() or recording.get() is not None):
        address, added = (
            x.data_ptr(),
            None if bias is None else (bias.data_ptr(), bias.dtype, bias.shape, bias.stride()),
        )
        if (call := form.calls.get(key := (x.shape, x.stride(), x.dtype, address % ALIGNMENT, added))) is not None:
            return call(address)
    given, chain = adopt(x, "the input"), () if bias is None else [ep.bias(bias)]
    if key is None:
        return gemm(given, form.weights, epilogue=chain, out_dtype=given.dtype)
    problem, tune, data = describe(given, form.weights, None, 1, 1, chain, None, given.dtype, None, None)
    if isinstance(launcher := execution.run(problem, tune, data), PoolLauncher):
        if len(form.calls) >= _CALLS:
            form.calls.clear()
        form.calls[key] = _again(launcher.bound(data.values, "a", "out"), problem.out, x.dtype)
    return data.result()
