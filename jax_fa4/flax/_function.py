"""The `attention_fn` for Flax's own layers, and Flax's conventions for masks and dropout."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from flax import linen
from flax.typing import PrecisionLike
from jax.typing import DTypeLike

from jax_fa4._api.dense_masks import dense_attention
from jax_fa4._api.dot_product import top_left_window
from jax_fa4._core.jax_flags import entry_point

if TYPE_CHECKING:
    from flax import nnx


def _promote_dtype(arrays: tuple[Any, ...], /, **options: Any) -> list[Any]:
    """Linen's function, called as nnx calls its own."""
    return linen.dtypes.promote_dtype(*arrays, **options)


# linen passes on only the keywords that it finds in this signature: `**kwargs` would lose the mask.
@entry_point
def dot_product_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: jax.Array | None = None,
    mask: jax.Array | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: jax.Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: DTypeLike | None = None,
    precision: PrecisionLike = None,
    module: linen.Module | nnx.Module | None = None,
    *,
    promote_dtype: Callable[..., Any] = _promote_dtype,
    is_causal: bool = False,
    force_fp32_for_softmax: bool = False,
    einsum_dot_general: Callable[..., Any] | None = None,
    qk_attn_weights_einsum: None = None,
    attn_weights_value_einsum: None = None,
    mask_is_intervals: bool = False,
    backend: str = "auto",
    interpret: bool = False,
    forward_mode: bool = False,
) -> jax.Array:
    """Attention for `attention_fn=` of linen's and nnx's `MultiHeadAttention`.

    It has the arguments of Flax's own functions, and gives their results, except that a row with no
    key gives zeros. Every mask and bias goes to the kernels. Dropout does too, and drops the same
    weights as Flax's, so it holds Flax's draw of them.

    Bind the last three arguments with `functools.partial`.

    Args:
      mask_is_intervals: has no effect, since the kernels take every mask.
      backend: as in `jax_fa4.attention`.
      interpret: as in `jax_fa4.attention`.
      forward_mode: as in `jax_fa4.attention`.
    """
    refuse_custom_einsums(qk_attn_weights_einsum, attn_weights_value_einsum)
    if einsum_dot_general not in (None, jax.lax.dot_general):
        raise ValueError(
            "einsum_dot_general must be None or jax.lax.dot_general: "
            "both matmuls happen inside the kernels"
        )
    query, key, value = promote_dtype((query, key, value), dtype=dtype)
    if module is not None:
        # For the result, the softmax is always float32 and the matmuls meet any `precision`.
        arithmetic = {"precision": precision, "force_fp32_for_softmax": force_fp32_for_softmax}
        _sow_weights(module, query, key, bias, mask, is_causal, arithmetic)

    batch = batch_shape(query, key, value)
    q, k, v = (merge_batch(x, batch) for x in (query, key, value))
    rate = 0.0 if deterministic else dropout_rate
    out, _ = dense_attention(
        q,
        k,
        v,
        **mask_and_bias(mask, bias, batch),
        **_draw_dropout(dropout_rng, rate, broadcast_dropout, q, k),
        batch=batch,
        mask_is_intervals=mask_is_intervals,
        backend=backend,
        interpret=interpret,
        forward_mode=forward_mode,
        # Flax also takes pairs and algorithms, all of which float32's accuracy meets.
        precision=precision if precision in ("default", jax.lax.Precision.DEFAULT) else None,
        **top_left_window(q, is_causal, None, is_square=q.shape[1] == k.shape[1]),
    )
    return out.reshape(*batch, *out.shape[1:])


def refuse_custom_einsums(*einsums: object) -> None:
    if any(einsum is not None for einsum in einsums):
        raise ValueError(
            "qk_attn_weights_einsum and attn_weights_value_einsum must be None: "
            "both matmuls happen inside the kernels"
        )


def batch_shape(query: jax.Array, key: jax.Array, value: jax.Array) -> tuple[int, ...]:
    """Flax allows any number of batch axes."""
    if any(x.ndim < 3 or x.shape[:-3] != query.shape[:-3] for x in (query, key, value)):
        raise ValueError(
            f"query, key and value have shapes {query.shape}, {key.shape} and {value.shape}; "
            "each must be [batch..., length, heads, head_dim], with the same batch axes"
        )
    return query.shape[:-3]


def merge_batch(x: jax.Array, batch: tuple[int, ...]) -> jax.Array:
    """`[*batch, ...]` with one batch axis."""
    return x.reshape(math.prod(batch), *x.shape[len(batch) :])


def mask_and_bias(mask: Any, bias: Any, batch: tuple[int, ...]) -> dict[str, Any]:
    """Those that are given, with all the axes of `[*batch, heads, queries, keys]`."""
    arrays, batch = {}, batch or (1,)
    for name, x in (("mask", mask), ("bias", bias)):
        if x is None:
            continue
        x = jnp.asarray(x, bool if name == "mask" else None)
        shape = (1,) * (len(batch) + 3 - x.ndim) + x.shape
        fits = all(size in (1, full) for size, full in zip(shape, batch, strict=False))
        if len(shape) > len(batch) + 3 or not fits:
            raise ValueError(
                f"{name} has shape {x.shape}; it must broadcast to "
                f"[batch..., heads, queries, keys] with the batch axes {batch}"
            )
        # Flax adds a bool bias as 0 and 1.
        arrays[name] = (x.astype(float) if name == "bias" and x.dtype == bool else x).reshape(shape)
    return arrays


def _draw_dropout(
    rng: jax.Array | None, rate: float, broadcast: bool, q: jax.Array, k: jax.Array
) -> dict[str, Any]:
    """`dense_attention`'s options to keep the weights that Flax would with this key."""
    if not 0 <= rate < 1:
        raise ValueError(f"dropout_rate is {rate}; it must be at least 0 and less than 1")
    if rate == 0:
        return {}
    if rng is None:
        raise ValueError(f"dropout_rate is {rate}, which needs a random key or deterministic=True")
    shared_axes = (1, 1) if broadcast else (q.shape[0], q.shape[2])
    kept = jax.random.bernoulli(rng, 1 - rate, (*shared_axes, q.shape[1], k.shape[1]))
    return {"kept": kept, "dropout_rate": rate}


def _sow_weights(
    module: linen.Module | nnx.Module,
    query: jax.Array,
    key: jax.Array,
    bias: jax.Array | None,
    mask: jax.Array | None,
    is_causal: bool,
    arithmetic: dict[str, Any],
) -> None:
    """The kernels never hold the weights, so Flax computes them a second time."""
    key = jnp.repeat(key, query.shape[-2] // key.shape[-2], axis=-2)
    if is_causal:
        causal = jnp.tri(query.shape[-3], key.shape[-3], dtype=bool)
        causal = jnp.expand_dims(causal, range((query if mask is None else mask).ndim - 2))
        mask = causal if mask is None else jnp.where(mask, causal, False)
    sow(module, linen.dot_product_attention_weights(query, key, bias, mask, **arithmetic))


def sow(module: linen.Module | nnx.Module, weights: jax.Array) -> None:
    if isinstance(module, linen.Module):
        module.sow("intermediates", "attention_weights", weights)
    else:
        from flax import nnx

        module.sow(nnx.Intermediate, "attention_weights", weights)
