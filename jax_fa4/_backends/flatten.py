"""Turns the operands of any layout into a `Batch`, and clamps their metadata on the way.

Unless lanes share them, q, k and v are only reshaped, which costs nothing.
"""

from __future__ import annotations

import math
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np

from jax_fa4._backends.batch import Batch, Slots
from jax_fa4._backends.scans import run_bounds, running_max
from jax_fa4._problem import Operands, Problem, is_symbolic, lane_shape


def flatten(problem: Problem, operands: Operands) -> Batch:
    """The batch of all lanes' sequences, lane by lane. There must be queries and keys.

    Packed queries give each lane one more slot than the caller has: an empty one in front, for the
    rows before the first offset. The rows after the last offset are padding of the last slot.
    """
    lanes = lane_shape(operands)
    paged = "page_table" in operands
    # Lanes that share a pool of pages must not each get a copy of it.
    key_lanes = _pool_lanes(operands) if paged else lanes
    queries = query_slots(operands)
    segments = _segment_ranges(operands, queries) if "segment_ids" in operands else None
    key_start, key_end = _key_ranges(operands, segments)
    is_plain = not operands.keys() & {"cu_seqlens_q", "cu_seqlens_k", "seqused_q", "seqused_k"}
    return Batch(
        q=merge_lanes(operands["q"], lanes),
        k=_key_rows(operands["k"], key_lanes),
        v=_key_rows(operands["v"], key_lanes),
        queries=queries,
        keys=_key_slots(operands),
        scale=problem.scale,
        window=problem.window,
        key_start=key_start,
        key_end=key_end,
        documents=segments if is_plain else None,
        page_table=_page_table(operands) if paged else None,
        page_size=operands["k"].shape[-3] if paged else None,
        k_scale=_scale_rows(operands, "k_scale", key_lanes),
        v_scale=_scale_rows(operands, "v_scale", key_lanes),
        softcap=problem.softcap,
        sinks=operands["sinks"].reshape(operands["q"].shape[-2]) if "sinks" in operands else None,
        deterministic=problem.deterministic,
    )


def merge_lanes(array: jax.Array, lanes: tuple[int, ...]) -> jax.Array:
    """`[*lanes, rows, ...]` as `[all rows, ...]`."""
    array = _by_lane(array, lanes)
    return array.reshape(-1, *array.shape[2:])


def query_slots(operands: Operands) -> Slots:
    lanes, rows = lane_shape(operands), operands["q"].shape[-3]
    if "cu_seqlens_q" in operands:
        return _packed_slots(operands["cu_seqlens_q"], operands.get("seqused_q"), lanes, rows)
    return _dense_slots(operands.get("seqused_q"), lanes, rows)


def _by_lane(array: jax.Array, lanes: tuple[int, ...]) -> jax.Array:
    """`[*lanes, ...]`, where a shared lane axis has size 1, as `[all lanes, ...]`."""
    rest = array.shape[len(lanes) :]
    return jnp.broadcast_to(array, (*lanes, *rest)).reshape(math.prod(lanes), *rest)


def _key_rows(array: jax.Array, lanes: tuple[int, ...]) -> jax.Array:
    return _by_lane(array, lanes).reshape(-1, *array.shape[-2:])


def _numpy_for(*sizes: int) -> ModuleType:
    """NumPy, whose tables are constants that take no kernel, unless `jax.export` must size them."""
    return jnp if is_symbolic(*sizes) else np


def _dense_slots(used: jax.Array | None, shape: tuple[int, ...], size: int) -> Slots:
    count = math.prod(shape)
    xp = _numpy_for(count, size)
    offsets = jnp.asarray(xp.arange(count + 1, dtype=np.int32) * size)
    if used is None:
        return Slots(offsets, jnp.asarray(xp.full(count, size, np.int32)), size)
    return Slots(offsets, jnp.clip(_by_lane(used, shape), 0, size), size)


def _packed_slots(
    offsets: jax.Array, used: jax.Array | None, lanes: tuple[int, ...], rows: int
) -> Slots:
    offsets = _by_lane(running_max(jnp.clip(offsets, 0, rows)), lanes)
    room = jnp.diff(offsets)
    used = room if used is None else jnp.clip(_by_lane(used, lanes), 0, room)
    lane_starts = jnp.arange(math.prod(lanes), dtype=jnp.int32)[:, None] * rows
    starts = _after_gap(offsets[:, :-1]) + lane_starts
    end = jnp.int32(math.prod(lanes) * rows)
    return Slots(jnp.append(starts, end), _after_gap(used).ravel(), None)


def _after_gap(array: jax.Array) -> jax.Array:
    """`[lanes, slots, ...]` with zeros in front for each lane's empty slot."""
    return jnp.pad(array, [(0, 0), (1, 0)] + [(0, 0)] * (array.ndim - 2))


def _key_slots(operands: Operands) -> Slots:
    lanes, used, size = lane_shape(operands), operands.get("seqused_k"), operands["k"].shape[-3]
    if "cu_seqlens_k" in operands:
        return _packed_slots(operands["cu_seqlens_k"], used, lanes, size)
    if "page_table" in operands:
        size *= operands["page_table"].shape[-1]
    if "cu_seqlens_q" not in operands:
        return _dense_slots(used, lanes, size)

    # A cache beside packed queries needs a partner for their empty slot.
    sequences = operands["cu_seqlens_q"].shape[-1] - 1
    slots = _dense_slots(used, (*lanes, sequences), size)
    used = _after_gap(slots.used.reshape(-1, sequences)).ravel()
    if "page_table" in operands:
        return _dense_slots(used, used.shape, size)
    xp = _numpy_for(slots.count, size)
    lane, slot = xp.divmod(xp.arange(used.size + 1), sequences + 1)
    offsets = (lane * sequences + xp.maximum(slot - 1, 0)) * size
    return Slots(jnp.asarray(offsets.astype(np.int32)), used, None)


def _pool_lanes(operands: Operands) -> tuple[int, ...]:
    count = operands["q"].ndim - 3
    pool = operands.keys() & {"k", "v", "k_scale", "v_scale"}
    return jnp.broadcast_shapes(*(operands[name].shape[:count] for name in pool))


def _page_table(operands: Operands) -> jax.Array:
    table, pool_lanes, pages = (
        operands["page_table"],
        _pool_lanes(operands),
        operands["k"].shape[-4],
    )
    xp = _numpy_for(*pool_lanes, pages)
    first_pages = xp.arange(math.prod(pool_lanes), dtype=np.int32) * pages
    first_pages = first_pages.reshape(pool_lanes + (1,) * (table.ndim - len(pool_lanes)))
    table = _by_lane(jnp.clip(table, 0, pages - 1) + first_pages, lane_shape(operands))
    if "cu_seqlens_q" in operands:
        table = _after_gap(table)
    return table.reshape(-1, table.shape[-1])


def _scale_rows(operands: Operands, name: str, key_lanes: tuple[int, ...]) -> jax.Array | None:
    """A scale with one row in all, for each sequence or page, or for each token."""
    if name not in operands:
        return None
    scale = operands[name]
    *tokens, heads = scale.shape
    if math.prod(tokens) != 1:
        *blocks, rows = (*key_lanes, *operands["k"].shape[len(key_lanes) : -2])
        per_token = tokens[-1] != 1 or "cu_seqlens_k" in operands
        scale = jnp.broadcast_to(scale, (*blocks, rows if per_token else 1, heads))
    return scale.reshape(-1, heads)


def _key_ranges(
    operands: Operands, segments: tuple[jax.Array, jax.Array] | None
) -> tuple[jax.Array | None, jax.Array | None]:
    lanes = lane_shape(operands)
    start, end = (
        merge_lanes(operands[name], lanes) if name in operands else None
        for name in ("key_start", "key_end")
    )
    if segments is None:
        return start, end
    run_start, run_end = segments
    return (
        run_start if start is None else jnp.maximum(start, run_start),
        run_end if end is None else jnp.minimum(end, run_end),
    )


def _segment_ranges(operands: Operands, queries: Slots) -> tuple[jax.Array, jax.Array]:
    """The keys in each row's segment, counted from the start of the row's sequence."""
    ids = _by_lane(operands["segment_ids"], lane_shape(operands))
    start, end = run_bounds(ids)
    start, end = start.ravel(), jnp.where(ids < 0, 0, end).ravel()
    if queries.size is not None:
        return start, end
    rows = jnp.arange(ids.size, dtype=jnp.int32)
    sequence_start = queries.offsets[queries.slot_of(rows)] % ids.shape[1]
    return start - sequence_start, end - sequence_start
