"""Online softmax on wgmma fragments, where four lanes share each of a thread's two rows."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from operator import add
from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Float32, Int32

from jax_fa4._kernels import ptx
from jax_fa4._kernels.ptx import Fragment, Value
from jax_fa4._kernels.sm90 import wgmma
from jax_fa4._kernels.softmax import LOWEST, RESCALE_THRESHOLD, RowResult, finish_row


class Rescale(NamedTuple):
    """What a new running maximum asks of the output accumulated so far."""

    factors: list[Value]
    needed: Value  # by some row of the warp


class RowSoftmax(NamedTuple):
    maxima: list[Value]  # base-2 logits, the same in all four lanes
    totals: list[Value]  # of this lane's columns only

    @classmethod
    def empty(cls) -> RowSoftmax:
        return cls([Float32(LOWEST)] * 2, [Float32(0.0)] * 2)

    def absorb(self, scores: Fragment, scale: Value) -> tuple[RowSoftmax, Fragment, Rescale]:
        """Takes in a block of scores, whose logits are `scale` times as large, and returns its P."""
        maxima, totals, factors, weights, moved = [], [], [], [], []
        for row, old, total in zip(wgmma.split_rows(scores), self.maxima, self.totals, strict=True):
            largest = _across_lanes(ptx.maximum, _fold(ptx.maximum, row)) * scale
            moved.append(largest > old + RESCALE_THRESHOLD)
            maxima.append(ptx.where(moved[-1], largest, old))
            factors.append(ptx.exp2(old - maxima[-1]))
            weights.append([ptx.exp2(ptx.fma(x, scale, -maxima[-1])) for x in row])
            totals.append(ptx.fma(total, factors[-1], _fold(add, weights[-1])))
        rescale = Rescale(factors, cute.arch.vote_any_sync(moved[0] | moved[1]))
        return RowSoftmax(maxima, totals), wgmma.join_rows(weights), rescale

    def complete(self) -> None:
        """Or the assembler hoists the wait for P V above the exponentials, which then run after it."""
        ptx.complete(self.totals[0] + self.totals[1])

    def finish(self, sink: Value | None, is_real: list[Value]) -> list[RowResult]:
        rows = zip(self.maxima, self.totals, is_real, strict=True)
        return [finish_row(top, _across_lanes(add, total), sink, real) for top, total, real in rows]


def masked(scores: Fragment, intervals: list[list[Value]], first_key: Value) -> Fragment:
    """`scores` with -inf outside each row's interval of keys."""
    rows = []
    for row, (start, end) in zip(wgmma.split_rows(scores), intervals, strict=True):
        # Bit tests of one word assemble to a move into seven predicates at a time.
        visible = _entries_before(end - first_key) & ~_entries_before(start - first_key)
        rows.append([ptx.where_bit(visible, bit, x, -math.inf) for bit, x in enumerate(row)])
    return wgmma.join_rows(rows)


def _entries_before(column: Value) -> Value:
    """A bit for each entry of this thread's row, set where that entry lies left of `column`."""
    past_first = ptx.clamp(column - 2 * (ptx.lane() & 3), 0, 128)
    count = (past_first >> 3 << 1) + ptx.clamp(past_first & 7, 0, 2)
    return ~ptx.asm("shl.b32 $0, -1, $1;", count, results=[Int32], pure=True)[0]  # 32 gives 0


def _fold(combine: Callable[[Value, Value], Value], values: Fragment) -> Value:
    """A reduction in two chains, so that with two rows four instructions are always ready."""
    return combine(reduce(combine, values[0::2]), reduce(combine, values[1::2]))


def _across_lanes(combine: Callable[[Value, Value], Value], value: Value) -> Value:
    for distance in (1, 2):
        value = combine(value, cute.arch.shuffle_sync_bfly(value, distance))
    return value
