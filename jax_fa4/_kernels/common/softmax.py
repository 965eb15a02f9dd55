"""The arithmetic of one row's online softmax, in base 2, whichever threads hold that row."""

from __future__ import annotations

import math
from typing import NamedTuple

import cutlass
from cutlass import cute

from jax_fa4._core.tiles import QueryTile
from jax_fa4._kernels.hardware import ptx
from jax_fa4._kernels.hardware.ptx import Value

LOG2_E = math.log2(math.e)
# A running maximum starts here rather than at -inf, so that `maximum - maximum` is never NaN.
# Masked scores are a true -inf.
LOWEST = -3.4028234663852886e38
# The running maximum only has to keep P in range, so it is raised only when a logit exceeds it by
# this much. P then stays below 2^8, which float16 holds, and most blocks need not rescale O.
RESCALE_THRESHOLD = 8.0


class RowResult(NamedTuple):
    normaliser: Value  # multiplies the accumulated output
    lse: Value
    has_keys: Value  # if not, the output is zero whatever was accumulated


def read_sink(sinks: cute.Tensor | None, row: Value, head: Value) -> Value | None:
    """`sinks` has one row for all of q's or, where `vmap` maps it, one for each."""
    return None if sinks is None else sinks[ptx.clamp(row, 0, sinks.shape[0] - 1), head]


def rows_with_lse(lse: cute.Tensor, tile: QueryTile) -> Value:
    """How many of the tile's rows have a place in `lse`, which may end before q does."""
    return cutlass.min(tile.slot_rows, lse.shape[0] - tile.row)


def finish_row(maximum: Value, total: Value, sink: Value | None, is_real: Value) -> RowResult:
    """`total` is the sum of `2 ** (logit - maximum)` over the row's keys."""
    has_keys = is_real & ~(total == 0.0)
    shrink: Value = 1.0
    if sink is None:
        lse = ptx.fma(maximum, 1 / LOG2_E, ptx.log2(total) * (1 / LOG2_E))
    else:
        # The sum is taken relative to the larger of the sink and the keys' maximum. If that is the
        # sink, it enters lse in base e: converting it to base 2 and back could overflow or round.
        lead = ptx.fma(sink, LOG2_E, -maximum)
        sink_leads, smaller = lead > 0.0, ptx.exp2(-ptx.maximum(lead, -lead))
        shrink = ptx.where(sink_leads, smaller, 1.0)
        total = ptx.fma(total, shrink, ptx.where(sink_leads, 1.0, smaller))
        reference = ptx.where(sink_leads, sink, maximum * (1 / LOG2_E))
        lse = ptx.fma(ptx.log2(total), 1 / LOG2_E, reference)
    return RowResult(shrink * ptx.reciprocal(total), ptx.where(is_real, lse, -math.inf), has_keys)
