"""Decoding: attention over pages, and the whole of the Llama example."""

import functools

import numpy as np
import torch
from racing import ROTATED_BYTES, Cases, Race, is_near, normal, on_host, rotating
from torch.nn import functional

import xetile as xt

SMOLLM2 = {
    "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "num_attention_heads": 9,
    "num_key_value_heads": 3, "vocab_size": 49152, "max_position_embeddings": 8192, "tie_word_embeddings": True,
}  # fmt: skip


def paged() -> Cases:
    """The pages lie in a random order. The copy reads and writes half of the cache's bytes each."""

    def make(batch, heads, shared, depth, keys, page, dtype):
        pages, size = batch * keys // page, 2 * batch * shared * keys * depth * dtype.itemsize
        caches = [normal(2, pages, shared, page, depth, dtype=dtype) for _ in range(-(-ROTATED_BYTES // size))]
        q, table = normal(batch, heads, 1, depth), torch.randperm(pages, device="cuda").int().reshape(batch, -1)
        lengths, copies = torch.full((batch,), keys, device="cuda"), [torch.empty_like(x[0]) for x in caches]
        k, v = (x.float()[table[-1]].transpose(0, 1).reshape(1, shared, keys, depth) for x in caches[0])
        exact = functional.scaled_dot_product_attention(q[-1:].float(), k, v, enable_gqa=True)
        return Race(
            lambda at=0: xt.nn.attention(q, *caches[at], lengths=lengths, block_table=table),
            {
                "copy": lambda at=0: copies[at].copy_(caches[at][0]),
                "kernel": lambda at=0: torch.neg(caches[at][0].view(torch.int32), out=copies[at].view(torch.int32)),
            },
            lambda result: is_near(result[-1:], exact),
            timer=rotating(len(caches)),
        )

    half, byte = torch.bfloat16, torch.float8_e4m3fn
    kinds = [
        (1, 32, 8, 128, 4096, 16, half), (1, 32, 8, 128, 65536, 16, half), (8, 32, 8, 128, 4096, 16, half),
        (32, 32, 8, 128, 4096, 16, half), (16, 32, 32, 128, 8192, 64, half), (100, 64, 8, 128, 4096, 32, half),
        (32, 64, 8, 64, 16384, 16, half), (32, 32, 8, 128, 8192, 16, byte),
    ]  # fmt: skip
    name = "{} x {}/{} heads x {}, {} keys by {}, {}"
    return {name.format(*x[:-1], "bf16" if x[-1] == half else "fp8"): functools.partial(make, *x) for x in kinds}


def llama() -> Cases:
    """SmolLM2-135M's shapes with random weights, beside transformers' model. A step ends with the token on the host."""

    def make(size):
        from checkpoints import Files
        from llama_model import Batch, Llama
        from transformers import LlamaConfig, LlamaForCausalLM

        torch.manual_seed(0)
        model = LlamaForCausalLM(config := LlamaConfig(**SMOLLM2)).eval().requires_grad_(False)
        files = Files("", config.to_dict(), {name: x.numpy() for name, x in model.state_dict().items()}, None)
        prompts = np.random.default_rng(0).integers(0, 49152, (size, 40))
        exact = model.cuda()(torch.tensor(prompts, device="cuda")).logits[:, -1].cpu()
        logits = Batch(Llama(files, "int8"), size, 40).feed(prompts)  # 4 bits leave too little of random weights
        (batch := Batch(Llama(files, "int4"), size, 256)).feed(prompts)
        cache = model.bfloat16()(torch.tensor(prompts, device="cuda")).past_key_values

        def theirs():
            return (
                model(torch.ones((size, 1), dtype=torch.long, device="cuda"), past_key_values=cache)
                .logits.argmax(-1)
                .tolist()
            )

        return Race(
            lambda: batch.feed([[1]] * size).argmax(1),
            {"": theirs},
            lambda _: is_near(torch.from_numpy(logits), exact, 0.1),
            timer=on_host(8),
        )

    return {f"a batch of {size}": functools.partial(make, size) for size in (1, 8)}
