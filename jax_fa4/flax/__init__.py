"""Attention for Flax models: a function for `attention_fn=`, and layers for nnx and linen."""

from typing import TYPE_CHECKING

from jax_fa4.flax._install import import_flax

import_flax("linen")

from jax_fa4.flax._function import dot_product_attention  # noqa: E402
from jax_fa4.flax._linen import LinenAttention  # noqa: E402

if TYPE_CHECKING:
    from jax_fa4.flax._nnx import Attention

__all__ = ["Attention", "LinenAttention", "dot_product_attention"]

# Pickled models record these by name, so they must get the public one.
LinenAttention.__module__ = dot_product_attention.__module__ = __name__


def __getattr__(name: str) -> object:
    """Imports nnx on first use: it breaks with a new JAX far more often than linen does."""
    if name != "Attention":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import_flax("nnx")
    from jax_fa4.flax._nnx import Attention

    return Attention
