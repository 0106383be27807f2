"""Instructions for each `dpas` in Xe's main loops: `python bench/xe_loops.py`, with ocloc on PATH.

These are counts, not speeds. Nothing runs.
"""

import functools
import re
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import xetile as xt
from xetile import nn, tile
from xetile.cli.bench.written import in_tile
from xetile.nn import gradients
from xetile.targets.xe.devices import GPUS
from xetile.targets.xe.offline import Report

ARCHES = "pvc", "bmg", "dg2"


class Case(NamedTuple):
    call: Callable[[], object]
    most: tuple[float | None, ...]  # on each of ARCHES; None where there is no target


def blank(*shape: int, dtype: Any = xt.bfloat16, order: str = "R") -> np.ndarray:
    return np.zeros(shape, dtype, "F" if order == "C" else "C")


def gemm(size: int, dtype: Any = xt.bfloat16, orders: str = "RR", skip: int = 0) -> None:
    a, b = (blank(size, size + 32 * skip, dtype=dtype, order=order)[:, skip : skip + size] for order in orders)
    xt.gemm(a, b)


def split(dtype: str) -> None:
    xt.gemm(*[blank(4096, 4096, dtype=dtype)] * 2, precision="split")


def conv2d(side: int, channels: int, filters: int, taps: int = 3) -> None:
    nn.conv2d(blank(32, side, side, channels), blank(filters, taps, taps, channels), padding=taps // 2)


def weights(*recipe: Any, **options: Any) -> None:
    xt.gemm(blank(512, 4096), xt.quantize(blank(4096, 4096), *recipe, **options))


def attention(depth: int, causal: bool) -> None:
    nn.attention(*[blank(4, 16, 1024, depth)] * 3, causal=causal)


def attention_backward(depth: int) -> None:
    nn.attention_backward(*[blank(4, 16, 1024, depth)] * 5, causal=True)


@tile.kernel(sub_groups=8)
def through_local(a, b, out):
    left, right = tile.local_matrix((64, 32), a.dtype), tile.local_matrix((32, 128), b.dtype)
    me, row, col, acc = tile.sub_group_id(), tile.group_id(0) * 64, tile.group_id(1) * 128, tile.zeros((32, 32))
    for k in tile.at_least_once(0, a.cols, 32):
        tile.store(left, me * 8, 0, tile.load(a, row + me * 8, k, (8, 32)))
        tile.store(right, 0, me * 16, tile.load(b, k, col + me * 16, (32, 16)))
        tile.barrier()
        acc = tile.mma(tile.load(left, me // 4 * 32, 0, (32, 32)), tile.load(right, 0, me % 4 * 32, (32, 32)), acc)
        tile.barrier()
    tile.store(out, row + me // 4 * 32, col + me % 4 * 32, acc)


@tile.kernel
def grouped(a, b, starts, out):
    expert, col, acc = tile.group_id(0), tile.group_id(1) * 32, tile.zeros((32, 32))
    row, end = (tile.item(tile.load(starts, 0, expert + at, (1, 1))) for at in (0, 1))
    for k in tile.at_least_once(0, a.cols, 32):
        acc = tile.mma(tile.load(a.clipped(end, None), row, k, (32, 32)), tile.load(b[expert], k, col, (32, 32)), acc)
    tile.store(out.clipped(end, None), row, col, acc)


def _case(most: tuple[float | None, ...], function: Callable[..., object], *arguments: Any, **options: Any) -> Case:
    return Case(functools.partial(function, *arguments, **options), most)


CASES = {
    "bf16, A and B row-major": _case((2.3, 2, 9), gemm, 4096),
    "bf16, B column-major": _case((3.2, 3.2, 9), gemm, 4096, orders="RC"),
    "bf16, A column-major": _case((None, None, 9), gemm, 4096, orders="CR"),
    "bf16, both column-major": _case((2.3, 2, 9), gemm, 4096, orders="CC"),
    **{
        f"int8, {name}": _case((None, None, 9), gemm, 4096, "i1", orders)
        for name, orders in (
            ("row-major", "RR"),
            ("B column-major", "RC"),
            ("A column-major", "CR"),
            ("both column-major", "CC"),
        )
    },
    "4095³": _case((12, 12, 20), gemm, 4095),
    "1023 × 1023 × 255": _case((12, 12, 12), lambda: xt.gemm(blank(1023, 255), blank(255, 1023))),
    "255³": _case((None,) * 3, gemm, 255),
    "4096³, off a 64-byte boundary": _case((12, 12, 20), gemm, 4096, skip=1),
    "float32, split": _case((3, 3, 10.5), split, "f4"),
    "float64, split": _case((3, 3, None), split, "f8"),
    "conv2d, 3 × 3, 16 channels": _case((12, 12, 20), conv2d, 56, 16, 64),
    "conv2d, 3 × 3, 64 channels": _case((12, 12, 20), conv2d, 56, 64, 64),
    "conv2d, 3 × 3, 256 channels": _case((12, 12, 20), conv2d, 14, 256, 256),
    "einsum aebf,dfce->abcd": _case((12, 12, 20), lambda: xt.einsum("aebf,dfce->abcd", *[blank(32, 32, 32, 32)] * 2)),
    "int4 weights, M = 512": _case((10, 10, 20), weights, 4),
    "int8 weights, M = 512": _case((10, 10, 20), weights, 8),
    "attention, depth 64": _case((12, 12, 24), attention, 64, False),
    "attention, depth 64, causal": _case((12, 12, 24), attention, 64, True),
    "attention, depth 128": _case((12, 12, 24), attention, 128, False),
    "attention, depth 128, causal": _case((12, 12, 24), attention, 128, True),
    "attention's gradients, depth 64": _case((12, 12, 24), attention_backward, 64),
    "attention's gradients, depth 128": _case((12, 12, 24), attention_backward, 128),
    "the gradient of grouped weights": _case(
        (12, 12, 24), lambda: gradients.group_products(*[blank(4096, 4096)] * 2, blank(8, dtype="i4"))
    ),
    "int4 weights with searched groups of 32, M = 512": _case((12, 12, 24), weights, 4, 32, False, search=True),
    "the tutorial's product": _case((2.5, 2.5, 9), lambda: in_tile.matmul(*[blank(4096, 4096)] * 3)),
    "group.gemm": _case((2.5, 2.5, 20), lambda: in_tile.group_matmul(*[blank(4096, 4096)] * 3)),
    "the tutorial's attention": _case((None,) * 3, lambda: in_tile.attention(*[blank(4, 16, 1024, 64)] * 4)),
    "a user's product from local_matrix": _case((12, 12, None), lambda: through_local[8, 4](*[blank(512, 512)] * 3)),
    "a user's grouped product": _case(
        (4, 4, None), lambda: grouped[4, 8](blank(512, 512), blank(4, 512, 512), blank(5, dtype="i4"), blank(512, 512))
    ),
}


def products(report: Report) -> int:
    """Arc A's compiler puts a dpas of one register with itself in front of each run, to work round a hardware fault."""
    registers = (re.findall(r"\br\d+", line.operands) for line in report.main_loop if line.opcode == "dpas")
    return sum(len(set(names)) > 1 for names in registers)


def measure(name: str, arch: str) -> tuple[float, int, int]:
    """The instructions for each dpas, the bytes that the call's kernels spill, and how many kernels it has."""
    with xt.compiling_for(arch) as kernels:
        CASES[name].call()
    reports = [GPUS[arch].inspect(kernel.code) for kernel in kernels]
    mains = [report for report in reports if report.dpas_loops]
    mains = mains if "gradients" in name else mains[-1:]  # A product that checks the data may come before it.
    # Few of attention's blocks meet an edge, or a new maximum.
    ratio = max(len(x.shortest_trip if "attention" in name else x.main_loop) / products(x) for x in mains)
    return ratio, sum(x.spill_size + x.private_size for x in reports), len(reports)


def main() -> int:
    missed = False
    print(f"{'':50}" + "".join(f"{arch:28}" for arch in ARCHES))
    for name, case in CASES.items():
        cells = []
        for arch, most in zip(ARCHES, case.most, strict=True):
            if "float64" in name and not GPUS[arch].fp64:
                continue
            ratio, spill, kernels = measure(name, arch)
            missed |= (bad := most is not None and (spill > 0 or ratio > most))
            notes = {f"of {most}": most, f"{kernels} kernels": kernels > 1, f"spills {spill}": spill, "MISSED": bad}
            cells.append(" ".join([f"{ratio:.1f}", *(note for note in notes if notes[note])]))
        print(f"{name:50}" + "".join(f"{cell:28}" for cell in cells), flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
