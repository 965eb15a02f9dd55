"""Under a window, each device fetches only the keys beside its own that its queries reach."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_fa4._core.operands import Operands
from jax_fa4._core.problem import Problem
from jax_fa4._plan.token_shard import Shard
from jax_fa4._sharding.group import Group
from jax_fa4._sharding.local_pass import LocalPass


class _Piece(NamedTuple):
    """The keys `[start, end)` of the shard that is `hops` devices on."""

    hops: int
    start: int
    end: int


def reach(problem: Problem, keys: int, devices: int) -> tuple[int, int] | None:
    """The keys that a shard needs before and after its own, or None if there is no such bound."""
    left, right = problem.window
    if left is None or right is None or not problem.is_aligned:
        return None
    return min(left, (devices - 1) * keys), min(right, (devices - 1) * keys)


def run(group: Group, local: LocalPass) -> Operands:
    count = local.keys
    reached = reach(local.problem, count, group.size)
    assert reached is not None
    before, after = reached
    pieces = [
        _Piece(hops, max(-before - hops * count, 0), min(count + after - hops * count, count))
        for hops in range(-before // count, 1 - -after // count)
    ]

    def shift(array: jax.Array, hops: int) -> jax.Array:
        return group.send(array, lambda index: index + hops) if hops else array

    def with_halo(array: jax.Array, axis: int) -> jax.Array:
        parts = [shift(lax.slice_in_dim(array, x.start, x.end, 1, axis), -x.hops) for x in pieces]
        return jnp.concatenate(parts, axis)

    def sum_halos(gradient: jax.Array, axis: int) -> jax.Array:
        parts = lax.split(gradient, [x.end - x.start for x in pieces], axis)
        total = jnp.float32(0)
        for piece, part in zip(pieces, parts, strict=True):
            edges = [(0, 0)] * gradient.ndim
            edges[axis] = piece.start, count - piece.end
            total += jnp.pad(shift(part, piece.hops), edges).astype(jnp.float32)
        return total

    keys = local.along_keys(local.operands)
    own = group.shard(count)
    local = local.with_operands({n: with_halo(x, local.token_axis(n)) for n, x in keys.items()})
    results = local.on_rows(own).run_on_keys(Shard(own.first - before, local.keys, own.total))
    gradients = local.along_keys(results)
    return results | {name: sum_halos(x, local.token_axis(name)) for name, x in gradients.items()}
