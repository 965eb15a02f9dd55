"""The host's side of the gradients of a bias and of captured arrays."""

from __future__ import annotations

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import lax

from jax_fa4._backends.launch.mod_arrays import Arrangement
from jax_fa4._core.array_layout import ArrayLayout
from jax_fa4._core.fixed_point import LARGEST_WORD, LEAST_EXPONENT, TOP_EXPONENT, WORDS

# Atomic additions to one address take turns, so a small array has a copy for every few CTAs.
_MOST_COPIES, _ELEMENTS_OF_ALL_COPIES = 64, 2**20


@dataclasses.dataclass(frozen=True)
class Accumulator:
    """Where a kernel sums one array's gradient."""

    arrangement: Arrangement
    is_fixed_point: bool

    @classmethod
    def like(cls, arrangement: Arrangement, deterministic: bool) -> Accumulator:
        if deterministic:  # each element is a vector already
            arrangement = arrangement._replace(
                has_runs=False, has_margins=False, is_interleaved=False
            )
        return cls(arrangement, deterministic)

    @property
    def layout(self) -> ArrayLayout:
        return self.arrangement.layout(jnp.float32)

    def zeros(self) -> jax.Array:
        original = jax.ShapeDtypeStruct(self.arrangement.shape, jnp.float32)
        shape = jax.eval_shape(self.arrangement.apply, original).shape
        if self.is_fixed_point:
            return jnp.zeros((1, *shape, WORDS), jnp.int32)
        copies = max(1, min(_MOST_COPIES, _ELEMENTS_OF_ALL_COPIES // math.prod(shape)))
        return jnp.zeros((copies, *shape), jnp.float32)

    def total(self, sums: jax.Array) -> jax.Array:
        return self.arrangement.undo(
            _from_fixed_point(sums[0]) if self.is_fixed_point else sums.sum(axis=0)
        )


def _from_fixed_point(words: jax.Array) -> jax.Array:
    low, high = words[..., 0], words[..., 1]
    # With the low word signed, a small negative total is no difference of two large floats.
    total = (high + (low < 0)).astype(jnp.float32) * 2.0**32 + low.astype(jnp.float32)
    exponent = jnp.maximum(words[..., LARGEST_WORD] >> 23, LEAST_EXPONENT)
    scale = lax.bitcast_convert_type(exponent - TOP_EXPONENT + 127 << 23, jnp.float32)
    return jnp.where(exponent == 255, jnp.nan, total * scale)
