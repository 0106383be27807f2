"""Optimised models under transformers, peft and accelerate, each beside the plain model."""

import copy

import pytest
from torch_support import DEVICE, close, network, normal, torch

from xetile.torch import optimize

pytestmark = pytest.mark.slow
transformers, accelerate = pytest.importorskip("transformers"), pytest.importorskip("accelerate")
TOKENS = torch.randint(50, (8, 12), generator=torch.Generator().manual_seed(0))


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, tie_word_embeddings=True, **sizes)
    return transformers.LlamaForCausalLM(config).to(DEVICE)


def logits(model):
    with torch.no_grad():
        return model.eval()(TOKENS.to(DEVICE)).logits


def test_the_default_trainer_teaches_both_alike(tmp_path):
    models, before = (llama(), optimize(llama())), logits(llama())
    for model in models:
        arguments = transformers.TrainingArguments(tmp_path, max_steps=4, learning_rate=1e-3, disable_tqdm=True)
        transformers.Trainer(model, arguments, train_dataset=[{"input_ids": x, "labels": x} for x in TOKENS]).train()
    close(*map(logits, models), atol=1e-4, rtol=0)
    assert (logits(models[1]) - before).abs().max() > 0.05


def test_a_peft_merge():
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(1)
        return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False))

    model, before = adapted(optimize(llama())), logits(llama())
    close(logits(model), expected := logits(adapted(llama())))
    close(logits(model.merge_and_unload()), expected)
    assert (expected - before).abs().max() > 0.05
    quantised = adapted(optimize(llama(), 8))
    close(logits(quantised), expected, atol=0.01, rtol=0)
    with pytest.raises(RuntimeError, match="would write to a quantised weight"):
        quantised.merge_and_unload()


def test_save_pretrained_needs_plain_weights(tmp_path):
    model = optimize(llama(), 8)
    expected = logits(model)
    with pytest.raises(RuntimeError, match=r"quantised weight.+optimize\(model\)"):
        model.save_pretrained(tmp_path)
    optimize(model).save_pretrained(tmp_path)
    close(logits(transformers.LlamaForCausalLM.from_pretrained(tmp_path).to(DEVICE)), expected)


@pytest.mark.parametrize("bits", [None, 4])
def test_offloading(bits):
    with pytest.raises(ValueError, match="layer '0'.+accelerate.+optimise the model first"):
        optimize(accelerate.cpu_offload(network(), DEVICE), bits)
    model, x = optimize(network(), bits), normal(3, 200)
    offloaded = accelerate.cpu_offload(copy.deepcopy(model), DEVICE)
    with torch.no_grad():
        assert torch.equal(offloaded(x), model(x)) and offloaded[0].weight.is_meta
