"""Runs a strategy on a few heads at a time, so that its buffers hold only those."""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jax_fa4._core.operands import Operands
from jax_fa4._sharding.local_pass import LocalPass
from jax_fa4._sharding.mesh_types import vary_like


def run(rounds: int, strategy: Callable[[LocalPass], Operands], local: LocalPass) -> Operands:
    """`rounds` divides the heads. It also divides the KV heads, or they divide it."""
    if rounds == 1:
        return strategy(local)

    def span(name: str, number: jax.Array) -> tuple[jax.Array, int]:
        heads = local.kv_heads if local.axes[name].is_of_keys else local.heads
        return number * heads // rounds, max(heads // rounds, 1)

    def heads_of(name: str, array: jax.Array, number: jax.Array) -> jax.Array:
        axis = local.axes[name].heads
        return array if axis is None else lax.dynamic_slice_in_dim(array, *span(name, number), axis)

    def is_summed(name: str) -> bool:
        axes = local.axes[name]
        return axes.heads is None or (axes.is_of_keys and local.kv_heads < rounds)

    def store(name: str, whole: jax.Array, part: jax.Array, number: jax.Array) -> jax.Array:
        part = part.astype(whole.dtype)
        if is_summed(name):
            part += heads_of(name, whole, number)
        if (axis := local.axes[name].heads) is None:
            return part
        return lax.dynamic_update_slice_in_dim(whole, part, span(name, number)[0], axis)

    def one_round(number: jax.Array, results: Operands) -> Operands:
        few = {name: heads_of(name, x, number) for name, x in local.operands.items()}
        parts = strategy(local.with_operands(few).from_head(span("q", number)[0]))
        return {name: store(name, x, parts[name], number) for name, x in results.items()}

    nothing = {
        name: jnp.zeros(kind.shape, jnp.float32 if is_summed(name) else kind.dtype)
        for name, kind in local.result_types.items()
    }
    nothing = vary_like(nothing, local.operands.values())
    return lax.fori_loop(jnp.int32(0), jnp.int32(rounds), one_round, nothing)
