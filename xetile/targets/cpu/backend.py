"""The CPU's back end, and the choice of its instructions from a processor's flags."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from xetile import tile
from xetile.base import dtypes
from xetile.base.dtypes import BYTES, DType
from xetile.compiler.context import emitter
from xetile.core import (
    Habits,
    Launch,
    LaunchShape,
    Machine,
    Parameters,
    Stride,
    View,
    Workload,
    cdiv,
    next_power_of_two,
    round_up,
)
from xetile.core.constants import Nominal
from xetile.group.weights import Paneled, word_share
from xetile.group.work import Arena, MainLoop, Slots, Workers
from xetile.kernels.rows import Tiling
from xetile.targets.chain import chain
from xetile.targets.cpu import attention, costs, digits, windows
from xetile.targets.cpu.loop_setup import cpu_loop
from xetile.targets.cpu.workers import WorkerPool
from xetile.targets.spirv.backend import SpirvBackend
from xetile.tile import Index, Shape
from xetile.tuning.config import Config, steps_from

_DOTS = {"int16": "avx2", "int8": "avx512_vnni", "bf16": "avx512_bf16"}  # and the flag of each
_CACHE = 512 << 10  # that a user's kernel counts on
_BLOCK, _SHARED_BLOCK = (768, 512), (24, 64)  # there: each sub-group has room for a block, whether it works or not
_MOST_PRIVATE = 64 << 20  # bytes, for all of a work-group's blocks
_SPARSE_BLOCK = 384, 512
_SMALLER_BLOCKS = ((192, 256), 128), ((48, 64), 64), ((12, 32), 32)  # and their depths
_LONGEST_ROW = 1 << 18  # that the caches keep between a layer's passes
_LONG_ROW = 1 << 15  # A kernel for rows up to it has room on any thread's stack, and so needs no SYCL launch.


@dataclass(frozen=True)
class NarrowPanels(Paneled):
    """Weights in panels as wide as the main loop's tile. No edge is checked: the loop stays within the padding."""

    def pieces(self, col: Index, shape: Shape) -> list[tuple[tile.Descriptor, Index, Shape]]:
        lanes = tile.target().width
        places = (divmod(col + left, self.width) for left in range(0, shape[1], lanes))
        starts = ((self.base + tile.minimum(panel, self.last) * self.height * self.width, at) for panel, at in places)
        return [(tile.Descriptor(start, None, None, self.width), at, (shape[0], lanes)) for start, at in starts]

    def prefetch(self, row: Index, col: Index, shape: Shape) -> None:
        for surface, _, _ in self.pieces(col, shape)[:: self.width // tile.target().width]:
            tile.prefetch(
                surface, row, 0, (1, shape[0] * self.width), ("uncached", "cached")
            )  # a panel's rows follow one another


class _Private(Arena):
    def __init__(self, room: int) -> None:
        self._room = room

    def take(self, workspace: str, dtype: DType, count: int, slots: int = 1) -> Slots:
        self._room -= count * dtype.itemsize
        if self._room < 0:
            raise ValueError("tune: its block is too large for the CPU; use a smaller wg_tile_shape or wg_tile_k")
        return Slots(tile.Pointer(dtype, emitter().private_memory(max(count, 1), dtype)), 0)


@dataclass(frozen=True, repr=False)
class CpuBackend(SpirvBackend):
    dots: frozenset[str] = frozenset()  # its dot-product instructions, by operand type
    spare_loads: bool = False  # its products gain from the register tile with the fewest loads

    is_cpu, sub_group_limit = True, 64  # as many as any GPU has
    habits = Habits(
        counter=dtypes.int64, band=0, groups_per_core=4, copy_block=1 << 16, box_block=1 << 16, reduced_block=1 << 16,
        gate_block=1 << 13, reduced_columns=2048, least_side=192, row_block=1 << 16, lane_words=256,
        streams_from=16 << 20, long_pieces=True, loads_runs=True, cuts_anywhere=True,
        shares_tiny=True, broadcasts=True, transposes=True,
        leaner_tunes=tuple({"wg_tile_shape": block, "wg_tile_k": depth} for block, depth in _SMALLER_BLOCKS),
    )  # fmt: skip

    def __str__(self) -> str:
        traits = ["AVX-512" if self.width == 16 else "AVX2", *(f"{kind} dot products" for kind in sorted(self.dots))]
        return f"{self.name} ({', '.join(traits + ['emulated on the CPU'] * self.emulated)})"

    def emitter(self, parameters: Parameters) -> Any:
        from xetile.targets.cpu.emitter import Cpu

        return Cpu(self, parameters)

    def operand_types(self, a: DType, b: DType, acc: DType, engine: str = "xmx") -> tuple[DType, DType]:
        a, b = dtypes.widened(a, b)
        if engine != "tf32" and acc == dtypes.float32 and a == b == dtypes.bfloat16 and "bf16" in self.dots:
            return a, b
        if acc == dtypes.int32 and {a, b} == BYTES and "int8" in self.dots:  # the instruction takes one of each sign
            return a, b
        if acc == dtypes.int32 and {a, b} <= BYTES | {dtypes.int16} and "int16" in self.dots:
            return dtypes.int16, dtypes.int16
        return acc, acc

    @property
    def nominal(self) -> Nominal:
        return costs.nominal(self)

    def configs(self, work: Workload, tune: dict[str, Any], machine: Machine) -> list[Config]:
        return costs.candidates(work, tune, self, machine.pace, machine.cache_bytes)

    def neighbours(self, tune: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """The first ones need no new kernel."""
        (rows, cols), (height, width) = tune["sg_tile_shape"], tune["wg_tile_shape"]
        shapes = [(max(1, rows // 2), 2 * cols), (max(1, 2 * rows // 3), 3 * cols // 2), (2 * rows, max(1, cols // 2))]
        narrower = {"wg_tile_shape": (height, round_up(cdiv(width, 2), cols))}
        return steps_from(tune, [narrower, *({"sg_tile_shape": shape} for shape in shapes)])

    def launch_shape(self, work: Workload, config: Config, machine: Machine) -> LaunchShape:
        piece = costs.register_tile(config.sg_tile_shape, work, self)
        rows, pitch = map(round_up, map(min, config.wg_tile_shape, (work.m, work.n)), piece)
        granule = max(work.granule, digits.run_of(work, self))
        return LaunchShape(
            1, (rows, pitch), machine.cores, granule, round_up(config.wg_tile_k, granule), local_groups=True
        )

    def main_loop(
        self, work: Workload, config: Config, machine: Machine, arena: Arena, pieces: int, blocks: tuple[bool, bool]
    ) -> tuple[MainLoop, Workers]:
        workers = WorkerPool.of(pieces, machine.cores, arena)
        return cpu_loop(work, config, machine, arena, workers.groups), workers

    def inner_loop(self, work: Workload, members: int | None, tune: dict[str, Any]) -> tuple[MainLoop, Shape]:
        members = members or 1
        rows, cols = tune.get("wg_tile_shape", _BLOCK if members == 1 else _SHARED_BLOCK)
        block, machine = (min(rows, max(work.m, 12)), min(cols, work.n)), Machine(self, 1, _CACHE, "")
        work = replace(work, m=block[0], n=block[1])
        config = self.configs(work, tune | {"wg_tile_shape": block}, machine)[0]
        return cpu_loop(work, config, machine, _Private(_MOST_PRIVATE // members), 1), block

    def sparse_config(self, work: Workload, machine: Machine) -> Config:
        block = min(work.m, _SPARSE_BLOCK[0]), min(work.n, _SPARSE_BLOCK[1])
        return self.configs(work, {"dispatch_policy": "default", "wg_tile_shape": block}, machine)[0]

    def weight_format(self, dtype: DType, n: int) -> tuple[int, int]:
        return word_share(self, dtype), self.width * (1 if dtype.itemsize == 8 else 2)

    def panels(self, base: Any, width: int, rows: int, count: int, bytewise: bool) -> Paneled:
        return NarrowPanels(base, width, Stride(rows), Stride(count - 1))

    def peak(self, dtype: DType, machine: Machine) -> tuple[Launch, int]:
        """The cores are seldom equally fast, and there are no registers to keep the operands in."""
        return chain(self, dtype, rows=self.width * 3 // 4, words=4, groups=machine.cores * 16, reloads=True)

    def attention_backward_tilings(self, call: Any) -> Any:
        return attention.for_gradients(call, self)

    def split_attention_tiling(self, depth: int, width: int) -> Any:
        return attention.for_parts(depth, width)

    def attention(self, call: Any) -> None:
        attention.launch(call, self)

    def convolves(self, x: View, w: View, across: Any) -> bool:
        return windows.suits(x, w, across, self)

    def convolution(self, x: View, w: View, down: Any, across: Any, out: Any, machine: Machine) -> Launch:
        return windows.launch_of(x, w, down, across, out, machine)

    def row_tiling(self, rows: int, cols: int, dtype: DType, is_turned: bool, held: int, cores: int) -> Tiling:
        """A loop ends with its row, so one tile serves many lengths. Only sums down the columns pay for all of it."""
        if is_turned:
            shape = 4 * self.width, min(max(16, next_power_of_two(cols)), 1024)
        elif cols < 16 * self.width:
            shape = 32, self.width * (1 if cols <= self.width else 16)
        elif held > 2 and rows <= 64 and cols > 8192:  # In parts, one work-group sums all the rows of a column.
            shape = 1, 2048
        else:
            longest = _LONG_ROW if cols <= _LONG_ROW else _LONGEST_ROW
            shape = 1, min(next_power_of_two(cols), longest) if held > 2 else longest
        return Tiling(shape, is_looped=True, runs_down=is_turned, ahead=int(is_turned or cols <= 8192))

    def column_tiling(self, rows: int, cols: int, dtype: DType, is_turned: bool, cores: int) -> Tiling:
        shape = (4096, 4) if is_turned else (8, 2048) if cols > 256 else (32, 256) if cols > 16 else (256, 16)
        return Tiling(shape, is_looped=True)

    def softmax_product_tile(self, m: int, n: int, k: int, dtype: DType, cores: int) -> tuple[int, int, int] | None:
        return (96, round_up(n, 64), round_up(k, 32)) if n <= 1024 and k <= 256 and m >= 96 * cores else None


AVX2 = CpuBackend("cpu", 1, 8, 16 * 32, local_memory=256 << 10, dots=frozenset({"int16"}))
AVX512 = replace(AVX2, width=16, register_bytes=32 * 64, dots=frozenset(_DOTS))


def processor_flags() -> frozenset[str]:
    return frozenset(next(x for x in Path("/proc/cpuinfo").read_text().splitlines() if x.startswith("flags")).split())


def target_for(name: str, flags: frozenset[str]) -> CpuBackend:
    family = AVX512 if {"avx512f", "avx512bw"} <= flags else AVX2
    dots = frozenset(kind for kind in family.dots if _DOTS[kind] in flags)
    return replace(family, dots=dots, spare_loads=family is AVX512 and "intel" in name.lower())


def machine(name: str) -> Machine:
    """This processor, or any with AVX-512, where there is no device to ask."""
    target = AVX512 if name == "avx512" else target_for(Path("/proc/cpuinfo").read_text(), processor_flags())
    return Machine(target, os.cpu_count() or 1, 1 << 20, f"no device, {name}")
