"""Chooses the shape of the general Blackwell forward kernel and calls it."""

from __future__ import annotations

import jax

from jax_fa4._backends.batch import Batch
from jax_fa4._backends.forward_call import run_forward, scales_vary_by_key
from jax_fa4._kernels.sm100.config import ForwardConfig
from jax_fa4._runtime import Target


def forward(batch: Batch, target: Target) -> tuple[jax.Array, jax.Array]:
    config = ForwardConfig.choose(
        batch.q.shape[2],
        batch.v.shape[2],
        target.arch,
        fp8=batch.k.dtype.itemsize == 1,
        scales_by_key=scales_vary_by_key(batch),
    )
    return run_forward("sm100.forward", config, batch, target)
