"""Attention for Flax models: a function for `attention_fn=`, and layers for nnx and linen."""

try:
    import flax as _flax  # noqa: F401
except ImportError as error:
    raise ImportError("jax_fa4.flax needs Flax: install it with `pip install flax`") from error

from jax_fa4.flax._function import dot_product_attention
from jax_fa4.flax._linen import LinenAttention
from jax_fa4.flax._nnx import Attention

__all__ = ["Attention", "LinenAttention", "dot_product_attention"]

# Pickled models record these by name, so they must get the public one.
Attention.__module__ = LinenAttention.__module__ = dot_product_attention.__module__ = __name__
