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
from xetile.core import Habits, Launch, LaunchShape, Machine, Size, Workload, round_up
from xetile.core.constants import Pace
from xetile.group.weights import Paneled, word_share
from xetile.group.work import Arena, MainLoop, Workers
from xetile.targets.chain import chain
from xetile.targets.gpu.loop import register_loop
from xetile.tile import Index, Shape
from xetile.tuning.config import Config, steps_from

_TEAM, _FUSED_SCRATCH = 8, 32 << 20  # sub-groups and bytes of a fused layer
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

    def each(self, loop: MainLoop, body: Callable[[Index, MainLoop], None]) -> None:
        body(tile.group_id(), loop)


def _team_size(config: Config) -> int:
    return math.prod(config.team)


class GpuBackend(LlvmBackend):
    habits = Habits(
        counter=dtypes.int32, band=8, groups_per_core=64, copy_block=1 << 10, box_block=1 << 9, reduced_block=1 << 14,
        gate_block=1, reduced_columns=64, least_side=32, fused_rows=64,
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

    def unchecked(self, work: Workload, config: Config, blocks: tuple[bool, bool]) -> tuple[bool, bool]:
        """Whether A and B load faster where they are known to be inside."""
        return False, False

    def inner_configs(self, work: Workload, tune: dict[str, Any]) -> list[Config]:
        return self.register_configs(work, {"periodic_sync_interval": 0} | tune, Pace(1))

    def inner_loop(self, work: Workload, members: int, tune: dict[str, Any]) -> tuple[MainLoop, Shape]:
        configs = self.inner_configs(work, tune)
        if "wg_tile_shape" in tune:
            config = next((x for x in configs if _team_size(x) == members), None) or min(configs, key=_team_size)
            if (size := _team_size(config)) > members or (size < members and config.periodic_sync_interval):
                raise ValueError(
                    f"tune: its tiles need {size} sub-groups, not {members}; launch with sub_groups={size}"
                )
            return register_loop(work, config, self), config.wg_tile_shape
        config = configs[0]
        height, width = config.sg_tile_shape

        def covered(down: int) -> tuple[int, int]:
            rows, cols = down * height, members // down * width
            return round_up(work.m, rows) * round_up(work.n, cols), rows + cols

        down = min((count for count in range(1, members + 1) if members % count == 0), key=covered)
        config = replace(config, wg_tile_shape=(down * height, members // down * width))
        return register_loop(work, config, self), config.wg_tile_shape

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

    def row_walk(self, cols: int, dtype: DType) -> tuple[Shape, int]:
        return (4, self.width * (2 if dtype.itemsize < 8 else 1)), 4

    def fused_team(self, rows: int, row_bytes: int, cores: int) -> tuple[int, int, int]:
        height = self.habits.fused_rows
        return max(1, min(4 * cores, _FUSED_SCRATCH // (height * max(row_bytes, 1)))), height, _TEAM
