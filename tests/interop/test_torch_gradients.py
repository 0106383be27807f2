"""The gradients of the layers, of contractions and of epilogues, by finite differences and against PyTorch's own."""

import pytest
from torch_support import DEVICE, close, normal, torch

import xetile as xt
from xetile import epilogue as ep
from xetile.torch import epilogues

pytestmark = pytest.mark.slow
functional = torch.nn.functional
SIZES = torch.tensor([2, 0, 4], device=DEVICE)  # of 7 rows
MASK = torch.tensor([[1, 0, 0], [0, 1, 1]] * 2, device=DEVICE).bool()


def experts(x, w1, w2, b1, b2, w3):
    return xt.nn.mlp(x, w1, w2, b1, b2, w3=w3, activation="gelu", group_sizes=SIZES)


def affine(a, b, factor, offset, other):
    chain = [ep.scale(factor, offset, by="row"), ep.tanh(), ep.multiply(other), ep.scale(0.5), ep.residual(other)]
    return xt.gemm(a, b, other, 0.7, 0.3, chain)


def clipped(a, b, low, up):
    return xt.gemm(a, b, epilogue=[ep.maximum(low), ep.minimum(1.0), ep.gated_silu(up), ep.sigmoid(), ep.gelu("none")])


def dropped(a, b):
    return xt.gemm(a, b, epilogue=[ep.dropout(0.3, seed=2**63 + 5), ep.relu(), ep.dropout(0.5, mask=MASK)])


CALLS = {
    "attention": (
        lambda q, k, v, sinks: xt.nn.attention(q, k, v, causal="lower_right", window=4, softcap=2.0, sinks=sinks),
        [(1, 4, 5, 3), (1, 2, 7, 3), (1, 2, 7, 2), (4,)],
    ),
    "softmax": (lambda x: xt.nn.softmax(x, 1, scale=0.7), [(2, 5, 3)]),
    "layer norm": (xt.nn.layer_norm, [(2, 3, 6), (6,), (6,)]),
    "RMS norm": (xt.nn.rms_norm, [(2, 3, 6), (6,)]),
    "bare norms": (lambda x: xt.nn.rms_norm(xt.nn.layer_norm(x) + x), [(3, 6)]),
    "einsum": (lambda *x: xt.einsum("...ij,jkk,...l->...ik", *x), [(2, 3, 4), (4, 2, 2), (1, 5)]),
    "a trace": (lambda x: xt.einsum("iij", x), [(3, 3, 2)]),
    "grouped": (lambda a, b: xt.grouped_gemm(a, b.mT, SIZES), [(7, 4), (3, 5, 4)]),
    "grouped, with arrays": (
        lambda a, b, c, d: xt.grouped_gemm(a, b, SIZES, [ep.bias(c), ep.multiply(d), ep.silu()]),
        [(7, 4), (3, 4, 5), (5,), (3, 7, 5)],
    ),
    "mlp": (lambda *x: xt.nn.mlp(*x, activation="silu"), [(2, 3, 4), (4, 6), (6, 3), (6,), (3,)]),
    "experts": (experts, [(7, 4), (3, 4, 5), (3, 5, 2), (3, 5), (3, 2), (3, 4, 5)]),
    "affine epilogues": (affine, [(2, 4, 5), (5, 3), (4,), (4,), (4, 3)]),
    "clipping and gates": (clipped, [(4, 5), (5, 3), (3,), (4, 3)]),
    "dropout": (dropped, [(4, 5), (5, 3)]),
}


def leaves(shapes, dtype):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(x, generator=generator, dtype=dtype).to(DEVICE).requires_grad_() for x in shapes]


@pytest.mark.parametrize("name", CALLS)
def test_by_finite_differences(name):
    call, arguments = CALLS[name][0], leaves(CALLS[name][1], torch.float64)
    assert torch.autograd.gradcheck(call, arguments, fast_mode=True)
    with torch.no_grad():
        plain = call(*arguments)
    close(call(*arguments), plain)


@pytest.mark.parametrize("name", [name for name in CALLS if name != "dropout"])
def test_compiled_with_no_break(name):
    call, arguments = CALLS[name][0], leaves(CALLS[name][1], torch.float64)
    torch.compiler.reset()
    compiled = torch.compile(lambda *x: call(*x), fullgraph=True, backend="aot_eager")
    close(*(torch.autograd.grad(f(*arguments).square().sum(), arguments) for f in (compiled, call)))


def test_a_complex_contraction():
    arguments = leaves([(3, 4), (4, 2)], torch.complex128) + leaves([(2,)], torch.float64)
    assert torch.autograd.gradcheck(lambda *x: xt.einsum("ij,jk,k->i", *x), arguments, fast_mode=True)


def test_the_operators_pass_opcheck():
    q, x, w, vector = leaves([(1, 2, 5, 4), (7, 4), (3, 4, 4), (4,)], torch.float64)
    chain, arrays = epilogues.described([ep.bias(vector), ep.silu()])
    operators = torch.ops.xetile
    for operator, arguments in [
        (operators.attention, (q, q, q, None, True)),
        (operators.softmax, (x, 0, 0.5)),
        (operators.layer_norm, (x, vector, None, 1e-5)),
        (operators.rms_norm, (x, vector, 1e-5)),
        (operators.einsum, ("ij,gjk->kgi", None, x, w)),
        (operators.grouped_gemm, (x, w, SIZES)),
        (operators.fused, (x, w[0].detach(), None, None, 1.0, 1.0, None, None, chain, *arrays)),
    ]:
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


def test_bfloat16_beside_pytorchs_own():
    def ours(x, w1, w2, bias, gain):
        y = xt.nn.mlp(xt.nn.rms_norm(x, gain), w1, w2, bias, activation="silu")
        return xt.nn.attention(y, x, x, causal=True)

    def theirs(x, w1, w2, bias, gain):
        y = functional.silu(functional.rms_norm(x, (32,), gain, 1e-6) @ w1 + bias) @ w2
        return functional.scaled_dot_product_attention(y, x, x, is_causal=True)

    arguments = [x / 4 for x in leaves([(2, 2, 70, 32), (32, 48), (48, 32), (48,), (32,)], torch.bfloat16)]
    got = torch.autograd.grad(ours(*arguments).square().sum(), arguments)
    exact = torch.autograd.grad(theirs(*(x.double() for x in arguments)).square().sum(), arguments)
    for x, y in zip(got, exact, strict=True):
        close(x, y, atol=0.04 * float(y.abs().max()), rtol=0)


def test_the_input_of_quantised_weights():
    x, weights = normal(5, 64, grad=True), xt.quantize(normal(64, 24), search=True, symmetric=False)
    expected = torch.autograd.grad(functional.relu(x @ weights.dequantize()).sum(), x)
    close(torch.autograd.grad(xt.gemm(x, weights, epilogue=[ep.relu()]).sum(), x), expected)
    close(torch.autograd.grad(functional.relu(xt.matmul(x, weights)).sum(), x), expected)


def test_a_second_derivative_is_refused_and_not_dropped():
    x, weight = leaves([(3, 6), (6,)], torch.float32)
    (slope,) = torch.autograd.grad(xt.nn.layer_norm(x, weight).square().sum(), weight, create_graph=True)
    with pytest.raises(RuntimeError, match="xetile has no gradient for layer_norm_backward"):
        slope.sum().backward()
