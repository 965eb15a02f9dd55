"""Sends a call with a dense mask to the kernels whenever they can run it."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap

from jax_fa4._api.call import attention_with_lse
from jax_fa4._api.options import static_flag
from jax_fa4._api.plain_xla import Dropout, plain_xla_attention
from jax_fa4._backends.registry import KERNEL_NAMES
from jax_fa4._core.operands import TABLE
from jax_fa4._sharding.mesh_types import sharded_like, vary_like

Results = tuple[jax.Array, jax.Array]


def dense_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    *,
    mask: jax.Array | None = None,
    bias: jax.Array | None = None,
    dropout: Dropout | None = None,
    mask_is_intervals: bool = False,
    **options: Any,
) -> Results:
    """`attention(q, k, v, return_lse=True, **options)` with a mask, a bias and dropout as well.

    The bool `mask` and the `bias` go with dense batches. Each has 4 axes and broadcasts to
    `[B, H, Sq, Sk]`.
    """
    mask_is_intervals = static_flag("mask_is_intervals", mask_is_intervals)
    _check_broadcasts("mask", mask, q, k)
    _check_broadcasts("bias", bias, q, k)
    backend = options.get("backend", "auto")
    keyword = options.get("backend_keyword", "backend")
    names_kernels = backend in KERNEL_NAMES or options.get("interpret", False)

    if obstacle := _obstacle(q, bias, dropout):
        if names_kernels:
            raise ValueError(
                f'the kernels that were named cannot run this call: {obstacle}; {keyword}="xla" can'
            )
        warning = obstacle if backend == "auto" else None
        return plain_xla_attention(q, k, v, mask, bias, dropout, options, warning)
    if mask is None:
        return attention_with_lse(q, k, v, **options)
    if names_kernels and not mask_is_intervals:
        raise ValueError(
            "the kernels take a mask only if each row is one interval of keys: promise that with "
            f'mask_is_intervals=True, or pass {keyword}="auto" to have it tested'
        )
    return _attend_with_mask(q, k, v, mask, mask_is_intervals, options)


def _attend_with_mask(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    mask: jax.Array,
    mask_is_intervals: bool,
    options: dict[str, Any],
) -> Results:
    # In `shard_map`, shards may take different paths, and must not wait for each other in them.
    # This cast is where the gradients of arrays that they share get summed.
    q, k, v = vary_like({"q": q, "k": k, "v": v}, [mask]).values()
    if isinstance(options.get("sinks"), jax.Array):
        options = options | vary_like({"sinks": options["sinks"]}, [mask])

    start, end, no_gaps = _intervals(mask, k.shape[1])
    with_kernels = functools.partial(_attend_to_intervals, q, k, v, start, end, options)
    without_kernels = functools.partial(plain_xla_attention, q, k, v, mask, None, None, options)
    if isinstance(no_gaps, jax.core.Tracer):
        if mask_is_intervals:
            return with_kernels()
        return jax.lax.cond(no_gaps, with_kernels, without_kernels)
    if mask_is_intervals and not no_gaps:
        raise ValueError("mask_is_intervals is True, but a row of mask has a gap between its keys")
    return with_kernels() if no_gaps else without_kernels()


def _obstacle(q: jax.Array, bias: jax.Array | None, dropout: Dropout | None) -> str | None:
    if bias is not None:
        return "the kernels take no bias"
    if dropout is not None:
        return "the kernels have no dropout"
    if q.dtype == jnp.float64:
        return "q has dtype float64, and the kernels take bfloat16 or float16"
    return None


def _check_broadcasts(name: str, x: jax.Array | None, q: jax.Array, k: jax.Array) -> None:
    if x is None:
        return
    if q.ndim != 4 or k.ndim != 4:
        raise ValueError(f"{name} cannot go with packed sequences: use segment_ids or key_ranges")
    scores = (q.shape[0], q.shape[2], q.shape[1], k.shape[1])
    if x.ndim != 4 or any(
        size not in (1, full) for size, full in zip(x.shape, scores, strict=True)
    ):
        raise ValueError(
            f"{name} has shape {x.shape}; it must broadcast to {scores}: "
            "[batch, heads, queries, keys]"
        )


@functools.partial(jax.jit, static_argnames="key_count")
def _intervals(mask: jax.Array, key_count: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The bounds `[start, end)` of each row's keys, and whether every row has all between them."""
    keys = jnp.arange(key_count, dtype=jnp.int32)
    start = jnp.where(mask, keys, key_count).min(-1, initial=key_count)
    end = jnp.where(mask, keys + 1, 0).max(-1, initial=0)
    count = jnp.where(mask, jnp.ones_like(keys), 0).sum(-1)
    return start, end, _all(count >= end - start)


@custom_vmap
def _all(flags: jax.Array) -> jax.Array:
    """One answer even under `vmap`, where a `cond` with several would run both of its branches."""
    return flags.all()


_all.def_vmap(lambda size, mapped, flags: (_all(flags), False))


def _attend_to_intervals(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    start: jax.Array,
    end: jax.Array,
    options: dict[str, Any],
) -> Results:
    """`start` and `end` broadcast to `[B, H, Sq]`."""
    options = dict(options)
    given_start, given_end = options.pop("key_ranges", None) or (None, None)

    def attend(arrays: dict[str, Any], start: jax.Array, end: jax.Array) -> Results:
        start, end = (jnp.broadcast_to(x, q.shape[:2]) for x in (start, end))
        if given_start is not None:
            start = jnp.maximum(start, jnp.asarray(given_start))
        if given_end is not None:
            end = jnp.minimum(end, jnp.asarray(given_end))
        return attention_with_lse(**options | arrays, key_ranges=(start, end))

    arrays = {"q": q, "k": k, "v": v}
    if start.shape[1] == 1:
        return attend(arrays, start[:, 0], end[:, 0])

    # The heads of one call share their intervals, so each head becomes a batch of its own.
    def attend_by_head(arrays: dict[str, Any], start: jax.Array, end: jax.Array) -> Results:
        heads = {name: _split_heads(name, x, q.shape[2]) for name, x in arrays.items()}
        out, lse = jax.vmap(attend, in_axes=(0, 1, 1), out_axes=2)(heads, start, end)
        return out[:, :, :, 0], lse[..., 0]

    for name, row in TABLE.items():
        if {"head", "kv_head"} & set(row.logical_axes) and options.get(name) is not None:
            arrays[name] = jnp.asarray(options[name])
    return sharded_like((q, q[..., 0]), attend_by_head)(arrays, start, end)


def _split_heads(name: str, x: jax.Array, heads: int) -> jax.Array:
    """`x` as each query head sees it, along a new first axis."""
    axis = -2 if name in ("q", "k", "v") else -1
    repeated = jnp.repeat(x, heads // x.shape[axis], axis)
    return jnp.expand_dims(jnp.moveaxis(repeated, axis, 0), axis)
