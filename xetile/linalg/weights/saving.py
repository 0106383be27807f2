"""`save_weights` and `load_weights`. docs/weights.md describes the file."""

import collections
import contextlib
import json
import os
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from xetile.base import dtypes
from xetile.core import Device
from xetile.core.adoption import adopt
from xetile.core.files import replacing
from xetile.core.tensor import is_array
from xetile.linalg.weights.classes import Host, PackedWeights, QuantizedWeights, Weights
from xetile.runtime.devices import default_device

VERSION, _KEY = 1, "xetile"
_AS_BYTES = *dtypes.FLOAT8, dtypes.complex128  # which safetensors cannot give to NumPy


def _as_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path is a {type(path).__name__}; give the name of a file")
    return Path(path)


def _bytes_of(x: Host) -> Host:
    return np.ascontiguousarray(x).reshape(-1).view(np.uint8)


def _checksum(name: str, facts: Mapping[str, Any], hosts: Mapping[str, Host]) -> int:
    total = zlib.crc32(json.dumps([name, facts], sort_keys=True).encode())
    for part in sorted(hosts):
        total = zlib.crc32(_bytes_of(hosts[part]).data, total)
    return total


def _taken_apart(name: str, x: Any) -> tuple[dict[str, Any], dict[str, Host]]:
    if isinstance(x, Weights):
        return x._taken_apart()
    host = (tensor := adopt(x, f"weights[{name!r}]")).device.read(tensor)
    return {"dtype": host.dtype.name, "shape": host.shape}, {"array": host}


def save_weights(path: Any, weights: Mapping[str, Any]) -> None:
    """Writes packed weights, quantised weights and plain arrays, by name, to a safetensors file.

    The file is the same from every device. It appears whole or not at all, so a failure leaves an earlier one as it is.
    """
    file, tensors, entries = _as_path(path), {}, {}
    if not isinstance(weights, Mapping):
        raise TypeError(f"weights is a {type(weights).__name__}; give a dict from names to weights")
    for name, x in weights.items():
        if not isinstance(name, str) or not (isinstance(x, Weights) or is_array(x)):
            raise TypeError(f"weights[{name!r}] is a {type(x).__name__}; use text as a name, for weights or an array")
    for name, x in weights.items():
        facts, hosts = _taken_apart(name, x)
        entries[name] = {"facts": facts, "parts": list(hosts), "crc32": _checksum(name, facts, hosts)}
        for part, host in hosts.items():
            tensors[f"{name}:{part}"] = _bytes_of(host) if host.dtype in _AS_BYTES else np.asarray(host, order="C")
    metadata = {_KEY: json.dumps({"version": VERSION, "weights": entries})}
    try:
        with replacing(file) as draft:
            safetensors.numpy.save_file(tensors, draft, metadata)
    except (OSError, safetensors.SafetensorError) as error:
        kind, cause = (type(error), error.strerror) if isinstance(error, OSError) else (OSError, error)
        raise kind(f"path: {file} cannot be written ({cause}); name a file in a writable folder with room") from None


@contextlib.contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except (safetensors.SafetensorError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"path: {file} is damaged, or is no safetensors file ({error}); save or fetch it again"
        ) from None


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A JSON object. Left to itself, the parser drops all but the last of the members that share a name."""
    for name, count in collections.Counter(name for name, _ in pairs).items():
        if count > 1:
            raise ValueError(f"it has the name {name!r} {count} times")
    return dict(pairs)


def _check_whole(document: dict[str, Any], tensors: list[str]) -> None:
    """A checksum covers one entry, so it cannot tell that another has gone."""
    if document["version"] != VERSION:
        raise ValueError(f"there is no format {document['version']!r}")
    listed = {f"{name}:{part}" for name, entry in document["weights"].items() for part in entry["parts"]}
    if unmatched := listed.symmetric_difference(tensors):
        raise ValueError(f"its tensors and its list of weights disagree about {min(unmatched)!r}")


def _assembled(name: str, entry: dict[str, Any], stored: Any, device: Device, space: str) -> Any:
    facts, hosts = entry["facts"], {part: stored.get_tensor(f"{name}:{part}") for part in entry["parts"]}
    if _checksum(name, facts, hosts) != entry["crc32"]:
        raise ValueError(f"{name!r} does not match its checksum")
    hosts = {part: _bytes_of(x) for part, x in hosts.items()}
    if "array" in hosts:
        host = hosts["array"].view(dtypes.as_dtype(facts["dtype"], "dtype")).reshape(facts["shape"])
        return device.wrap(device.constant(host, space))
    weights: Weights = object.__new__(QuantizedWeights if facts["bits"] else PackedWeights)
    weights._assemble(facts, hosts, device, space)
    return weights


def load_weights(path: Any, like: Any = None) -> dict[str, Any]:
    """What `save_weights` wrote, laid out for the device of the array `like`, or for the default device."""
    file, home = _as_path(path), None if like is None else adopt(like, "like")
    device, space = (default_device(), "device") if home is None else (home.device, home.space)
    file.open("rb").close()  # for Python's own account of a file that is missing or forbidden
    with _reading(file):
        stored: Any = safetensors.safe_open(file, "numpy")
        text = (stored.metadata() or {}).get(_KEY)
        document = text and json.loads(text, object_pairs_hook=_unique)
        later = document and document["version"] > VERSION
    if not document:
        raise ValueError(
            f"path: {file} is not from save_weights; read it with safetensors, and quantize or pack its arrays"
        )
    if later:
        raise ValueError(f"path: {file} has format {document['version']}, of a later xetile; upgrade this one")
    with _reading(file):
        _check_whole(document, stored.keys())
        types = {name: dtypes.as_dtype(x["facts"]["dtype"], name) for name, x in document["weights"].items()}
    for name, dtype in types.items():
        device.check_type(dtype, f"{name!r} in {file}")
    with stored, _reading(file):
        return {name: _assembled(name, entry, stored, device, space) for name, entry in document["weights"].items()}
