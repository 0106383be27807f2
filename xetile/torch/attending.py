"""What transformers calls under `attn_implementation="xetile"`."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from xetile import nn

NAME = "xetile"


def attend(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None,
    dropout: float = 0.0, scaling: float | None = None, is_causal: bool | None = None, softcap: float | None = None,
    s_aux: Tensor | None = None, position_bias: Tensor | None = None, **options: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    """The masks are those made for PyTorch's own attention: each holds any window, and may stand for causality."""
    if dropout:
        raise ValueError(
            f"the model's attention has a dropout of {dropout}, which xetile's lacks; call model.eval(), or set that "
            "dropout to 0 in its configuration"
        )
    if options.get("output_attentions"):
        raise ValueError(
            "output_attentions needs the scores, which xetile never stores; use attn_implementation='eager'"
        )
    mask, is_causal = attention_mask, getattr(module, "is_causal", True) if is_causal is None else is_causal
    is_causal = bool(is_causal) and mask is None and bool(query.shape[2] > 1)
    if position_bias is not None and mask is not None:
        mask = torch.where(mask, position_bias, -torch.inf) if mask.dtype == torch.bool else mask + position_bias
    if torch.is_autocast_enabled(kind := query.device.type):
        query, key, value = (x.to(torch.get_autocast_dtype(kind)) for x in (query, key, value))
    if query.shape[0] != key.shape[0]:
        query = query.expand(key.shape[0], -1, -1, -1)
    y = nn.attention(
        query, key, value, position_bias if mask is None else mask, is_causal, scaling, softcap=softcap, sinks=s_aux
    )
    return y.transpose(1, 2).contiguous(), None


def register_function(modeling: ModuleType) -> None:
    modeling.AttentionInterface.register(NAME, attend)


def register_mask(masking: ModuleType) -> None:
    masking.AttentionMaskInterface.register(NAME, masking.sdpa_mask)
