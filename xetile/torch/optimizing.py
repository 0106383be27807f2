"""`optimize`: a model's linear layers on our products, with plain or quantised weights. And `summary`, of that."""

import fnmatch
import itertools
from collections import Counter
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from xetile.base.arrays import ALL_MARKS, MISFIT
from xetile.base.checks import as_flag
from xetile.core.adoption import adopt
from xetile.linalg.weights.packing import LIMIT
from xetile.torch.layers import Layer, RmsNorm, frozen, with_forward
from xetile.torch.quantized import ACTIVATIONS, QuantizedTensor, plain
from xetile.torch.recognising import layer_for
from xetile.torch.stored import Recipe
from xetile.tuning.keys import as_count

Layers = dict[str, tuple[Module, type[Layer]]]  # by name, each with our class for it
_DEFAULTS = {4: Recipe(4, 32, symmetric=False, search=True), 8: Recipe(8, 128)}
_SMALL_SHARE = 0.07  # of a model's weights, that its smallest layers may have and still get 8 bits
_NOTE = "_xetile_note"  # a module's attribute, which tells why `optimize` has left it or its weight as it was


def _recipe(bits: Any, group_size: Any, symmetric: Any, search: Any, format: Any) -> Recipe | None:
    if bits is not None and as_count(bits, "bits") not in _DEFAULTS:
        raise ValueError(f"bits is {bits}; use 4, 8 or None")
    if format is not None and (format, bits, search or None, symmetric is False) != ("fp8", 8, None, False):
        raise ValueError(f"format is {format!r}; leave it out, or use 'fp8' with bits=8, no search and no zero points")
    flags = {"symmetric": symmetric, "search": search}
    given: dict[str, Any] = {name: as_flag(x, name) for name, x in flags.items() if x is not None}
    if not (isinstance(group_size, str) and group_size == "auto"):
        given["group_size"] = 0 if group_size is None else as_count(group_size, "group_size")
    return None if bits is None else _DEFAULTS[bits]._replace(format=format, **given)


def _skipped(model: Module, skip: Any) -> set[Module]:
    """A pattern matches the end of a name, from a dot on."""
    found = set()
    for item in [skip] if isinstance(skip, str | Module) or not isinstance(skip, Iterable) else skip:
        if not isinstance(item, str | Module):
            raise TypeError(f"skip holds a {type(item).__name__}; give modules, or their names, which may have a *")
        named = model.named_modules(remove_duplicate=False)
        chosen = [
            x
            for name, x in named
            if x is item or (isinstance(item, str) and fnmatch.fnmatchcase(f".{name}", f"*.{item}"))
        ]
        if not chosen:
            raise ValueError(f"skip has {item!r}, which is no module of the model; see model.named_modules()")
        found |= {x for module in chosen for x in module.modules()}
    return found


def _check(layer: Module, name: str, recipe: Recipe | None) -> None:
    if "forward" in vars(layer):
        raise ValueError(
            "its forward has been replaced, as accelerate's hooks do for an offloaded or dispatched model, so ours "
            "would never run; optimise the model first, or call accelerate.hooks.remove_hook_from_submodules"
        )
    weight = getattr(layer, name)
    if not (weight.is_meta or isinstance(weight, QuantizedTensor)):
        adopt(weight, "its weight", ALL_MARKS).device.own_machine()
    if recipe is None:
        return
    if name not in layer._parameters:
        raise ValueError(
            "a hook computes its weight at each call, as with weight_norm or pruning, so it cannot be quantised; "
            "make the weight permanent, as remove_weight_norm does, or use bits=None"
        )
    if weight.dtype not in ACTIVATIONS:
        raise TypeError(f"quantised weights cannot meet {weight.dtype}; use model.float(), or bits=None")
    if max(weight.shape) >= LIMIT:
        raise ValueError(f"its weight has shape {tuple(weight.shape)}, beyond the limit of {LIMIT:,} a side; split it")


def _shared_elsewhere(model: Module, layers: Layers) -> set[int]:
    """The ids of the tensors whose memory anything but a layer's weight also uses, as a tied embedding does."""
    ours = {(id(layer), name) for layer, kind in layers.values() for name in kind.weights_of(layer)}
    shared: set[int] = set()
    spans: dict[int, tuple[str, int, int]] = {}
    for module in model.modules():
        for name, x in (module._parameters | module._buffers).items():
            if (id(module), name) not in ours:
                shared.add(id(x))
            if type(x) in (Tensor, Parameter) and x.layout is torch.strided and x.numel() and not x.is_meta:
                reach = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
                spans[id(x)] = str(x.device), x.data_ptr(), x.data_ptr() + reach * x.itemsize
    last_key, last_end = 0, ("", 0)  # of the tensor that ends last, so far
    for key, (device, start, end) in sorted(spans.items(), key=lambda item: item[1]):
        if (device, start) < last_end:
            shared |= {key, last_key}
        if (device, end) > last_end:
            last_key, last_end = key, (device, end)
    return shared


def _align(x: Tensor) -> None:
    """A checkpoint that is mapped from its file may leave a parameter unaligned, and each call would then copy it."""
    if type(x) is Parameter and not x.is_meta and adopt(x, "a parameter", ALL_MARKS).marks & MISFIT:
        with torch.inference_mode(x.is_inference()):
            x.data = x.detach().clone()


def _sensitive(model: Module, layers: Layers) -> set[Module]:
    """The output layer, and the smallest. Those are routers and grouped keys and values, whose errors cost the most."""
    output = getattr(model, "get_output_embeddings", lambda: None)()
    sizes = {
        layer: sum(getattr(layer, name).numel() for name in kind.weights_of(layer))
        for layer, kind in layers.values()
        if layer is not output
    }
    counts = sorted(Counter(sizes.values()).items())
    totals = zip(counts, itertools.accumulate(size * count for size, count in counts), strict=True)
    small = {size for (size, _), total in totals if total <= _SMALL_SHARE * sum(sizes.values())}
    return {output, *(layer for layer, size in sizes.items() if size in small)}


def _converted(weight: Tensor, recipe: Recipe | None, is_turned: bool) -> Tensor:
    is_quantized = isinstance(weight, QuantizedTensor)
    if recipe is None:
        with torch.inference_mode(False):
            return Parameter(plain(weight)) if is_quantized else weight
    if is_quantized and weight.recipe == Recipe.of(recipe.facts(weight.stored.facts["shape"])):
        return weight
    return frozen(QuantizedTensor.of(weight, recipe, is_turned))


def _replace_weights(model: Module, layers: Layers, recipe: Recipe | None, sensitive: set[Module]) -> None:
    """One at a time, so that each old weight is freed before the next is converted."""
    shared = _shared_elsewhere(model, layers)
    holders: dict[int, list[tuple[Module, str, bool]]] = {}
    for layer, kind in layers.values():
        for name in kind.weights_of(layer):
            holders.setdefault(id(getattr(layer, name)), []).append((layer, name, kind.turns(layer)))
    for key, tied in holders.items():
        if key in shared or len({is_turned for *_, is_turned in tied}) > 1:
            for layer, *_ in tied if recipe else ():
                vars(layer)[_NOTE] = "another kind of module, or a skipped one, shares its weight"
            continue
        (layer, name, is_turned), is_spared = tied[0], any(x in sensitive for x, *_ in tied)
        weight = _converted(getattr(layer, name), _DEFAULTS[8] if is_spared else recipe, is_turned)
        for layer, name, _ in tied:
            setattr(layer, name, weight)


def _leave_fused_paths(module: Module) -> None:
    """In eval mode, PyTorch's encoder reads its layers' weights in one kernel of its own, unless these forbid it."""
    if isinstance(module, torch.nn.TransformerEncoderLayer):
        module.activation_relu_or_gelu = 0
    if isinstance(module, torch.nn.TransformerEncoder):
        module.use_nested_tensor = False


def convert(layer: Any, kind: Any) -> None:
    if not isinstance(layer, Layer):
        layer.__class__ = with_forward(kind, layer.__class__)
    for parameter in layer.parameters(recurse=False):
        _align(parameter)


def optimize(
    model: Module, bits: int | None = None, group_size: int | Literal["auto"] | None = "auto", *,
    symmetric: bool | None = None, search: bool | None = None, format: str | None = None, mixed: bool = True,
    skip: Any = (),
) -> Module:  # fmt: skip
    """Makes the model's linear layers, fused experts and RMS norms use xetile's kernels, and returns the model.

    With `bits` of 4 or 8, a quantised weight replaces each layer's own, unless another kind of module shares it.
    `group_size`, `symmetric`, `search` and `format` are those of `xetile.quantize`. At 4 bits they default to searched
    groups of 32 with zero points, and at 8 to symmetric groups of 128. `mixed` gives the output layer and the smallest
    layers 8 bits in place of 4. `skip` has modules to leave as they are, or their names or patterns of those.
    """
    if not isinstance(model, Module):
        raise TypeError(f"model is a {type(model).__name__}; pass a torch.nn.Module")
    recipe, skipped = _recipe(bits, group_size, symmetric, search, format), _skipped(model, skip)
    is_mixed = as_flag(mixed, "mixed") and bits == 4
    kinds = {name: (x, layer_for(x)) for name, x in model.named_modules() if x not in skipped}
    layers: Layers = {name: (x, kind) for name, (x, kind) in kinds.items() if not isinstance(kind, str)}
    for name, (layer, kind) in layers.items():
        try:
            for weight in kind.weights_of(layer):
                _check(layer, weight, recipe)
        except (TypeError, ValueError) as error:
            raise type(error)(f"the layer {name or type(model).__name__!r}: {error}, or name it in skip") from None
    for module in model.modules():
        vars(module).pop(_NOTE, None)
        vars(module).update({_NOTE: "skip names it"} if module in skipped else {})
    _replace_weights(model, layers, recipe, _sensitive(model, layers) if is_mixed else set())
    for layer, kind in layers.values():
        convert(layer, kind)
    for module in model.modules():
        _leave_fused_paths(module)
    return model


class Row(NamedTuple):
    name: str
    module: str  # its class
    weights: str  # such as "int4" or "plain"; empty if the module is not ours
    nbytes: int  # of its weights
    reason: str  # why it is not converted, or not quantised


class Summary(list[Row]):
    def __repr__(self) -> str:
        cells = [(x.name, x.module, x.weights or "not converted", f"{x.nbytes:,} bytes", x.reason) for x in self]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def summary(model: Module) -> Summary:
    """A row for each module that is ours or has matrices: what `optimize` has made of it and, if not all, why."""
    if not isinstance(model, Module):
        raise TypeError(f"model is a {type(model).__name__}; pass a torch.nn.Module")
    rows = Summary()
    for name, module in model.named_modules():
        own = [x for x in module.parameters(recurse=False) if not torch.nn.parameter.is_lazy(x)]
        weights = [x for x in own if x.ndim > 1 or isinstance(module, RmsNorm)]
        if not (weights or isinstance(module, torch.nn.Linear | Layer)):
            continue
        parts = (part for x in weights for part in (x.stored[:2] if isinstance(x, QuantizedTensor) else [x]))
        kind, is_ours = layer_for(module), isinstance(module, Layer)
        reason = vars(module).get(_NOTE, kind if isinstance(kind, str) else "optimize has not seen it" * (not is_ours))
        rows.append(
            Row(name, type(module).__name__, module.kind if is_ours else "", sum(x.nbytes for x in parts), reason)
        )
    return rows
