"""Calls that have arrays over all scores, or float64, and so skip the passes and their rules."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_fa4._api import arguments
from jax_fa4._api.call import describe_call
from jax_fa4._backends.choice import warn_when_lowered
from jax_fa4._backends.xla import dense
from jax_fa4._core.problem import Problem
from jax_fa4._sharding.mesh_types import sharded_like


class Dropout(NamedTuple):
    keep: jax.Array  # bool, with 4 axes that broadcast to [B, H, Sq, Sk]
    rate: float


def plain_xla_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    mask: jax.Array | None,
    bias: jax.Array | None,
    dropout: Dropout | None,
    options: dict[str, Any],
    warning: str | None = None,
) -> tuple[jax.Array, jax.Array]:
    """`(out, lse)` under `attention`'s `options`. `warning` is for a GPU that has kernels."""
    # `attention` has no float64, but its checks of everything else apply.
    checked = (x.astype(jnp.float32) if x.dtype == jnp.float64 else x for x in (q, k, v))
    problem, arrays = describe_call(*checked, **options)
    arrays = arguments.to_jax(arrays) | {"q": q, "k": k, "v": v}
    keep, rate = dropout or (None, 0.0)
    return _run(problem, arrays, dense.ScoreArrays(mask, bias, keep), rate, warning)


@jax.jit(static_argnames=("problem", "rate", "warning"))
def _run(
    problem: Problem,
    arrays: arguments.Arrays,
    scores: dense.ScoreArrays,
    rate: float,
    warning: str | None,
) -> tuple[jax.Array, jax.Array]:
    q, k, v = (arrays[name] for name in "qkv")
    like = q, q[..., 0]
    if q.size == 0 or k.size == 0:
        out = jnp.zeros_like(q, shape=(*q.shape[:-1], v.shape[-1]))
        return out, jnp.full_like(like[1], -jnp.inf, jnp.float32)

    @jax.checkpoint
    def attend(arrays: arguments.Arrays, scores: dense.ScoreArrays) -> tuple[jax.Array, jax.Array]:
        operands = arguments.to_operands(problem, arrays)
        if warning:
            operands["q"] = warn_when_lowered(operands["q"], warning, problem.backend_keyword)
        return dense.attend(problem, operands, scores, rate)

    return sharded_like(like, attend)(arrays, scores)
