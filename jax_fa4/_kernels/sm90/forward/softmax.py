"""Online softmax on wgmma fragments, where a thread has two rows, each spread over four lanes.

A row's running maximum only has to keep P in range, so most blocks never look for a new one. They
compute P against the maximum as it stands, and start over if P's sum shows that it was too low.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from operator import add
from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Float32, Int32

from jax_fa4._core.mods import LARGEST_LSE
from jax_fa4._kernels.common.instructions import instruction
from jax_fa4._kernels.common.softmax import LOG2_E, LOWEST, RowResult, finish_row
from jax_fa4._kernels.hardware import ptx, wgmma
from jax_fa4._kernels.hardware.ptx import Fragment, Value

# A lane's sum over a block bounds each of its entries of P. Below this they all fit float16.
_LARGEST_BLOCK_SUM = 2.0**12


class Scores(NamedTuple):
    values: Fragment
    # Positive; each row's values times its scale are its base-2 logits. None for the results of a
    # score function, whose scale is `_base_two`.
    scales: list[Value] | None

    def split(self, entries: int) -> tuple[Scores, Scores]:
        return Scores(self.values[:entries], self.scales), Scores(
            self.values[entries:], self.scales
        )


class Probabilities(NamedTuple):
    values: Fragment
    row_sums: list[Value]  # of this lane's part of each row

    @property
    def lane_sum(self) -> Value:
        return reduce(add, self.row_sums)

    @property
    def are_out_of_range(self) -> Value:
        """Whether an entry may be too large for float16, in any row of the warp."""
        return cute.arch.vote_any_sync(self.lane_sum > _LARGEST_BLOCK_SUM)

    def complete(self) -> None:
        """Keeps the code that follows behind the exponentials.

        The assembler would otherwise move the wait for P V above them, and they would not overlap.
        """
        ptx.complete(self.lane_sum)

    def followed_by(self, rest: Probabilities) -> Probabilities:
        return type(self)(self.values + rest.values, list(map(add, self.row_sums, rest.row_sums)))


class RowSoftmax(NamedTuple):
    maxima: list[Value]  # base-2 logits, the same in all four lanes
    totals: list[Value]  # the running sums of P, over this lane's columns only

    @classmethod
    def empty(cls) -> RowSoftmax:
        return cls([Float32(LOWEST)] * 2, [Float32(0.0)] * 2)

    @classmethod
    def of_first_block(cls, scores: Scores) -> tuple[RowSoftmax, Probabilities]:
        softmax, _ = cls.empty().raised_to(scores)
        p = softmax.probabilities(scores)
        return softmax._replace(totals=p.row_sums), p

    def probabilities(self, scores: Scores) -> Probabilities:
        rows = (wgmma.row_of(i) for i in range(len(scores.values)))
        scales = scores.scales or [_base_two(top, 2 * LARGEST_LSE) for top in self.maxima]
        values = [
            ptx.exp2(ptx.fma(x, scales[row], -self.maxima[row]))
            for x, row in zip(scores.values, rows, strict=True)
        ]
        return Probabilities(values, [reduce(add, row) for row in wgmma.split_rows(values)])

    def adding(self, row_sums: list[Value]) -> RowSoftmax:
        return self._replace(totals=list(map(add, self.totals, row_sums)))

    def raised_to(self, scores: Scores) -> tuple[RowSoftmax, list[Value]]:
        """The state with its maxima raised to cover `scores`, and the factors that rescale O."""
        maxima = []
        for i, row in enumerate(wgmma.split_rows(scores.values)):
            top = row_maximum(row)
            scale = scores.scales[i] if scores.scales else _base_two(top, LARGEST_LSE)
            maxima.append(ptx.maximum(self.maxima[i], top * scale))
        factors = [ptx.exp2(old - new) for old, new in zip(self.maxima, maxima, strict=True)]
        totals = [total * factor for total, factor in zip(self.totals, factors, strict=True)]
        return RowSoftmax(maxima, totals), factors

    def in_true_base_two(self) -> RowSoftmax:
        """Undoes what `_base_two` did to the maxima of swamped rows."""
        return self._replace(
            maxima=[
                ptx.where(_exceeds(x, 2 * LARGEST_LSE), x * (LOG2_E / 2), x) for x in self.maxima
            ]
        )

    def finish(self, sink: Value | None, is_real: list[Value]) -> list[RowResult]:
        rows = zip(self.maxima, self.totals, is_real, strict=True)
        return [finish_row(top, across_lanes(add, total), sink, real) for top, total, real in rows]


def _base_two(top: Value, limit: float) -> Value:
    """log2(e), or 2 in a row whose maximum is beyond `limit`, as under a bias of -1e9.

    The product with 2 is exact. Rounded, it would be off by more than the range of P.
    """
    return ptx.where(_exceeds(top, limit), 2.0, LOG2_E)


def _exceeds(x: Value, limit: float) -> Value:
    return instruction("abs.f32", "float32", x) > limit


def row_maximum(row: Fragment) -> Value:
    """Over all four lanes. Even and odd entries are two independent chains, to hide latency."""
    mine = ptx.maximum(reduce(ptx.maximum, row[0::2]), reduce(ptx.maximum, row[1::2]))
    return across_lanes(ptx.maximum, mine)


def entries_within(intervals: list[list[Value]], first_key: Value) -> Fragment:
    """For each row, a bit for each of its entries, set within its interval of keys."""
    return [
        _entries_before(end - first_key) & ~_entries_before(start - first_key)
        for start, end in intervals
    ]


def _entries_before(column: Value) -> Value:
    """A bit for each entry of this thread's row, set where that entry lies left of `column`."""
    past_first = ptx.clamp(column - 2 * (ptx.lane() & 3), 0, 128)
    count = (past_first >> 3 << 1) + ptx.clamp(past_first & 7, 0, 2)
    return ~ptx.asm("shl.b32 $0, -1, $1;", count, results=[Int32], pure=True)[0]  # -1 << 32 is 0


def across_lanes(combine: Callable[[Value, Value], Value], value: Value) -> Value:
    for distance in (1, 2):
        value = combine(value, cute.arch.shuffle_sync_bfly(value, distance))
    return value
