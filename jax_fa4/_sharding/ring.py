"""Queries stay, and the shards of the keys go round the devices.

In each step, what a device sends was there before the step's kernel began, so the two can overlap.
"""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from jax_fa4._core.operands import Operands
from jax_fa4._core.problem import Pass
from jax_fa4._plan.token_shard import Shard
from jax_fa4._sharding.group import Group
from jax_fa4._sharding.local_pass import LocalPass, widened
from jax_fa4._sharding.merge import Merged
from jax_fa4._sharding.mesh_types import vary_like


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

    def _attend(self, local: LocalPass, keys: Operands, step: jax.Array | int) -> Operands:
        return local.with_operands(keys).run_on_keys(self._shard(local.keys, step))

    def _forward(self, local: LocalPass) -> Operands:
        def one_step(step: jax.Array, state: tuple[Operands, Merged]) -> tuple[Operands, Merged]:
            keys, merged = state
            part = self._attend(local.without("sinks"), keys, step)  # they count once, at the end
            return self._pass_on(keys), merged.add(part)

        out, last = local.result_types["out"], self.size - 1
        nothing = Merged(**vary_like(Merged.of_nothing(out)._asdict(), local.operands.values()))
        state = local.along_keys(local.operands), nothing
        keys, merged = lax.fori_loop(jnp.int32(0), jnp.int32(last), one_step, state)
        return merged.add(self._attend(local, keys, last)).results(out.dtype)

    def _backward(self, local: LocalPass) -> Operands:
        """The keys' gradients follow the keys a step behind, and one more transfer ends at home."""
        State = tuple[Operands, Operands]

        def one_step(step: jax.Array, state: State) -> State:
            keys, sums = state
            sums = sums | self._pass_on(local.along_keys(sums))
            parts = widened(self._attend(local, keys, step))
            return self._pass_on(keys), {name: sums[name] + x for name, x in parts.items()}

        keys = local.along_keys(local.operands)
        state = self._pass_on(keys), widened(self._attend(local, keys, 0))
        _, sums = lax.fori_loop(jnp.int32(1), jnp.int32(self.size), one_step, state)
        results = {name: sums[name].astype(x.dtype) for name, x in local.result_types.items()}
        return results | self._pass_on(local.along_keys(results))
