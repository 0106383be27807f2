"""Which of our layers can stand for a module, or why none can."""

import operator
import sys
from typing import Any

import torch
from torch.nn import Module

from xetile.torch.layers import Conv1D, Experts, Layer, Linear, RmsNorm

# A forward that names nothing else depends on no state that a trace could miss.
_NAMES = {"weight", "bias", "T", "mT", "t", "linear", "matmul", "torch", "nn", "functional", "F", "super", "forward"}
_FORMS: dict[Any, str] = {
    operator.matmul: "{} @ {}",
    torch.matmul: "{} @ {}",
    "matmul": "{} @ {}",
    operator.add: "{} + {}",
    operator.iadd: "{} + {}",
    getattr: "{}.{}",
    "t": "{}.T",
    "output": "{}",
}
_NORM_NAMES = {"dtype", "to", "torch", "float32", "pow", "mean", "rsqrt", "variance_epsilon", "weight"}
_WIDE = "to(x, torch.float32)"
_FACTOR = f"rsqrt(add(mean(pow({_WIDE}, 2), -1, keepdim=True), {{}}))"
_NORM = f"output(mul(weight, to(mul({_WIDE}, {_FACTOR}), getattr(x, dtype))))"


def _formula(node: Any) -> str:
    if not isinstance(node, torch.fx.Node):
        return "T" if node == "mT" else str(node)
    if node.op in ("placeholder", "get_attr"):
        return "x" if node.op == "placeholder" else str(node.target)
    parts = [_formula(x) for x in (*node.args, *node.kwargs.values()) if x is not None]
    if node.target is torch.nn.functional.linear:
        return f"{parts[0]} @ {parts[1]}.T" + "".join(f" + {x}" for x in parts[2:])
    return _FORMS.get(node.target, "?").format(*parts)


def _traced(module: Module) -> Any:
    """The node of its result, or None if it branches on its input."""
    try:
        *_, output = torch.fx.Tracer().trace(module).nodes
    except (TypeError, ValueError, RuntimeError):
        return None
    return output


def _only_multiplies(module: torch.nn.Linear) -> bool:
    kinds = type(module).__mro__
    forwards = [vars(kind)["forward"] for kind in kinds[: kinds.index(torch.nn.Linear)] if "forward" in vars(kind)]
    for code in (getattr(x, "__code__", None) for x in forwards):
        if (
            code is None
            or code.co_argcount != 2
            or set(code.co_names) - _NAMES
            or set(code.co_freevars) - {"__class__"}
        ):
            return False
    return not forwards or _formula(_traced(module)) == "x @ weight.T" + " + bias" * (module.bias is not None)


def _calls(node: Any) -> str:
    if not isinstance(node, torch.fx.Node) or node.op in ("placeholder", "get_attr"):
        return _formula(node)
    parts = [*map(_calls, node.args), *(f"{name}={_calls(x)}" for name, x in node.kwargs.items())]
    return f"{getattr(node.target, '__name__', node.target)}({', '.join(parts)})"


def _is_rms_norm(module: Module) -> bool:
    """As Llama's is, and its many copies."""
    code, eps = getattr(type(module).forward, "__code__", None), vars(module).get("variance_epsilon")
    is_plain = type(module._parameters.get("weight")) is torch.nn.Parameter and isinstance(eps, float) and eps >= 0
    if not (is_plain and code and code.co_varnames[: code.co_argcount] == ("self", "hidden_states")):
        return False
    return set(code.co_names) == _NORM_NAMES and not code.co_freevars and _calls(_traced(module)) == _NORM.format(eps)


def _has_experts(module: Module) -> bool:
    flags = "_apply_gate", "has_gate", "has_bias", "is_transposed"
    return all(hasattr(module, x) for x in flags) and module._parameters.keys() >= set(Experts.weights_of(module))


def layer_for(module: Module) -> type[Layer] | str:
    """Our class, or the reason against."""
    if isinstance(module, Layer):
        return type(module) if module.origin is None else type(module).__bases__[0]
    if type(module) is torch.nn.Linear:
        return Linear
    if type(module) is torch.nn.modules.linear.NonDynamicallyQuantizableLinear:
        return "nn.MultiheadAttention reads its weight, and never calls it"
    if isinstance(module, torch.nn.Linear):
        weight = module._parameters.get("weight")
        if type(weight) is not torch.nn.Parameter or not weight.is_floating_point():
            return "its weight is computed, lazy or of another library's kind"
        return Linear if _only_multiplies(module) else "its forward does more than multiply"
    if type(module) is getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None):
        return Conv1D
    if _has_experts(module):
        return "its experts are shared among processes" if getattr(module, "_is_expert_parallel", False) else Experts
    return RmsNorm if _is_rms_norm(module) else "it is not a linear layer"
