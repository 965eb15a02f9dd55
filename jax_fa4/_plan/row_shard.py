"""Restates a batch for a device that holds only some of each sequence's queries."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp

from jax_fa4._plan.batch import Batch, Slots


def narrow_to_shard(whole: Batch, elements: int, total: int, first_row: jax.Array) -> Batch:
    """`whole` has the layout of all `total` rows of each of its mapped `elements`.

    Its operands have only each element's rows from `first_row` on. Diagonals, windows and segments
    depend on a row's place in the whole, so they become key ranges.
    """
    count = len(whole.q) // elements
    element = jnp.arange(elements, dtype=jnp.int32)[:, None]
    first_rows = element * total + first_row
    rows = (first_rows + jnp.arange(count, dtype=jnp.int32)).ravel()
    key_start, key_end = whole.key_intervals(rows, whole.queries.slot_of(rows))

    # Where each slot's real rows lie from the shard's start: perhaps before it, or past its end.
    start = whole.queries.offsets[:-1].reshape(elements, -1) - first_rows
    end = start + whole.queries.used.reshape(elements, -1)
    local_start, local_end = jnp.clip(start, 0, count), jnp.clip(end, 0, count)
    queries = Slots(
        jnp.append(local_start + element * count, jnp.int32(len(whole.q))),
        (local_end - local_start).ravel(),
        None if whole.queries.size is None else count,
    )
    skipped = (local_start - start).ravel()
    return dataclasses.replace(
        whole,
        queries=queries,
        window=(None, None),
        key_start=key_start,
        key_end=key_end,
        documents=None,
        first_queries=skipped if whole.first_queries is None else whole.first_queries + skipped,
    )
