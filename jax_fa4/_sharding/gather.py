"""Each device attends with its own queries to all the keys."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from jax_fa4._core.operands import Operands
from jax_fa4._plan.token_shard import Shard
from jax_fa4._sharding.group import Group
from jax_fa4._sharding.local_pass import LocalPass, widened


def run(group: Group, local: LocalPass) -> Operands:
    """Where the keys are sharded as the queries are."""
    keys = local.along_keys(local.operands)
    whole = {name: group.gather(x, local.token_axis(name)) for name, x in keys.items()}
    results = _run_own_rows(group, local.with_operands(whole))
    for name, x in widened(local.along_keys(results)).items():
        results[name] = group.scatter_sum(x, local.token_axis(name))
    return results


def run_on_replicated_keys(group: Group, local: LocalPass) -> Operands:
    results = _run_own_rows(group, local)
    return results | group.sum(widened(local.along_keys(results)))


def _run_own_rows(group: Group, local: LocalPass) -> Operands:
    if local.problem.balance_shards and local.rows > 1:
        return _run_balanced(group, local)
    return local.on_rows(group.shard(local.rows)).run()


def _run_balanced(group: Group, local: LocalPass) -> Operands:
    """Trades the second half of the rows with the shard at the mirrored place, and trades back.

    Of 2n halves, shard i then has numbers 2i and 2n - 1 - 2i: the same causal work for each.
    """
    rows, last = local.rows, group.size - 1
    kept, total = rows - rows // 2, group.size * rows

    def trade(array: jax.Array) -> jax.Array:
        return group.send(array, lambda index: last - index)

    own, traded = {}, {}
    for name, array in local.along_rows(local.operands).items():
        own[name], second_half = jnp.split(array, [kept], local.token_axis(name))
        traded[name] = trade(second_half)
    mirrored = Shard((last - group.index) * rows + kept, rows - kept, total)
    first = local.with_operands(own).on_rows(Shard(group.index * rows, kept, total)).run()
    second = local.with_operands(traded).on_rows(mirrored).run()

    def join(name: str) -> jax.Array:
        if name in local.along_rows(first):
            return jnp.concatenate([first[name], trade(second[name])], local.token_axis(name))
        return first[name].astype(jnp.float32) + second[name].astype(jnp.float32)

    return {name: join(name) for name in first}
