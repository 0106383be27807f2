"""The part of a back end that the GPUs share."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from xetile import tile
from xetile.base import dtypes
from xetile.base.dtypes import DType
from xetile.compiler.backend import LlvmBackend
from xetile.core import (
    ROW_MAJOR,
    STRIDED,
    Habits,
    Launch,
    LaunchShape,
    Machine,
    Size,
    View,
    Workload,
    cdiv,
    layout_of,
    round_up,
)
from xetile.core.constants import Pace
from xetile.group.weights import Paneled, word_share
from xetile.group.work import Arena, MainLoop, Workers
from xetile.targets.chain import chain
from xetile.targets.gpu import row_tiles
from xetile.targets.gpu.loop import register_loop
from xetile.tile import Index, Shape
from xetile.tuning.config import Config, steps_from

_OPEN_TEAM = 16  # sub-groups of a main loop whose kernel leaves their number open
_ALIGNMENT = 16  # bytes of the widest access of a lane
_SPARSE_SHARE = 8  # the block-sparse kernel's sums get one register in so many


@dataclass(frozen=True)
class OnePanel(Paneled):
    """Weights as one matrix, padded so that it is a legal 2D surface."""

    def strides(self) -> tuple[int, int]:
        return int(self.width), 1

    def pieces(self, col: Index, shape: Shape) -> list[tuple[tile.Descriptor, Index, Shape]]:
        cols, blocks = None if self.rows is None else self.width, self.base.dtype.itemsize < 8
        return [(tile.Descriptor(self.base, self.rows, cols, self.width, blocks=blocks), col, shape)]

    def prefetch(self, row: Index, col: Index, shape: Shape) -> None:
        tile.prefetch(self.pieces(col, shape)[0][0], row, col, shape)


@dataclass(frozen=True)
class OneEach:
    """Workers: a work-group for each piece."""

    groups: int = field(repr=False)
    sub_groups: int = field(repr=False)
    partners: int = 1  # that take a piece together

    def each(self, body: Callable[[Index], None]) -> None:
        body(tile.group_id() if self.partners == 1 else tile.group_id() // self.partners)


def _team_size(config: Config) -> int:
    return math.prod(config.team)


def _spread_over(config: Config, work: Workload, members: int | None) -> Config:
    """With the team of so many sub-groups that leaves the least of its block empty."""
    height, width = config.sg_tile_shape
    needed = cdiv(work.m, height) * cdiv(work.n, width)
    count = members or min(_OPEN_TEAM, 1 << needed.bit_length() - 1)

    def covered(down: int) -> tuple[int, int]:
        rows, cols = down * height, count // down * width
        return round_up(work.m, rows) * round_up(work.n, cols), rows + cols

    down = min((down for down in range(1, count + 1) if count % down == 0), key=covered)
    return replace(config, wg_tile_shape=(down * height, count // down * width))


class GpuBackend(LlvmBackend):
    habits = Habits(
        counter=dtypes.int32, band=8, groups_per_core=64, copy_block=1 << 10, box_block=1 << 9, reduced_block=1 << 14,
        gate_block=1, reduced_columns=64, least_side=32, row_block=1, lane_words=48,
    )  # fmt: skip

    @abstractmethod
    def register_configs(self, work: Workload, tune: dict[str, Any], pace: Pace) -> list[Config]:
        """As `configs`, for the plain main loop."""

    def configs(self, work: Workload, tune: dict[str, Any], machine: Machine) -> list[Config]:
        return self.register_configs(work, tune, machine.pace)

    def neighbours(self, tune: dict[str, Any]) -> Iterator[dict[str, Any]]:
        rows, cols = tune["sg_tile_shape"]
        shapes = [(2 * rows, cols), (rows, 2 * cols), (max(1, rows // 2), cols), (rows, max(1, cols // 2))]
        yield from steps_from(tune, [{"sg_tile_shape": shape} for shape in shapes])
        yield from ({"periodic_sync_interval": interval} for interval in (0, 8, 32))
        yield {"local_kslicing_ratio": 2 * tune["local_kslicing_ratio"], "dispatch_policy": "kslicing"}

    def launch_shape(self, work: Workload, config: Config, machine: Machine) -> LaunchShape:
        rows, pitch = map(round_up, config.wg_tile_shape, config.sg_tile_shape)
        members = math.prod(config.team)
        return LaunchShape(members, (rows, pitch), machine.cores, work.granule, config.wg_tile_k, blocks=self.block_2d)

    def main_loop(
        self, work: Workload, config: Config, machine: Machine, arena: Arena, pieces: int, blocks: tuple[bool, bool]
    ) -> tuple[MainLoop, Workers]:
        loop = register_loop(work, config, self, self.unchecked(work, config, blocks))
        return loop, OneEach(pieces, loop.members * loop.slices)

    def alignment_of(self, view: View) -> int:
        if (layout := layout_of(view)) == STRIDED or not all(view.shape):
            return 0
        view, size = view if layout == ROW_MAJOR else view.mT, view.dtype.itemsize
        strides = (stride for stride, length in zip(view.strides[:-1], view.shape, strict=False) if length > 1)
        return math.gcd(_ALIGNMENT, view.misalignment, *(count * size for count in (view.shape[-1], *strides)))

    def unchecked(self, work: Workload, config: Config, blocks: tuple[bool, bool]) -> tuple[bool, bool]:
        """Whether A and B load faster where they are known to be inside."""
        return False, False

    def inner_configs(self, work: Workload, tune: dict[str, Any]) -> list[Config]:
        return self.register_configs(work, {"periodic_sync_interval": 0} | tune, Pace(1))

    def inner_loop(self, work: Workload, members: int | None, tune: dict[str, Any]) -> tuple[MainLoop, Shape]:
        configs = self.inner_configs(work, tune)
        if "wg_tile_shape" in tune:
            config = next((x for x in configs if _team_size(x) == members), None) or min(configs, key=_team_size)
            size = _team_size(config)
            if members is not None and (size > members or (size < members and config.periodic_sync_interval)):
                raise ValueError(
                    f"tune: its tiles need {size} sub-groups, not {members}; launch with sub_groups={size}"
                )
        else:
            config = _spread_over(configs[0], work, members)
        return replace(register_loop(work, config, self), staged=(None, None)), config.wg_tile_shape

    def sparse_config(self, work: Workload, machine: Machine) -> Config:
        room = self.register_bytes // (_SPARSE_SHARE * work.acc.itemsize)
        configs = self.register_configs(work, {"dispatch_policy": "default"}, machine.pace)
        return min(configs, key=lambda x: max(room, math.prod(x.sg_tile_shape)))

    def weight_format(self, dtype: DType, n: int) -> tuple[int, int]:
        return word_share(self, dtype), round_up(max(n, 1), 64)

    def panels(self, base: Any, width: int, rows: int, count: int, bytewise: bool) -> Paneled:
        return OnePanel(base, Size(width), Size(rows), 0)

    def peak(self, dtype: DType, machine: Machine) -> tuple[Launch, int]:
        return chain(self, dtype, rows=16, words=32 // max(4, dtype.itemsize), groups=machine.cores, reloads=False)

    def row_tiling(self, rows: int, cols: int, dtype: DType, is_turned: bool, held: int, cores: int) -> Any:
        choose = row_tiles.turned if is_turned else row_tiles.straight
        return choose(self, rows, cols, dtype, held, cores)

    def column_tiling(self, rows: int, cols: int, dtype: DType, is_turned: bool, cores: int) -> Any:
        return row_tiles.for_columns(self, rows, cols, dtype, is_turned, cores)

    def softmax_product_tile(self, m: int, n: int, k: int, dtype: DType, cores: int) -> tuple[int, int, int] | None:
        """A product with few tiles and a long K needs slices of it."""
        width = round_up(n, 64) if n <= 256 else 512 if n <= 512 else 256 if k > 2048 else 128
        height = 64 if width > 256 or cdiv(m, 128) * cdiv(n, width) < cores else 128
        is_busy = k <= 512 or cdiv(m, height) * cdiv(n, width) >= cores // (1 if n > width else 2)
        on_engine = self.xmx and dtype in dtypes.HALVES and k <= 1 << 14
        return (height, width, 64 if self.local_memory > 128 << 10 else 32) if on_engine and is_busy else None
