"""Whether PyTorch follows the operations of this thread. Each function takes the module, which we never import."""

from collections.abc import Callable, Iterable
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


def _first_test(torch: ModuleType) -> bool:
    """Every call asks, so this looks PyTorch's functions up once, and puts a quicker test in its own place."""
    state, forward_ad = torch._C, torch.autograd.forward_ad
    mapping, tracing = state._are_functorch_transforms_active, state._is_tracing
    dispatch_modes, function_modes = state._len_torch_dispatch_stack, state._len_torch_function_stack

    def test(torch: ModuleType) -> bool:
        if mapping() or tracing() or dispatch_modes() or function_modes() or forward_ad._current_level >= 0:
            return active_transform(torch) is not None or is_in_forward_mode(torch)
        return False

    transform_test[0] = test
    return test(torch)


transform_test: list[Callable[[ModuleType], bool]] = [_first_test]  # It tells whether a transform or tracer is active.


def is_followed(torch: ModuleType, arguments: Iterable[object]) -> bool:
    """Whether autograd, a transform or a tracer must see a call with these arguments."""
    if torch.is_grad_enabled():
        for x in arguments:
            if getattr(x, "requires_grad", False) and isinstance(x, torch.Tensor):
                return True
    return transform_test[0](torch)
