"""Registering an operator with PyTorch so that backward mode, forward mode and `torch.func` all follow it.

`torch.library.custom_op` has no rule for forward mode, and silently drops a tangent. So each operator gets an autograd
kernel of its own, which works at one level of the transforms, as those of PyTorch's own operators do.
"""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd.forward_ad import _set_fwd_grad_enabled
from torch.autograd.function import _SingleLevelFunction

from xetile.core.torch_state import is_in_forward_mode

Axes = Sequence[int | None]  # For each argument, the axis that `vmap` maps over.
_library = torch.library.Library("xetile", "DEF")


class Rules(_SingleLevelFunction):
    """An operator's derivatives. These refuse them, and a subclass may give `derivatives` and `jvp`."""

    keeps = slice(0)  # the results that are saved after the arguments. Any but the first is only for the derivatives.

    @classmethod
    def forward(cls, ctx: Any, operator: Any, keys: Any, *args: Any) -> Any:
        tensors = [x if isinstance(x, Tensor) else None for x in args]
        ctx.save_for_forward(*tensors)
        ctx.options = [None if isinstance(x, Tensor) else x for x in args]
        ctx.what = operator._opname
        with torch.enable_grad(), _set_fwd_grad_enabled(True):  # for the levels below
            result = _below_autograd(operator, keys, args)
        results = result if isinstance(result, tuple) else (result,)
        ctx.save_for_backward(*tensors, *results[cls.keeps])
        if cls.keeps.start:
            ctx.mark_non_differentiable(*results[1:])
        return result

    @classmethod
    def backward(cls, ctx: Any, slope: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad[2:]
        slopes = cls.derivatives(ctx, slope, needed)
        return None, None, *(x if need else None for need, x in itertools.zip_longest(needed, slopes[: len(needed)]))

    @staticmethod
    def derivatives(ctx: Any, slope: Tensor, needed: Sequence[bool]) -> Sequence[Tensor | None]:
        """Those by the first arguments."""
        pairs = zip(ctx.saved_tensors, needed, strict=True)
        return [refuse(slope, x, ctx.what) if need else None for x, need in pairs]

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensor:
        raise RuntimeError(f"xetile has no forward-mode derivative of {ctx.what}; use PyTorch's own there")


def _below_autograd(operator: Any, keys: Any, args: Sequence[Any]) -> Tensor:
    with torch._C._AutoDispatchBelowAutograd():
        return operator.redispatch(keys & torch._C._after_autograd_keyset, *args)


def define(
    schema: str,
    compute: Callable[..., Any],
    shape: Callable[..., Any],
    rules: type[Rules] = Rules,
    batched: Callable[..., Tensor] | None = None,
) -> Any:
    """Gives the new operator. Each function is called with all the arguments, in order.

    `shape` makes the result with no values. `batched(count, axes, *arguments)` gives the results of `count` calls along
    a first axis, for `vmap`. Without it they are computed one by one.
    """
    name = _library.define(schema, tags=torch.Tag.pt2_compliant_tag)
    operator = getattr(torch.ops.xetile, name).default
    defaults = tuple(x.default_value for x in operator._schema.arguments)

    def completed(args: tuple[Any, ...]) -> tuple[Any, ...]:
        """The dispatcher leaves out the last arguments where they are the defaults."""
        return args + defaults[len(args) :]

    def kernel(*args: Any) -> Tensor:
        with torch.no_grad(), _set_fwd_grad_enabled(False) if is_in_forward_mode(torch) else contextlib.nullcontext():
            return compute(*completed(args))

    def autograd_kernel(keys: Any, *args: Any) -> Tensor:
        if is_in_forward_mode(torch) or (torch.is_grad_enabled() and torch._C._any_requires_grad(*args)):
            with enable_single_level_autograd_function():
                return rules.apply(operator, keys, *completed(args))
        return _below_autograd(operator, keys, args)

    def vmap_kernel(info: Any, axes: Axes, *args: Any) -> tuple[Any, Any]:
        args, axes = completed(args), (*axes, *[None] * (len(defaults) - len(axes)))
        if batched is not None:
            return batched(info.batch_size, axes, *args), 0
        pairs = list(zip(args, axes, strict=True))
        calls = ([x if axis is None else x.select(axis, i) for x, axis in pairs] for i in range(info.batch_size))
        results = [operator(*call) for call in calls]
        if isinstance(results[0], tuple):
            return tuple(map(torch.stack, zip(*results, strict=True))), (0,) * len(results[0])
        return torch.stack(results), 0

    _library.impl(name, kernel, "CompositeExplicitAutograd")
    _library.impl(name, autograd_kernel, "Autograd", with_keyset=True)
    for mark in "Conjugate", "Negative":  # PyTorch would otherwise copy such a tensor.
        _library.impl(name, torch.library.fallthrough_kernel, mark)
    torch.library.register_fake(operator, lambda *args: shape(*completed(args)), lib=_library)
    torch.library.register_vmap(operator, vmap_kernel, lib=_library)
    return operator


def _raise(gradient: Tensor, like: Tensor, what: str) -> Tensor:
    raise RuntimeError(f"xetile has no gradient for {what}; use PyTorch's own where you train, or detach the inputs")


# It is an operator, so that a compiled backward pass raises when it runs, and not when it is traced.
refuse = define(
    "refuse(Tensor gradient, Tensor like, str what) -> Tensor", _raise, lambda _, like, __: torch.empty_like(like)
)
