"""Lays out the arrays that a batch's mods read, and their gradients, for a kernel."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_fa4._core.array_layout import LARGEST_GROUP, MARGIN, WARP_ROWS, WIDEST_BLOCK, ArrayLayout
from jax_fa4._core.expression import Expression, in_order, load, rewrite, substitute
from jax_fa4._core.mods import KEY, POSITION, Mods
from jax_fa4._core.operands import Operands
from jax_fa4._plan.batch import Batch
from jax_fa4._plan.runs import solved_for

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
        elif not (self.has_margins or self.is_interleaved):
            vector = math.gcd(self.shape[-1], vector)
        return ArrayLayout(vector, self.has_margins, self.is_interleaved)

    def apply(self, array: jax.Array) -> jax.Array:
        if self.is_transposed and not self.is_interleaved:
            array = array.swapaxes(-1, -2)
        if self.has_margins:
            return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [self._margins])
        if not self.is_interleaved:
            return array
        rows, columns = self._oriented(*self.shape[-2:])
        matrix, tile, place = _indices((*self.shape[:-2], *_interleaved_shape(rows, columns)))
        row, column = self.layout(array.dtype).element_at(place)
        row = jnp.minimum(tile * WARP_ROWS + row, rows - 1)
        return _take(array, matrix, *self._oriented(row, jnp.minimum(column, columns - 1)))

    def undo(self, array: jax.Array) -> jax.Array:
        if self.is_interleaved:
            matrix, *element = _indices(self.shape)
            row, column = self._oriented(*element)
            place = self.layout(array.dtype).place(row, column)
            return _take(array, matrix, row // WARP_ROWS, place)
        if self.has_margins:
            return array[..., MARGIN : -self._margins[1]]
        return array.swapaxes(-1, -2) if self.is_transposed else array

    @property
    def _margins(self) -> tuple[int, int]:
        return MARGIN, MARGIN + -self.shape[-1] % LARGEST_GROUP

    def _oriented(self, row: Any, column: Any) -> tuple[Any, Any]:
        return (column, row) if self.is_transposed else (row, column)


def _interleaved_shape(rows: int, columns: int) -> tuple[int, int]:
    return -(-rows // WARP_ROWS), (columns + -columns % LARGEST_GROUP + WIDEST_BLOCK) * WARP_ROWS


def _indices(shape: tuple[int, ...]) -> tuple[jax.Array, ...]:
    """Those of each element's matrix, row and column."""
    sizes = math.prod(shape[:-2]), *shape[-2:]
    return tuple(lax.broadcasted_iota(jnp.int32, sizes, axis).reshape(shape) for axis in range(3))


def _take(array: jax.Array, matrix: jax.Array, row: jax.Array, column: jax.Array) -> jax.Array:
    """By one flat index. XLA turns any other form into transposes, which are many times slower."""
    flat = (matrix * array.shape[-2] + row) * array.shape[-1] + column
    return array.ravel().at[flat].get(mode="promise_in_bounds", wrap_negative_indices=False)


class KernelMods(NamedTuple):
    mods: Mods | None
    arrays: Operands
    arrangements: dict[str, Arrangement]

    @property
    def layouts(self) -> tuple[ArrayLayout, ...]:
        return tuple(self.arrangements[name].layout(x.dtype) for name, x in self.arrays.items())


def prepare(
    batch: Batch, along: Expression | None = None, has_fragments: bool = False
) -> KernelMods:
    """A thread's scores lie in rows `along` one index, or none, and may be wgmma fragments."""
    if batch.mods is None:
        return KernelMods(None, {}, {})
    # Only the plan reads a block mask's kinds, so it runs the same kernels as its function.
    mods = batch.mods.map(lambda x: rewrite(x, lambda y: y.inputs[1] if y.op == "sorted" else y))
    if mods.visible is not None and along is not None:
        mods = dataclasses.replace(mods, visible=solved_for(along, mods.visible))
    arrays, arrangements = {}, {}
    for name in mods.arrays:
        array = batch.mod_arrays[name]
        loads = [x for x in in_order(mods.expressions) if x.op == "load" and x.detail == name]
        is_interleaved = (
            has_fragments
            and [x.inputs[-2:] for x in loads] == [(POSITION, KEY)]
            and _has_vectors(array.dtype)
            and math.prod(batch.q.shape[:2]) >= _LEAST_REUSE * math.prod(array.shape[:-1])
            and _has_flat_indices(array.shape)
        )
        if is_transposed := is_interleaved and along is POSITION:
            mods = _transposed(mods, loads[0])
        has_runs = any(_is_run(x.inputs[-1]) for x in loads)
        has_margins = has_runs and not is_interleaved and array.nbytes <= _MOST_PADDED_BYTES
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


def _has_flat_indices(shape: tuple[int, ...]) -> bool:
    """Whether int32 reaches every element, once interleaved either way round."""
    return math.prod([*shape[:-2], *(n + LARGEST_GROUP + WIDEST_BLOCK for n in shape[-2:])]) < 2**31


def _has_vectors(dtype: Any) -> bool:
    return jnp.dtype(dtype).itemsize == 4 or jnp.issubdtype(dtype, jnp.floating)


def _transposed(mods: Mods, element: Expression) -> Mods:
    swapped = load(element.detail, element.dtype, *element.inputs[:-2], KEY, POSITION)
    return mods.map(lambda x: substitute(x, {element: swapped}))
