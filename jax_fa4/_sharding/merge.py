"""Joins the results of the same queries on separate parts of their keys."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_fa4._core.operands import Operands
from jax_fa4._sharding.group import Group


class Merged(NamedTuple):
    """An online softmax over the parts, each of which is one key with its lse as the score.

    The sum is kept apart from the peak, since a large lse has no bits left for it.
    """

    weighted: jax.Array  # float32, like out
    total: jax.Array  # like lse
    peak: jax.Array

    @classmethod
    def of_nothing(cls, out: jax.ShapeDtypeStruct) -> Merged:
        total = jnp.zeros(out.shape[:-1], jnp.float32)
        return cls(jnp.zeros(out.shape, jnp.float32), total, total - jnp.inf)

    @classmethod
    def across(cls, group: Group, part: Operands) -> Merged:
        peak = group.max(part["lse"])
        weight = _weight(part["lse"], peak)
        return cls(*group.sum((weight[..., None] * part["out"], weight)), peak)

    def add(self, part: Operands) -> Merged:
        peak = jnp.maximum(self.peak, part["lse"])
        old, new = _weight(self.peak, peak), _weight(part["lse"], peak)
        weighted = old[..., None] * self.weighted + new[..., None] * part["out"]
        return Merged(weighted, old * self.total + new, peak)

    def results(self, dtype: jnp.dtype) -> Operands:
        total = jnp.where(self.total == 0, 1, self.total)
        out = (self.weighted / total[..., None]).astype(dtype)
        return {"out": out, "lse": self.peak + jnp.log(total)}


def _weight(lse: jax.Array, peak: jax.Array) -> jax.Array:
    return jnp.exp(lse - jnp.where(peak == -jnp.inf, 0, peak))
