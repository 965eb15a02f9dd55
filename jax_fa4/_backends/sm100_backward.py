"""Chooses the shape of the Blackwell backward kernel and calls it."""

from __future__ import annotations

import jax

from jax_fa4._backends import plan
from jax_fa4._backends.backward_call import Tiling, run_backward
from jax_fa4._backends.batch import Batch
from jax_fa4._kernels.sm100.backward.config import TILE, BackwardConfig
from jax_fa4._runtime import Target


def backward(
    batch: Batch,
    out: jax.Array,
    lse: jax.Array,
    dout: jax.Array,
    dlse: jax.Array | None,
    target: Target,
) -> tuple[jax.Array, jax.Array | None, jax.Array | None]:
    config = BackwardConfig.choose(batch.q.shape[2], batch.v.shape[2])
    (rows, heads, _), floats = batch.q.shape, TILE * config.width
    dq_accum = (plan.most_tiles(batch.queries, rows, TILE), heads, 1, floats)
    tiling = Tiling(TILE, TILE, dq_accum, dkv_blocks=(2, floats))
    return run_backward("sm100.backward", config, tiling, batch, out, lse, dout, dlse, target)
