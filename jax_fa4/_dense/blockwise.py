"""The `xla` path for what the kernels cannot do: masks with gaps, a bias and dropout.

It takes a block of queries at a time and recomputes it for the gradient, so it never holds all the
scores. That matters even to calls that skip it: XLA reserves memory for both sides of a `cond`.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_fa4 import _arguments
from jax_fa4._api import describe_call
from jax_fa4._backends.flatten import flatten
from jax_fa4._explicit_axes import sharded_like
from jax_fa4._problem import Operands, Problem, is_symbolic
from jax_fa4._quantize import dequantize
from jax_fa4._transforms.lowering import warn_on_gpu

_BLOCK_ROWS = 128


class Dropout(NamedTuple):
    keep: jax.Array  # bool, with 4 axes that broadcast to [B, H, Sq, Sk]
    rate: float


class _Rows(NamedTuple):
    """What each query has of its own. Each array broadcasts to `[B, H, Sq, ...]`."""

    q: jax.Array
    start: jax.Array
    end: jax.Array
    mask: jax.Array | None
    bias: jax.Array | None
    keep: jax.Array | None


def blockwise_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    mask: jax.Array | None,
    bias: jax.Array | None,
    dropout: Dropout | None,
    options: dict[str, Any],
    warning: str | None = None,
) -> tuple[jax.Array, jax.Array]:
    """`(out, lse)` under `attention`'s `options`, for q and k both dense or both packed."""
    # `attention` has no float64, but its checks of everything else apply.
    checked = (x.astype(jnp.float32) if x.dtype == jnp.float64 else x for x in (q, k, v))
    problem, arrays = describe_call(*checked, **options)
    arrays = _arguments.to_jax(arrays) | {"q": q, "k": k, "v": v}
    keep, rate = dropout or (None, 0.0)
    return _run(arrays, mask, bias, keep, problem=problem, rate=rate, warning=warning)


@functools.partial(jax.jit, static_argnames=("problem", "rate", "warning"))
def _run(arrays: Operands, *dense: jax.Array | None, **static: Any) -> tuple[jax.Array, jax.Array]:
    q, k, v = (arrays[name] for name in "qkv")
    like = q, q[..., 0]
    if q.size == 0 or k.size == 0:
        out = jnp.zeros_like(q, shape=(*q.shape[:-1], v.shape[-1]))
        return out, jnp.full_like(like[1], -jnp.inf, jnp.float32)
    attend = jax.checkpoint(functools.partial(_attend, **static))
    return sharded_like(like, attend)(arrays, *dense)


def _attend(
    arrays: Operands,
    mask: jax.Array | None,
    bias: jax.Array | None,
    keep: jax.Array | None,
    *,
    problem: Problem,
    rate: float,
    warning: str | None,
) -> tuple[jax.Array, jax.Array]:
    operands = _arguments.to_operands(arrays)
    q, k, v = (operands[name].reshape(-1, *operands[name].shape[-3:]) for name in "qkv")
    start, end, real_queries, real_keys = _geometry(problem, operands, q.shape[:2], k.shape[:2])
    if warning:
        start = warn_on_gpu(start, warning, problem.backend_keyword)
    if k.dtype != q.dtype:
        k, v = dequantize(k, operands.get("k_scale")), dequantize(v, operands.get("v_scale"))
    # Or the gradients of the weights, and the sums of dK and dV, would have the inputs' 16 bits.
    precision = "high" if k.dtype.itemsize == 2 else "highest"  # TF32 holds 16 bits exactly
    k, v = (x.astype(jnp.promote_types(x.dtype, jnp.float32)) for x in (k, v))
    # Padding may hold NaN, which a zero weight would not cancel.
    q = jnp.where(real_queries[..., None, None], q, 0)
    k, v = (jnp.where(real_keys[..., None, None], x, 0) for x in (k, v))

    rows = _Rows(q.swapaxes(1, 2), start[:, None, :, None], end[:, None, :, None], mask, bias, keep)
    block = functools.partial(_attend_block, problem, k, v, operands.get("sinks"), rate, precision)
    out, lse = (x.swapaxes(1, 2) for x in _map_blocks(block, rows))
    lse = jnp.where(real_queries[..., None], lse, -jnp.inf)
    shape = operands["q"].shape[:-1]
    return out.reshape(*shape, -1), lse.reshape(shape).astype(jnp.float32)


def _geometry(
    problem: Problem, operands: Operands, q_shape: tuple[int, ...], k_shape: tuple[int, ...]
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """Each query's keys `[start, end)` in its batch row, and which queries and keys are real."""
    batch = flatten(problem, operands)
    real = []
    for slots, shape in ((batch.keys, k_shape), (batch.queries, q_shape)):
        rows = jnp.arange(shape[0] * shape[1], dtype=jnp.int32).reshape(shape)
        slot = slots.slot_of(rows)
        real.append(rows - slots.offsets[slot] < slots.used[slot])
    start, end = batch.key_intervals(rows, slot)
    first_key = batch.keys.offsets[slot] % k_shape[1]
    return start + first_key, end + first_key, real[1], real[0]


def _map_blocks(function: Any, rows: _Rows) -> list[jax.Array]:
    """Applies `function` to blocks of axis 2.

    A block is every n-th row, so that where the rows are sharded, each device has a part of it.
    """
    count = rows.q.shape[2]
    blocks = (count - 1) // _BLOCK_ROWS + 1
    if blocks == 1:
        return function(rows)
    height = _BLOCK_ROWS if is_symbolic(count) else -(-count // blocks)

    def split(x: jax.Array) -> jax.Array:
        if x.shape[2] == 1:
            return jnp.broadcast_to(x, (blocks, *x.shape))
        x = _resize_rows(x, height * blocks)
        return jnp.moveaxis(x.reshape(*x.shape[:2], height, blocks, x.shape[3]), 3, 0)

    def join(x: jax.Array) -> jax.Array:
        x = jnp.moveaxis(x, 0, 3)
        return _resize_rows(jax.lax.collapse(x, 2, 4), count)

    return [join(x) for x in jax.lax.map(jax.checkpoint(function), jax.tree.map(split, rows))]


def _resize_rows(x: jax.Array, count: int) -> jax.Array:
    """Pads or cuts axis 2. Unlike a slice, this needs no proof that a symbolic `count` fits."""
    edges = [(0, count - size if axis == 2 else 0, 0) for axis, size in enumerate(x.shape)]
    return jax.lax.pad(x, jnp.zeros((), x.dtype), edges)


def _attend_block(
    problem: Problem,
    k: jax.Array,
    v: jax.Array,
    sinks: jax.Array | None,
    rate: float,
    precision: str,
    rows: _Rows,
) -> tuple[jax.Array, jax.Array]:
    scores = _grouped_product("bhgqd,bkhd->bhgqk", rows.q, k, precision) * problem.scale
    if problem.softcap is not None:
        scores = problem.softcap * jnp.tanh(scores / problem.softcap)
    if rows.bias is not None:
        scores += rows.bias.astype(scores.dtype)
    keys = jnp.arange(k.shape[1])
    visible = (rows.start <= keys) & (keys < rows.end)
    if rows.mask is not None:
        visible &= rows.mask
    scores = jnp.where(visible, scores, -jnp.inf)

    sink = -jnp.inf if sinks is None else sinks[..., None, None]
    largest = jax.lax.stop_gradient(jnp.maximum(scores.max(-1, keepdims=True), sink))
    is_empty = largest == -jnp.inf
    shift = jnp.where(is_empty, 0, largest)
    weights = jnp.exp(scores - shift)
    total = jnp.where(is_empty, 1, weights.sum(-1, keepdims=True) + jnp.exp(sink - shift))
    if rows.keep is not None:
        weights = jnp.where(rows.keep, weights, 0)
    out = _grouped_product("bhgqk,bkhd->bhgqd", weights, v, precision) / (total * (1 - rate))
    out = jnp.where(rows.start < rows.end, out, 0)  # also keeps padding's cotangents out
    return out.astype(rows.q.dtype), (largest + jnp.log(total))[..., 0]


def _grouped_product(
    subscripts: str, rows: jax.Array, keys: jax.Array, precision: str
) -> jax.Array:
    """Multiplies each head of `rows` with its KV head, in the keys' dtype."""
    batch, heads, *rest = rows.shape
    grouped = rows.reshape(batch, keys.shape[2], -1, *rest)
    product = jnp.einsum(subscripts, grouped.astype(keys.dtype), keys, precision=precision)
    return product.reshape(batch, heads, *product.shape[3:])
