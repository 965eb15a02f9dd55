"""The tables of tiles that `_plan` writes and the kernels read, and the arithmetic on them.

Nothing here imports the DSL. The same functions run on a kernel's registers, on JAX arrays and, in
the tests, on Python integers.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

Int = Any  # a Python integer, a JAX array or a DSL register

RECORD_WORDS = 16  # a table row is a `Schedule`, then a tile, then zeros
WORD_BLOCKS = 32
P_EXPONENT = 14  # in float16, the backward kernels carry P times 2 to this power
PANEL_COLUMNS = 64  # of 16-bit values: the 128 bytes that shared memory's swizzle spans


def tile_width(head_dim: int) -> int:
    """TMA fills a head up to whole panels."""
    return -(-head_dim // PANEL_COLUMNS) * PANEL_COLUMNS


class Schedule(NamedTuple):
    """Consecutive sequences with equally many tiles, whose work tiles are ordered together."""

    first_tile: Int
    tiles: Int  # in each sequence; 0 marks the unused rows at the end of a table
    sequences: Int
    section_heads: Int  # heads that run side by side: as many as keep their operands in L2


class QueryTile(NamedTuple):
    """Consecutive queries of one sequence. Keys are counted from the start of that sequence."""

    row: Int  # the first one's row in q
    rows: Int  # real rows
    slot_rows: Int  # rows to write: the real ones, then padding
    sequence: Int
    key_row: Int  # the row in k of key 0
    start: Int  # every key that some row sees is in [start, end); (0, 0) if there is none
    end: Int
    full_start: Int  # every real row sees all of [full_start, full_end)
    full_end: Int
    position: Int = 0  # the first one's place in its sequence
    listed_blocks: Int = 0  # with a block list, how many of the blocks in [start, end) it has

    def overlaps(self, first_key: Int, keys: int) -> Int:
        return (self.start < first_key + keys) & (first_key < self.end)

    def needs_mask(self, first_key: Int, keys: int) -> Int:
        return (first_key < self.full_start) | (first_key + keys > self.full_end)


class BlockWord(NamedTuple):
    """32 blocks of a query tile's block list. Blocks count from the sequence's first key."""

    seen: Int  # a bit for each block that the tile visits
    partial: Int  # and for each in which the mask must be evaluated
    before: Int  # the blocks seen in earlier words
    count: Int  # and in this one


class KeyBlock(NamedTuple):
    first_key: Int
    is_partial: Int = None  # by the block list, if there is one


@dataclass(frozen=True)
class KeyBlocks:
    """The blocks of keys that a query tile visits, in order.

    Every role of a forward or decode kernel takes its trips from here and from nowhere else: roles
    that disagreed on them would wait for each other for ever. A role counts (`count`, `nth`) or
    follows a cursor (`start`, `includes`, `after`, `at`), whichever needs fewer of its registers.
    `common.block_list` has the form for a mask that is no interval.
    """

    queries: QueryTile
    size: int  # keys in a block
    start: Int  # the tile's own bounds or, under split-KV, those of one split
    end: Int

    @classmethod
    def of(cls, queries: QueryTile, size: int) -> KeyBlocks:
        return cls(queries, size, queries.start, queries.end)

    @property
    def count(self) -> Int:
        """A tile that sees no key takes one block, of zeros, so that no pipeline skips a tile."""
        return (self.end - self.start + self.size - 1) // self.size + 1 * (self.end == 0)

    @property
    def has_several(self) -> Int:
        return self.end - self.start > self.size

    def nth(self, index: Int) -> KeyBlock:
        return self.at(self.start + index * self.size)

    def at(self, cursor: Int) -> KeyBlock:
        return KeyBlock(cursor)

    def after(self, cursor: Int) -> Int:
        return cursor + self.size

    def includes(self, cursor: Int) -> Int:
        return cursor < self.end

    def keys_to_load(self, first_key: Int) -> Int:
        """May exceed the block. Keys past it are padding or another sequence's, and read as 0."""
        return self.queries.end - first_key

    def is_loaded(self, key: Int) -> Int:
        return key < self.queries.end

    def needs_mask(self, first_key: Int) -> Int:
        return self.queries.needs_mask(first_key, self.size)


class KeyTile(NamedTuple):
    """Consecutive keys of one sequence, and the query tiles that see them."""

    row: Int  # the first one's row in k
    rows: Int  # real rows
    slot_rows: Int  # rows to write: the real ones, then padding
    first_key: Int  # the first one's place in its sequence
    first_query_tile: Int  # the overlapping rows of the query table lie in [first, last]
    last_query_tile: Int
    query_tiles: Int  # how many of those overlap
    # The sequence's key tiles are worked on from this one to the last, then from the first. Under a
    # block list, it is the query tile that this key tile visits first, or -1 in every tile.
    lead: Int
    takes_turns: Int  # 1 if a work tile's heads do at each query tile, 0 if each has its own sweep

    @property
    def is_in_order(self) -> Int:
        """Under a block list, whether it goes as without one: from the last, by fixed ranks."""
        return self.lead < 0


class Contributor(NamedTuple):
    """One work tile's place among those that sum into the same block of a gradient.

    The first stores, the middle ones add, and the last reads the sum and writes the result, so the
    accumulator need not be zeroed, nor converted in a pass of its own. The block's semaphore
    counts those that have finished. A work tile only waits for ones that were claimed before it.
    """

    rank: Int
    contributors: Int

    @property
    def is_first(self) -> Int:
        return self.rank == 0

    @property
    def is_last(self) -> Int:
        return self.rank == self.contributors - 1


def dq_contributor(queries: QueryTile, tile: KeyTile, keys: int) -> Contributor:
    """The place of `tile`, of `keys` keys, among the contributors to the dQ of `queries`."""
    first, last = queries.start // keys, (queries.end - 1) // keys
    count = last - first + 1
    opener = first + (tile.lead - first) * ((first < tile.lead) & (tile.lead <= last))
    rank = tile.first_key // keys - opener
    return Contributor(rank + count * (rank < 0), count)


def locate(number: Int, schedule: Schedule, heads: Int, descending: bool) -> tuple[Int, Int]:
    """The table row and head of the `number`th work tile, given row `number // heads`'s schedule.

    The schedule's (sequence, head) pairs are cut into sections. A section goes through its tiles
    once, all its heads side by side. The short section comes first, so that the last has enough
    work to fill the device while its longest tiles run.
    """
    place = number - schedule.first_tile * heads
    width = schedule.section_heads
    missing = (width - schedule.sequences * heads % width) % width
    section = (place + missing * schedule.tiles) // (width * schedule.tiles)
    first_pair = section * width - missing * (section > 0)
    width = width - missing * (section == 0)
    place = place - first_pair * schedule.tiles
    index, pair = place // width, first_pair + place % width
    if descending:
        index = schedule.tiles - 1 - index
    return schedule.first_tile + pair // heads * schedule.tiles + index, pair % heads
