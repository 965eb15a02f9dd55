"""Online softmax on wgmma fragments, where four lanes share each of a thread's two rows.

A row's maximum only has to keep its weights in range, so most blocks never look for one. They take
their weights against the maximum as it stands, and start over if the sum shows that it was too low.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from operator import add
from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Float32, Int32

from jax_fa4._kernels.common.softmax import LOWEST, RowResult, finish_row
from jax_fa4._kernels.hardware import ptx, wgmma
from jax_fa4._kernels.hardware.ptx import Fragment, Value

# A lane's sum over a block bounds each of its weights. Below this they all fit float16.
_LARGEST_BLOCK_SUM = 2.0**12


class Scores(NamedTuple):
    values: Fragment
    scales: list[Value]  # from each row's values to its base-2 logits; positive

    def split(self, entries: int) -> tuple[Scores, Scores]:
        return Scores(self.values[:entries], self.scales), Scores(
            self.values[entries:], self.scales
        )


class Weights(NamedTuple):
    values: Fragment
    sums: list[Value]  # of this lane's part of each row

    @property
    def are_out_of_range(self) -> Value:
        """In any row of the warp."""
        return cute.arch.vote_any_sync(self.sums[0] + self.sums[1] > _LARGEST_BLOCK_SUM)

    def complete(self) -> None:
        """Or the assembler hoists a later wait above the exponentials, and nothing overlaps."""
        ptx.complete(self.sums[0] + self.sums[1])

    def followed_by(self, rest: Weights) -> Weights:
        return Weights(self.values + rest.values, list(map(add, self.sums, rest.sums)))


class RowSoftmax(NamedTuple):
    maxima: list[Value]  # base-2 logits, the same in all four lanes
    totals: list[Value]  # of this lane's columns only

    @classmethod
    def of_first_block(cls, scores: Scores) -> tuple[RowSoftmax, Weights]:
        softmax, _ = cls([Float32(LOWEST)] * 2, [Float32(0.0)] * 2).raised_to(scores)
        weights = softmax.weigh(scores)
        return softmax._replace(totals=weights.sums), weights

    def weigh(self, scores: Scores) -> Weights:
        rows = (wgmma.row_of(i) for i in range(len(scores.values)))
        values = [
            ptx.exp2(ptx.fma(x, scores.scales[row], -self.maxima[row]))
            for x, row in zip(scores.values, rows, strict=True)
        ]
        return Weights(values, [reduce(add, row) for row in wgmma.split_rows(values)])

    def adding(self, sums: list[Value]) -> RowSoftmax:
        return self._replace(totals=list(map(add, self.totals, sums)))

    def raised_to(self, scores: Scores) -> tuple[RowSoftmax, list[Value]]:
        """With maxima that cover `scores`, and the factors for what each row has summed so far."""
        rows = zip(self.maxima, wgmma.split_rows(scores.values), scores.scales, strict=True)
        maxima = [ptx.maximum(old, row_maximum(row) * scale) for old, row, scale in rows]
        factors = [ptx.exp2(old - new) for old, new in zip(self.maxima, maxima, strict=True)]
        totals = [total * factor for total, factor in zip(self.totals, factors, strict=True)]
        return RowSoftmax(maxima, totals), factors

    def finish(self, sink: Value | None, is_real: list[Value]) -> list[RowResult]:
        rows = zip(self.maxima, self.totals, is_real, strict=True)
        return [finish_row(top, _across_lanes(add, total), sink, real) for top, total, real in rows]


def row_maximum(row: Fragment) -> Value:
    """Over all four lanes. Two chains for each of two rows keep four instructions ready."""
    mine = ptx.maximum(reduce(ptx.maximum, row[0::2]), reduce(ptx.maximum, row[1::2]))
    return _across_lanes(ptx.maximum, mine)


def masked(scores: Fragment, intervals: list[list[Value]], first_key: Value) -> Fragment:
    """`scores` with -inf outside each row's interval of keys."""
    rows = []
    for row, (start, end) in zip(wgmma.split_rows(scores), intervals, strict=True):
        visible = _entries_before(end - first_key) & ~_entries_before(start - first_key)
        rows.append([ptx.where_bit(visible, bit, x, -math.inf) for bit, x in enumerate(row)])
    return wgmma.join_rows(rows)


def _entries_before(column: Value) -> Value:
    """A bit for each entry of this thread's row, set where that entry lies left of `column`."""
    past_first = ptx.clamp(column - 2 * (ptx.lane() & 3), 0, 128)
    count = (past_first >> 3 << 1) + ptx.clamp(past_first & 7, 0, 2)
    return ~ptx.asm("shl.b32 $0, -1, $1;", count, results=[Int32], pure=True)[0]  # 32 gives 0


def _across_lanes(combine: Callable[[Value, Value], Value], value: Value) -> Value:
    for distance in (1, 2):
        value = combine(value, cute.arch.shuffle_sync_bfly(value, distance))
    return value
