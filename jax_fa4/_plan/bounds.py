"""Interval arithmetic: bounds on an expression over a whole range of scores, from its inputs'.

The bounds are safe but not always tight. A bool's lower bound says that it surely holds, and its
upper bound that it may. A float about which nothing is known, NaN included, is bounded by NaN.
The rules are written once, for NumPy and for `jax.numpy`.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from jax_fa4._core.expression import BlockKind, Dtype, Expression, in_order
from jax_fa4._core.mods import KEY, LARGEST_INDEX, ORIGINS, OWN_HEAD, POSITION, SLOT
from jax_fa4._plan.evaluate import negated

# Each of these rises or falls steadily with each input, so its extremes lie at the corners.
_MONOTONE = {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "neg": "negative",
    "sign": "sign",
    "min": "minimum",
    "max": "maximum",
    "floor": "floor",
    "ceil": "ceil",
    "round": "round",
    **{name: name for name in ("exp2", "log", "tanh", "sqrt")},
}
_MAY_OVERFLOW = ("add", "sub", "mul", "neg")
_FULL_WORD = np.uint32(2**32 - 1)


class Bounds(NamedTuple):
    low: Any
    high: Any


def anything(dtype: Dtype) -> Bounds:
    if dtype == "bool":
        return Bounds(np.False_, np.True_)
    if dtype == "float32":
        return Bounds(np.float32(np.nan), np.float32(np.nan))
    return Bounds(*np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype))


def propagate(xp: ModuleType, x: Expression, inputs: list[Bounds]) -> Bounds:
    """The bounds of `x`, given those of its inputs."""
    if x.op == "const":
        return Bounds(*np.array([x.value] * 2, x.dtype))
    if x.op in _MONOTONE:
        return _monotone(xp, x, inputs)
    rule = _RULES.get(x.op)
    return anything(x.dtype) if rule is None else rule(xp, x, *inputs)


class StaticBounds:
    """The bounds that hold whatever the arrays contain, given the most queries and keys."""

    def __init__(self, queries: int, keys: int) -> None:
        sizes = {POSITION: queries, KEY: keys, SLOT: LARGEST_INDEX, OWN_HEAD: LARGEST_INDEX}
        self._known = {x: Bounds(np.int32(0), np.int32(n - 1)) for x, n in sizes.items()}

    def __call__(self, x: Expression) -> Bounds:
        known = self._known
        for part in in_order([x]) if x not in known else ():
            if part.op == "load" and part.detail == ORIGINS:
                known[part] = Bounds(np.int32(-LARGEST_INDEX), np.int32(LARGEST_INDEX))
            elif part not in known:
                with np.errstate(all="ignore"):
                    known[part] = propagate(np, part, [known[y] for y in part.inputs])
        return known[x]


def _corners(xp: ModuleType, function: Callable[..., Any], inputs: list[Bounds]) -> Bounds:
    values = [function(*corner) for corner in itertools.product(*inputs)]
    return Bounds(functools.reduce(xp.minimum, values), functools.reduce(xp.maximum, values))


def _only_if(xp: ModuleType, holds: Any, bounds: Bounds, dtype: Dtype) -> Bounds:
    return Bounds(*(xp.where(holds, *pair) for pair in zip(bounds, anything(dtype), strict=True)))


def _fits(bounds: Bounds, dtype: Dtype) -> Any:
    """Whether float32 bounds lie within an integer dtype, by more than their rounding."""
    low, high = (np.float32(0.999) * np.float32(x) for x in anything(dtype))
    return (bounds.low >= low) & (bounds.high <= high)


def _monotone(xp: ModuleType, x: Expression, inputs: list[Bounds]) -> Bounds:
    function = negated if x.op == "neg" else getattr(xp, _MONOTONE[x.op])
    bounds = _corners(xp, function, inputs)
    if x.dtype == "float32":
        return _finite(xp, bounds)
    if x.op not in _MAY_OVERFLOW:
        return bounds
    floats = [Bounds(*(xp.asarray(end, np.float32) for end in y)) for y in inputs]
    holds = _fits(_corners(xp, function, floats), x.dtype)
    if x.dtype == "uint32" and x.op == "sub":  # rounding could hide a small negative difference
        holds &= inputs[0].low >= inputs[1].high
    return _only_if(xp, holds, bounds, x.dtype)


def _finite(xp: ModuleType, bounds: Bounds) -> Bounds:
    """Between infinite bounds may lie an `inf - inf` or a `0 * inf` that no corner shows."""
    return _only_if(xp, xp.isfinite(bounds.low) & xp.isfinite(bounds.high), bounds, "float32")


def _less(xp: ModuleType, x: Expression, a: Bounds, b: Bounds) -> Bounds:
    holds, fails = (operator.lt, operator.ge) if x.op == "lt" else (operator.le, operator.gt)
    return Bounds(holds(a.high, b.low), ~fails(a.low, b.high))


def _equal(xp: ModuleType, x: Expression, a: Bounds, b: Bounds) -> Bounds:
    same, apart = (a.low == b.high) & (a.high == b.low), (a.high < b.low) | (b.high < a.low)
    return Bounds(same, ~apart) if x.op == "eq" else Bounds(apart, ~same)


def _logic(xp: ModuleType, x: Expression, a: Bounds, b: Bounds) -> Bounds:
    function = getattr(xp, f"bitwise_{x.op}")
    if x.dtype == "bool":
        return _corners(xp, function, [a, b])
    exact = function(a.low, b.low)
    is_exact = (a.low == a.high) & (b.low == b.high)
    loose = anything(x.dtype)
    if x.op == "and":
        high = xp.minimum(*(xp.where(y.low >= 0, y.high, loose.high) for y in (a, b)))
        loose = _only_if(xp, (a.low >= 0) | (b.low >= 0), Bounds(0 * high, high), x.dtype)
        if (mask := x.inputs[1].value) is not None and mask >= 0 and mask & (mask + 1) == 0:
            in_one_period = a.low & ~b.low == a.high & ~b.low
            loose = _choose(xp, in_one_period, Bounds(a.low & b.low, a.high & b.low), loose)
    return _choose(xp, is_exact, Bounds(exact, exact), loose)


def _choose(xp: ModuleType, condition: Any, if_true: Bounds, if_false: Bounds) -> Bounds:
    return Bounds(*(xp.where(condition, *pair) for pair in zip(if_true, if_false, strict=True)))


def _select(xp: ModuleType, x: Expression, which: Bounds, a: Bounds, b: Bounds) -> Bounds:
    either = Bounds(xp.minimum(a.low, b.low), xp.maximum(a.high, b.high))
    return _choose(xp, which.low, a, _choose(xp, which.high, either, b))


def _abs(xp: ModuleType, x: Expression, a: Bounds) -> Bounds:
    low, high = (
        xp.maximum(xp.maximum(a.low, negated(a.high)), 0 * a.low),
        xp.maximum(negated(a.low), a.high),
    )
    if x.dtype == "uint32":
        return a
    return _only_if(xp, a.low > -(2**31), Bounds(low, high), x.dtype)


def _truncated(xp: ModuleType, dividend: Any, divisor: Any) -> Any:
    divisor = xp.maximum(divisor, xp.ones_like(divisor))
    return xp.where(dividend < 0, negated(negated(dividend) // divisor), dividend // divisor)


def _divide(xp: ModuleType, x: Expression, a: Bounds, b: Bounds) -> Bounds:
    if x.dtype == "float32":
        bounds = _finite(xp, _corners(xp, xp.divide, [a, b]))
        return _only_if(xp, (b.low > 0) | (b.high < 0), bounds, x.dtype)
    bounds = _corners(xp, functools.partial(_truncated, xp), [a, b])
    return _only_if(xp, (b.low > 0) & _negates(x, a), bounds, x.dtype)


def _negates(x: Expression, a: Bounds) -> Any:
    return x.dtype == "uint32" or a.low > -(2**31)


def _remainder(xp: ModuleType, x: Expression, a: Bounds, b: Bounds) -> Bounds:
    if x.dtype == "float32":
        return anything(x.dtype)
    first, last = (_truncated(xp, end, b.low) for end in a)
    most = b.high - 1
    loose = Bounds(
        xp.where(a.low < 0, negated(most), 0 * most), xp.where(a.high > 0, most, 0 * most)
    )
    tight = Bounds(a.low - first * b.low, a.high - first * b.low)
    bounds = _choose(xp, (first == last) & (b.low == b.high), tight, loose)
    return _only_if(xp, (b.low > 0) & _negates(x, a), bounds, x.dtype)


def _shift(xp: ModuleType, x: Expression, a: Bounds, by: Bounds) -> Bounds:
    holds = (by.low == by.high) & (by.low >= 0) & (by.low < 32)
    count = xp.where(holds, by.low, 0 * by.low)
    if x.op == "shift_left":
        bounds = Bounds(a.low << count, a.high << count)
        holds &= (bounds.low >> count == a.low) & (bounds.high >> count == a.high)
        return _only_if(xp, holds, bounds, x.dtype)
    if (x.op == "shift_right_logical") != (x.dtype == "uint32"):  # the top bit matters
        holds &= (a.low >> 31 == 0) & (a.high >> 31 == 0)
    return _only_if(xp, holds, Bounds(a.low >> count, a.high >> count), x.dtype)


def _convert(xp: ModuleType, x: Expression, a: Bounds) -> Bounds:
    floats = Bounds(*(xp.asarray(end, np.float32) for end in a))
    if x.dtype == "float32":
        return floats
    bounds = Bounds(*(xp.asarray(end).astype(x.dtype) for end in a))
    return _only_if(xp, _fits(floats, x.dtype), bounds, x.dtype)


def _round_to(xp: ModuleType, x: Expression, a: Bounds) -> Bounds:
    return _finite(xp, Bounds(*(xp.asarray(end).astype(x.detail).astype(x.dtype) for end in a)))


_RULES: dict[str, Callable[..., Bounds]] = {
    **dict.fromkeys(("lt", "le"), _less),
    **dict.fromkeys(("eq", "ne"), _equal),
    **dict.fromkeys(("and", "or", "xor"), _logic),
    **dict.fromkeys(("shift_left", "shift_right_arithmetic", "shift_right_logical"), _shift),
    "not": lambda xp, x, a: Bounds(~a.high, ~a.low),
    "select": _select,
    "abs": _abs,
    "div": _divide,
    "rem": _remainder,
    "convert": _convert,
    "round_to": _round_to,
    "bit": lambda xp, x, words, _: Bounds(words.low == _FULL_WORD, words.high != 0),
    "sorted": lambda xp, x, kind, _: Bounds(
        kind.low == BlockKind.FULL.value, kind.high != BlockKind.HIDDEN.value
    ),
}
