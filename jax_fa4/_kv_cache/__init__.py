"""Caches of keys and values: paged, quantised, and saved to a file."""
