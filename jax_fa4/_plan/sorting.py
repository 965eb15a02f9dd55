"""Sorts blocks of scores into hidden, partial and full, without evaluating every score.

What depends on the query alone, or the key alone, is evaluated exactly, which is linear work.
`bounds` takes it from there. An array indexed by both is searched where a block can reach it.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_fa4._core.expression import Expression, in_order
from jax_fa4._core.mods import KEY, OWN_HEAD, POSITION, SLOT
from jax_fa4._plan.bounds import Bounds, anything, propagate
from jax_fa4._plan.evaluate import Evaluation, gather

# Of one index, these have bounds as tight as an evaluation would give, which takes a kernel.
_TIGHT = {"leaf", "const", "add", "sub", "neg", "div", "shift_right_arithmetic", "lt", "le"}
_MOST_UNROLLED = 16  # a search of no more elements fuses with what follows it
_LONGEST_SEARCH = 2**16


class Tiles(NamedTuple):
    """Runs of consecutive queries, or keys. All but `size` are int32 `[tiles]`."""

    slot: jax.Array
    first: jax.Array  # from the start of the slot
    real: jax.Array  # how many are
    size: int


def sort_blocks(
    visible: Expression,
    arrays: Mapping[str, jax.Array],
    heads: int,
    queries: Tiles,
    keys: Tiles,
    key_tiles: jax.Array,
) -> Bounds:
    """Whether each block is surely full, and whether it may show anything.

    `key_tiles` is `[query tiles, blocks]`: for each query tile, its slot's rows of `keys`. The
    results broadcast to `[query tiles, heads, blocks]`.
    """
    return _Sorter(arrays, heads, queries, keys, key_tiles).bounds(visible)


@dataclasses.dataclass(frozen=True)
class _Sorter:
    arrays: Mapping[str, jax.Array]
    heads: int
    queries: Tiles
    keys: Tiles
    key_tiles: jax.Array
    known: dict[Expression, Bounds] = dataclasses.field(default_factory=dict)

    def bounds(self, x: Expression) -> Bounds:
        if x not in self.known:
            self.known[x] = self._derive(x)
        return self.known[x]

    def _derive(self, x: Expression) -> Bounds:
        if x.op == "const":
            return propagate(jnp, x, [])
        varying = x.leaves & {"position", "key"}
        is_tight = bool(varying) and {part.op for part in in_order([x])} <= _TIGHT
        if x.op == "leaf" or (len(varying) < 2 and not is_tight and x.op != "sorted"):
            return self._along_one_axis(x)
        if x.op == "load":
            return self._search(x)
        # The bounds of a bit are those of its word, and a sorted mask's those of its kind.
        inputs = x.inputs[:1] * 2 if x.op in ("bit", "sorted") else x.inputs
        return propagate(jnp, x, [] if x.op == "call" else [self.bounds(y) for y in inputs])

    def _along_one_axis(self, x: Expression) -> Bounds:
        index, tiles = (KEY, self.keys) if "key" in x.leaves else (POSITION, self.queries)
        last = jnp.maximum(tiles.real - 1, 0)[:, None, None]
        within = jnp.minimum(jnp.arange(tiles.size, dtype=jnp.int32), last)
        leaves = {
            SLOT: tiles.slot[:, None, None],
            OWN_HEAD: jnp.arange(self.heads, dtype=jnp.int32)[None, :, None],
            index: tiles.first[:, None, None] + within,
        }
        if x is index:
            ends = tiles.first[:, None], tiles.first[:, None] + last[..., 0]
        else:
            values = jnp.expand_dims(y := Evaluation(self.arrays, leaves)(x), range(3 - y.ndim))
            ends = values.min(axis=2), values.max(axis=2)
        if index is POSITION:
            return Bounds(*(end[..., None] for end in ends))
        return Bounds(*(end.at[self.key_tiles].get(mode="clip").swapaxes(1, 2) for end in ends))

    def _search(self, x: Expression) -> Bounds:
        """The least and the greatest element in the box that bounds the indices."""
        array = self.arrays[x.detail]
        pairs = zip(x.inputs, array.shape, strict=True)
        box = [Bounds(*(jnp.clip(end, 0, n - 1) for end in self.bounds(i))) for i, n in pairs]
        sides = [min(n, self._reach(i) + 1) for i, n in zip(x.inputs, array.shape, strict=True)]
        if math.prod(sides) > _LONGEST_SEARCH:
            return anything(x.dtype)

        def probe(steps: tuple[jax.Array | int, ...]) -> jax.Array:
            trailing = (..., *[None] * jnp.ndim(steps[0]))
            terms = zip(box, steps, strict=True)
            at = [jnp.minimum(i.low[trailing] + step, i.high[trailing]) for i, step in terms]
            return gather(array, at).astype(x.dtype)

        if math.prod(sides) <= _MOST_UNROLLED:
            found = [probe(steps) for steps in itertools.product(*map(range, sides))]
            ends = functools.reduce(jnp.minimum, found), functools.reduce(jnp.maximum, found)
        else:
            values = probe(jnp.unravel_index(jnp.arange(math.prod(sides), dtype=jnp.int32), sides))
            ends = values.min(axis=-1), values.max(axis=-1)
        covered = (i.high - i.low < side for i, side in zip(box, sides, strict=True))
        complete = functools.reduce(jnp.logical_and, covered)
        return Bounds(*(jnp.where(complete, *x) for x in zip(ends, anything(x.dtype), strict=True)))

    def _reach(self, index: Expression) -> int:
        """A guess at how far `index` varies within a block. `_search` checks it."""
        reaches = {POSITION: self.queries.size - 1, KEY: self.keys.size - 1}
        for x in in_order([index]):
            inputs = [reaches[y] for y in x.inputs]
            constant = abs(x.inputs[-1].value or 0) if x.inputs else 0
            if x.op in ("add", "sub"):
                reaches[x] = sum(inputs)
            elif x.op == "mul":
                reaches[x] = max(inputs) * math.ceil(max(abs(y.value or 1) for y in x.inputs))
            elif x.op in ("div", "shift_right_arithmetic") and constant >= 1:
                reaches[x] = -(-inputs[0] // int(constant if x.op == "div" else 2**constant))
            elif x.op != "leaf" or x not in reaches:
                reaches[x] = max(inputs[x.op == "select" :], default=0)
        return reaches[index]
