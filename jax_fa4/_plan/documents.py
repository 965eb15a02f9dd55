"""Gives the long documents in a row of segment ids slots of their own.

Tiles then start where those documents do, and go longest first, as in a packed batch. Tiles that
straddle two documents would cost about a tenth more on documents of a few hundred tokens.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jax_fa4._plan.batch import Batch, Slots
from jax_fa4._plan.scans import running_max

_SPACING = 256  # of the rows that are looked at, which bounds the slots without a search
_SHORTEST = 128  # before a shorter document, the partial tile of a cut costs more than it saves


def split_at_documents(batch: Batch) -> Batch:
    """The same problem, with each row cut before the long documents in it."""
    size = batch.queries.size
    # Mods count keys from the start of the row, and their loads are faster on aligned blocks.
    if batch.documents is None or size is None or size <= _SPACING or batch.mods is not None:
        return batch
    return dataclasses.replace(batch, documents=None, **_split(batch))


@jax.jit
def _split(batch: Batch) -> dict[str, Any]:
    """The fields that change: the slots, and all that counts from the start of one."""
    size, rows = batch.queries.size, len(batch.q)
    assert batch.documents is not None and size is not None
    start, end = (bound.reshape(-1, size)[:, ::_SPACING] for bound in batch.documents)
    cuts = running_max(jnp.where(end - start >= _SHORTEST, start, 0))
    offsets = jnp.append(cuts + batch.queries.offsets[:-1, None], jnp.int32(rows))
    slots = Slots(offsets, jnp.diff(offsets), None)

    # A row's slot starts at the cut of the looked-at row before it, or of the one after. That
    # spares the search in `slot_of`.
    earlier, later = (
        jnp.repeat(x, _SPACING, axis=1)[:, :size]
        for x in (cuts, jnp.concatenate([cuts[:, 1:], cuts[:, -1:]], axis=1))
    )
    slot_start = jnp.where(later <= jnp.arange(size), later, earlier).ravel()
    assert batch.key_start is not None and batch.key_end is not None
    return {
        "queries": slots,
        "keys": slots,
        "key_start": batch.key_start - slot_start,
        "key_end": jnp.maximum(batch.key_end, slot_start) - slot_start,
    }
