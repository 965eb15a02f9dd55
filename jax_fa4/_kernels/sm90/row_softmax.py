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
from jax_fa4._kernels.softmax import LOWEST, RowResult, finish_row


# A lane's sum over a block bounds each of its weights. Below this they all fit float16.
_LARGEST_BLOCK_SUM = 2.0**12


class Attempt(NamedTuple):
    """Weights taken against the running maxima as they stand."""

    weights: Fragment
    sums: list[Value]  # of this lane's part of each row

    @property
    def is_out_of_range(self) -> Value:
        """For any row of the warp."""
        return cute.arch.vote_any_sync(self.sums[0] + self.sums[1] > _LARGEST_BLOCK_SUM)


class RowSoftmax(NamedTuple):
    maxima: list[Value]  # base-2 logits, the same in all four lanes
    totals: list[Value]  # of this lane's columns only

    @classmethod
    def empty(cls) -> RowSoftmax:
        return cls([Float32(LOWEST)] * 2, [Float32(0.0)] * 2)

    def attempt(self, scores: Fragment, scale: Value, poly: int = 0) -> Attempt:
        """The weights of scores whose logits are `scale` times as large."""
        logits = [ptx.fma(x, scale, -self.maxima[wgmma.row_of(i)]) for i, x in enumerate(scores)]
        weights = [_poly(x) if poly and i % poly == poly - 1 else ptx.exp2(x) for i, x in enumerate(logits)]
        return Attempt(weights, [reduce(add, row) for row in wgmma.split_rows(weights)])

    def accept(self, attempt: Attempt) -> RowSoftmax:
        totals = zip(self.totals, attempt.sums, strict=True)
        return self._replace(totals=[total + more for total, more in totals])

    def raised_to(self, scores: Fragment, scale: Value) -> tuple[RowSoftmax, list[Value]]:
        """With maxima that cover `scores`, and the factors for what each row has summed so far."""
        rows = zip(wgmma.split_rows(scores), self.maxima, strict=True)
        maxima = [
            ptx.maximum(old, _across_lanes(ptx.maximum, _fold(ptx.maximum, row)) * scale)
            for row, old in rows
        ]
        factors = [ptx.exp2(old - new) for old, new in zip(self.maxima, maxima, strict=True)]
        totals = [total * factor for total, factor in zip(self.totals, factors, strict=True)]
        return RowSoftmax(maxima, totals), factors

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


def _poly(x):
    text = """{ .reg .f32 x, r, f, y; .reg .b32 a, b;
    max.f32 x, $1, 0fC2FE0000; min.f32 x, x, 0f42FE0000; add.rm.f32 r, x, 0f4B400000; sub.rn.f32 f, r, 0f4B400000; sub.rn.f32 f, x, f;
    fma.rn.f32 y, f, 0f3D9DF09D, 0f3E6906A4; fma.rn.f32 y, y, f, 0f3F31F519; fma.rn.f32 y, y, f, 0f3F800000;
    mov.b32 a, r; mov.b32 b, y; shl.b32 a, a, 23; add.s32 b, a, b; mov.b32 $0, b; }"""
    return ptx.asm(text, x, results=[Float32], pure=True)[0]
