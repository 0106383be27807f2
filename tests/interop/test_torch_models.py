"""`optimize`: a layer follows its weight, whatever changes it, and a quantised weight is the only one in memory."""

import copy
import functools
import gc
import io
import weakref
from pathlib import Path

import pytest
from torch_support import DEVICE, close, layer_of, network, normal, tensor, torch

import xetile as xt

pytestmark = pytest.mark.slow
nn, functional = torch.nn, torch.nn.functional
DATA = Path(__file__).parents[1] / "data"
A = [[1, 2], [3, 4]]
optimize = functools.partial(xt.torch.optimize, group_size=128, symmetric=True, search=False, mixed=False)


def reloaded(x, **options):
    torch.save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


def dequantised(weight, bits, group_size=128):
    """By the documented formula, in float64."""
    groups = weight.detach().double().split(group_size, 1)
    scales = [x.abs().amax(1, keepdim=True) / (2 ** (bits - 1) - 1) for x in groups]
    return torch.cat([(x / scale).round() * scale for x, scale in zip(groups, scales, strict=True)], 1).float()


def rounded(model, bits):
    for layer in (x for x in model.modules() if isinstance(x, nn.Linear) and bits):
        layer.weight.data = dequantised(layer.weight, bits)
    return model


@pytest.mark.parametrize("bits", [None, 8, 4])
def test_an_optimised_model(bits):
    model, x = network(), normal(2, 3, 200)
    assert optimize(model, bits) is model and f"on {f'int{bits}' if bits else 'plain'} weights" in repr(model)
    close(result := model(x), rounded(network(), bits)(x))
    for twin in copy.deepcopy(model), reloaded(model, weights_only=False):
        assert repr(twin) == repr(model) and all(isinstance(x, nn.Parameter) for x in twin.parameters())
        with torch.inference_mode():
            assert torch.equal(twin(x), result) and torch.equal(twin(x), result)
        twin.load_state_dict({name: x * 0 for name, x in network().state_dict().items()})
        assert not twin(x).any()
    close(model.to("cpu").to(DEVICE).double()(x.double()).float(), result)
    close(model.to(torch.bfloat16)(x.bfloat16()).float(), result, atol=0.02, rtol=0)
    assert model.to("meta")(x.bfloat16().to("meta")).shape == result.shape
    model.to_empty(device=DEVICE).float().load_state_dict(network().state_dict())
    assert torch.equal(model(x), result)


@pytest.mark.parametrize("assign", [False, True])
def test_state_dicts_pass_between_plain_and_quantised_models(assign):
    source, x = optimize(network(), 4), normal(3, 200)
    for state in source.state_dict(), reloaded(source.state_dict()):
        for bits in None, 4, 8:
            model = network()
            nn.init.zeros_(model[0].weight)
            (optimize(model, bits) if bits else model).load_state_dict(state, assign=assign)
            close(model(x), source(x), atol=0.01 if bits == 8 else 1e-6, rtol=0)
    with torch.device("meta"):
        empty = optimize(nn.Linear(200, 64), 4)
    (empty if assign else empty.to_empty(device=DEVICE)).load_state_dict(network()[0].state_dict(), assign=assign)
    assert torch.equal(empty(x), source[0](x))
    assert reloaded(source.state_dict(), map_location="meta")["0.weight"].is_meta


def fused_step(layer):
    optimiser = torch.optim.SGD(layer.parameters(), lr=1, fused=True)
    layer.requires_grad_()(tensor([[1, 1]])).sum().backward()
    optimiser.step()


def subtract_from_data(layer):
    layer.weight.data -= 1


def in_inference_mode(layer):
    with torch.inference_mode():
        layer.weight.sub_(1)


def by_vectors(layer):
    vector = tensor([9, 9, 9, 9])
    nn.utils.vector_to_parameters(vector, layer.parameters())
    layer(tensor([[1, 1]]))
    nn.utils.vector_to_parameters(vector.copy_(tensor([0, 1, 2, 3])), layer.parameters())


def through_views(layer):
    for row in layer.weight.detach().T:
        row[:] = row - 1


def set_data(layer):
    layer.weight.data = layer.weight.data - 1


WRITES = [
    fused_step, subtract_from_data, in_inference_mode, by_vectors, through_views, set_data,
    lambda layer: layer.state_dict()["weight"].copy_(tensor(A) - 1),
    lambda layer: layer.weight.data.view(-1).sub_(1),
    lambda layer: torch.sub(tensor(A), 1, out=layer.weight.data),
    lambda layer: torch._foreach_sub_([layer.weight.data], 1),
    lambda layer: torch.from_dlpack(layer.weight.data).sub_(1),
    lambda layer: setattr(layer, "weight", nn.Parameter(tensor(A) - 1)),
]  # fmt: skip


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("bits", [None, 8])
def test_a_write_takes_effect_or_raises(write, bits):
    layer, ones, expected = optimize(layer_of(A), bits), tensor([[1, 1]]), [[1, 5]]
    with torch.no_grad():
        layer(ones)
    try:
        write(layer)
    except RuntimeError as error:
        assert bits and "quantised weight" in str(error)
        expected = [[3, 7]]
    for grad in False, True:
        with torch.set_grad_enabled(grad):
            close(layer(ones), tensor(expected), atol=0.02 if bits else 0, rtol=0)


@pytest.mark.parametrize("bits", [None, 8])
def test_compiling_for_leaves_no_empty_weight(bits):
    layer, ones = layer_of(A), tensor([[1, 1]])
    with torch.no_grad():
        with xt.compiling_for("sm_90"):
            optimize(layer, bits)(ones)
        close(layer(ones), tensor([[3, 7]]), atol=0.02, rtol=0)


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_computed_weights_under_compile():
    model = nn.Sequential(*(nn.utils.weight_norm(layer_of([[x, 0], [0, x]])) for x in (2, 3)))
    with pytest.raises(ValueError, match="layer '0'.+weight_norm"):
        optimize(model, 4)
    with torch.no_grad():
        assert torch.compile(optimize(model), backend="aot_eager")(tensor([[1, 1]])).tolist() == [[6, 6]]


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_quantised_model_follows_its_weights(backend):
    model, x = optimize(network(), 4), normal(3, 200, grad=True)
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    with torch.no_grad():
        close(compiled(x), model(x))
        model[2].weight.copy_(-network()[2].weight)
        close(compiled(x), -rounded(network(), 4)(x))
    close(*(torch.autograd.grad(f(x).sum(), x) for f in (compiled, lambda x: -rounded(network(), 4)(x))))
    close(model.half()(x.half()).float(), -rounded(network(), 4)(x), atol=0.01, rtol=0)


def test_quantising_frees_the_weight_and_can_be_undone():
    model, x = network(), normal(3, 200)
    with torch.no_grad():
        optimize(model)(x)
    storage = weakref.ref(model[0].weight.untyped_storage())
    with torch.no_grad():
        result = optimize(model, 4)(x)
    words = weakref.ref(model[0].weight.words.untyped_storage())
    gc.collect()
    assert storage() is None and words().nbytes() < 200 * 64
    close(model[0].weight.T[5:9] + 0, dequantised(network()[0].weight, 4).T[5:9])
    close(optimize(model)(x), result)
    gc.collect()
    assert words() is None and type(model[0].weight) is nn.Parameter and model[0].weight.is_contiguous()


def test_tied_weights():
    model = nn.ModuleList([nn.Embedding(8, 8), *(nn.Linear(8, 8) for _ in range(5))]).to(DEVICE)
    model[1].weight, model[3].weight = model[0].weight, model[2].weight
    model[5].weight = nn.Parameter(model[4].weight.data.T)
    optimize(model, 4)
    assert ["int4" in repr(x) for x in model[1:]] == [False, True, True, False, False]
    for twin in model, copy.deepcopy(model), reloaded(model, weights_only=False).half():
        assert twin[1].weight is twin[0].weight and twin[3].weight is twin[2].weight


@pytest.mark.parametrize("bits", [None, 8, 4])
def test_a_model_that_the_first_release_saved(bits):
    model, expected = torch.load(DATA / "optimised_v1.pt", DEVICE, weights_only=False)[bits]
    close(model(torch.arange(10, device=DEVICE)), expected)
    assert model[1].weight is model[3].weight and ("int" in repr(model[1])) == bool(bits)


def test_a_quantised_weight_of_the_first_format():
    saved = torch.load(DATA / "quantised_tensor_v1.pt", DEVICE)
    close(saved["weight"].dequantize(), dequantised(saved["original"], 4, 16))


@pytest.mark.parametrize("bits", [None, 4])
def test_training(bits):
    models, x = (rounded(network(), bits), optimize(network(), bits)), normal(2, 3, 200)
    for model in models:
        optimiser = torch.optim.AdamW([model[0].bias] if bits else model.parameters(), 0.001, fused=True)
        for _ in range(3):
            optimiser.zero_grad()
            model(x).square().sum().backward()
            optimiser.step()
    close(*(model(x) for model in models), atol=1e-4, rtol=0)


@pytest.mark.parametrize("bits", [None, 8])
def test_pytorchs_encoder_runs_our_layers(bits, monkeypatch):
    torch.manual_seed(0)
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2).to(DEVICE).eval()
    x, padding, calls = normal(2, 5, 16), tensor([[0] * 5, [0, 0, 0, 1, 1]]).bool(), []
    expected = encoder(x, src_key_padding_mask=padding)
    ours = type(optimize(encoder, bits).layers[0].linear1)
    monkeypatch.setattr(ours, "forward", lambda self, x, forward=ours.forward: calls.append(self) or forward(self, x))
    with torch.no_grad():
        close(encoder(x, src_key_padding_mask=padding), expected, atol=0.02 if bits else 1e-5, rtol=0)
    assert len(calls) == 4


@pytest.mark.sycl
@pytest.mark.parametrize("bits", [None, 8])
def test_an_unaligned_parameter_is_moved_once(bits):
    layer = nn.Linear(2, 2)
    flat = torch.frombuffer(bytearray(25), dtype=torch.float32, offset=1).copy_(tensor([1, 2, 3, 4, 5, 6]))
    layer.weight.data, layer.bias.data = flat[:4].view(2, 2), flat[4:]
    close(optimize(layer, bits)(tensor([1, 1])), tensor([8, 13]), atol=0.02, rtol=0)
    assert layer.bias.data_ptr() % 4 == 0 and (bits or layer.weight.data_ptr() % 4 == 0)


def test_a_refused_model_is_left_as_it_was():
    model = network()
    model[2].double()
    for options, words in (
        ({"bits": 3}, "bits is 3"),
        ({"bits": 4}, "layer '2'.+float64"),
        ({"bits": 4, "group_size": 0}, "group_size"),
    ):
        with pytest.raises((TypeError, ValueError), match=words):
            optimize(model, **options)
    assert type(model[0]) is nn.Linear and type(model[0].weight) is nn.Parameter
