"""FlashAttention-4 for JAX."""

import sys as _sys

from jax_fa4._api import attention, check_metadata
from jax_fa4._api.block_mask import BlockMask, block_mask
from jax_fa4._api.dot_product import dot_product_attention
from jax_fa4._api.merge import merge_attention
from jax_fa4._api.mods import dropout_mask
from jax_fa4._backends.choice import default_backend
from jax_fa4._kv_cache.paged import PagedKVCache
from jax_fa4._kv_cache.quantize import quantize_kv
from jax_fa4._runtime import export_checks

__all__ = [
    "BlockMask",
    "PagedKVCache",
    "attention",
    "block_mask",
    "check_metadata",
    "default_backend",
    "dot_product_attention",
    "dropout_mask",
    "export_checks",
    "merge_attention",
    "quantize_kv",
]

# A pickle records a function by its module, as in a config that holds one. New pickles get the
# public name, and the modules that earlier ones name stand for this one.
for _name in __all__:
    globals()[_name].__module__ = __name__
for _name in ("_merge", "_quantize", "_dense.dot_product"):
    _sys.modules[f"{__name__}.{_name}"] = _sys.modules[__name__]


def __getattr__(name: str) -> object:
    """Imports `jax_fa4.flax` on first use, since Flax is optional."""
    if name != "flax":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import importlib

    return importlib.import_module("jax_fa4.flax")
