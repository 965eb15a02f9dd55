"""Attention of a few queries on a long cache: shapes the decode kernel and plans its work."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_fa4._backends.launch import attention, mod_arrays
from jax_fa4._core import split_kv
from jax_fa4._core.operands import Operands
from jax_fa4._core.split_kv import DecodeConfig, ceil_div
from jax_fa4._core.tiles import QueryTile, tile_width
from jax_fa4._core.variant import Target
from jax_fa4._plan.batch import Batch
from jax_fa4._plan.scans import running_total
from jax_fa4._plan.tables import plan_decode, tiles_of
from jax_fa4._runtime import run_kernel

MAX_QUERIES = 16
WIDEST_SHARED = 576, 512  # the head dims of K and of V, where V is part of K

_WIDE_COLUMNS = 32  # the most, beside a head dim above 128. Above 256, half as many
# Of scratch for segments. A batch that would need more has tiles enough to keep each in one split.
_MOST_SEGMENT_BYTES = 512 << 20
_MLA_KEYS = 48  # in a block. With more, shared memory would not hold three
_BRIEF_BYTES = 96 << 20  # of a cache, which take about 25 us to read
_MOST_FUSED_TILES = 64  # fused, a thread sums all their costs by itself
_INDEX_LIMIT = 2**30  # `split_kv`'s running cost, and rows of the output, are 32-bit


class MmaLimits(NamedTuple):
    """Those of an architecture's decode kernel."""

    rows: int  # M of an MMA: the keys in a block, and what the value dim rounds up to
    least_columns: int
    most_columns: int  # that the registers hold
    most_consumers: int = 1  # whose Q fits beside two of the widest blocks
    widens_to_float16: bool = False  # whether that is faster from fp8 than to bfloat16
    overlaps: bool = False  # whether it has the steps of `decode.overlapped_consumer`
    forward_keys: int | None = None  # in a block of the general kernel whose bits it must match


class _Shape(NamedTuple):
    """What a consumer takes in one pass over the keys. Queries times heads fit its columns."""

    queries: int
    heads: int


def applies(batch: Batch, limits: MmaLimits) -> bool:
    """Whether `batch` is a decode step. `run` is right on others too, but not fast."""
    query_rows, key_rows = batch.q.shape[0], batch.k.shape[0]
    if _queries_per_sequence(batch) > MAX_QUERIES:
        return False
    # Packed self-attention may have few rows per slot only because most of its slots are spare.
    if batch.queries.size is None and batch.page_table is None and key_rows <= query_rows:
        return False
    return _fits_indices(batch, *_choose_shape(batch, limits))


def _fits_indices(batch: Batch, config: DecodeConfig, shape: _Shape) -> bool:
    (query_rows, heads, _), key_rows = batch.q.shape, batch.k.shape[0]
    tiles = query_rows // shape.queries + batch.queries.count
    blocks = ceil_div(batch.keys.size or key_rows, config.keys)
    longest = split_kv.tile_cost(blocks, config.tile_overhead)
    return tiles * max(longest, shape.queries * heads) < _INDEX_LIMIT


def run(kernel: str, limits: MmaLimits, target: Target, batch: Batch) -> Operands:
    return _run(kernel, target, keywords(limits, target, batch))


def keywords(
    limits: MmaLimits, target: Target, batch: Batch, shares_device: bool = False
) -> attention.Keywords:
    """If it `shares_device` with another kernel, a CTA gets the whole of an SM."""
    config, shape = _choose_shape(batch, limits)
    if shares_device:
        config = dataclasses.replace(config, ctas_per_sm=1)
    return _keywords(config, shape, target, batch)


def has_many_mla_heads(batch: Batch, limits: MmaLimits) -> bool:
    """Whether `run_mla` takes it, if the cache has 16 bits."""
    config, _ = _choose_shape(batch, limits)
    is_plain = not (batch.is_invariant or config.gathers) and batch.mods is None
    is_widest = config.shares_value and config.key_width == WIDEST_SHARED[0]
    return is_plain and is_widest and _queries_per_sequence(batch) * batch.group > _WIDE_COLUMNS


def run_mla(kernel: str, limits: MmaLimits, target: Target, batch: Batch) -> Operands:
    """For a kernel whose queries times heads are the rows of its MMAs."""
    config = DecodeConfig(
        _MLA_KEYS,
        limits.rows,
        *WIDEST_SHARED,
        box_rows=attention.box_rows(batch, _MLA_KEYS),
        ctas_per_sm=1,
        token_scales=False,
        shares_value=True,
    )
    return _run(kernel, target, _keywords(config, _shape_within(batch, limits.rows), target, batch))


def _run(kernel: str, target: Target, given: attention.Keywords) -> Operands:
    results = run_kernel(kernel, target, **given)
    return {name: results[name] for name in ("out", "lse")}


def _keywords(
    config: DecodeConfig, shape: _Shape, target: Target, batch: Batch
) -> attention.Keywords:
    if not _fits_indices(batch, config, shape):
        raise ValueError(
            f"{len(batch.q):,} queries on up to {batch.keys.size or len(batch.k):,} keys are too "
            "many for one call of the decode kernel, which batch_invariant=True and the widest "
            "value_dim need: split the batch, or its queries"
        )
    alignment = attention.key_alignment(batch, config.keys)
    query_plan, blocks = plan_decode(batch, shape.queries, config.keys, alignment)
    (rows, heads, _), (_, kv_heads, value_dim) = batch.q.shape, batch.v.shape
    ctas_per_split = kv_heads * ceil_div(batch.group, config.consumers * shape.heads)
    max_splits = max(1, split_kv.MAX_CTAS // ctas_per_split)
    spare_sets, scalars = max_splits, {}
    if batch.is_invariant:
        blocks = split_kv.block_count(tiles_of(query_plan.table, QueryTile), config.keys)
        segments = ceil_div(batch.keys.size or len(batch.k), config.segment_keys)
        spare_sets = min(len(blocks), max_splits) * segments
        if spare_sets * shape.queries * heads * value_dim * 4 > _MOST_SEGMENT_BYTES:
            spare_sets = segments = 0
        scalars = {"segments": segments}
    partial_rows = split_kv.spare_row(rows, spare_sets, shape.queries)
    inputs = {**attention.forward_inputs(batch), **query_plan._asdict()}
    tables = [inputs.pop(name) for name in ("table", "intervals", "page_table")]
    if batch.page_table is not None:
        scalars["sequence_pages"] = batch.page_table.shape[1]
    return attention.kernel_keywords(
        target,
        batch,
        options={"config": config},
        inputs=inputs | _joined(tables, split_kv.tile_cost(blocks, config.tile_overhead)),
        mods=mod_arrays.prepare(batch),
        outputs={
            **attention.forward_outputs(batch),
            "partial_out": jax.ShapeDtypeStruct((partial_rows, heads, value_dim), jnp.float32),
            "partial_softmax": jax.ShapeDtypeStruct((partial_rows, heads, 2), jnp.float32),
        },
        scalars={
            "consumer_heads": shape.heads,
            "max_splits": max_splits,
            "is_brief": int(_is_brief(batch)),
            "tiles": len(blocks),
            "tile_queries": shape.queries,
            "page_size": batch.page_size or 0,
            **scalars,
        },
    )


def _joined(arrays: list[jax.Array | None], costs: jax.Array) -> Operands:
    """XLA makes one array in one kernel. Each further kernel would add 2 us to a step.

    The running total of `costs` is at the end of "cost_ends".
    """
    parts = [x.ravel() for x in arrays if x is not None]
    if len(costs) <= _MOST_FUSED_TILES:
        tables = jnp.concatenate([*parts, running_total(costs)])
        return {"tables": tables, "cost_ends": tables}
    tables = jax.lax.optimization_barrier(jnp.concatenate([*parts, costs]))
    return {"tables": tables, "cost_ends": running_total(tables[-len(costs) :])}


def _is_brief(batch: Batch) -> bool:
    """Whether one CTA on each SM does better, as it lets the combine kernel get ready."""
    keys = batch.keys.count * batch.keys.size if batch.keys.size else len(batch.k)
    key_bytes = 2 * batch.k.shape[1] * (batch.k.shape[2] + batch.v.shape[2])
    return not batch.is_fp8 and batch.k.shape[2] >= 128 and keys * key_bytes <= _BRIEF_BYTES


def _queries_per_sequence(batch: Batch) -> int:
    """Exact where queries are dense. Where they are packed, only the mean is known."""
    return batch.queries.size or ceil_div(batch.q.shape[0], batch.queries.count)


def _shape_within(batch: Batch, rows: int) -> _Shape:
    """The fewest CTAs. Of equally few, those with the most queries, which make the fewest tiles."""
    wanted = _queries_per_sequence(batch)
    shapes = [
        _Shape(queries, ceil_div(batch.group, ceil_div(batch.group, rows // queries)))
        for queries in range(min(wanted, rows), 0, -1)
    ]
    return min(shapes, key=lambda x: ceil_div(wanted, x.queries) * ceil_div(batch.group, x.heads))


def _gains_by_overlap(batch: Batch, width: int, columns: int) -> bool:
    """With fewer columns memory sets the pace, and wider heads leave no registers for it."""
    has_plain_scores = batch.mods is None and batch.softcap is None and not batch.scales_vary_by_key
    is_plain = has_plain_scores and not (batch.shares_value or batch.is_invariant)
    return batch.is_fp8 and is_plain and width <= 128 and columns >= 32


def _choose_shape(batch: Batch, limits: MmaLimits) -> tuple[DecodeConfig, _Shape]:
    key_width = tile_width(batch.k.shape[2])
    value_width = ceil_div(batch.v.shape[2], limits.rows) * limits.rows
    width = max(key_width, value_width)
    most_columns = limits.most_columns if width <= 128 else _WIDE_COLUMNS // ceil_div(width, 256)
    if batch.shares_value:
        key_width = width  # so that a block of K holds all that the MMAs read as V
        if width > 256:  # widening takes the registers of half the columns
            most_columns = _WIDE_COLUMNS // (1 + batch.is_fp8)
    # What does not fit is divided by heads: those CTAs run side by side, and share K and V in L2.
    # MLA and whole prompts have so many of them that L2 would set the pace, so consumers pair up.
    consumers = min(limits.most_consumers, batch.group)
    if not (batch.shares_value or batch.is_invariant):
        consumers = 1
    filling = most_columns // ceil_div(batch.group, consumers)
    queries = min(_queries_per_sequence(batch), max(MAX_QUERIES, filling))
    heads = ceil_div(batch.group, ceil_div(batch.group, most_columns // queries))
    consumers = min(consumers, ceil_div(batch.group, heads))
    columns = max(limits.least_columns, 1 << (heads * queries - 1).bit_length())
    # A block of so few bytes takes longer to attend to than to load, and needs few registers.
    is_light = (key_width + value_width) * columns <= 2048 and batch.is_fp8
    keys = limits.forward_keys or limits.rows
    box_rows = attention.box_rows(batch, keys)
    config = DecodeConfig(
        keys=keys,
        columns=columns,
        key_width=key_width,
        value_width=value_width,
        box_rows=box_rows if box_rows >= attention.PAGE_MULTIPLE else 1,
        ctas_per_sm=1 if consumers > 1 else 3 if is_light else 2,
        token_scales=batch.scales_vary_by_key,
        shares_value=batch.shares_value,
        consumers=consumers,
        matches_forward=limits.forward_keys is not None,
        widens_to_float16=batch.is_fp8 and limits.widens_to_float16,
        overlaps=limits.overlaps and _gains_by_overlap(batch, width, columns),
    )
    if batch.queries.size is None:  # a sequence with more than the mean can use the spare columns
        queries = config.columns // heads
    return config, _Shape(queries, heads)
