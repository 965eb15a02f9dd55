"""The score and mask functions of the named cases.

Each runs on JAX's scalars and on the reference's arrays: `xp` is `jax.numpy` or `numpy`, and `x`
holds the captured arrays. A cast to `float` gives float32 in one and float64 in the other.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_fa4._conformance.case import Draw, Extents, Function
from jax_fa4._conformance.score_arrays import BLOCK, block_table, integers, normal, table


def capturing(**captures: Draw) -> Callable[[Callable[..., Any]], Function]:
    return lambda body: Function(body, captures)


def chain(*functions: Function) -> Function:
    """Score functions, one after the other."""

    def body(xp: Any, x: Any, s: Any, *indices: Any) -> Any:
        for function in functions:
            s = function.body(xp, x, s, *indices)
        return s

    return Function(body, {name: x for f in functions for name, x in f.captures.items()})


def as_block_mask(mask: Function, axes: str) -> Function:
    return dataclasses.replace(mask, block_mask_axes=axes)


def _slopes(extents: Extents, random: np.random.Generator) -> np.ndarray:
    return np.geomspace(1 / 8, 1 / 256, extents.heads, dtype=np.float32)


@capturing(slopes=_slopes)
def alibi(xp: Any, x: Any, s: Any, b: Any, h: Any, q: Any, k: Any) -> Any:
    return s + x.slopes[h] * (k - q).astype(float)


@capturing()
def all_indices(xp: Any, x: Any, s: Any, b: Any, h: Any, q: Any, k: Any) -> Any:
    """Any index that is off by one moves lse by more than its tolerance."""
    b, h, q, k = (index.astype(float) for index in (b, h, q, k))
    return s * (1 + h / 16) + 0.3 * b + 0.2 * h + 0.03 * q - 0.01 * k


@capturing(buckets=table(32, "h"))
def t5(xp: Any, x: Any, s: Any, b: Any, h: Any, q: Any, k: Any) -> Any:
    """With a reach of 100, and not T5's 128, no distance lies on the edge of a bucket."""
    distance = xp.abs(k - q)
    far = 8 + (xp.log(xp.maximum(distance, 8).astype(float) / 8) * 8 / math.log(100 / 8)).astype(
        int
    )
    bucket = xp.where(distance < 8, distance, xp.minimum(far, 15)) + xp.where(k > q, 16, 0)
    return s + x.buckets[bucket, h]


def _by_distance(extents: Extents, random: np.random.Generator) -> np.ndarray:
    return table("h", sum(extents.shape("qk")) - 1)(extents, random)


@capturing(relative=_by_distance)
def by_distance(xp: Any, x: Any, s: Any, b: Any, h: Any, q: Any, k: Any) -> Any:
    """The table has a place for every distance, and `k - q` below 0 counts from its end."""
    return s + x.relative[h, k - q]


@capturing(short=table("h", 37), few=table(1), picks=integers("k", -90, 90))
def out_of_range(xp: Any, x: Any, s: Any, b: Any, h: Any, q: Any, k: Any) -> Any:
    """Indices run past both ends of every axis, some by as much as int32 allows."""
    wild = xp.where(q % 2 == 0, 2**31 - 1, -(2**31))
    return s * (1 + x.few[h + 1] / 8) + x.short[h, k - q] + x.short[wild, x.picks[k + 7]] / 2


@capturing(temperature=normal("h", size=0.2), shift=normal("h"))
def by_head(xp: Any, x: Any, s: Any, b: Any, h: Any, q: Any, k: Any) -> Any:
    """Only lse and sinks notice the shift, so most of its gradient cancels."""
    return s * xp.exp(x.temperature[h]) + x.shift[h]


@capturing(gate=normal("bq", size=0.3))
def by_query(xp: Any, x: Any, s: Any, b: Any, h: Any, q: Any, k: Any) -> Any:
    return s * (1 + x.gate[b, q])


@capturing(salience=normal("bhk"))
def by_key(xp: Any, x: Any, s: Any, b: Any, h: Any, q: Any, k: Any) -> Any:
    return s + x.salience[b, h, k]


@capturing(pairs=normal("qk", jnp.bfloat16))
def by_pair(xp: Any, x: Any, s: Any, b: Any, h: Any, q: Any, k: Any) -> Any:
    return s + x.pairs[q, k].astype(float)


@capturing(forget=normal("bhk", size=0.5))
def by_both_tokens(xp: Any, x: Any, s: Any, b: Any, h: Any, q: Any, k: Any) -> Any:
    """One array is read twice, as a forget gate's running sum is. For self-attention."""
    return s + x.forget[b, h, q] - x.forget[b, h, k]


@capturing(bend=normal("", size=0.3))
def non_additive(xp: Any, x: Any, s: Any, b: Any, h: Any, q: Any, k: Any) -> Any:
    """Its slope takes both signs, and it reaches far beyond the range of the old scores."""
    return 3 * xp.sin(s + x.bend[()]) + s * s / 8 + 200


@capturing(decay=normal("h", size=0.2))
def nan_after_the_diagonal(xp: Any, x: Any, s: Any, b: Any, h: Any, q: Any, k: Any) -> Any:
    """Its value and both its derivatives are NaN where `k > q`, which a mask must hide."""
    root = xp.sqrt((q - k).astype(float) + 0.5)
    return s * (1 + root / 32) + x.decay[h] * root


@capturing()
def hides_by_infinity(xp: Any, x: Any, s: Any, b: Any, h: Any, q: Any, k: Any) -> Any:
    """Hides whole rows, and the first keys of others, so that their maximum starts at -inf."""
    hidden = (q % 11 == h + 1) | ((q % 2 == 0) & (k < q - 20)) | (k % 13 == 5)
    return xp.where(hidden, xp.where(b == 0, -math.inf, -3e38), s)


@capturing()
def up_to_the_query(xp: Any, x: Any, b: Any, h: Any, q: Any, k: Any) -> Any:
    return k <= q


@capturing()
def sinks_and_window(xp: Any, x: Any, b: Any, h: Any, q: Any, k: Any) -> Any:
    """Each head has a window of its own, so the heads of a group see different blocks."""
    return (k <= q) & ((k < 4) | (q - k < 20 + 70 * h))


@capturing()
def neighbourhood(xp: Any, x: Any, b: Any, h: Any, q: Any, k: Any) -> Any:
    """Pixels of an image 48 wide."""
    return (xp.abs(q // 48 - k // 48) <= 1) & (xp.abs(q % 48 - k % 48) <= 3)


@capturing()
def block_diffusion(xp: Any, x: Any, b: Any, h: Any, q: Any, k: Any) -> Any:
    """260 noisy tokens, then as many clean ones."""
    noisy = xp.where(k < 260, q // 4 == k // 4, (k - 260) // 4 < q // 4)
    return xp.where(q < 260, noisy, (k >= 260) & (k // 4 <= q // 4)) | (k % 32 == q % 32)


@capturing(tree=integers("bq", 1, 2**7))
def draft_tree(xp: Any, x: Any, b: Any, h: Any, q: Any, k: Any) -> Any:
    """Each query has a word whose bits say which keys it sees. Some blocks are hidden from all."""
    return ((x.tree[b, q] >> (k + h) % 7) & 1 == 1) & (k // BLOCK % 3 != 1)


def _blocks(xp: Any, x: Any, b: Any, h: Any, q: Any, k: Any) -> Any:
    return x.blocks[b, h, q // BLOCK, k // BLOCK]


listed_blocks = Function(_blocks, {"blocks": block_table(0.5)})
few_listed_blocks = Function(_blocks, {"blocks": block_table(0.15)})
