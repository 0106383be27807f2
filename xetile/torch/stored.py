"""Quantised weights whose memory is PyTorch's tensors, and the operators that read them."""

import contextvars
import functools
import json
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from xetile.core import Backend
from xetile.core.adoption import adopt
from xetile.linalg.weights.classes import QuantizedWeights
from xetile.linalg.weights.formats import SCALES, WORDS, Format
from xetile.linalg.weights.packing import quantize
from xetile.runtime.devices import has_sycl
from xetile.torch.library import define
from xetile.torch.operators import our_type

_P = ParamSpec("_P")
_T = TypeVar("_T")


def _at_once(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """A model's weights get real values in ordinary tensors, even in `compiling_for`, `record` or inference mode."""

    @functools.wraps(function)
    def call(*args: _P.args, **options: _P.kwargs) -> _T:
        with torch.inference_mode(False), torch.no_grad():
            return contextvars.Context().run(function, *args, **options)

    return call


@functools.lru_cache(maxsize=1024)
def _format(layout: str, target: Backend) -> Format:
    facts = json.loads(layout)
    if facts["target"] != str(target):
        raise ValueError(
            f"a layer's weight was quantised for {facts['target']}, and this call is for {target}; "
            "set XETILE_EMULATE before you optimise or load a model"
        )
    return Format.of(facts, target)


class Stored(NamedTuple):
    """The K by N transpose of a layer's weight.

    Where no kernel can run there is no target, and the tensors hold the bytes of the form that is the same for every
    device. That is so on the meta device, and on the host of a program that has only a card.
    """

    words: Tensor
    scales: Tensor
    layout: str  # the format's facts and its target, as JSON, which an operator can take

    @classmethod
    def _of(cls, weights: QuantizedWeights) -> Self:
        words, scales = (weights._device.wrap(weights._parts[part]) for part in (WORDS, SCALES))
        return cls(words, scales, json.dumps(weights._format.facts | {"target": str(weights._format.target)}))

    @classmethod
    def _empty(cls, facts: dict[str, Any]) -> Self:
        return cls(torch.empty(0, device="meta"), torch.empty(0, device="meta"), json.dumps(facts))

    @classmethod
    @_at_once
    def quantized(cls, weight: Tensor, bits: int, group_size: int) -> Self:
        """A `group_size` of 0 gives each output one scale."""
        if weight.is_meta:
            return cls._empty({"shape": weight.shape[::-1], "bits": bits, "group_size": group_size})
        return cls._of(quantize(adopt(weight, "weight").transpose(), bits, group_size or None))

    @classmethod
    @_at_once
    def assembled(cls, facts: dict[str, Any], parts: dict[str, Tensor], device: torch.device) -> Self:
        """The inverse of `taken_apart`."""
        if device.type == "meta":
            return cls._empty(facts)
        if device.type == "cpu" and not has_sycl():
            return cls(parts["elements"].cpu(), parts["scales"].cpu(), json.dumps(facts))
        weights = object.__new__(QuantizedWeights)
        hosts = {name: x.cpu().numpy() for name, x in parts.items()}
        weights._assemble(facts, hosts, adopt(torch.empty(1, device=device), "weight").device, "device")
        return cls._of(weights)

    @property
    def facts(self) -> dict[str, Any]:
        return {name: x for name, x in json.loads(self.layout).items() if name != "target"}

    def weights(self) -> QuantizedWeights:
        parts = {WORDS: adopt(self.words, "weight"), SCALES: adopt(self.scales, "weight")}
        return QuantizedWeights._over(_format(self.layout, parts[WORDS].device.own_machine().target), parts)

    @_at_once
    def taken_apart(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The facts, and the bytes of the parts on the host, in the form that is the same for every device."""
        if self.facts == json.loads(self.layout):  # There is no target.
            return self.facts, {"elements": self.words, "scales": self.scales}
        hosts = self.weights()._taken_apart()[1]
        return self.facts, {name: torch.from_numpy(x.ravel().view(np.uint8)) for name, x in hosts.items()}

    def copied_to(self, device: torch.device) -> "Stored":
        if device == self.words.device:
            return Stored(self.words.clone(), self.scales.clone(), self.layout)
        if self.words.is_meta:
            raise NotImplementedError("a weight on the meta device has no values to copy; use to_empty")
        return Stored._empty(self.facts) if device.type == "meta" else Stored.assembled(*self.taken_apart(), device)


def _dequantize(words: Tensor, scales: Tensor, layout: str, dtype: torch.dtype) -> Tensor:
    return Stored(words, scales, layout).weights().dequantize(our_type(dtype, "the weight"))


dequantize = define(
    "dequantize(Tensor words, Tensor scales, str layout, ScalarType dtype) -> Tensor",
    _dequantize,
    lambda words, scales, layout, dtype: words.new_empty(json.loads(layout)["shape"], dtype=dtype),
)
