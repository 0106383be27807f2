"""Xe's back end."""

import os
from dataclasses import dataclass, replace
from typing import Any, Self

from xetile.base import dtypes
from xetile.core import (
    COL_MAJOR,
    ENTRY,
    STRIDED,
    WHOLE,
    Cuts,
    Machine,
    Parameters,
    Runs,
    View,
    Workload,
    layout_of,
)
from xetile.core.constants import Nominal, Pace
from xetile.core.views import pitch_of, runs_of
from xetile.group.work import Arena, MainLoop, Workers
from xetile.hardware.surfaces import Surface, broken_rule
from xetile.targets.gpu.backend import GpuBackend
from xetile.targets.spirv.backend import SpirvBackend
from xetile.targets.xe import costs, offline, registers, staging
from xetile.targets.xe.observer import Observer
from xetile.tuning.config import Config

_EXACT_OPTION = "-cl-fp32-correctly-rounded-divide-sqrt"  # Without it, a quotient may be off by 2.5 in the last place.
_FAR_OPTION = "-cl-intel-greater-than-4GB-buffer-required"


@dataclass(frozen=True, repr=False)
class XeBackend(SpirvBackend, GpuBackend):
    block_1d: bool = False
    intel: bool = False  # may be handed Intel's own built-ins and the large register file

    inspector = "ocloc, Intel's offline compiler,"
    has_blocks = property(lambda self: self.block_2d or self.block_1d)
    observer = property(lambda self: Observer() if self.emulated else None)
    habits = GpuBackend.habits._replace(repacks=True, least_side=256, reciprocals=True)
    build_options = property(lambda self: registers.LARGE_OPTION if self.intel and not self.emulated else "")
    near_bytes = 1 << 31  # most families address an array by 32 bits, which the compiler may take as signed
    longest_launch = 2.0  # The i915 driver resets a GPU after a kernel of 14 to 20 seconds.

    def __str__(self) -> str:
        traits = [f"{self.lanes} lanes", "DPAS" if self.xmx else "FMA", "2D block IO" if self.block_2d else "gathers"]
        traits += ["emulated on the CPU"] * self.emulated
        traits += [f"machine code for {self.interpreted}, interpreted on the CPU"] * bool(self.interpreted)
        return f"{self.name} ({', '.join(traits)})"

    def fitted(self, fp64: bool, local_memory: int, work_items: int) -> Self:
        """Within the limits that a device reports."""
        lanes = self.lanes * (2 if self.intel and self.lanes == 16 else 1)
        most = max(1, min(self.max_sub_groups, work_items // lanes))
        return replace(self, fp64=fp64, local_memory=min(self.local_memory, local_memory), max_sub_groups=most)

    def emitter(self, parameters: Parameters) -> Any:
        from xetile.targets.xe.emitter import Xe

        return Xe(self, parameters)

    def options(self, code: bytes, far: bool = False) -> str:
        if self.emulated:  # only with that setting does the CPU's driver keep the lanes of an unoptimised kernel
            return "-cl-opt-disable" * (os.environ.get("CL_CONFIG_CPU_O0_VECTORIZATION") == "1")
        return " ".join([_EXACT_OPTION, *registers.options(code), *[_FAR_OPTION] * far])

    def find_inspector(self) -> str | None:
        return offline.find_ocloc()

    def inspect(self, code: bytes) -> offline.Report:
        return offline.compile_offline(code, ENTRY, self.name, self.options(code))

    def takes_blocks(self, view: View, rows: Cuts = WHOLE, cols: Cuts = WHOLE) -> bool:
        return not self.gather_reason(view, rows, cols)

    def gather_reason(self, view: View, rows: Cuts = WHOLE, cols: Cuts = WHOLE) -> str:
        layout, size = layout_of(view), view.dtype.itemsize
        if not self.has_blocks:
            return f"{self.name} has no block messages for global memory"
        if view.mapping is not None:
            return "it is a view that strides cannot describe"
        if layout == STRIDED:
            return "neither axis is contiguous"
        if size > 4 or view.dtype == dtypes.bool_:
            return f"they do not move {view.dtype}"
        view, rows, cols = (view.mT, cols, rows) if layout == COL_MAJOR else (view, rows, cols)
        bases = [view.misalignment, *(stride * size for stride in view.strides[:-2])]
        pitch, starts = pitch_of(view) * size, [0, *(start * size for start in cols.starts)]
        if self.block_1d:
            return "its rows must start at multiples of 4 bytes" * any(x % 4 for x in (*bases, pitch, *starts))
        whole = Surface(0, view.shape[-1] * size, view.shape[-2], pitch, 0)
        surfaces = [
            *(whole._replace(base=base) for base in bases),
            *(whole._replace(x=x) for x in starts),
            *(whole._replace(width=min(end, view.shape[-1]) * size) for end in cols.ends),
        ]
        return next(filter(None, map(broken_rule, surfaces)), "")

    def runs(self, view: View, rows: Cuts = WHOLE, cols: Cuts = WHOLE) -> Runs | None:
        """Only loads of single elements carry a cache hint."""
        return runs_of(view, rows, cols) if view.hints is None and all(view.shape) else None

    def main_loop(
        self, work: Workload, config: Config, machine: Machine, arena: Arena, pieces: int, blocks: tuple[bool, bool]
    ) -> tuple[MainLoop, Workers]:
        loop, workers = super().main_loop(work, config, machine, arena, pieces, blocks)
        if config.loop == staging.STAGED:
            staged = (dtype is not None for dtype in staging.staged_types(work, config.mma_engine, self))
            loop = replace(loop, staged=tuple(staged), unchecked=(False, False), sync=0)  # type: ignore[type-var]
        return loop, workers

    def accesses(self, work: Workload, config: Config, reasons: tuple[str, ...]) -> dict[str, str]:
        return staging.accesses(work, config, self, reasons)

    def has_whole_words(self, view: View, rows: Cuts = WHOLE, cols: Cuts = WHOLE) -> bool:
        height, cuts = (view.shape[-1], cols) if layout_of(view) == COL_MAJOR else (view.shape[-2], rows)
        places = height, *cuts.starts, *(min(end, height) for end in cuts.ends)
        return self.block_2d and view.dtype.itemsize < 4 and all(x * view.dtype.itemsize % 4 == 0 for x in places)

    @property
    def nominal(self) -> Nominal:
        return costs.nominal(self)

    def register_configs(self, work: Workload, tune: dict[str, Any], pace: Pace) -> list[Config]:
        return costs.candidates(work, tune, self, pace)

    def unchecked(self, work: Workload, config: Config, blocks: tuple[bool, bool]) -> tuple[bool, bool]:
        """1D block reads have no bounds."""
        return self.block_1d and blocks[0] and work.m >= config.sg_tile_shape[0], self.block_1d and blocks[1]

    def attention(self, call: Any) -> None:
        from xetile.targets.xe.attention import choice

        choice.attention(self, call)

    def attention_backward_tilings(self, call: Any) -> Any:
        from xetile.targets.xe.attention import choice

        return choice.for_gradients(self, call)

    def split_attention_tiling(self, depth: int, width: int) -> Any:
        from xetile.targets.xe.attention import choice

        return choice.for_parts(self, depth, width)
