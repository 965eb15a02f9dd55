"""The `xla` backend: attention in plain JAX, for every device and dtype.

`block` is the attention: the arithmetic of a tile of queries with a block of keys. Two loops drive
it. `walk` skips what no query sees, and has a backward pass of its own. `dense` visits everything,
so that it can take arrays over all scores and JAX can differentiate it.
"""

from __future__ import annotations

from jax_fa4._backends.backend import Backend
from jax_fa4._backends.xla import passes
from jax_fa4._core.operands import Operands, Shapes
from jax_fa4._core.problem import Pass, Problem
from jax_fa4._core.variant import Target
from jax_fa4._plan.batch import Batch


class Xla(Backend):
    name = "xla"
    runs_on = "any device, in plain JAX"
    takes = "everything"
    takes_float32 = True

    def obstacle(self, direction: Pass, problem: Problem, operands: Shapes) -> None:
        return None

    def forward(self, batch: Batch, target: Target) -> Operands:
        return passes.run(passes.forward, batch, on_cpu=target.arch == "cpu")

    def backward(self, batch: Batch, target: Target) -> Operands:
        return passes.run(passes.backward, batch, on_cpu=target.arch == "cpu")
