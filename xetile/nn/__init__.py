"""Layers of neural networks, written in the public tile language."""

from xetile.nn.attention import attention
from xetile.nn.attention_backward import attention_backward
from xetile.nn.convolution import conv2d
from xetile.nn.fused import gemm_softmax, mlp
from xetile.nn.norms import layer_norm, layer_norm_backward, rms_norm, rms_norm_backward
from xetile.nn.positions import rope, write_cache
from xetile.nn.recurrent import gru
from xetile.nn.reduction import reduce_rows
from xetile.nn.softmax import softmax, softmax_backward

__all__ = [
    "attention",
    "attention_backward",
    "conv2d",
    "gemm_softmax",
    "gru",
    "layer_norm",
    "layer_norm_backward",
    "mlp",
    "reduce_rows",
    "rms_norm",
    "rms_norm_backward",
    "rope",
    "softmax",
    "softmax_backward",
    "write_cache",
]
