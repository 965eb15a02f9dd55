"""The division of a decode step among CTAs, against a walk over every block."""

import itertools

import hypothesis
from hypothesis import strategies

from jax_fa4._core import split_kv

block_counts = strategies.lists(strategies.integers(0, 3) | strategies.integers(0, 600), min_size=1)
split_counts = strategies.integers(1, split_kv.MAX_CTAS)


def lay_out(blocks, splits):
    """Where each tile's cost ends, a split's cost, and the split of each block of each tile."""
    cost_ends = list(itertools.accumulate(map(split_kv.tile_cost, blocks)))
    split_cost = split_kv.split_cost(cost_ends[-1], splits)
    owners = [
        [position // split_cost for position in range(cost_end - count, cost_end)]
        for cost_end, count in zip(cost_ends, blocks, strict=True)
    ]
    return cost_ends, split_cost, owners


@hypothesis.given(block_counts, split_counts)
def test_the_splits_cover_all_blocks_evenly(blocks, splits):
    cost_ends, split_cost, _ = lay_out(blocks, splits)
    assert splits * split_cost >= cost_ends[-1]
    assert split_cost <= max(cost_ends[-1] / splits + 1, 2 * split_kv.TILE_OVERHEAD)


@hypothesis.given(block_counts, split_counts)
def test_the_combine_kernel_reads_exactly_the_splits_that_wrote(blocks, splits):
    cost_ends, split_cost, owners = lay_out(blocks, splits)
    for cost_end, count, owner in zip(cost_ends, blocks, owners, strict=True):
        if count:
            first, last = split_kv.splits_of_tile(cost_end, count, split_cost)
            assert list(range(first, last + 1)) == sorted(set(owner))


@hypothesis.given(block_counts, split_counts, strategies.integers(1, 64))
def test_no_two_partials_write_the_same_rows(blocks, splits, queries):
    query_rows = len(blocks) * queries
    later_partials = [
        split for owner in lay_out(blocks, splits)[2] for split in sorted(set(owner))[1:]
    ]
    firsts = [split_kv.spare_row(query_rows, split, queries) for split in later_partials]
    rows = [first + query for first in firsts for query in range(queries)]
    assert len(set(rows)) == len(rows)
    assert all(query_rows <= row < split_kv.spare_row(query_rows, splits, queries) for row in rows)
