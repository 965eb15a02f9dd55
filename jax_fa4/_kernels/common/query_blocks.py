"""The main loop of a backward work tile, which every role of the kernel takes from here.

A work tile is a tile of keys and some of the query heads of one KV head. Each iteration takes one
block: a query tile that sees those keys, for one of those heads. Query tiles go from last to first:
the key tiles of a sequence then read the same rows at about the same time, and L2 serves all but
the first. Under a block list they may start at the tile's `lead`, and wrap around.

A sweep is one such pass through the query tiles, in which the heads take turns at each. In a
narrow band each head has its own sweep, so that neighbouring key tiles stay close in time.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from jax_fa4._core.tiles import WORD_BLOCKS, Contributor, KeyTile, QueryTile, dq_contributor
from jax_fa4._kernels.common.block_list import BlockList
from jax_fa4._kernels.common.scheduler import WorkTile, read_query_tile
from jax_fa4._kernels.common.score_hook import Corner
from jax_fa4._kernels.common.tickets import Drawer, Reader
from jax_fa4._kernels.hardware import ptx
from jax_fa4._kernels.hardware.ptx import Value


class QueryBlock(NamedTuple):
    index: Value  # the query tile's row in its table
    queries: QueryTile
    head: Value
    first_key: Value
    contributor: Contributor  # to this block's dQ
    needs_mask: Value
    # These two are for a block list.
    is_partial: Value = None
    is_in_order: Value = None  # as `KeyTile.is_in_order`

    @property
    def corner(self) -> Corner:
        return Corner(self.queries.sequence, self.head, self.queries.position, self.first_key)


class Listed(NamedTuple):
    words: cute.Tensor
    counters: cute.Tensor  # the dQ semaphores, then the tickets


class Visitor(Protocol):
    def visit(self, block: QueryBlock) -> None: ...


@dataclass(frozen=True)
class QueryBlocks:
    query_table: cute.Tensor
    keys: int  # in a tile
    heads_per_work_tile: Value
    work_tiles_per_kv_head: Value
    dkv_is_zeroed: Value  # 1 or 0
    listed: Listed | None

    @property
    def shares_dkv(self) -> Value:
        return self.work_tiles_per_kv_head > 1

    def count(self, work: WorkTile) -> Value:
        """How many blocks `walk` visits, for a role that needs no more than that."""
        return work.tile.query_tiles * self.heads_per_work_tile

    def kv_head(self, work: WorkTile) -> Value:
        return work.head // self.work_tiles_per_kv_head

    def dkv_contributor(self, work: WorkTile) -> Contributor:
        """The work tiles of one KV head sum into the same dK and dV.

        If `backward_preprocess` has zeroed those, it counts as their first contributor.
        """
        count, earlier = self.work_tiles_per_kv_head, self.dkv_is_zeroed
        return Contributor(earlier + work.head % count, earlier + count)

    def is_first(self, work: WorkTile, block: QueryBlock) -> Value:
        first_head = work.head * self.heads_per_work_tile
        first_index = (
            work.tile.last_query_tile if self.listed is None else _first_visited(work.tile)
        )
        return (block.index == first_index) & (block.head == first_head)

    def walk(self, work: WorkTile, visitor: Visitor, tickets: Drawer | Reader | None) -> None:
        """Calls `visitor.visit` with each of the work tile's blocks, in order."""
        if self.listed is None:
            self._walk_interval(work, visitor)
        else:
            self._walk_list(work, visitor, self.listed, tickets)

    @cute.jit
    def _walk_list(self, work: WorkTile, visitor: Visitor, listed: Listed, tickets: Any) -> None:
        """Without `tickets`, ranks follow the key tiles. A mask by head has one head in `work`."""
        tile, index, left = work.tile, _first_visited(work.tile), work.tile.query_tiles
        lists, number = BlockList.of(listed.words, work.head), tile.first_key // self.keys
        while left > 0:
            queries = read_query_tile(self.query_table, index, work.head)
            word, bit = lists.word(index, number // WORD_BLOCKS), Int32(1) << number % WORD_BLOCKS
            if word.seen & bit == 0:
                index = lists.latest_visitor(number, tile.first_query_tile, index)
            else:
                earlier = word.before + cute.arch.popc(word.seen & bit - 1)
                contributor = Contributor(earlier, queries.listed_blocks)
                masks = queries.needs_mask(tile.first_key, self.keys), word.partial & bit != 0
                first_head = work.head * self.heads_per_work_tile
                for head in cutlass.range(
                    first_head, first_head + self.heads_per_work_tile, unroll=1
                ):
                    block = QueryBlock(
                        index, queries, head, tile.first_key, contributor, *masks, tile.is_in_order
                    )
                    visitor.visit(self.ranked(block, tickets))
                index = ptx.where(index == tile.first_query_tile, tile.last_query_tile, index - 1)
                left -= 1

    def ranked(self, block: QueryBlock, tickets: Drawer | Reader | None) -> QueryBlock:
        """`block`, with the rank that its ticket gives it."""
        if tickets is None or self.listed is None:
            return block
        row = self.query_table.shape[0] + block.index
        counter = ptx.address_of(self.listed.counters, row, block.head)
        rank = tickets.rank(block.contributor.rank, counter, block.is_in_order)
        return block._replace(contributor=block.contributor._replace(rank=rank))

    @cute.jit
    def _walk_interval(self, work: WorkTile, visitor: Visitor) -> None:
        """Nested loops would keep more in registers, and some roles would spill."""
        tile, heads = work.tile, self.heads_per_work_tile
        restart = ptx.where(tile.takes_turns != 0, -1, tile.last_query_tile)  # of a further sweep
        first_key, index, turn = tile.first_key, tile.last_query_tile, Int32(0)
        while index >= tile.first_query_tile:
            queries = read_query_tile(self.query_table, index, work.head)
            if queries.overlaps(first_key, self.keys):
                needs_mask = queries.needs_mask(first_key, self.keys)
                contributor = dq_contributor(queries, tile, self.keys)
                head = work.head * heads + turn
                visitor.visit(QueryBlock(index, queries, head, first_key, contributor, needs_mask))
            if restart < 0:
                turn += 1
                if turn == heads:
                    index, turn = index - 1, Int32(0)
            else:
                index -= 1
                if (index < tile.first_query_tile) & (turn + 1 < heads):
                    index, turn = restart, turn + 1


def _first_visited(tile: KeyTile) -> Value:
    return ptx.where(tile.is_in_order, tile.last_query_tile, tile.lead)
