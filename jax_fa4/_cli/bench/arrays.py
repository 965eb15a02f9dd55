"""A workload's inputs, made on the device, and the float32 answer that all results must match."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jax_fa4._cli.bench.workloads import Workload
from jax_fa4._kv_cache.quantize import dequantize

Inputs = dict[str, jax.Array]

FLOAT_INPUTS = ("q", "k", "v", "dout")
_PERIOD = 1_000_003  # a prime, so that no head, tile or sequence repeats another
_SCORES_AT_ONCE = 2**26


def metadata(workload: Workload) -> dict[str, np.ndarray]:
    """The integer inputs. They are arguments and not constants, so XLA cannot plan ahead."""
    start, end = workload.intervals()
    arrays = {"start": start, "end": end}
    if workload.lengths:
        arrays["used"] = np.array(workload.lengths, np.int32)
    if workload.layout != "dense":
        arrays |= {"offsets": workload.offsets(), "segment_ids": workload.document_ids()}
    if workload.page_size:
        pages = np.random.default_rng(0).permutation(
            workload.batch * workload.keys // workload.page_size
        )
        arrays["page_table"] = pages.astype(np.int32).reshape(workload.batch, -1)
        arrays["page_order"] = np.argsort(pages).astype(np.int32)
        arrays.setdefault("used", np.full(workload.batch, workload.keys, np.int32))
    return arrays


@functools.cache
def noise() -> dict[str, np.ndarray]:
    """Normal values for each array to repeat: JAX's generator takes seconds to compile."""
    generator = np.random.default_rng(0)
    return {name: generator.standard_normal(_PERIOD, np.float32) for name in FLOAT_INPUTS}


def make_inputs(workload: Workload, integers: Inputs, values: Inputs) -> Inputs:
    """All that a contender may take, from `metadata(workload)` and `noise()`."""
    batch = (workload.batch,) if workload.layout == "dense" else ()
    q_shape = (*batch, workload.queries, workload.heads, workload.dim)
    kv_shape = (*batch, workload.keys, workload.kv_heads, workload.dim)
    kv_dtype = jnp.float8_e4m3fn if workload.fp8 else jnp.bfloat16

    def fill(name: str, shape: tuple[int, ...]) -> jax.Array:
        positions = jnp.arange(math.prod(shape), dtype=jnp.uint32) % _PERIOD
        return values[name][positions].reshape(shape)

    inputs = {**integers, **{n: fill(n, q_shape).astype(jnp.bfloat16) for n in ("q", "dout")}}
    for name in "kv":
        inputs[name] = fill(name, kv_shape).astype(kv_dtype)
        if workload.scales:
            shape = kv_shape[:-1] if workload.scales == "token" else kv_shape[-2:-1]
            inputs[f"{name}_scale"] = 1 + jnp.tanh(fill(name, shape)) / 2
        if workload.page_size:
            pages = inputs[name].reshape(-1, workload.page_size, *kv_shape[-2:])
            inputs[f"{name}_pages"] = pages[integers["page_order"]]
    return inputs


def reference(workload: Workload, inputs: Inputs) -> tuple[jax.Array, ...]:
    """`out`, and for a step `dq`, `dk` and `dv`: textbook attention, one KV head at a time."""
    q, dout = (inputs[name].astype(jnp.float32) for name in ("q", "dout"))
    k, v = (dequantize(inputs[name], inputs.get(f"{name}_scale")) for name in "kv")
    batch, kv_heads = workload.batch, workload.kv_heads

    def by_head(x: jax.Array) -> jax.Array:  # [batch * kv_heads, rows, group, dim]
        x = x.reshape(batch, x.shape[-3], kv_heads, -1, workload.dim).swapaxes(1, 2)
        return x.reshape(batch * kv_heads, *x.shape[2:])

    def one_head(arrays: Sequence[jax.Array]) -> tuple[jax.Array, ...]:
        *qkv, dout, start, end = arrays
        out, pull_back = jax.vjp(lambda q, k, v: _attend(q, k[:, 0], v[:, 0], start, end), *qkv)
        return (out, *pull_back(dout)) if "step" in workload.passes else (out,)

    intervals = (inputs[name].repeat(kv_heads, 0) for name in ("start", "end"))
    results = jax.lax.map(one_head, [*map(by_head, (q, k, v, dout)), *intervals])
    return tuple(
        x.reshape(batch, kv_heads, *x.shape[1:]).swapaxes(1, 2).reshape(like.shape)
        for x, like in zip(results, (q, q, k, v), strict=False)
    )


def _attend(
    q: jax.Array, k: jax.Array, v: jax.Array, start: jax.Array, end: jax.Array
) -> jax.Array:
    @jax.checkpoint
    def one_row(row: Sequence[jax.Array]) -> jax.Array:
        query, first, last = row
        visible = (first <= jnp.arange(len(k))) & (jnp.arange(len(k)) < last)
        scores = jnp.where(visible, query @ k.T * k.shape[-1] ** -0.5, -1e30)
        return jnp.where(first < last, jax.nn.softmax(scores) @ v, 0)

    rows_at_once = max(1, min(len(q), _SCORES_AT_ONCE // (q.shape[1] * len(k))))
    return jax.lax.map(one_row, (q, start, end), batch_size=rows_at_once)


def relative_error(result: jax.Array, expected: jax.Array, skip_padding: jax.Array) -> jax.Array:
    """The L2 error over the L2 norm. Padding is the rows in which `expected` is all zero."""
    skipped = skip_padding & (expected == 0).all(axis=(-2, -1), keepdims=True)
    error = jnp.where(skipped, 0, result.astype(jnp.float32) - expected)
    return jnp.sqrt(jnp.sum(error**2) / jnp.sum(expected**2))
