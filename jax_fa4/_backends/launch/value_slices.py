"""A backward pass whose V is too wide for shared memory, as one pass for each slice of V's columns.

dS is linear in `dO V'` and in delta, which are both sums over those columns. So the slices' dV lie
side by side, and their other gradients add up. That rounds each part, so it is only for float32.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp

from jax_fa4._core.operands import Operands
from jax_fa4._plan.batch import Batch


def run(backward: Callable[[Batch], Operands], batch: Batch, width: int) -> Operands:
    if batch.v.shape[2] <= width:
        return backward(batch)
    parts = [backward(_slice(batch, first, width)) for first in range(0, batch.v.shape[2], width)]
    summed = ("q", "k", *(() if batch.mods is None else batch.mods.learned))
    return {
        "dv": jnp.concatenate([part["dv"] for part in parts], axis=2),
        **{f"d{x}": jnp.stack([part[f"d{x}"] for part in parts]).sum(0) for x in summed},
    }


def _slice(batch: Batch, first: int, width: int) -> Batch:
    cut = {name: batch.operands[name][..., first : first + width] for name in ("v", "out", "dout")}
    # The cotangent of lse belongs to no column, and must count once.
    others = {name: x for name, x in batch.operands.items() if name != "dlse" or first == 0}
    return dataclasses.replace(batch, operands=others | cut)
