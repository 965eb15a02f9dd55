"""Plans a decode step for the `sm80` kernels, which cut each sequence's keys into equal splits."""

from __future__ import annotations

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jax_fa4._backends.launch import attention, column_slices, mod_arrays
from jax_fa4._backends.launch.decode import MAX_QUERIES
from jax_fa4._core.mods import KEY
from jax_fa4._core.operands import Operands
from jax_fa4._core.split_kv import ceil_div
from jax_fa4._core.variant import Target
from jax_fa4._kernels.sm80.config import LEAST_SPLIT_KEYS, ForwardConfig
from jax_fa4._plan.batch import Batch
from jax_fa4._plan.tables import most_tiles, plan_decode

# Several times the warps that a GPU holds at once, so that it stays busy with uneven sequences.
_WARPS = 4096


def run(config_for: Callable[[int], ForwardConfig], target: Target, batch: Batch) -> Operands:
    """`config_for` takes the rows that a CTA should have: queries times heads."""
    (rows, heads, _), (key_rows, kv_heads, value_dim) = batch.q.shape, batch.v.shape
    queries = min(batch.queries.size or ceil_div(rows, batch.queries.count), MAX_QUERIES)
    config = config_for(queries * batch.group)
    parts = ceil_div(batch.group, config.queries // queries)
    cta_heads = ceil_div(batch.group, parts)
    if batch.queries.size is None:  # a sequence with more than the mean can use the spare rows
        queries = config.queries // cta_heads
    warps = most_tiles(batch.queries, rows, queries) * kv_heads * parts * config.warps
    splits = max(1, min(_WARPS // warps, (batch.keys.size or key_rows) // LEAST_SPLIT_KEYS))
    if batch.is_invariant:  # or the order of a row's sums would depend on the batch
        splits = 1

    alignment = 1 if batch.mods is None and not batch.is_invariant else config.keys
    plan, _ = plan_decode(batch, queries, config.keys, alignment)
    launch = functools.partial(
        attention.run_attention_kernel,
        "sm80.decode",
        target,
        batch,
        options={"config": config},
        inputs={**attention.forward_inputs(batch), **plan._asdict()},
        mods=mod_arrays.prepare(batch, KEY),
    )
    partials = {
        name: jax.ShapeDtypeStruct((splits * rows, heads, columns), jnp.float32)
        for name, columns in (("partial_out", value_dim), ("partial_softmax", 2))
    }
    results = column_slices.run(
        launch,
        range(0, value_dim, config.value_width),
        outputs=attention.forward_outputs(batch) | partials,
        updated={},
        scalars={"cta_heads": cta_heads, "splits": splits, "page_size": batch.page_size or 0},
    )
    return {name: results[name] for name in ("out", "lse")}
