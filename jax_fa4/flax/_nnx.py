"""The nnx layer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import jax
from flax import nnx
from jax.typing import DTypeLike

from jax_fa4._core.jax_flags import default_promotion
from jax_fa4.flax import _decode_cache, _layer


class Attention(nnx.MultiHeadAttention):
    """`nnx.MultiHeadAttention`, called with `jax_fa4.attention`'s keywords instead of a mask.

    It has that layer's constructor arguments and parameters, so checkpoints go both ways, and one
    more argument: `kv_kernel_metadata` replaces `kernel_metadata` for the key and value kernels,
    whose heads may be too few to shard. `decode` may be left out, and is then False.
    """

    def __init__(
        self, *args: Any, kv_kernel_metadata: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        metadata = kwargs.get("kernel_metadata", {})
        if kv_kernel_metadata is not None:
            kwargs["kernel_metadata"] = kv_kernel_metadata
            kwargs["out_kernel_metadata"] = kwargs.get("out_kernel_metadata") or metadata
        super().__init__(*args, **kwargs)
        if kv_kernel_metadata is not None:
            self.query.kernel = nnx.Param(self.query.kernel[...], **metadata)
        _layer.check_attention_fn(self.attention_fn)
        self.cached_key_scale = nnx.data(None)
        self.cached_value_scale = nnx.data(None)

    def __call__(  # type: ignore[override]
        self,
        inputs_q: jax.Array,
        inputs_k: jax.Array | None = None,
        inputs_v: jax.Array | None = None,
        *,
        decode: bool | None = None,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | nnx.RngStream | None = None,
        qkv_sharding: Any = None,
        out_sharding: Any = None,
        **options: Any,
    ) -> Any:
        """Projects the inputs, attends, and projects the result.

        Args:
          inputs_q: `[batch..., length, features]`, or `[tokens, features]` with `cu_seqlens_q`.
          inputs_k: the same for keys; `inputs_q` by default, and then `cu_seqlens_k` and
            `seqused_k` default to those of the queries.
          inputs_v: the same for values; `inputs_k` by default.
          decode: appends the inputs to the cache and attends to all of it, causally by default.
            They may have any length, and `seqused_q` gives the real tokens of uneven prompts.
          deterministic: True turns dropout off, and makes gradients repeat bit for bit.
          rngs: for dropout.
          qkv_sharding: of the projections, on a mesh with Explicit axes.
          out_sharding: of the result, likewise.
          **options: the keywords of `jax_fa4.attention`, of which `mask` and `bias` broadcast to
            `[batch..., heads, queries, keys]`, and `dropout_rate` and `dropout_key` replace the
            layer's; `sow_weights` as in Flax; and `transform_qk`, a function from `(query, key)` to
            `(query, key)` that runs before the cache, such as a rotary embedding.

        Returns:
          `[batch..., length, out_features]`, and with `return_lse` also `lse`.
        """
        inputs = _layer.default_inputs(inputs_q, inputs_k, inputs_v)
        query, key, value = (
            project(x, out_sharding=qkv_sharding)
            for project, x in zip((self.query, self.key, self.value), inputs, strict=True)
        )
        if self.query_ln is not None and self.key_ln is not None:
            with default_promotion():  # LayerNorm mixes its input with float32 statistics
                query, key = self.query_ln(query), self.key_ln(key)

        decode = self.decode if decode is None else decode
        options = _layer.with_dropout(self, deterministic, lambda: self._dropout_rng(rngs), options)
        out, lse, cache = _layer.attend(
            self,
            query,
            key,
            value,
            cache=self._read_cache() if decode else None,
            is_self_attention=inputs_k is None or inputs_k is inputs_q,
            deterministic=bool(deterministic),
            **options,
        )
        for name, array in (cache or {}).items():
            getattr(self, name).set_value(array)
        out = self.out(out, out_sharding=out_sharding)
        return out if lse is None else (out, lse)

    def init_cache(
        self,
        input_shape: Sequence[int],
        dtype: DTypeLike | None = None,
        *,
        sharding: jax.sharding.PartitionSpec | None = None,
    ) -> None:
        """Makes an empty decode cache.

        Args:
          input_shape: `[batch..., max_length, features]`.
          dtype: the layer's by default. An fp8 cache gets a scale for each token of each head.
          sharding: of `[batch..., max_length, num_kv_heads, head_dim]`, on the current mesh.
        """
        shape = (*input_shape[:-1], self.num_kv_heads, self.head_dim)
        makers = _decode_cache.initializers(
            shape, dtype or self.dtype or self.param_dtype, sharding
        )
        for name in _decode_cache.NAMES:
            setattr(self, name, nnx.Cache(makers[name]()) if name in makers else nnx.data(None))

    def set_view(
        self,
        deterministic: bool | None = None,
        decode: bool | None = None,
        batch_size: int | Sequence[int] | None = None,
        max_length: int | None = None,
    ) -> None:
        """For `nnx.view`.

        Args:
          deterministic: True turns dropout off.
          decode: whether calls use the cache.
          batch_size: with `max_length`, makes an empty cache.
          max_length: the tokens that it holds for each sequence.
        """
        super().set_view(deterministic, decode)
        if batch_size is not None and max_length is not None:
            batch = (batch_size,) if isinstance(batch_size, int) else batch_size
            self.init_cache((*batch, max_length, self.in_features))

    def _read_cache(self) -> _decode_cache.Cache:
        if self.cached_key is None:
            raise ValueError("decode needs a cache: call init_cache first")
        variables = {name: getattr(self, name) for name in _decode_cache.NAMES}
        return {name: x.get_value() for name, x in variables.items() if x is not None}

    def _dropout_rng(self, rngs: nnx.Rngs | nnx.RngStream | None) -> jax.Array:
        stream = rngs.dropout if isinstance(rngs, nnx.Rngs) else rngs or self.rngs
        if stream is None:
            raise ValueError("dropout needs rngs in the call, since the layer has keep_rngs=False")
        return stream()


Attention.__module__ = "jax_fa4.flax"  # the name that pickled models record
