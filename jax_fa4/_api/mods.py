"""Checks the arguments that modify scores, and describes them as a problem's `Mods`."""

from __future__ import annotations

import dataclasses
import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp

from jax_fa4._api import options
from jax_fa4._api.arguments import Arrays, score_shape
from jax_fa4._api.block_mask import BlockMask
from jax_fa4._core.expression import Expression
from jax_fa4._core.jax_flags import entry_point
from jax_fa4._core.mods import Mods
from jax_fa4._core.problem import Problem
from jax_fa4._mods import arrays as array_mods
from jax_fa4._mods import dropout, functions

KEYWORDS = ("score_mod", "mask_mod", "dropout_rate", "dropout_key")


@entry_point
def dropout_mask(key: jax.Array, rate: float, shape: tuple[int, ...]) -> jax.Array:
    """The probabilities that `attention(..., dropout_rate=rate, dropout_key=key)` keeps.

    Args:
      key: a JAX random key, which may be traced.
      rate: the share to drop, from 0 to just below 1.
      shape: `(B, H, Sq, Sk)`. For packed sequences, B counts the slots, and each sequence takes the
        corner of its own size.

    Returns:
      A bool array of that shape, True where a probability is kept.
    """
    shape = tuple(shape)
    if len(shape) != 4:
        raise ValueError(f"shape is {shape}; it must be (batch, heads, queries, keys)")
    return dropout.keep_mask(_checked_key("key", key), _checked_rate("rate", rate), shape)


def with_mods(
    problem: Problem,
    arrays: Arrays,
    *,
    score_mod: Any = None,
    mask_mod: Any = None,
    dropout_rate: Any = 0.0,
    dropout_key: Any = None,
) -> tuple[Problem, Arrays]:
    """The call with its `Mods`, if it has any, and with the arrays that only those read."""
    captured, arrays = functions.Captured(), dict(arrays)
    # First, as a block mask brings its names.
    masks = _function_masks(mask_mod, captured, arrays, problem.context_shards)
    mods = Mods() if score_mod is None else functions.trace_score(score_mod, captured)
    if "bias" in arrays:
        mods = array_mods.with_bias(mods, arrays["bias"].shape)
    if "mask" in arrays:
        masks.append(array_mods.dense_mask("mask", arrays["mask"].shape))
    if "q_ids" in arrays:
        masks.append(array_mods.same_ids())
    if "q_positions" in arrays and problem.window != (None, None):
        masks.append(array_mods.within_window(*problem.window))
        unseen = -(2**31) if problem.window[1] is None else 2**31 - 1
        problem = dataclasses.replace(problem, window=(None, None), unseen_position=unseen)
    if masks:
        mods = dataclasses.replace(mods, visible=functools.reduce(operator.and_, masks))

    rate = _checked_rate("dropout_rate", dropout_rate)
    key = None if dropout_key is None else _checked_key("dropout_key", dropout_key)
    if rate and "kept" in arrays:
        kept = array_mods.dense_mask("kept", arrays["kept"].shape)
        mods = dataclasses.replace(mods, kept=kept, kept_share=1 - rate)
    elif rate and key is None:
        raise ValueError(f"dropout_rate is {rate}, which needs a dropout_key")
    elif rate:
        arrays["dropout_key"] = key
        mods = dataclasses.replace(
            mods, kept=dropout.kept(rate), kept_share=dropout.kept_share(rate)
        )
    if mods == Mods():
        return problem, arrays
    return dataclasses.replace(problem, mods=mods), arrays | captured.arrays


def _function_masks(
    mask_mod: Any, captured: functions.Captured, arrays: Arrays, shards: int
) -> list[Expression]:
    if mask_mod is None:
        return []
    if not isinstance(mask_mod, BlockMask):
        return [functions.trace_mask(mask_mod, captured)]
    shape = score_shape(arrays, shards)
    # Packed slots and caches are longer than their sequences, so only dense sizes must fit.
    is_dense = "cu_seqlens_q" not in arrays and "page_table" not in arrays
    for axis, (made_for, size) in enumerate(zip(mask_mod.shape, shape, strict=True)):
        if made_for is not None and size > made_for and (is_dense or axis < 2):
            raise ValueError(
                f"mask_mod is a block mask for {mask_mod.shape}, but the scores have shape "
                f"{shape}: (batch, heads, queries, keys)"
            )
    return [mask_mod._visible_with_kinds(captured)]


def _checked_rate(name: str, value: Any) -> float:
    rate = options.static_float(name, value)
    if not 0 <= rate < 1:
        raise ValueError(f"{name} is {rate}; it must be at least 0 and less than 1")
    return rate


def _checked_key(name: str, key: Any) -> jax.Array:
    dtype = getattr(key, "dtype", None)
    if dtype == jnp.uint32:
        key = jax.random.wrap_key_data(key)
    elif dtype is None or not jnp.issubdtype(dtype, jax.dtypes.prng_key):
        raise TypeError(f"{name} is {key!r}; it must be a key from jax.random.key")
    if key.shape != ():
        raise ValueError(f"{name} has shape {key.shape}; it must be one key")
    return key
