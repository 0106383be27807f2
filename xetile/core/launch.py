"""A kernel with its arguments and its grid."""

import functools
import hashlib
import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from xetile.core.arguments import Parameters, flatten
from xetile.core.backend import Backend
from xetile.core.views import View

ENTRY = "xetile_kernel"
SCRATCH = "scratch"  # names a workspace whose contents last for one launch
COUNTERS = "counters"  # names a workspace that every kernel finds zero and leaves zero
KEPT = "kept alive"  # names a list of the further tensors that a launch reaches, by address
_PACKAGE = Path(__file__).parents[1]


@dataclass(frozen=True)
class Launch:
    """It needs no device until `Device.prepare`."""

    kernel: Callable[..., None]
    arguments: tuple[Any, ...]
    target: Backend
    groups: int
    sub_groups: int = 1
    workspaces: Mapping[str, int] = field(default_factory=dict)
    forms: dict[str, tuple[str, bytes]] | None = None  # of a user's kernel: the key and the code of each so far
    label: str = ""
    before: tuple[tuple["Launch", View], ...] = ()  # each fills a temporary array, which this one then reads
    seconds: float = math.inf  # the cost model's guess, if it has one
    pieces: tuple["Launch", ...] = ()  # of the same kernel, which a device runs in turn in place of this one

    @property
    def name(self) -> str:
        return (self.label or self.kernel.__name__).strip("_")

    @property
    def scratch(self) -> int:
        return self.workspaces.get(SCRATCH, 0)

    @functools.cached_property
    def parameters(self) -> Parameters:
        return Parameters.of(flatten(self.arguments)[1])

    def staged(self) -> Any:
        return self.target.stage(self.kernel, self.arguments, self.sub_groups)

    @functools.cached_property
    def _built(self) -> tuple[str, bytes | None]:
        """The cache's fingerprint covers xetile's own source. Any other kernel is known by the code that it emits.

        That may read globals which change later. So it is staged once, and its key and its code stay together.
        """
        form = f"{flatten(self.arguments)[0]} {self.target!r} {self.target.bounds(self.sub_groups)}"
        if self.forms is None and Path(inspect.unwrap(self.kernel).__code__.co_filename).is_relative_to(_PACKAGE):
            return f"{self.kernel.__module__}.{self.kernel.__qualname__} {form}", None
        forms = {} if self.forms is None else self.forms
        if form not in forms:
            staged = self.staged()
            key = f"{hashlib.sha256(staged.source.encode()).hexdigest()} {self.target!r}"
            forms[form] = key, self.target.binary(key, lambda: staged)
        return forms[form]

    @property
    def key(self) -> str:
        return self._built[0]

    def code(self) -> bytes:
        """The SPIR-V or the PTX."""
        return self._built[1] or self.target.binary(self.key, self.staged)

    spirv = code


def largest_workspaces(launches: Iterable[Launch]) -> dict[str, int]:
    """Those that serve all of these in turn."""
    return dict(sorted(item for launch in launches for item in launch.workspaces.items()))
