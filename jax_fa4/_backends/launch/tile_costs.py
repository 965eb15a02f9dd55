"""Estimates from a batch's static shapes how much work each choice of tiles would make."""

from __future__ import annotations

import jax
import numpy as np

from jax_fa4._core.split_kv import ceil_div
from jax_fa4._plan.batch import Batch, Slots

_PACKED_LENGTH = 6144  # stands for lengths that only the device knows: long, and whole tiles


def computed_scores(batch: Batch, queries: int, keys: int, key_alignment: int = 1) -> int:
    """Those of one sequence and head in blocks of `queries` by `keys`, masked ones included."""
    rows, columns = (x.size or _PACKED_LENGTH for x in (batch.queries, batch.keys))
    left, right = batch.window
    diagonal = np.arange(0, rows, queries) + columns - rows  # of each tile's first query
    start = 0 if left is None else np.clip(diagonal - left, 0, columns)
    end = np.clip(diagonal + queries + (rows + columns if right is None else right), 0, columns)
    reach = end - start // key_alignment * key_alignment
    return int(ceil_div(reach, keys).sum()) * queries * keys


def visiting_queries(batch: Batch, queries: int, keys: int) -> np.ndarray:
    """For each tile of `keys` in a typical sequence, the queries in the blocks that see it."""
    rows, columns = _typical_size(batch.queries, batch.q), _typical_size(batch.keys, batch.k)
    left, right = (rows + columns if side is None else side for side in batch.window)
    diagonal = np.arange(0, columns, keys) + rows - columns  # the query of each tile's first key
    start, end = np.clip([diagonal - right, diagonal + keys + left], 0, rows)
    return np.where(start < end, ceil_div(end, queries) - start // queries, 0) * queries


def window_share(batch: Batch) -> float:
    """Of a typical sequence's keys. It is 1 unless the window has two sides."""
    left, right = batch.window
    if left is None or right is None:
        return 1
    return min((left + right + 1) / _typical_size(batch.keys, batch.k), 1)


def _typical_size(slots: Slots, array: jax.Array) -> int:
    """Most of a packed batch's work is in sequences that are longer than the mean."""
    return slots.size or min(len(array), ceil_div(2 * len(array), slots.count))


def mean_keys(batch: Batch) -> float:
    """How many a query sees if the sequences are equally long, and have no window but causal."""
    queries = batch.q.shape[0] / batch.queries.count
    keys = batch.keys.size or batch.k.shape[0] / batch.keys.count
    return keys - min(queries, keys) / 2 if batch.window[1] == 0 else keys
