"""relu(A @ W) @ V in one launch."""

import numpy as np
from operands import check, operand, size

import xetile as xt

(a, x), (w, y), (v, z) = operand(size(8192), 256), operand(256, 256), operand(256, 256)
check(xt.nn.mlp(a, w, v), np.maximum(x @ y, 0) @ z)
