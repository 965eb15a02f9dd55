"""Bounds the speed of the Blackwell kernels, and of flash-attn-4's, from their machine code."""
