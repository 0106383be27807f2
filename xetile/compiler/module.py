"""Runs a kernel's Python to get its LLVM module."""

import itertools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from xetile.compiler import context
from xetile.compiler.code import I64
from xetile.compiler.descriptors import Pointer
from xetile.compiler.emitter import Emitter
from xetile.compiler.values import Scalar
from xetile.compiler.work_group import WorkGroup
from xetile.core import Buffer, MapOf, Parameters, flatten, substitute, type_of
from xetile.core.arguments import Leaf


class Staged(NamedTuple):
    source: str  # LLVM's text
    emitter: Emitter


def stage(
    kernel: Callable[..., None], arguments: tuple[Any, ...], sub_groups: int, begin: Callable[[Parameters], Emitter]
) -> Staged:
    """Runs the kernel in a module that `begin` starts, and again for as long as a loop has assumed too much.

    If it has group tiles, all of that was only their survey. With 0 `sub_groups`, the survey decides how many it has.
    """
    parameters = Parameters.of(flatten(arguments)[1])

    def run(facts: dict[Any, Any], survey: WorkGroup | None) -> Emitter:
        emitter = begin(parameters)
        emitter.loop_facts, emitter.sub_groups, emitter.is_open = dict(facts), count or 1, not count
        _run(kernel, arguments, parameters, emitter, survey)
        return emitter

    def settled(survey: WorkGroup | None) -> Emitter:
        facts: dict[Any, Any] = {}
        while (emitter := run(facts, survey)).loop_facts != facts:
            facts = emitter.loop_facts
        return emitter

    count = sub_groups
    emitter, survey = settled(None), None
    if emitter.group.main_loops and emitter.group.is_used and not count and not emitter.group.is_open:
        count = 1
        emitter = settled(None)
    if emitter.group.is_used:
        emitter = settled(survey := emitter.group)
    facts = emitter.loop_facts
    changed = emitter.snapshot.changed() if (facts or survey) and emitter.snapshot else None
    if changed is not None and str(run(facts, survey).code.module) != str(emitter.code.module):
        raise TypeError(
            f"it changes and reads something that `{changed or 'it'}` holds, but its Python runs more than once; "
            "make that object inside the kernel"
        )
    source = emitter.link(str(emitter.code.module))
    if not emitter.target.fp64 and re.search(r"\bdouble\b", source):
        raise TypeError("the kernel computes in float64, which this device lacks (fp64); use float32")
    return Staged(source, emitter)


def _run(
    kernel: Callable[..., None],
    arguments: tuple[Any, ...],
    parameters: Parameters,
    emitter: Emitter,
    survey: WorkGroup | None,
) -> None:
    code, entry = emitter.code, emitter.code.function
    slots, types = code.as_pointer_to(entry.args[-1], I64), map(type_of, parameters.scalars)
    scalars = (Scalar(kind, code.read(emitter.retype(code.at(slots, at), kind))) for at, kind in enumerate(types))
    arrays = {name: code.at(x, next(scalars).register) for name, x in zip(parameters.arrays, entry.args, strict=False)}

    emitter.arrays = arrays
    maps = itertools.count()

    def receive(leaf: Leaf) -> Any:
        if isinstance(leaf, MapOf):
            return emitter.map_parameter(next(maps))
        if not isinstance(leaf, Buffer):
            return next(scalars)
        address = emitter.retype(code.at(arrays[leaf.name], next(scalars).register), leaf.dtype)
        stored = None if leaf.stored is None else (next(scalars), next(scalars))
        return Pointer(leaf.dtype, address, stored, read_only=leaf.read_only)

    def body() -> None:
        try:
            kernel(*given)
        finally:
            while emitter.borrowed:  # a list may outlive this module, whose values must not
                items, before = emitter.borrowed.pop()
                items[:] = before

    token = context.active.set(emitter)
    try:
        given = substitute(arguments, receive)
        if survey is not None:
            emitter.group = emitter.work_group(survey)
        emitter.group.run(body)
    finally:
        context.active.reset(token)
    emitter.close()
