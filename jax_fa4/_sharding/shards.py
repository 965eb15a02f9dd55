"""What each device does with its shard of a pass.

Mapped elements and heads are independent, so their shards need no communication. Three things do:

- With fewer KV heads than head shards, several devices read one KV head, and add up its gradient.
- With tokens sharded, queries have to meet the keys of other devices.
- Devices that share a bias or a captured array add up its gradient.
"""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
from jax import lax

from jax_fa4._core.jax_flags import default_promotion
from jax_fa4._core.operands import Operands, result_types
from jax_fa4._core.problem import Pass, Problem
from jax_fa4._sharding import context, gather, in_place
from jax_fa4._sharding.division import Division
from jax_fa4._sharding.group import Group
from jax_fa4._sharding.local_pass import LocalPass, RunPass, widened
from jax_fa4._sharding.mesh_types import MeshAxes


@default_promotion()
def run_shard(
    division: Division, run: RunPass, direction: Pass, problem: Problem, operands: Operands
) -> Operands:
    """One device's part of a pass, on operands sharded as `division.spec` says."""
    merges = division.axes["key"] or division.axes["page"]  # parts of `out`, weighted by their lse
    local = LocalPass.of(run, direction, problem.with_lse() if merges else problem, operands)
    if division.axes["head"]:
        local = local.from_head(lax.axis_index(division.axes["head"]) * local.heads)
    sharers = division.axes["head"][len(division.axes["kv_head"]) :]
    if division.count(sharers) == 1:
        results = _run_on_tokens(division, local)
    else:
        results = _run_on_shared_kv_heads(division, sharers, local)
    for name in (f"d{x}" for x in problem.learned):
        axes = division.used_axes - division.axes_of(name)
        results[name] = lax.psum(results[name], tuple(x for x in division.mesh_shape if x in axes))
    return _cast(results, direction, problem, operands)


@default_promotion()
def run_manual_shard(
    group: Group, run: RunPass, direction: Pass, problem: Problem, operands: Operands
) -> Operands:
    """Where the caller's `shard_map` has split the tokens. That also sums shared gradients."""
    local = LocalPass.of(run, direction, problem.with_lse(), operands)
    if all(x.size for x in operands.values()):
        results = context.run(group, local)
    else:
        results = local.on_rows(group.shard(local.rows)).run()
    return _cast(results, direction, problem, operands)


def _cast(results: Operands, direction: Pass, problem: Problem, operands: Operands) -> Operands:
    types = result_types(direction, problem, operands)
    return {name: results[name].astype(kind.dtype) for name, kind in types.items()}


def _run_on_tokens(division: Division, local: LocalPass) -> Operands:
    rows = Group(division.axes["row"], division.mesh_shape)
    keys = Group(division.axes["key"] or division.axes["page"], division.mesh_shape)
    if rows.size == 1:
        return local.run() if keys.size == 1 else in_place.run(keys, local)
    return (gather.run_on_replicated_keys if keys.size == 1 else context.run)(rows, local)


def _run_on_shared_kv_heads(division: Division, sharers: MeshAxes, local: LocalPass) -> Operands:
    """Along `sharers`, devices hold different query heads but the same KV heads.

    Where a device's query heads do not fill whole groups, a KV head repeats to make equal ones.
    """
    heads, held = local.heads, local.kv_heads
    group = heads * division.count(sharers) // held
    own_heads = jnp.arange(0, heads, math.gcd(heads, group), dtype=jnp.int32)
    kv_heads = (lax.axis_index(sharers) * heads + own_heads) // group

    def own(name: str, array: jax.Array) -> jax.Array:
        axes = local.axes[name]
        if held == 1 or not axes.is_of_keys or axes.heads is None:
            return array
        return jnp.take(array, kv_heads, axis=axes.heads, mode="clip")

    operands = {name: own(name, x) for name, x in local.operands.items()}
    results = _run_on_tokens(division, local.with_operands(operands))
    for name, gradient in widened(local.along_keys(results)).items():
        if held > 1:  # A scatter would add repeated heads in no fixed order on a GPU.
            belongs = kv_heads[:, None, None] == jnp.arange(held)[:, None]
            gradient = jnp.where(belongs, gradient[..., None, :], 0).sum(axis=-3)
        results[name] = lax.psum(gradient, sharers)
    return results
