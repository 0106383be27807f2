"""A product with a column-major B, and the softmax of each of its rows."""

from operands import check, operand, size, softmax

import xetile as xt

(a, x), (b, y) = operand(size(256), size(512), 64), operand(size(256), size(512), 64)
check(xt.nn.gemm_softmax(a, b.mT), softmax(x @ y.mT))
