"""Lays out the arrays that a batch's mods read, and their gradients, for a kernel."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_fa4._core.array_layout import LARGEST_GROUP, MARGIN, ArrayLayout
from jax_fa4._core.expression import Expression, in_order, load, rewrite, substitute
from jax_fa4._core.mods import KEY, POSITION, Mods
from jax_fa4._core.operands import Operands
from jax_fa4._plan.batch import Batch

_VECTOR_BYTES = 16
_MOST_PADDED_BYTES = 4 << 20  # a larger array would take longer to copy than its guards do
_LEAST_REUSE = 4  # of each element, for a copy in the order of a fragment to pay


class Arrangement(NamedTuple):
    """What the host does to one array, or to one of its shape and another dtype."""

    shape: tuple[int, ...]
    has_runs: bool  # whether a thread's elements lie at fixed distances along the last axis
    has_margins: bool
    is_interleaved: bool
    is_transposed: bool

    def layout(self, dtype: Any) -> ArrayLayout:
        vector = _VECTOR_BYTES // jnp.dtype(dtype).itemsize
        if not (self.has_runs and _has_vectors(dtype)):
            vector = 1
        elif not self.has_margins:
            vector = math.gcd(self.shape[-1], vector)
        return ArrayLayout(vector, self.has_margins, self.is_interleaved)

    def apply(self, array: jax.Array) -> jax.Array:
        if self.is_transposed:
            array = array.swapaxes(-1, -2)
        if self.has_margins:
            ends = MARGIN, MARGIN + -array.shape[-1] % LARGEST_GROUP
            array = jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [ends])
        if not self.is_interleaved:
            return array
        pairs = self.layout(array.dtype).vector // 2
        return (
            array.reshape(*array.shape[:-1], -1, pairs, 4, 2).swapaxes(-2, -3).reshape(array.shape)
        )

    def undo(self, array: jax.Array) -> jax.Array:
        original = jax.ShapeDtypeStruct(self.shape, array.dtype)
        return jax.linear_transpose(self.apply, original)(array)[0]


class KernelMods(NamedTuple):
    mods: Mods | None
    arrays: Operands
    arrangements: dict[str, Arrangement]

    @property
    def layouts(self) -> tuple[ArrayLayout, ...]:
        return tuple(self.arrangements[name].layout(x.dtype) for name, x in self.arrays.items())


def prepare(batch: Batch, fragment_columns: Expression | None = None) -> KernelMods:
    """`fragment_columns` is the index along the columns of the kernel's wgmma fragments, if any."""
    if batch.mods is None:
        return KernelMods(None, {}, {})
    # Only the plan reads a block mask's kinds, so it runs the same kernels as its function.
    mods = batch.mods.map(lambda x: rewrite(x, lambda y: y.inputs[1] if y.op == "sorted" else y))
    arrays, arrangements = {}, {}
    for name in mods.arrays:
        array = batch.mod_arrays[name]
        loads = [x for x in in_order(mods.expressions) if x.op == "load" and x.detail == name]
        is_interleaved = (
            fragment_columns is not None
            and [x.inputs[-2:] for x in loads] == [(POSITION, KEY)]
            and _has_vectors(array.dtype)
            and math.prod(batch.q.shape[:2]) >= _LEAST_REUSE * math.prod(array.shape[:-1])
        )
        if is_transposed := is_interleaved and fragment_columns is POSITION:
            mods = _transposed(mods, loads[0])
        has_runs = any(_is_run(x.inputs[-1]) for x in loads)
        has_margins = is_interleaved or (has_runs and array.nbytes <= _MOST_PADDED_BYTES)
        arrangements[name] = Arrangement(
            array.shape, has_runs, has_margins, is_interleaved, is_transposed
        )
        arrays[name] = arrangements[name].apply(
            array.astype(jnp.uint8) if array.dtype == bool else array
        )
    return KernelMods(mods, arrays, arrangements)


def _is_run(index: Expression) -> bool:
    ops = {x.op for x in in_order([index]) if x.leaves & {"position", "key"}}
    return bool(ops) and ops <= {"leaf", "add", "sub", "neg", "shift_right_arithmetic"}


def _has_vectors(dtype: Any) -> bool:
    return jnp.dtype(dtype).itemsize == 4 or jnp.issubdtype(dtype, jnp.floating)


def _transposed(mods: Mods, element: Expression) -> Mods:
    swapped = load(element.detail, element.dtype, *element.inputs[:-2], KEY, POSITION)
    return mods.map(lambda x: substitute(x, {element: swapped}))
