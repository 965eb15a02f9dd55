"""Turns the operands of any layout into a `Batch`, and clamps their metadata on the way.

Unless mapped elements share them, q, k and v are only reshaped, which costs nothing.
"""

from __future__ import annotations

import dataclasses
import math
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_fa4._core import kv_layout
from jax_fa4._core.operands import TABLE, Operands, key_shape, mapped_shape, pool_shape
from jax_fa4._core.problem import Problem, is_symbolic
from jax_fa4._plan import pool_view
from jax_fa4._plan.batch import Batch, Slots
from jax_fa4._plan.localize import with_mods
from jax_fa4._plan.scans import run_bounds, running_max
from jax_fa4._plan.token_shard import Shard, narrow_keys, narrow_pages, narrow_queries

_LENGTHS = {"cu_seqlens_q", "cu_seqlens_k", "seqused_q", "seqused_k"}


def flatten(problem: Problem, operands: Operands) -> Batch:
    """The batch of every mapped element's sequences, in order. There must be queries and keys.

    Packed queries give each element one more slot than the caller has: an empty one in front, for
    the rows before the first offset. The rows after the last offset are padding of the last slot.
    """
    paged, queries = "page_table" in operands, query_slots(problem, operands)
    segments = _segment_ranges(operands, queries) if "segment_ids" in operands else None
    keys = _key_slots(problem, operands)
    own = (x for x in operands if not (TABLE[x].is_metadata or TABLE[x].is_read_by_mods))
    batch = Batch(
        operands={x: _flat_or_view(x, problem, operands) for x in own},
        queries=queries,
        keys=keys,
        scale=problem.scale,
        window=problem.window,
        key_start=segments and segments[0],
        key_end=segments and segments[1],
        documents=None if operands.keys() & _LENGTHS else segments,
        page_table=_page_table(problem, operands) if paged else None,
        freed_pages=_by_slot(operands["page_table"] == -1, operands) if paged else None,
        page_size=key_shape(problem, operands)[-3] if paged else None,
        shares_value=problem.value_dim is not None,
        is_invariant=problem.batch_invariant,
        softcap=problem.softcap,
        first_queries=keys.used - queries.used if problem.queries_are_last else None,
        deterministic=problem.deterministic,
        allows_tf32=problem.allows_tf32,
        returns_lse=problem.returns_lse,
    )
    if problem.unsharded_rows is not None:
        batch = narrow_queries(batch, row_shard(problem, operands))
    batch = _within_key_ranges(batch, operands)
    if problem.unsharded_keys is not None:
        batch = (narrow_pages if paged else narrow_keys)(batch, key_shard(problem, operands))
    if problem.mods is None:
        return batch
    return with_mods(batch, problem.mods, operands, problem.shard_stride, problem.unseen_position)


def row_shard(problem: Problem, operands: Operands) -> Shard:
    assert problem.unsharded_rows is not None
    first, count = operands["first_row"].reshape(()), operands["q"].shape[-3]
    return Shard(first, count, problem.unsharded_rows, problem.shard_stride)


def key_shard(problem: Problem, operands: Operands) -> Shard:
    assert problem.unsharded_keys is not None
    first = operands["first_key"].reshape(())
    count = key_shape(problem, operands)[-4 if "page_table" in operands else -3]
    return Shard(first, count, problem.unsharded_keys, problem.shard_stride)


def query_slots(problem: Problem, operands: Operands) -> Slots:
    """Of all the rows, also where q holds only a shard of them."""
    mapped, rows = mapped_shape(operands), problem.unsharded_rows or operands["q"].shape[-3]
    if "cu_seqlens_q" in operands:
        return _packed_slots(operands["cu_seqlens_q"], operands.get("seqused_q"), mapped, rows)
    return _dense_slots(operands.get("seqused_q"), mapped, rows)


def _flat_or_view(name: str, problem: Problem, operands: Operands) -> Any:
    if problem.kv_layout != kv_layout.DEFAULT and "key" in TABLE[name].logical_axes:
        return pool_view.view(name, problem, operands)
    return _flat(name, operands)


def _flat(name: str, operands: Operands) -> jax.Array:
    """The operand in the form that `Batch` describes."""
    array, mapped, logical_axes = operands[name], mapped_shape(operands), TABLE[name].logical_axes
    if "key" in logical_axes:
        return _flat_keys(name, operands)
    if "row" not in logical_axes:
        array = jnp.expand_dims(array, len(mapped))
        if math.prod(array.shape[: len(mapped)]) != 1:
            rows = operands["q"].shape[-3]
            array = jnp.broadcast_to(array, (*mapped, rows, *array.shape[len(mapped) + 1 :]))
    else:
        array = jnp.broadcast_to(array, (*mapped, *array.shape[len(mapped) :]))
    return jax.lax.collapse(array, 0, len(mapped) + 1)


def _flat_keys(name: str, operands: Operands) -> jax.Array:
    """With a row for each key or, if that says as much, for each sequence or page, or for all."""
    array, k = operands[name], operands["k"]
    # Elements that share a pool of pages must not each get a copy of it.
    mapped = pool_shape(operands) if "page_table" in operands else mapped_shape(operands)
    *blocks, rows = (*mapped, *k.shape[len(mapped) : -2])
    given, rest = array.shape[: k.ndim - 2], array.shape[k.ndim - 2 :]
    if name in ("k", "v") or math.prod(given) != 1:
        per_key = given[-1] != 1 or "cu_seqlens_k" in operands
        array = jnp.broadcast_to(array, (*blocks, rows if per_key else 1, *rest))
    return jax.lax.collapse(array, 0, k.ndim - 2)


def _by_element(array: jax.Array, mapped: tuple[int, ...]) -> jax.Array:
    """`[*mapped, ...]`, where a shared axis has size 1, as `[all elements, ...]`."""
    rest = array.shape[len(mapped) :]
    return jnp.broadcast_to(array, (*mapped, *rest)).reshape(math.prod(mapped), *rest)


def _numpy_for(*sizes: int) -> ModuleType:
    """NumPy, whose tables are constants that take no kernel, unless `jax.export` must size them."""
    return jnp if is_symbolic(*sizes) else np


def _dense_slots(used: jax.Array | None, shape: tuple[int, ...], size: int) -> Slots:
    count = math.prod(shape)
    xp = _numpy_for(count, size)
    offsets = jnp.asarray(xp.arange(count + 1, dtype=np.int32) * size)
    if used is None:
        return Slots(offsets, jnp.asarray(xp.full(count, size, np.int32)), size, is_full=xp is np)
    return Slots(offsets, jnp.clip(_by_element(used, shape), 0, size), size)


def _packed_slots(
    offsets: jax.Array, used: jax.Array | None, mapped: tuple[int, ...], rows: int
) -> Slots:
    offsets = _by_element(running_max(jnp.clip(offsets, 0, rows)), mapped)
    room = jnp.diff(offsets)
    used = room if used is None else jnp.clip(_by_element(used, mapped), 0, room)
    first_rows = jnp.arange(math.prod(mapped), dtype=jnp.int32)[:, None] * rows
    starts = _after_gap(offsets[:, :-1]) + first_rows
    end = jnp.int32(math.prod(mapped) * rows)
    return Slots(jnp.append(starts, end), _after_gap(used).ravel(), None)


def _after_gap(array: jax.Array) -> jax.Array:
    """`[elements, slots, ...]` with zeros in front for each element's empty slot."""
    return jnp.pad(array, [(0, 0), (1, 0)] + [(0, 0)] * (array.ndim - 2))


def _key_slots(problem: Problem, operands: Operands) -> Slots:
    mapped, used = mapped_shape(operands), operands.get("seqused_k")
    size = key_shape(problem, operands)[-3]
    if "page_table" in operands:
        size *= operands["page_table"].shape[-1]
    else:
        size = problem.unsharded_keys or size
    if "cu_seqlens_k" in operands:
        return _packed_slots(operands["cu_seqlens_k"], used, mapped, size)
    if "cu_seqlens_q" not in operands:
        return _dense_slots(used, mapped, size)

    # A cache beside packed queries needs a partner for their empty slot.
    sequences = operands["cu_seqlens_q"].shape[-1] - 1
    slots = _dense_slots(used, (*mapped, sequences), size)
    used = _after_gap(slots.used.reshape(-1, sequences)).ravel()
    if "page_table" in operands:
        return _dense_slots(used, used.shape, size)
    xp = _numpy_for(slots.count, size)
    element, slot = xp.divmod(xp.arange(used.size + 1), sequences + 1)
    offsets = (element * sequences + xp.maximum(slot - 1, 0)) * size
    return Slots(jnp.asarray(offsets.astype(np.int32)), used, None)


def _page_table(problem: Problem, operands: Operands) -> jax.Array:
    table, pools = operands["page_table"], pool_shape(operands)
    pages = problem.unsharded_keys or key_shape(problem, operands)[-4]
    first_pages = _numpy_for(*pools, pages).arange(math.prod(pools), dtype=np.int32) * pages
    first_pages = first_pages.reshape(pools + (1,) * (table.ndim - len(pools)))
    return _by_slot(jnp.clip(table, 0, pages - 1) + first_pages, operands)


def _by_slot(table: jax.Array, operands: Operands) -> jax.Array:
    """An array like the page table, with a row for each slot."""
    table = _by_element(table, mapped_shape(operands))
    if "cu_seqlens_q" in operands:
        table = _after_gap(table)
    return table.reshape(-1, table.shape[-1])


def _within_key_ranges(batch: Batch, operands: Operands) -> Batch:
    for name, tighter in ("key_start", jnp.maximum), ("key_end", jnp.minimum):
        if name in operands:
            given, known = _flat(name, operands), getattr(batch, name)
            bound: dict[str, Any] = {name: given if known is None else tighter(given, known)}
            batch = dataclasses.replace(batch, **bound)
    return batch


def _segment_ranges(operands: Operands, queries: Slots) -> tuple[jax.Array, jax.Array]:
    """The keys in each row's segment, counted from the start of the row's sequence."""
    ids = _by_element(operands["segment_ids"], mapped_shape(operands))
    start, end = run_bounds(ids)
    start, end = start.ravel(), jnp.where(ids < 0, 0, end).ravel()
    if queries.size is not None:
        return start, end
    sequence_start = queries.start_of(jnp.arange(ids.size, dtype=jnp.int32)) % ids.shape[1]
    return start - sequence_start, end - sequence_start
