"""A bool expression as one bit for each of a thread's scores, which takes few registers.

Where the scores lie along one index and the expression compares that index with a threshold, all
the bits come from a few instructions. `_plan.runs` brings masks into that form.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping

from cutlass import Int32

from jax_fa4._core.expression import Expression
from jax_fa4._core.mods import period_of
from jax_fa4._kernels.common.emitter import Emitter
from jax_fa4._kernels.common.instructions import instruction, signed
from jax_fa4._kernels.common.terms import Terms
from jax_fa4._kernels.hardware import ptx
from jax_fa4._kernels.hardware.ptx import Fragment, Value

WORD_BITS = 32
_LOGIC: dict[str, Callable[..., Value]] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
}
_LEAST_PERIOD = 24  # a shorter one has so many runs that comparing each score is as cheap


class Bits:
    """Bits past the last score are arbitrary."""

    def __init__(self, emitter: Emitter, leaves: Mapping[Expression, Terms]) -> None:
        self._emitter, self._leaves = emitter, leaves
        (self._index,) = (x for x, terms in leaves.items() if len(terms) > 1)
        self._offsets = [int(x.offset) for x in leaves[self._index]]
        self._firsts = range(0, len(self._offsets), WORD_BITS)
        self._known: dict[Expression, Fragment] = {}

    def words(self, x: Expression) -> Fragment:
        if x not in self._known:
            self._known[x] = self._derive(x)
        return self._known[x]

    def _derive(self, x: Expression) -> Fragment:
        if not self._varies(x):
            return [ptx.where(self._first(x), -1, 0)] * len(self._firsts)
        if self._is_run(x):
            return self._run(x.inputs[0], self._first(x.inputs[1]))
        if not self._has_runs(x):
            return _packed(self._emitter.values(x, self._leaves))
        words = zip(*map(self.words, x.inputs), strict=True)
        if x.op == "select":
            return [which & a | ~which & b for which, a, b in words]
        return [_LOGIC[x.op](*inputs) for inputs in words]

    def _is_run(self, x: Expression) -> bool:
        if x.op != "lt" or self._varies(x.inputs[1]):
            return False
        left = x.inputs[0]
        is_periodic = (period_of(left) or 0) >= _LEAST_PERIOD
        return (left.inputs[0] if is_periodic else left) is self._index

    def _has_runs(self, x: Expression) -> bool:
        is_logic = x.op in _LOGIC or x.op == "select"
        return self._is_run(x) or (is_logic and any(map(self._has_runs, x.inputs)))

    def _run(self, left: Expression, limit: Value) -> Fragment:
        """The bits of `left < limit`."""
        first, span = self._first(left), self._offsets[-1] - self._offsets[0]
        if left is self._index:
            return self._within(ptx.clamp(limit, first, first + span + 1) - first)
        period = period_of(left)
        assert period is not None
        limit = ptx.clamp(limit, 0, period) - first
        runs = [self._within(limit)]
        for start in range(period, span + period, period):
            ends = zip(self._within(limit + start), self._within(start - first), strict=True)
            runs.append([through & ~before for through, before in ends])
        return [functools.reduce(operator.or_, words) for words in zip(*runs, strict=True)]

    def _within(self, distance: Value) -> Fragment:
        """The bits of the scores whose index is less than `distance` past the first one's."""
        steps = [x - self._offsets[0] for x in self._offsets]
        distance = instruction("max.s32", "int32", distance, 0)
        if steps == list(range(len(steps))):
            count = distance
        else:  # a wgmma fragment has two of every eight columns
            assert steps == [i // 2 * 8 + i % 2 for i in range(len(steps))]
            count = (distance >> 3 << 1) + instruction("min.s32", "int32", distance & 7, 2)
        counts = [
            instruction("max.s32", "int32", count - i, 0) if i else count for i in self._firsts
        ]
        return [~instruction("shl.b32", "int32", -1, x) for x in counts]  # 0 from 32 places on

    def _first(self, x: Expression) -> Value:
        leaves = {leaf: terms[:1] for leaf, terms in self._leaves.items()}
        return self._emitter.values(x, leaves)[0]

    def _varies(self, x: Expression) -> bool:
        return self._index.leaves <= x.leaves


def where_bits(words: Fragment, values: Fragment, otherwise: float, first: int = 0) -> Fragment:
    """`values`, which have the bits from `first` on, where those are set."""
    places = (divmod(first + i, WORD_BITS) for i in range(len(values)))
    return [
        ptx.where_bit(words[w], bit, x, otherwise)
        for (w, bit), x in zip(places, values, strict=True)
    ]


def _packed(flags: Fragment) -> Fragment:
    words = []
    for first in range(0, len(flags), WORD_BITS):
        word = Int32(0)
        for bit, flag in enumerate(flags[first : first + WORD_BITS]):
            # The assembler would see through an `or`, and keep each flag until its use.
            text = f"@$1 add.s32 $0, $0, {signed(1 << bit)};"
            (word,) = ptx.asm(text, flag, updated=[word], pure=True)
        words.append(word)
    return words
