"""The division of a decode step among workers, against a walk over every block."""

import itertools

import hypothesis
from hypothesis import strategies

from jax_fa4._core import split_kv

block_counts = strategies.lists(strategies.integers(0, 3) | strategies.integers(0, 600), min_size=1)
share_counts = strategies.integers(1, split_kv.MAX_WORKERS)


def lay_out(blocks, shares):
    """Each unit's stop, the shares' length, and the share of each block of each unit."""
    stops = list(itertools.accumulate(map(split_kv.stretch, blocks)))
    length = split_kv.share_length(stops[-1], shares)
    owners = [
        [place // length for place in range(stop - count, stop)]
        for stop, count in zip(stops, blocks, strict=True)
    ]
    return stops, length, owners


@hypothesis.given(block_counts, share_counts)
def test_the_shares_cover_the_line_evenly(blocks, shares):
    stops, length, _ = lay_out(blocks, shares)
    assert shares * length >= stops[-1]
    assert length <= max(stops[-1] / shares + 1, 2 * split_kv.UNIT_COST)


@hypothesis.given(block_counts, share_counts)
def test_the_combine_kernel_reads_exactly_the_shares_that_wrote(blocks, shares):
    stops, length, owners = lay_out(blocks, shares)
    for stop, count, owner in zip(stops, blocks, owners, strict=True):
        if count:
            first, last = split_kv.shares_of_unit(stop, count, length)
            assert list(range(first, last + 1)) == sorted(set(owner))


@hypothesis.given(block_counts, share_counts, strategies.integers(1, 64))
def test_no_two_pieces_write_the_same_rows(blocks, shares, queries):
    query_rows = len(blocks) * queries
    later_pieces = [
        share for owner in lay_out(blocks, shares)[2] for share in sorted(set(owner))[1:]
    ]
    firsts = [split_kv.spare_row(query_rows, share, queries) for share in later_pieces]
    rows = [first + query for first in firsts for query in range(queries)]
    assert len(set(rows)) == len(rows)
    assert all(query_rows <= row < split_kv.spare_row(query_rows, shares, queries) for row in rows)
