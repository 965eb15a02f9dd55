"""The tables that `_backends.plan` writes and the kernels read, and the arithmetic on them.

Nothing here imports the DSL. The same functions run on a kernel's registers and, in the tests, on
Python integers.
"""

from __future__ import annotations

from typing import Any, NamedTuple

Int = Any  # a Python integer, a JAX array or a DSL register

RECORD_WORDS = 16  # a table row is a `Run`, then a tile, then zeros


class Run(NamedTuple):
    """Consecutive sequences with equally many tiles, whose work items are ordered together."""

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
    clear_start: Int  # every real row sees all of [clear_start, clear_end)
    clear_end: Int

    def overlaps(self, first_key: Int, keys: int) -> Int:
        return (self.start < first_key + keys) & (first_key < self.end)

    def blocks(self, keys: int) -> Int:
        """Blocks of `keys` keys from `start`. A tile that sees no key takes one, of zeros."""
        return (self.end - self.start + keys - 1) // keys + 1 * (self.end == 0)

    def needs_mask(self, first_key: Int, keys: int) -> Int:
        return (first_key < self.clear_start) | (first_key + keys > self.clear_end)


class KeyTile(NamedTuple):
    """Consecutive keys of one sequence, and the query tiles that see them."""

    row: Int  # the first one's row in k
    rows: Int  # real rows
    slot_rows: Int  # rows to write: the real ones, then padding
    first_key: Int  # the first one's place in its sequence
    first_query_tile: Int  # the overlapping rows of the query table lie in [first, last]
    last_query_tile: Int
    query_tiles: Int  # how many of those overlap
    lead: Int  # the sequence's tiles are worked on from this one to the last, then from the first


class Turn(NamedTuple):
    """One contributor's place among those who sum into the same block of a gradient.

    The first stores, the middle ones add, and the last reads the sum and writes the result, so the
    accumulator is never zeroed and never converted in a pass of its own. A counter per block says
    how many have finished. A contributor only waits for work items that were claimed before its
    own.
    """

    rank: Int
    contributors: Int

    @property
    def is_first(self) -> Int:
        return self.rank == 0

    @property
    def is_last(self) -> Int:
        return self.rank == self.contributors - 1


def query_gradient_turn(queries: QueryTile, tile: KeyTile, keys: int) -> Turn:
    """The turn of `tile`, of `keys` keys, at the dQ of `queries`."""
    first, last = queries.start // keys, (queries.end - 1) // keys
    contributors = last - first + 1
    opener = first + (tile.lead - first) * ((first < tile.lead) & (tile.lead <= last))
    rank = tile.first_key // keys - opener
    return Turn(rank + contributors * (rank < 0), contributors)


def locate(item: Int, run: Run, heads: Int, descending: bool) -> tuple[Int, Int]:
    """The table row and head of work item `item`, where `run` is that of row `item // heads`.

    The run's (sequence, head) pairs are cut into sections. A section goes through its tiles once,
    all its heads side by side. The short section comes first, so that the last has enough work to
    fill the device while its longest tiles run.
    """
    place = item - run.first_tile * heads
    width = run.section_heads
    missing = (width - run.sequences * heads % width) % width
    section = (place + missing * run.tiles) // (width * run.tiles)
    first_pair = section * width - missing * (section > 0)
    width = width - missing * (section == 0)
    place = place - first_pair * run.tiles
    index, pair = place // width, first_pair + place % width
    if descending:
        index = run.tiles - 1 - index
    return run.first_tile + pair // heads * run.tiles + index, pair % heads
