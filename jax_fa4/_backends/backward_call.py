"""Plans a batch for the backward kernel of either architecture, and calls it."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_fa4._backends import float16_range, plan
from jax_fa4._backends.batch import Batch
from jax_fa4._runtime import Target, run_kernel

# With this many work items, a KV head's group of query heads is not split further. An even finish
# takes several items for each SM; a split costs a trip of dK and dV through global memory.
ENOUGH_ITEMS = 1536
_UNUSED = (1, 1, 1, 1)


class Tiling(NamedTuple):
    """A kernel's tiles, and the float32 sums of their gradients."""

    queries: int
    keys: int
    dq_accum: tuple[int, int, int, int]  # their whole shape
    dkv_blocks: tuple[int, int]  # of one tile and head: (blocks with a counter each, their floats)


def run_backward(
    kernel: str,
    config: Hashable,
    tiling: Tiling,
    batch: Batch,
    out: jax.Array,
    lse: jax.Array,
    dout: jax.Array,
    dlse: jax.Array | None,
    target: Target,
    **scalars: int,
) -> tuple[jax.Array, jax.Array | None, jax.Array | None]:
    """`scalars` are those that only this `kernel` takes."""
    heads, kv_heads = batch.q.shape[1], batch.k.shape[1]
    heads_per_work_tile = _heads_per_work_tile(batch, tiling.keys)
    tiles = plan.plan_backward(batch, tiling.queries, tiling.keys, heads_per_work_tile)
    query_tiles, key_tiles = tiles.queries.table.shape[0], tiles.keys.shape[0]
    k, v, kv_factors = _widened(batch)
    # A block with one contributor goes straight to its result, and needs no scratch.
    sums_dq = (batch.keys.size or batch.k.shape[0]) > tiling.keys
    sums_dkv = heads_per_work_tile < batch.group
    dq_accum = tiling.dq_accum if sums_dq else _UNUSED
    dkv_accum = (key_tiles, kv_heads, *tiling.dkv_blocks) if sums_dkv else _UNUSED
    query_plan = {"query_table": tiles.queries.table, "intervals": tiles.queries.intervals}

    is_float16 = dout.dtype == jnp.float16
    by_query = jax.ShapeDtypeStruct((query_tiles, heads, tiling.queries), jnp.float32)
    # A call of its own, so that XLA can free `out` and `lse` before the gradients exist.
    prepared = run_kernel(
        "backward_preprocess",
        target,
        options={"tile_rows": tiling.queries, "value_width": -(-out.shape[2] // 64) * 64},
        inputs={"out": out, "lse": lse, "dout": dout, "dlse": dlse, **query_plan},
        outputs={
            "statistics": jax.ShapeDtypeStruct(
                (query_tiles, heads, 2, tiling.queries), jnp.float32
            ),
            "dout_squares": by_query if is_float16 else None,
            "dq": jax.ShapeDtypeStruct(batch.q.shape, batch.q.dtype),
            "counter": jax.ShapeDtypeStruct((1,), jnp.int32),
            "dq_semaphores": jax.ShapeDtypeStruct((query_tiles, heads), jnp.int32),
            "dkv_semaphores": jax.ShapeDtypeStruct(dkv_accum[:3], jnp.int32),
        },
    )
    statistics, ds_scales = prepared.pop("statistics"), None
    if is_float16:
        sizes = prepared.pop("dout_squares"), statistics[:, :, 1]
        ds_scales = float16_range.ds_scales(batch, v, tiles, tiling.keys, *sizes)
    results = run_kernel(
        kernel,
        target,
        options={"config": config, "score_function": batch.score_function},
        inputs={
            "q": batch.q,
            "origins": None,
            "k": k,
            "v": v,
            "dout": dout,
            "kv_factors": kv_factors,
            "ds_scales": ds_scales,
            "statistics": statistics,
            "key_table": tiles.keys,
            **query_plan,
        },
        outputs={
            "dk": jax.ShapeDtypeStruct(k.shape, k.dtype),
            "dv": jax.ShapeDtypeStruct(v.shape, v.dtype),
            "dq_accum": jax.ShapeDtypeStruct(dq_accum, jnp.float32),
            "dkv_accum": jax.ShapeDtypeStruct(dkv_accum, jnp.float32),
        },
        updated=prepared,
        scalars={
            "heads_per_work_tile": heads_per_work_tile,
            "work_tiles_per_kv_head": batch.group // heads_per_work_tile,
            "deterministic": int(batch.deterministic),
            **batch.score_scalars,
            **scalars,
        },
    )
    if kv_factors is not None:
        return results["dq"], None, None
    return results["dq"], results["dk"], results["dv"]


def _heads_per_work_tile(batch: Batch, tile_keys: int) -> int:
    """The most query heads whose dK and dV one work item can sum, leaving enough items."""
    tile_heads = -(-batch.k.shape[0] // tile_keys) * batch.q.shape[1]
    divisors = (n for n in range(1, batch.group + 1) if batch.group % n == 0)
    return max(n for n in divisors if n == 1 or tile_heads // n >= ENOUGH_ITEMS)


def _widened(batch: Batch) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """K and V in 16 bits, and for an fp8 cache the factor that each of their rows still lacks.

    The power of two in a scale goes into the values, exactly, and brings them into float16's range.
    The kernel applies the rest in float32.
    """
    if batch.k.dtype == batch.q.dtype:
        return batch.k, batch.v, None
    rows, kv_heads, _ = batch.k.shape
    arrays, factors = [], []
    for stored, scale in (batch.k, batch.k_scale), (batch.v, batch.v_scale):
        scale = jnp.ones((1, 1), jnp.float32) if scale is None else scale
        per_row = jnp.broadcast_to(
            jnp.repeat(scale, rows // scale.shape[0], axis=0), (rows, kv_heads)
        )
        factor, exponent = jnp.frexp(per_row)
        # The kernels may divide by a factor, so a scale of 0 goes into the values whole.
        power = jnp.where(factor == 0, 0, jnp.ldexp(jnp.float32(1), exponent))
        factor = jnp.where(factor == 0, 1, factor)
        arrays.append((stored.astype(jnp.float32) * power[..., None]).astype(batch.q.dtype))
        factors.append(factor)
    return arrays[0], arrays[1], jnp.stack(factors, axis=-1)
