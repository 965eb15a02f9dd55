"""The loop for what no pass does: float64, forward mode, second derivatives and the probabilities.

It takes a tile of queries with all the keys, and recomputes that for the gradient, so it never
holds all the scores. Its trip count is static and it keeps the batch an axis, so JAX can
differentiate it to any order and XLA can partition it, with no rule of ours.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_fa4._backends.xla.block import Block, BlockAttention, Indices, Softmax
from jax_fa4._core.operands import Operands, mapped_shape
from jax_fa4._core.problem import Problem, is_symbolic
from jax_fa4._plan.batch import Batch
from jax_fa4._plan.flatten import flatten

_TILE_ROWS = 128


class _Rows(NamedTuple):
    """What each query has of its own. Each array broadcasts to `[B, H, Sq, ...]`."""

    q: jax.Array
    start: jax.Array  # its keys, counted from the start of its batch row
    end: jax.Array
    indices: Indices | None  # of its score with the row's first key
    bias: jax.Array | None


def attend(
    problem: Problem, operands: Operands, bias: jax.Array | None = None
) -> tuple[jax.Array, jax.Array]:
    """`out` and `lse`, for any layout but pages.

    `bias` broadcasts to `[mapped elements, H, Sq, Sk]`, and is added after the problem's `Mods`.
    """
    mapped, value_dim = mapped_shape(operands), operands["v"].shape[-1]
    shape = (*mapped, *operands["q"].shape[-3:-1])
    if operands["q"].size == 0 or operands["k"].size == 0:
        out = jnp.zeros_like(operands["q"], shape=(*shape, value_dim))
        return out, jnp.full_like(out[..., 0], -jnp.inf, jnp.float32)
    batch = flatten(problem, operands)
    q, k, v = (_with_batch_axis(operands, name) for name in "qkv")
    query_rows, key_rows = (_row_numbers(x) for x in (q, k))
    real_queries, real_keys = batch.queries.is_real(query_rows), batch.keys.is_real(key_rows)
    # Padding may hold NaN, which a probability of 0 would not cancel.
    q = jnp.where(real_queries[..., None, None], q, 0).swapaxes(1, 2)
    k, v = (jnp.where(real_keys[..., None, None], x, 0).swapaxes(1, 2) for x in (k, v))

    sinks = _by_element(operands["sinks"], mapped) if "sinks" in operands else None
    tile = functools.partial(_attend_tile, BlockAttention(batch), k, v, sinks)
    rows = _Rows(q, *_geometry(batch, query_rows, key_rows.shape[1]), bias)
    out, lse = (x.swapaxes(1, 2) for x in _map_tiles(tile, rows))
    lse = jnp.where(real_queries[..., None], lse, -jnp.inf)
    return out.reshape(*shape, value_dim), lse.reshape(shape).astype(jnp.float32)


def _with_batch_axis(operands: Operands, name: str) -> jax.Array:
    """`[B, rows, heads, dim]`. K and V are widened here, so that the tiles sum wide gradients."""
    array = operands[name]
    if name != "q":
        array = array.astype(jnp.float64 if array.dtype == jnp.float64 else jnp.float32)
    if f"{name}_scale" in operands:
        array *= operands[f"{name}_scale"][..., None]
    array = _by_element(array, mapped_shape(operands))
    return jax.lax.collapse(array, 1, array.ndim - 2)  # a cache beside packed queries is packed too


def _by_element(array: jax.Array, mapped: tuple[int, ...]) -> jax.Array:
    rest = array.shape[len(mapped) :]
    return jnp.broadcast_to(array, (*mapped, *rest)).reshape(-1, *rest)


def _row_numbers(array: jax.Array) -> jax.Array:
    return jnp.arange(array.shape[0] * array.shape[1], dtype=jnp.int32).reshape(array.shape[:2])


def _geometry(
    batch: Batch, rows: jax.Array, keys_per_row: int
) -> tuple[jax.Array, jax.Array, Indices | None]:
    """`start`, `end` and `indices` of `_Rows`."""
    rows = rows[:, None, :, None]
    slot = batch.queries.slot_of(rows)
    start, end = batch.key_intervals(rows, slot)
    first_key, indices = batch.keys.offsets[slot] % keys_per_row, None
    if batch.mods is not None:
        heads = jnp.arange(batch.q.shape[1], dtype=jnp.int32)[:, None, None]
        indices = Indices(slot, heads[None], rows - batch.queries.offsets[slot], -first_key)
    return start + first_key, end + first_key, indices


def _map_tiles(function: Any, rows: _Rows) -> list[jax.Array]:
    """Applies `function` to tiles of axis 2.

    A tile is every n-th row, so that where the rows are sharded, each device has a part of it.
    """
    count = rows.q.shape[2]
    tiles = (count - 1) // _TILE_ROWS + 1
    if tiles == 1:
        return function(rows)
    height = _TILE_ROWS if is_symbolic(count) else -(-count // tiles)

    def split(x: jax.Array) -> jax.Array:
        if x.shape[2] == 1:
            return jnp.broadcast_to(x, (tiles, *x.shape))
        x = _resize_rows(x, height * tiles)
        return jnp.moveaxis(x.reshape(*x.shape[:2], height, tiles, x.shape[3]), 3, 0)

    def join(x: jax.Array) -> jax.Array:
        x = jnp.moveaxis(x, 0, 3)
        return _resize_rows(jax.lax.collapse(x, 2, 4), count)

    return [join(x) for x in jax.lax.map(jax.checkpoint(function), jax.tree.map(split, rows))]


def _resize_rows(x: jax.Array, count: int) -> jax.Array:
    """Pads or cuts axis 2. Unlike a slice, this needs no proof that a symbolic `count` fits."""
    edges = [(0, count - size if axis == 2 else 0, 0) for axis, size in enumerate(x.shape)]
    return jax.lax.pad(x, jnp.zeros((), x.dtype), edges)


def _attend_tile(
    attention: BlockAttention, k: jax.Array, v: jax.Array, sinks: jax.Array | None, rows: _Rows
) -> tuple[jax.Array, jax.Array]:
    def by_group(x: jax.Array) -> jax.Array:
        kv_heads = 1 if x.shape[1] == 1 else k.shape[1]
        return x.reshape(x.shape[0], kv_heads, x.shape[1] // kv_heads, *x.shape[2:])

    q, start, end, indices, bias = jax.tree.map(by_group, rows)
    keys = jnp.arange(k.shape[2], dtype=jnp.int32)
    indices = indices and indices._replace(key=indices.key + keys)
    block = attention.with_masks(Block(k, v, (start <= keys) & (keys < end), indices, bias))
    q, sinks = q.astype(k.dtype), None if sinks is None else sinks.reshape(*q.shape[:3], 1)
    out, lse = attention.forward(q, block, Softmax.before_any_key(q, v.shape[-1], sinks)).results()
    out = jnp.where(start < end, out, 0)  # keeps padding's cotangents out too
    return jax.lax.collapse(out.astype(rows.q.dtype), 1, 3), jax.lax.collapse(lse, 1, 3)
