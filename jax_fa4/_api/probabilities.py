"""The attention probabilities, which no backend ever holds, for callers who want to see them."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from jax_fa4._api import plain_xla


def attention_probabilities(q: jax.Array, k: jax.Array, v: jax.Array, **options: Any) -> jax.Array:
    """`[B, H, Sq, Sk]` in at least float32, for `describe_call`'s arguments. Packed, B is 1.

    They are the gradient of `lse` by the final scores, so every mask, function and option acts as
    in the call, but for dropout.
    """
    problem, arrays, bias = plain_xla.describe(q, k, v, options)

    def lse_of(shift: jax.Array) -> jax.Array:
        return plain_xla.attend(problem, arrays, shift if bias is None else shift + bias)[1]

    shape = (len(q) if q.ndim == 4 else 1, q.shape[-2], q.shape[-3], k.shape[-3])
    lse, pull_back = jax.vjp(lse_of, jnp.zeros(shape, jnp.promote_types(q.dtype, jnp.float32)))
    return pull_back(jnp.ones_like(lse))[0]
