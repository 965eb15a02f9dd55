"""Rounding keys and values to fp8."""

from __future__ import annotations

from typing import Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jax_fa4._core.jax_flags import entry_point
from jax_fa4._core.operands import FP8_DTYPES


@entry_point
def quantize_kv(
    x: ArrayLike,
    dtype: DTypeLike = jnp.float8_e4m3fn,
    per: Literal["tensor", "head", "token"] = "head",
) -> tuple[jax.Array, jax.Array]:
    """Rounds keys or values to fp8, so that `x` is about `stored * scale`.

    Each scale maps the largest finite magnitude of its group to the largest fp8 number. Infinities
    saturate, NaN stays NaN, and neither affects a scale.

    Args:
        x: `[..., Hk, D]`, of a floating dtype of 16 bits or more.
        dtype: `float8_e4m3fn` or `float8_e5m2`.
        per: What shares a scale. Its shape is `()` for "tensor", `[Hk]` for "head" and
            `x.shape[:-1]` for "token".

    Returns:
        `(stored, scale)`, for `attention`'s `k` and `k_scale` or `v` and `v_scale`. The scale is
        float32 and positive.
    """
    x = jnp.asarray(x)
    if jnp.dtype(dtype) not in FP8_DTYPES:
        raise TypeError(f"dtype must be float8_e4m3fn or float8_e5m2, got {jnp.dtype(dtype)}")
    require_unquantized("x", x)
    if x.ndim < 2:
        raise ValueError(f"x must have shape [..., Hk, D], got {x.shape}")
    axes = {"tensor": None, "head": (*range(x.ndim - 2), -1), "token": -1}
    if per not in axes:
        raise ValueError(f"per must be 'tensor', 'head' or 'token', got {per!r}")

    x = x.astype(jnp.float32)
    largest = jnp.where(jnp.isfinite(x), jnp.abs(x), 0).max(axes[per], initial=0)
    # A subnormal scale would be flushed to zero, and 0 / 0 is NaN.
    scale = jnp.maximum(largest / float(jnp.finfo(dtype).max), jnp.finfo(jnp.float32).tiny)
    scale = jnp.where(largest > 0, scale, 1)
    return quantize_with(x, scale, dtype), scale


def quantize_with(x: jax.Array, scale: jax.Array, dtype: DTypeLike) -> jax.Array:
    """`x / scale` in fp8. It saturates, where a plain cast would give NaN or Inf."""
    limit = float(jnp.finfo(dtype).max)
    return jnp.clip(x.astype(jnp.float32) / _for_each_element(scale, x), -limit, limit).astype(
        dtype
    )


def dequantize(stored: jax.Array, scale: jax.Array | None) -> jax.Array:
    """The float32 values that `stored` and its scale stand for."""
    values = stored.astype(jnp.float32)
    return values if scale is None else values * _for_each_element(scale, stored)


def require_unquantized(name: str, x: jax.Array) -> None:
    if not jnp.issubdtype(x.dtype, jnp.floating) or x.dtype.itemsize < 2:
        raise TypeError(f"{name} must be bfloat16, float16 or float32, got {x.dtype}")


def _for_each_element(scale: jax.Array, x: jax.Array) -> jax.Array:
    return scale.reshape((1,) * (x.ndim - 1 - scale.ndim) + scale.shape + (1,))
