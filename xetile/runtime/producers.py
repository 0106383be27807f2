"""Arrays of any other library that speaks DLPack.

The protocol orders our work after the producer's, but has no way back. So a launch on such an array is awaited.
"""

import contextlib
import copy
import functools
import sys
from collections.abc import Callable
from typing import Any

from xetile.core import Device, Tensor
from xetile.runtime import dlpack
from xetile.runtime.host import HOST

_LEGACY_STREAM = 1  # DLPack's name for CUDA's stream 0


@functools.lru_cache(maxsize=64)
def _lent(device: Device, place: tuple[int, int], importer: Callable[[Any], Any] | None) -> Device:
    """The same device, with results of the kind that `importer` makes."""
    twin: Any = copy.copy(device)
    twin.known, twin.awaited = {}, True
    if importer is not None:
        twin.wrap = lambda tensor: importer(dlpack.Exported(tensor, place))
    return twin  # type: ignore[no-any-return]


def _importer(x: Any) -> Any:
    """Its library's `from_dlpack`, if it has one."""
    package = sys.modules.get(type(x).__module__.partition(".")[0])
    return getattr(x.__array_namespace__() if hasattr(x, "__array_namespace__") else package, "from_dlpack", None)


def _on_card(exported: dlpack.Exported) -> Any:
    """As an array of a library that the program uses, or else as a bare producer."""
    library = sys.modules.get("cupy") or sys.modules.get("torch")
    return library.from_dlpack(exported) if library else exported


def _capsule(x: Any, stream: Any) -> Any:
    """The protocol has a consumer leave out the keywords that a producer refuses."""
    ordered, versioned = {} if stream is None else {"stream": stream}, {"max_version": dlpack.VERSION}
    for options in ordered | versioned, ordered, versioned:
        with contextlib.suppress(TypeError):
            return x.__dlpack__(**options)
    return x.__dlpack__()


def adopt(x: Any, argument: str) -> Tensor:
    (kind, index), importer = map(int, x.__dlpack_device__()), _importer(x)
    if kind in (dlpack.CPU, dlpack.PINNED):
        device, stream = _lent(HOST, (dlpack.CPU, 0), importer), None
    elif kind in (dlpack.CUDA, dlpack.MANAGED):
        from xetile.runtime.cuda.libraries import bare_device

        device, stream = _lent(bare_device(index), (dlpack.CUDA, index), importer or _on_card), _LEGACY_STREAM
    elif kind == dlpack.ONE_API:
        from xetile.runtime.sycl import borrowed

        home = borrowed.numbered(index, argument)
        device, stream = _lent(home, (kind, index), importer), home.queue
    else:
        raise TypeError(f"{argument} is on DLPack's device type {kind}; move it to the CPU, or a SYCL or CUDA device")
    try:
        capsule = _capsule(x, stream)
    except BufferError as error:
        raise TypeError(f"{argument} cannot be exported by DLPack ({error}); pass a plain copy") from None
    tensor = dlpack.tensor_of(capsule, device, (capsule, x), argument)
    return borrowed.with_usm_owner(tensor, argument) if kind == dlpack.ONE_API else tensor
