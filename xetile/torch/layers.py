"""`optimize`: a model's linear layers on our products, with plain or quantised weights."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.utils.weak import WeakIdKeyDictionary

from xetile.base.arrays import ALL_MARKS, MISFIT
from xetile.core.adoption import adopt
from xetile.core.device import Tape, check_not_recording, recording
from xetile.core.torch_state import is_followed
from xetile.linalg.weights.packing import LIMIT
from xetile.torch import operators
from xetile.torch.linear import linear
from xetile.torch.quantized import ACTIVATIONS, QuantizedTensor, plain
from xetile.tuning.keys import as_count

Recipe = tuple[int, int]  # the bits, and the group size or 0 for one scale in each output
_migrated = WeakIdKeyDictionary()  # While an old model is being loaded, its layers that shared a weight find it here.


def _quantized(weight: Tensor, recipe: Recipe) -> Parameter:
    with torch.inference_mode(False):
        return Parameter(QuantizedTensor.of(weight, *recipe), requires_grad=False)


class Linear(torch.nn.Linear):
    """It multiplies by whatever its weight is at the time, and keeps nothing else."""

    def forward(self, input: Tensor) -> Tensor:
        if torch._C._is_any_autocast_enabled() and not input.is_meta and input.dtype is not torch.float64:
            kind = input.device.type
            input = input.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else input
        weight, bias = self.weight, self.bias
        is_eager = not torch.compiler.is_compiling()
        if is_eager and (tape := recording.get()) is not None:
            self._guard(tape)
        if is_eager and type(input) is Tensor and not input.is_meta and not is_followed(torch, (input, weight, bias)):
            if type(weight) is not QuantizedTensor:
                return linear(input, weight, bias)
            if input.dtype in ACTIVATIONS and weight.is_whole:
                return linear(input, weight.stored, bias)
        return operators.gemm(input, weight.t(), bias, 1.0, 1.0, input.dtype)

    def _guard(self, tape: Tape) -> None:
        """A replay follows a write to the parameters, and is refused if the layer has got others."""
        if "weight" not in self._parameters:
            check_not_recording("a hook computes this layer's weight", "make the weight permanent")

        def addresses() -> list[int]:
            parts = (x.stored[:2] if isinstance(x, QuantizedTensor) else [x] for x in self.parameters(recurse=False))
            return [x.data_ptr() for tensors in parts for x in tensors]

        tape.guard(id(self), addresses, "a layer has got other parameters")

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """PyTorch would swap a subclass, which fails once a graph or `torch.compile` refers to it."""
        weight = self._parameters.get("weight")
        if not isinstance(weight, QuantizedTensor):
            return super()._apply(fn, recurse)  # type: ignore[no-any-return]
        with torch.no_grad():
            moved = fn(weight)
        if not isinstance(moved, QuantizedTensor) or moved.is_meta != weight.is_meta:
            weight = Parameter(moved, requires_grad=False)
        elif moved is not weight:
            weight.data = moved
        try:
            self._parameters["weight"] = None
            return super()._apply(fn, recurse)  # type: ignore[no-any-return]
        finally:
            self._parameters["weight"] = weight

    def _load_from_state_dict(self, *args: Any, **options: Any) -> None:
        """With `assign=True`, a quantised layer stays so."""
        before = self._parameters.get("weight")
        super()._load_from_state_dict(*args, **options)
        if isinstance(before, QuantizedTensor) and not isinstance(self.weight, QuantizedTensor):
            self.weight: Parameter = _quantized(self.weight, before.recipe)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Release 0.1.0 stored a quantised layer as its plain weight and its recipe."""
        recipe = state.pop("bits", 0), state.pop("group_size", 0)
        super().__setstate__(state)
        weight = self._parameters.get("weight")
        if recipe[0] and weight is not None and weight.dtype in ACTIVATIONS:
            twins = _migrated.setdefault(weight, {})
            self.weight = twins[recipe] = twins[recipe] if recipe in twins else _quantized(weight, recipe)

    def extra_repr(self) -> str:
        weight = self._parameters.get("weight")
        kind = f"int{weight.recipe[0]}" if isinstance(weight, QuantizedTensor) else "plain"
        return f"{super().extra_repr()}, xetile's product on {kind} weights"


def _check(layer: torch.nn.Linear, recipe: Recipe | None) -> None:
    if "forward" in vars(layer):
        raise ValueError(
            "its forward has been replaced, as accelerate's hooks do for an offloaded or dispatched model, so ours "
            "would never run; optimise the model first, or call accelerate.hooks.remove_hook_from_submodules"
        )
    weight = layer.weight
    if not (weight.is_meta or isinstance(weight, QuantizedTensor)):
        adopt(weight, "its weight", ALL_MARKS).device.own_machine()
    if recipe is None:
        return
    if "weight" not in layer._parameters:
        raise ValueError(
            "a hook computes its weight at each call, as with weight_norm or pruning, so it cannot be quantised; "
            "make the weight permanent, as remove_weight_norm does, or use bits=None"
        )
    if weight.dtype not in ACTIVATIONS:
        raise TypeError(f"quantised weights cannot meet {weight.dtype}; use model.float(), or bits=None")
    if max(weight.shape) >= LIMIT:
        raise ValueError(f"its weight has shape {tuple(weight.shape)}, beyond the limit of {LIMIT:,} a side; split it")


def _shared_elsewhere(model: Module, layers: list[torch.nn.Linear]) -> set[int]:
    """The ids of the tensors whose memory anything but a layer's `weight` also uses, as a tied embedding does."""
    ours = set(map(id, layers))
    shared: set[int] = set()
    spans: dict[int, tuple[str, int, int]] = {}
    for module in model.modules():
        for name, x in (module._parameters | module._buffers).items():
            if name != "weight" or id(module) not in ours:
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


def _replace_weights(model: Module, layers: list[torch.nn.Linear], recipe: Recipe | None) -> None:
    """One at a time, so that each old weight is freed before the next is converted."""
    shared = _shared_elsewhere(model, layers)
    holders: dict[int, list[torch.nn.Linear]] = {}
    for layer in layers:
        holders.setdefault(id(layer.weight), []).append(layer)
    for key, tied in holders.items():
        if key in shared:
            continue
        weight = tied[0].weight
        is_quantized = isinstance(weight, QuantizedTensor)
        if recipe is not None and not (is_quantized and weight.recipe == recipe):
            weight = _quantized(weight, recipe)
        elif recipe is None and is_quantized:
            with torch.inference_mode(False):
                weight = Parameter(plain(weight))
        for layer in tied:
            layer.weight = weight


def _leave_fused_paths(module: Module) -> None:
    """In eval mode, PyTorch's encoder reads its layers' weights in one kernel of its own, unless these forbid it."""
    if isinstance(module, torch.nn.TransformerEncoderLayer):
        module.activation_relu_or_gelu = 0
    if isinstance(module, torch.nn.TransformerEncoder):
        module.use_nested_tensor = False


def optimize(model: Module, bits: int | None = None, group_size: int | None = 128) -> Module:
    """Makes each `nn.Linear` of the model use xetile's product, and returns the model.

    With `bits` of 4 or 8, a quantised weight replaces each layer's own, and `group_size` inputs share a scale, or all
    of them if it is None. A weight that another kind of module shares stays plain. Subclasses of `nn.Linear` are left
    as they are.
    """
    if not isinstance(model, Module):
        raise TypeError(f"model is a {type(model).__name__}; pass a torch.nn.Module")
    if bits is not None and as_count(bits, "bits") not in (4, 8):
        raise ValueError(f"bits is {bits}; use 4, 8 or None")
    size = 0 if group_size is None else as_count(group_size, "group_size")
    recipe = None if bits is None else (int(bits), size)
    layers = {name: x for name, x in model.named_modules() if type(x) in (torch.nn.Linear, Linear)}
    for name, layer in layers.items():
        try:
            _check(layer, recipe)
        except (TypeError, ValueError) as error:
            raise type(error)(f"the layer {name or type(model).__name__!r}: {error}") from None
    _replace_weights(model, list(layers.values()), recipe)
    for layer in layers.values():
        layer.__class__ = Linear
        for parameter in layer.parameters(recurse=False):
            _align(parameter)
    for module in model.modules():
        _leave_fused_paths(module)
    return model
