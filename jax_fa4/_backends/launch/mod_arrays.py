"""Lays out the arrays that a batch's mods read, and their gradients, for a kernel."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_fa4._core.array_layout import LARGEST_GROUP, MARGIN, ArrayLayout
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
        elif not self.has_margins:
            vector = math.gcd(self.shape[-1], vector)
        return ArrayLayout(vector, self.has_margins, self.is_interleaved)

    def apply(self, array: jax.Array) -> jax.Array:
        array = self._transposed(array)
        if self.has_margins:
            array = jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [self._margins])
        return _take(array, self._sources(array)) if self.is_interleaved else array

    def undo(self, array: jax.Array) -> jax.Array:
        real = slice(MARGIN, -self._margins[1]) if self.has_margins else slice(None)
        if self.is_interleaved:
            return self._transposed(_take(array, np.argsort(self._sources(array))[real]))
        return array[..., real]

    @property
    def _margins(self) -> tuple[int, int]:
        return MARGIN, MARGIN + -self.shape[-2 if self.is_transposed else -1] % LARGEST_GROUP

    def _sources(self, array: jax.Array) -> np.ndarray:
        """Where each element of an interleaved row comes from."""
        groups = np.arange(array.shape[-1]).reshape(-1, self.layout(array.dtype).vector // 2, 4, 2)
        return groups.swapaxes(1, 2).ravel()

    def _transposed(self, array: jax.Array) -> jax.Array:
        if not self.is_transposed:
            return array
        # Fused with the interleaving, a transpose would lose its coalesced accesses.
        alone = lax.optimization_barrier if array.nbytes > _MOST_PADDED_BYTES else lambda x: x
        return alone(alone(array).swapaxes(-1, -2))


def _take(array: jax.Array, columns: np.ndarray) -> jax.Array:
    """XLA's transposes are many times slower than this, with axes as short as a group's."""
    return array.at[..., columns.astype(np.int32)].get(mode="promise_in_bounds")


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
        )
        if is_transposed := is_interleaved and along is POSITION:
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
