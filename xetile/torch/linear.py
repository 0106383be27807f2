"""A linear layer's product, for calls that nothing in PyTorch follows."""

import json
from typing import Any

from torch import Tensor

from xetile.core.adoption import adopt
from xetile.core.public import planned
from xetile.linalg.gemm import gemm
from xetile.linalg.grouped import grouped_gemm
from xetile.torch.library import define
from xetile.torch.stored import Stored


@planned
def linear(x: Tensor, weight: Tensor | Stored, is_turned: bool, bias: Tensor | None, sizes: Tensor | None) -> Tensor:
    """`x @ weight + bias` in the type of `x`, or a grouped product with no bias. A plain weight may be transposed."""
    a = adopt(x, "the input")
    b: Any = weight.weights() if isinstance(weight, Stored) else adopt(weight, "weight")
    b = b.transpose(*range(b.ndim - 2), -1, -2) if is_turned else b
    return gemm(a, b, bias, out_dtype=a.dtype) if sizes is None else grouped_gemm(a, b, sizes, out_dtype=a.dtype)


quantized_linear = define(
    "quantized_linear(Tensor x, Tensor words, Tensor tables, str layout, Tensor? bias, Tensor? sizes=None) -> Tensor",
    lambda x, words, tables, layout, *rest: linear(x, Stored(words, tables, layout), False, *rest),
    lambda x, words, tables, layout, *_: x.new_empty((*x.shape[:-1], json.loads(layout)["shape"][-1])),
)
