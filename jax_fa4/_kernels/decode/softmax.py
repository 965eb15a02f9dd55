"""The online softmax of transposed scores: a query is a column, and its keys span four warps.

P is `2 ** (logit - reference)`, where a column's reference stands in for its running maximum. A
true maximum would cost a reduction across the warpgroup for each column and block. Instead the
reference stays until some P would outgrow float16, which one vote finds out. On ordinary data that
happens in a partial's first block and hardly ever again.

A per-token scale of V is multiplied into P, so the reference allows for it too: however small the
scales are, the entries of P that matter stay in the middle of float16's range.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

from cutlass import Boolean, Float32, cute

from jax_fa4._kernels.common.instructions import instruction
from jax_fa4._kernels.common.softmax import LOWEST, RESCALE_THRESHOLD
from jax_fa4._kernels.decode.storage import WARPS, WORD_BYTES, Storage
from jax_fa4._kernels.hardware import ptx
from jax_fa4._kernels.hardware.ptx import Fragment, Value

ThreadMatrix = list[Fragment]  # a thread's part of a matrix, by row and then column

# A new reference gives the largest P this exponent. With RESCALE_THRESHOLD on top it stays below
# 2^15, and a P that is 2^21 times smaller still has all its bits in float16.
LARGEST_EXPONENT = 7.0
LARGEST_LEAD = LARGEST_EXPONENT + RESCALE_THRESHOLD  # of a logit over its reference
_COLUMNS_AT_ONCE = 4  # in a reduction. The assembler would start the loads of all, and spill
# Keeps the float32 total finite where a key's scale is zero.
_LEAST_SCALE_EXPONENT = -90.0


@dataclass(frozen=True)
class ScoreLayout:
    """Which entries of the scores a thread holds."""

    warp: Value
    keys: list[Value]
    columns: list[Value]
    column_lanes: int  # neighbouring lanes with different columns; the others repeat them

    def reduce(self, values: Fragment, operation: Callable, storage: Storage) -> Fragment:
        """Reduces each column's value over the warpgroup, through `storage.scratch`.

        Between two calls the warpgroup must meet at its barrier, as the second overwrites that.
        """
        distance = self.column_lanes
        while distance < 32:
            values = [operation(x, cute.arch.shuffle_sync_bfly(x, distance)) for x in values]
            distance *= 2
        rows = [storage.scratch + column * (WARPS * WORD_BYTES) for column in self.columns]
        is_first = ptx.lane() < self.column_lanes
        for row, x in zip(rows, values, strict=True):
            ptx.asm("@$2 st.shared.f32 [$0], $1;", row + self.warp * WORD_BYTES, x, is_first)
        storage.barrier.sync()
        results: Fragment = []
        for i, row in enumerate(rows):
            if i and i % _COLUMNS_AT_ONCE == 0:
                ptx.complete(results[-1] * results[-1])
            results.append(functools.reduce(operation, ptx.load("shared", row, Float32, WARPS)))
        return results


class ColumnSoftmax(NamedTuple):
    """For each of a thread's columns. `totals` covers only this thread's keys."""

    references: Fragment
    totals: Fragment

    @classmethod
    def empty(cls, columns: int) -> Self:
        return cls([Float32(LOWEST)] * columns, [Float32(0.0)] * columns)

    def would_overflow(self, logits: ThreadMatrix, exponents: Fragment) -> Boolean:
        """Whether a P of this thread is too large. `exponents` are as in `largest`."""
        leads = map(operator.sub, largest(logits, exponents), self.references)
        return functools.reduce(ptx.maximum, leads) > LARGEST_LEAD

    def raised(
        self, logits: ThreadMatrix, exponents: Fragment, layout: ScoreLayout, storage: Storage
    ) -> tuple[ColumnSoftmax, Fragment]:
        """With references that suit `logits`, and the factors that rescale O to them."""
        tops = layout.reduce(largest(logits, exponents), ptx.maximum, storage)
        pairs = zip(self.references, tops, strict=True)
        references = [ptx.maximum(old, top - LARGEST_EXPONENT) for old, top in pairs]
        factors = [ptx.exp2(x) for x in map(operator.sub, self.references, references)]
        return ColumnSoftmax(references, list(map(operator.mul, self.totals, factors))), factors

    def adding(self, sums: Fragment) -> ColumnSoftmax:
        return self._replace(totals=list(map(operator.add, self.totals, sums)))

    def exponentiate(self, logits: ThreadMatrix) -> tuple[ColumnSoftmax, ThreadMatrix]:
        """Adds a block to the totals, and returns its P."""
        p = [[ptx.exp2(x) for x in map(operator.sub, row, self.references)] for row in logits]
        totals = [sum(new, old) for old, *new in zip(self.totals, *p, strict=True)]
        return self._replace(totals=totals), p


def largest(logits: ThreadMatrix, exponents: Fragment) -> Fragment:
    """In this thread's part of each column. `exponents` are the log2 of any scales of V."""
    if exponents:
        add = functools.partial(instruction, "add.rn.f32", "float32")
        logits = [[add(x, by) for x in row] for row, by in zip(logits, exponents, strict=True)]
    return [functools.reduce(ptx.maximum, column) for column in zip(*logits, strict=True)]


def scale_exponent(scale: Value) -> Float32:
    magnitude = ptx.maximum(scale, -scale)
    return ptx.maximum(ptx.log2(magnitude), _LEAST_SCALE_EXPONENT)
