"""A wide product, whose work-groups go in snake order so that they share more of the cache."""

from operands import check, operand, size

import xetile as xt
from xetile.tuning import SnakeSwizzle

(a, x), (b, y) = operand(size(4096), size(4096)), operand(size(4096), size(51200))
check(xt.gemm(a, b, tune={"group_swizzle_policy": SnakeSwizzle(8)}), x @ y)
