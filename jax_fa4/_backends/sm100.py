"""Chooses the shape of the general Blackwell forward kernel and calls it."""

from __future__ import annotations

import functools
import logging

import jax

from jax_fa4._backends.batch import Batch
from jax_fa4._backends.forward_call import run_forward, scales_vary_by_key
from jax_fa4._kernels.sm100.forward.config import ForwardConfig
from jax_fa4._runtime import Target, local_architecture


def forward(batch: Batch, target: Target) -> tuple[jax.Array, jax.Array]:
    config = ForwardConfig.choose(
        batch.q.shape[2],
        batch.v.shape[2],
        target.arch,
        fp8=batch.k.dtype.itemsize == 1,
        scales_by_key=scales_vary_by_key(batch),
    )
    return run_forward("sm100.forward", config, batch, target)


def note_use(target: Target) -> None:
    """Tells the owner of a Blackwell card, once, how far its kernels have been tested."""
    if target.arch != "sm_90a" and not target.interpret and local_architecture() == target.arch:
        _log_first_use()


@functools.cache
def _log_first_use() -> None:
    logging.getLogger("jax_fa4").warning(
        "jax_fa4's Blackwell kernels are tested in a simulator and have not yet run on a B200. "
        "`python -m jax_fa4 check` and `python -m jax_fa4 bench` are all that it takes to test "
        "and time them on this card."
    )
