"""The same users' kernels in each language. A module is imported only when one of its kernels is timed."""
