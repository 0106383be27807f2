"""Quantised weights whose memory is PyTorch's tensors, and the operators that read them."""

import contextvars
import functools
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, ParamSpec, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from xetile.core import Backend, round_up
from xetile.core.adoption import adopt
from xetile.linalg.weights.classes import QuantizedWeights
from xetile.linalg.weights.formats import WORDS, Format
from xetile.linalg.weights.packing import quantize
from xetile.runtime.devices import has_sycl
from xetile.torch.library import define
from xetile.torch.operators import our_type

_P = ParamSpec("_P")
_T = TypeVar("_T")
_ALIGNMENT = 256  # bytes, of each table


def at_once(function: Callable[_P, _T]) -> Callable[_P, _T]:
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


class Recipe(NamedTuple):
    """The options of `quantize`."""

    bits: int
    group_size: int  # 0 gives each output one scale
    symmetric: bool = True
    search: bool = False
    format: str | None = None

    @classmethod
    def of(cls, facts: dict[str, Any]) -> Self:
        """The nearest to that of these weights."""
        is_float8 = facts.get("floats") is not None and facts["bits"] == 8
        options = facts.get("zero") is not None, bool(facts.get("searched")), "fp8" if is_float8 else None
        return cls(facts["bits"], facts["group_size"], *options)

    def facts(self, shape: Sequence[int]) -> dict[str, Any]:
        """Of the weights that it makes of such matrices, as far as `of` reads them."""
        return {
            "shape": tuple(shape),
            "bits": self.bits,
            "group_size": self.group_size * (self.group_size < shape[-2]),
            "zero": 0 if self.symmetric else None,
            "searched": self.search,
            "floats": self.format,
        }


def _joined(parts: dict[str, Tensor]) -> tuple[Tensor, dict[str, tuple[int, int]]]:
    """Their bytes in one tensor, and where each lies there."""
    pieces, spans, end = [], {}, 0
    for name, x in parts.items():
        spans[name], own = (end, end + x.nbytes), x.reshape(-1).view(torch.uint8)
        pieces += [own, own.new_zeros(-x.nbytes % _ALIGNMENT)]
        end += round_up(x.nbytes, _ALIGNMENT)
    return torch.cat(pieces), spans


class Stored(NamedTuple):
    """K by N matrices of quantised weights.

    Where no kernel can run there is no target, and the tensors hold the bytes of the form that is the same for every
    device. That is so on the meta device, and on the host of a program that has only a card.
    """

    words: Tensor
    tables: Tensor  # the scales, and any zero points and index
    layout: str  # the format's facts, its target and the tables' spans, as JSON, which an operator can take

    @classmethod
    def over(cls, weights: QuantizedWeights) -> Self:
        parts = {part: weights._device.wrap(x) for part, x in weights._parts.items()}
        words, (tables, spans) = parts.pop(WORDS), _joined(parts)
        return cls(
            words, tables, json.dumps(weights._format.facts | {"target": str(weights._format.target), "spans": spans})
        )

    @classmethod
    def _empty(cls, facts: dict[str, Any]) -> Self:
        return cls(torch.empty(0, device="meta"), torch.empty(0, device="meta"), json.dumps(facts))

    @classmethod
    @at_once
    def quantized(cls, matrices: Tensor, recipe: Recipe) -> Self:
        if matrices.is_meta:
            return cls._empty(recipe.facts(matrices.shape))
        options: dict[str, Any] = recipe._asdict() | {"group_size": recipe.group_size or None}
        return cls.over(quantize(adopt(matrices, "weight"), **options))

    @classmethod
    @at_once
    def assembled(cls, facts: dict[str, Any], parts: dict[str, Tensor], device: torch.device) -> Self:
        """The inverse of `taken_apart`."""
        if device.type == "meta":
            return cls._empty(facts)
        if device.type == "cpu" and not has_sycl():
            tables, spans = _joined({name: x.cpu() for name, x in parts.items() if name != "elements"})
            return cls(parts["elements"].cpu(), tables, json.dumps(facts | {"spans": spans}))
        weights = object.__new__(QuantizedWeights)
        hosts = {name: x.cpu().numpy() for name, x in parts.items()}
        weights._assemble(facts, hosts, adopt(torch.empty(1, device=device), "weight").device, "device")
        return cls.over(weights)

    @property
    def facts(self) -> dict[str, Any]:
        return {name: x for name, x in json.loads(self.layout).items() if name not in ("target", "spans")}

    def weights(self) -> QuantizedWeights:
        words, tables = adopt(self.words, "weight"), adopt(self.tables, "weight")
        layout, parts = _format(self.layout, words.device.own_machine().target), {WORDS: words}
        for part, (start, _) in json.loads(self.layout)["spans"].items():
            dtype, rows, cols = layout.parts[part]
            parts[part] = tables.restrided((words.shape[0], rows * cols), (rows * cols, 1), dtype, start)
        return QuantizedWeights._over(layout, parts)

    @at_once
    def taken_apart(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The facts, and the bytes of the parts on the host, in the form that is the same for every device."""
        if "target" not in (layout := json.loads(self.layout)):
            tables = {name: self.tables[slice(*span)].clone() for name, span in layout.get("spans", {}).items()}
            return self.facts, {"elements": self.words} | tables
        hosts = self.weights()._taken_apart()[1]
        return self.facts, {name: torch.from_numpy(x.ravel().view(np.uint8)) for name, x in hosts.items()}

    def copied_to(self, device: torch.device) -> "Stored":
        if device == self.words.device:
            return Stored(self.words.clone(), self.tables.clone(), self.layout)
        if self.words.is_meta:
            raise NotImplementedError("a weight on the meta device has no values to copy; use to_empty")
        return Stored._empty(self.facts) if device.type == "meta" else Stored.assembled(*self.taken_apart(), device)


def _dequantize(words: Tensor, tables: Tensor, layout: str, dtype: torch.dtype) -> Tensor:
    return Stored(words, tables, layout).weights().dequantize(our_type(dtype, "the weight"))


dequantize = define(
    "dequantize(Tensor words, Tensor tables, str layout, ScalarType dtype) -> Tensor",
    _dequantize,
    lambda words, tables, layout, dtype: words.new_empty(json.loads(layout)["shape"], dtype=dtype),
)
