"""Attention of one tile of queries with one block of keys, and its gradients.

A tile's arrays are `[..., Hk, group, rows, columns]`, and a block's `[..., Hk, keys, columns]`, in
float32 or wider. JAX can differentiate the forward arithmetic, also for rows that see no key.
"""

from __future__ import annotations

import dataclasses
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jax_fa4._core.score_mod import Indices, ScoreMod


class Block(NamedTuple):
    """Keys and values, and what goes with their scores. Those arrays broadcast to the scores."""

    k: jax.Array
    v: jax.Array
    visible: jax.Array
    indices: Indices | None  # if the score function reads them
    bias: jax.Array | None = None
    kept: jax.Array | None = None  # by dropout


class Softmax(NamedTuple):
    """The online softmax over the keys so far: the sums are relative to `exp(maximum)`."""

    maximum: jax.Array
    total: jax.Array
    weighted: jax.Array

    @classmethod
    def before_any_key(cls, q: jax.Array, value_dim: int, sinks: jax.Array | None) -> Softmax:
        logits = jnp.zeros_like(q[..., 0]) + (-jnp.inf if sinks is None else sinks)
        maximum = lax.stop_gradient(logits)
        weighted = jnp.zeros_like(q, shape=(*q.shape[:-1], value_dim))
        return cls(maximum, jnp.exp(logits - _finite(maximum)), weighted)

    def results(self) -> tuple[jax.Array, jax.Array]:
        """`out` and `lse`."""
        total = jnp.where(self.total == 0, 1, self.total)
        return self.weighted / total[..., None], self.maximum + jnp.log(total)


class BackwardRows(NamedTuple):
    """What the backward pass reads for a tile."""

    q: jax.Array
    dout: jax.Array
    lse: jax.Array
    delta: jax.Array  # rowsum(dout * out) - dlse


@dataclasses.dataclass(frozen=True)
class BlockAttention:
    scale: float
    score_mod: ScoreMod | None
    kv_dtype: DTypeLike  # as stored

    def forward(self, q: jax.Array, block: Block, softmax: Softmax) -> Softmax:
        scores = jnp.where(block.visible, self._scores(q, block)[0], -jnp.inf)
        maximum = lax.stop_gradient(jnp.maximum(softmax.maximum, scores.max(-1)))
        p = jnp.exp(scores - _finite(maximum)[..., None])
        decay = jnp.exp(softmax.maximum - _finite(maximum))
        kept = p if block.kept is None else jnp.where(block.kept, p, 0)
        return Softmax(
            maximum,
            softmax.total * decay + p.sum(-1),
            softmax.weighted * decay[..., None]
            + self._matmul("...hgqk,...hkd->...hgqd", kept, block.v),
        )

    def backward(self, rows: BackwardRows, block: Block) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The block's part of dQ, and the tile's of dK and dV. Those two have the keys first."""
        scores, results = self._scores(rows.q, block)
        p = jnp.where(block.visible, jnp.exp(scores - rows.lse[..., None]), 0)
        dp = self._matmul("...hgqd,...hkd->...hgqk", rows.dout, block.v)
        ds = p * (dp - rows.delta[..., None]) * self.scale
        if self.score_mod is not None:
            results = jnp.where(block.visible, results, 0)
            ds = self.score_mod.function.pull_back(_ArrayMath(), ds, results, block.indices)
        return (
            self._matmul("...hgqk,...hkd->...hgqd", ds, block.k),
            self._matmul("...hgqk,...hgqd->...khd", ds, rows.q),
            self._matmul("...hgqk,...hgqd->...khd", p, rows.dout),
        )

    def _scores(self, q: jax.Array, block: Block) -> tuple[jax.Array, jax.Array]:
        """The score hook. Returns the scores, and what the score function itself gave."""
        scores = results = self._matmul("...hgqd,...hkd->...hgqk", q, block.k) * self.scale
        if (mod := self.score_mod) is not None:
            results = mod.function.apply(_ArrayMath(), scores / mod.unit, block.indices)
            scores = mod.unit * results
        return scores if block.bias is None else scores + block.bias.astype(scores.dtype), results

    def _matmul(self, subscripts: str, left: jax.Array, right: jax.Array) -> jax.Array:
        # A GPU's default rounds to TF32, which holds 16-bit inputs exactly, but no others.
        precision = "high" if jnp.dtype(self.kv_dtype).itemsize == 2 else "highest"
        return jnp.einsum(subscripts, left, right, precision=precision)


class _ArrayMath:
    add = staticmethod(operator.add)
    multiply = staticmethod(operator.mul)
    negate = staticmethod(operator.neg)
    tanh = staticmethod(jnp.tanh)

    def multiply_add(self, a: jax.Array, b: jax.Array, c: jax.Array) -> jax.Array:
        return a * b + c

    def to_float(self, integers: jax.Array) -> jax.Array:
        return integers.astype(jnp.float32)


def _finite(maximum: jax.Array) -> jax.Array:
    """A value that is safe to subtract from a row whose scores are all -inf."""
    return jnp.where(maximum == -jnp.inf, 0, maximum)
