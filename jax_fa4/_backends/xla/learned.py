"""The `xla` backend's derivative of a score function: by the score, and by the arrays it reads."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import lax

from jax_fa4._core.expression import Expression
from jax_fa4._core.mods import SCORE, Mods
from jax_fa4._plan.evaluate import Evaluation, clipped

Gradients = dict[str, jax.Array]


def pull_back(
    mods: Mods,
    evaluate: Evaluation,
    cotangents: jax.Array,
    is_live: jax.Array,
    gradients: Gradients,
    in_order: bool,
) -> tuple[jax.Array, Gradients]:
    """The old scores' cotangents from the new ones', and `gradients` with this block added.

    Where a score is not live, its derivatives may be NaN. `in_order` makes the sums repeatable.
    """

    def times(derivative: Expression) -> jax.Array:
        return jnp.where(is_live, cotangents * evaluate(derivative), 0)

    if mods.derivative is None:
        return _pull_back_opaque(mods, evaluate, cotangents, is_live, gradients)
    gradients = dict(gradients)
    for element, derivative in mods.partials:
        total = gradients[element.detail]
        indices = jnp.broadcast_arrays(*clipped(total, [evaluate(i) for i in element.inputs]))
        shape = (1,) * (cotangents.ndim - indices[0].ndim) + indices[0].shape
        shared = tuple(axis for axis, size in enumerate(shape) if size == 1)
        terms = times(derivative).sum(shared).reshape(indices[0].shape)
        if in_order:
            indices, terms = _summed_by_index(indices, terms, total.shape[0])
        gradients[element.detail] = total.at[tuple(indices)].add(terms, mode="drop")
    return times(mods.derivative), gradients


def _pull_back_opaque(
    mods: Mods,
    evaluate: Evaluation,
    cotangents: jax.Array,
    is_live: jax.Array,
    gradients: Gradients,
) -> tuple[jax.Array, Gradients]:
    """As `pull_back`, through JAX. That would not cancel NaN, so a live score replaces the dead."""
    score, arrays = mods.score, evaluate.arrays
    assert score is not None
    live = jnp.unravel_index(is_live.argmax(), is_live.shape)
    leaves = {
        x: jnp.where(is_live, value, jnp.broadcast_to(value, is_live.shape)[live])
        if value.ndim
        else value
        for x, value in evaluate.values.items()
        if x.op == "leaf"
    }

    def function(scores: jax.Array, learned: Gradients) -> jax.Array:
        return Evaluation({**arrays, **learned}, {**leaves, SCORE: scores})(score)

    learned = {name: arrays[name].astype(jnp.float32) for name in gradients}
    results = jax.vjp(function, leaves[SCORE], learned)[1](jnp.where(is_live, cotangents, 0))
    sums = {
        name: x + jnp.where(is_live.any(), results[1][name], 0) for name, x in gradients.items()
    }
    return jnp.where(is_live, results[0], 0), sums


def _summed_by_index(
    indices: list[jax.Array], terms: jax.Array, nowhere: int
) -> tuple[list[jax.Array], jax.Array]:
    """One term for each index, since a GPU's scatter adds repeated ones in no fixed order."""
    *indices, terms = lax.sort([x.ravel() for x in (*indices, terms)], num_keys=len(indices))
    ends_run = jnp.append(jnp.any(jnp.diff(jnp.stack(indices)) != 0, axis=0), True)

    def join(left: tuple[jax.Array, ...], right: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        return left[0] | right[0], jnp.where(right[0], 0, left[1]) + right[1]

    sums = lax.associative_scan(join, (jnp.roll(ends_run, 1), terms))[1]
    return [jnp.where(ends_run, indices[0], nowhere), *indices[1:]], sums
