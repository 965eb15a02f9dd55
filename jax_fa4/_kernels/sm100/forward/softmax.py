"""Online softmax where one thread holds a whole row of scores."""

from __future__ import annotations

import math
from typing import NamedTuple

from cutlass import Float32, Int32

from jax_fa4._kernels.common.softmax import LOWEST, RESCALE_THRESHOLD
from jax_fa4._kernels.hardware import f32x2, ptx
from jax_fa4._kernels.hardware.ptx import Fragment, Value

_WORD_BITS = 32


class RowSoftmax(NamedTuple):
    maximum: Value  # a base-2 logit, at most RESCALE_THRESHOLD below the largest so far
    total: Value

    @classmethod
    def empty(cls) -> RowSoftmax:
        return cls(Float32(LOWEST), Float32(0.0))

    def cover(self, scores: Fragment, scale: Value) -> tuple[RowSoftmax, Value]:
        """Raises the maximum if these scores need that. The factor is for the output so far."""
        largest = f32x2.maximum(scores) * scale
        # A NaN becomes the maximum, and so reaches the result: the polynomial alone would drop it.
        stays = largest <= self.maximum + RESCALE_THRESHOLD
        factor = ptx.where(stays, 1.0, ptx.exp2(self.maximum - largest))
        return RowSoftmax(ptx.where(stays, self.maximum, largest), self.total * factor), factor


def weigh(scores: Fragment, scale: Value, maximum: Value, polynomial_period: int) -> Fragment:
    """The P of scores whose base-2 logits are `scale` times as large."""
    logits = f32x2.multiply_add(scores, scale, -maximum)
    weights: Fragment = []
    for index in range(len(logits) // 2):
        pair = logits[2 * index : 2 * index + 2]
        if polynomial_period and index % polynomial_period == polynomial_period // 2:
            weights += f32x2.exp2_by_polynomial(pair)
        else:
            weights += [ptx.exp2(x) for x in pair]
    return weights


def scaled_by_key(row: Fragment, scales: Value) -> Fragment:
    """`row` times the float32 values at the shared address `scales`."""
    addresses = (scales + 4 * key for key in range(0, len(row), 4))
    return f32x2.multiply(row, [x for at in addresses for x in ptx.load("shared", at, Float32, 4)])


def masked(scores: Fragment, start: Value, end: Value) -> Fragment:
    """`scores` with -inf outside the columns `[start, end)`, where `start <= end`."""
    result = []
    for first in range(0, len(scores), _WORD_BITS):
        # With `& ~`, the assembler would fold this into every bit test, not unpack it once.
        visible = _bits_from(start - first) - _bits_from(end - first)
        columns = enumerate(scores[first : first + _WORD_BITS])
        result += [ptx.where_bit(visible, bit, score, -math.inf) for bit, score in columns]
    return result


def _bits_from(bit: Value) -> Value:
    text = "{ .reg .s32 count; max.s32 count, $1, 0; shl.b32 $0, -1, count; }"  # 32 or more gives 0
    return ptx.asm(text, bit, results=[Int32], pure=True)[0]
