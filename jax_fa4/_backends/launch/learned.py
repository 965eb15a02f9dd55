"""The host's side of the gradients of a bias and of captured arrays."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import lax

from jax_fa4._core.fixed_point import LARGEST_WORD, LEAST_EXPONENT, TOP_EXPONENT, WORDS
from jax_fa4._core.operands import Operands
from jax_fa4._core.tiles import P_EXPONENT
from jax_fa4._plan.batch import Batch

# Atomic additions to one address take turns, so a small array has a copy for every few CTAs.
_MOST_COPIES, _ELEMENTS_OF_ALL_COPIES = 64, 2**20


def accumulators(batch: Batch) -> Operands:
    def zeros(array: jax.Array) -> jax.Array:
        if batch.deterministic:
            return jnp.zeros((1, *array.shape, WORDS), jnp.int32)
        copies = max(1, min(_MOST_COPIES, _ELEMENTS_OF_ALL_COPIES // array.size))
        return jnp.zeros((copies, *array.shape), jnp.float32)

    learned = () if batch.mods is None else batch.mods.learned
    return {f"d{name}": zeros(batch.mod_arrays[name]) for name in learned}


def gradient(batch: Batch, accumulator: jax.Array) -> jax.Array:
    total = _from_fixed_point(accumulator[0]) if batch.deterministic else accumulator.sum(axis=0)
    return total * 2.0**-P_EXPONENT if batch.q.dtype == jnp.float16 else total


def _from_fixed_point(words: jax.Array) -> jax.Array:
    low, high = words[..., 0], words[..., 1]
    # With the low word signed, a small negative total is no difference of two large floats.
    total = (high + (low < 0)).astype(jnp.float32) * 2.0**32 + low.astype(jnp.float32)
    exponent = jnp.maximum(words[..., LARGEST_WORD] >> 23, LEAST_EXPONENT)
    scale = lax.bitcast_convert_type(exponent - TOP_EXPONENT + 127 << 23, jnp.float32)
    return jnp.where(exponent == 255, jnp.nan, total * scale)
