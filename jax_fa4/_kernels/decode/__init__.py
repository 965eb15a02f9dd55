"""What the decode kernels of both architectures share: everything but the MMAs."""
