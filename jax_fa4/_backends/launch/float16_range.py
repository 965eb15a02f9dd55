"""Keeps dS within float16's range in the backward kernels, which round it to the inputs' dtype.

Under loss scaling dS exceeds 65,504 long before any gradient does, and over many keys it is
subnormal while dQ is not. So the kernels multiply it by a power of two, and divide dQ and dK by the
same. dQ sums over keys and dK over queries and heads, so one power serves a whole sequence and KV
head.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import lax

from jax_fa4._core.tiles import KeyTile, QueryTile
from jax_fa4._plan.batch import Batch
from jax_fa4._plan.tables import BackwardPlan, tiles_of

_LARGEST_EXPONENT = 15
_LARGEST_DERIVATIVE = 256  # of a score function, for which there is room
_SHIFT_LIMIT = 80  # keeps the power, and the scale over it, normal float32 numbers


def ds_scales(
    batch: Batch,
    v: jax.Array,
    plan: BackwardPlan,
    tile_keys: int,
    dout_squares: jax.Array,
    deltas: jax.Array,
) -> jax.Array:
    """float32 `[sequences, Hk]`: powers of two that take a bound on dS to just below 2^15.

    `dS = P (dO . V - delta)` and P is at most 1, so the longest rows of dO and V and the largest
    delta bound it. `dout_squares` and `deltas` are `[query tiles, H, tile rows]`, and 0 in padding.
    """
    queries, keys = tiles_of(plan.queries.table, QueryTile), tiles_of(plan.keys, KeyTile)
    key_sequences, count = batch.keys.slot_of(keys.row), batch.keys.count

    def by_sequence(sizes: jax.Array, sequences: jax.Array) -> jax.Array:
        # Sizes compare as their bits do, and a GPU has an atomic maximum for integers only.
        bits = sizes.reshape(len(sizes), v.shape[1], -1).max(axis=2).view(jnp.int32)
        largest = jnp.zeros((count, v.shape[1]), jnp.int32).at[sequences].max(bits)
        return largest.view(jnp.float32)

    within = jnp.arange(tile_keys, dtype=jnp.int32)
    v_squares = jnp.square(v.astype(jnp.float32)).sum(axis=2)
    v_squares = v_squares.at[keys.row[:, None] + within].get(mode="clip")
    v_squares = jnp.where((within < keys.rows[:, None])[..., None], v_squares, 0).max(axis=1)
    squares = by_sequence(dout_squares, queries.sequence) * by_sequence(v_squares, key_sequences)
    bound = jnp.sqrt(squares) + by_sequence(jnp.abs(deltas), queries.sequence)
    if batch.mods is not None:
        bound *= (1 if batch.mods.is_additive else _LARGEST_DERIVATIVE) / batch.mods.kept_share
    shift = jnp.clip(_LARGEST_EXPONENT - jnp.frexp(bound)[1], -_SHIFT_LIMIT, _SHIFT_LIMIT)
    return lax.bitcast_convert_type(shift + 127 << 23, jnp.float32)


def by_key_tile(scales: jax.Array, batch: Batch, plan: BackwardPlan) -> jax.Array:
    return scales.at[batch.keys.slot_of(tiles_of(plan.keys, KeyTile).row)].get(mode="clip")
