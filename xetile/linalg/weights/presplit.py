"""The bfloat16 parts that a packed float32 matrix keeps, so that a split product need split only its A."""

from dataclasses import replace
from functools import partial
from typing import Any

from xetile.base import dtypes
from xetile.core import Buffer, Device, Launch
from xetile.group.flags import set_flag
from xetile.group.operands import Loader
from xetile.linalg import engine_trial
from xetile.linalg.planning.splitting import choice
from xetile.linalg.planning.splitting.parts import splitting_launch
from xetile.linalg.problem import NATIVE, SPLIT
from xetile.linalg.weights.formats import ODD, Format


def laid_out(layout: Format, device: Device, precision: object) -> Format:
    """With parts, if they are asked for or could serve."""
    if precision not in (None, NATIVE, SPLIT):
        raise ValueError(f"precision is {precision!r}; use 'split', 'native' or None")
    can_split = layout.dtype == dtypes.float32 and not (layout.bits or layout.batch) and all(layout.shape)
    if precision == SPLIT and not can_split:
        raise ValueError(
            f"precision is 'split', which takes one float32 matrix that is not empty, and w is {layout.dtype} of shape "
            f"{layout.shape}; leave it out"
        )
    if precision is None and can_split and min(layout.shape) >= choice.SHORTEST:
        trial = partial(engine_trial.objection, device)
        return replace(layout, is_split=not choice.doubt(layout.dtype, device.machine, trial))
    return replace(layout, is_split=precision == SPLIT)


def launch_of(source: Loader, layout: Format, name: str) -> Launch:
    """From a loader of the matrix with zeros around it."""
    flag: Any = Buffer(name + ODD, dtypes.int32)
    launch = splitting_launch(source, layout.parts_of(layout.view(name)), 3, 0, flag, layout.target)
    return replace(launch, before=(Launch(set_flag, (flag,), layout.target, 1),))
