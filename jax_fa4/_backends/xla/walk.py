"""The loops of the `xla` backend's passes.

They walk tiles of one sequence's queries, all heads at once, and within a tile only the blocks of
keys that some row sees. Trip counts are run-time values, so masked blocks cost nothing. On an
accelerator a dense batch's sequences go in lockstep, over the blocks that any of them sees.

Tiles and blocks are slices of the flat arrays, and may cover rows of a neighbouring sequence or of
padding. Those rows are zeroed when read and left alone when written, so no NaN crosses over.

For equal bits in any batch, tiles and blocks have one size whatever the arrays', and blocks count
from a sequence's first key. A block that a row does not see leaves that row exactly as it was.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap

from jax_fa4._backends.xla.block import Block, BlockAttention, Indices
from jax_fa4._plan.batch import Batch, Slots
from jax_fa4._plan.pool_view import take_keys
from jax_fa4._plan.scans import count_up_to

State = TypeVar("State")

INVARIANT_ROWS = 32  # in a tile: a decode step computes them all, and a prompt reads K for each


class Style(NamedTuple):
    block: int  # the rows in a tile, and the keys in a block
    lockstep: bool  # whether all the sequences of a dense batch go through the loops together
    converts_whole_arrays: bool  # whether XLA does that to slice bfloat16 or fp8
    scatters_in_any_order: bool


class Span(NamedTuple):
    """Consecutive rows of a flat array, not all of which are wanted."""

    first: jax.Array
    wanted: jax.Array  # bool [rows]

    def read(self, array: jax.Array) -> jax.Array:
        return self.keep_wanted(self._slice(array).astype(jnp.float32))

    def add_to(self, array: jax.Array, rows: jax.Array) -> jax.Array:
        return self.write(array, self._slice(array) + rows)

    def write(self, array: jax.Array, rows: jax.Array) -> jax.Array:
        rows = self.keep_wanted(rows, self._slice(array))
        return lax.dynamic_update_slice_in_dim(array, rows, self.first, 0)

    def keep_wanted(self, rows: jax.Array, otherwise: jax.Array | float = 0.0) -> jax.Array:
        return jnp.where(jnp.expand_dims(self.wanted, range(1, rows.ndim)), rows, otherwise)

    def _slice(self, array: jax.Array) -> jax.Array:
        return lax.dynamic_slice_in_dim(array, self.first, self.wanted.shape[0])


class Tile(NamedTuple):
    sequence: jax.Array
    span: Span
    key_start: jax.Array  # [rows]
    key_end: jax.Array


@dataclasses.dataclass(frozen=True)
class Walk:
    batch: Batch  # in lockstep it is one sequence, under `vmap`
    style: Style
    first_slot: jax.Array | int = 0  # in lockstep, that sequence's

    def over_tiles(self, body: Callable[[Tile, State], State], state: State) -> State:
        batch, queries = self.batch, self.batch.queries
        height = (
            INVARIANT_ROWS if batch.is_invariant else self._block_size(queries, batch.q.shape[0])
        )
        tile_counts = _greatest((queries.used + height - 1) // height)
        tile_ends = jnp.cumsum(tile_counts)

        def iteration(index: jax.Array, state: State) -> State:
            sequence = count_up_to(tile_ends, index)
            position = (index - tile_ends[sequence] + tile_counts[sequence]) * height
            span = _span(queries, sequence, position, height, batch.q.shape[0])
            start, end = batch.key_intervals(span.first + _iota(height), sequence)
            return body(Tile(sequence, span, start * span.wanted, end * span.wanted), state)

        return lax.fori_loop(jnp.int32(0), tile_ends[-1].astype(jnp.int32), iteration, state)

    def over_blocks(
        self, tile: Tile, body: Callable[[Span, Block, State], State], state: State
    ) -> State:
        """`body` gets each block's rows of k, unless the cache is paged, and the block."""
        width = self._block_size(self.batch.keys, self.batch.k.shape[0])
        end = _greatest(tile.key_end.max())
        start = _least(jnp.where(tile.key_end > 0, tile.key_start, end).min())
        if self.batch.is_invariant:
            width = self.style.block
            start = start // width * width

        def iteration(index: jax.Array, state: State) -> State:
            span, block = self._block(tile, start + index * width, width)
            block = BlockAttention(self.batch).with_masks(block)
            if not self.batch.lists_blocks:
                return body(span, block, state)
            is_seen = _greatest(block.visible.any())
            return lax.cond(is_seen, lambda x: body(span, block, x), lambda x: x, state)

        return lax.fori_loop(jnp.int32(0), (end - start + width - 1) // width, iteration, state)

    def read_tile(self, tile: Tile, array: jax.Array) -> jax.Array:
        """The tile's rows of `[Tq, H, ...]`, as `[Hk, group, rows, ...]`."""
        rows = jnp.moveaxis(tile.span.read(array), 0, 1)
        return rows.reshape(-1, self.batch.group, *rows.shape[1:])

    def write_tile(self, tile: Tile, array: jax.Array, rows: jax.Array) -> jax.Array:
        return tile.span.write(array, jnp.moveaxis(lax.collapse(rows, 0, 2), 0, 1))

    def _block_size(self, slots: Slots, rows: int) -> int:
        return jax.core.min_dim(self.style.block, jax.core.min_dim(slots.size or rows, rows))

    def _block(self, tile: Tile, position: jax.Array, width: int) -> tuple[Span, Block]:
        batch = self.batch
        cache = (batch.k,) if batch.shares_value else (batch.k, batch.v)
        if self.style.converts_whole_arrays:
            # Tied to the position, the conversion stays in the loop and shrinks to one block.
            cache, position = lax.optimization_barrier((cache, position))
        if batch.page_table is None and not batch.is_invariant:
            span = _span(batch.keys, tile.sequence, position, width, batch.k.shape[0])
            rows = span.first + _iota(width)
            positions = rows - batch.keys.offsets[tile.sequence]
            blocks = [span.read(x) for x in cache]
        else:
            positions = position + _iota(width)
            rows, exists = self._rows(tile.sequence, positions)
            span = Span(position, exists)
            blocks = [span.keep_wanted(take_keys(x, rows).astype(jnp.float32)) for x in cache]
        k, v = blocks[0], blocks[-1][..., : batch.v.shape[2]]
        k, v = self._scaled(k, "k_scale", rows, span), self._scaled(v, "v_scale", rows, span)
        visible = (tile.key_start[:, None] <= positions) & (positions < tile.key_end[:, None])
        indices = self._indices(tile, positions)
        return span, Block(k.swapaxes(0, 1), v.swapaxes(0, 1), visible & span.wanted, indices)

    def _rows(self, sequence: jax.Array, keys: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The rows of k that hold these keys of a sequence, and which of the keys exist."""
        batch = self.batch
        exists = keys < batch.keys.used[sequence]
        if batch.page_table is None or batch.freed_pages is None or batch.page_size is None:
            return batch.keys.offsets[sequence] + keys, exists
        tables = batch.page_table, batch.freed_pages
        pages, is_freed = (_take(x[sequence], keys // batch.page_size) for x in tables)
        return pages * batch.page_size + keys % batch.page_size, exists & ~is_freed

    def _indices(self, tile: Tile, keys: jax.Array) -> Indices | None:
        batch = self.batch
        if batch.mods is None:
            return None
        heads = _iota(batch.q.shape[1]).reshape(-1, batch.group, 1, 1)
        rows = tile.span.first + _iota(tile.span.wanted.shape[0])[:, None]
        positions = rows - batch.queries.offsets[tile.sequence]
        return Indices(self.first_slot + tile.sequence, heads, positions, keys)

    def _scaled(self, stored: jax.Array, name: str, rows: jax.Array, span: Span) -> jax.Array:
        if (scale := self.batch.operands.get(name)) is None:
            return stored
        factors = take_keys(scale, rows // (self.batch.k.shape[0] // scale.shape[0]))
        return stored * span.keep_wanted(factors)[..., None]


def _in_lockstep(reduce: Callable[..., jax.Array]) -> Callable[[jax.Array], jax.Array]:
    """For a loop's bound, which mapped sequences must share. `pmax` takes no symbolic batch."""
    share = custom_vmap(lambda bound: bound)
    share.def_vmap(lambda size, mapped, bound: (reduce(bound, 0) if mapped[0] else bound, False))
    return share


# The least is not `-_greatest(-x)`, which XLA 0.11.2 gets wrong on a GPU.
_greatest, _least = _in_lockstep(jnp.max), _in_lockstep(jnp.min)


def _span(slots: Slots, sequence: jax.Array, position: jax.Array, size: int, total: int) -> Span:
    """`size` rows of a sequence from `position` on, moved back if they would leave the array."""
    slot_start = slots.offsets[sequence]
    first = jnp.minimum(slot_start + position, total - size)
    positions = first - slot_start + _iota(size)
    return Span(first, (position <= positions) & (positions < slots.used[sequence]))


def _iota(size: int) -> jax.Array:
    return jnp.arange(size, dtype=jnp.int32)


def _take(array: jax.Array, rows: jax.Array) -> jax.Array:
    return jnp.take(array, rows, axis=0, mode="clip")
