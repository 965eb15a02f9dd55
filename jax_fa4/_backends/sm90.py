"""Plans a batch for the general Hopper kernels and calls them."""

from __future__ import annotations

import dataclasses

import jax

from jax_fa4._backends.backward_call import Tiling, run_backward
from jax_fa4._backends.batch import Batch
from jax_fa4._backends.forward_call import run_forward, scales_vary_by_key
from jax_fa4._kernels.sm90.config import STRIP_QUERIES, BackwardConfig, ForwardConfig
from jax_fa4._runtime import Target

_LEAST_DIVISOR = 2.0**-64  # by a smaller scale, lse might leave float32's range


def forward(batch: Batch, target: Target) -> tuple[jax.Array, jax.Array]:
    config = ForwardConfig.choose(batch.q.shape[2], batch.v.shape[2])
    if batch.k.dtype != batch.q.dtype:
        config = config.for_fp8(scales_vary_by_key(batch))
    return run_forward("sm90.forward", config, batch, target)


def backward(
    batch: Batch,
    out: jax.Array,
    lse: jax.Array,
    dout: jax.Array,
    dlse: jax.Array | None,
    target: Target,
) -> tuple[jax.Array, jax.Array | None, jax.Array | None]:
    config = BackwardConfig.choose(batch.q.shape[2], batch.v.shape[2])
    if batch.softcap is None and batch.k.dtype == batch.q.dtype and batch.scale >= _LEAST_DIVISOR:
        config = dataclasses.replace(config, adds_statistics=True)
    (rows, heads, _), (_, columns), warps = batch.q.shape, config.dq_block, 8
    size = batch.queries.size
    spare_rows = STRIP_QUERIES - 1 if size is None else -size % STRIP_QUERIES
    strips = (rows + spare_rows * batch.queries.count) // STRIP_QUERIES
    tiling = Tiling(
        config.queries,
        config.keys,
        dq_accum=(heads, config.key_width // columns, strips, STRIP_QUERIES * columns),
        dkv_blocks=(warps, config.keys * (config.key_width + config.value_width) // warps),
    )
    return run_backward(
        "sm90.backward", config, tiling, batch, out, lse, dout, dlse, target, spare_rows=spare_rows
    )
