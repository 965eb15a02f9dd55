"""What a workload does to its scores beyond `causal`: functions, a bias, a mask and dropout."""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from jax_fa4._cli.bench import expressions
from jax_fa4._cli.bench.expressions import MASK_ARGUMENTS, SCORE_ARGUMENTS

KEYS = ("score", "mask", "mask_array", "bias", "learned", "dropout")
BLOCK = 64  # every peer's block is a multiple of this

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Features:
    scores: Shape  # [batch, heads, queries, keys]
    causal: bool
    score: str | None = None
    mask: str | None = None
    mask_array: Shape | None = None  # the contenders get `mask` as a bool array of this shape
    bias: Shape | None = None
    learned: str | None = None  # the array whose gradient a step includes
    dropout: float = 0.0

    @property
    def whole_score(self) -> str | None:
        """`score` with the bias in it, for the peers that take a bias only as a function."""
        if self.bias is None:
            return self.score
        biased = f"s + {_element('bias', self.bias)}"
        return expressions.substitute(self.score, "s", biased) if self.score else biased

    @property
    def given_mask(self) -> str | None:
        """The mask as the contenders know it: they may not see through an array."""
        return _element("mask", self.mask_array) if self.mask_array else self.mask

    @property
    def is_additive(self) -> bool:
        """Whether a bias array can do the work of `score`."""
        return expressions.derivative(self.score or "s", "s") == "1.0"

    def shapes(self) -> dict[str, Shape]:
        """The float arrays. Each that `score` reads is as large as its indices need."""
        shapes = {"bias": self.bias} if self.bias else {}
        for name, indices in expressions.lookups(self.score or "s").items():
            shapes[name] = tuple(map(self._extent, indices))
        return shapes

    def extents(self, *texts: str | None) -> Shape:
        """`scores`, with 1 for each index that none of the expressions mentions."""
        used = {name for text in filter(None, texts) for name in expressions.names(text)}
        return tuple(
            size if name in used else 1
            for name, size in zip(MASK_ARGUMENTS, self.scores, strict=True)
        )

    def visible_scores(self) -> int:
        counts = _count_visible(self)[0]
        return int(np.broadcast_to(counts, (*self.scores[:2], *counts.shape[2:])).sum())

    def sees_later_keys(self) -> bool:
        return _count_visible(self)[1]

    def blocks(self, rows: int, columns: int) -> tuple[np.ndarray, np.ndarray]:
        """Which blocks are seen in part, and which whole, as `[batch, heads, row, column]`."""
        counts = _count_visible(self)[0]
        for axis, size in ((2, rows), (3, columns)):
            counts = np.add.reduceat(counts, range(0, counts.shape[axis], size // BLOCK), axis)
        whole = counts == rows * columns
        return (counts > 0) & ~whole, whole

    def _extent(self, index: str) -> int:
        """Tries the edges of the square alone, where an index in practice has its extremes."""
        b, h, q, k = grid(self.scores, np)
        at = expressions.function(index, MASK_ARGUMENTS, np, {})
        edges = [np.ravel(at(b, h, q[:, :, [0, -1]], k)), np.ravel(at(b, h, q, k[..., [0, -1]]))]
        values = np.concatenate(edges)
        if values.dtype.kind != "i" or values.min() < 0:
            raise ValueError(f"the index {index!r} must be an integer from 0")
        return int(values.max()) + 1


def grid(shape: Shape, library: Any) -> list[Any]:
    """An array of indices for each axis, which broadcast to `shape`."""
    axes = (library.arange(size, dtype=library.int32) for size in shape)
    return list(library.meshgrid(*axes, indexing="ij", sparse=True))


def parse(scores: Shape, causal: bool, given: Mapping[str, Any]) -> Features:
    for key, arguments in (("score", SCORE_ARGUMENTS), ("mask", MASK_ARGUMENTS)):
        if key in given:
            expressions.check(given[key], arguments)
    shapes = {key: tuple(given[key]) for key in ("bias", "mask_array") if key in given}
    for key, shape in shapes.items():
        sizes = zip(shape, scores, strict=False)
        if len(shape) != 4 or any(type(x) is not int or x not in (1, size) for x, size in sizes):
            raise ValueError(f"{key} is {list(shape)}, which does not broadcast to {list(scores)}")
    features = Features(scores, causal, **{**given, **shapes})
    if type(features.dropout) not in (int, float) or not 0 <= features.dropout < 1:
        raise ValueError(f"dropout is {json.dumps(features.dropout)}, and not a rate in [0, 1)")
    if features.mask and expressions.lookups(features.mask):
        raise ValueError(f"the mask {features.mask!r} may not read an array")
    if features.mask_array:
        needed = features.extents(features.mask)
        if not features.mask or any(np.less(features.mask_array, needed)):
            raise ValueError("mask_array needs a mask, and an axis for each index that it uses")
    if features.score and (taken := {"bias", "mask"} & expressions.names(features.score)):
        raise ValueError(f"a score may not call its array {min(taken)}")
    if features.learned not in (None, *features.shapes()):
        raise ValueError(f"learned is {features.learned!r}, and there is no such array")
    return features


def _element(name: str, shape: Shape) -> str:
    indices = (x if size > 1 else "0" for x, size in zip(MASK_ARGUMENTS, shape, strict=True))
    return f"{name}[{', '.join(indices)}]"


@functools.cache
def _count_visible(features: Features) -> tuple[np.ndarray, bool]:
    """The visible scores in each square of BLOCK, and whether any lies above the diagonal."""
    shape = (*features.extents(features.given_mask)[:2], *features.scores[2:])
    b, h, queries, k = grid(shape, np)
    mask = expressions.function(features.mask or "k >= 0", MASK_ARGUMENTS, np, {})
    counts, sees_later = [], False
    for first in range(0, shape[2], BLOCK):
        q = queries[:, :, first : first + BLOCK]
        later = k > q
        seen = mask(b, h, q, k) & ~later if features.causal else mask(b, h, q, k)
        seen = np.broadcast_to(seen, (*shape[:2], q.size, k.size))
        sees_later = sees_later or bool((seen & later).any())
        by_key = seen.sum(2, np.uint8)
        counts.append(np.add.reduceat(by_key, range(0, k.size, BLOCK), -1, np.int64))
    return np.stack(counts, 2), sees_later
