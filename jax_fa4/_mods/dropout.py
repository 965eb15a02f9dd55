"""Dropout, as a function of a score's indices that every backend can afford.

Each query, each key, and each pair of batch row and head draws an odd 32-bit word. A probability is
kept if the product of its three words, modulo 2^32, reaches a threshold. For any two scores that is
multiply-shift hashing with an independent multiplier, and a kernel spends one multiplication on it.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_fa4._core.expression import Expression, load
from jax_fa4._core.mods import BATCH, HEAD, QUERY, WHOLE_KEY
from jax_fa4._core.problem import is_symbolic

TABLES = ("dropout_heads", "dropout_queries", "dropout_keys")
_WORDS = 2**32
_VECTOR = 4  # words that a kernel can load at once, from a table that holds whole vectors


def threshold(rate: float) -> int:
    return min(round(rate * _WORDS), _WORDS - 2)


def kept_share(rate: float) -> float:
    return 1 - threshold(rate) / _WORDS


def kept(rate: float) -> Expression:
    indices = (BATCH, HEAD), (QUERY,), (WHOLE_KEY,)
    words = (load(name, "uint32", *at) for name, at in zip(TABLES, indices, strict=True))
    return Expression("product", "uint32", tuple(words)) >= threshold(rate)


def tables(key: jax.Array, shape: tuple[Any, ...]) -> dict[str, jax.Array]:
    """For scores of that shape, `[B, H, Sq, Sk]`. A word does not depend on the shape."""
    seeds = jax.random.bits(key, (len(TABLES), 2), jnp.uint32)
    batch, head = (lax.broadcasted_iota(jnp.uint32, shape[:2], axis) for axis in range(2))
    lengths = (n if is_symbolic(n) else -(-n // _VECTOR) * _VECTOR for n in shape[2:])
    counters = _mix(batch ^ seeds[0, 1]) + head, *(lax.iota(jnp.uint32, n) for n in lengths)
    terms = zip(TABLES, counters, seeds, strict=True)
    return {name: _mix(_mix(x + seed[0]) ^ seed[1]) | 1 for name, x, seed in terms}


def keep_mask(key: jax.Array, rate: float, shape: tuple[int, ...]) -> jax.Array:
    heads, queries, keys = tables(key, shape).values()
    words = heads[:, :, None, None] * queries[: shape[2], None] * keys[: shape[3]]
    return words >= jnp.uint32(threshold(rate))


def _mix(x: jax.Array) -> jax.Array:
    """A bijection in which every bit affects every other, with MurmurHash3's constants."""
    x = (x ^ x >> 16) * jnp.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * jnp.uint32(0xC2B2AE35)
    return x ^ x >> 16
