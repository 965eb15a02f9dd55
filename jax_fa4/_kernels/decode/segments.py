"""Equal bits in any batch: a query's result is a fold, in order, over segments of its keys.

`split_kv` says where segments lie. Each gets a softmax of its own, in which a column depends on no
other. The CTA that starts a tile folds its segments into the tile's first partial. Any later
segment is a partial by itself, and the combine kernel goes on with the same fold. A segment that
the query does not see changes nothing, so neither the splits nor the tile's other queries matter.

The assembler may fuse a product into a sum in one variant of a kernel and not in another. Sums here
name their rounding, which forbids that.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from cutlass import Boolean, cute

from jax_fa4._kernels.common.instructions import instruction
from jax_fa4._kernels.decode.softmax import (
    LARGEST_EXPONENT,
    LARGEST_LEAD,
    ScoreLayout,
    ThreadMatrix,
    largest,
)
from jax_fa4._kernels.decode.storage import Storage
from jax_fa4._kernels.hardware import ptx
from jax_fa4._kernels.hardware.ptx import Fragment, Value

_NEXT_KEY_LANE = 4
add, _subtract, multiply = (
    functools.partial(instruction, f"{name}.rn.f32", "float32") for name in ("add", "sub", "mul")
)


def next_reference(old: Value, top: Value, scale: Value) -> Value:
    """A query's reference rises only if its own P would be too large. `top` is its best score."""
    is_too_low = ptx.fma(top, scale, -old) > LARGEST_LEAD
    return ptx.where(is_too_low, ptx.fma(top, scale, -LARGEST_EXPONENT), old)


def rescaling(old: Value, new: Value) -> Value:
    """The factor for sums whose reference changes."""
    return ptx.exp2(_subtract(old, new))


class SegmentSoftmax(NamedTuple):
    """As `ColumnSoftmax`, on scores that `scale` turns into logits."""

    references: Fragment
    totals: Fragment
    scale: Value

    def would_overflow(self, scores: ThreadMatrix, exponents: Fragment) -> Boolean:
        pairs = zip(largest(scores, exponents), self.references, strict=True)
        leads = (ptx.fma(top, self.scale, -reference) for top, reference in pairs)
        return functools.reduce(ptx.maximum, leads) > LARGEST_LEAD

    def raised(
        self, scores: ThreadMatrix, exponents: Fragment, layout: ScoreLayout, storage: Storage
    ) -> tuple[SegmentSoftmax, Fragment]:
        tops = layout.reduce(largest(scores, exponents), ptx.maximum, storage)
        references = [
            next_reference(*x, self.scale) for x in zip(self.references, tops, strict=True)
        ]
        factors = list(map(rescaling, self.references, references))
        totals = list(map(multiply, self.totals, factors))
        return self._replace(references=references, totals=totals), factors

    def exponentiate(self, scores: ThreadMatrix) -> tuple[SegmentSoftmax, ThreadMatrix]:
        pairs = (zip(row, self.references, strict=True) for row in scores)
        p = [[ptx.exp2(ptx.fma(x, self.scale, -by)) for x, by in row] for row in pairs]
        return self._replace(totals=list(map(self._adding, self.totals, *p))), p

    def _adding(self, total: Value, *column: Value) -> Value:
        return functools.reduce(add, column, total)


class ForwardLikeSoftmax(SegmentSoftmax):
    """Sums P in an order that suits Hopper's forward kernel, where a lane has pairs of keys."""

    def _adding(self, total: Value, *column: Value) -> Value:
        own = map(add, column[0::2], column[1::2])
        squares = [add(x, cute.arch.shuffle_sync_bfly(x, _NEXT_KEY_LANE)) for x in own]
        return ptx.fma(functools.reduce(add, squares), 0.5, total)  # as both lanes count it


class Fold(NamedTuple):
    """One step: it joins the result so far with the next segment's."""

    maximum: Value
    earlier_factor: Value
    later_factor: Value

    @classmethod
    def of(cls, earlier_maximum: Value, later_maximum: Value) -> Fold:
        maximum = ptx.maximum(earlier_maximum, later_maximum)
        factors = (rescaling(x, maximum) for x in (earlier_maximum, later_maximum))
        return cls(maximum, *factors)

    def join(self, earlier: Value, later: Value) -> Value:
        return ptx.fma(later, self.later_factor, multiply(earlier, self.earlier_factor))
