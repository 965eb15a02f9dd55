"""A workload's features as one array to add to the scores, which is all that cuDNN and SDPA take.

What the learned array does not touch is built outside the timing, as a block mask is.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp

from jax_fa4._cli.bench import arrays, expressions
from jax_fa4._cli.bench.expressions import SCORE_ARGUMENTS
from jax_fa4._cli.bench.features import Features, grid

FIXED = "fixed bias"
_HIDDEN = -(2.0**41)  # what JAX gives cuDNN for a masked score


def prepare(features: Features, timed_pass: str, inputs: arrays.Inputs) -> arrays.Inputs:
    """`{FIXED: array}`, unless nothing is fixed."""
    score = None if is_learned(features, timed_pass) else features.whole_score
    if not (score or features.mask):
        return {}
    shape = (*features.extents(score, features.mask)[:2], *features.scores[2:])
    indices = grid(shape, jnp)
    tables = arrays.captured_arrays(inputs)
    bias = expressions.function(score or "s", SCORE_ARGUMENTS, jnp, tables)(0.0, *indices)
    if features.mask:
        bias = jnp.where(arrays.mask_at(features.mask, *indices), bias, _HIDDEN)
    return {FIXED: jnp.broadcast_to(bias, shape).astype(jnp.bfloat16)}


def is_learned(features: Features, timed_pass: str) -> bool:
    return timed_pass == "step" and features.learned is not None


def learned_part(
    features: Features, library: Any, arange: Callable[[int], Any], tables: Mapping[str, Any]
) -> Any:
    """The bias as a differentiable function of `tables`, in JAX or in PyTorch."""
    if features.score is None:
        return tables["bias"]
    score = features.whole_score or "s"
    shape = (*features.extents(score)[:2], *features.scores[2:])
    b, h, q, k = (
        arange(size).reshape([-1 if other == axis else 1 for other in range(4)])
        for axis, size in enumerate(shape)
    )
    bias_at = expressions.function(score, SCORE_ARGUMENTS, library, tables)
    if not expressions.is_relative(score):
        return library.broadcast_to(bias_at(0.0, b, h, q, k), shape)
    # The gradient of a gather is an atomic add for each score. So look up each diagonal once, and
    # repeat that row with a skew: its gradient is a sum along the diagonals.
    size = shape[-1]
    offsets = library.clip(arange(2 * size) - (size - 1), None, size - 1).reshape(1, 1, 1, -1)
    rows = library.broadcast_to(bias_at(0.0, b, h, 0, offsets), (*shape[:3], 2 * size))
    skewed = rows.reshape(*shape[:2], -1)[..., : size * (2 * size - 1)].reshape(*shape[:3], -1)
    return skewed[..., size - 1 :]
