"""The linen layer."""

from __future__ import annotations

import functools
from typing import Any

import jax
from flax import linen
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike

from jax_fa4._core.jax_flags import default_promotion
from jax_fa4.flax import _decode_cache, _function, _layer


class LinenAttention(linen.MultiHeadAttention):
    """`linen.MultiHeadAttention`, called with `jax_fa4.attention`'s keywords instead of a mask.

    It has that layer's attributes and parameters, so checkpoints go both ways, and these as well.

    Attributes:
      num_kv_heads: for GQA; `num_heads` by default.
      kv_kernel_init: replaces `kernel_init` for the key and value kernels, whose heads may be too
        few to shard.
      cache_dtype: of the decode cache; the layer's by default. An fp8 cache gets a scale for each
        token of each head.
    """

    num_kv_heads: int | None = None
    kv_kernel_init: Initializer | None = None
    cache_dtype: DTypeLike | None = None

    @linen.compact
    def __call__(  # type: ignore[override]
        self,
        inputs_q: jax.Array,
        inputs_k: jax.Array | None = None,
        inputs_v: jax.Array | None = None,
        *,
        deterministic: bool | None = None,
        dropout_rng: jax.Array | None = None,
        **options: Any,
    ) -> Any:
        """Projects the inputs, attends, and projects the result, as `Attention` does.

        With `decode`, the first call (usually `init`) makes an empty cache as long as its input.
        """
        _layer.check_attention_fn(self.attention_fn)
        _function.refuse_custom_einsums(
            self.qk_attn_weights_einsum_cls, self.attn_weights_value_einsum_cls
        )
        query, key, value = self._project(*_layer.default_inputs(inputs_q, inputs_k, inputs_v))

        def draw_key() -> jax.Array:
            return self.make_rng("dropout") if dropout_rng is None else dropout_rng

        options = _layer.with_dropout(self, deterministic, draw_key, options)
        out, lse, cache = _layer.attend(
            self,
            query,
            key,
            value,
            cache=self._read_cache(key) if self.decode else None,
            is_self_attention=inputs_k is None or inputs_k is inputs_q,
            deterministic=bool(deterministic),
            **{"causal": self.decode, **options},
        )
        for name, array in (cache or {}).items():
            self.put_variable("cache", name, array)
        out = self._dense(
            "out",
            out,
            out.shape[-2:],
            (self.out_features or inputs_q.shape[-1],),
            self.out_kernel_init or self.kernel_init,
            self.out_bias_init or self.bias_init,
            dot_general=self.out_dot_general,
            dot_general_cls=self.out_dot_general_cls,
        )
        return out if lse is None else (out, lse)

    @linen.nowrap
    def _project(self, *inputs: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        features = self.qkv_features or inputs[0].shape[-1]
        heads, kv_heads = self.num_heads, self.num_kv_heads or self.num_heads
        if features % heads or heads % kv_heads:
            raise ValueError(
                f"num_heads is {heads}; it must divide qkv_features, {features}, "
                f"and be a multiple of num_kv_heads, {kv_heads}"
            )
        kv_init = self.kv_kernel_init or self.kernel_init
        projections = [
            ("query", heads, self.kernel_init),
            ("key", kv_heads, kv_init),
            ("value", kv_heads, kv_init),
        ]
        q, k, v = (
            self._dense(
                name,
                x,
                x.shape[-1:],
                (count, features // heads),
                kernel_init,
                self.bias_init,
                dot_general=self.qkv_dot_general,
                dot_general_cls=self.qkv_dot_general_cls,
            )
            for x, (name, count, kernel_init) in zip(inputs, projections, strict=True)
        )
        if self.normalize_qk:
            norm = functools.partial(
                linen.LayerNorm, use_bias=False, dtype=self.dtype, param_dtype=self.param_dtype
            )
            with default_promotion():  # LayerNorm mixes its input with float32 statistics
                q, k = norm(name="query_ln")(q), norm(name="key_ln")(k)
        return q, k, v

    @linen.nowrap
    def _dense(
        self,
        name: str,
        x: jax.Array,
        in_shape: tuple[int, ...],
        out_shape: tuple[int, ...],
        kernel_init: Initializer,
        bias_init: Initializer,
        **settings: Any,
    ) -> jax.Array:
        return linen.DenseGeneral(
            out_shape,
            axis=tuple(range(-len(in_shape), 0)),
            kernel_init=_unflattened(kernel_init, in_shape + out_shape),
            bias_init=_unflattened(bias_init, out_shape),
            dtype=self.dtype,
            param_dtype=self.param_dtype,
            use_bias=self.use_bias,
            precision=self.precision,
            name=name,
            **settings,
        )(x)

    @linen.nowrap
    def _read_cache(self, key: jax.Array) -> _decode_cache.Cache | None:
        """The cache, or None in the call that makes it."""
        if self.has_variable("cache", "cached_key"):
            names = (name for name in _decode_cache.NAMES if self.has_variable("cache", name))
            return {name: self.get_variable("cache", name) for name in names}
        has_explicit_axes = jax.sharding.get_abstract_mesh().explicit_axes
        sharding = jax.typeof(key).sharding.spec if has_explicit_axes else None
        makers = _decode_cache.initializers(key.shape, self.cache_dtype or key.dtype, sharding)
        for name, make in makers.items():
            self.variable("cache", name, make)
        return None


def _unflattened(initializer: Initializer, shape: tuple[int, ...]) -> Any:
    """`DenseGeneral` makes a flat array, to which an annotation of `shape`'s axes cannot apply."""
    return lambda *args: jax.tree.map(lambda flat: flat.reshape(shape), initializer(*args))
