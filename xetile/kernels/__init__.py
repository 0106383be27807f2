"""The fast kernels that every target shares. They import only what a user's kernel can, which `make lint` checks."""
