"""Tells the TMA kernels where the rows of a pool of pages lie, so that they read it in place.

In every layout, the tokens of a page and the heads of a token have one stride each, and pages start
a whole number of pages' rows apart. So a pool is a `[rows, heads, dim]` array with other strides,
and with gaps, into which a table of other page numbers points.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import jax.numpy as jnp

from jax_fa4._plan.batch import Batch
from jax_fa4._plan.pool_view import PoolView

# TMA fills in zeros for this page. It addresses a box by its end, so -1 could reach row 0.
_OUTSIDE = -2


def addressed(batch: Batch) -> Batch:
    """With the table that the kernels read."""
    table: Any = batch.page_table
    if table is None or batch.freed_pages is None:
        return batch
    if isinstance(k := batch.k, PoolView):
        table = k.vector_of(table) // (k.page_size * k.strides.token)
    return dataclasses.replace(batch, page_table=jnp.where(batch.freed_pages, _OUTSIDE, table))


def arrays(batch: Batch) -> dict[str, Any]:
    """The kernel's inputs that are not the batch's operands as they stand."""
    stored = {name: x.stored for name, x in batch.operands.items() if isinstance(x, PoolView)}
    # The columns after V's only reach columns of the output that are not stored.
    return stored | ({"v": stored.get("k", batch.k)} if batch.shares_value else {})


def scalars(batch: Batch) -> dict[str, int]:
    """For `_kernels.common.pool`."""
    k, v = batch.k, batch.v
    if not isinstance(k, PoolView) or not isinstance(v, PoolView):
        return {}
    by, last_page = k.strides, len(k) // k.page_size - 1
    words = {
        "pool_rows": int(k.vector_of(last_page)) // by.token + k.page_size,
        "pool_heads": k.shape[1],
        "pool_first_value": v.first,
        **{f"pool_{axis}_stride": x for axis, x in by._asdict().items()},
    }
    for name in ("k_scale", "v_scale"):
        if isinstance(scale := batch.operands.get(name), PoolView):
            words |= {f"{name}_{axis}_stride": x for axis, x in scale.strides._asdict().items()}
    return words
