"""Where a block of keys or values lies in global memory: contiguous, or scattered over pages."""

from __future__ import annotations

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute

from jax_fa4._core.tiles import KeyBlocks, QueryTile
from jax_fa4._kernels.hardware import ptx, tma
from jax_fa4._kernels.hardware.barriers import Barrier
from jax_fa4._kernels.hardware.ptx import Value
from jax_fa4._kernels.hardware.shared_memory import SharedTile

_LEAST_UNROLLED_ROWS = 16


@dataclass(frozen=True)
class KeyRows:
    """Maps a query tile's keys to rows of k and v.

    A paged block is copied in TMA boxes that never straddle a page: `box_rows` divides the page
    size, the block, and the tile's `start`. Otherwise the box is the whole block. A freed page has
    negative rows, for which TMA fills in zeros.
    """

    box_rows: int
    page_table: cute.Tensor | None
    page_size: Value
    is_wide: bool = False  # the copies of a box's panels are too many to unroll

    def row_of(self, queries: QueryTile, key: Value) -> Value:
        """A key at or past `queries.end` gets a row that must not be read."""
        if self.page_table is None:
            return queries.key_row + key
        page = ptx.clamp(key // self.page_size, 0, self.page_table.shape[1] - 1)
        return self.page_table[queries.sequence, page] * self.page_size + key % self.page_size

    def holds(self, is_loaded: Value, row: Value) -> Value:
        """Whether a key has scales. Those of any other row may be NaN."""
        return is_loaded if self.page_table is None else is_loaded & (row >= 0)

    @property
    def has_small_boxes(self) -> bool:
        """A block then has too many for `box_starts` and `copy`, and takes `copy_by_lanes`."""
        return self.box_rows < _LEAST_UNROLLED_ROWS

    @cute.jit
    def copy_by_lanes(
        self,
        array: tma.Rows,
        block: SharedTile,
        blocks: KeyBlocks,
        first_key: Value,
        head: Value,
        full: Barrier,
    ) -> None:
        """Loads a block, as `copy`. Each lane looks up a box of its own, and copies it."""
        cute.arch.sync_warp()
        for start in cutlass.range(0, block.rows, 32 * self.box_rows, unroll=1):
            first = start + ptx.lane() * self.box_rows
            if first < block.rows:
                key, box = first_key + first, block.row_slice(first, self.box_rows)
                row = self.row_of(blocks.queries, key)
                keys = blocks.keys_to_load(key)
                array.load_in_a_loop(box, row, keys, head, full, by_every_lane=True)
        cute.arch.sync_warp()

    def box_starts(self, queries: QueryTile, first_key: Value, keys: int) -> list[Value]:
        """The first row of each box of a block of `keys` keys."""
        if self.has_small_boxes:
            return []
        if self.page_table is None:
            return [self.row_of(queries, first_key)]
        by_lane = self.row_of(queries, first_key + ptx.lane() * self.box_rows)
        return [cute.arch.shuffle_sync(by_lane, box) for box in range(keys // self.box_rows)]

    def copy(
        self,
        array: tma.Rows,
        block: SharedTile,
        box_starts: list[Value],
        keys: Value,
        head: Value,
        full: Barrier,
    ) -> None:
        """Loads the block's first `keys` keys. The others read as zeros."""
        load = array.load_in_a_loop if self.is_wide else array.load
        for box, row in enumerate(box_starts):
            first = box * self.box_rows
            load(block.row_slice(first, self.box_rows), row, keys - first, head, full)
