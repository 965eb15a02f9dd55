"""The steps of a backward work item, which every role that needs their details walks alike.

An item is a tile of keys and some of the query heads of one KV head. A step is a query tile that
sees those keys, and one of those heads. Query tiles go from last to first: the key tiles of a
sequence then read the same rows at about the same time, and L2 serves all but the first.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import cutlass.cute as cute

from jax_fa4._kernels import ptx
from jax_fa4._kernels.ptx import Value
from jax_fa4._kernels.records import QueryTile, Turn, query_gradient_turn
from jax_fa4._kernels.scheduler import Work, read_tile


class Step(NamedTuple):
    index: Value  # the query tile's row in its table
    queries: QueryTile
    head: Value
    first_key: Value
    needs_mask: Value
    turn: Turn  # at this tile and head's dQ


class Visitor(Protocol):
    def visit(self, step: Step) -> None: ...


@dataclass(frozen=True)
class Steps:
    query_table: cute.Tensor
    keys: int  # in a tile
    heads_per_item: Value
    items_per_kv_head: Value

    def count(self, work: Work) -> Value:
        return work.tile.query_tiles * self.heads_per_item

    def kv_head(self, work: Work) -> Value:
        return work.head // self.items_per_kv_head

    def key_turn(self, work: Work) -> Turn:
        """The item's turn at its dK and dV, which it shares with the KV head's other items."""
        return Turn(work.head % self.items_per_kv_head, self.items_per_kv_head)

    @cute.jit
    def walk(self, work: Work, visitor: Visitor) -> None:
        first_key, index = work.tile.first_key, work.tile.last_query_tile
        while index >= work.tile.first_query_tile:
            queries = read_tile("global.nc", ptx.address_of(self.query_table, index), QueryTile)
            overlaps = queries.overlaps(first_key, self.keys)
            needs_mask = queries.needs_mask(first_key, self.keys)
            turn = query_gradient_turn(queries, work.tile, self.keys)
            head = work.head * self.heads_per_item
            while overlaps & (head < (work.head + 1) * self.heads_per_item):
                visitor.visit(Step(index, queries, head, first_key, needs_mask, turn))
                head += 1
            index -= 1
