"""Estimates from a batch's static shapes what each choice of tiles would compute in vain."""

from __future__ import annotations

import numpy as np

from jax_fa4._core.split_kv import ceil_div
from jax_fa4._plan.batch import Batch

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


def mean_keys(batch: Batch) -> float:
    """How many a query sees if the sequences are equally long, and have no window but causal."""
    queries = batch.q.shape[0] / batch.queries.count
    keys = batch.keys.size or batch.k.shape[0] / batch.keys.count
    return keys - min(queries, keys) / 2 if batch.window[1] == 0 else keys
