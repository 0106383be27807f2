"""The part of a back end that is alike for all: staging through LLVM, and the kernel cache."""

import contextvars
from abc import abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

from xetile.compiler import cache
from xetile.core import Backend, Parameters
from xetile.core.calls import current_call
from xetile.core.device import recording
from xetile.core.program import planner

if TYPE_CHECKING:
    from xetile.compiler.emitter import Emitter
    from xetile.compiler.module import Staged


class LlvmBackend(Backend):
    """LLVM is imported only when a kernel is missing from the cache."""

    toolchain: ClassVar[tuple[str, ...]]  # the packages whose versions its code depends on

    @abstractmethod
    def emitter(self, parameters: Parameters) -> "Emitter":
        """At the start of a new module's kernel, whose last argument holds the scalars."""

    @abstractmethod
    def compile(self, staged: "Staged") -> bytes: ...

    def stage(self, kernel: Callable[..., None], arguments: tuple[Any, ...], sub_groups: int) -> "Staged":
        from xetile.compiler import module

        apart = contextvars.copy_context()  # What a kernel's Python calls is no part of the call that compiles it.
        for variable in planner, recording, current_call:
            apart.run(variable.set, None)
        return apart.run(module.stage, kernel, arguments, sub_groups, self.emitter)

    def binary(self, key: str, staged: Callable[[], "Staged"]) -> bytes:
        return cache.cached(key, lambda: self.compile(staged()), self.toolchain)
