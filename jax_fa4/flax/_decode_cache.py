"""The layers' decode cache. Its variables are stored in checkpoints, so their names never change.

    cached_key, cached_value              [batch..., max_length, Hk, D]
    cache_index                           int32 [batch...]: the tokens that each sequence holds
    cached_key_scale, cached_value_scale  float32 [batch..., max_length, Hk], for fp8 only

Flax's own layers have the first three, with one `cache_index` for all sequences. That is read too.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jax_fa4._core.operands import FP8_DTYPES
from jax_fa4._kv_cache.quantize import quantize_kv
from jax_fa4._kv_cache.write_rows import write_rows
from jax_fa4._sharding.mesh_types import reshard, sharded_like

Cache = dict[str, jax.Array]

NAMES = ("cached_key", "cached_value", "cache_index", "cached_key_scale", "cached_value_scale")


def initializers(
    key_shape: tuple[int, ...], dtype: DTypeLike, sharding: PartitionSpec | None
) -> dict[str, Callable[[], Any]]:
    """A function for each variable of an empty cache. `sharding` is that of the keys."""
    kinds = dict.fromkeys(("cached_key", "cached_value"), (key_shape, dtype))
    if jnp.dtype(dtype) in FP8_DTYPES:
        kinds |= {f"{name}_scale": (key_shape[:-1], jnp.float32) for name in kinds}
    kinds["cache_index"] = (key_shape[:-3], jnp.int32)
    return {name: functools.partial(_zeros, *kind, sharding) for name, kind in kinds.items()}


def _zeros(shape: tuple[int, ...], dtype: DTypeLike, sharding: PartitionSpec | None) -> jax.Array:
    if sharding is None:
        return jnp.zeros(shape, dtype)
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:
        raise ValueError(f"a cache sharded as {sharding} needs a current mesh: use jax.set_mesh")
    spec = PartitionSpec(*tuple(sharding)[: len(shape)])
    zeros = jax.jit(lambda: jnp.zeros(shape, dtype), out_shardings=spec)()
    return reshard(zeros, NamedSharding(mesh, spec))  # when traced, only this reaches the type


def check(cache: Cache, key: jax.Array) -> None:
    """Raises unless `cache` can take the projection `key`."""
    stored = cache["cached_key"]
    if (*stored.shape[:-3], *stored.shape[-2:]) != (*key.shape[:-3], *key.shape[-2:]):
        raise ValueError(
            f"the cache has shape {stored.shape} and the new keys {key.shape}; "
            "they must agree but for the length"
        )
    is_fp8 = stored.dtype in FP8_DTYPES
    if not (key.dtype.itemsize == 2 if is_fp8 else stored.dtype == key.dtype):
        raise TypeError(
            f"the cache has dtype {stored.dtype}, but the layer computes in {key.dtype}: give both "
            "the same dtype, or an fp8 cache a layer with dtype bfloat16 or float16"
        )
    if is_fp8 and not cache.keys() >= set(NAMES):
        raise ValueError("an fp8 cache needs cached_key_scale and cached_value_scale")


def append(cache: Cache, k: jax.Array, v: jax.Array, counts: jax.Array) -> tuple[Cache, jax.Array]:
    """Adds `counts` tokens of `[B, S, Hk, D]` to each sequence where all fit, and says where."""
    held, capacity = cache["cache_index"], cache["cached_key"].shape[1]
    fits = held + counts <= capacity
    if not isinstance(fits, jax.core.Tracer) and not fits.all():
        full = int(jnp.argmin(fits))
        raise ValueError(
            f"the cache is full: sequence {full} holds {held[full]} of {capacity} tokens "
            f"and cannot take {counts[full]} more"
        )
    counts = jnp.where(fits, counts, 0)
    new = {"cached_key": k, "cached_value": v}
    if cache["cached_key"].dtype in FP8_DTYPES:
        for name, x in tuple(new.items()):
            new[name], new[f"{name}_scale"] = quantize_kv(x, cache[name].dtype, per="token")
    written = {n: sharded_like(cache[n], _write)(cache[n], x, held, counts) for n, x in new.items()}
    return written | {"cache_index": held + counts}, fits


def _write(stored: jax.Array, new: jax.Array, start: jax.Array, count: jax.Array) -> jax.Array:
    steps = jnp.arange(new.shape[1])[None]
    places = jnp.where(steps < count[:, None], start[:, None] + steps, stored.shape[1])
    return write_rows(stored, new, places)
