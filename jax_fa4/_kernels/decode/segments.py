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

from cutlass import Boolean

from jax_fa4._kernels.common.instructions import instruction
from jax_fa4._kernels.decode.softmax import (
    LARGEST_EXPONENT,
    LARGEST_LEAD,
    ColumnSoftmax,
    ScoreLayout,
    ThreadMatrix,
)
from jax_fa4._kernels.decode.storage import Storage
from jax_fa4._kernels.hardware import ptx
from jax_fa4._kernels.hardware.ptx import Fragment, Value

_add, _subtract, _multiply = (
    functools.partial(instruction, f"{name}.rn.f32", "float32") for name in ("add", "sub", "mul")
)


class SegmentSoftmax(ColumnSoftmax):
    """A column's reference rises only if its own P would be too large."""

    def would_overflow(self, logits: ThreadMatrix, exponents: Fragment) -> Boolean:
        leads = map(_subtract, _largest(logits, exponents), self.references)
        return functools.reduce(ptx.maximum, leads) > LARGEST_LEAD

    def raised(
        self, logits: ThreadMatrix, exponents: Fragment, layout: ScoreLayout, storage: Storage
    ) -> tuple[SegmentSoftmax, Fragment]:
        tops = layout.reduce(_largest(logits, exponents), ptx.maximum, storage)
        references = [
            ptx.where(_subtract(top, old) > LARGEST_LEAD, _subtract(top, LARGEST_EXPONENT), old)
            for old, top in zip(self.references, tops, strict=True)
        ]
        factors = [ptx.exp2(x) for x in map(_subtract, self.references, references)]
        return SegmentSoftmax(references, list(map(_multiply, self.totals, factors))), factors

    def exponentiate(self, logits: ThreadMatrix) -> tuple[SegmentSoftmax, ThreadMatrix]:
        p = [[ptx.exp2(x) for x in map(_subtract, row, self.references)] for row in logits]
        totals = [functools.reduce(_add, column) for column in zip(self.totals, *p, strict=True)]
        return self._replace(totals=totals), p


def _largest(logits: ThreadMatrix, exponents: Fragment) -> Fragment:
    columns = zip(*logits, strict=True)
    return [functools.reduce(ptx.maximum, map(_add, column, exponents)) for column in columns]


class Fold(NamedTuple):
    """One step: it joins the result so far with the next segment's."""

    maximum: Value
    earlier_factor: Value
    later_factor: Value

    @classmethod
    def of(cls, earlier_maximum: Value, later_maximum: Value) -> Fold:
        maximum = ptx.maximum(earlier_maximum, later_maximum)
        factors = (ptx.exp2(_subtract(x, maximum)) for x in (earlier_maximum, later_maximum))
        return cls(maximum, *factors)

    def join(self, earlier: Value, later: Value) -> Value:
        return ptx.fma(later, self.later_factor, _multiply(earlier, self.earlier_factor))
