"""From a function over tiles and its arguments to something that can be launched."""

import functools
import hashlib
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import dpctl

from xetile.hardware.architectures import Target
from xetile.runtime import cache, launch
from xetile.runtime.arguments import Leaf, flatten
from xetile.tile.faults import FAULTS

if TYPE_CHECKING:
    from xetile.tile.lowering import Staged

_PACKAGE = Path(__file__).parents[1]


def _is_ours(fn: Callable[..., None]) -> bool:
    """The cache's fingerprint covers xetile's own source. Any other kernel is known by the code that it emits."""
    return Path(inspect.unwrap(fn).__code__.co_filename).is_relative_to(_PACKAGE)


@dataclass(frozen=True)
class Launch:
    """A kernel, its arguments and its grid. It needs no device until `prepare`."""

    kernel: Callable[..., None]
    arguments: tuple[Any, ...]
    target: Target
    groups: int
    sub_groups: int = 1
    workspaces: Mapping[str, int] = field(default_factory=dict)
    names: dict[Any, str] | None = None  # where the arguments hold a user's code: the keys of its forms so far

    @functools.cached_property
    def _staged(self) -> "Staged":
        from xetile.tile.lowering import stage

        return stage(self.kernel, self.arguments, self.target)

    @functools.cached_property
    def _signature(self) -> tuple[str, list[Leaf]]:
        text, leaves = flatten(self.arguments)
        if self.names is not None or not _is_ours(self.kernel):
            names, form = {} if self.names is None else self.names, (text, self.target)
            if form not in names:
                names[form] = f"{hashlib.sha256(self._staged.source.encode()).hexdigest()} {self.target!r}"
            return names[form], leaves
        return f"{self.kernel.__module__}.{self.kernel.__qualname__} {text} {self.target!r}", leaves

    def spirv(self) -> bytes:
        return cache.cached(self._signature[0], lambda: self._staged.spirv())

    def prepare(self, queue: dpctl.SyclQueue) -> launch.Launcher:
        key, leaves = self._signature
        kernel, items = launch.build(queue, self.target, key, self.spirv), self.sub_groups * self.target.lanes
        vars(self).pop("_staged", None)
        faults = FAULTS if self.target.emulated and not self.target.is_cpu else ()
        return launch.Launcher(queue, kernel, leaves, ([self.groups * items], [items]), self.workspaces, faults)
