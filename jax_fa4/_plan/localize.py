"""Restates a call's `Mods` for one device's `Batch`, and simplifies them for its sizes."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jax_fa4._core import mods as leaves
from jax_fa4._core.expression import Expression, apply, const, load, rewrite, select
from jax_fa4._core.mods import KEY, ORIGINS, OWN_HEAD, POSITION, SLOT, Mods
from jax_fa4._core.operands import TABLE, Operands, mapped_shape, pool_shape
from jax_fa4._core.problem import is_symbolic
from jax_fa4._plan.batch import Batch
from jax_fa4._plan.bounds import StaticBounds

_PAGE_ORIGINS = "page_origins"


def with_mods(
    batch: Batch, mods: Mods, operands: Operands, stride: int = 1, unseen_position: int = 0
) -> Batch:
    """`stride` is the step in the user's indices from one query or key of a slot to its next."""
    mapped = mapped_shape(operands)
    columns: dict[str, jax.Array] = {}  # of ORIGINS

    def by_slot(name: str, values: jax.Array) -> Expression:
        columns[name] = jnp.broadcast_to(values, batch.queries.count)
        return load(ORIGINS, "int32", SLOT, list(columns).index(name))

    def by_element(values: jax.Array) -> jax.Array:
        values = jnp.broadcast_to(values, mapped).ravel()
        return jnp.repeat(values, batch.queries.count // values.size)

    def in_sequence(name: str, index: Expression, first: jax.Array | None) -> Expression:
        if first is None:
            return index
        if first.ndim == 2:
            page = apply("div", index, const(batch.page_size or 1, "int32"))
            return index + load(_PAGE_ORIGINS, "int32", SLOT, page)
        return (index if stride == 1 else index * stride) + by_slot(name, first)

    def rule(x: Expression) -> Expression:
        if x is leaves.BATCH:
            if "batch_index" in operands:
                return by_slot("batch", by_element(operands["batch_index"]))
            if "cu_seqlens_q" not in operands:
                return const(0, "int32")
            slots = jnp.arange(batch.queries.count, dtype=jnp.int32)
            return by_slot("batch", slots % operands["cu_seqlens_q"].shape[-1] - 1)  # after the gap
        if x is leaves.HEAD:
            first = operands.get("first_head")
            return OWN_HEAD if first is None else OWN_HEAD + by_slot("head", first.ravel())
        if x is leaves.QUERY:
            return in_sequence("query", POSITION, batch.first_queries)
        if x is leaves.WHOLE_KEY:
            return in_sequence("key", KEY, batch.first_keys)
        if x is leaves.ROW:
            return POSITION + by_slot("row", batch.queries.offsets[:-1])
        if x is leaves.KEY_ROW:
            return KEY + by_slot("key_row", batch.keys.offsets[:-1])
        return with_elements(x, element)

    def element(name: str) -> Expression:
        own = operands[name].shape[: len(mapped)]
        if math.prod(own) == 1:
            return const(0, "int32")
        numbers = jnp.arange(math.prod(own), dtype=jnp.int32).reshape(own)
        return by_slot(f"element of {own}", by_element(numbers))

    mods = mods.map(lambda x: rewrite(x, rule))
    sizes = batch.queries.size or batch.q.shape[0], batch.keys.size or batch.k.shape[0]
    if not is_symbolic(*sizes):
        mods = mods.map(functools.partial(simplified, queries=sizes[0], keys=sizes[1]))
    arrays = {x: _flat(x, operands, batch) for x in operands if TABLE[x].is_read_by_mods}
    for name, unseen in ("k_positions", unseen_position), ("k_ids", -1):
        if name in arrays and batch.freed_pages is not None:  # such a page has none of its own
            by_page = arrays[name].reshape(batch.freed_pages.size, -1)
            arrays[name] = jnp.where(batch.freed_pages.reshape(-1, 1), unseen, by_page).ravel()
    if batch.first_keys is not None and _PAGE_ORIGINS in mods.arrays:
        arrays[_PAGE_ORIGINS] = batch.first_keys
    if columns:
        arrays[ORIGINS] = jnp.stack(list(columns.values()), axis=1)
    return dataclasses.replace(batch, mods=mods, mod_arrays=arrays)


def with_elements(x: Expression, element: Callable[[str], Expression]) -> Expression:
    """`x`, which now also indexes the axis of mapped elements of each array that it reads."""
    if x.op == "call":
        return Expression(x.op, x.dtype, (*x.inputs, *map(element, x.detail.arrays)), x.detail)
    if x.op == "load" and not TABLE[x.detail].is_per_token:
        return load(x.detail, x.dtype, element(x.detail), *x.inputs)
    return x


def _flat(name: str, operands: Operands, batch: Batch) -> jax.Array:
    """With one axis for all its own mapped elements or, if it is per token, for all tokens."""
    array, mapped = operands[name], mapped_shape(operands)
    rest = array.shape[len(mapped) :]
    if not TABLE[name].is_per_token:
        return array.reshape(math.prod(array.shape[: len(mapped)]), *rest)
    if "key" not in TABLE[name].logical_axes or batch.page_table is None:
        return jnp.broadcast_to(array, (*mapped, *rest)).ravel()
    pool = jnp.broadcast_to(array, (*pool_shape(operands), *rest))
    return pool.reshape(-1, rest[-1])[batch.page_table].ravel()


def simplified(root: Expression, queries: int, keys: int) -> Expression:
    """Equal to `root` at every real score, given the most queries and keys of any slot.

    What goes is mostly JAX's care for negative indices, indices out of range and negative
    dividends. That is most of the work in a typical function, and hides that an index is affine.
    """
    bounds = StaticBounds(queries, keys)

    def rule(x: Expression) -> Expression:
        if x.op == "select" and (quotient := _floor_quotient(x)) is not None:
            dividend, divisor = quotient.inputs[0], quotient.inputs[1].value
            if divisor.bit_count() == 1:
                return dividend >> divisor.bit_length() - 1
            return quotient if bounds(dividend).low >= 0 else x
        divisor = x.inputs[1].value if x.op == "rem" and x.dtype == "int32" else None
        if divisor and divisor > 0 and divisor.bit_count() == 1 and bounds(x.inputs[0]).low >= 0:
            return x.inputs[0] & divisor - 1
        if x.op in ("min", "max"):
            for smaller, larger in (x.inputs, x.inputs[::-1]):
                if bounds(smaller).high <= bounds(larger).low:
                    return smaller if x.op == "min" else larger
        if x.dtype == "bool" and bounds(x).low == bounds(x).high:
            return const(bounds(x).low, "bool")
        return x

    # The pattern of a floor division would not survive the simplification of its parts.
    return rewrite(rewrite(root, lambda x: rule(x) if x.op == "select" else x), rule)


def _floor_quotient(x: Expression) -> Expression | None:
    """If `x` is how JAX writes `a // b`, for a positive constant, the truncated `a / b`."""
    quotient = x.inputs[2]
    if quotient.op != "div" or x.dtype != "int32" or (quotient.inputs[1].value or 0) <= 0:
        return None
    dividend, divisor = quotient.inputs
    inexact = apply("ne", apply("rem", dividend, divisor), 0)
    is_negative = apply("ne", apply("sign", dividend), 1)
    return quotient if x is select(is_negative & inexact, quotient - 1, quotient) else None
