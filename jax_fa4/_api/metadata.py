"""The rules for the values of offsets, lengths, page ids and segment ids.

Each rule is written once, for NumPy and for `jax.numpy`: concrete arrays are checked on the host,
and traced ones, on request, under `checkify`.
"""

from __future__ import annotations

from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import checkify

from jax_fa4._api.arguments import Arrays, saturate_to_int32
from jax_fa4._core.operands import TABLE
from jax_fa4._core.problem import MAX_ROWS, Problem, is_symbolic
from jax_fa4._sharding.mesh_types import replicated

# The arrays that describe the layout.
_INDEX_NAMES = [name for name, row in TABLE.items() if row.is_argument and not row.logical_axes]


class _Rule(NamedTuple):
    name: str  # of the array at fault
    broken: Any  # bool, of that array's shape
    demand: str  # may mention {limit}
    limit: Any = 0  # broadcasts to `broken`


def check_concrete_values(problem: Problem, arrays: Arrays) -> None:
    """Raises a `ValueError` for the first rule that the concrete arrays break."""
    known = {name: np.asarray(arrays[name]) for name in _INDEX_NAMES if _concrete(arrays.get(name))}
    values = {name: saturate_to_int32(array) for name, array in known.items()}
    for rule in _layout_rules(np, problem, arrays, values):
        _raise_if_broken(rule, known[rule.name])


def check_all_values(problem: Problem, arrays: Arrays) -> None:
    """Checks segment ids too, and traced arrays through `checkify`."""
    check_concrete_values(problem, arrays)
    shards = problem.context_shards
    values = {name: saturate_to_int32(arrays[name]) for name in _INDEX_NAMES if name in arrays}
    if "segment_ids" in arrays and shards == 1:  # a shard's rows do not line up with the offsets
        values["segment_ids"] = arrays["segment_ids"]
    on_host = all(_concrete(array) for array in values.values())
    xp = np if on_host else jnp
    # Sorting and indexing have no rules for Explicit shardings, and these arrays are small.
    values = {
        n: np.asarray(x) if on_host else replicated(jnp.asarray(x)) for n, x in values.items()
    }
    for rule in (*_layout_rules(xp, problem, arrays, values), *_segment_rules(xp, values)):
        (_raise_if_broken if on_host else _checkify)(rule, values[rule.name])


def _concrete(array: Any) -> bool:
    if array is None or isinstance(array, jax.core.Tracer):
        return False
    return isinstance(array, np.ndarray) or array.is_fully_addressable or array.is_fully_replicated


def _raise_if_broken(rule: _Rule, array: np.ndarray) -> None:
    if rule.broken.any():
        index = np.unravel_index(np.argmax(rule.broken), array.shape)
        limit = np.broadcast_to(rule.limit, array.shape)[index]
        raise ValueError(_message(rule).format(*index, value=array[index], limit=limit))


def _checkify(rule: _Rule, array: jax.Array) -> None:
    if array.size:
        index = jnp.unravel_index(jnp.argmax(rule.broken), array.shape)
        limit = jnp.broadcast_to(rule.limit, array.shape)[index]
        checkify.check(~rule.broken.any(), _message(rule), *index, value=array[index], limit=limit)


def _message(rule: _Rule) -> str:
    index = ", ".join(["{}"] * rule.broken.ndim)
    return f"{rule.name}[{index}] is {{value}}; it must {rule.demand}"


def _layout_rules(
    xp: ModuleType, problem: Problem, arrays: Arrays, values: Arrays
) -> Iterator[_Rule]:
    """The rules that `values` suffice to decide; `arrays` gives the shapes, of one shard."""
    for side in "qk":
        yield from _slot_rules(xp, arrays, values, side, problem.context_shards)
    if "page_table" in values and "seqused_k" in values:
        table, page_size = values["page_table"], arrays["k"].shape[1]
        pages = _limit(xp, arrays["k"].shape[0])
        starts = xp.arange(table.shape[1]) * page_size
        in_use = starts < values["seqused_k"][:, None]
        is_freed = (table == -1) & (starts + page_size <= _first_seen(xp, problem, arrays, values))
        outside = in_use & ((table < 0) | (table >= pages)) & ~is_freed
        yield _Rule(
            "page_table",
            outside,
            "name one of k's {limit} pages, as it holds keys that a query can see",
            pages,
        )
    if "segment_ids" in arrays and values.keys() >= {"cu_seqlens_q", "cu_seqlens_k"}:
        wanted = values["cu_seqlens_q"]
        demand = "equal cu_seqlens_q's {limit}, as segment_ids needs self-attention"
        yield _Rule("cu_seqlens_k", values["cu_seqlens_k"] != wanted, demand, wanted)


def _first_seen(xp: ModuleType, problem: Problem, arrays: Arrays, values: Arrays) -> Any:
    """`[B, 1]`: a bound on the first key that a query sees. Only a window gives a tight one."""
    has_function = problem.mods is not None and (problem.mods.visible or problem.mods.score)
    lengths = arrays.keys() & {"seqused_q", "cu_seqlens_q"}
    if has_function or arrays.keys() & {"key_start", "key_end"}:
        return 2 * MAX_ROWS - 1
    if not lengths <= values.keys() or is_symbolic(arrays["q"].shape[-3]):
        return 2 * MAX_ROWS - 1
    keys, left = values["seqused_k"], problem.window[0]
    queries = xp.diff(values["cu_seqlens_q"]) if "cu_seqlens_q" in values else arrays["q"].shape[1]
    queries = values.get("seqused_q", queries)
    first = 0 * keys if left is None else keys - queries - left
    return xp.where(queries == 0, 2 * MAX_ROWS - 1, first)[:, None]


def _slot_rules(
    xp: ModuleType, arrays: Arrays, values: Arrays, side: str, shards: int
) -> Iterator[_Rule]:
    offsets_name, used_name = f"cu_seqlens_{side}", f"seqused_{side}"
    capacity = rows = _limit(xp, shards * arrays[side].shape[-3])
    if side == "k" and "page_table" in arrays:
        capacity = _limit(xp, rows * arrays["page_table"].shape[1])
    if offsets_name in values:
        offsets = values[offsets_name]
        outside = (offsets < 0) | (offsets > rows)
        yield _Rule(offsets_name, outside, f"be from 0 to {side}'s {{limit}} rows", rows)
        previous = xp.concatenate([offsets[:1], offsets[:-1]])
        yield _Rule(offsets_name, offsets < previous, "be at least the {limit} before it", previous)
        capacity = xp.diff(offsets)
    if used_name in values:
        used = values[used_name]
        outside = (used < 0) | (used > capacity)
        yield _Rule(used_name, outside, "be from 0 to the {limit} rows of its slot", capacity)


def _limit(xp: ModuleType, size: int) -> int:
    """`size`, or the most that it can be where it is symbolic and the check is on the host."""
    return MAX_ROWS if xp is np and is_symbolic(size) else size


def _segment_rules(xp: ModuleType, values: Arrays) -> Iterator[_Rule]:
    ids = values.get("segment_ids")
    if ids is None or ids.size == 0:
        return
    rows = xp.broadcast_to(xp.arange(ids.shape[-1]), ids.shape)
    sequence = _sequence_of_real_rows(xp, rows, values)
    # Sorted by sequence, id and row, each row of an unbroken run follows the row before it.
    order = xp.lexsort((rows, ids, sequence), axis=-1)
    sorted_ids, sorted_sequence = (xp.take_along_axis(x, order, -1) for x in (ids, sequence))
    continues = (sorted_ids == xp.roll(sorted_ids, 1, -1)) & (rows > 0)
    continues &= sorted_sequence == xp.roll(sorted_sequence, 1, -1)
    after_gap = continues & (order != xp.roll(order, 1, -1) + 1)
    comes_back = xp.take_along_axis(after_gap, xp.argsort(order, axis=-1), -1)
    demand = "not come back after another id, as its two runs would be separate segments"
    yield _Rule("segment_ids", comes_back & (ids > 0) & (sequence >= 0), demand)


def _sequence_of_real_rows(xp: ModuleType, rows: Any, values: Arrays) -> Any:
    """Each row's sequence within its row of segment ids, or -1 for padding."""
    used = values.get("seqused_q")
    if "cu_seqlens_q" not in values:
        return xp.zeros_like(rows) if used is None else xp.where(rows < used[:, None], 0, -1)
    offsets = values["cu_seqlens_q"]
    ends = offsets[1:] if used is None else offsets[:-1] + used
    slot = xp.searchsorted(offsets, rows, side="right") - 1
    return xp.where(rows < xp.append(ends, 0)[slot], slot, -1)
