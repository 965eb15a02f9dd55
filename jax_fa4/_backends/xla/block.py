"""Attention of one tile of queries with one block of keys, and its gradients.

A tile's arrays are `[..., Hk, group, rows, columns]`, and a block's `[..., Hk, keys, columns]`, in
float32 or wider. JAX can differentiate the forward arithmetic, also for rows that see no key.
"""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_fa4._backends.xla import learned
from jax_fa4._core import mods as leaves
from jax_fa4._core.expression import Expression
from jax_fa4._core.mods import LARGEST_LSE, LOWEST_SCORE, SCORE, Mods
from jax_fa4._plan.batch import Batch
from jax_fa4._plan.evaluate import Evaluation


class Indices(NamedTuple):
    """Where scores lie in the batch."""

    slot: jax.Array
    head: jax.Array
    position: jax.Array
    key: jax.Array

    def as_leaves(self) -> dict[Expression, jax.Array]:
        names = leaves.SLOT, leaves.OWN_HEAD, leaves.POSITION, leaves.KEY
        return dict(zip(names, self, strict=True))


class Block(NamedTuple):
    """Keys and values, and what goes with their scores. Those arrays broadcast to the scores."""

    k: jax.Array
    v: jax.Array
    visible: jax.Array
    indices: Indices | None  # if the batch has mods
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
    batch: Batch

    @property
    def mods(self) -> Mods:
        return self.batch.mods or Mods()

    def with_masks(self, block: Block) -> Block:
        """With what the mods hide and drop as well."""
        if self.mods.visible is not None:
            block = block._replace(
                visible=block.visible & self._evaluation(block)(self.mods.visible)
            )
        if self.mods.kept is not None:
            block = block._replace(kept=self._evaluation(block)(self.mods.kept))
        return block

    def forward(self, q: jax.Array, block: Block, softmax: Softmax) -> Softmax:
        """`block` comes from `with_masks`, here and in `backward`."""
        scores = self._modified(self._capped_scores(q, block), block)
        maximum = lax.stop_gradient(jnp.maximum(softmax.maximum, scores.max(-1)))
        p = jnp.exp(scores - _finite(maximum)[..., None])
        decay = jnp.exp(softmax.maximum - _finite(maximum))
        return Softmax(
            maximum,
            softmax.total * decay + p.sum(-1),
            softmax.weighted * decay[..., None]
            + self._matmul("...hgqk,...hkd->...hgqd", self._dropped(p, block), block.v),
        )

    def backward(
        self, rows: BackwardRows, block: Block, gradients: learned.Gradients, in_order: bool
    ) -> tuple[tuple[jax.Array, jax.Array, jax.Array], learned.Gradients]:
        """The block's part of dQ, and the tile's of dK and dV, which have the keys first.

        Also `gradients`, of the learned arrays, with the block's added, if need be `in_order`.
        """
        capped = self._capped_scores(rows.q, block)
        scores, lse, mods = self._modified(capped, block), rows.lse[..., None], self.mods
        is_live = scores != -jnp.inf
        if mods.score is not None:
            is_live &= ~(jnp.abs(lse) > LARGEST_LSE)
        p = jnp.where(is_live, jnp.exp(scores - lse), 0)
        dp = self._dropped(self._matmul("...hgqd,...hkd->...hgqk", rows.dout, block.v), block)
        ds = p * (dp - rows.delta[..., None])
        if mods.score is not None:
            evaluation = self._evaluation(block, capped)
            ds, gradients = learned.pull_back(mods, evaluation, ds, p != 0, gradients, in_order)
        if self.batch.softcap is not None:
            ds *= 1 - jnp.where(is_live, capped / self.batch.softcap, 0) ** 2
        ds *= self.batch.scale
        return (
            self._matmul("...hgqk,...hkd->...hgqd", ds, block.k),
            self._matmul("...hgqk,...hgqd->...khd", ds, rows.q),
            self._matmul("...hgqk,...hgqd->...khd", self._dropped(p, block), rows.dout),
        ), gradients

    def _capped_scores(self, q: jax.Array, block: Block) -> jax.Array:
        scores = self._matmul("...hgqd,...hkd->...hgqk", q, block.k) * self.batch.scale
        cap = self.batch.softcap
        return scores if cap is None else cap * jnp.tanh(scores / cap)

    def _modified(self, scores: jax.Array, block: Block) -> jax.Array:
        """The final scores, with -inf where they are masked."""
        if self.mods.score is not None:
            new = self._evaluation(block, scores)(self.mods.score).astype(scores.dtype)
            scores = jnp.broadcast_to(jnp.where(new < LOWEST_SCORE, -jnp.inf, new), scores.shape)
        if block.bias is not None:
            scores += block.bias.astype(scores.dtype)
        return jnp.where(block.visible, scores, -jnp.inf)

    def _dropped(self, p: jax.Array, block: Block) -> jax.Array:
        return p if block.kept is None else jnp.where(block.kept, p / self.mods.kept_share, 0)

    def _evaluation(self, block: Block, scores: jax.Array | None = None) -> Evaluation:
        assert block.indices is not None
        given = {} if scores is None else {SCORE: scores.astype(jnp.float32)}
        return Evaluation(self.batch.mod_arrays, block.indices.as_leaves() | given)

    def _matmul(self, subscripts: str, left: jax.Array, right: jax.Array) -> jax.Array:
        # A GPU's default rounds to TF32, which holds 16-bit inputs exactly, but no others.
        precision = "high" if self.batch.k.dtype.itemsize == 2 else "highest"
        return jnp.einsum(subscripts, left, right, precision=precision)


def _finite(maximum: jax.Array) -> jax.Array:
    """A value that is safe to subtract from a row whose scores are all -inf."""
    return jnp.where(maximum == -jnp.inf, 0, maximum)
