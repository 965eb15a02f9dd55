"""Keeps the caller's strict promotion settings, which are meant for their code, out of ours."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import jax


@contextlib.contextmanager
def default_promotion() -> Iterator[None]:
    """NumPy's broadcasting and JAX's standard dtype promotion. It is also a decorator."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield
