"""Runs one pass on one device: flattens the operands, calls a backend and restores the shapes."""

from __future__ import annotations

import dataclasses
import math

import jax
import jax.numpy as jnp

from jax_fa4._backends.registry import BACKENDS
from jax_fa4._core.jax_flags import default_promotion
from jax_fa4._core.operands import Operands, result_types, row_of
from jax_fa4._core.problem import Pass, Problem
from jax_fa4._core.variant import Target
from jax_fa4._plan.flatten import flatten, query_slots, row_shard


@default_promotion()
def run_pass(direction: Pass, problem: Problem, operands: Operands, target: Target) -> Operands:
    # An empty operand is an empty axis of q or k, an empty batch or a table with no pages.
    if any(array.size == 0 for array in operands.values()):
        return _without_scores(direction, problem, operands)
    if direction is Pass.FORWARD and problem.mods is not None:
        problem = dataclasses.replace(problem, mods=problem.mods.forward())
    if direction is Pass.BACKWARD:  # these shape only the forward pass
        problem = dataclasses.replace(problem, value_dim=None, batch_invariant=False)
    backend, batch = BACKENDS[target.backend], flatten(problem, operands)
    with jax.enable_x64(False):  # backends count on 32-bit indices
        flat = (backend.forward if direction is Pass.FORWARD else backend.backward)(batch, target)
    types = result_types(direction, problem, operands)
    return {name: flat[name].reshape(kind.shape) for name, kind in types.items()}


def _without_scores(direction: Pass, problem: Problem, operands: Operands) -> Operands:
    """Every result is as in padding, but a real row's lse is its sink."""
    results = {
        name: jnp.full(kind.shape, row_of(name).padding, kind.dtype)
        for name, kind in result_types(direction, problem, operands).items()
    }
    if "sinks" in operands and problem.returns_lse and results["lse"].size:
        shape = results["lse"].shape[:-1]
        rows = jnp.arange(math.prod(shape), dtype=jnp.int32)
        if problem.unsharded_rows is not None:
            rows = row_shard(problem, operands).rows(math.prod(shape[:-1]))
        is_real = query_slots(problem, operands).is_real(rows).reshape(*shape, 1)
        results["lse"] = jnp.where(is_real, operands["sinks"][..., None, :], results["lse"])
    return results
