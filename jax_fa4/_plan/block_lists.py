"""Lists the blocks of keys that each query tile must visit, for a mask that is no interval."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_fa4._core.tiles import WORD_BLOCKS, BlockWord, QueryTile
from jax_fa4._plan.batch import Batch
from jax_fa4._plan.scans import highest_bit, lowest_bit, running_total
from jax_fa4._plan.sorting import Tiles, sort_blocks

_NEVER = 2**31 - 1


class BlockLists(NamedTuple):
    words: jax.Array  # int32 [tiles, heads or 1, words, 4]: each a `BlockWord`
    tiles: QueryTile  # narrowed to the listed blocks; each field broadcasts to [tiles, heads or 1]


def list_blocks(
    batch: Batch,
    tiles: QueryTile,
    tile_rows: int,
    keys: Tiles,
    first_key_tiles: jax.Array,
    heads_share: bool,
) -> BlockLists:
    """`first_key_tiles` is each slot's first row of `keys`. Heads that share visit their union."""
    assert batch.mods is not None and batch.mods.visible is not None
    words = -(-(batch.keys.size or len(batch.k)) // (keys.size * WORD_BLOCKS))
    block = jnp.arange(words * WORD_BLOCKS, dtype=jnp.int32)
    heads = batch.q.shape[1] if batch.mods.mask_varies_by_head else 1
    queries = Tiles(tiles.sequence, tiles.position, tiles.rows, tile_rows)
    key_tiles = first_key_tiles[tiles.sequence][:, None] + block
    bounds = sort_blocks(batch.mods.visible, batch.mod_arrays, heads, queries, keys, key_tiles)
    is_full, is_seen = (jnp.broadcast_to(x, (len(tiles.row), heads, len(block))) for x in bounds)
    if heads_share:
        is_full, is_seen = is_full.all(axis=1, keepdims=True), is_seen.any(axis=1, keepdims=True)

    tiles = QueryTile(*(field[:, None] for field in tiles))
    overlaps = QueryTile(*(field[..., None] for field in tiles)).overlaps(
        block * keys.size, keys.size
    )
    seen, partial = _as_words(is_seen & overlaps), _as_words(~is_full)
    counts = lax.population_count(seen).astype(jnp.int32)
    record = BlockWord(
        seen.view(jnp.int32), partial.view(jnp.int32), running_total(counts) - counts, counts
    )

    origins = block[::WORD_BLOCKS]
    first = jnp.where(seen != 0, origins + lowest_bit(seen), _NEVER // keys.size).min(axis=2)
    last = jnp.where(seen != 0, origins + highest_bit(seen), -1).max(axis=2)
    end = jnp.minimum(tiles.end, (last + 1) * keys.size)
    narrowed = tiles._replace(
        start=jnp.where(end > 0, first * keys.size, 0),
        end=end,
        full_end=jnp.minimum(tiles.full_end, end),
        listed_blocks=counts.sum(axis=2),
    )
    return BlockLists(jnp.stack(record, axis=-1), narrowed)


def visits(
    words: jax.Array, candidates: jax.Array, is_own: jax.Array, block: jax.Array
) -> jax.Array:
    """By key tile, candidate and head, whether that query tile lists the key tile.

    `block` is each key tile's number in its slot. `candidates` are rows of the query table, which
    broadcast to `[key tiles, n]`, and `is_own` marks those of the key tile's slot.
    """
    words = words[..., BlockWord._fields.index("seen")]
    seen = words.at[candidates, :, block[:, None] // WORD_BLOCKS].get(mode="clip")
    return (seen >> (block % WORD_BLOCKS)[:, None, None] & 1 != 0) & is_own[..., None]


def _as_words(flags: jax.Array) -> jax.Array:
    places = jnp.uint32(1) << jnp.arange(WORD_BLOCKS, dtype=jnp.uint32)
    by_word = flags.reshape(*flags.shape[:-1], -1, WORD_BLOCKS)
    return jnp.where(by_word, places, 0).sum(axis=-1, dtype=jnp.uint32)
