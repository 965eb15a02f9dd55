"""Keeps dS within float16's range in the backward kernels, which round it to the inputs' dtype.

Under loss scaling dS exceeds 65,504 long before any gradient does, and over many keys it is
subnormal while dQ is not. So the kernels multiply it by a power of two, and divide dQ and dK by the
same. dQ sums over keys and dK over queries and heads, so one power serves a whole sequence and KV
head.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp

from jax_fa4._backends.batch import Batch, Slots

_LARGEST_EXPONENT = 15
_SHIFT_LIMIT = 80  # keeps the power, and the scale over it, normal float32 numbers


def ds_scales(batch: Batch, v: jax.Array, dout: jax.Array, dlse: jax.Array | None) -> jax.Array:
    """float32 `[sequences, Hk]`: powers of two that take a bound on dS to just below 2^15.

    `dS = P (dO . (V - O) + dlse)`, and O is a mean of V in which that key has the weight P. So no
    entry exceeds `|dO| |V| / 2 + |dlse|`, with the longest rows of dO and V.
    """
    kv_heads = v.shape[1]
    bound = _largest(_norms(dout), batch.queries, kv_heads)
    bound *= _largest(_norms(v), batch.keys, kv_heads)
    if dlse is not None:
        bound += _largest(jnp.abs(dlse), batch.queries, kv_heads)
    shift = jnp.clip(_LARGEST_EXPONENT - jnp.frexp(bound)[1], -_SHIFT_LIMIT, _SHIFT_LIMIT)
    return jax.lax.bitcast_convert_type(shift + 127 << 23, jnp.float32)


def _norms(rows: jax.Array) -> jax.Array:
    return jnp.linalg.norm(rows.astype(jnp.float32), axis=-1)


def _largest(sizes: jax.Array, slots: Slots, kv_heads: int) -> jax.Array:
    """Of `[rows, heads]`, for each sequence's real rows and each KV head's heads."""
    rows = jnp.arange(len(sizes), dtype=jnp.int32)
    slot = slots.slot_of(rows)
    is_real = rows - slots.offsets[slot] < slots.used[slot]
    sizes = jnp.where(is_real[:, None], sizes.reshape(len(sizes), kv_heads, -1).max(axis=2), 0)
    if slots.size is not None:
        return sizes.reshape(slots.count, slots.size, kv_heads).max(axis=1)
    zeros = jnp.zeros((slots.count, kv_heads), jnp.float32)
    return zeros.at[slot].max(sizes, indices_are_sorted=True)
