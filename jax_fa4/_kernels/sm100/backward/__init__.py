"""Blackwell's backward kernel. Start at `kernel`."""
