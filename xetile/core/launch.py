"""A kernel with its arguments and its grid."""

import functools
import hashlib
import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from xetile.core.arguments import Leaf, Parameters, ScalarBlock, flatten
from xetile.core.backend import Backend
from xetile.core.views import View

ENTRY = "xetile_kernel"
SCRATCH = "scratch"  # names a workspace whose contents last for one launch, or for its pieces on an NVIDIA card
COUNTERS = "counters"  # names a workspace that every kernel finds zero and leaves zero
KEPT = "kept alive"  # names a list of the further tensors that a launch reaches, by address
_PACKAGE = f"{Path(__file__).parents[1]}/"


class Built(NamedTuple):
    key: str
    code: bytes = b""  # The cache has that of one of our own kernels, whose source can be staged again.
    source: str = ""
    sub_groups: int = 0
    maps: tuple[Any, ...] = ()  # that it asks for, of its arrays
    written: frozenset[str] = frozenset()  # the arrays that a user's kernel stores to


@dataclass(frozen=True)
class Launch:
    """It needs no device until `Device.prepare`."""

    kernel: Callable[..., None]
    arguments: tuple[Any, ...]
    target: Backend
    groups: int
    sub_groups: int = 1  # 0 leaves their number to the compiler
    workspaces: Mapping[str, int] = field(default_factory=dict)
    forms: dict[str, Built] | None = None  # of a user's kernel, so far
    label: str = ""
    before: tuple["Launch", ...] = ()
    after: tuple["Launch", ...] = ()
    temporaries: tuple[View, ...] = ()  # the arrays that it shares with those
    frugal: Callable[[], "Launch"] | None = field(default=None, compare=False)  # does the same work without them
    places: tuple[tuple[View, int], ...] = ()  # it takes these parts of its arrays, from so many elements on
    seconds: float = math.inf  # the cost model's guess, if it has one
    elements: float = math.inf  # that it works on, if its time is in proportion to them
    pieces: tuple["Launch", ...] = ()  # which a device runs in turn in place of this one, with its arrays
    compiled: Built | None = None  # where the compiler has completed its arguments and its sub-groups

    @property
    def name(self) -> str:
        return (self.label or self.kernel.__name__).strip("_")

    @property
    def scratch(self) -> int:
        return self.workspaces.get(SCRATCH, 0)

    @functools.cached_property
    def flat(self) -> tuple[str, list[Leaf]]:
        return flatten(self.arguments)

    @functools.cached_property
    def parameters(self) -> Parameters:
        return Parameters.of(self.flat[1])

    @functools.cached_property
    def scalars(self) -> ScalarBlock:
        return ScalarBlock(self.parameters)

    @functools.cached_property
    def names(self) -> frozenset[str]:
        """Of the arrays and the numbers that it takes."""
        maps, numbers = (x.name for x in self.parameters.maps), (name for _, name, _ in self.scalars.numbers)
        return frozenset([*self.parameters.arrays, *maps, *numbers, KEPT])

    def staged(self) -> Any:
        return self.target.stage(self.kernel, self.arguments, self.sub_groups)

    @functools.cached_property
    def built(self) -> Built:
        """The cache's fingerprint covers xetile's own source. Any other kernel is known by the code that it emits.

        That may read globals which change later. So it is staged once, and its key and its code stay together.
        """
        if self.compiled:
            return self.compiled
        form = f"{self.flat[0]} {self.target!r} {self.target.bounds(self.sub_groups)}"
        if self.forms is None and inspect.unwrap(self.kernel).__code__.co_filename.startswith(_PACKAGE):
            return Built(f"{self.kernel.__module__}.{self.kernel.__qualname__} {form}")
        forms = {} if self.forms is None else self.forms
        if form not in forms:
            staged = self.staged()
            key = f"{hashlib.sha256(staged.source.encode()).hexdigest()} {self.target!r}"
            code, emitter = self.target.binary(key, lambda: staged), staged.emitter
            maps, written = tuple(emitter.wanted_maps), emitter.written_arrays
            forms[form] = Built(key, code, staged.source, emitter.sub_groups, maps, written)
        return forms[form]

    @property
    def key(self) -> str:
        return self.built.key

    def code(self) -> bytes:
        """The SPIR-V or the PTX."""
        return self.built.code or self.target.binary(self.key, self.staged)

    spirv = code

    def source(self) -> str:
        """LLVM's text."""
        return self.built.source or str(self.staged().source)


def largest_workspaces(launches: Iterable[Launch]) -> dict[str, int]:
    """Those that serve all of these in turn."""
    return dict(sorted(item for launch in launches for item in launch.workspaces.items()))
