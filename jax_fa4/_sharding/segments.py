"""Turns a shard's segment ids into key ranges, without any device holding all the ids."""

from __future__ import annotations

import dataclasses
import math

import jax
import jax.numpy as jnp

from jax_fa4._core.operands import mapped_shape
from jax_fa4._plan.flatten import query_slots
from jax_fa4._plan.scans import run_bounds
from jax_fa4._plan.token_shard import Shard
from jax_fa4._sharding.group import Group
from jax_fa4._sharding.local_pass import Axes, LocalPass


def as_key_ranges(group: Group, local: LocalPass) -> LocalPass:
    operands = local.operands
    if "segment_ids" not in operands:
        return local
    shard = group.shard(local.rows)
    shape = (*mapped_shape(operands), shard.size)
    ids = jnp.broadcast_to(operands["segment_ids"], shape).reshape(-1, shard.size)
    start, end = (x.reshape(shape) for x in _run_bounds(group, shard, ids))
    if "cu_seqlens_q" in operands:
        slots = query_slots(local.on_rows(shard).problem, operands)
        first = slots.start_of(shard.rows(math.prod(shape[:-1]))).reshape(shape) % shard.total
        start, end = start - first, end - first
    ranges = {
        "key_start": jnp.maximum(start, operands.get("key_start", start)),
        "key_end": jnp.minimum(end, operands.get("key_end", end)),
    }
    axes = {**local.axes, **dict.fromkeys(ranges, Axes(len(shape) - 1, None, False))}
    return dataclasses.replace(local.without("segment_ids").with_operands(ranges), axes=axes)


def _run_bounds(group: Group, shard: Shard, ids: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`run_bounds` in the whole. Only the runs at a shard's two ends reach into other shards."""
    start, end = run_bounds(ids)
    continues = ids[:, :1] == group.send(ids[:, -1:], lambda index: index + 1)
    is_one_run = continues & (end[:, :1] == shard.size)
    first_start = jnp.where(is_one_run, shard.total, shard.first + continues * end[:, :1])
    last_start = jnp.where(is_one_run, 0, shard.first + start[:, -1:])

    # Each device learns the last start in the shards before it, and the first in those after.
    devices = jnp.arange(group.size, dtype=jnp.int32)
    for_later = jnp.where(devices > group.index, last_start, 0)
    for_earlier = jnp.where(devices < group.index, -first_start, -shard.total)
    told = jnp.take(group.max(jnp.stack([for_later, for_earlier])), group.index[None], axis=-1)
    start = jnp.where((start == 0) & continues, told[0], shard.first + start)
    end = jnp.where(end == shard.size, -told[1], shard.first + end)
    return start, jnp.where(ids < 0, 0, end)
