"""softmax(0.125 * Q @ K.mT + mask) @ V, with no matrix of scores in memory."""

from operands import check, operand, size, softmax

import xetile as xt

(q, x), (k, y), (v, z) = (operand(size(16), 16, size(512), 64, scale=4) for _ in range(3))
mask, added = operand(size(16), 1, size(512), size(512), scale=4)
check(xt.nn.attention(q, k, v, mask, scale=0.125), softmax(0.125 * x @ y.mT + added) @ z)
