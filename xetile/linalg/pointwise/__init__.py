"""Work that uses each element once: element-wise operations and reductions, for products and for tensor plans."""
