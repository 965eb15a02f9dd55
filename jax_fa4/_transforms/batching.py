"""Under `vmap`, a pass runs once, with one more mapped axis."""

from __future__ import annotations

import functools

import jax.numpy as jnp
from jax.custom_batching import custom_vmap

from jax_fa4._backends import choice
from jax_fa4._core.operands import Operands
from jax_fa4._core.problem import Pass, Problem
from jax_fa4._sharding import partitioning
from jax_fa4._transforms import primitives


def run_pass(direction: Pass, problem: Problem, operands: Operands) -> Operands:
    mappable = custom_vmap(functools.partial(_on_each_device, direction, problem))

    @mappable.def_vmap
    def add_mapped_axis(
        size: int, mapped: list[dict[str, bool]], operands: Operands
    ) -> tuple[Operands, dict[str, bool]]:
        operands = {name: x if mapped[0][name] else x[None] for name, x in operands.items()}
        for name in problem.learned:  # each element gets its own gradient
            operands[name] = jnp.broadcast_to(operands[name], (size, *operands[name].shape[1:]))
        results = run_pass(direction, problem, operands)
        return results, dict.fromkeys(results, True)

    return mappable(operands)


def _on_each_device(direction: Pass, problem: Problem, operands: Operands) -> Operands:
    operands = choice.check_when_lowered(direction, problem, operands)
    return partitioning.run_pass(primitives.bind, direction, problem, operands)
