"""How a decode step is divided among CTAs.

A *unit* is a query tile: a few consecutive queries of one sequence. The key blocks of all units lie
end to end on one line, and the line is cut into equal *shares*. A *worker* is a CTA that takes one
share for one KV head, so every worker reads as many bytes, however uneven the sequences are. Where
a share and a unit overlap there is a *piece*, which gives one partial result.

    line     |..unit 0      |..unit 1   |..unit 2                       |
    shares   |0            |1            |2            |3            |4

Nothing here imports the DSL: the same functions run on registers, JAX arrays and Python integers.
"""

from __future__ import annotations

from dataclasses import dataclass

from jax_fa4._core.tiles import Int, QueryTile

# Starting and finishing a piece takes about as long as this many blocks. They lead each unit's
# stretch of the line (the dots above), so that a worker with many short units is not the last.
UNIT_COST = 2

# The scratch arrays are sized before the device is known. No launch has more workers than this,
# unless one share alone needs more.
MAX_WORKERS = 480


@dataclass(frozen=True)
class Tiling:
    """The compile-time shape of a decode kernel."""

    keys: int  # in a block
    columns: int  # of the scores, one for each query and head of a unit
    key_width: int  # the head dims, rounded up
    value_width: int
    box_rows: int  # of k or v in one copy
    workers_per_sm: int  # at most: they hide each other's waits
    token_scales: bool  # whether an fp8 cache's scales vary along the keys


def ceil_div(dividend: Int, divisor: Int) -> Int:
    return (dividend + divisor - 1) // divisor


def block_count(unit: QueryTile, keys: int) -> Int:
    return ceil_div(unit.end - unit.start, keys)


def stretch(blocks: Int) -> Int:
    """The length on the line of a unit with that many blocks."""
    return blocks + UNIT_COST * (blocks > 0)


def share_length(line_length: Int, shares: Int) -> Int:
    """A short line leaves the last shares empty, rather than making every share tiny."""
    return line_length // shares + 1 + UNIT_COST * (line_length < shares * UNIT_COST)


def shares_of_unit(stop: Int, blocks: Int, length: Int) -> tuple[Int, Int]:
    """The first and last share that hold one of the `blocks` blocks before `stop`."""
    return (stop - blocks) // length, (stop - 1) // length


def spare_row(query_rows: Int, share: Int, unit_queries: Int) -> Int:
    """Where a piece that does not open its unit puts its first query's partial results.

    The piece that opens a unit takes the rows that its queries have in q. Any other is the first
    piece of its share, so one set of rows for each share, after those of q, holds them all.
    """
    return query_rows + share * unit_queries
