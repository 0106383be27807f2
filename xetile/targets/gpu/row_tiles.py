"""The tiles of the layers that work on rows, on a GPU."""

from xetile.base.dtypes import DType, accumulator
from xetile.core import Backend, cdiv, next_power_of_two
from xetile.kernels.rows import Tiling

_LANE_BYTES = 128  # of a layer's tiles as it sums them: enough loads on their way at once, and few enough registers
_TEAM, _SMALL_TEAM = 8, 4  # sub-groups that share a long row or column, and that have short ones
_AT_ONCE = 32  # sub-groups that keep a core's loads on their way
_RUN = 16  # bytes of a lane's widest access
_STRETCH = 256  # bytes of a row that are read together, where a tile has only a part of it


def _share(target: Backend, elements: int, dtype: DType, held: int, cores: int) -> int:
    """A sub-group's elements. A small job is spread thinly, since it takes as long as one sub-group does."""
    most = _LANE_BYTES // (accumulator(dtype).itemsize * min(held, 2))
    is_small = elements < cores * _TEAM * target.lanes * most
    return target.lanes * (min(most, 8) if is_small else most)


def _resident(sub_groups: int, held: int) -> int:
    return max(1, _AT_ONCE // cdiv(held, 2) // sub_groups)


def straight(target: Backend, rows: int, cols: int, dtype: DType, held: int, cores: int) -> Tiling:
    """Between one power of two and the next there is one more width, so few kernels serve all lengths."""
    full, own = (_share(target, elements, dtype, held, cores) for elements in (1 << 62, rows * cols))
    if cols % 4 and held <= 2:  # each element then has a load and a test of its own
        full, own = full // 2, min(own, full // 2)
    padded, team, most = (
        next_power_of_two(cols),
        min(_TEAM, target.max_sub_groups),
        target.max_sub_groups // cdiv(held, 2),
    )
    width = padded // 4 * 3 if padded >= 1024 and 4 * cols <= 3 * padded else max(padded, 8)
    if width > most * full:
        width = padded = team * full
    own = max(own, next_power_of_two(cdiv(width, most)))
    team = min(_SMALL_TEAM, team)
    height = max(1, team * own // max(padded, 8))
    sub_groups = height * cdiv(width, own) if width >= own else team
    resident = _resident(sub_groups, held)
    is_waves = cols <= width and cores * resident * height < rows  # each fetches for the one that will take its place
    return Tiling((height, width), sub_groups, ahead=cores * resident * is_waves, resident=resident)


def turned(target: Backend, rows: int, cols: int, dtype: DType, held: int, cores: int) -> Tiling:
    """A work-group has short rows whole, and a part of long ones."""
    own, team = _share(target, rows * cols, dtype, held, cores), min(_SMALL_TEAM, target.max_sub_groups)
    width, narrowest = max(8, next_power_of_two(cols)), min(next_power_of_two(rows), 32 // dtype.itemsize)
    if width * narrowest > 4 * team * own:
        width = team * own // min(next_power_of_two(rows), _STRETCH // dtype.itemsize)
    height = max(narrowest, min(team * own // width, target.lanes * _RUN // dtype.itemsize))
    sub_groups = min(target.max_sub_groups, cdiv(height * width, own))
    return Tiling((height, max(width, 2)), sub_groups, runs_down=True, resident=_resident(sub_groups, held))


def for_columns(target: Backend, rows: int, cols: int, dtype: DType, is_turned: bool, cores: int) -> Tiling:
    """With few rows, each sub-group has columns of its own. Otherwise they share a stretch."""
    own, team = _share(target, rows * cols, dtype, 1, cores), min(_TEAM, target.max_sub_groups)
    if is_turned:
        height = min(team * own, max(16, next_power_of_two(rows)))
        return Tiling((height, team * own // height), team, is_looped=True)
    across = target.lanes * _RUN // dtype.itemsize
    if rows <= 16 or (rows <= 512 and cols >= cores * team * across):
        team = min(_SMALL_TEAM, team)
        return Tiling((8, team * across), team, is_looped=True)
    width = min(next_power_of_two(cols), (_STRETCH if rows > 1024 else 64) // dtype.itemsize)
    return Tiling((team * own // width, width), team, is_looped=True)
