"""Work-group pieces over tiles. `gemm` is the main loop, for use in a kernel of one's own."""

from xetile.group.block import gemm

__all__ = ["gemm"]
