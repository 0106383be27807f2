"""The whole GEMM, plain and with K sliced among work-groups and within them."""

from operands import check, operand, size

import xetile as xt

(a, x), (b, y) = operand(size(4096), size(4096)), operand(size(4096), size(4096))
check(xt.gemm(a, b), x @ y)
check(xt.gemm(a, b, tune={"dispatch_policy": "kslicing", "global_kslicing_ratio": 2, "local_kslicing_ratio": 2}), x @ y)
