"""`tile.print` and `tile.check`. A kernel writes numbers to a log, and the host puts them into the user's words.

The log is an array of 32-bit words. After its header come records: a site, a work-group, a sub-group, a spare word, and
the values, each at a multiple of 8 bytes.
"""

import builtins
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.compiler.context import emitter, source_line
from xetile.compiler.descriptors import Descriptor, Pointer
from xetile.compiler.staging import function
from xetile.compiler.values import Scalar, Tile, Value, full
from xetile.core import Device, Launcher, View, round_up
from xetile.core.device import check_not_recording
from xetile.core.program import check_not_planning
from xetile.hardware.tdescriptor import LiveDescriptor, captured
from xetile.tile.elements import atomic
from xetile.tile.memory import store
from xetile.tile.shaping import item, reduce

LOG = "the log"
_WORDS, _HEADER, _RECORD = 1 << 20, 16, 4
_USED, _FAILED, _GROUP, _MEMBER, _MARK = range(5)  # the header's words
_WRITTEN = 0x78746C67  # in a dry run not even this comes back


class CheckError(AssertionError, RuntimeError, ValueError):
    """A `tile.check` failed, or a descriptor broke a rule, while a kernel ran."""


class LogNeededError(Exception):
    """Starts a kernel's staging again, with a log."""


class _Field(NamedTuple):
    dtype: DType
    shape: tuple[int, ...]

    @property
    def words(self) -> int:
        return int(round_up(math.prod(self.shape) * self.dtype.itemsize, 8)) // 4


Site = tuple[str | _Field, ...]


@dataclass(frozen=True)
class Log:
    words: Any
    sites: dict[Site, int] = field(repr=False)


def _site(site: Site) -> tuple[Pointer, int]:
    if (log := emitter().log) is None:
        raise LogNeededError
    return log.words, log.sites.setdefault(site, len(log.sites))


def _named(kind: str, fields: Mapping[str, Any]) -> Iterator[Any]:
    for at, (name, x) in enumerate(fields.items()):
        yield f"{', ' if at else f'{kind}('}{name}="
        yield from _pieces(x)
    yield ")"


def _pieces(x: Any) -> Iterator[Any]:
    """Texts and values."""
    x = captured.get({}).get(id(x), x)
    if isinstance(x, Descriptor):
        names = "dtype", "shape", "row_stride", "col_stride", "row_offset", "col_offset"
        yield from _named("Descriptor", {name: getattr(x, name) for name in names})
    elif isinstance(x, LiveDescriptor):
        yield from _named("TDescriptor", x.decode()._asdict())
    elif type(x) in (tuple, list):
        yield "[("[type(x) is tuple]
        yield from (piece for at, part in enumerate(x) for piece in (", " * bool(at), *_pieces(part)))
        yield "])"[type(x) is tuple]
    else:
        yield x if isinstance(x, Value) else str(x)


def _put(place: Pointer, x: Any) -> None:
    x = x if isinstance(x, Tile) else full((1, 1), x)
    store(Descriptor(place.view(x.dtype), None, None, x.shape[1]), 0, 0, x)


def _who() -> tuple[Scalar, Scalar]:
    return Scalar(dtypes.int32, emitter().builtins.group_id()), emitter().group.member()


@function
def print(*values: Any, sep: str = " ", end: str = "\n") -> None:
    """Prints scalars, tiles, descriptors and constants when the kernel runs. The launch then waits for the kernel."""
    pieces = [piece for at, x in enumerate(values) for piece in (str(sep) * bool(at), *_pieces(x))] + [str(end)]
    site = tuple(x if isinstance(x, str) else _Field(x.dtype, getattr(x, "shape", ())) for x in pieces)
    (log, number), size = _site(site), _RECORD + sum(x.words for x in site if isinstance(x, _Field))
    if atomic("load", log + _USED) <= _WORDS:  # so that the count cannot wrap
        start = atomic("iadd", log + _USED, size)
        if start + size <= _WORDS:
            for at, word in enumerate((number, *_who())):
                _put(log + (start + at), word)
            at = _RECORD
            for x, kind in zip(pieces, site, strict=True):
                if isinstance(kind, _Field):
                    _put(log + (start + at), x)
                    at += kind.words
        elif start < _WORDS:
            _put(log + start, -1)


@function
def check(condition: Any, message: str) -> Scalar:
    """Makes the launch wait, and raise `CheckError` if the condition, or any element of a tile, was false.

    The kernel runs on, so it gives the verdict: write `if tile.check(...):` around what would be unsafe.
    """
    if not isinstance(message, str):
        raise TypeError(f"message is a {type(message).__name__}; pass a constant string, and tile.print any values")
    if not isinstance(condition, Value | bool | int | np.bool_ | np.integer):
        raise TypeError(f"condition is a {type(condition).__name__}; pass a comparison of scalars or tiles")
    truths = full(condition.shape if isinstance(condition, Tile) else (1, 1), condition != 0, dtypes.int32)
    holds: Scalar = item(reduce(reduce(truths, "min", 0), "min", 1)) != 0
    log, number = _site((message, source_line()))
    if ~holds:  # noqa: SIM102
        if atomic("cmpxchg", log + _FAILED, 0, number + 1) == 0:
            for at, word in zip((_GROUP, _MEMBER), _who(), strict=True):
                _put(log + at, word)
    return holds


def _lines(words: np.ndarray[Any, Any], sites: list[Site]) -> Iterator[tuple[tuple[int, int], str]]:
    at = _HEADER
    while at < len(words) and words[at] >= 0:
        (number, group, member), at, text = words[at : at + 3], at + _RECORD, ""
        for x in sites[number]:
            if isinstance(x, _Field):
                value = words[at : at + x.words].view(x.dtype)[: math.prod(x.shape)].reshape(x.shape)
                at, x = at + x.words, str((value.astype("f4") if x.dtype in dtypes.FOREIGN else value)[()])
            text += x
        yield (group, member), text


@dataclass(frozen=True)
class Reporting:
    """A launcher that gives its kernel a log, and reads that afterwards."""

    launcher: Launcher
    device: Device
    name: str
    grid: tuple[int, ...]
    sites: dict[Site, int]

    def __call__(self, values: Mapping[str, Any]) -> None:
        check_not_planning()
        check_not_recording(f"kernel {self.name} prints or checks", "take those lines out")
        log, header = self.device.empty(View.dense(LOG, dtypes.int32, (_WORDS,))), np.zeros(_HEADER, np.int32)
        header[[_USED, _MARK]] = _HEADER, _WRITTEN
        self.device.write(log[:_HEADER], header)
        self.launcher({**values, LOG: log})
        header, sites = self.device.read(log[:_HEADER]), list(self.sites)
        if header[_MARK] != _WRITTEN:
            return
        if header[_USED] > _HEADER:
            lines = sorted(_lines(self.device.read(log[: header[_USED]]), sites), key=lambda line: line[0])
            cut = f"kernel {self.name}: the rest of its output is left out, after {_WORDS >> 18} MiB\n"
            builtins.print(*(text for _, text in lines), cut * bool(header[_USED] > _WORDS), sep="", end="")
        if header[_FAILED]:
            (message, line), group = sites[header[_FAILED] - 1], np.unravel_index(header[_GROUP], self.grid)
            raise CheckError(
                f"kernel {self.name}: {message}\n"
                f"  {line}, in sub-group {header[_MEMBER]} of work-group {list(map(int, group))}"
            )
