"""The functions that can modify scores, each written once for every backend."""
