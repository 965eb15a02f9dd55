"""A CTA's loop over the query tiles of its split. `split_kv` explains splits and their cost."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from cutlass import Int32, cute

from jax_fa4._core import split_kv
from jax_fa4._core.split_kv import DecodeConfig
from jax_fa4._core.tiles import KeyBlocks, QueryTile
from jax_fa4._kernels.common.block_list import BlockList, NumberedBlocks
from jax_fa4._kernels.common.scheduler import read_tile
from jax_fa4._kernels.hardware import ptx
from jax_fa4._kernels.hardware.ptx import Value
from jax_fa4._kernels.hardware.static import Static

_WARP_SIZE = 32


class SplitPlan(NamedTuple):
    """The query tiles, and where each one's key blocks lie among those of all."""

    table: cute.Tensor
    intervals: cute.Tensor  # [tiles, queries in a tile, 2]: each query's first key and end
    block_words: cute.Tensor | None  # block lists, which all heads share
    cost_ends: cute.Tensor  # [tiles]: the running total of `split_kv.tile_cost`
    splits: Int32
    config: Static[DecodeConfig]
    # With segments, the most in a sequence; or 0, if no tile may be divided among splits. Costs
    # then count a tile's unlisted blocks too.
    segments: Int32 | None = None

    @property
    def tiles(self) -> Int32:
        return self.cost_ends.shape[0]

    @property
    def tile_queries(self) -> Int32:
        return self.intervals.shape[1]

    @property
    def segment_keys(self) -> int:
        return self.config.value.segment_keys

    def total_cost(self) -> Int32:
        return self.cost_ends[self.tiles - 1]

    def block_count(self, tile: QueryTile, block_keys: int) -> Value:
        if self.block_words is None or self.segments is not None:
            return split_kv.block_count(tile, block_keys)
        return tile.listed_blocks

    def first_split(self, cost_end: Value, blocks: Value) -> Value:
        split_cost = split_kv.split_cost(self.total_cost(), self.splits)
        return split_kv.splits_of_tile(cost_end, blocks, split_cost)[0]

    def segment_set(self, index: Value, first_split: Value, key: Value) -> Value:
        """The set of spare rows for a tile's segment. A split begins one divided tile at most."""
        owner = ptx.where(self.tiles <= self.splits, index, first_split)
        return owner * self.segments + key // self.segment_keys

    def cut(self, tile: QueryTile, key: Value) -> Value:
        """With segments, where a split ends that would end at `key`. It may be past the tile."""
        return ptx.where(
            self.segments == 0, tile.end, split_kv.segment_start(key, self.segment_keys)
        )

    def tile(self, index: Value) -> QueryTile:
        return read_tile("global.nc", ptx.address_of(self.table, index), QueryTile)


class Partials(NamedTuple):
    """The partial results, for the combine kernel. `split_kv.spare_row` explains their rows.

    The maximum and the total stay apart. Rounded into one float32 lse, they would put an error
    larger than float16's rounding on a partial with large scores.
    """

    out: cute.Tensor  # [rows, heads, value dim]: the sum of 2 ** (logit - maximum) * value
    softmax: cute.Tensor  # [rows, heads, 2]: the maximum, and the sum of 2 ** (logit - maximum)


class PartialRange(NamedTuple):
    """The keys of one query tile that lie in one split, and so give one partial result."""

    index: Value  # of the tile
    tile: QueryTile
    start: Value  # its keys in the sequence or, with a block list, as if that had no holes
    end: Value
    cost_end: Value  # the tile's entry of `SplitPlan.cost_ends`

    @property
    def exists(self) -> Value:
        return self.start < self.end

    @property
    def is_first(self) -> Value:
        return self.start == self.tile.start

    def segment_from(self, key: Value, segment_keys: int) -> PartialRange:
        """The rest of the segment that holds `key`. Past this range, that does not exist."""
        end = split_kv.segment_start(key + 1, segment_keys)
        return self._replace(start=key, end=ptx.clamp(end, 0, self.end))


@dataclass(frozen=True)
class Split:
    """The positions `[begin, end)`. Every role loops with this, so their trip counts agree."""

    plan: SplitPlan
    index: Value
    begin: Value
    end: Value
    block_keys: int

    @classmethod
    def of(cls, plan: SplitPlan, index: Value, block_keys: int) -> Split:
        total_cost = plan.total_cost()
        split_cost = split_kv.split_cost(total_cost, plan.splits)
        end = ptx.clamp((index + 1) * split_cost, 0, total_cost)
        begin = index * split_cost
        if plan.segments is not None:
            begin, end = (_at_a_cut(plan, position, block_keys) for position in (begin, end))
        return cls(plan, index, begin, end, block_keys)

    def key_blocks(self, partial: PartialRange) -> KeyBlocks:
        tile, size, words = partial.tile, self.block_keys, self.plan.block_words
        listed = None if words is None else BlockList.of(words, 0)
        if listed is None:
            return KeyBlocks(tile, size, partial.start, partial.end)
        keys = partial.start, partial.end
        if self.plan.segments is None:
            start, end = ((key - tile.start) // size for key in keys)
        else:
            start, end = (listed.count_through(partial.index, key // size - 1) for key in keys)
        return NumberedBlocks(tile, size, start, end, partial.index, listed, is_reversed=False)

    def first(self) -> PartialRange:
        return self._partial_from(self.begin)

    def after(self, partial: PartialRange) -> PartialRange:
        return self._partial_from(partial.cost_end)

    def has_all_of(self, partial: PartialRange) -> Value:
        """Whether no other split has keys of that tile."""
        return partial.is_first & (partial.cost_end <= self.end)

    def first_row_of(self, partial: PartialRange, query_rows: Value) -> Value:
        """In the arrays of partials, unless there are segments."""
        spare_row = split_kv.spare_row(query_rows, self.index, self.plan.tile_queries)
        return ptx.where(partial.is_first, partial.tile.row, spare_row)

    def _partial_from(self, position: Value) -> PartialRange:
        index = _tile_at(self.plan, position)
        tile, cost_end = self.plan.tile(index), self.plan.cost_ends[index]
        blocks = self.plan.block_count(tile, self.block_keys)
        first, last = (ptx.clamp(x - (cost_end - blocks), 0, blocks) for x in (position, self.end))
        start, end = (tile.start + block * self.block_keys for block in (first, last))
        return PartialRange(index, tile, start, end, cost_end)


def _at_a_cut(plan: SplitPlan, position: Value, block_keys: int) -> Value:
    """The first position from this one on that lies inside no segment."""
    index = _tile_at(plan, position)
    tile = plan.tile(index)
    blocks = plan.block_count(tile, block_keys)
    origin = plan.cost_ends[index] - blocks
    key = plan.cut(tile, tile.start + ptx.clamp(position - origin, 0, blocks) * block_keys)
    moved = origin + ptx.clamp(split_kv.ceil_div(key - tile.start, block_keys), 0, blocks)
    return ptx.where(position > origin, moved, position)


@cute.jit
def _tile_at(plan: SplitPlan, position: Value) -> Int32:
    """The first tile that ends after `position`, or the last. A 32-way search by one warp."""
    last = plan.tiles - 1
    found, candidates = Int32(0), plan.tiles
    while candidates > 1:
        candidates = split_kv.ceil_div(candidates, _WARP_SIZE)
        mine = ptx.clamp(found + (ptx.lane() + 1) * candidates - 1, 0, last)
        passed = cute.arch.vote_ballot_sync(plan.cost_ends[mine] <= position)
        found += cute.arch.popc(passed) * candidates
    return ptx.clamp(found, 0, last)
