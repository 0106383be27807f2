"""relu and then a float32 bias, in the same launch."""

import numpy as np
from operands import check, operand, size

import xetile as xt
from xetile import epilogue as ep

(a, x), (b, y) = operand(size(4096), size(4096)), operand(size(4096), size(4096))
bias, z = operand(size(4096), dtype="float32")
check(xt.gemm(a, b, epilogue=[ep.relu(), ep.bias(bias)]), np.maximum(x @ y, 0) + z)
