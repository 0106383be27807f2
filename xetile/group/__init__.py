"""What a work-group does together: its tiles, pipelines that load them, and the GEMM's main loop."""

from xetile.compiler.group_tiles import GroupTile
from xetile.group.block import gemm
from xetile.group.layouts import Layout
from xetile.group.pipelines import along, down, pipeline
from xetile.group.tiles import fold, full, hold, indices, load, local_max, prefetch, schedule, zeros

__all__ = [
    "GroupTile",
    "Layout",
    "along",
    "down",
    "fold",
    "full",
    "gemm",
    "hold",
    "indices",
    "load",
    "local_max",
    "pipeline",
    "prefetch",
    "schedule",
    "zeros",
]
