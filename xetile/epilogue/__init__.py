"""Operations that `xt.gemm` applies to each finished tile, left to right, in the same launch."""

from xetile.epilogue.operation import Operation
from xetile.epilogue.operations import (
    apply,
    bias,
    dropout,
    gated_silu,
    gelu,
    gelu_backward,
    maximum,
    minimum,
    multiply,
    relu,
    requantize,
    residual,
    scale,
    sigmoid,
    silu,
    tanh,
)

__all__ = [
    "Operation",
    "apply",
    "bias",
    "dropout",
    "gated_silu",
    "gelu",
    "gelu_backward",
    "maximum",
    "minimum",
    "multiply",
    "relu",
    "requantize",
    "residual",
    "scale",
    "sigmoid",
    "silu",
    "tanh",
]
