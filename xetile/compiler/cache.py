"""The kernel cache on disk: SPIR-V or PTX, by a digest of source, configuration, target and toolchain."""

import contextlib
import functools
import hashlib
import importlib.metadata
import os
import re
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

from xetile.core import IMPORTED
from xetile.core.home import home

_SOURCES = sorted(Path(__file__).parents[1].rglob("*.py"))
_NAME_DIGITS, _SEAL_BYTES = 40, 32
_ENTRY_OR_DRAFT = re.compile(rf"[0-9a-f]{{{_NAME_DIGITS}}}(\.bin|\w+\.tmp)")


@functools.cache
def _fingerprint(toolchain: tuple[str, ...]) -> bytes:
    digest = hashlib.sha256(" ".join(map(importlib.metadata.version, toolchain)).encode())
    for path in _SOURCES:
        digest.update(path.read_bytes())
    return digest.digest()


def _is_what_runs() -> bool:
    """After an upgrade under a running process, xetile's files no longer tell what that process compiles."""
    try:
        return all(path.stat().st_ctime <= IMPORTED for path in _SOURCES)
    except OSError:
        return False


def _limit() -> int:
    text = os.environ.get("XETILE_CACHE_MB") or "512"
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", text):
        raise ValueError(
            f"XETILE_CACHE_MB is {text!r}; unset it, or give the kernel cache's size in megabytes, such as 512"
        )
    return int(float(text) * 1e6)


def _seal(name: str, code: bytes) -> bytes:
    """Truncated SPIR-V kills the process that builds it, so each entry starts with a checksum."""
    return hashlib.sha256(name.encode() + code).digest()


def _read(path: Path) -> bytes | None:
    """An entry's code. None if the file is missing or damaged, or if xetile did not write it."""
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    seal, code = entry[:_SEAL_BYTES], entry[_SEAL_BYTES:]
    return code if seal == _seal(path.name[:_NAME_DIGITS], code) else None


def _evict(folder: Path, limit: int) -> None:
    """The entries that were used longest ago go first. Another process may be doing the same.

    The folder may hold the user's files too, so only one that carries its own seal is deleted.
    """
    entries = []
    for entry in os.scandir(folder):
        with contextlib.suppress(OSError):
            if _ENTRY_OR_DRAFT.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                status = entry.stat()
                entries.append((status.st_mtime_ns, status.st_size, entry.path))
    kept_bytes, is_full = 0, False
    for _, size, path in sorted(entries, reverse=True):
        if not is_full and kept_bytes + size <= limit:
            kept_bytes += size
        elif _read(Path(path)) is not None:
            is_full = True
            with contextlib.suppress(OSError):
                os.unlink(path)


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    handle, draft = tempfile.mkstemp(dir=path.parent, prefix=path.stem, suffix=".tmp")
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(content)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)


def cached(
    key: str,
    compile_kernel: Callable[[], bytes],
    toolchain: tuple[str, ...] = (),
    is_usable: Callable[[bytes], bool] = lambda _: True,
) -> bytes:
    """The code stored for `key`. A missing, damaged or unusable entry is compiled, and stored if the folder allows."""
    if not (limit := _limit()) or not _is_what_runs():
        return compile_kernel()
    name = hashlib.sha256(_fingerprint(toolchain) + key.encode()).hexdigest()[:_NAME_DIGITS]
    path = home() / "kernels" / f"{name}.bin"
    code = _read(path)
    if code is not None and is_usable(code):
        with contextlib.suppress(OSError):  # the folder may be read-only
            os.utime(path)
        return code
    code = compile_kernel()
    try:
        _write(path, _seal(name, code) + code)
        _evict(path.parent, limit)
    except OSError as error:
        message = f"kernels cannot be cached in {path.parent} ({error.strerror}); set XETILE_HOME to a writable folder"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    return code
