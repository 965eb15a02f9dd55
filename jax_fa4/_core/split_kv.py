"""Split-KV: how the keys of a decode step are divided among CTAs.

The key blocks of all query tiles are concatenated, and cut into splits of equal cost. A CTA takes
one split for one KV head, so every CTA reads as many bytes, however uneven the sequences are. A
split can thus span several tiles. It gives one partial result for each, and the combine kernel
merges the partials of a tile that is in several.

    key blocks  |..tile 0      |..tile 1   |..tile 2                       |
    splits      |0            |1            |2            |3            |4

Cost is counted in blocks. A position in this picture is the cost of everything to its left.

For equal bits in any batch, a sequence's keys are also cut into segments of one length, counted
from its first key. Splits then end where segments do, and each segment of a tile that an earlier
split has begun is a partial of its own.

Nothing here imports the DSL: the same functions run on registers, JAX arrays and Python integers.
"""

from __future__ import annotations

from dataclasses import dataclass

from jax_fa4._core.tiles import Int, QueryTile

# Starting and finishing a partial takes about as long as this many blocks. Each tile is charged
# them ahead of its first block (the dots above), so that a CTA with many short tiles is not late.
TILE_OVERHEAD = 2

# The scratch arrays are sized before the device is known. No launch has more CTAs than this,
# unless one split alone needs more.
MAX_CTAS = 480

# Part of the results' bits. Shorter ones cost more partials, and longer ones make splits uneven.
SEGMENT_KEYS = 1024
FORWARD_SEGMENT_KEYS = 4096  # where a general kernel has them too, which stalls at the end of each

STEP_PREFIX = "step_"  # of the decode kernel's arguments, in a launch of a general kernel too


@dataclass(frozen=True)
class DecodeConfig:
    """The compile-time shape of a decode kernel."""

    keys: int  # in a block
    columns: int  # of the scores, one for each query and head that a CTA takes at once
    key_width: int  # the head dims, rounded up
    value_width: int
    box_rows: int  # of k or v in one copy
    ctas_per_sm: int  # at most: they hide each other's waits
    token_scales: bool  # whether an fp8 cache's scales vary along the keys
    shares_value: bool = False  # whether a block of V is the first columns of K's
    consumers: int = 1  # warpgroups that read the same blocks, each with `columns` of its own
    widens_to_float16: bool = False  # whether an fp8 cache does whatever Q is, which then follows
    matches_forward: bool = False  # whether the general kernel must be able to give the same bits
    overlaps: bool = False  # whether a consumer widens fp8 while its own MMAs run

    @property
    def segment_keys(self) -> int:
        return FORWARD_SEGMENT_KEYS if self.matches_forward else SEGMENT_KEYS

    @property
    def tile_overhead(self) -> int:
        """Where blocks go by fastest, a tile's many columns of Q and O weigh more."""
        return TILE_OVERHEAD + self.overlaps * self.columns // 16

    @property
    def gathers(self) -> bool:
        """Whether a warp copies the rows one by one. TMA is slow with such small boxes."""
        return self.box_rows == 1


def ceil_div(dividend: Int, divisor: Int) -> Int:
    return (dividend + divisor - 1) // divisor


def block_count(tile: QueryTile, keys: int) -> Int:
    return ceil_div(tile.end - tile.start, keys)


def tile_cost(blocks: Int, overhead: int = TILE_OVERHEAD) -> Int:
    """The cost of a query tile with that many key blocks."""
    return blocks + overhead * (blocks > 0)


def split_cost(total_cost: Int, splits: Int) -> Int:
    """With little work, the last splits stay empty, so that the others are not tiny."""
    return total_cost // splits + 1 + TILE_OVERHEAD * (total_cost < splits * TILE_OVERHEAD)


def splits_of_tile(cost_end: Int, blocks: Int, split_cost: Int) -> tuple[Int, Int]:
    """The first and last split that hold a block of the tile that ends at `cost_end`."""
    return (cost_end - blocks) // split_cost, (cost_end - 1) // split_cost


def segment_start(key: Int, segment_keys: int) -> Int:
    """That of the first segment that starts at `key` or later."""
    return ceil_div(key, segment_keys) * segment_keys


def spare_row(query_rows: Int, split: Int, tile_queries: Int) -> Int:
    """The first row, in the arrays of partials, for a tile that an earlier split has begun.

    A tile's first partial takes the rows that its queries have in q. Any later one is the first
    partial of its split, so one set of rows for each split, after those of q, holds them all.
    With segments, `split` numbers the sets as `SplitPlan.segment_set` does.
    """
    return query_rows + split * tile_queries
