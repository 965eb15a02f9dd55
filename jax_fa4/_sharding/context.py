"""Context parallelism: one device's part of a pass whose queries and keys are both sharded."""

from __future__ import annotations

import functools

from jax import lax

from jax_fa4._core.operands import Operands
from jax_fa4._core.problem import Pass
from jax_fa4._sharding import gather, halo, rounds, segments
from jax_fa4._sharding.exchange import Exchange
from jax_fa4._sharding.group import Group
from jax_fa4._sharding.local_pass import LocalPass
from jax_fa4._sharding.ring import Ring
from jax_fa4._sharding.strategy import Costs, Strategy, choose


def run(group: Group, local: LocalPass) -> Operands:
    """The gradients may come back in float32. Those of learned arrays are this device's part."""
    if local.direction is Pass.BACKWARD:
        # Or XLA would reuse what the forward pass received, and hold every layer's until now.
        local = local.with_operands(lax.optimization_barrier(local.operands))
    strategy = choose(Costs(local.direction, local.problem, local.operands, group.size))
    if strategy.kind == "gather":
        return gather.run(group, local)
    local = segments.as_key_ranges(group, local)
    if strategy.kind == "halo":
        return halo.run(group, local)
    return rounds.run(strategy.rounds, functools.partial(_run_ring, group, strategy), local)


def _run_ring(group: Group, strategy: Strategy, local: LocalPass) -> Operands:
    ring = Ring(group, strategy.head_parts, is_striped=strategy.trades_tokens)
    if not strategy.trades_tokens:
        return ring.run(local)
    exchange = Exchange(group, local, strategy.head_parts)
    traded = exchange.there()
    return exchange.back(traded.run() if ring.size == 1 else ring.run(traded))
