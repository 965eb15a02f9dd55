"""Blackwell's forward kernel. Start at `kernel`."""
