"""An epilogue of one's own: a polynomial, by Horner's rule."""

import numpy as np
from operands import check, operand, size

import xetile as xt
from xetile import epilogue as ep

(a, x), (b, y) = operand(size(256), size(768)), operand(size(768), size(1024))
check(xt.gemm(a, b, epilogue=[ep.apply(lambda v: (v + 2) * v + 4)]), np.polyval([1, 2, 4], x @ y))
