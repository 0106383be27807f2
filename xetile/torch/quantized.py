"""The tensor that takes the place of a quantised layer's weight."""

from collections.abc import Sequence
from typing import Any, NoReturn, Self

import torch
from torch import Tensor
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

from xetile.linalg.weights.classes import QuantizedWeights
from xetile.torch import operators
from xetile.torch.linear import quantized_linear
from xetile.torch.stored import Recipe, Stored, dequantize

aten = torch.ops.aten
ACTIVATIONS = torch.float32, torch.float16, torch.bfloat16  # that a product with quantised weights takes
_VERSION = 2  # of the pickle. Version 1 has one turned matrix, with scales as its only table.
_MEND = "use .dequantize() for a plain copy, or xetile.torch.optimize(model) to make the model's weights plain again"


def _refuse_memory(*_: object, **__: object) -> NoReturn:
    raise RuntimeError(f"a quantised weight has no floats in memory to share or to write to a file; {_MEND}")


class QuantizedTensor(Tensor):
    """To PyTorch it is a row-major matrix of floats, a stack of them, or a view. Only the levels are in memory.

    An operation that reads it gets the dequantised values. A copy into the whole of it is quantised, and any other
    write raises.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl
    words: Tensor
    tables: Tensor
    layout_text: str
    whole: tuple[int, ...]
    is_turned: bool  # its matrices are N by K, as those of `nn.Linear` are

    def __new__(cls, data: Tensor, requires_grad: bool = False) -> Self:
        """As `Parameter`'s, which libraries call through a parameter's type."""
        return torch.nn.Parameter(data, requires_grad)  # type: ignore[no-any-return]

    @classmethod
    def _make(cls, stored: Stored, is_turned: bool, dtype: torch.dtype, *view: Any) -> Self:
        """`view` is the shape, the strides and the offset, unless it is the whole."""
        *batch, k, n = stored.facts["shape"]
        whole = (*batch, n, k) if is_turned else (*batch, k, n)
        shape, strides, offset = view or (whole, (*[k * n] * len(batch), whole[-1], 1), 0)
        self: Self = Tensor._make_wrapper_subclass(cls, shape, strides, offset, dtype=dtype, device=stored.words.device)
        self.words, self.tables, self.layout_text = stored
        self.whole, self.is_turned = whole, is_turned
        return self

    @classmethod
    def of(cls, weight: Tensor, recipe: Recipe, is_turned: bool) -> Self:
        with torch.inference_mode(False):
            floats = plain(weight).detach()
            return cls._make(Stored.quantized(floats.mT if is_turned else floats, recipe), is_turned, weight.dtype)

    @classmethod
    def over(cls, weights: QuantizedWeights, dtype: torch.dtype, is_turned: bool) -> Self:
        """It shares their levels, which must be in PyTorch's memory."""
        with torch.inference_mode(False):
            return cls._make(Stored.over(weights), is_turned, dtype)

    def like(self, weight: Tensor) -> "QuantizedTensor":
        return QuantizedTensor.of(weight, self.recipe, self.is_turned)

    @property
    def stored(self) -> Stored:
        return Stored(self.words, self.tables, self.layout_text)

    @property
    def recipe(self) -> Recipe:
        return Recipe.of(self.stored.facts)

    @property
    def kind(self) -> str:
        """Of its levels."""
        facts = self.stored.facts
        return f"{'fp' if facts.get('floats') else 'int'}{facts['bits']}"

    @property
    def is_whole(self) -> bool:
        return bool(self.shape == self.whole and self.is_contiguous())

    @property
    def _is_operand(self) -> bool:
        """Whether it is the whole, as K by N matrices."""
        if not self.is_turned:
            return self.is_whole
        *batch, n, k = self.whole
        steps = zip(self.shape, self.stride(), (*[n * k] * len(batch), 1, k), strict=False)
        return bool(self.shape == (*batch, k, n) and all(size == 1 or own == step for size, own, step in steps))

    def dequantize(self) -> Tensor:
        """The values that products use, as a plain tensor."""
        matrices = dequantize(self.words, self.tables, self.layout_text, self.dtype)
        if self._is_operand:
            return matrices
        whole = matrices.mT.contiguous() if self.is_turned else matrices
        return whole.as_strided(self.shape, self.stride(), self.storage_offset())

    @property
    def data(self) -> Tensor:
        return Tensor.data.__get__(self)

    @data.setter
    def data(self, new: Tensor) -> None:
        """PyTorch's own setter would leave the quantised values as they were."""
        if not (isinstance(new, QuantizedTensor) and new.is_whole):
            if new.shape != self.whole or not new.is_floating_point():
                raise RuntimeError(f"a quantised weight takes only floats of its own shape as its data; {_MEND}")
            new = self.like(new)
        Tensor.data.__set__(self, new)
        self.words, self.tables, self.layout_text = new.stored
        self.whole, self.is_turned = new.whole, new.is_turned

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
        self.tables.share_memory_()
        return self

    def is_shared(self) -> bool:
        return bool(self.words.is_shared())

    def __repr__(self, **_: object) -> str:
        return f"QuantizedTensor({self.kind}, size={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        twin = self.detach().clone()
        return torch.nn.Parameter(twin, self.requires_grad) if isinstance(self, torch.nn.Parameter) else twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        """The empty tensor stands for the device, so that `torch.load` can map it."""
        if not self.is_whole:
            return self.dequantize().__reduce_ex__(protocol)
        place = torch.empty(0, dtype=self.dtype, device=self.device)
        return rebuild, (
            _VERSION,
            *self.stored.taken_apart(),
            place,
            isinstance(self, torch.nn.Parameter),
            self.is_turned,
        )

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["words", "tables"], (self.layout_text, self.is_turned, self.dtype, self.storage_offset())

    def _stable_hash_for_caching(self) -> str:
        """For the caches of `torch.compile`."""
        return repr((self.__tensor_flatten__(), self.shape, self.stride(), self.device, self.requires_grad))

    @classmethod
    def __tensor_unflatten__(cls, inner: dict[str, Tensor], facts: Any, shape: Any, strides: Any) -> Self:
        layout, is_turned, dtype, offset = facts
        return cls._make(Stored(inner["words"], inner["tables"], layout), is_turned, dtype, shape, strides, offset)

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


def rebuild(
    version: int,
    facts: dict[str, Any],
    parts: dict[str, Tensor],
    place: Tensor,
    is_parameter: bool,
    is_turned: bool = True,
) -> Tensor:
    """Stored pickles name this function."""
    if version > _VERSION:
        raise ValueError(f"this weight was saved in format {version}, by a later xetile; upgrade this one")
    weight = QuantizedTensor._make(Stored.assembled(facts, parts, place.device), is_turned, place.dtype)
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
            return QuantizedTensor._make(
                x.stored, x.is_turned, x.dtype, view.shape, view.stride(), view.storage_offset()
            )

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
    return QuantizedTensor._make(x.stored.copied_to(device), x.is_turned, dtype)


def _empty_like(x: QuantizedTensor, dtype: Any = None, device: Any = None, **_: object) -> Tensor | None:
    """`Module.to_empty` names a device, and keeps a layer quantised."""
    if device is None or dtype is not None or not x.is_whole:
        return None
    return x.like(torch.zeros((), dtype=x.dtype, device=device).expand(x.shape))


def _copy(x: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor | None:
    if not (isinstance(x, QuantizedTensor) and x.is_whole):
        return None
    is_alike = isinstance(source, QuantizedTensor) and source.is_whole and source.is_turned == x.is_turned
    if is_alike and (source.stored.facts == x.stored.facts or x.is_meta):
        stored = source.stored.copied_to(x.device)
    else:
        floats = plain(source).to(x.device, source.dtype if source.dtype in ACTIVATIONS else torch.float32)
        stored = x.like(floats.expand(x.shape)).stored
    if stored.layout != x.layout_text and not x.is_meta:
        x.stored.weights()  # It raises if the target has changed.
        raise RuntimeError(f"this weight has a checkpoint's format, which xetile cannot make of floats; {_MEND}")
    x.words.copy_(stored.words)
    x.tables.copy_(stored.tables)
    return x


def _gemm(
    a: Tensor, b: Tensor, c: Tensor | None = None, alpha: float = 1, beta: float = 1, dtype: Any = None, *more: Any
) -> Tensor | None:
    """A layer's product. Any other dequantises its operands first."""
    is_layer = isinstance(b, QuantizedTensor) and b._is_operand and b.ndim == 2 and alpha == beta == 1 and not more
    if not (is_layer and a.dtype in ACTIVATIONS and (dtype or b.dtype) == a.dtype):
        return None
    return quantized_linear(plain(a), *b.stored, c if c is None else plain(c))


def _grouped_gemm(a: Tensor, b: Tensor, sizes: Tensor, dtype: Any = None) -> Tensor | None:
    if isinstance(b, QuantizedTensor) and b._is_operand and a.dtype in ACTIVATIONS and (dtype or b.dtype) == a.dtype:
        return quantized_linear(plain(a), *b.stored, None, sizes)
    return None


_HANDLERS: dict[Any, Any] = {  # Each gives None for arguments that it does not take.
    aten._to_copy.default: _to_copy,
    aten.clone.default: _to_copy,
    aten.empty_like.default: _empty_like,
    aten.copy_.default: _copy,
    operators.gemm: _gemm,
    operators.grouped_gemm: _grouped_gemm,
    aten.mm.default: _gemm,
    aten.addmm.default: lambda c, a, b, beta=1, alpha=1: _gemm(a, b, c, alpha, beta),
    aten.linear.default: lambda x, weight, bias=None: _gemm(x, weight.t(), bias),
}
