"""The layers that `optimize` makes. Each multiplies by whatever its weights are at the time, and keeps nothing else."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.utils.weak import WeakIdKeyDictionary

from xetile.core.device import Tape, check_not_recording, recording
from xetile.core.torch_state import is_followed
from xetile.nn.norms import rms_norm
from xetile.torch import operators
from xetile.torch.linear import linear
from xetile.torch.quantized import ACTIVATIONS, QuantizedTensor
from xetile.torch.stored import Recipe

_migrated = WeakIdKeyDictionary()  # While an old model is being loaded, its layers that shared a weight find it here.


def frozen(weight: QuantizedTensor) -> Parameter:
    with torch.inference_mode(False):
        return Parameter(weight, requires_grad=False)


class Layer(Module):
    origin: ClassVar[type[Module] | None] = None  # the library's own class, of one that `with_forward` has made

    @staticmethod
    def weights_of(module: Module) -> tuple[str, ...]:
        return ("weight",)

    @staticmethod
    def turns(module: Module) -> bool:
        """Whether its weights are N by K."""
        return True

    def _product(self, x: Tensor, weight: Tensor, is_turned: bool, bias: Tensor | None, sizes: Any = None) -> Tensor:
        if torch._C._is_any_autocast_enabled() and not x.is_meta and x.dtype is not torch.float64:
            kind = x.device.type
            x = x.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else x
        is_eager = not torch.compiler.is_compiling()
        if is_eager and (tape := recording.get()) is not None:
            self._guard(tape)
        if is_eager and type(x) is Tensor and not x.is_meta and not is_followed(torch, (x, weight, bias)):
            if type(weight) is not QuantizedTensor:
                return linear(x, weight, is_turned, bias, sizes)
            if x.dtype in ACTIVATIONS and weight.is_turned == is_turned and weight.is_whole:
                return linear(x, weight.stored, False, bias, sizes)
        b = weight.mT if is_turned else weight
        if sizes is None:
            return operators.gemm(x, b, bias, 1.0, 1.0, x.dtype)
        return operators.grouped_gemm(x, b, sizes, x.dtype)

    def _guard(self, tape: Tape) -> None:
        """A replay follows a write to the parameters, and is refused if the layer has got others."""
        if not self._parameters.keys() >= set(self.weights_of(self)):
            check_not_recording("a hook computes this layer's weight", "make the weight permanent")

        def addresses() -> list[int]:
            parts = (x.stored[:2] if isinstance(x, QuantizedTensor) else [x] for x in self.parameters(recurse=False))
            return [x.data_ptr() for tensors in parts for x in tensors]

        tape.guard(id(self), addresses, "a layer has got other parameters")

    @property
    def _quantized(self) -> dict[str, QuantizedTensor]:
        return {name: x for name, x in self._parameters.items() if isinstance(x, QuantizedTensor)}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """PyTorch would swap a subclass, which fails once a graph or `torch.compile` refers to it."""
        weights: dict[str, Any] = self._quantized
        for name, weight in weights.items():
            with torch.no_grad():
                moved = fn(weight)
            if not isinstance(moved, QuantizedTensor) or moved.is_meta != weight.is_meta:
                weights[name] = Parameter(moved, requires_grad=False)
            elif moved is not weight:
                weight.data = moved
        try:
            self._parameters.update(dict.fromkeys(weights))
            return super()._apply(fn, recurse)  # type: ignore[no-any-return]
        finally:
            self._parameters.update(weights)

    def _load_from_state_dict(self, *args: Any, **options: Any) -> None:
        """With `assign=True`, a quantised layer stays so."""
        before = self._quantized
        super()._load_from_state_dict(*args, **options)
        for name in before.keys() - self._quantized.keys():
            setattr(self, name, frozen(before[name].like(getattr(self, name))))

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self.origin is None:
            return super().__reduce_ex__(protocol)
        return new_layer, (type(self).__bases__[0], self.origin), self.__getstate__()

    @property
    def kind(self) -> str:
        return " and ".join(sorted({x.kind for x in self._quantized.values()})) or "plain"

    def extra_repr(self) -> str:
        return ", ".join(filter(None, [super().extra_repr(), f"xetile's product on {self.kind} weights"]))


@functools.cache
def with_forward(ours: Any, theirs: Any) -> type[Layer]:
    """A class with our forward, that is still an instance of the library's own and has its name."""
    return Linear if theirs is torch.nn.Linear else type(theirs.__name__, (ours, theirs), {"origin": theirs})


def new_layer(ours: Any, theirs: Any) -> Layer:
    """Stored pickles name this function, and the classes below."""
    return object.__new__(with_forward(ours, theirs))


class Linear(Layer, torch.nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return self._product(input, self.weight, True, self.bias)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Release 0.1.0 stored a quantised layer as its plain weight and its recipe."""
        recipe = Recipe(state.pop("bits", 0), state.pop("group_size", 0)) if self.origin is None else Recipe(0, 0)
        super().__setstate__(state)
        weight = self._parameters.get("weight")
        if recipe.bits and weight is not None and weight.dtype in ACTIVATIONS:
            twins = _migrated.setdefault(weight, {})
            if recipe not in twins:
                twins[recipe] = frozen(QuantizedTensor.of(weight, recipe, True))
            self.weight = twins[recipe]


class Conv1D(Layer):
    """For that of transformers, which is a linear layer with a K by N weight."""

    @staticmethod
    def turns(module: Module) -> bool:
        return False

    def forward(self, x: Tensor) -> Tensor:
        return self._product(x, self.weight, False, self.bias)

    def __repr__(self) -> str:
        return f"Conv1D(nf={self.nf}, nx={self.nx}, {self.extra_repr()})"


class RmsNorm(Layer):
    """For those of transformers, which take seven launches.

    A call that PyTorch follows keeps the module's own way. So does one whose rows are strided, where that is faster.
    """

    @staticmethod
    def weights_of(module: Module) -> tuple[str, ...]:
        return ()

    def forward(self, hidden_states: Tensor) -> Tensor:
        x, weight = hidden_states, self.weight
        if not torch.compiler.is_compiling() and type(x) is Tensor and not is_followed(torch, (x, weight)):
            is_alike = x.dtype == weight.dtype and x.shape[-1:] == weight.shape and x.stride()[-1:] == (1,)
            if is_alike and x.dtype in ACTIVATIONS and not x.is_meta:
                if (tape := recording.get()) is not None:
                    self._guard(tape)
                return rms_norm(x, weight, self.variance_epsilon)
        return super().forward(x)

    def extra_repr(self) -> str:
        return f"{tuple(self.weight.shape)}, eps={self.variance_epsilon}, xetile's kernel"


class Experts(Layer):
    """For the fused experts of transformers. Tokens are sorted by expert, and each projection is one launch."""

    @staticmethod
    def weights_of(module: Module) -> tuple[str, ...]:
        return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"

    @staticmethod
    def turns(module: Module) -> bool:
        return not module.is_transposed

    def _project(self, x: Tensor, name: str, experts: Tensor, sizes: Tensor) -> Tensor:
        y = self._product(x, getattr(self, name), not self.is_transposed, None, sizes)
        return y + getattr(self, f"{name}_bias")[experts].to(y.dtype) if self.has_bias else y

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        (first, last), (tokens, chosen) = self.weights_of(self), top_k_index.shape
        experts, order = top_k_index.flatten().sort(stable=True)
        sizes = experts.new_zeros(self.down_proj.shape[0]).index_add_(0, experts, torch.ones_like(experts))
        x = self._project(hidden_states[order // chosen], first, experts, sizes)
        x = self._project(self._apply_gate(x) if self.has_gate else self.act_fn(x), last, experts, sizes)
        x = self._apply_post_expert_norm(x, experts) if getattr(self, "has_post_expert_norm", False) else x
        x = x[order.argsort()].view(tokens, chosen, x.shape[-1])
        return (x * top_k_weights.unsqueeze(-1)).sum(1).to(hidden_states.dtype)
