"""`xetile check`: a correctness sweep on the default device, printed for a bug report."""

import argparse
import json
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.cli.info import hardware, show, software
from xetile.cli.type_names import HELP, TYPES, needs_fp64, precision_of, result_type, usual_name
from xetile.core import Device
from xetile.linalg.autotune.reference import Host, Reference
from xetile.linalg.gemm import gemm
from xetile.linalg.plan import plan_gemm
from xetile.runtime.devices import default_device
from xetile.tuning.keys import to_json

QUICK_TYPES = ("fp32", "bf16", "int8")


class Case(NamedTuple):
    """`layouts` are A's, B's and the result's: R for row-major and C for column-major, in lower case if unaligned."""

    name: str
    shape: tuple[int, ...]  # any batch, then M, N and K
    layouts: str = "RRR"
    tune: Mapping[str, Any] = {}
    quick: bool = False
    types: tuple[str, ...] = ()  # that it is for, unless it is for all
    is_gram: bool = False  # B is A, turned

    def serves(self, name: str, quick: bool) -> bool:
        return (self.quick or not quick) and name in (self.types or [name])


_SINGLES = "fp32", "complex64"
_WIDE = *_SINGLES, "fp64", "complex128"
_BITS = {"bf16x2": 14, "bf16": 7}  # that a product of two elements keeps
_TILES = {"wg_tile_shape": (32, 64), "wg_tile_k": 32}
CASES = (
    Case("whole tiles", (256, 256, 128)),
    Case("ragged", (136, 200, 168), quick=True),
    Case("column-major A", (136, 200, 168), "CRR"),
    Case("column-major B", (136, 200, 168), "RCR"),
    Case("all column-major", (136, 200, 168), "CCC"),
    Case("unaligned", (67, 45, 131), "rcr", quick=True),
    Case("odd K", (136, 200, 167), "CRR"),
    Case("one row", (1, 264, 520)),
    Case("tiny", (3, 5, 7), "rrr"),
    Case("batch", (3, 72, 88, 104)),
    Case("global k-slicing", (72, 88, 1000), tune={"global_kslicing_ratio": 3}),
    Case("local k-slicing", (72, 88, 1000), tune={"local_kslicing_ratio": 2}),
    Case("stream-K", (88, 48, 2240), tune=_TILES | {"dispatch_policy": "stream_k"}),
    Case("snake swizzle", (136, 200, 168), tune=_TILES | {"group_swizzle_policy": "snake:4"}),
    Case("Gram", (264, 264, 256), "RCR", is_gram=True),
    Case("split", (136, 200, 168), tune={"precision": "split"}, types=_WIDE),
    Case("split, batch", (2, 67, 45, 300), "crc", {"precision": "split"}, types=_WIDE),
    *(Case(precision, (136, 200, 168), tune={"precision": precision}, types=_SINGLES) for precision in _BITS),
)


class _Framed:
    """A random matrix or batch on the device, inside a frame of NaN (for integers, of a pattern)."""

    def __init__(self, shape: tuple[int, ...], dtype: DType, layout: str, seed: int, device: Device) -> None:
        self._down, margin = layout in "Cc", 64 if layout.isupper() else 3
        *batch, rows, cols = (*shape[:-2], shape[-1], shape[-2]) if self._down else shape
        pitch = -(-(cols + 2 * margin) // 64) * 64 + layout.islower()
        self._index = ..., slice(1, rows + 1), slice(margin, margin + cols)
        self._frame = np.full((*batch, rows + 2, pitch), 85 if dtype.kind in "biu" else np.nan, dtype)
        self.host, rng = self._inside(self._frame), np.random.default_rng(seed)
        if dtype.kind == "b":  # About half of the results are then false.
            self.host[...] = rng.random(shape) ** 2 * max(shape) < 1
        elif dtype.kind in "iu":
            self.host[...] = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
        else:
            self.host[...] = rng.standard_normal(shape) + (1j * rng.standard_normal(shape) if dtype.kind == "c" else 0)
        self._whole = device.constant(self._frame)
        self.array = self._inside(self._whole)

    def _inside(self, frame: Any) -> Any:
        return frame[self._index].transpose(*range(frame.ndim - 2), -1, -2) if self._down else frame[self._index]

    def read(self) -> Host | None:
        """The contents; None if the frame has changed."""
        after = self._whole.device.read(self._whole)
        self._frame[self._index] = after[self._index]
        return self.host if after.tobytes() == self._frame.tobytes() else None


def fault_of(case: Case, name: str, device: Device) -> str | None:
    *batch, m, n, k = case.shape
    shapes = (*batch, m, k), (*batch, k, n), (*batch, m, n)
    dtype = TYPES[name]
    types = dtype, dtypes.int8 if dtype == dtypes.uint8 else dtype, result_type(dtype)
    a, b, out = (_Framed(shapes[i], types[i], case.layouts[i], i, device) for i in range(3))
    if case.is_gram:
        b.array, b.host, tune = a.array.transpose(), a.host.T, {}
        gemm(a.array, b.array, out=out.array, precision=precision_of(name))
    else:
        plan = plan_gemm(a.array, b.array, out=out.array, precision=precision_of(name), tune=case.tune)
        plan(a.array, b.array, out=out.array)
        tune = plan.tune
    device.wait()
    result, bits = out.read(), 10 if name == "tf32" else _BITS.get(case.tune.get("precision", ""), 0)
    reference = Reference(a.host, b.host, bits=bits, boolean=name == "bool")
    fault = "it wrote outside the result" if result is None else reference.fault(result)
    return fault and f"{fault}\n    with {json.dumps(to_json(tune))}"


def label(case: Case, name: str) -> str:
    return f"{name:15}{case.name:18}{'x'.join(map(str, case.shape)):14}{case.layouts}  "


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dtypes", nargs="+", type=usual_name, help=f"element types: {HELP} (default: all)")
    quick = f"only the ragged and unaligned cases, and by default only {', '.join(QUICK_TYPES)}"
    parser.add_argument("--quick", action="store_true", help=quick)


def run(args: argparse.Namespace) -> int:
    show(software())
    device = default_device()
    with warnings.catch_warnings(record=True) as caught:  # of a fast path that failed its known answer
        warnings.simplefilter("always")
        machine = device.machine
    show(hardware(device.facts(), machine) | ({"warning": caught[-1].message} if caught else {}))
    names = list(dict.fromkeys(args.dtypes or (QUICK_TYPES if args.quick else TYPES)))
    lacking = [name for name in names if needs_fp64(name) and not machine.target.fp64]
    if lacking == names:
        raise ValueError(f"--dtypes: {machine.target.name} lacks the fp64 feature; choose another type")
    for name in lacking:
        names.remove(name)
        print(f"\n{name} is skipped: the target lacks fp64")
    print()
    faults = []
    for name in names:
        for case in (case for case in CASES if case.serves(name, args.quick)):
            # The line is begun first, so that it names the case if a driver ends the process.
            print(label(case, name), end="", flush=True)
            try:
                fault = fault_of(case, name, device)
            except Exception as error:  # a driver may refuse at the build, at the kernel's creation or at the launch
                fault = f"{type(error).__name__}: {error}"
            print(f"FAILED: {fault}" if fault else "ok", flush=True)
            faults.append(bool(fault))
    if any(faults):
        print(f"\n{sum(faults)} of {len(faults)} cases FAILED; please send all of this output with a bug report")
        return 1
    print(f"\nAll {len(faults)} cases are right")
    return 0
