"""JAX's elementwise primitives as expressions. One that is not listed here does not compile."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_fa4._core.expression import Dtype, Expression, apply, clip, const, convert, select

Rule = Callable[..., Expression]

_DIRECT = (
    *("add", "sub", "mul", "div", "rem", "neg", "abs", "sign", "min", "max", "floor", "ceil"),
    *("eq", "ne", "lt", "le", "and", "or", "xor", "not", "clz", "population_count"),
    *("shift_left", "shift_right_arithmetic", "shift_right_logical"),
    *("exp2", "log", "tanh", "sqrt", "rsqrt", "sin", "cos"),
)
# These would see the sign or the zeros with which a narrow integer is held in 32 bits.
_NEED_32_BITS = ("clz", "population_count", "shift_right_logical", "bitcast_convert_type")
# Abramowitz and Stegun's 7.1.26 and 4.4.49, which are within 2e-7.
_ERF_TERMS = (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)
_ATAN_TERMS = (
    *(1.0, -0.3333314528, 0.1999355085, -0.1420889944, 0.1065626393),
    *(-0.0752896400, 0.0429096138, -0.0161657367, 0.0028662257),
)


def held_as(dtype: Any) -> Dtype | None:
    """The dtype in which an expression holds values of `dtype`, or None if none does."""
    if dtype == jnp.bool_:
        return "bool"
    if jnp.issubdtype(dtype, jnp.floating):
        return "float32"
    if jnp.issubdtype(dtype, jnp.unsignedinteger) and dtype.itemsize >= 4:
        return "uint32"
    return "int32" if jnp.issubdtype(dtype, jnp.integer) else None


def takes(name: str, dtypes: list[Any]) -> bool:
    """Whether that primitive translates, given the dtypes of its inputs and then its result."""
    if None in map(held_as, dtypes):
        return False
    if name in _NEED_32_BITS:
        return all(dtype.itemsize == 4 for dtype in dtypes)
    return held_as(dtypes[-1]) != "float32" or dtypes[-1].itemsize > 1  # nothing rounds to fp8


def wrapped(x: Expression, dtype: Any) -> Expression:
    """An integer result as a narrow `dtype` would overflow. Floats keep their precision."""
    if x.dtype != "int32" or dtype.itemsize >= 4:
        return x
    bits = jnp.iinfo(dtype).bits
    if jnp.issubdtype(dtype, jnp.unsignedinteger):
        return x & 2**bits - 1
    return apply("shift_left", x, 32 - bits) >> 32 - bits


def _cast(x: Expression, *, new_dtype: Any, **_: Any) -> Expression:
    dtype = held_as(new_dtype)
    assert dtype is not None
    if x.dtype == "float32" and dtype == "int32" and new_dtype.itemsize < 4:
        x = clip(x, jnp.iinfo(new_dtype).min, jnp.iinfo(new_dtype).max)
    x = convert(x, dtype)
    if dtype != "float32" or new_dtype.itemsize >= 4:
        return x
    return rounded_to(x, new_dtype.name)


def rounded_to(x: Expression, format_name: str) -> Expression:
    if x.op == "const":
        return const(np.float32(x.value).astype(jnp.dtype(format_name)), "float32")
    return Expression("round_to", "float32", (x,), format_name)


def _bitcast(x: Expression, *, new_dtype: Any) -> Expression:
    dtype = held_as(new_dtype)
    assert dtype is not None
    return x if x.dtype == dtype else Expression("bitcast", dtype, (x,))


def _select(which: Expression, *cases: Expression) -> Expression:
    if which.dtype == "bool":
        return select(which, cases[-1], cases[0])
    chosen = cases[-1]
    for number in reversed(range(len(cases) - 1)):
        chosen = select(which <= number, cases[number], chosen)
    return chosen


def _integer_power(x: Expression, *, y: int) -> Expression:
    if y < 0:
        return 1 / _integer_power(x, y=-y)
    if y < 2:
        return x if y else const(1, x.dtype)
    half = _integer_power(x, y=y // 2)
    return half * half * (x if y % 2 else 1)


def _power(x: Expression, y: Expression, **_: Any) -> Expression:
    y = convert(y, "float32")
    if y.op == "const" and y.value.is_integer() and abs(y.value) <= 64:
        return _integer_power(x, y=int(y.value))
    log2 = const(math.log2(x.value), "float32") if (x.value or 0) > 0 else None
    size = apply("exp2", y * (log2 or apply("log", apply("abs", x)) * math.log2(math.e)))
    parity = apply("abs", apply("rem", y, 2))
    signed = select(apply("eq", parity, 0), size, select(apply("eq", parity, 1), -size, math.nan))
    return size if log2 else select(apply("eq", y, 0), 1.0, select(x < 0, signed, size))


def _round(x: Expression, *, rounding_method: int) -> Expression:
    nearest_even = apply("round", x)
    is_tie = apply("eq", apply("abs", x - nearest_even), 0.5)
    return (
        nearest_even
        if rounding_method
        else select(is_tie, x + apply("sign", x) * 0.5, nearest_even)
    )


def _exp(x: Expression) -> Expression:
    return apply("exp2", x * math.log2(math.e))


def _polynomial(x: Expression, terms: Sequence[Expression | float]) -> Expression:
    total = terms[-1] if isinstance(terms[-1], Expression) else const(terms[-1], "float32")
    for term in terms[-2::-1]:
        total = total * x + term
    return total


def _erfc(x: Expression) -> Expression:
    t = 1 / (apply("abs", x) * 0.3275911 + 1)
    tail = t * _polynomial(t, _ERF_TERMS) * _exp(-x * x)
    return select(x < 0, -tail + 2, tail)


def _atan(x: Expression) -> Expression:
    size = apply("abs", x)
    within_one = select(size <= 1, size, 1 / size)
    angle = within_one * _polynomial(within_one * within_one, _ATAN_TERMS)
    return apply("sign", x) * select(size <= 1, angle, -angle + math.pi / 2)


def _atan2(y: Expression, x: Expression) -> Expression:
    is_negative = (Expression("bitcast", "int32", (z,)) < 0 for z in (y, x))  # -0.0 counts
    half_turn = select(next(is_negative), const(-math.pi, "float32"), math.pi)
    angle = select(apply("eq", y, 0), 0.0, _atan(y / x))
    return select(next(is_negative), angle + half_turn, angle)


def _asinh(x: Expression) -> Expression:
    return apply("sign", x) * apply("log", apply("abs", x) + apply("sqrt", x * x + 1))


def _ignoring_parameters(rule: Rule) -> Rule:
    """Those only ask for an accuracy, a sharding or an output type."""
    return lambda *inputs, **_: rule(*inputs)


_WITHOUT_PARAMETERS: dict[str, Rule] = {
    **{name: functools.partial(apply, name) for name in _DIRECT},
    **dict.fromkeys(("copy", "copy_p", "stop_gradient", "name"), lambda x: x),
    **dict.fromkeys(("pvary", "reshard", "sharding_constraint"), lambda x: x),
    "add_any": lambda x, y: x + y,
    "gt": lambda x, y: y < x,
    "ge": lambda x, y: y <= x,
    "clamp": lambda low, x, high: clip(x, low, high),
    "select_n": _select,
    "is_finite": lambda x: apply("abs", x) < math.inf,
    "square": lambda x: x * x,
    "one_minus_square": lambda x: -x * x + 1,
    "exp": _exp,
    "expm1": lambda x: _exp(x) - 1,
    "log2": lambda x: apply("log", x) * math.log2(math.e),
    "log1p": lambda x: apply("log", x + 1),
    "logistic": lambda x: 1 / (_exp(-x) + 1),
    "cbrt": lambda x: apply("sign", x) * _exp(apply("log", apply("abs", x)) * (1 / 3)),
    "tan": lambda x: apply("sin", x) / apply("cos", x),
    "sinh": lambda x: (_exp(x) - _exp(-x)) * 0.5,
    "cosh": lambda x: (_exp(x) + _exp(-x)) * 0.5,
    "atanh": lambda x: apply("log", (x + 1) / (-x + 1)) * 0.5,
    "asinh": _asinh,
    "atan": _atan,
    "atan2": _atan2,
    "asin": lambda x: _atan2(x, apply("sqrt", (-x + 1) * (x + 1))),
    "acos": lambda x: _atan2(apply("sqrt", (-x + 1) * (x + 1)), x),
    "acosh": lambda x: apply("log", x + apply("sqrt", x - 1) * apply("sqrt", x + 1)),
    "polynomial": lambda x, *terms: _polynomial(x, terms),
    "erfc": _erfc,
    "erf": lambda x: -_erfc(x) + 1,
}
ELEMENTWISE: dict[str, Rule] = {
    **{name: _ignoring_parameters(rule) for name, rule in _WITHOUT_PARAMETERS.items()},
    "convert_element_type": _cast,
    "bitcast_convert_type": _bitcast,
    "integer_pow": _integer_power,
    "pow": _power,
    "round": _round,
}
