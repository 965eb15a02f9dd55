"""Plans a batch for a general forward kernel of either architecture, and calls it."""

from __future__ import annotations

from typing import Protocol

import jax
import jax.numpy as jnp

from jax_fa4._backends import plan
from jax_fa4._backends.batch import Batch
from jax_fa4._runtime import Target, run_kernel


class Config(Protocol):
    @property
    def queries(self) -> int:
        """In a work item."""

    @property
    def keys(self) -> int:
        """In a block."""


def run_forward(
    kernel: str, config: Config, batch: Batch, target: Target
) -> tuple[jax.Array, jax.Array]:
    """`out` and `lse`."""
    rows, heads, _ = batch.q.shape
    box_rows = plan.box_rows(batch, config.keys)
    tiles = plan.plan_forward(batch, config.queries, box_rows if batch.page_size else 1)
    results = run_kernel(
        kernel,
        target,
        options={"config": config, "box_rows": box_rows, "score_function": batch.score_function},
        inputs={
            "q": batch.q,
            "origins": None,
            "k": batch.k,
            "v": batch.v,
            "table": tiles.table,
            "intervals": tiles.intervals,
            "page_table": batch.page_table,
            "k_scale": scale_or_one(batch, batch.k_scale),
            "v_scale": scale_or_one(batch, batch.v_scale),
            "sinks": batch.sinks,
        },
        outputs={
            "out": jax.ShapeDtypeStruct((rows, heads, batch.v.shape[2]), batch.q.dtype),
            "lse": jax.ShapeDtypeStruct((rows, heads), jnp.float32),
        },
        updated={"counter": jnp.zeros(1, jnp.int32)},
        scalars={"page_size": batch.page_size or 0, **batch.score_scalars},
    )
    return results["out"], results["lse"]


def scale_or_one(batch: Batch, scale: jax.Array | None) -> jax.Array | None:
    """An fp8 cache always gets both scales, which saves three variants of each kernel."""
    if scale is None and batch.k.dtype.itemsize == 1:
        return jnp.ones((1, 1), jnp.float32)
    return scale


def scales_vary_by_key(batch: Batch) -> bool:
    """Whether two keys of one sequence can have different scales: by token, or by page."""
    counts = {len(scale) for scale in (batch.k_scale, batch.v_scale) if scale is not None} - {1}
    return bool(counts) if batch.page_size else len(batch.k) in counts
