"""What every attention kernel is launched with, whichever pass and architecture it is for."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jax_fa4._backends.launch import pool
from jax_fa4._backends.launch.mod_arrays import KernelMods
from jax_fa4._core.operands import Operands
from jax_fa4._core.variant import Target
from jax_fa4._plan.batch import Batch
from jax_fa4._runtime import run_kernel

PAGE_MULTIPLE = 16  # pages of such sizes are copied in boxes of at least as many rows
Keywords = dict[str, Any]  # of `run_kernel`


def run_attention_kernel(kernel: str, target: Target, batch: Batch, **given: Any) -> Operands:
    return run_kernel(kernel, target, **kernel_keywords(target, batch, **given))


def kernel_keywords(
    target: Target,
    batch: Batch,
    *,
    options: Mapping[str, Hashable],
    inputs: Mapping[str, jax.Array | None],
    scalars: Mapping[str, int],
    mods: KernelMods,
    **results: Any,
) -> Keywords:
    """With the batch's operands by their names, and what the score hook needs."""
    softcap = {} if batch.softcap is None else {"softcap": float(batch.softcap)}
    return {
        "options": {**options, "mods": mods.mods, "layouts": mods.layouts},
        "inputs": {**batch.operands, **mods.arrays, **inputs},
        "scalars": {
            **scalars,
            **pool.scalars(batch),
            "scale": float(batch.scale),
            **softcap,
            "reserved_sms": target.reserved_sms,
        },
        **results,
    }


def forward_inputs(batch: Batch) -> dict[str, jax.Array | None]:
    """The page table and an fp8 cache's scales: always both, which saves three variants."""
    ones = jnp.ones((1, 1), jnp.float32) if batch.is_fp8 else None
    scales = {name: batch.operands.get(name, ones) for name in ("k_scale", "v_scale")}
    return {"page_table": batch.page_table, **scales, **pool.arrays(batch)}


def forward_outputs(batch: Batch) -> dict[str, jax.ShapeDtypeStruct]:
    rows = batch.q.shape[:2]
    return {
        "out": jax.ShapeDtypeStruct((*rows, batch.v.shape[2]), batch.q.dtype),
        "lse": jax.ShapeDtypeStruct(rows, jnp.float32),
    }


def box_rows(batch: Batch, block_keys: int) -> int:
    """The rows of k or v that one TMA copy brings. Few values, as each is a compiled variant."""
    if batch.page_size is None:
        return block_keys
    if batch.page_size % 64 == 0 and block_keys % 64 == 0:
        return 64
    return math.gcd(batch.page_size, PAGE_MULTIPLE)


def key_alignment(batch: Batch, block_keys: int) -> int:
    """What a tile's first key is a multiple of. Pages count on whole boxes, and mods and equal bits
    on whole blocks.
    """
    if batch.mods is not None or batch.is_invariant:
        return block_keys
    return box_rows(batch, block_keys) if batch.page_size else 1
