"""From a function over tiles and its arguments to something that can be launched."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import dpctl

from xetile.hardware.architectures import Target
from xetile.runtime import cache, launch
from xetile.runtime.arguments import Leaf, flatten
from xetile.tile.faults import FAULTS

_PACKAGE = Path(__file__).parents[1]


@functools.cache
def _identity(fn: Callable[..., None]) -> str:
    """The cache covers xetile's own source; a kernel from elsewhere brings its file."""
    path = Path(inspect.unwrap(fn).__code__.co_filename)
    return f"{fn.__module__}.{fn.__qualname__}" + ("" if path.is_relative_to(_PACKAGE) else path.read_text())


@dataclass(frozen=True)
class Launch:
    """A kernel, its arguments and its grid. It needs no device until `prepare`."""

    kernel: Callable[..., None]
    arguments: tuple[Any, ...]
    target: Target
    groups: int
    sub_groups: int = 1
    workspaces: Mapping[str, int] = field(default_factory=dict)

    @functools.cached_property
    def _signature(self) -> tuple[str, list[Leaf]]:
        text, leaves = flatten(self.arguments)
        return f"{_identity(self.kernel)} {text} {self.target!r}", leaves

    def _compile(self) -> bytes:
        from xetile.tile.lowering import lower

        return lower(self.kernel, self.arguments, self.target)

    def spirv(self) -> bytes:
        return cache.cached(self._signature[0], self._compile)

    def prepare(self, queue: dpctl.SyclQueue) -> launch.Launcher:
        key, leaves = self._signature
        kernel, items = launch.build(queue, self.target, key, self.spirv), self.sub_groups * self.target.lanes
        faults = FAULTS if self.target.emulated and not self.target.is_cpu else ()
        return launch.Launcher(queue, kernel, leaves, ([self.groups * items], [items]), self.workspaces, faults)
