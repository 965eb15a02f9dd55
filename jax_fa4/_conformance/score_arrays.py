"""Random biases, masks, positions, ids and captured arrays, with structure the size of tiles."""

from __future__ import annotations

from typing import Any

import numpy as np

from jax_fa4._conformance.case import Draw, Extents

BLOCK = 128


def normal(axes: str, dtype: Any = np.float32, size: float = 1.0) -> Draw:
    """An array with those axes, which holds NaN wherever only padding reads it."""

    def draw(extents: Extents, random: np.random.Generator) -> np.ndarray:
        shape = extents.shape(axes)
        values = np.asarray(size * random.standard_normal(shape, np.float32))
        for axis, real in (("q", extents.real_queries), ("k", extents.real_keys)):
            if axis in axes:
                is_read = np.asarray(real if "b" in axes else real.any(0))
                spread = [n if x in ("b", axis) else 1 for x, n in zip(axes, shape, strict=True)]
                values = np.where(is_read.reshape(spread), values, np.float32(np.nan))
        return values.astype(dtype)

    return draw


def table(*shape: int | str, dtype: Any = np.float32) -> Draw:
    """Normal values, on axes given by their letter or their size."""

    def draw(extents: Extents, random: np.random.Generator) -> np.ndarray:
        sizes = [extents.shape(x)[0] if isinstance(x, str) else x for x in shape]
        return np.asarray(random.standard_normal(sizes, np.float32)).astype(dtype)

    return draw


def integers(axes: str, low: int, high: int) -> Draw:
    return lambda extents, random: random.integers(low, high, extents.shape(axes), np.int32)


def patchwork(axes: str) -> Draw:
    """A mask whose blocks are hidden, full or speckled, with a few queries and keys all hidden."""

    def draw(extents: Extents, random: np.random.Generator) -> np.ndarray:
        shape = extents.shape(axes)
        blocks = [-(-n // BLOCK) if x in "qk" else n for x, n in zip(axes, shape, strict=True)]
        shares = random.permutation(np.resize([0.5, 0, 1, 0.05, 0], np.prod(blocks)))
        shares = shares.reshape(blocks)
        for axis in (i for i, x in enumerate(axes) if x in "qk"):
            shares = shares.take(np.arange(shape[axis]) // BLOCK, axis)
        mask = random.random(shape) < shares
        for axis in (i for i, x in enumerate(axes) if x in "qk" and shape[i] > 8):
            mask.swapaxes(0, axis)[[3, -5]] = False
        return mask

    return draw


def block_table(share: float) -> Draw:
    """bool [B, H, blocks of queries, blocks of keys], with empty rows and empty columns."""

    def draw(extents: Extents, random: np.random.Generator) -> np.ndarray:
        *outer, queries, keys = extents.shape("bhqk")
        blocks = random.random((*outer, -(-queries // BLOCK), -(-keys // BLOCK))) < share
        blocks[0, 0, 1:2] = blocks[-1, ..., 1:2] = False
        return blocks

    return draw


def positions(queries: int, keys: int, random: np.random.Generator) -> tuple[np.ndarray, ...]:
    """Keys in a cache that has wrapped round, and queries in shuffled runs. Some are negative."""
    runs = np.array_split(np.arange(keys - queries, keys), 4)
    first = random.integers(-50, 50)
    of_q = np.concatenate([runs[i] for i in random.permutation(4)])
    return first + of_q, first + np.roll(np.arange(keys), keys // 3)


def id_pairs(queries: int, keys: int, random: np.random.Generator) -> tuple[np.ndarray, ...]:
    """Runs of ids that come back. No key has id 3, no query id 4, and both have negative ones."""

    def runs(count: int, ids: list[int]) -> np.ndarray:
        run = np.cumsum(random.random(count) < 1 / 30)
        return np.resize([0, *random.permutation(ids)], count)[run]

    return runs(queries, [-1, 1, 2, 3]), runs(keys, [-1, 1, 2, 4])
