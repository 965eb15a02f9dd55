"""FlashAttention-4 for JAX."""

from jax_fa4._api import attention, check_metadata
from jax_fa4._merge import merge_attention
from jax_fa4._runtime import export_checks

__all__ = [
    "attention",
    "check_metadata",
    "export_checks",
    "merge_attention",
]
