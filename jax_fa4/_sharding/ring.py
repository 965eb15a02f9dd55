"""Queries stay, and the shards of the keys go round the devices.

In each step, what a device sends was there before the step's kernel began, so the two can overlap.
All steps are one loop body, the last one's spare transfer included. So a ring of any size is the
same program, with the same buffers.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jax_fa4._core.operands import Operands
from jax_fa4._core.problem import Pass
from jax_fa4._plan.token_shard import Shard
from jax_fa4._sharding.group import Group
from jax_fa4._sharding.local_pass import LocalPass, widened
from jax_fa4._sharding.merge import Merged
from jax_fa4._sharding.mesh_types import varying_as

State = TypeVar("State")


@dataclasses.dataclass(frozen=True)
class Ring:
    group: Group
    spacing: int  # from one of its devices to the next. Those between are in rings of other heads.
    is_striped: bool  # if not, each device has a stretch of the tokens

    @property
    def size(self) -> int:
        return self.group.size // self.spacing

    def run(self, local: LocalPass) -> Operands:
        local = local.with_problem(overlaps_transfers=True).on_rows(self._shard(local.rows, 0))
        return self._forward(local) if local.direction is Pass.FORWARD else self._backward(local)

    def _shard(self, count: int, step: jax.Array | int) -> Shard:
        """The tokens that are here after `step` transfers."""
        owner = (self.group.index // self.spacing - step) % self.size
        if self.is_striped:
            return Shard(owner, count, count * self.size, self.size)
        return Shard(owner * count, count, count * self.size)

    def _pass_on(self, arrays: Operands) -> Operands:
        return self.group.send(arrays, lambda index: (index + self.spacing) % self.group.size)

    def _go_round(
        self, local: LocalPass, fold: Callable[[State, Operands], State], nothing: State
    ) -> State:
        """Folds each shard's results into the state."""

        def one_step(step: jax.Array, carried: tuple[Operands, State]) -> tuple[Operands, State]:
            keys, state = carried
            here = local.with_operands(keys).with_sinks_if(step == 0)
            return self._pass_on(keys), fold(state, here.run_on_keys(self._shard(local.keys, step)))

        nothing = jax.tree.map(lambda x: varying_as(x, local.operands.values()), nothing)
        start = local.along_keys(local.operands), nothing
        return lax.fori_loop(jnp.int32(0), jnp.int32(self.size), one_step, start)[1]

    def _forward(self, local: LocalPass) -> Operands:
        out = local.result_types["out"]
        return self._go_round(local, Merged.add, Merged.of_nothing(out)).results(out.dtype)

    def _backward(self, local: LocalPass) -> Operands:
        """The keys' gradients follow the keys a step behind, and one more transfer ends at home."""

        def add(sums: Operands, parts: Operands) -> Operands:
            sums = sums | self._pass_on(local.along_keys(sums))
            return {name: sums[name] + x for name, x in widened(parts).items()}

        types = local.result_types
        nothing = {name: jnp.zeros(kind.shape, jnp.float32) for name, kind in types.items()}
        sums = self._go_round(local, add, nothing)
        results = {name: x.astype(types[name].dtype) for name, x in sums.items()}
        return results | self._pass_on(local.along_keys(results))
