"""Traces the user's score and mask functions, and differentiates the former."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from jax_fa4._core.expression import (
    Dtype,
    Expression,
    const,
    convert,
    in_order,
    leaf,
    load,
    rewrite,
)
from jax_fa4._core.mods import BATCH, HEAD, QUERY, SCORE, WHOLE_KEY, Mods, Opaque, Partial
from jax_fa4._core.operands import CAPTURED
from jax_fa4._mods import primitives
from jax_fa4._mods.translate import UntranslatableError, array_elements, scalar, translate

_INDICES = (BATCH, HEAD, QUERY, WHOLE_KEY)
_SCORE_TANGENT = leaf("tangent", "float32")
_TANGENT_OF = "tangent of "  # and an array's name
_NOTHING = leaf("no tangent", "float32")  # unlike a 0, it also cancels an infinite factor


@dataclasses.dataclass
class Captured:
    """The arrays that a call's functions close over, by operand name."""

    arrays: dict[str, Any] = dataclasses.field(default_factory=dict)

    def add(self, array: Any) -> str:
        known = [name for name, other in self.arrays.items() if other is array]
        return known[0] if known else self.append(array)

    def append(self, array: Any) -> str:
        name = f"{CAPTURED}{len(self.arrays)}"
        self.arrays[name] = array
        return name


def trace_mask(mask_mod: Any, captured: Captured) -> Expression:
    closed = _trace("mask_mod", "b, h, q, k", mask_mod, _INDICES)
    if (dtype := _result_dtype(closed)) != jnp.bool_:
        raise TypeError(f"mask_mod returns {dtype}; it must return a bool")
    names = [captured.add(x) for x in closed.consts]
    try:
        return _translated(closed.jaxpr, names, _INDICES, captured)[0]
    except UntranslatableError as error:
        return _call(closed.jaxpr, names, _INDICES, "bool", f"mask_mod uses {error}")


def trace_score(score_mod: Any, captured: Captured) -> Mods:
    closed = _trace("score_mod", "s, b, h, q, k", score_mod, (SCORE, *_INDICES))
    if not jnp.issubdtype(dtype := _result_dtype(closed), jnp.floating):
        raise TypeError(f"score_mod returns {dtype}; it must return a float")
    names, inputs = [captured.add(x) for x in closed.consts], (SCORE, *_INDICES)
    try:
        score = convert(_translated(closed.jaxpr, names, inputs, captured)[0], "float32")
        tangent = _tangent(closed.jaxpr, names, captured)
    except UntranslatableError as error:
        return Mods(_call(closed.jaxpr, names, inputs, "float32", f"score_mod uses {error}"))
    loads = [x for x in in_order([tangent]) if _is_tangent(x) and x.op == "load"]
    partials = tuple(
        Partial(load(x.detail.removeprefix(_TANGENT_OF), x.dtype, *x.inputs), _by(x, tangent))
        for x in loads
    )
    return Mods(score, _by(_SCORE_TANGENT, tangent), partials)


def _result_dtype(closed: Any) -> Any:
    return closed.out_avals[0].dtype


def _trace(keyword: str, signature: str, function: Any, inputs: Sequence[Expression]) -> Any:
    if not callable(function):
        raise TypeError(f"{keyword} is {function!r}; it must be a function of ({signature})")
    scalars = [jax.ShapeDtypeStruct((), x.dtype) for x in inputs]
    try:
        # JAX keeps a function's trace, and with it the arrays that its globals held at the time.
        closed, result = jax.make_jaxpr(lambda *x: function(*x), return_shape=True)(*scalars)
    except TypeError as error:
        error.add_note(f"It is called as {keyword}({signature}), with scalars.")
        raise
    if getattr(result, "shape", None) != ():
        raise ValueError(f"{keyword}({signature}) returns {result}; it must return one scalar")
    return closed


def _translated(
    jaxpr: Any, names: Sequence[str], inputs: Sequence[Expression], captured: Captured
) -> list[Expression]:
    """The jaxpr's results. Its first inputs are the named arrays."""
    pairs = zip(names, [*jaxpr.constvars, *jaxpr.invars], strict=False)
    arrays = [array_elements(name, variable.aval.dtype) for name, variable in pairs]
    return [x(()) for x in translate(jaxpr, [*arrays, *map(scalar, inputs)], captured.add)]


def _evaluate(jaxpr: Any, arrays: Sequence[Any], *scalars: Any) -> Any:
    # Operands hold 64-bit and fp8 arrays in 32 bits.
    pairs = zip(arrays, jaxpr.constvars, strict=True)
    return jax.core.eval_jaxpr(jaxpr, [x.astype(var.aval.dtype) for x, var in pairs], *scalars)[0]


def _call(
    jaxpr: core.Jaxpr, names: list[str], inputs: tuple[Expression, ...], dtype: Dtype, reason: str
) -> Expression:
    opaque = Opaque(functools.partial(_evaluate, jaxpr), tuple(names), reason)
    return Expression("call", dtype, inputs, opaque)


def _tangent(jaxpr: core.Jaxpr, names: list[str], captured: Captured) -> Expression:
    """The new score's tangent, from those of the score and of the float arrays.

    JAX derives it, so `custom_jvp` and `stop_gradient` count. Forward mode reads an array's tangent
    just as the function reads the array, where reverse mode would have to write to one.
    """
    avals: list[Any] = [x.aval for x in jaxpr.constvars]
    kinds = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in avals]
    floats = [i for i, kind in enumerate(kinds) if primitives.held_as(kind.dtype) == "float32"]

    def push_forward(arrays: list[Any], tangents: list[Any], ds: Any, s: Any, *indices: Any) -> Any:
        def score(varied: list[Any], s: Any) -> Any:
            given = dict(enumerate(arrays)) | dict(zip(floats, varied, strict=True))
            return _evaluate(jaxpr, list(given.values()), s, *indices)

        return jax.jvp(score, ([arrays[i] for i in floats], s), (tangents, ds))[1]

    inputs = (_SCORE_TANGENT, SCORE, *_INDICES)
    scalars = [jax.ShapeDtypeStruct((), x.dtype) for x in inputs]

    closed = jax.make_jaxpr(push_forward)(kinds, [kinds[i] for i in floats], *scalars)
    own = [captured.add(x) for x in closed.consts]
    tangents = [_TANGENT_OF + names[i] for i in floats]
    return _translated(closed.jaxpr, [*own, *names, *tangents], inputs, captured)[0]


def _is_tangent(x: Expression) -> bool:
    return x is _SCORE_TANGENT or (x.op == "load" and x.detail.startswith(_TANGENT_OF))


def _by(source: Expression, tangent: Expression) -> Expression:
    """The factor of `source` in `tangent`, which is linear in all the tangents."""
    zero = const(0, "float32")

    def rule(x: Expression) -> Expression:
        if _is_tangent(x):
            return const(1, "float32") if x is source else _NOTHING
        if x.op == "round_to" and x.inputs[0].op == "const":
            return x.inputs[0]
        if _NOTHING not in x.inputs:
            return x
        if x.op not in ("add", "sub", "select") or set(x.inputs[-2:]) == {_NOTHING}:
            return _NOTHING
        return rewrite(x, lambda y: zero if y is _NOTHING else y)

    factor = rewrite(tangent, rule)
    return zero if factor is _NOTHING else factor
