"""Imports a part of Flax, or says what to install."""

from __future__ import annotations

import importlib
import importlib.metadata
import importlib.util

import jax

_INSTALL = '`pip install ".[flax]"` in a clone of jax_fa4'


def import_flax(part: str) -> None:
    """Flax uses JAX's private modules but sets no upper bound on JAX, so pip lets them misfit."""
    if importlib.util.find_spec("flax") is None:
        raise ImportError(f"jax_fa4.flax needs Flax: run {_INSTALL}")
    try:
        importlib.import_module(f"flax.{part}")
    except (ImportError, AttributeError, TypeError) as error:
        raise ImportError(
            f"flax.{part} of Flax {importlib.metadata.version('flax')} does not load with JAX "
            f"{jax.__version__} ({error}). For a pair that fits, run {_INSTALL}, or "
            f'`pip install --upgrade flax "jax<{jax.__version__}"`'
        ) from error
