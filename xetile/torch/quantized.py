"""The tensor that takes the place of a quantised layer's weight."""

from collections.abc import Sequence
from typing import Any, NoReturn, Self

import torch
from torch import Tensor
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

from xetile.torch import operators
from xetile.torch.linear import quantized_linear
from xetile.torch.stored import Stored, dequantize

aten = torch.ops.aten
ACTIVATIONS = torch.float32, torch.float16, torch.bfloat16  # that a product with quantised weights takes
_VERSION = 1  # of the pickle
_MEND = "use .dequantize() for a plain copy, or xetile.torch.optimize(model) to make the model's weights plain again"


def _refuse_memory(*_: object, **__: object) -> NoReturn:
    raise RuntimeError(f"a quantised weight has no floats in memory to share or to write to a file; {_MEND}")


class QuantizedTensor(Tensor):
    """To PyTorch it is a row-major N by K matrix of floats, or a view of one. Only the quantised form is in memory.

    An operation that reads it gets the dequantised values. A copy into the whole of it is quantised, and any other
    write raises.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl
    words: Tensor
    scales: Tensor
    layout_text: str
    whole: tuple[int, int]  # N and K

    def __new__(cls, data: Tensor, requires_grad: bool = False) -> Self:
        """As `Parameter`'s, which libraries call through a parameter's type."""
        return torch.nn.Parameter(data, requires_grad)  # type: ignore[no-any-return]

    @classmethod
    def _make(cls, stored: Stored, whole: tuple[int, int], dtype: torch.dtype, *view: Any) -> Self:
        """`view` is the shape, the strides and the offset, unless it is the whole matrix."""
        shape, strides, offset = view or (whole, (whole[1], 1), 0)
        self: Self = Tensor._make_wrapper_subclass(cls, shape, strides, offset, dtype=dtype, device=stored.words.device)
        self.words, self.scales, self.layout_text = stored
        self.whole = whole
        return self

    @classmethod
    def of(cls, weight: Tensor, bits: int, group_size: int) -> Self:
        with torch.inference_mode(False):
            return cls._make(Stored.quantized(plain(weight), bits, group_size), tuple(weight.shape), weight.dtype)

    @property
    def stored(self) -> Stored:
        return Stored(self.words, self.scales, self.layout_text)

    @property
    def recipe(self) -> tuple[int, int]:
        """The bits, and the group size or 0."""
        facts = self.stored.facts
        return facts["bits"], facts["group_size"]

    @property
    def is_whole(self) -> bool:
        return bool(self.shape == self.whole and self.is_contiguous())

    @property
    def _is_transposed_whole(self) -> bool:
        n, k = self.whole
        return bool(self.shape == (k, n) and (self.stride() == (1, k) or 1 in self.whole))

    def dequantize(self) -> Tensor:
        """The values that products use, as a plain tensor."""
        transposed = dequantize(self.words, self.scales, self.layout_text, self.dtype)
        if self._is_transposed_whole:
            return transposed
        return transposed.t().contiguous().as_strided(self.shape, self.stride(), self.storage_offset())

    @property
    def data(self) -> Tensor:
        return Tensor.data.__get__(self)

    @data.setter
    def data(self, new: Tensor) -> None:
        """PyTorch's own setter would leave the quantised values as they were."""
        if not (isinstance(new, QuantizedTensor) and new.is_whole):
            if new.shape != self.whole or not new.is_floating_point():
                raise RuntimeError(f"a quantised weight takes only floats of its own shape as its data; {_MEND}")
            new = QuantizedTensor.of(new, *self.recipe)
        Tensor.data.__set__(self, new)
        self.words, self.scales, self.layout_text = new.stored
        self.whole = new.whole

    data_ptr = numpy = __dlpack__ = _refuse_memory

    def untyped_storage(self) -> torch.UntypedStorage:
        """safetensors asks this for its address, and PyTorch's own refusal would not name the cause."""
        storage = super().untyped_storage()
        storage.data_ptr = _refuse_memory
        return storage

    def tolist(self) -> Any:
        return self.dequantize().tolist()

    def share_memory_(self) -> Self:
        self.words.share_memory_()
        self.scales.share_memory_()
        return self

    def is_shared(self) -> bool:
        return bool(self.words.is_shared())

    def __repr__(self, **_: object) -> str:
        bits = self.recipe[0]
        return f"QuantizedTensor(int{bits}, size={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        twin = self.detach().clone()
        return torch.nn.Parameter(twin, self.requires_grad) if isinstance(self, torch.nn.Parameter) else twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        """The empty tensor stands for the device, so that `torch.load` can map it."""
        if not self.is_whole:
            return self.dequantize().__reduce_ex__(protocol)
        place = torch.empty(0, dtype=self.dtype, device=self.device)
        return rebuild, (_VERSION, *self.stored.taken_apart(), place, isinstance(self, torch.nn.Parameter))

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["words", "scales"], (self.layout_text, self.whole, self.dtype, self.storage_offset())

    def _stable_hash_for_caching(self) -> str:
        """For the caches of `torch.compile`."""
        return repr((self.__tensor_flatten__(), self.shape, self.stride(), self.device, self.requires_grad))

    @classmethod
    def __tensor_unflatten__(cls, inner: dict[str, Tensor], facts: Any, shape: Any, strides: Any) -> Self:
        layout, whole, dtype, offset = facts
        return cls._make(Stored(inner["words"], inner["scales"], layout), whole, dtype, shape, strides, offset)

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Sequence[Any] = (), options: Any = None) -> Any:
        options = options or {}
        if operator.is_view:
            return _view(operator, args, options)
        result = _HANDLERS[operator](*args, **options) if operator in _HANDLERS else None
        if result is not None:
            return result
        given = dict(zip((x.name for x in operator._schema.arguments), args, strict=False)) | options
        written = [given.get(x.name) for x in operator._schema.arguments if x.alias_info and x.alias_info.is_write]
        if any(isinstance(x, cls) for x in tree_leaves(written)):
            raise RuntimeError(
                f"{operator} would write to a quantised weight, which takes only a copy_ into the whole of it; {_MEND}"
            )
        args, options = tree_map_only(cls, cls.dequantize, (args, options))
        return operator(*args, **options)


def plain(x: Tensor) -> Tensor:
    return x.dequantize() if isinstance(x, QuantizedTensor) else x


def rebuild(version: int, facts: dict[str, Any], parts: dict[str, Tensor], place: Tensor, is_parameter: bool) -> Tensor:
    """Stored pickles name this function."""
    if version != _VERSION:
        raise ValueError(f"this weight was saved in format {version}, by a later xetile; upgrade this one")
    k, n = facts["shape"]
    weight = QuantizedTensor._make(Stored.assembled(facts, parts, place.device), (n, k), place.dtype)
    return torch.nn.Parameter(weight, False) if is_parameter else weight


torch.serialization.add_safe_globals([rebuild])


def _view(operator: Any, args: Sequence[Any], options: dict[str, Any]) -> Any:
    """A view stays quantised, so that it follows the weight, and a write through it raises."""
    x = args[0]
    outline = torch.empty(x.whole, dtype=x.dtype, device="meta").as_strided(x.shape, x.stride(), x.storage_offset())

    def wrapped(view: Tensor) -> Tensor:
        if view.dtype != x.dtype or view.is_neg():
            _refuse_memory()
        with torch.inference_mode(x.is_inference()):  # A view shares its base's version counter.
            return QuantizedTensor._make(x.stored, x.whole, x.dtype, view.shape, view.stride(), view.storage_offset())

    views = operator.decompose(*args, **options)  # In inference mode, reshape and its kin arrive whole, and may copy.
    if views is not NotImplemented:
        return views
    views = tree_map_only(Tensor, wrapped, operator(outline, *args[1:], **options))
    return return_and_correct_aliasing(operator, args, options, views)


def _to_copy(x: QuantizedTensor, dtype: Any = None, device: Any = None, **_: object) -> Tensor | None:
    dtype = dtype or x.dtype
    if not (x.is_whole and dtype in (*ACTIVATIONS, torch.float64)):
        return None
    device = x.device if device is None else torch.empty(0, device=device).device
    return QuantizedTensor._make(x.stored.copied_to(device), x.whole, dtype)


def _empty_like(x: QuantizedTensor, dtype: Any = None, device: Any = None, **_: object) -> Tensor | None:
    """`Module.to_empty` names a device, and keeps a layer quantised."""
    if device is None or dtype is not None or not x.is_whole:
        return None
    return QuantizedTensor.of(torch.zeros((), dtype=x.dtype, device=device).expand(x.shape), *x.recipe)


def _copy(x: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor | None:
    if not (isinstance(x, QuantizedTensor) and x.is_whole):
        return None
    if isinstance(source, QuantizedTensor) and source.is_whole and (source.whole, source.recipe) == (x.whole, x.recipe):
        stored = source.stored.copied_to(x.device)
    else:
        floats = plain(source).to(x.device, source.dtype if source.dtype in ACTIVATIONS else torch.float32)
        stored = Stored.quantized(floats.expand(x.shape), *x.recipe)
    if stored.layout != x.layout_text and not x.is_meta:
        x.stored.weights()  # It raises, since the target has changed.
    x.words.copy_(stored.words)
    x.scales.copy_(stored.scales)
    return x


def _gemm(
    a: Tensor, b: Tensor, c: Tensor | None = None, alpha: float = 1, beta: float = 1, dtype: Any = None, *more: Any
) -> Tensor | None:
    """A layer's product. Any other dequantises its operands first."""
    is_layer = isinstance(b, QuantizedTensor) and b._is_transposed_whole and alpha == beta == 1 and not more
    if not (is_layer and a.dtype in ACTIVATIONS and (dtype or b.dtype) == a.dtype):
        return None
    return quantized_linear(plain(a), *b.stored, c if c is None else plain(c))


_HANDLERS: dict[Any, Any] = {  # Each gives None for arguments that it does not take.
    aten._to_copy.default: _to_copy,
    aten.clone.default: _to_copy,
    aten.empty_like.default: _empty_like,
    aten.copy_.default: _copy,
    operators.gemm: _gemm,
    aten.mm.default: _gemm,
    aten.addmm.default: lambda c, a, b, beta=1, alpha=1: _gemm(a, b, c, alpha, beta),
    aten.linear.default: lambda x, weight, bias=None: _gemm(x, weight.t(), bias),
}
