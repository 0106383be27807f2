"""Stream-K, which gives every core the same share of the steps of K: plain, and with an epilogue."""

import numpy as np
from operands import check, operand, size

import xetile as xt
from xetile import epilogue as ep

(a, x), (b, y) = operand(size(3072), size(4096)), operand(size(4096), size(3072))
(bias, z), tune = operand(size(3072), dtype="float32"), {"dispatch_policy": "stream_k"}
check(xt.gemm(a, b, tune=tune), x @ y)
check(xt.gemm(a, b, epilogue=[ep.relu(), ep.bias(bias)], tune=tune), np.maximum(x @ y, 0) + z)
