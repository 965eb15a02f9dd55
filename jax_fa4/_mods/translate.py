"""Translates a jaxpr on scalars into expressions.

JAX indexes an array by slicing it and reshaping the slice. So every value here is a function from
an index to the expression of that element, and such steps only change the index.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax
from jax.extend import core

from jax_fa4._core.expression import Expression, apply, clip, const, convert, load, select
from jax_fa4._mods import primitives

Index = tuple[Expression, ...]
Elements = Callable[[Index], Expression]
Capture = Callable[[Any], str]  # makes an array an operand, and returns its name

_ZERO = const(0, "int32")
_MOST_CASES = 32
_WRAPPERS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "custom_jvp_call": "call_jaxpr"}


class UntranslatableError(Exception):
    """Its message names what the function used."""


def array_elements(name: str, dtype: Any) -> Elements:
    held = primitives.held_as(dtype)
    if held is None:
        raise UntranslatableError(f"an array of {dtype}")
    return lambda index: load(name, held, *index)


def scalar(x: Expression) -> Elements:
    return lambda _: x


def translate(jaxpr: core.Jaxpr, inputs: Sequence[Elements], capture: Capture) -> list[Elements]:
    """`inputs` are for the jaxpr's constants and then its arguments."""
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

    def read(atom: Any) -> Elements:
        return (
            _known(atom.val, atom.aval, capture) if isinstance(atom, core.Literal) else values[atom]
        )

    for equation in jaxpr.eqns:
        operands, name = [read(x) for x in equation.invars], equation.primitive.name
        if name in _WRAPPERS:
            inner = equation.params[_WRAPPERS[name]]
            pairs = zip(inner.consts, inner.jaxpr.constvars, strict=True)
            consts = [_known(x, variable.aval, capture) for x, variable in pairs]
            results = translate(inner.jaxpr, consts + operands, capture)
        elif name in primitives.ELEMENTWISE or name in _INDEXING:
            rule = _INDEXING.get(name, _elementwise)
            results = [functools.cache(functools.partial(rule, equation, operands))]
        else:
            raise UntranslatableError(f"the primitive {name}")
        values.update(zip(equation.outvars, results, strict=True))
    return [read(x) for x in jaxpr.outvars]


def _known(value: Any, kind: Any, capture: Capture) -> Elements:
    if kind.shape == () and (dtype := primitives.held_as(kind.dtype)) is not None:
        return scalar(const(np.asarray(value), dtype))
    return array_elements(capture(value), kind.dtype)


def _elementwise(equation: Any, operands: list[Elements], index: Index) -> Expression:
    name, (result,) = equation.primitive.name, equation.outvars
    dtypes = [x.aval.dtype for x in (*equation.invars, result)]
    if not primitives.takes(name, dtypes):
        raise UntranslatableError(f"the primitive {name} from {dtypes[0]} to {dtypes[-1]}")
    pairs = zip(operands, equation.invars, strict=True)
    inputs = [operand(_within(index, x.aval.shape)) for operand, x in pairs]
    return primitives.wrapped(primitives.ELEMENTWISE[name](*inputs, **equation.params), dtypes[-1])


def _within(index: Sequence[Expression], shape: Sequence[int]) -> Index:
    """The index into an operand that broadcasts."""
    return tuple(_ZERO if size == 1 else i for i, size in zip(index, shape, strict=False))


def _broadcast(equation: Any, operands: list[Elements], index: Index) -> Expression:
    kept = [index[axis] for axis in equation.params["broadcast_dimensions"]]
    return operands[0](_within(kept, equation.invars[0].aval.shape))


def _reshape(equation: Any, operands: list[Elements], index: Index) -> Expression:
    old, new = equation.invars[0].aval.shape, equation.outvars[0].aval.shape
    if equation.primitive.name == "reshape" and equation.params["dimensions"] is not None:
        raise UntranslatableError("the primitive reshape with dimensions")
    if [size for size in old if size != 1] == [size for size in new if size != 1]:
        varying = (i for i, size in zip(index, new, strict=True) if size != 1)
        return operands[0](tuple(_ZERO if size == 1 else next(varying) for size in old))
    flat = sum((i * math.prod(new[axis + 1 :]) for axis, i in enumerate(index)), _ZERO)
    quotients = (flat / math.prod(old[axis + 1 :]) for axis in range(len(old)))
    return operands[0](tuple(apply("rem", *pair) for pair in zip(quotients, old, strict=True)))


def _transpose(equation: Any, operands: list[Elements], index: Index) -> Expression:
    return operands[0](tuple(index[axis] for axis in np.argsort(equation.params["permutation"])))


def _reverse(equation: Any, operands: list[Elements], index: Index) -> Expression:
    axes, sizes = equation.params["dimensions"], equation.invars[0].aval.shape
    return operands[0](tuple(-i + (sizes[a] - 1) if a in axes else i for a, i in enumerate(index)))


def _slice(equation: Any, operands: list[Elements], index: Index) -> Expression:
    starts, strides = equation.params["start_indices"], equation.params["strides"]
    terms = zip(index, starts, strides or [1] * len(starts), strict=True)
    return operands[0](tuple(i * stride + start for i, start, stride in terms))


def _dynamic_slice(equation: Any, operands: list[Elements], index: Index) -> Expression:
    rooms = np.subtract(equation.invars[0].aval.shape, equation.params["slice_sizes"])
    terms = zip(index, operands[1:], rooms, strict=True)
    return operands[0](tuple(i + _clamped(start(()), room) for i, start, room in terms))


def _gather(equation: Any, operands: list[Elements], index: Index) -> Expression:
    numbers, (array, starts) = equation.params["dimension_numbers"], operands
    if numbers.operand_batching_dims:
        raise UntranslatableError("the primitive gather with batch axes")
    rooms = np.subtract(equation.invars[0].aval.shape, equation.params["slice_sizes"])
    offsets = (index[axis] for axis in numbers.offset_dims)
    source = [
        _ZERO if a in numbers.collapsed_slice_dims else next(offsets) for a in range(len(rooms))
    ]
    batch = tuple(i for axis, i in enumerate(index) if axis not in numbers.offset_dims)
    inside = const(True, "bool")
    for place, axis in enumerate(numbers.start_index_map):
        start = convert(starts((*batch, const(place, "int32"))), "int32")
        source[axis] += _clamped(start, rooms[axis])
        inside &= (start >= 0) & (start <= rooms[axis])
    element = array(tuple(source))
    if equation.params["mode"] is not lax.GatherScatterMode.FILL_OR_DROP:
        return element
    return select(inside, element, equation.params["fill_value"])


def _clamped(start: Expression, room: int) -> Expression:
    if not isinstance(room, int | np.integer):
        raise UntranslatableError("an array of symbolic shape")
    if room == 0:
        return _ZERO
    return convert(clip(start, 0, room), "int32")


def _concatenate(equation: Any, operands: list[Elements], index: Index) -> Expression:
    axis, first, element = equation.params["dimension"], 0, None
    for operand, x in zip(operands, equation.invars, strict=True):
        if size := x.aval.shape[axis]:
            own = operand(
                (*index[:axis], clip(index[axis] - first, 0, size - 1), *index[axis + 1 :])
            )
            element = own if element is None else select(index[axis] < first, element, own)
            first += size
    assert element is not None
    return element


def _stack(equation: Any, operands: list[Elements], index: Index) -> Expression:
    axis = equation.params["axis"]
    cases = (operand((*index[:axis], *index[axis + 1 :])) for operand in operands)
    return primitives.ELEMENTWISE["select_n"](index[axis], *cases)


def _first_true(equation: Any, operands: list[Elements], index: Index) -> Expression:
    """`argmax` of a few bools, which is how `jnp.select` finds its case."""
    (axis,), flags = equation.params["axes"], equation.invars[0].aval
    if flags.dtype != bool or flags.shape[axis] > _MOST_CASES:
        raise UntranslatableError("the primitive argmax")
    found = _ZERO
    for number in (const(n, "int32") for n in reversed(range(flags.shape[axis]))):
        found = select(operands[0]((*index[:axis], number, *index[axis:])), number, found)
    return found


def _iota(equation: Any, operands: list[Elements], index: Index) -> Expression:
    cast = primitives.ELEMENTWISE["convert_element_type"]
    return cast(index[equation.params["dimension"]], new_dtype=equation.params["dtype"])


_INDEXING = {
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "squeeze": _reshape,
    "transpose": _transpose,
    "rev": _reverse,
    "slice": _slice,
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "concatenate": _concatenate,
    "stack": _stack,
    "argmax": _first_true,
    "iota": _iota,
}
