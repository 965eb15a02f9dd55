"""Under `vmap`, a pass runs once, with one more lane axis."""

from __future__ import annotations

import functools

from jax.custom_batching import custom_vmap

from jax_fa4._problem import Operands, Pass, Problem
from jax_fa4._transforms import partitioning


def run_pass(direction: Pass, problem: Problem, operands: Operands) -> Operands:
    mappable = custom_vmap(functools.partial(partitioning.run_pass, direction, problem))

    @mappable.def_vmap
    def add_lane(
        size: int, mapped: list[dict[str, bool]], operands: Operands
    ) -> tuple[Operands, dict[str, bool]]:
        del size
        lanes = {name: x if mapped[0][name] else x[None] for name, x in operands.items()}
        results = run_pass(direction, problem, lanes)
        return results, dict.fromkeys(results, True)

    return mappable(operands)
