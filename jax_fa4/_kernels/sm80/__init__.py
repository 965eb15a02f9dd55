"""Kernels on `mma.sync` and `cp.async`, which every GPU from compute capability 8.0 has."""
