"""How each library is asked for a product. Every call makes a fresh result and, on a SYCL device, waits for it."""

import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

import xetile as xt
from xetile.cli.bench.cases import Host
from xetile.cli.type_names import SPELLINGS
from xetile.hardware.dtypes import bfloat16, int8, int32
from xetile.runtime.adoption import card_named, default_device

OURS = "xetile"


@dataclass(frozen=True)
class Product:
    """One library's product of operands that are already in its own memory."""

    call: Callable[[], Any]
    to_host: Callable[[Any], Host]
    engine: Callable[[], str]  # what did the work, once `first_call` has run
    watch: Callable[[], AbstractContextManager[None]] = nullcontext

    def first_call(self) -> tuple[Host, float]:
        """The result to check, and the seconds it took."""
        with self.watch():
            start = time.perf_counter()
            result = self.call()
            seconds = time.perf_counter() - start
        return self.to_host(result), seconds


@dataclass(frozen=True)
class Peer:
    """One way into a library."""

    name: str
    library: str
    prepare: Callable[[Host, Host], Product]
    dtypes: tuple[str, ...]
    on_request: tuple[str, ...] = ()  # further types, timed only when the library is asked for by name
    batched: bool = True

    def takes(self, dtype: str, is_requested: bool = False) -> bool:
        return SPELLINGS[dtype] in map(SPELLINGS.get, self.dtypes + self.on_request * is_requested)


def to_device(x: Host) -> Any:
    """`x` on the default device, where each matrix keeps its memory order."""
    device = default_device()
    device.check_type(x.dtype, "dtypes")
    turned = *range(x.ndim - 2), -1, -2
    return device.wrap(device.constant(x) if x.flags.c_contiguous else device.constant(x.mT).transpose(*turned))


def on_card() -> bool:
    """Calls are then timed by the card's events, and do not wait."""
    return card_named(None) is not None


def _awaited(result: Any) -> Any:
    if not on_card():
        result.sycl_queue.wait()
    return result


def ours(a: Any, b: Any, **options: Any) -> Product:
    return Product(lambda: _awaited(xt.gemm(a, b, **options)), xt.asnumpy, lambda: str(xt.plan_gemm(a, b).target))


def _dpnp(a: Host, b: Host) -> Product:
    import dpnp

    x, y = to_device(a), to_device(b)
    dtype, engine = (int32, "dpnp.matmul into int32") if a.dtype == int8 else (None, "dpnp.matmul")
    return Product(lambda: _awaited(dpnp.matmul(x, y, dtype=dtype)), dpnp.asnumpy, lambda: engine)


def _numpy(a: Host, b: Host) -> Product:
    config: Any = np.show_config(mode="dicts")
    blas = config["Build Dependencies"]["blas"]["name"]
    engine = (
        "NumPy's own loop" if a.itemsize < 4 or a.dtype.kind in "iu" else "OpenBLAS" if "openblas" in blas else blas
    )
    return Product(lambda: a @ b, np.asarray, lambda: engine)


def _tensor(x: Host) -> Any:
    import torch

    return torch.from_numpy(x.view(np.int16)).view(torch.bfloat16) if x.dtype == bfloat16 else torch.from_numpy(x)


def _torch_product(call: Callable[[], Any], operator: str) -> Product:
    import torch

    def to_host(result: Any) -> Host:
        host: Host = (
            result.view(torch.int16).numpy().view(bfloat16) if result.dtype == torch.bfloat16 else result.numpy()
        )
        return host

    reached = False

    @contextmanager
    def watch() -> Iterator[None]:
        """PyTorch decides by processor, type and shape, so read the log that oneDNN writes to descriptor 1."""
        nonlocal reached
        sys.stdout.flush()
        with tempfile.TemporaryFile() as log:
            saved = os.dup(1)
            try:
                os.dup2(log.fileno(), 1)
                with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON):
                    yield
            finally:
                os.dup2(saved, 1)
                os.close(saved)
            log.seek(0)
            reached = any(b",exec," in line and b",reorder," not in line for line in log)

    return Product(call, to_host, lambda: f"oneDNN through {operator}" if reached else f"{operator}, not oneDNN", watch)


def _torch(a: Host, b: Host) -> Product:
    import torch

    x, y = _tensor(a), _tensor(b)
    if a.dtype == int8:
        return _torch_product(lambda: torch._int_mm(x, y), "torch._int_mm")
    return _torch_product(lambda: torch.matmul(x, y), "torch.matmul")


def _qlinear(a: Host, b: Host) -> Product:
    """The way to oneDNN's int8 product that needs no AVX-512 VNNI. It wants a packed weight, and gives float32."""
    import torch

    x, weight, onednn = _tensor(a), _tensor(b).T, torch.ops.onednn
    scale, zero = torch.ones(1), torch.zeros(1, dtype=torch.int64)

    def call() -> Any:
        packed = onednn.qlinear_prepack(weight.contiguous(), list(x.shape))  # it ignores a weight's strides
        return onednn.qlinear_pointwise(x, 1.0, 0, packed, scale, zero, None, 1.0, 0, torch.float32, "none", [], "")

    return _torch_product(call, "qlinear_pointwise (packing counted)")


def _cublas(a: Host, b: Host) -> Product:
    import torch

    if not torch.cuda.is_available():
        raise RuntimeError("this PyTorch was built without CUDA")
    x, y = (_tensor(z).cuda(card_named(None)) for z in (a, b))
    multiply = torch._int_mm if a.dtype == int8 else torch.matmul
    return Product(lambda: multiply(x, y), xt.asnumpy, lambda: "cuBLAS through PyTorch")


_OF_BLAS = "f32", "f64", "complex64", "complex128"
_WIDE_INTEGERS = "int16", "uint16", "int32", "uint32", "int64", "uint64"
CARD_PEERS = (Peer("cublas", "torch", _cublas, (*_OF_BLAS, "bf16", "f16", "int8")),)
PEERS = (
    Peer("dpnp", "dpnp", _dpnp, (*_OF_BLAS, "f16", "int8", *_WIDE_INTEGERS, "bool")),
    Peer("numpy", "numpy", _numpy, _OF_BLAS, on_request=("f16", *_WIDE_INTEGERS, "bool")),
    Peer("torch", "torch", _torch, ("bf16", "f16"), on_request=_OF_BLAS),
    Peer("torch", "torch", _torch, ("int8",), batched=False),
    Peer("qlinear", "torch", _qlinear, ("int8",), batched=False),
)
LIBRARIES = tuple(dict.fromkeys(peer.library for peer in PEERS))
