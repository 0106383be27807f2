"""A linear layer's product, for calls that nothing in PyTorch follows."""

import json

from torch import Tensor

from xetile.core.adoption import adopt
from xetile.core.public import planned
from xetile.linalg.gemm import gemm
from xetile.torch.library import define
from xetile.torch.stored import Stored


@planned
def linear(x: Tensor, weight: Tensor | Stored, bias: Tensor | None) -> Tensor:
    """`x @ weight.T + bias`, in the type of `x`."""
    a = adopt(x, "the input")
    b = weight.weights() if isinstance(weight, Stored) else adopt(weight, "weight").transpose()
    return gemm(a, b, bias, out_dtype=a.dtype)


quantized_linear = define(
    "quantized_linear(Tensor x, Tensor words, Tensor scales, str layout, Tensor? bias) -> Tensor",
    lambda x, words, scales, layout, bias: linear(x, Stored(words, scales, layout), bias),
    lambda x, words, scales, layout, bias: x.new_empty((*x.shape[:-1], json.loads(layout)["shape"][1])),
)
