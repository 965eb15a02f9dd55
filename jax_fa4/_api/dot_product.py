"""`jax.nn.dot_product_attention`, on our kernels."""

from __future__ import annotations

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_fa4._api.dense_masks import dense_attention
from jax_fa4._api.options import static_flag
from jax_fa4._backends.choice import requested_backend
from jax_fa4._backends.registry import NAMES
from jax_fa4._core.jax_flags import entry_point


@entry_point
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: str | None = None,
    return_residual: bool = False,
    mask_is_intervals: bool = False,
    interpret: bool = False,
    precision: jax.lax.Precision | str | None = None,
    forward_mode: bool = False,
) -> Any:
    """A replacement for `jax.nn.dot_product_attention`, with its arguments and their meanings.

    It differs in two ways: a row that sees no key gives zeros and a residual of `-inf`, and the
    residual is float32. Unlike in `attention`, `is_causal` and windows align query 0 with key 0.

    Args:
      query: `[B, T, N, H]` or `[T, N, H]`.
      key: `[B, S, K, H]` or `[S, K, H]`, where N is a multiple of K.
      value: like `key`.
      bias: added to the scores; broadcasts to `[B, N, T, S]`, and is never expanded.
      mask: bool, True where a query sees a key; broadcasts likewise. Blocks that it hides are
        skipped.
      scale: multiplies the scores; `H ** -0.5` by default.
      is_causal: query `i` sees keys up to `i`.
      query_seq_lengths: `[B]`, the real queries in each row.
      key_value_seq_lengths: `[B]`, the real keys in each row.
      local_window_size: `(left, right)` keys seen around key `i`, or one number for both.
      implementation: None, or one of `attention`'s backends.
      return_residual: also return the log-sum-exp of the scores, `[B, T, N]`. It has no gradient.
      mask_is_intervals: has no effect, since the kernels take every mask.
      interpret: runs the "sm100", "sm90" or "sm80" kernels on the CPU simulator.
      precision: as in `attention`.
      forward_mode: allows `jvp`, `hessian` and gradients of gradients, as in `attention`.
    """
    if implementation is not None and implementation not in NAMES:
        raise ValueError(
            f"implementation is {implementation!r}; it must be None or one of {', '.join(NAMES)}"
        )
    interpret = static_flag("interpret", interpret)
    backend = requested_backend(implementation or "auto", interpret, "implementation")
    shape = jnp.shape(query)[:-1]
    q, k, v = _with_4_axes("query", query), _with_4_axes("key", key), _with_4_axes("value", value)
    if k.dtype != q.dtype:
        raise TypeError(f"key has dtype {k.dtype}; it must have query's, {q.dtype}")
    if bias is not None:
        bias = _with_4_axes("bias", bias)
        bias = bias.astype(float) if bias.dtype == bool else bias  # `jax.nn` adds it as 0 and 1
    if isinstance(scale, jax.core.Tracer):  # the kernels' scale is static
        q, scale = (q * scale.astype(jnp.float32)).astype(q.dtype), 1.0

    lengths: dict[str, Any] = {
        "seqused_q": _lengths("query_seq_lengths", query_seq_lengths, q),
        "seqused_k": _lengths("key_value_seq_lengths", key_value_seq_lengths, k),
    }
    is_square = q.shape[1] == k.shape[1] and all(x is None for x in lengths.values())
    out, lse = dense_attention(
        q,
        k,
        v,
        mask=None if mask is None else _with_4_axes("mask", mask),
        bias=bias,
        mask_is_intervals=mask_is_intervals,
        scale=scale,
        backend=backend,
        backend_keyword="implementation",
        interpret=interpret,
        precision=precision,
        forward_mode=forward_mode,
        return_lse=static_flag("return_residual", return_residual),
        **lengths,
        **top_left_window(q, is_causal, local_window_size, is_square=is_square),
    )
    out = out.reshape(*shape, out.shape[-1])
    return out if lse is None else (out, jax.lax.stop_gradient(lse).reshape(shape))


def top_left_window(
    q: jax.Array, is_causal: bool, window: Any, *, is_square: bool
) -> dict[str, Any]:
    """`attention`'s options for a window around the diagonal that starts at query 0 and key 0."""
    left, right = _window_sides(window)
    if static_flag("is_causal", is_causal):
        right = 0 if right is None else min(right, 0)
    # To `jax.nn` a negative side moves the window past the diagonal; to `attention` -1 opens it.
    if is_square and min(left or 0, right or 0) >= 0:
        return {"window_size": (left, right)}
    rows = jnp.broadcast_to(jnp.arange(q.shape[1], dtype=jnp.int32), q.shape[:2])
    start = None if left is None else rows - left
    end = None if right is None else rows + right + 1
    return {"key_ranges": (start, end)}


def _window_sides(window: Any) -> tuple[int | None, int | None]:
    if window is None:
        return None, None
    sides = tuple(window) if isinstance(window, tuple | list) else (window, window)
    if len(sides) != 2 or not all(isinstance(side, numbers.Integral) for side in sides):
        raise ValueError(f"local_window_size is {window!r}; it must be an int or a pair of ints")
    left, right = (int(np.clip(side, -(2**30), 2**30)) for side in sides)
    return left, right


def _with_4_axes(name: str, value: ArrayLike) -> jax.Array:
    x = jnp.asarray(value)
    if x.ndim > 4:
        raise ValueError(f"{name} has shape {x.shape}; it must have at most 4 axes")
    return jnp.expand_dims(x, range(4 - x.ndim))


def _lengths(name: str, value: ArrayLike | None, tokens: jax.Array) -> jax.Array | None:
    if value is None:
        return None
    lengths = jnp.asarray(value)
    if not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise TypeError(f"{name} has dtype {lengths.dtype}; it must hold integers")
    if lengths.shape != tokens.shape[:1]:
        raise ValueError(f"{name} has shape {lengths.shape}; it must be {tokens.shape[:1]}")
    # `jax.nn` takes a length beyond the row for all of it.
    return jnp.clip(lengths.astype(int), 0, tokens.shape[1])
