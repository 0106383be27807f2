"""A configuration: the tune keys that shape one kernel."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from xetile.core import Workload, cdiv
from xetile.tuning.swizzles import DefaultSwizzle, SnakeSwizzle, Swizzle


@dataclass(frozen=True)
class Config:
    """The tune keys that shape a kernel. Where `transposed`, they describe the product of B's transpose and A's."""

    loop: str
    transposed: bool
    wg_tile_shape: tuple[int, int]
    wg_tile_k: int
    sg_tile_shape: tuple[int, int]
    mma_engine: str
    prefetch_distance: int
    periodic_sync_interval: int = 0
    dispatch_policy: str = "default"
    global_kslicing_ratio: int = 1
    local_kslicing_ratio: int = 1
    group_swizzle_policy: Swizzle = field(default_factory=DefaultSwizzle)
    reason: str = ""
    seconds: float = field(default=0.0, compare=False)  # the cost model's guess

    def but(self, **changes: Any) -> "Config":
        """As `dataclasses.replace`, which would take half of a cost model's time."""
        twin = object.__new__(Config)
        object.__setattr__(twin, "__dict__", vars(self) | changes)
        return twin

    def blocks(self, work: Workload) -> tuple[int, int]:
        """At most: each group of rows may end in a part of a block."""
        (height, width), slope = self.wg_tile_shape, work.triangle
        rows, cols = min(work.m, cdiv(work.m, height) + work.groups), cdiv(work.n, width)
        if not slope or rows == 1:
            return rows, cols
        # Each row of a triangle's blocks is joined to its opposite. The lengths of such pairs repeat.
        tops = range(min(rows // 2, width // math.gcd(height * slope, width)))
        longest = max(cdiv((i + 1) * height * slope, width) + cdiv((rows - i) * height * slope, width) for i in tops)
        return cdiv(rows, 2), min(longest, 2 * cols)

    @property
    def team(self) -> tuple[int, int]:
        return cdiv(self.wg_tile_shape[0], self.sg_tile_shape[0]), cdiv(self.wg_tile_shape[1], self.sg_tile_shape[1])

    def tune(self) -> dict[str, Any]:
        """The keys as the caller sees the product."""
        keys = {key: value for key, value in vars(self).items() if key in KEYS}
        return turned(keys) if self.transposed else keys


KEYS = tuple(key for key in Config.__dataclass_fields__ if key not in ("loop", "transposed", "reason", "seconds"))


def turned(tune: dict[str, Any]) -> dict[str, Any]:
    return {key: value[::-1] if key.endswith("_tile_shape") else value for key, value in tune.items()}


def splits(tune: dict[str, Any], ratios: list[int]) -> list[dict[str, Any]]:
    """The ways of dispatching that `tune` leaves open, the plainest first."""
    policy, local = tune.get("dispatch_policy"), tune.get("local_kslicing_ratio", 1)
    ratios = [tune["global_kslicing_ratio"]] if "global_kslicing_ratio" in tune else ratios
    sliced = [
        {"global_kslicing_ratio": ratio, "dispatch_policy": policy or ("kslicing" if ratio * local > 1 else "default")}
        for ratio in (ratios if policy in (None, "kslicing") else [1])
    ]
    plain = (
        local == 1 and ratios[0] == 1 and isinstance(tune.get("group_swizzle_policy", DefaultSwizzle()), DefaultSwizzle)
    )
    return sliced + [{"dispatch_policy": "stream_k"}] * (policy is None and plain)


def steps_from(tune: dict[str, Any], tiles: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Single changes for the autotuner to try: of the depth, of the `tiles`, of the prefetches and of the swizzle."""
    depth, ahead = tune["wg_tile_k"], tune["prefetch_distance"]
    yield from ({"wg_tile_k": size} for size in (2 * depth, -(-depth // 128) * 64 if depth > 64 else depth // 2))
    yield from tiles
    yield from ({"prefetch_distance": distance} for distance in (ahead // 2, max(1, 2 * ahead)))
    snakes = isinstance(tune["group_swizzle_policy"], SnakeSwizzle)
    yield {"group_swizzle_policy": DefaultSwizzle() if snakes else SnakeSwizzle()}
