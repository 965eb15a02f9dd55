"""The `xla` backend's forward and backward pass, as walks over a batch's tiles and blocks."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_fa4._backends.xla.block import BackwardRows, Block, BlockAttention, Softmax
from jax_fa4._backends.xla.walk import INVARIANT_ROWS, Span, Style, Tile, Walk
from jax_fa4._core.operands import Operands, row_of
from jax_fa4._plan.batch import Batch, Slots

# A CPU wants scores that stay in its cache. An accelerator pays for each trip through a loop.
_CPU = Style(block=128, lockstep=False, converts_whole_arrays=True, scatters_in_any_order=False)
_ACCELERATOR = Style(
    block=512, lockstep=True, converts_whole_arrays=False, scatters_in_any_order=True
)


def run(body: Callable[[Walk], Operands], batch: Batch, on_cpu: bool) -> Operands:
    """`body` is `forward` or `backward`."""
    style = _CPU if on_cpu else _ACCELERATOR
    if not batch.is_invariant:
        return _run(body, style, batch)
    results = _run(body, style._replace(lockstep=False), _with_a_whole_tile(batch))
    return {name: x[: batch.q.shape[0]] for name, x in results.items()}


def _with_a_whole_tile(batch: Batch) -> Batch:
    """With rows after the last slot, so that q has those of one tile at least."""
    rows = jnp.arange(jax.core.max_dim(batch.q.shape[0], INVARIANT_ROWS), dtype=jnp.int32)
    return batch.take_rows(rows, batch.queries)


@jax.jit(static_argnames=("body", "style"))
def _run(body: Callable[[Walk], Operands], style: Style, batch: Batch) -> Operands:
    is_dense = batch.queries.size and batch.keys.size and batch.page_table is None
    # In lockstep each sequence would have its own copy of a learned array's gradient.
    if not (style.lockstep and is_dense) or (batch.mods is not None and batch.mods.learned):
        return body(Walk(batch, style))

    def by_sequence(array: jax.Array) -> jax.Array:
        if array.shape[0] == 1:  # all share it
            return jnp.broadcast_to(array, (batch.queries.count, *array.shape))
        return array.reshape(batch.queries.count, -1, *array.shape[1:])

    def one_sequence(fields: dict[str, Any], used: list[jax.Array], slot: jax.Array) -> Operands:
        sizes = (fields["operands"][side].shape[0] for side in "qk")
        queries, keys = (
            Slots(jnp.array([0, size], jnp.int32), count, size)
            for size, count in zip(sizes, used, strict=True)
        )
        return body(
            Walk(dataclasses.replace(batch, queries=queries, keys=keys, **fields), style, slot)
        )

    fields = {x: getattr(batch, x) for x in ("operands", "key_start", "key_end")}
    fields, used = jax.tree.map(by_sequence, (fields, [batch.queries.used, batch.keys.used]))
    results = jax.vmap(one_sequence)(fields, used, jnp.arange(batch.queries.count, dtype=jnp.int32))
    return jax.tree.map(lambda array: lax.collapse(array, 0, 2), results)


def forward(walk: Walk) -> Operands:
    batch, attention = walk.batch, BlockAttention(walk.batch)
    rows, value_dim, sinks = batch.q.shape[:2], batch.v.shape[-1], batch.operands.get("sinks")

    def attend(tile: Tile, results: Operands) -> Operands:
        q = walk.read_tile(tile, batch.q)
        own_sinks = None if sinks is None else walk.read_tile(tile, jnp.broadcast_to(sinks, rows))
        softmax = walk.over_blocks(
            tile,
            lambda _, block, softmax: attention.forward(q, block, softmax),
            Softmax.before_any_key(q, value_dim, own_sinks),
        )
        pairs = zip(("out", "lse"), softmax.results(), strict=True)
        return {name: walk.write_tile(tile, results[name], x) for name, x in pairs}

    start = {"out": _padding("out", (*rows, value_dim)), "lse": _padding("lse", rows)}
    results = walk.over_tiles(attend, start)
    return results | {"out": results["out"].astype(batch.q.dtype)}


def backward(walk: Walk) -> Operands:
    batch, attention, saved = walk.batch, BlockAttention(walk.batch), walk.batch.operands
    learned, in_order = (
        attention.mods.learned,
        batch.deterministic and walk.style.scatters_in_any_order,
    )

    def add_block(rows: BackwardRows, span: Span, block: Block, sums: Operands) -> Operands:
        """Here "dq" is the tile's, while the others are the whole batch's."""
        of_arrays = {name: sums[f"d{name}"] for name in learned}
        (dq, dk, dv), of_arrays = attention.backward(rows, block, of_arrays, in_order)
        of_keys = {
            x: span.add_to(sums[x], part) for x, part in (("dk", dk), ("dv", dv)) if x in sums
        }
        return {"dq": sums["dq"] + dq, **of_keys, **{f"d{x}": y for x, y in of_arrays.items()}}

    def differentiate(tile: Tile, gradients: Operands) -> Operands:
        # A row with no key adds nothing, whatever its cotangent holds.
        tile = tile._replace(span=tile.span._replace(wanted=tile.key_end > 0))
        q, out, lse, dout = (walk.read_tile(tile, saved[x]) for x in ("q", "out", "lse", "dout"))
        dlse = walk.read_tile(tile, saved["dlse"]) if "dlse" in saved else 0
        rows = BackwardRows(q, dout, lse, delta=jnp.sum(dout * out, -1) - dlse)
        start = gradients | {"dq": jnp.zeros_like(q)}
        done = walk.over_blocks(tile, functools.partial(add_block, rows), start)
        return done | {"dq": walk.write_tile(tile, gradients["dq"], done["dq"])}

    zeros = {f"d{x}": _padding(x, saved[x].shape) for x in ("q" if batch.is_fp8 else "qkv")}
    of_arrays = {f"d{x}": _padding(x, batch.mod_arrays[x].shape) for x in learned}
    gradients = walk.over_tiles(differentiate, zeros | of_arrays)
    return gradients | {name: gradients[name].astype(batch.q.dtype) for name in zeros}


def _padding(name: str, shape: tuple[int, ...]) -> jax.Array:
    return jnp.full(shape, row_of(name).padding, jnp.float32)
