"""Hopper's backward kernel. Start at `kernel`."""
