"""The expressions of the arguments that are arrays: a bias, dense masks, positions and ids."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp

from jax_fa4._core.expression import Dtype, Expression, apply, const, load, substitute
from jax_fa4._core.mods import KEY, KEY_ROW, OWN_HEAD, POSITION, ROW, SCORE, Mods, Partial
from jax_fa4._core.operands import WORD_BITS
from jax_fa4._core.problem import is_symbolic
from jax_fa4._mods.primitives import held_as
from jax_fa4._sharding.mesh_types import reshard

Shape = tuple[int, ...]


def with_bias(mods: Mods, shape: Shape) -> Mods:
    """`mods`, whose score function gets the score plus the operand "bias"."""
    bias = _element("bias", "float32", shape, KEY)
    if mods.score is None:
        mods = dataclasses.replace(mods, score=SCORE, derivative=const(1, "float32"))
    mods = mods.map(lambda x: substitute(x, {SCORE: SCORE + bias}))
    if mods.derivative is None:
        return mods
    return dataclasses.replace(mods, partials=(*mods.partials, Partial(bias, mods.derivative)))


def dense_mask(name: str, shape: Shape) -> Expression:
    """For the bool array of that shape which `as_bits` has turned into the operand `name`."""
    if not _is_packed(shape):
        return _element(name, "bool", shape, KEY)
    return Expression("bit", "bool", (_element(name, "uint32", shape, KEY >> 5), KEY))


def as_bits(mask: jax.Array) -> jax.Array:
    """32 keys in a word: the kernels then load little, and blocks are sorted by their words."""
    if not _is_packed(mask.shape):
        return mask
    *rows, keys = mask.shape
    sharding = jax.typeof(mask).sharding
    mask = reshard(mask, sharding.update(spec=jax.P(*sharding.spec[: len(rows)])))
    padded = jnp.pad(mask, [(0, 0)] * len(rows) + [(0, -keys % WORD_BITS)])
    bits = padded.reshape(*rows, -(-keys // WORD_BITS), WORD_BITS)
    places = jnp.uint32(1) << jnp.arange(WORD_BITS, dtype=jnp.uint32)
    return jnp.where(bits, places, 0).sum(axis=-1, dtype=jnp.uint32)


def as_loadable(array: jax.Array, is_float: bool = False) -> jax.Array:
    """In 32 bits, unless the kernels can load its own dtype and that is a float if it has to be."""
    held = "float32" if is_float else held_as(array.dtype)
    if held == "float32":
        return array if array.dtype in (jnp.bfloat16, jnp.float16) else array.astype(held)
    is_loadable = held in (None, "bool") or jnp.iinfo(array.dtype).bits in (8, 16)
    return array if is_loadable else array.astype(held)


def within_window(left: int | None, right: int | None) -> Expression:
    """By the operands "q_positions" and "k_positions", whose difference may not fit int32."""
    key, query = load("k_positions", "int32", KEY_ROW), load("q_positions", "int32", ROW)
    visible = const(True, "bool")
    if left is not None:
        visible &= key >= apply("max", query, left - 2**31) - left
    if right is not None:
        visible &= key <= apply("min", query, 2**31 - 1 - right) + right
    return visible


def same_ids() -> Expression:
    """By the operands "q_ids" and "k_ids"."""
    ids = load("q_ids", "int32", ROW)
    return apply("eq", ids, load("k_ids", "int32", KEY_ROW)) & (ids >= 0)


def _is_packed(shape: Shape) -> bool:
    return not is_symbolic(shape[-1]) and shape[-1] != 1


def _element(name: str, dtype: Dtype, shape: Shape, column: Expression) -> Expression:
    pairs = zip((OWN_HEAD, POSITION, column), shape[-3:], strict=True)
    return load(name, dtype, *(0 if size == 1 else index for index, size in pairs))
