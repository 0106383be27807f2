"""Devices, arrays, the kernel cache and launches. Private."""
