"""A kernel of one's own around the main loop."""

from operands import check, empty, operand, size

from xetile import group, tile

BLOCK = 256


@tile.kernel(sub_groups=32)
def basic_gemm(a, b, c):
    group.gemm(a, b, c, tile.group_id(0) * BLOCK, tile.group_id(1) * BLOCK, (BLOCK, BLOCK))


(a, x), (b, y), c = operand(size(4096), size(4096)), operand(size(4096), size(4096)), empty(size(4096), size(4096))
basic_gemm[tile.cdiv(c.shape[0], BLOCK), tile.cdiv(c.shape[1], BLOCK)](a, b, c)
check(c, x @ y)
