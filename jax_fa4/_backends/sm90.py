"""Plans a batch for the general Hopper kernels and calls them."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from jax_fa4._backends import plan
from jax_fa4._backends.backward_call import Tiling, run_backward
from jax_fa4._backends.batch import Batch
from jax_fa4._kernels.sm90.config import BackwardConfig, ForwardConfig
from jax_fa4._runtime import Target, run_kernel


def forward(batch: Batch, target: Target) -> tuple[jax.Array, jax.Array]:
    (rows, heads, head_dim), value_dim = batch.q.shape, batch.v.shape[2]
    config = ForwardConfig.choose(head_dim, value_dim)
    box_rows = plan.box_rows(batch, config.keys)
    tiles = plan.plan_forward(batch, config.queries, box_rows if batch.page_size else 1)
    results = run_kernel(
        "sm90.forward",
        target,
        options={"config": config, "box_rows": box_rows},
        inputs={
            "q": batch.q,
            "k": batch.k,
            "v": batch.v,
            "table": tiles.table,
            "intervals": tiles.intervals,
            "page_table": batch.page_table,
            "sinks": batch.sinks,
        },
        outputs={
            "out": jax.ShapeDtypeStruct((rows, heads, value_dim), batch.q.dtype),
            "lse": jax.ShapeDtypeStruct((rows, heads), jnp.float32),
        },
        updated={"counter": jnp.zeros(1, jnp.int32)},
        scalars={"page_size": batch.page_size or 0, **batch.score_scalars},
    )
    return results["out"], results["lse"]


def backward(
    batch: Batch,
    out: jax.Array,
    lse: jax.Array,
    dout: jax.Array,
    dlse: jax.Array | None,
    target: Target,
) -> tuple[jax.Array, jax.Array | None, jax.Array | None]:
    config = BackwardConfig.choose(batch.q.shape[2], batch.v.shape[2])
    warpgroups, warps = 2, 8
    tiling = Tiling(
        config.queries,
        config.keys,
        dq_blocks=(warpgroups, config.queries * config.key_width // warpgroups),
        dkv_blocks=(warps, config.keys * (config.key_width + config.value_width) // warps),
    )
    return run_backward("sm90.backward", config, tiling, batch, out, lse, dout, dlse, target)
