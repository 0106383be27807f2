"""gemm and matmul: problems, kernels, plans and weights. Its public names are in `xetile`."""
