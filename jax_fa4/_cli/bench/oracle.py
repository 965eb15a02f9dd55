"""The float32 answer that all results must match, and the verdict on each."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_fa4
from jax_fa4._cli.bench import arrays, expressions
from jax_fa4._cli.bench.arrays import Inputs
from jax_fa4._cli.bench.expressions import SCORE_ARGUMENTS
from jax_fa4._cli.bench.workloads import Workload
from jax_fa4._kv_cache.quantize import dequantize

TOLERANCE = 0.01  # the relative L2 error that `attention` promises in bfloat16
_FLOAT32_TOLERANCES = {None: 1e-5, "default": 0.002}  # and in float32, by its `precision`
_NOISE_TOLERANCE = 0.15  # on the size of the noise that a peer's dropout adds
_SCORES_AT_ONCE = 2**26
_FAST_COMPILE: dict[str, Any] = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


class Oracle:
    """A workload's inputs, and a check of results against its reference."""

    def __init__(self, workload: Workload, shapes: Inputs) -> None:
        self._seeds = arrays.metadata(workload), arrays.noise()
        self._names = ("out", "dq", "dk", "dv", *(f"d{name}" for name in workload.learned))
        self._dropout = workload.features.dropout if workload.features else 0.0
        self._make = _compile(functools.partial(arrays.make_inputs, workload), *self._seeds)
        is_float32 = workload.dtype == "float32"
        self._tolerance = _FLOAT32_TOLERANCES[workload.precision] if is_float32 else TOLERANCE
        with arrays.matmul_precision(workload):
            # With dropout, the first drops what we drop, and the last drops nothing.
            self._references = [
                _compile(functools.partial(reference, workload, rate), shapes)
                for rate in dict.fromkeys((self._dropout, 0.0))
            ]
        self._errors = {
            x: _compile(_relative_error, x, x.update(dtype=jnp.float32), True)
            for x in map(_outline, map(shapes.get, ("dout", *arrays.differentiated(workload))))
        }

    def start(self) -> Inputs:
        inputs = self._make(*self._seeds)
        self._expected = jax.block_until_ready([answer(inputs) for answer in self._references])
        return inputs

    def judge(self, results: Sequence[jax.Array], is_peer: bool) -> dict[str, Any]:
        """The largest `error`, or what is `wrong`. Only a peer may leave its padding unwritten."""
        answers = self._expected[-1 if is_peer else 0]
        errors = {
            name: float(self._error(result, expected, is_peer))
            for name, result, expected in zip(self._names, results, answers, strict=False)
        }
        # A peer drops other weights than we do, so only the size of its noise is known.
        noise = math.sqrt(self._dropout / (1 - self._dropout)) if is_peer else 0
        limit = self._tolerance + _NOISE_TOLERANCE * noise
        wrong = [f"{n} is off by {e:.3g}" for n, e in errors.items() if not abs(e - noise) < limit]
        if not wrong:
            return {"error": max(errors.values())}
        due = f", where dropout gives {noise:.3g}" if noise else ""
        return {"wrong": f"wrong results: {', '.join(wrong)} (relative L2{due})"}

    def _error(self, result: jax.Array, expected: jax.Array, skip_padding: bool) -> jax.Array:
        compiled = self._errors.get(_outline(result), _relative_error)
        return compiled(result, expected, skip_padding)


def _outline(x: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def _compile(function: Callable[..., Any], *arguments: Any) -> Any:
    return jax.jit(function).lower(*arguments).compile(_FAST_COMPILE)


def _relative_error(result: jax.Array, expected: jax.Array, skip_padding: Any) -> jax.Array:
    """The L2 error over the L2 norm. Padding is the rows in which `expected` is all zero."""
    result, expected = jnp.atleast_2d(result.astype(jnp.float32), expected)
    skipped = skip_padding & (expected == 0).all(axis=(-2, -1), keepdims=True)
    error = jnp.where(skipped, 0, result - expected)
    return jnp.sqrt(jnp.sum(error**2) / jnp.sum(expected**2))


def reference(workload: Workload, dropout: float, inputs: Inputs) -> tuple[jax.Array, ...]:
    """`out`, and for a step the gradients: textbook attention, one KV head at a time."""
    if workload.query_counts:
        return _with_packed_queries(workload, inputs)
    q, dout = (inputs[name].astype(jnp.float32) for name in ("q", "dout"))
    k, v = (dequantize(inputs[name], inputs.get(f"{name}_scale")) for name in "kv")
    batch, kv_heads = workload.batch, workload.kv_heads
    tables = {n: x.astype(jnp.float32) for n, x in arrays.captured_arrays(inputs).items()}
    learned = {name: tables[name] for name in workload.learned}

    def by_head(x: jax.Array) -> jax.Array:  # [batch * kv_heads, rows, group, columns]
        x = x.reshape(batch, x.shape[-3], kv_heads, -1, x.shape[-1]).swapaxes(1, 2)
        return x.reshape(batch * kv_heads, *x.shape[2:])

    def one_head(total: Inputs, each: Sequence[Any]) -> tuple[Inputs, tuple[jax.Array, ...]]:
        *qkv, dout, start, end, index, kept = each

        def attend(q: jax.Array, k: jax.Array, v: jax.Array, learned: Inputs) -> jax.Array:
            modify = functools.partial(_modify, workload, tables | learned, index)
            return _attend(q, k[:, 0], v[:, 0], start, end, modify, kept) / (1 - dropout)

        out, pull_back = jax.vjp(attend, *qkv, learned)
        if "step" not in workload.passes:
            return total, (out,)
        *gradients, more = pull_back(dout)
        return jax.tree.map(jnp.add, total, more), (out, *gradients)

    kept = None
    if dropout:
        shape = (batch, workload.heads, workload.queries, workload.keys)
        kept = by_head(jax_fa4.dropout_mask(inputs["dropout_key"], dropout, shape).swapaxes(1, 2))
    intervals = (inputs[name].repeat(kv_heads, 0) for name in ("start", "end"))
    heads = [*map(by_head, (q, k, v, dout)), *intervals, jnp.arange(batch * kv_heads), kept]
    total, results = jax.lax.scan(one_head, jax.tree.map(jnp.zeros_like, learned), heads)
    merged = (
        x.reshape(batch, kv_heads, *x.shape[1:]).swapaxes(1, 2).reshape(like.shape)
        for x, like in zip(results, (dout, q, k, v), strict=False)
    )
    return *merged, *total.values()


def _with_packed_queries(workload: Workload, inputs: Inputs) -> tuple[jax.Array, ...]:
    rows = np.arange(workload.queries)
    is_real = rows < np.array(workload.query_counts)[:, None]
    places = inputs["query_offsets"][:-1, None] + rows[None]
    padded = {name: jnp.take(inputs[name], places, axis=0, mode="clip") for name in ("q", "dout")}
    (out,) = reference(dataclasses.replace(workload, query_counts=None), 0.0, inputs | padded)
    return (out[is_real],)


def _modify(
    workload: Workload, tables: Inputs, kv_head: jax.Array, scores: jax.Array, q: jax.Array
) -> tuple[jax.Array, Any]:
    """One query's scores as `[group, keys]` after its features, and which of them it sees."""
    features, (group, keys) = workload.features, scores.shape
    b, first_head = divmod(kv_head * group, workload.heads)
    indices = (b, first_head + jnp.arange(group)[:, None], q, jnp.arange(keys)[None])
    if features and (score := features.whole_score):
        scores = expressions.function(score, SCORE_ARGUMENTS, jnp, tables)(scores, *indices)
    if features and features.mask:
        return scores, arrays.mask_at(features.mask, *indices)
    return scores, True


def _attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    start: jax.Array,
    end: jax.Array,
    modify: Callable[[jax.Array, jax.Array], tuple[jax.Array, Any]],
    kept: jax.Array | None,
) -> jax.Array:
    @jax.checkpoint
    def one_row(row: Sequence[Any]) -> jax.Array:
        query, index, first, last, keep = row
        scores, allowed = modify(query @ k.T * k.shape[-1] ** -0.5, index)
        keys = jnp.arange(len(k))[None]
        visible = (first <= keys) & (keys < last) & allowed
        weights = jax.nn.softmax(jnp.where(visible, scores, -1e30))
        return jnp.where(visible if keep is None else visible & keep, weights, 0) @ v

    rows_at_once = max(1, min(len(q), _SCORES_AT_ONCE // (q.shape[1] * len(k))))
    return jax.lax.map(one_row, (q, jnp.arange(len(q)), start, end, kept), batch_size=rows_at_once)
