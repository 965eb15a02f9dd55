"""Solves a mask's comparisons for the index along which a thread's scores lie.

`k // 32 < q // 32` becomes `k < 32 * (q // 32)`. That holds for a run of the thread's scores, so a
kernel finds all their bits from the one threshold, where it would otherwise compare each.
"""

from __future__ import annotations

import numpy as np

from jax_fa4._core.expression import COMPARISONS, Expression, apply, rewrite, select
from jax_fa4._core.mods import LARGEST_INDEX, period_of
from jax_fa4._plan.bounds import StaticBounds


def solved_for(index: Expression, mask: Expression) -> Expression:
    """Equal to `mask`, with `index < t` or `index % m < t` wherever a comparison allows that."""
    solver = _Solver(index)
    return rewrite(mask, lambda x: solver.comparison(x) if x.op in COMPARISONS else x)


class _Unsolvable(Exception):
    pass


class _Solver:
    def __init__(self, index: Expression) -> None:
        # Not the call's own sizes: its kernel should serve every size.
        self._index, self._bounds = index, StaticBounds(LARGEST_INDEX, LARGEST_INDEX)

    def comparison(self, x: Expression) -> Expression:
        left, right = x.inputs
        if left.dtype != "int32" or self._varies(left) == self._varies(right):
            return x
        try:
            if x.op in ("eq", "ne"):
                varying, fixed = x.inputs if self._varies(left) else x.inputs[::-1]
                equal = self._at_most(varying, fixed) & _not(self._below(varying, fixed))
                return equal if x.op == "eq" else _not(equal)
            if self._varies(left):
                return (self._below if x.op == "lt" else self._at_most)(left, right)
            return _not((self._at_most if x.op == "lt" else self._below)(right, left))
        except _Unsolvable:
            return x

    def _at_most(self, x: Expression, limit: Expression) -> Expression:
        return self._below(x, self._exact(self._near(x, limit) + 1))

    def _below(self, x: Expression, limit: Expression) -> Expression:
        """`x < limit`, where `limit` does not vary with the index."""
        if x is self._index or not self._varies(x):
            return x < limit
        limit, inputs = self._near(x, limit), x.inputs
        if x.op in ("add", "sub") and not self._varies(inputs[1]):
            undone = apply("sub" if x.op == "add" else "add", limit, inputs[1])
            return self._below(inputs[0], self._exact(undone))
        if x.op == "add" and not self._varies(inputs[0]):
            return self._below(inputs[1], self._exact(limit - inputs[0]))
        if x.op == "sub" and not self._varies(inputs[0]):
            return _not(self._at_most(inputs[1], self._exact(inputs[0] - limit)))
        if x.op == "neg":
            return _not(self._at_most(inputs[0], -limit))
        if x.op == "abs":
            return self._below(inputs[0], limit) & _not(self._at_most(inputs[0], -limit))
        if x.op in ("min", "max"):
            return apply("or" if x.op == "min" else "and", *(self._below(y, limit) for y in inputs))
        if x.op == "select":
            return select(inputs[0], *(self._below(y, limit) for y in inputs[1:]))
        if divisor := self._floor_divisor(x):
            return self._below(inputs[0], self._exact(limit * divisor))
        if period_of(x) and inputs[0] is self._index:
            return x < limit
        raise _Unsolvable

    def _floor_divisor(self, x: Expression) -> int | None:
        by = x.inputs[-1].value
        if x.op == "shift_right_arithmetic" and by is not None and 0 <= by < 31:
            return 2**by
        is_floor = x.op == "div" and (by or 0) > 0 and self._bounds(x.inputs[0]).low >= 0
        return by if is_floor else None

    def _near(self, x: Expression, limit: Expression) -> Expression:
        """A limit that compares with `x` as `limit` does, and is too small to overflow."""
        low, high = map(int, self._bounds(self._exact(x)))
        if self._bounds(limit).low < 2 * min(low, -1):
            limit = apply("max", limit, low - 1)
        if self._bounds(limit).high > 2 * max(high, 1):
            limit = apply("min", limit, high + 1)
        return limit

    def _exact(self, x: Expression) -> Expression:
        """`x`, if it cannot have wrapped around."""
        low, high = self._bounds(x)
        if low == np.iinfo(np.int32).min or high == np.iinfo(np.int32).max:
            raise _Unsolvable
        return x

    def _varies(self, x: Expression) -> bool:
        return self._index.leaves <= x.leaves


def _not(x: Expression) -> Expression:
    return x.inputs[0] if x.op == "not" else apply("not", x)
