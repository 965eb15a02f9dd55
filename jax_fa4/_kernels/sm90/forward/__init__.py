"""Hopper's forward kernel. Start at `kernel`."""
