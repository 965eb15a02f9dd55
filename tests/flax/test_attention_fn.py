"""Flax's own layers give their usual results with our function as `attention_fn`."""

import jax
import numpy as np
import pytest
from flax import linen, nnx

from jax_fa4.flax import dot_product_attention
from tests.flax.helpers import assert_close, normal, output_and_gradients, random_like, slow

X = normal(2, 10, 16)
IDS = np.array([[0] * 4 + [1] * 6, [0] * 9 + [1]])
CAUSAL = np.tri(10, dtype=np.float32)[None, None]
PACKED = CAUSAL * (IDS[:, None, :, None] == IDS[:, None, None, :])
GAPS = (normal(2, 4, 10, 10) > 0) | np.eye(10, dtype=bool)
KEY = np.array([1, 2], np.uint32)


def linen_layer(attention_fn, x, settings, **call):
    layer = linen.MultiHeadAttention(4, attention_fn=attention_fn, **settings)
    weights = random_like(jax.eval_shape(lambda: layer.init(KEY, x, deterministic=True)))
    return lambda w, x: layer.apply(w, x, rngs={"dropout": KEY}, **call), weights


def nnx_layer(attention_fn, x, settings, **call):
    def build():
        options = {"num_kv_heads": 2, "decode": False, "keep_rngs": False, **settings}
        return nnx.MultiHeadAttention(4, 16, attention_fn=attention_fn, rngs=nnx.Rngs(0), **options)

    graph, shapes = nnx.split(nnx.eval_shape(build))
    return lambda w, x: nnx.merge(graph, w)(x, rngs=nnx.Rngs(1), **call), random_like(shapes)


LINEN, NNX = (linen_layer, linen.dot_product_attention), (nnx_layer, nnx.dot_product_attention)
DROPOUT = {"dropout_rate": 0.4}
CASES = {
    "linen, packed": (LINEN, X, {}, {"mask": PACKED}),
    "linen, gaps": (LINEN, X, {"force_fp32_for_softmax": True}, {"mask": GAPS}),
    "linen, dropout": (LINEN, X, DROPOUT, {"mask": CAUSAL, "deterministic": False}),
    "linen, two batch axes": (LINEN, normal(2, 3, 10, 16), {}, {"mask": PACKED[:, None]}),
    "nnx, padded keys": (NNX, X, {}, {"mask": IDS[:, None, None] == 0, "is_causal": True}),
    "nnx, dropout by head": (
        NNX,
        X,
        DROPOUT | {"broadcast_dropout": False},
        {"deterministic": False},
    ),
    "nnx, no batch axis, no dropout": (NNX, X[0], DROPOUT, {"deterministic": True}),
}
QUICK = ("linen, packed", "linen, dropout", "nnx, padded keys")


@pytest.mark.parametrize("case", [name if name in QUICK else slow(name) for name in CASES])
def test_outputs_and_gradients(case):
    (make, usual), x, settings, call = CASES[case]
    layers = (make(function, x, settings, **call) for function in (dot_product_attention, usual))
    assert_close(*(output_and_gradients(apply)(weights, x) for apply, weights in layers))


def test_linen_decode():
    def decode(attention_fn):
        layer = linen.MultiHeadAttention(4, decode=True, attention_fn=attention_fn)
        shapes = jax.eval_shape(layer.init, KEY, X)
        weights = {"params": random_like(shapes["params"])}

        def step(cache, x):
            return layer.apply(weights | cache, x[:, None], mutable="cache")[::-1]

        cache = {"cache": jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes["cache"])}
        return jax.lax.scan(step, cache, X.swapaxes(0, 1))

    assert_close(decode(dot_product_attention), decode(linen.dot_product_attention))


def test_nnx_decode():
    def decode(attention_fn):
        layer = nnx.MultiHeadAttention(4, 16, attention_fn=attention_fn, rngs=nnx.Rngs(0))
        layer.init_cache(X.shape)
        step = nnx.jit(lambda layer, x: layer(x, decode=True))
        return [step(layer, X[:, t : t + 1]) for t in range(10)]

    assert_close(decode(dot_product_attention), decode(nnx.dot_product_attention))


@pytest.mark.filterwarnings("ignore:Using .Module.sow:DeprecationWarning")
@pytest.mark.broadcasts  # Flax's own function, with this bias
def test_bias_and_sown_weights():
    q, bias, ours, theirs = normal(2, 10, 4, 8), normal(4, 10, 10), nnx.Module(), nnx.Module()
    got = dot_product_attention(q, q, q, bias, CAUSAL, module=ours)
    assert_close(got, nnx.dot_product_attention(q, q, q, bias, CAUSAL, module=theirs))
    assert_close(ours.attention_weights, theirs.attention_weights)

    def sown(attention_fn):
        call = {"mask": CAUSAL, "sow_weights": True, "mutable": "intermediates"}
        apply, weights = linen_layer(attention_fn, X, {}, **call)
        return jax.jit(apply)(weights, X)[1]["intermediates"]["attention_weights"]

    assert_close(sown(dot_product_attention), sown(linen.dot_product_attention))


def test_what_cannot_be_honoured_is_refused():
    einsums = dict.fromkeys(
        ["qk_attn_weights_einsum_cls", "attn_weights_value_einsum_cls"], lambda: np.einsum
    )
    with pytest.raises(ValueError, match="qk_attn_weights_einsum"):
        linen_layer(dot_product_attention, X, einsums)
    with pytest.raises(ValueError, match="random key"):
        dot_product_attention(X, X, X, dropout_rate=0.1)


def test_einsum_dot_general_is_jaxs_own_or_refused():
    x = normal(2, 5, 2, 8)
    got = dot_product_attention(x, x, x, einsum_dot_general=jax.lax.dot_general)
    assert_close(got, linen.dot_product_attention(x, x, x))
    with pytest.raises(ValueError, match="einsum_dot_general must be None or"):
        dot_product_attention(x, x, x, einsum_dot_general=lambda *args, **kwargs: 0)
