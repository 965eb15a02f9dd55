"""Cuts a shard's columns from the arrays that have one for every key: a bias and dense masks."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from jax_fa4._core.operands import OVER_SCORES, WORD_BITS, Operands
from jax_fa4._plan.token_shard import Shard


def take(operands: Operands, shard: Shard) -> Operands:
    """Those that do not broadcast along the keys. Masks stay packed into words."""
    keys = jnp.clip(shard.tokens, 0, shard.total - 1)
    return {
        name: _take_bits(x, keys) if x.dtype == jnp.uint32 else jnp.take(x, keys, -1, mode="clip")
        for name, x in operands.items()
        if name in OVER_SCORES and (x.dtype == jnp.uint32 or x.shape[-1] > 1)
    }


def put_back(results: Operands, operands: Operands, shard: Shard) -> Operands:
    """The bias's gradient, with zeros in the other shards' columns."""
    if "dbias" not in results or operands["bias"].shape[-1] == 1:
        return {}
    distance = jnp.arange(shard.total, dtype=jnp.int32) - shard.first
    column, between = jnp.divmod(distance, shard.stride)
    is_own = (between == 0) & (column >= 0) & (column < shard.size)
    return {"dbias": jnp.where(is_own, jnp.take(results["dbias"], column, -1, mode="clip"), 0)}


def _take_bits(words: jax.Array, keys: jax.Array) -> jax.Array:
    keys = jnp.pad(keys, (0, -keys.size % WORD_BITS), mode="edge").reshape(-1, WORD_BITS)
    word, bit = jnp.divmod(keys.astype(jnp.uint32), WORD_BITS)
    bits = jnp.take(words, word, -1, mode="clip") >> bit & 1
    return jnp.sum(bits << jnp.arange(WORD_BITS, dtype=jnp.uint32), axis=-1, dtype=jnp.uint32)
