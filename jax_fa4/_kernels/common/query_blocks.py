"""The main loop of a backward work tile, which every role of the kernel takes from here.

A work tile is a tile of keys and some of the query heads of one KV head. Each iteration takes one
block: a query tile that sees those keys, for one of those heads. Query tiles go from last to first:
the key tiles of a sequence then read the same rows at about the same time, and L2 serves all but
the first.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import cutlass.cute as cute
from cutlass import Int32

from jax_fa4._core.tiles import WORD_BLOCKS, Contributor, QueryTile, dq_contributor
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
    needs_mask: Value
    contributor: Contributor  # to this block's dQ
    is_partial: Value = None  # by the block list, if there is one

    @property
    def corner(self) -> Corner:
        return Corner(self.queries.sequence, self.head, self.queries.position, self.first_key)


class Listed(NamedTuple):
    words: cute.Tensor
    counters: cute.Tensor  # the dQ semaphores, then the tickets
    deterministic: Value


class Visitor(Protocol):
    def visit(self, block: QueryBlock) -> None: ...


@dataclass(frozen=True)
class QueryBlocks:
    query_table: cute.Tensor
    keys: int  # in a tile
    heads_per_work_tile: Value
    work_tiles_per_kv_head: Value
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
        """The work tiles of one KV head sum into the same dK and dV."""
        return Contributor(work.head % self.work_tiles_per_kv_head, self.work_tiles_per_kv_head)

    def is_first(self, work: WorkTile, block: QueryBlock) -> Value:
        first_head = work.head * self.heads_per_work_tile
        return (block.index == work.tile.last_query_tile) & (block.head == first_head)

    def walk(self, work: WorkTile, visitor: Visitor, tickets: Drawer | Reader | None) -> None:
        """Calls `visitor.visit` with each of the work tile's blocks, in order."""
        if self.listed is None:
            self._walk_interval(work, visitor)
        else:
            self._walk_list(work, visitor, self.listed, tickets)

    @cute.jit
    def _walk_list(self, work: WorkTile, visitor: Visitor, listed: Listed, tickets: Any) -> None:
        """If the mask varies by head, a work tile has one head."""
        first_key, index = work.tile.first_key, work.tile.last_query_tile
        lists, block = BlockList.of(listed.words, work.head), first_key // self.keys
        while index >= work.tile.first_query_tile:
            index = lists.latest_visitor(block, work.tile.first_query_tile, index)
            queries = read_query_tile(self.query_table, index, work.head)
            word, bit = lists.word(index, block // WORD_BLOCKS), Int32(1) << block % WORD_BLOCKS
            earlier = word.before + cute.arch.popc(word.seen & bit - 1)
            needs_mask, is_partial = (
                queries.needs_mask(first_key, self.keys),
                word.partial & bit != 0,
            )
            head = work.head * self.heads_per_work_tile
            while head < (work.head + 1) * self.heads_per_work_tile:
                counter = ptx.address_of(listed.counters, self.query_table.shape[0] + index, head)
                rank = tickets.rank(earlier, counter, listed.deterministic)
                contributor = Contributor(rank, queries.listed_blocks)
                visitor.visit(
                    QueryBlock(index, queries, head, first_key, needs_mask, contributor, is_partial)
                )
                head += 1
            index -= 1

    @cute.jit
    def _walk_interval(self, work: WorkTile, visitor: Visitor) -> None:
        first_key, index = work.tile.first_key, work.tile.last_query_tile
        while index >= work.tile.first_query_tile:
            queries = read_query_tile(self.query_table, index, work.head)
            overlaps = queries.overlaps(first_key, self.keys)
            needs_mask = queries.needs_mask(first_key, self.keys)
            contributor = dq_contributor(queries, work.tile, self.keys)
            head = work.head * self.heads_per_work_tile
            while overlaps & (head < (work.head + 1) * self.heads_per_work_tile):
                visitor.visit(QueryBlock(index, queries, head, first_key, needs_mask, contributor))
                head += 1
            index -= 1
