"""Serving batches in which prompts stand among decode steps: each sequence gets its own kernel.

A general kernel spends a whole tile of queries on a step's one, for each query head. So the steps
are copied out into a small dense batch, and their results are written over the others' in place.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp

from jax_fa4._backends import decode
from jax_fa4._backends.batch import Batch, Slots
from jax_fa4._runtime import Target

Forward = Callable[[Batch, Target], tuple[jax.Array, jax.Array]]

# Enough for a step with a few drafted tokens, and few enough to leave plain steps at full speed.
STEP_QUERIES = 4
# On a shorter cache, a step wastes less time in the general kernel than the extra launches take.
_LEAST_CAPACITY = 1024


def applies(batch: Batch) -> bool:
    """Whether `batch` may be mixed: servers do that with packed queries on a paged cache."""
    if batch.queries.size is not None or batch.page_table is None:
        return False
    return (batch.keys.size or 0) >= _LEAST_CAPACITY


def forward(batch: Batch, target: Target, general: Forward) -> tuple[jax.Array, jax.Array]:
    """`out` and `lse`."""
    slots, past_the_end = batch.queries, batch.q.shape[0]
    step_queries = jnp.where(slots.used <= STEP_QUERIES, slots.used, 0)
    prompts = replace(batch, queries=replace(slots, used=slots.used - step_queries))

    position = jnp.arange(STEP_QUERIES, dtype=jnp.int32)
    is_real = position < step_queries[:, None]
    rows = jnp.where(is_real, slots.offsets[:-1, None] + position, past_the_end).ravel()
    offsets = jnp.arange(slots.count + 1, dtype=jnp.int32) * STEP_QUERIES
    q, key_start, key_end = jax.tree.map(
        lambda array: jnp.take(array, rows, axis=0, mode="clip"),
        (batch.q, batch.key_start, batch.key_end),
    )
    dense = Slots(offsets, step_queries, STEP_QUERIES)
    steps = replace(batch, q=q, queries=dense, key_start=key_start, key_end=key_end)

    results = zip(general(prompts, target), decode.forward(steps, target), strict=True)
    out, lse = (whole.at[rows].set(part, mode="drop") for whole, part in results)
    return out, lse
