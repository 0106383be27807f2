"""The tuning file: every timing that the autotuner took, by device and driver, then by problem.

    {"version": 1, "devices": {DEVICE: {PROBLEM: {"timings": [{"tune": {...}, "seconds": 0.0012}, ...]}}}}

After a calibration it also has `"constants": {DEVICE: {"peak": 2e11, "bandwidth": 3e10, "launch": 4e-5}}`, which
releases that do not know it keep and ignore. So they do with the timings of users' kernels, which are
`"kernels": {DEVICE: {CALL: {CONFIGURATION: 0.0012, ...}}}`.

Writers take turns under a lock and replace the file whole, so readers need no lock.
"""

import contextlib
import fcntl
import json
import os
import time
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import lru_cache
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from xetile.core.constants import Constants
from xetile.core.home import TUNING_FILE, forget_tuning_stamp, home, tuning_stamp
from xetile.tuning.keys import from_json, to_json

VERSION = 1
_PLAUSIBLE = {"peak": (1, 1e24), "bandwidth": (1, 1e24), "launch": (0, 1e3)}
_T = TypeVar("_T")
_warned: set[Hashable] = set()


class TuningFileError(RuntimeError):
    """The tuning file is damaged, is from a newer xetile, or cannot be read or written. It was left as it is."""


class Timing(NamedTuple):
    """One candidate's time; None if it failed or gave a wrong answer."""

    tune: dict[str, Any]
    seconds: float | None


def path() -> Path:
    return home() / TUNING_FILE


def _seconds(value: Any) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Real) or value < 0 or not value < 1e9:
        raise ValueError(f"seconds: {value!r} is not a duration; use a finite number of 0 or more, or none")
    return float(value)


def _field(parent: Any, key: str, kind: type, where: str) -> Any:
    if not isinstance(parent, dict) or not isinstance(parent.get(key), kind):
        raise ValueError(f"{where} has no {'list' if kind is list else 'object'} {key!r}")
    return parent[key]


def _constants(entry: dict[str, Any], device: str) -> Constants:
    for name, (low, high) in _PLAUSIBLE.items():
        if isinstance(x := entry.get(name), bool) or not isinstance(x, int | float) or not low <= x <= high:
            raise ValueError(f"the constant {name!r} of {device!r} is {x!r}, not a number from {low:g} to {high:g}")
    return Constants(**{name: float(entry[name]) for name in _PLAUSIBLE})


def _check(document: Any, file: Path) -> None:
    version = document.get("version") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise ValueError("it has no version number")
    if version > VERSION:
        raise TuningFileError(
            f"{file} has version {version}, and this xetile reads up to version {VERSION}; "
            "upgrade xetile, or set XETILE_HOME to another folder"
        )
    for device in _field(document, "constants", dict, "the top level") if "constants" in document else ():
        _constants(_field(document["constants"], device, dict, "'constants'"), device)
    for device in _field(document, "kernels", dict, "the top level") if "kernels" in document else ():
        for call in _field(document["kernels"], device, dict, "'kernels'"):
            for seconds in _field(document["kernels"][device], call, dict, f"the kernels of {device!r}").values():
                _seconds(seconds)
    devices = _field(document, "devices", dict, "the top level")
    for device in devices:
        for problem, entry in _field(devices, device, dict, "'devices'").items():
            where = f"{problem!r} on {device!r}"
            for number, row in enumerate(_field(entry, "timings", list, where), 1):
                tune = _field(row, "tune", dict, f"timing {number} of {where}")
                try:
                    from_json(tune)
                    _seconds(row.get("seconds", "missing"))
                except (TypeError, ValueError) as error:
                    raise ValueError(f"timing {number} of {where}: {error}") from None


def _load(file: Path) -> Any:
    try:
        document = json.loads(file.read_text(encoding="utf-8-sig"))
        _check(document, file)
    except (FileNotFoundError, NotADirectoryError):
        return {"version": VERSION, "devices": {}}
    except OSError as error:
        raise TuningFileError(
            f"{file} cannot be read ({error.strerror}); make it a readable file, or set XETILE_HOME to another folder"
        ) from error
    except (ValueError, RecursionError) as error:
        raise TuningFileError(f"{file} is damaged ({error}); repair it, or delete it and tune again") from error
    return document


@lru_cache(maxsize=1)
def _load_once(file: Path, state: Hashable) -> Any:
    return _load(file)


def _replace(file: Path, text: str) -> None:
    """The caller holds the lock, so one draft name serves all writers, and a killed one's draft is reused."""
    draft = file.with_name(f".{file.name}.xetile-draft")  # a name that no file of the user has
    with draft.open("w", encoding="utf-8") as stream:
        stream.write(text)
        stream.flush()
        if file.exists():
            old = file.stat()
            draft.chmod(old.st_mode)
            # File times are coarse and inodes are reused: move the time on, so that its stamp sees every write.
            modified = max(time.time_ns(), old.st_mtime_ns + 1)
            os.utime(draft, ns=(modified, modified))
        os.fsync(stream.fileno())
    os.replace(draft, file)
    forget_tuning_stamp()
    folder = os.open(file.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def timings(device: str, problem: str) -> list[Timing]:
    """Every candidate timed so far, in the order of first recording."""
    entry = _load_once(path(), tuning_stamp())["devices"].get(device, {}).get(problem, {"timings": []})
    return [Timing(from_json(row["tune"]), _seconds(row["seconds"])) for row in entry["timings"]]


def record(device: str, problem: str, timings: Iterable[Timing]) -> None:
    """Add timings to the file. A candidate that is already there takes its new time."""
    for name, key in ("device", device), ("problem", problem):
        if not isinstance(key, str):
            raise TypeError(f"{name}: {key!r} is a {type(key).__name__}; use a string")
    new_rows: list[dict[str, Any]] = [
        {"tune": to_json(tune), "seconds": _seconds(seconds)} for tune, seconds in timings
    ]
    with _editing() as document:
        rows = document["devices"].setdefault(device, {}).setdefault(problem, {"timings": []})["timings"]
        known = [to_json(row["tune"]) for row in rows]
        for row in new_rows:
            if row["tune"] in known:
                rows[known.index(row["tune"])]["seconds"] = row["seconds"]
            else:
                rows.append(row)
                known.append(row["tune"])


def record_constants(device: str, constants: Constants) -> None:
    with _editing() as document:
        document.setdefault("constants", {})[device] = _constants(constants._asdict(), device)._asdict()


def kernel_timings(device: str, call: str) -> dict[str, float | None]:
    """Of a user's kernel, by configuration."""
    return dict(_load_once(path(), tuning_stamp()).get("kernels", {}).get(device, {}).get(call, {}))


def record_kernel(device: str, call: str, timings: dict[str, float | None]) -> None:
    with _editing() as document:
        document.setdefault("kernels", {}).setdefault(device, {}).setdefault(call, {}).update(timings)


@contextlib.contextmanager
def _editing() -> Iterator[Any]:
    file = Path(os.path.realpath(path()))
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.with_name(file.name + ".lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield (document := _load(file))
            _replace(file, json.dumps(document, indent=2) + "\n")
    except OSError as error:
        raise TuningFileError(
            f"{file} cannot be written ({error.strerror}); set XETILE_HOME to a writable folder with free space"
        ) from error


def _if_usable(read: Callable[[], _T], otherwise: _T) -> _T:
    """An unusable file counts as empty, with one warning until it changes."""
    if (state := tuning_stamp()) in _warned:
        return otherwise
    try:
        return read()
    except TuningFileError as error:
        _warned.add(state)
        warnings.warn(f"tuned choices are ignored: {error}", RuntimeWarning, stacklevel=3)
        return otherwise


def ranked(device: str, problem: str) -> list[Timing]:
    """The fastest first, and wrong ones last."""
    found = _if_usable(lambda: timings(device, problem), list[Timing]())
    return sorted(found, key=lambda timing: (timing.seconds is None, timing.seconds or 0))


def constants(device: str) -> Constants | None:
    """Those of the device's last calibration."""
    entry = _if_usable(lambda: _load_once(path(), tuning_stamp()).get("constants", {}).get(device), None)
    return None if entry is None else _constants(entry, device)


def best(device: str, problem: str) -> dict[str, Any] | None:
    """The fastest correct candidate, if any."""
    return next((tune for tune, seconds in ranked(device, problem) if seconds is not None), None)
