"""Serving batches in which prompts stand among decode steps: each sequence gets its own kernel.

A general kernel spends a whole tile of queries on a step's one, for each query head. So the steps
are copied out into a small dense batch, and their results are written over the others' in place.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import jax.numpy as jnp

from jax_fa4._backends.launch.attention import Keywords
from jax_fa4._core.operands import Operands
from jax_fa4._core.split_kv import STEP_PREFIX
from jax_fa4._core.variant import Target
from jax_fa4._plan.batch import Batch, Slots
from jax_fa4._runtime import run_kernel

RunParts = Callable[[Batch, Batch], tuple[Operands, Operands]]  # the prompts, and the steps

# Enough for a step with a few drafted tokens, and few enough to leave plain steps at full speed.
STEP_QUERIES = 4
# On a shorter cache, a step wastes less time in the general kernel than the extra launches take.
_LEAST_CAPACITY = 1024


def applies(batch: Batch) -> bool:
    """Whether `batch` may be mixed: servers do that with packed queries on a paged cache."""
    if batch.queries.size is not None or batch.page_table is None:
        return False
    return (batch.keys.size or 0) >= _LEAST_CAPACITY


def run(batch: Batch, run_parts: RunParts) -> Operands:
    slots, past_the_end = batch.queries, batch.q.shape[0]
    step_queries = jnp.where(slots.used <= STEP_QUERIES, slots.used, 0)
    prompt_slots = replace(slots, used=slots.used - step_queries, left_out=STEP_QUERIES)

    position = jnp.arange(STEP_QUERIES, dtype=jnp.int32)
    sizes = jnp.diff(slots.offsets)
    is_written = position < jnp.where(sizes <= STEP_QUERIES, sizes, step_queries)[:, None]
    rows = jnp.where(is_written, slots.offsets[:-1, None] + position, past_the_end).ravel()
    offsets = jnp.arange(slots.count + 1, dtype=jnp.int32) * STEP_QUERIES
    steps = batch.take_rows(rows, Slots(offsets, step_queries, STEP_QUERIES))
    whole, part = run_parts(replace(batch, queries=prompt_slots), steps)
    return {name: whole[name].at[rows].set(part[name], mode="drop") for name in whole}


def run_together(
    kernel: str, target: Target, prompts: Keywords, steps: Keywords
) -> tuple[Operands, Operands]:
    """One custom call for both parts, in which their kernels can overlap."""
    given = {
        kind: {**own, **{STEP_PREFIX + name: x for name, x in steps.get(kind, {}).items()}}
        for kind, own in prompts.items()
    }
    results = run_kernel(kernel, target, **given)
    whole, part = ({x: results[prefix + x] for x in ("out", "lse")} for prefix in ("", STEP_PREFIX))
    return whole, part
