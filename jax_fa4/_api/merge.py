"""Joins the results of attention over disjoint sets of keys."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jax_fa4._core.jax_flags import entry_point


@entry_point
def merge_attention(
    outs: Sequence[jax.Array], lses: Sequence[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """Joins `attention`'s results for the same queries over disjoint keys.

    A part in which a row saw no key (`lse = -inf`) adds nothing to that row, and gets no gradient.
    Sinks must go to one of the parts only.

    Args:
      outs: each part's `out`, all of one shape and dtype.
      lses: each part's `lse`, of shape `out.shape[:-1]`.

    Returns:
      `(out, lse)` as if all the keys had gone into one call. Both are differentiable.
    """
    _check_parts(outs, lses)
    lse = jnp.stack(list(lses)).astype(jnp.float32)
    empty = lse == -jnp.inf
    keyless = empty.all(axis=0)
    # Each `where` comes before its singular operation too, or its gradient would be 0 * inf.
    peak = jax.lax.stop_gradient(jnp.where(keyless, 0, lse.max(axis=0)))
    weights = jnp.where(empty, 0, jnp.exp(jnp.where(empty, peak, lse) - peak))
    total = jnp.where(keyless, 1, weights.sum(axis=0))
    parts = jnp.where(empty[..., None], 0, jnp.stack(list(outs)).astype(jnp.float32))
    out = jnp.sum(parts * (weights / total)[..., None], axis=0)
    return out.astype(outs[0].dtype), jnp.where(keyless, -jnp.inf, peak + jnp.log(total))


def _check_parts(outs: Sequence[jax.Array], lses: Sequence[jax.Array]) -> None:
    if len(outs) != len(lses) or len(outs) == 0:
        raise ValueError(
            f"outs has {len(outs)} parts and lses {len(lses)}; they must be equally long, not empty"
        )
    shape, dtype = outs[0].shape, outs[0].dtype
    for index, (out, lse) in enumerate(zip(outs, lses, strict=True)):
        for name, array in ((f"outs[{index}]", out), (f"lses[{index}]", lse)):
            if not jnp.issubdtype(array.dtype, jnp.floating):
                raise TypeError(f"{name} has dtype {array.dtype}; it must be floating-point")
        if out.dtype != dtype:
            raise TypeError(f"outs[{index}] has dtype {out.dtype}; it must have outs[0]'s, {dtype}")
        if out.shape != shape or not shape:
            raise ValueError(
                f"outs[{index}] has shape {out.shape}; it must have outs[0]'s, {shape}"
            )
        if lse.shape != shape[:-1]:
            raise ValueError(f"lses[{index}] has shape {lse.shape}; it must be {shape[:-1]}")
