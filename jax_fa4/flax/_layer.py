"""What the nnx and the linen layer do between their projections."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen

from jax_fa4._api.call import describe_call
from jax_fa4._api.dense_masks import dense_attention, with_one_batch_axis
from jax_fa4._api.options import static_flag, static_float
from jax_fa4._api.probabilities import attention_probabilities
from jax_fa4._core.jax_flags import entry_point
from jax_fa4.flax import _decode_cache, _function
from jax_fa4.flax._decode_cache import Cache

TransformQK = Callable[[jax.Array, jax.Array], tuple[jax.Array, jax.Array]]

_CACHE_OPTIONS = ("page_table", "k_scale", "v_scale")
_NOT_IN_DECODE = ("cu_seqlens_q", "cu_seqlens_k", "segment_ids", "seqused_k")


class Attended(NamedTuple):
    out: jax.Array
    lse: jax.Array | None  # where the caller asked for it
    cache: Cache | None


def check_attention_fn(attention_fn: Callable[..., Any]) -> None:
    # Only a caller who has imported nnx can hold its function.
    modules = _function, linen, sys.modules.get("flax.nnx", linen)
    if all(attention_fn is not module.dot_product_attention for module in modules):
        raise ValueError(
            f"attention_fn is {attention_fn!r}, but this layer always runs jax_fa4.attention: "
            "pass its options, and transform_qk for a rotary embedding, to the call"
        )


def default_inputs(inputs_q: jax.Array, inputs_k: Any, inputs_v: Any) -> tuple[jax.Array, ...]:
    if inputs_k is None and inputs_v is not None:
        raise ValueError("inputs_v needs inputs_k; to use one array for both, pass it as inputs_k")
    inputs_k = inputs_q if inputs_k is None else inputs_k
    return inputs_q, inputs_k, inputs_k if inputs_v is None else inputs_v


def with_dropout(
    layer: Any, deterministic: bool | None, draw_key: Callable[[], jax.Array], options: Any
) -> dict[str, Any]:
    """`options`, with the layer's rate and a key from its stream, unless they have their own.

    As in Flax, the call's `deterministic` or else the layer's turns dropout off.
    """
    options = dict(options)
    rate, key = options.pop("dropout_rate", layer.dropout_rate), options.pop("dropout_key", None)
    if deterministic is None:
        deterministic = layer.deterministic
    if deterministic or static_float("dropout_rate", rate) == 0:
        return options
    if deterministic is None and key is None:
        raise ValueError("dropout_rate is set, so the layer or the call needs `deterministic`")
    return options | {"dropout_rate": rate, "dropout_key": draw_key() if key is None else key}


def attend(
    layer: Any,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    *,
    transform_qk: TransformQK | None = None,
    **options: Any,
) -> Attended:
    """Attention over projections `[batch..., length, heads, head_dim]`, and the cache if any."""
    if transform_qk is not None:  # the caller's code, so it runs under the caller's JAX flags
        query, key = transform_qk(query, key)
    return _attend(layer, query, key, value, **options)


@entry_point
def _attend(
    layer: Any,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    *,
    cache: Cache | None,
    is_self_attention: bool,
    mask: Any = None,
    bias: Any = None,
    mask_is_intervals: bool = False,
    return_lse: bool = False,
    sow_weights: bool = False,
    **options: Any,
) -> Attended:
    _refuse(options, _CACHE_OPTIONS, "a layer, which makes its own keys and values")
    if is_self_attention and cache is None:
        options = _with_self_attention_defaults(options)
    # A rotation in float32, or a float32 input beside a 16-bit one, would leave the dtypes mixed.
    query, key, value = (x.astype(jnp.result_type(value)) for x in (query, key, value))

    batch = _function.batch_shape(query, key, value)
    q, k, v = query, key, value
    if options.get("cu_seqlens_q") is None:
        q, k, v = (_function.merge_batch(x, batch) for x in (q, k, v))
        options = _with_merged_indices(options, batch)
    if cache is not None:
        _refuse(options, ("context_axis",), "decode, which appends to whole sequences")
        _refuse(options, _NOT_IN_DECODE, "decode: give uneven prompts' lengths as seqused_q")
        _decode_cache.check(cache, key)
        cache, fits = _append(cache, batch, q, k, v, options.get("seqused_q"))
        k, v = cache["cached_key"], cache["cached_value"]
        options = {"causal": True, **options, **_cache_options(cache)}

    options |= _function.mask_and_bias(mask, bias, batch)
    out, lse = dense_attention(
        q,
        k,
        v,
        batch=batch,
        shares_dropout=layer.broadcast_dropout,
        mask_is_intervals=mask_is_intervals,
        return_lse=return_lse,
        **options,
    )
    if static_flag("sow_weights", sow_weights):
        weights = attention_probabilities(q, k, v, **with_one_batch_axis(options, batch))
        keeps_float32 = getattr(layer, "force_fp32_for_softmax", False)  # nnx's layer has none
        weights = weights.astype(jnp.float32 if keeps_float32 else q.dtype)
        _function.sow(layer, weights.reshape(*batch, *weights.shape[1:]))
    if cache is not None:
        # A traced program cannot raise, and a sequence that lost tokens must not look right.
        out = jnp.where(fits[:, None, None, None], out, jnp.nan)
        cache = {name: x.reshape(*batch, *x.shape[1:]) for name, x in cache.items()}
    rows = query.shape[:-1]
    lse = None if lse is None else lse.reshape(rows)
    return Attended(out.reshape(*rows, out.shape[-1]), lse, cache)


def _refuse(options: dict[str, Any], names: tuple[str, ...], what: str) -> None:
    for name in names:
        if options.get(name) is not None:
            raise ValueError(f"{name} cannot go with {what}")


def _with_self_attention_defaults(options: dict[str, Any]) -> dict[str, Any]:
    """Gives the keys the queries' lengths. Longer keys would move the causal diagonal ahead."""
    missing = (name for name in ("cu_seqlens", "seqused") if options.get(f"{name}_k") is None)
    return options | {f"{name}_k": options.get(f"{name}_q") for name in missing}


def _with_merged_indices(options: dict[str, Any], batch: tuple[int, ...]) -> dict[str, Any]:
    if len(batch) == 1:
        return options

    def merge(name: str, value: Any) -> Any:
        if value is None:
            return None
        if (x := jnp.asarray(value)).shape[: len(batch)] != batch:
            raise ValueError(f"{name} has shape {x.shape}; it must start with the batch, {batch}")
        return _function.merge_batch(x, batch)

    merged = {name: merge(name, options.get(name)) for name in ("seqused_q", "seqused_k")}
    if options.get("seqused_k") is options.get("seqused_q"):  # a sharded window looks for that
        merged["seqused_k"] = merged["seqused_q"]
    for name in ("key_ranges", "positions", "segment_ids"):
        value: Any = options.get(name)
        is_pair = isinstance(value, tuple | list) and len(value) == 2
        if is_pair and name == "segment_ids":  # or it is one array, of two rows or ids
            is_pair = isinstance(value, tuple) and jnp.asarray(value[0]).ndim > len(batch)
        merged[name] = tuple(merge(name, x) for x in value) if is_pair else merge(name, value)
    return options | merged


def _append(
    cache: Cache, batch: tuple[int, ...], q: jax.Array, k: jax.Array, v: jax.Array, seqused_q: Any
) -> tuple[Cache, jax.Array]:
    """The cache, with one batch axis and the new tokens, and the sequences where those fitted."""
    if q.shape[1] != k.shape[1]:
        raise ValueError(
            f"decode needs a key for each query, but has {k.shape[1]} for {q.shape[1]}"
        )
    # `attention` has no float64, but its checks of the lengths apply.
    checked = (x.astype(jnp.float32) if x.dtype == jnp.float64 else x for x in (q, k, v))
    counts = describe_call(*checked, seqused_q=seqused_q)[1].get("seqused_q", q.shape[1])
    counts = jnp.broadcast_to(jnp.clip(jnp.asarray(counts, jnp.int32), 0, q.shape[1]), len(q))
    cache = cache | {"cache_index": jnp.broadcast_to(cache["cache_index"], batch)}
    cache = {name: _function.merge_batch(x, batch) for name, x in cache.items()}
    return _decode_cache.append(cache, k, v, counts)


def _cache_options(cache: Cache) -> dict[str, Any]:
    return {
        "seqused_k": cache["cache_index"],
        "queries_are_last": True,
        "k_scale": cache.get("cached_key_scale"),
        "v_scale": cache.get("cached_value_scale"),
    }
