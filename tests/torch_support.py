"""Tensors and a small model, on the CPU or, with `--card`, on the card. Without PyTorch, importing it skips."""

import os

import pytest

torch = pytest.importorskip("torch")
DEVICE = "cuda" if os.environ.get("XETILE_DEVICE") == "cuda" else "cpu"
close = torch.testing.assert_close


def tensor(values):
    return torch.tensor(values, dtype=torch.float32, device=DEVICE)


def normal(*shape, dtype=torch.float32, grad=False):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, dtype=dtype).to(DEVICE).requires_grad_(grad)


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(200, 64), torch.nn.ReLU(), torch.nn.Linear(64, 9, bias=False)).to(DEVICE)


def layer_of(weight):
    weight = tensor(weight)
    layer = torch.nn.Linear(*weight.shape[::-1], bias=False, device=DEVICE)
    layer.weight = torch.nn.Parameter(weight)
    return layer
