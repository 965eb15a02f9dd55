"""Plans a batch for a backward kernel, and calls the preprocessing kernel and then that one."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from jax_fa4._backends.launch import column_slices, float16_range, forward, head_groups, mod_arrays
from jax_fa4._backends.launch.attention import key_alignment, run_attention_kernel
from jax_fa4._backends.launch.backward_tiling import Tiling
from jax_fa4._backends.launch.learned import Accumulator
from jax_fa4._core.mods import KEY, POSITION
from jax_fa4._core.operands import Operands
from jax_fa4._core.tiles import P_EXPONENT, tile_width
from jax_fa4._core.variant import Target
from jax_fa4._plan.batch import Batch
from jax_fa4._plan.order import Tuning
from jax_fa4._plan.tables import QueryPlan, plan_backward, plan_forward
from jax_fa4._runtime import run_kernel

UNUSED = (1, 1, 1, 1)
_USED_UP = ("out", "lse", "dlse", "k_scale", "v_scale")  # before the main kernel


def run(backend: str, tiling: Tiling, tuning: Tuning, target: Target, batch: Batch) -> Operands:
    tuning = tuning._replace(sms=tuning.sms // tiling.ctas)  # a pair works as one
    heads_per_work_tile = head_groups.heads_per_work_tile(batch, tiling, tuning)
    contributors = batch.group // heads_per_work_tile
    # Without tickets, block lists need the fixed order of a deterministic run.
    draws_tickets = tiling.ctas == 1 and tiling.dq_config is None
    is_in_order = batch.deterministic or (batch.lists_blocks and not draws_tickets)
    planned = dataclasses.replace(batch, deterministic=is_in_order)
    plan = plan_backward(planned, tuning, tiling.queries, tiling.keys, heads_per_work_tile)
    # A block with one contributor goes straight to its result, and needs no accumulator.
    dq_accum = dkv_accum = UNUSED
    if (batch.keys.size or batch.k.shape[0]) > tiling.keys:
        dq_accum = tiling.dq_accum
    if contributors > 1:
        dkv_accum = (len(plan.keys), batch.k.shape[1], *tiling.dkv_blocks)
    # A second launch would find the first one's sums.
    dkv_is_zeroed = len(tiling.first_columns) == 1 and head_groups.starts_from_zeros(
        batch, contributors, 4 * math.prod(dkv_accum), tuning
    )

    k, v, kv_factors = _widened(batch)
    prepared = _preprocess(batch, plan.queries, dkv_accum, dkv_is_zeroed, tiling, target)
    statistics, ds_scales = prepared.pop("statistics"), None
    if "dout_squares" in prepared:
        sizes = prepared.pop("dout_squares"), statistics[:, :, 1]
        ds_scales = float16_range.ds_scales(batch, v, plan, tiling.keys, *sizes)
    operands = {name: x for name, x in batch.operands.items() if name not in _USED_UP}
    widened = dataclasses.replace(batch, operands=operands | {"k": k, "v": v})
    common = {"kv_factors": kv_factors, "statistics": statistics}
    own_dq = {}
    if tiling.dq_config is not None:
        inputs = common | {"ds_scales": ds_scales, "first_tiles": plan.first_query_tiles}
        own_dq["dq"] = _run_dq(
            f"{backend}.dq", tiling.dq_config, tuning, target, widened, inputs, prepared.pop("dq")
        )
    if ds_scales is not None:
        ds_scales = float16_range.by_key_tile(ds_scales, batch, plan)
    scalars = {
        "heads_per_work_tile": heads_per_work_tile,
        "work_tiles_per_kv_head": contributors,
        "dkv_is_zeroed": int(dkv_is_zeroed),
        "deterministic": int(batch.deterministic),
        **tiling.scalars,
    }
    mods = mod_arrays.prepare(batch, POSITION, tiling.has_fragments)
    learned = {
        f"d{name}": Accumulator.like(mods.arrangements[name], batch.deterministic)
        for name in (() if batch.mods is None else batch.mods.learned)
    }
    launch = functools.partial(
        run_attention_kernel,
        f"{backend}.{tiling.kernel}",
        target,
        widened,
        options={"config": tiling.config, "sum_layouts": tuple(x.layout for x in learned.values())},
        mods=mods,
        inputs={
            **common,
            **dict.fromkeys(own_dq),
            "ds_scales": ds_scales,
            "key_table": plan.keys,
            "query_table": plan.queries.table,
            "intervals": plan.queries.intervals,
            "block_words": plan.queries.block_words,
        },
    )
    launches = functools.partial(
        column_slices.run,
        launch,
        tiling.first_columns,
        outputs={
            "dk": jax.ShapeDtypeStruct(k.shape, k.dtype),
            "dv": jax.ShapeDtypeStruct(v.shape, v.dtype),
            "dq_accum": jax.ShapeDtypeStruct(dq_accum, jnp.float32),
        },
    )
    sums = {name: accumulator.zeros() for name, accumulator in learned.items()}
    if sums and batch.deterministic:  # a first run finds the scales of the fixed-point sums
        first = launches(updated=prepared | sums, scalars=scalars | {"finds_scales": 1})
        sums, scalars = {name: first[name] for name in sums}, scalars | {"finds_scales": 0}
    results = launches(updated=prepared | sums, scalars=scalars) | own_dq
    p_scale = 2**P_EXPONENT if batch.q.dtype == jnp.float16 else 1
    return results | {name: x.total(results[name]) / p_scale for name, x in learned.items()}


def _run_dq(
    kernel: str,
    config: forward.Config,
    tuning: Tuning,
    target: Target,
    batch: Batch,
    inputs: Mapping[str, jax.Array | None],
    dq: jax.Array,
) -> jax.Array:
    """`dq` comes with zeros in its padding. The kernel walks the scores as a forward does."""
    plan = plan_forward(
        batch, tuning, config.queries, config.keys, key_alignment(batch, config.keys)
    )
    return run_attention_kernel(
        kernel,
        target,
        batch,
        options={"config": config},
        inputs={**inputs, **plan._asdict()},
        mods=mod_arrays.prepare(batch, KEY, config.has_fragments),
        updated={"dq": dq, "counter": jnp.zeros(1, jnp.int32)},
        scalars={},
    )["dq"]


def _preprocess(
    batch: Batch,
    plan: QueryPlan,
    dkv_accum: tuple[int, ...],
    dkv_is_zeroed: bool,
    tiling: Tiling,
    target: Target,
) -> Operands:
    """A call of its own, so that XLA can free `out` and `lse` before the gradients exist."""
    (tiles, tile_rows, _), heads = plan.intervals.shape, batch.q.shape[1]
    squares = jax.ShapeDtypeStruct((tiles, heads, tile_rows), jnp.float32)
    counters = 2 if batch.lists_blocks else 1  # the tickets follow the semaphores
    return run_kernel(
        "backward_preprocess",
        target,
        options={
            "tile_rows": tile_rows,
            "value_width": tile_width(batch.v.shape[2]),
            "has_mods": batch.mods is not None,
        },
        inputs={
            **{name: batch.operands.get(name) for name in ("out", "lse", "dout", "dlse")},
            "query_table": plan.table,
            "intervals": plan.intervals,
        },
        outputs={
            "statistics": jax.ShapeDtypeStruct((tiles, heads, 2, tile_rows), jnp.float32),
            "dout_squares": squares if batch.q.dtype == jnp.float16 else None,
            "dq": jax.ShapeDtypeStruct(batch.q.shape, batch.q.dtype),
            "counter": jax.ShapeDtypeStruct((1,), jnp.int32),
            "dq_semaphores": jax.ShapeDtypeStruct(
                (counters * tiles, heads * tiling.ctas), jnp.int32
            ),
            "dkv_semaphores": jax.ShapeDtypeStruct(dkv_accum[:3], jnp.int32),
            "dkv_accum": jax.ShapeDtypeStruct(dkv_accum, jnp.float32),
        },
        scalars={"dkv_is_zeroed": int(dkv_is_zeroed)},
    )


def _widened(batch: Batch) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """K and V in 16 bits, and for an fp8 cache the factor that each of their rows still lacks.

    The power of two in a scale goes into the values, exactly, and brings them into float16's range.
    The kernel applies the rest in float32.
    """
    if not batch.is_fp8:
        return batch.k, batch.v, None
    rows, kv_heads, _ = batch.k.shape
    arrays, factors = [], []
    for name in "kv":
        scale = batch.operands.get(f"{name}_scale", jnp.ones((1, 1), jnp.float32))
        per_row = jnp.broadcast_to(
            jnp.repeat(scale, rows // scale.shape[0], axis=0), (rows, kv_heads)
        )
        factor, exponent = jnp.frexp(per_row)
        # The kernels may divide by a factor, so a scale of 0 goes into the values whole.
        power = jnp.where(factor == 0, 0, jnp.ldexp(jnp.float32(1), exponent))
        factor = jnp.where(factor == 0, 1, factor)
        stored = batch.operands[name].astype(jnp.float32)
        arrays.append((stored * power[..., None]).astype(batch.q.dtype))
        factors.append(factor)
    return arrays[0], arrays[1], jnp.stack(factors, axis=-1)
