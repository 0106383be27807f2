"""A batch of products in one launch."""

from operands import check, operand, size

import xetile as xt

(a, x), (b, y) = operand(size(256), size(512), 64), operand(size(256), 64, size(768))
check(xt.gemm(a, b), x @ y)
