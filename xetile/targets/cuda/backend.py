"""The back end for sm_90: NVIDIA's H100 and H200."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from xetile import tile
from xetile.base import dtypes
from xetile.base.dtypes import DType, accumulator
from xetile.core import (
    COL_MAJOR,
    ROW_MAJOR,
    STRIDED,
    WHOLE,
    Buffer,
    Cuts,
    Launch,
    LaunchShape,
    Machine,
    Parameters,
    Size,
    View,
    Workload,
    layout_of,
    round_up,
)
from xetile.core.constants import Nominal, Pace
from xetile.core.views import pitch_of
from xetile.group.weights import Paneled
from xetile.group.work import Arena, Workers
from xetile.targets.chain import chain
from xetile.targets.cuda import costs, dequantising, few_rows, loops, offline, slices, wide_loop
from xetile.targets.cuda.boxes import Banded, Boxed, BoxWriter, wanted_map
from xetile.targets.cuda.feeds import COPIED, LOADED, Feed
from xetile.targets.cuda.instructions import ROW
from xetile.targets.cuda.tiling import LOCAL_MEMORY, can_map, tiling_of
from xetile.targets.gpu.backend import GpuBackend, OneEach, OnePanel
from xetile.targets.gpu.loop import engine_of, register_loop
from xetile.tile import Index, Shape
from xetile.tuning.config import Config


@dataclass(frozen=True)
class ColumnPanel(OnePanel):
    """Packed bytes lie along K, as wgmma needs them."""

    def strides(self) -> tuple[int, int]:
        return 1, int(self.height)

    def pieces(self, col: Index, shape: Shape) -> list[tuple[tile.Descriptor, Index, Shape]]:
        return [(tile.Descriptor(self.base, self.rows, self.width, 1, self.height), col, shape)]


@dataclass(frozen=True, repr=False)
class CudaBackend(GpuBackend):
    """Its blocks are pairs of neighbouring elements, which a lane moves at once."""

    habits = GpuBackend.habits._replace(
        band=16,
        reduced_columns=32,
        awaited_words=slices.AWAITED,
        window_bytes=ROW,
        streamed_rows=2,
        reciprocals=True,
        repacks=True,
        permutes=True,
    )
    suffix, inspector, toolchain = "ptx", "ptxas, NVIDIA's assembler,", ("llvmlite",)
    has_blocks = property(lambda _: True)
    proven_splits = (dtypes.float32, dtypes.float64, *dtypes.COMPLEX)

    def __str__(self) -> str:
        return f"{self.name} (32 lanes, wgmma, box copies)"

    def emitter(self, parameters: Parameters) -> Any:
        from xetile.targets.cuda.emitter import Cuda

        return Cuda(self, parameters)

    def compile(self, staged: Any) -> bytes:
        from xetile.targets.cuda.code import to_ptx

        return to_ptx(staged.source, staged.emitter.directives, staged.emitter.needs, staged.emitter.all_maps)

    def bounds(self, sub_groups: int) -> int:
        return sub_groups

    def find_inspector(self) -> str | None:
        return offline.find_ptxas()

    def inspect(self, code: bytes) -> offline.Report:
        return offline.assemble(code)

    def takes_blocks(self, view: View, rows: Cuts = WHOLE, cols: Cuts = WHOLE) -> bool:
        if view.mapping is not None or (layout := layout_of(view)) == STRIDED or view.dtype.itemsize > 4:
            return False
        view, cuts = (view, cols) if layout == ROW_MAJOR else (view.mT, rows)
        counts = view.misalignment // view.dtype.itemsize, *view.strides[:-2], pitch_of(view), view.shape[-1]
        return all(count % 2 == 0 for count in (*counts, *cuts.starts, *cuts.ends))

    def wants_copy(self, view: View, role: str) -> bool:
        turned = view.dtype.itemsize != 2 and layout_of(view if role == "a" else view.mT) != ROW_MAJOR
        return not view.windows and (view.mapping is not None or not can_map(view, view.dtype) or turned)

    def gather_reason(self, view: View, rows: Cuts = WHOLE, cols: Cuts = WHOLE) -> str:
        if view.mapping is None and can_map(view, view.dtype):
            return "wgmma needs this type to lie along K"
        return "a box copy needs a matrix whose start and strides are multiples of 16 bytes"

    @property
    def nominal(self) -> Nominal:
        return costs.NOMINAL

    def configs(self, work: Workload, tune: dict[str, Any], machine: Machine) -> list[Config]:
        return costs.candidates(work, tune, self, machine.pace)

    def shortlist(self, work: Workload, machine: Machine) -> list[Config]:
        return costs.shortlist(work, self, machine.pace)

    def register_configs(self, work: Workload, tune: dict[str, Any], pace: Pace) -> list[Config]:
        return costs.register_candidates(work, tune, self, pace)

    def inner_configs(self, work: Workload, tune: dict[str, Any]) -> list[Config]:
        return [costs.in_registers(x, work) for x in super().inner_configs(work, tune | {"periodic_sync_interval": 0})]

    def neighbours(self, tune: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """Neither the depth nor the barriers change the wgmma loop."""
        steps = super().neighbours(tune)
        return (
            x for x in steps if tune["mma_engine"] == "fpu" or not x.keys() & {"wg_tile_k", "periodic_sync_interval"}
        )

    def launch_shape(self, work: Workload, config: Config, machine: Machine) -> LaunchShape:
        if config.loop in (costs.STREAMING, few_rows.FEW_ROWS):
            return LaunchShape(1, config.wg_tile_shape, machine.cores, config.wg_tile_k, config.wg_tile_k, False, True)
        if config.loop == costs.WGMMA:
            tiling = tiling_of(work, config)
            shape, members, granule = tiling.shape, 4 * tiling.groups * tiling.cluster, max(tiling.depth, work.granule)
            at_once = machine.cores * tiling.resident // tiling.cluster
        elif config.loop == dequantising.DEQUANTISING:
            shape, members, granule = config.wg_tile_shape, math.prod(config.team), config.wg_tile_k
            at_once = machine.cores
        elif config.loop == wide_loop.WIDE:
            shape, members, granule = config.wg_tile_shape, math.prod(config.team), max(config.wg_tile_k, work.granule)
            at_once = machine.cores * wide_loop.resident(work, config)
        else:
            part = costs.in_registers(config, work)
            shape, members, granule, at_once = (
                part.wg_tile_shape,
                math.prod(part.team),
                max(2, work.granule),
                machine.cores,
            )
        is_apart = config.loop != costs.REGISTERS and slices.are_apart(work, config, members)
        rows, pitch = map(round_up, config.wg_tile_shape, shape)
        return LaunchShape(
            members, (rows, pitch), at_once, granule, round_up(config.wg_tile_k, granule), True, True, is_apart
        )

    def main_loop(
        self, work: Workload, config: Config, machine: Machine, arena: Arena, pieces: int, blocks: tuple[bool, bool]
    ) -> tuple[Any, Workers]:
        if config.loop == costs.STREAMING:
            from xetile.targets.cuda.streaming import StreamingLoop

            warps = config.local_kslicing_ratio
            streaming = StreamingLoop(
                config.wg_tile_shape,
                config.wg_tile_k,
                warps,
                costs.streams(config, work),
                config.prefetch_distance,
                not work.groups,
            )
            return streaming, OneEach(pieces, warps)
        if config.loop == few_rows.FEW_ROWS:
            return few_rows.loop(work, config), OneEach(pieces, config.local_kslicing_ratio)
        if config.loop == dequantising.DEQUANTISING:
            return dequantising.loop(config), OneEach(pieces, math.prod(config.team))
        if config.loop == wide_loop.WIDE:
            return wide_loop.loop(work, config), OneEach(pieces, math.prod(config.team))
        if config.loop != costs.WGMMA:
            loop = register_loop(work, part := costs.in_registers(config, work), self)
            return replace(loop, repeats=loops.repeats(part.wg_tile_shape, config)), OneEach(pieces, loop.members)
        tiling = tiling_of(work, config)
        return loops.wgmma_loop(work, config, tiling), OneEach(
            pieces * tiling.cluster, 4 * tiling.groups, tiling.cluster
        )

    def inner_loop(self, work: Workload, members: int | None, tune: dict[str, Any]) -> tuple[Any, Shape]:
        loop = (
            loops.inner_loop(work, members, tune)
            if engine_of(work, tune, self) == "xmx"
            else wide_loop.inner_loop(work, members, tune)
        )
        return super().inner_loop(work, members, tune) if loop is None else (loop, loop.shape)

    def operand(self, surface: Any, place: int, work: Workload, config: Config) -> Any:
        view, cluster = work.plain[place], 1
        if config.loop == wide_loop.WIDE and place < 2:
            feed = wide_loop.feeds(work, config)[place]
        elif config.loop == dequantising.DEQUANTISING and place == 1:
            return dequantising.Weights.of(surface, work, config)
        elif config.loop == dequantising.DEQUANTISING and not place:
            feed = dequantising.feed(work, config)
        elif config.loop != costs.WGMMA:
            return surface
        elif place == 2:
            slots = tiling_of(work, config).slots
            return BoxWriter.of(view, surface if work.groups else None, slots) if view and slots else surface
        else:
            tiling = tiling_of(work, config)
            feed, cluster = (tiling.b, tiling.cluster) if place else (tiling.a, 1)
        if feed.way == LOADED or view is None:
            return Banded(surface, work.layouts[place] == COL_MAJOR, 8 if work.mapped and not work.packed else 32)
        weights, order = surface if place and work.coding else None, getattr(surface, "order", None)
        return Boxed.of(view.mT if place else view, feed, cluster, not place, weights, order)

    def can_map(self, view: View) -> bool:
        return view.mapping is None and len(view.shape) <= 5 and can_map(view, view.dtype)

    def map_of(self, view: View, request: Any) -> Any:
        return wanted_map(view, request)

    def weight_format(self, dtype: DType, n: int) -> tuple[int, int]:
        return 1, round_up(max(n, 1), 64)

    def panels(self, base: Any, width: int, rows: int, count: int, bytewise: bool) -> Paneled:
        return (ColumnPanel if bytewise else OnePanel)(base, Size(width), Size(rows), 0)

    def peak(self, dtype: DType, machine: Machine) -> tuple[Launch, int]:
        if not self.uses_engine(dtype, dtype, acc := accumulator(dtype), "xmx"):
            return chain(self, dtype, rows=8, words=2, groups=machine.cores, reloads=False)
        launch = Launch(
            loops.only_products,
            (Buffer("x", acc), Feed(COPIED, dtype, 256, True, ROW // dtype.itemsize), Size(4096)),
            self,
            machine.cores,
            8,
        )
        return launch, 2 * 128 * 256 * ROW // dtype.itemsize * 4096 * machine.cores

    def mlp_tile(self, rows: int, inputs: int, outputs: int, dtype: DType, cores: int) -> tuple[int, ...] | None:
        if dtype not in dtypes.HALVES or max(inputs, outputs) > 256 or rows < 32 * cores:
            return None
        return 128 if rows > 64 * cores else 64, round_up(inputs, 64), 64, round_up(outputs, 64)

    def attention(self, call: Any) -> None:
        from xetile.targets.cuda.attention import choice

        choice.attention(call)

    def stores_scores(self, call: Any, can_split: bool) -> bool:
        from xetile.targets.cuda.attention import choice

        return choice.stores_scores(call, can_split)

    def attention_backward_tilings(self, call: Any) -> Any:
        from xetile.targets.cuda.attention import choice

        return choice.for_gradients(call)

    def split_attention_tiling(self, depth: int, width: int) -> Any:
        from xetile.targets.cuda.attention import choice

        return choice.for_parts(depth, width)


SM_90 = CudaBackend("sm_90", 32, 32, 255 * 128, LOCAL_MEMORY, 32, xmx=True, tf32=True)


def machine(name: str) -> Machine:
    return Machine(SM_90, 132, 0, f"no device, {name}")
