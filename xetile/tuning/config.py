"""What the choice of a configuration sees, and what it gives."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

from xetile.hardware.dtypes import DType
from xetile.tuning.kslicing import cdiv
from xetile.tuning.swizzles import DefaultSwizzle, Swizzle

ROW_MAJOR, COL_MAJOR, STRIDED = "row_major", "col_major", "strided"
_OTHER_WAY = {ROW_MAJOR: COL_MAJOR, COL_MAJOR: ROW_MAJOR, STRIDED: STRIDED}


@dataclass(frozen=True)
class Workload:
    """A product's sizes, types and layouts."""

    batch: int
    m: int
    n: int
    k: int
    types: tuple[DType, DType]
    acc: DType
    layouts: tuple[str, str, str]  # of A, B and the result
    tf32: bool = False
    aligned: bool = True  # A and B can use the target's block messages
    fixed: bool = False  # A and B cannot change places
    granule: int = 1  # slices of K start at multiples of this
    n_granule: int = 1  # and so do blocks of N
    universal: bool = False  # so tiny that it takes the kernel for all types and layouts
    packed: bool = False  # B was laid out beforehand
    encoded: bool = False  # and is quantised
    fused: bool = False  # there is an epilogue beyond alpha
    mapped: bool = False  # an operand or the result is a view whose addresses take registers
    frugal: bool = False  # there is no scratch memory to be had

    def transposed(self) -> Self:
        a, b, c = (_OTHER_WAY[layout] for layout in self.layouts)
        return replace(self, m=self.n, n=self.m, types=self.types[::-1], layouts=(b, a, c))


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

    def blocks(self, work: Workload) -> tuple[int, int]:
        return cdiv(work.m, self.wg_tile_shape[0]), cdiv(work.n, self.wg_tile_shape[1])

    @property
    def team(self) -> tuple[int, int]:
        return cdiv(self.wg_tile_shape[0], self.sg_tile_shape[0]), cdiv(self.wg_tile_shape[1], self.sg_tile_shape[1])

    def tune(self) -> dict[str, Any]:
        """The keys as the caller sees the product."""
        keys = {key: value for key, value in vars(self).items() if key in KEYS}
        return turned(keys) if self.transposed else keys


KEYS = tuple(key for key in Config.__dataclass_fields__ if key not in ("loop", "transposed", "reason"))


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
