"""Forward mode, `torch.func`, tracers and tensor subclasses get PyTorch's own answer, or a refusal."""

import pytest
from torch_support import DEVICE, close, layer_of, network, normal, tensor, torch

import xetile as xt
from xetile import epilogue as ep
from xetile.torch import optimize

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning")]
func, forward_ad = torch.func, torch.autograd.forward_ad
A = [[1, 2], [3, 4]]


def dual(f, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.flip(0)))).tangent


def make_fx(f, x, **options):
    from torch.fx.experimental import proxy_tensor

    return proxy_tensor.make_fx(lambda x: f(x), **options)(x)(x * 3)


def exported(f, x):
    class Model(torch.nn.Module):
        def forward(self, x):
            return f(x)

    return torch.export.export(f if isinstance(f, torch.nn.Module) else Model(), (x,)).module()(x * 3)


TRANSFORMS = {
    "dual": dual,
    "jvp": lambda f, x: func.jvp(f, (x,), (x.flip(0),)),
    "grad": lambda f, x: func.grad(lambda x: f(x).square().sum())(x),
    "hessian": lambda f, x: func.hessian(lambda x: f(x).square().sum())(x),
    "vmap": lambda f, x: func.vmap(f, 2)(torch.stack([x, x * 2, -x], 2)),
    "functionalize": lambda f, x: func.functionalize(f)(x),
    "trace": lambda f, x: torch.jit.trace(lambda x: f(x), x, check_trace=False)(x * 3),
    "make_fx": make_fx,
    "make_fx, before dispatch": lambda f, x: make_fx(f, x, pre_dispatch=True),
    "export": exported,
}


CASES = [(name, call) for name in TRANSFORMS for call in ("gemm", "operator", "layer", "int8")]
CASES.remove(("make_fx, before dispatch", "int8"))  # PyTorch raises there for a real tensor of any subclass.


@pytest.mark.parametrize(("name", "call"), CASES)
def test_products_follow_each_transform(name, call):
    w, x = normal(4, 4), normal(4, 4) + 1
    layer = optimize(layer_of(w.tolist()), 8 if call == "int8" else None).requires_grad_(False)
    w = layer.weight + 0
    ours, theirs = {
        "gemm": (lambda x: xt.gemm(x, xt.matmul(w, x), x[0], 0.5, 2), lambda x: 0.5 * x @ w @ x + 2 * x[0]),
        "operator": (lambda x: torch.ops.xetile.gemm(x, x), lambda x: x @ x),
    }.get(call, (layer, lambda x: x @ w.T))
    close(TRANSFORMS[name](ours, x), TRANSFORMS[name](theirs, x), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize(
    "call",
    [
        xt.permute,
        lambda x: xt.nn.gemm_softmax(x, x),
        lambda x: xt.gemm(*[torch.ones(4, 4, device=DEVICE)] * 2, epilogue=[ep.gelu_backward(x)]),
        lambda x: xt.pack(x).unpack(),
    ],
)
def test_the_other_calls_refuse_each(name, call):
    with pytest.raises(RuntimeError, match="is active, which would not see this call"):
        TRANSFORMS[name](call, normal(4, 4))


def test_attention_follows_each_transform_but_forward_mode():
    def ours(x):
        return xt.nn.attention(x, x, x, causal=True)

    def theirs(x):
        return torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)

    x = normal(1, 2, 5, 16)
    for name in "trace", "make_fx", "export":
        close(TRANSFORMS[name](ours, x), theirs(x * 3), atol=1e-4, rtol=1e-4)
    close(func.vmap(ours)(torch.stack([x, -x])), torch.stack([theirs(x), theirs(-x)]))
    close(TRANSFORMS["grad"](ours, x), TRANSFORMS["grad"](theirs, x), atol=1e-4, rtol=1e-4)
    for name in "dual", "jvp", "hessian":
        with pytest.raises(RuntimeError, match="xetile has no forward-mode derivative of attention"):
            TRANSFORMS[name](ours, x)


@pytest.mark.parametrize(
    "shapes", [((5,), (5,)), ((5,), (2, 5, 3)), ((2, 4, 5), (5,)), ((2, 1, 4, 5), (3, 5, 2))], ids=str
)
@pytest.mark.parametrize("axes", [(0, None, None), (None, -1, None), (None, None, 0), (-1, 0, -1)], ids=str)
def test_vmap_of_vectors_and_batches(shapes, axes):
    shapes = *shapes, (normal(*shapes[0]) @ normal(*shapes[1])).shape[-1:]
    arguments = [
        normal(*x) if axis is None else normal(6, *x).movedim(0, axis) for x, axis in zip(shapes, axes, strict=True)
    ]
    close(func.vmap(xt.gemm, axes)(*arguments), func.vmap(lambda a, b, c: a @ b + c, axes)(*arguments))


def test_gradients_for_each_sample_by_the_parameters():
    def gradients(model):
        loss = func.grad(lambda parameters, x: func.functional_call(model, parameters, x).square().sum())
        return func.vmap(loss, (None, 0))(dict(model.named_parameters()), normal(3, 200))

    close(gradients(optimize(network())), gradients(network()))
    assert func.jvp(optimize(layer_of(A)), (tensor([[1, 1]]),), (tensor([[1, 0]]),))[1].tolist() == [[1, 3]]


def test_a_subclass_with_operations_of_its_own_is_refused():
    from torch.nn.attention.bias import causal_upper_left
    from torch.testing._internal.two_tensor import TwoTensor

    class Named(torch.Tensor):
        pass

    q, x, layer = normal(1, 1, 40, 16), tensor(A), optimize(layer_of(A))
    close(xt.gemm(x.as_subclass(Named), x).as_subclass(torch.Tensor), x @ x)
    for grad in False, True:
        with pytest.raises(TypeError, match="mask is a CausalBias, a subclass"):
            xt.nn.attention(q.requires_grad_(grad), q, q, causal_upper_left(40, 40))
    with pytest.raises(TypeError, match="x is a TwoTensor, a subclass"):
        xt.nn.softmax(TwoTensor(x, -x))
    close(layer(TwoTensor(x, -x)).b, -x @ x.T)
