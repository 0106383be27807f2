"""Whether PyTorch follows the operations of this thread. Each function takes the module, which we never import."""

from collections.abc import Iterable
from types import ModuleType


def active_transform(torch: ModuleType) -> str | None:
    """Names what follows PyTorch's operations just now, and would not see a kernel of ours."""
    state = torch._C
    if state._are_functorch_transforms_active():
        return "a transform of torch.func, such as grad, jvp or vmap,"
    if state._is_tracing():
        return "torch.jit.trace"
    if state._len_torch_dispatch_stack() or (
        state._len_torch_function_stack() and torch._ops._len_torch_dispatch_stack_pre_dispatch()
    ):
        return "a dispatch mode, such as that of make_fx or torch.export,"
    return None


def is_in_forward_mode(torch: ModuleType) -> bool:
    return bool(torch.autograd.forward_ad._current_level >= 0 and torch._C._is_fwd_grad_enabled())


def is_followed(torch: ModuleType, arguments: Iterable[object]) -> bool:
    """Whether autograd, a transform or a tracer must see a call with these arguments."""
    if torch.is_grad_enabled():
        for x in arguments:
            if getattr(x, "requires_grad", False) and isinstance(x, torch.Tensor):
                return True
    return active_transform(torch) is not None or is_in_forward_mode(torch)
