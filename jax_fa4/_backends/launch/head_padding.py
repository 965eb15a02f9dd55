"""Head dims whose rows TMA cannot address: the host appends zeros, and cuts them off the results.

Zeros change no score and no other column of a result. They cost a copy of each array.
"""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jax_fa4._core.operands import Operands, row_of
from jax_fa4._plan.batch import Batch
from jax_fa4._plan.pool_view import PoolView

_TMA_STRIDE_BYTES = 16
# Each array with a head dim, and the operand whose head dim that is.
_LIKE = {
    **dict.fromkeys(("q", "k", "dq", "dk"), "k"),
    **dict.fromkeys(("v", "out", "dout", "dv"), "v"),
}


def run(kernels: Callable[[Batch], Operands], batch: Batch) -> Operands:
    """The results of `kernels`, which take only head dims that need no padding."""
    missing = _missing_columns(batch)
    if not any(missing.values()):
        return kernels(batch)
    batch = _without_spare_pages(batch)
    padded = {
        name: jnp.pad(x, ((0, 0), (0, 0), (0, missing[_LIKE[name]])))
        for name, x in batch.operands.items()
        if name in _LIKE
    }
    results = kernels(dataclasses.replace(batch, operands=batch.operands | padded))
    return {
        name: x[..., : batch.operands[_LIKE[name]].shape[2]] if name in _LIKE else x
        for name, x in results.items()
    }


def warn_if_cache_is_copied(batch: Batch) -> None:
    """For a decode step, which would otherwise read its cache only once."""
    missing = _missing_columns(batch)
    if any(missing.values()):
        dims = batch.k.shape[2], batch.v.shape[2]
        _warn_once(*dims, dims[0] + missing["k"], dims[1] + missing["v"])


@functools.cache
def _warn_once(head_dim: int, value_dim: int, head_width: int, value_width: int) -> None:
    warnings.warn(
        f"jax_fa4 copies the KV cache in each decode step, to pad its head dims of {head_dim} and "
        f"{value_dim}. To avoid that, fill q and k up to {head_width} and v up to {value_width} "
        "with zeros, and pass the original `scale`.",
        stacklevel=2,
    )


def _missing_columns(batch: Batch) -> dict[str, int]:
    multiple = _TMA_STRIDE_BYTES // batch.k.dtype.itemsize
    return {name: -batch.operands[name].shape[2] % multiple for name in "kv"}


def _without_spare_pages(batch: Batch) -> Batch:
    """With a pool of only the pages in the table, if those are fewer to copy or need reordering."""
    table, page_size, pool_rows = batch.page_table, batch.page_size, len(batch.k)
    if table is None or page_size is None:
        return batch
    if table.size * page_size >= pool_rows and not isinstance(batch.k, PoolView):
        return batch

    def take_pages(array: jax.Array | PoolView) -> jax.Array:
        if isinstance(array, PoolView):
            return array.take((table[..., None] * page_size + jnp.arange(page_size)).ravel())
        pages = array.reshape(pool_rows // page_size, -1, *array.shape[1:])
        return pages[table.ravel()].reshape(-1, *array.shape[1:])

    def is_in_pool(array: jax.Array | PoolView) -> bool:
        return isinstance(array, PoolView) or len(array) > 1

    operands = {
        name: take_pages(x) if "key" in row_of(name).logical_axes and is_in_pool(x) else x
        for name, x in batch.operands.items()
    }
    in_order = jnp.arange(table.size, dtype=jnp.int32).reshape(table.shape)
    return dataclasses.replace(batch, operands=operands, page_table=in_order)
