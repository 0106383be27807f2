"""Small models of transformers with random weights. Without that library, importing it skips."""

import pytest
from torch_support import DEVICE, torch

transformers = pytest.importorskip("transformers")
TOKENS = torch.randint(1, 50, (2, 12), generator=torch.Generator().manual_seed(0)).to(DEVICE)
_SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
_GROUPED = _SIZES | {"num_key_value_heads": 2, "head_dim": 16}
_ROUTED = _GROUPED | {"num_local_experts": 4, "num_experts_per_tok": 2}
CONFIGS = {
    "llama": _GROUPED,
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 4, "attn_pdrop": 0.0},
    "falcon": {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "bias": True},
    "mistral": _GROUPED | {"sliding_window": 5},
    "gemma2": _GROUPED | {"sliding_window": 5, "attn_logit_softcapping": 0.5},
    "mixtral": _ROUTED,
    "gpt_oss": _ROUTED | {"sliding_window": 5},
}


def build(kind, **options):
    torch.manual_seed(0)
    tokens = {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(kind, initializer_range=0.1, **tokens, **CONFIGS[kind])
    model = transformers.AutoModelForCausalLM.from_config(config, **options)
    for name, x in model.named_parameters():
        if name.endswith("bias"):
            x.data.normal_(0, 0.1)
    return model.to(DEVICE).eval()


def logits(model, **options):
    with torch.no_grad():
        return model(TOKENS, **options).logits
