"""Attention on sm_90: the choice of kernel, and one file for each."""
