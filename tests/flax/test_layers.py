"""`Attention` and `LinenAttention`, against Flax's layers on the same weights."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

from jax_fa4.flax import Attention, LinenAttention, dot_product_attention
from tests.flax.helpers import assert_close, normal, output_and_gradients, random_like, slow

X = normal(2, 10, 32)
IDS = np.array([[0] * 4 + [1] * 6, [0] * 9 + [1]])
PACKED = np.tri(10, dtype=bool) & (IDS[:, None, :, None] == IDS[:, None, None, :])
KEY = np.array([1, 2], np.uint32)
E4M3 = jnp.float8_e4m3fn


def linen_weights(layer, *inputs):
    return random_like(jax.eval_shape(layer.init, KEY, *inputs)["params"])


def nnx_layer(kind=Attention, **settings):
    """The same weights for every `kind`."""
    settings = {"num_kv_heads": 1, "keep_rngs": False, **settings}
    graph, shapes = nnx.split(nnx.eval_shape(lambda: kind(2, 32, rngs=nnx.Rngs(0), **settings)))
    return nnx.merge(graph, jax.tree.map(jnp.asarray, random_like(shapes)))


def test_linen_equals_flax():
    def run(layer, **call):
        def apply(weights, x):
            return layer.apply({"params": weights}, x, **call)

        return output_and_gradients(apply)(linen_weights(layer, X), X)

    settings = {"num_heads": 2, "qkv_features": 16, "out_features": 8, "normalize_qk": True}
    got = run(LinenAttention(**settings), causal=True, segment_ids=IDS)
    wanted = run(linen.MultiHeadAttention(**settings), mask=PACKED)
    assert jax.tree.structure(got) == jax.tree.structure(wanted)
    assert_close(got, wanted)


@pytest.mark.smoke
def test_nnx_equals_flax_in_cross_attention_with_two_batch_axes():
    def run(kind, **call):
        layer = nnx_layer(kind, in_kv_features=12, normalize_qk=True, decode=False)
        graph, weights = nnx.split(layer)
        apply = output_and_gradients(lambda w, *inputs: nnx.merge(graph, w)(*inputs, **call))
        return apply(weights, X[None], normal(1, 2, 7, 12))

    lengths = np.array([[7, 3]])
    got = run(Attention, seqused_k=lengths)
    wanted = run(nnx.MultiHeadAttention, mask=np.arange(7) < lengths[..., None, None, None])
    assert jax.tree.structure(got) == jax.tree.structure(wanted)
    assert_close(got, wanted)


def test_every_way_to_describe_documents_agrees():
    @nnx.jit
    def run(layer):
        call = functools.partial(layer, softcap=2.0, sinks=np.array([0.5, -1]), return_lse=True)
        packed = call(X.reshape(20, 32), causal=True, cu_seqlens_q=[0, 4, 10, 19, 20])
        by_head = np.repeat(PACKED | ~np.tri(10, dtype=bool), 2, axis=1)
        return (
            call(X, causal=True, segment_ids=IDS),
            [x.reshape(2, 10, -1) for x in packed],
            call(X, mask=by_head, key_ranges=(None, np.tile(np.arange(1, 11), (2, 1)))),
            call(X, causal=True, segment_ids=IDS, bias=np.zeros(10)),
        )

    wanted, *others = run(nnx_layer())
    for got in others:
        assert_close(got, wanted)


def test_dropout_keeps_packed_sequences_apart():
    layer, x = nnx_layer(dropout_rate=1e-9), X.reshape(20, 32)
    call = functools.partial(layer, causal=True, cu_seqlens_q=[2, 6, 18], seqused_q=[4, 9])
    wanted = call(x, deterministic=True)
    assert_close(call(x, deterministic=False, rngs=nnx.Rngs(0)), wanted)


def decode_in_two_steps(step, lengths):
    """Prefills uneven prompts, adds a token to each, and returns those rows with their results."""
    prompt, new = np.nonzero(np.arange(10) < lengths[:, None]), (np.arange(2), lengths)
    prefill = step(np.where(np.arange(10)[:, None] < lengths[:, None, None], X, np.nan), lengths)
    return (prompt, prefill[prompt]), (new, step(X[new][:, None], None)[:, 0])


@pytest.mark.parametrize(
    ("api", "dtype", "tolerance"),
    [
        ("nnx", jnp.bfloat16, 0.02),
        ("linen", E4M3, 0.1),
        slow("nnx", E4M3, 0.1),
        slow("linen", jnp.bfloat16, 0.02),
    ],
)
def test_decode_after_prefill_equals_one_causal_call(api, dtype, tolerance):
    if api == "nnx":
        layer = nnx_layer(dtype=jnp.bfloat16)
        wanted = nnx.jit(lambda layer: layer(X, causal=True))(layer)
        layer.init_cache(X.shape, dtype)
        step = functools.partial(nnx.jit(lambda m, x, n: m(x, decode=True, seqused_q=n)), layer)
    else:
        layer = LinenAttention(2, jnp.bfloat16, num_kv_heads=1, cache_dtype=dtype)
        variables = {"params": linen_weights(layer, X)}
        wanted = jax.jit(functools.partial(layer.apply, causal=True))(variables, X)
        apply = jax.jit(functools.partial(layer.clone(decode=True).apply, mutable="cache"))
        variables |= apply(variables, X)[1]
        assert variables["cache"]["cached_key"].dtype == dtype

        def step(x, lengths):
            out, cache = apply(variables, x, seqused_q=lengths)
            variables.update(cache)
            return out

    for rows, got in decode_in_two_steps(step, np.array([9, 2])):
        assert_close(got, wanted[rows], tolerance)


def test_transform_qk_runs_before_the_cache():
    layer = nnx.view(nnx_layer(), decode=True, batch_size=2, max_length=10)
    nnx.jit(lambda layer: layer(X, transform_qk=lambda q, k: (q, 2 * k)))(layer)
    assert_close(layer.cached_key[...], 2 * layer.key(X))


def test_a_full_cache_keeps_what_it_has():
    layer, step = nnx_layer(decode=True), nnx.jit(lambda m, x, n: m(x, seqused_q=n))
    layer.init_cache(X.shape)
    step(layer, X, np.array([9, 2]))
    keys = np.array(layer.cached_key[0])
    with pytest.raises(ValueError, match="sequence 0 holds 9 of 10 tokens"):
        layer(X[:, :2])
    out = step(layer, X, np.array([2, 2]))
    np.testing.assert_array_equal(np.isnan(out).any((1, 2)), [True, False])
    np.testing.assert_array_equal(layer.cache_index[...], [9, 4])
    np.testing.assert_array_equal(layer.cached_key[0], keys)


def test_decode_goes_on_from_the_cache_of_flaxs_layer():
    theirs = linen.MultiHeadAttention(2, decode=True)
    weights = {"params": linen_weights(theirs, X)}
    cache = {"cached_key": normal(2, 10, 2, 16), "cached_value": normal(2, 10, 2, 16, seed=1)}
    variables = weights | {"cache": cache | {"cache_index": np.int32(6)}}
    got, wanted = (
        jax.jit(functools.partial(layer.apply, mutable="cache"))(variables, X[:, :1])[0]
        for layer in (LinenAttention(2, decode=True), theirs)
    )
    assert_close(got, wanted)


def with_cache(shape=X.shape, dtype=None):
    layer = nnx_layer(decode=True)
    layer.init_cache(shape, dtype)
    return layer


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nnx_layer(attention_fn=print), ValueError, "attention_fn"),
        (lambda: nnx_layer()(X, casual=True), TypeError, "casual"),
        (lambda: nnx_layer()(X, k_scale=1.0), ValueError, "k_scale"),
        (lambda: nnx_layer()(X, inputs_v=X), ValueError, "inputs_k"),
        (lambda: nnx_layer()(X[0], cu_seqlens_q=[0, 9], mask=PACKED[0]), ValueError, "packed"),
        (lambda: nnx_layer(dropout_rate=0.1)(X), ValueError, "deterministic"),
        (lambda: nnx_layer(decode=True)(X), ValueError, "init_cache"),
        (lambda: with_cache()(X, segment_ids=IDS), ValueError, "segment_ids cannot go with decode"),
        (lambda: with_cache()(X, seqused_q=[11, 0]), ValueError, "seqused_q"),
        (lambda: with_cache((3, 10, 32))(X), ValueError, "the cache has shape"),
        (lambda: with_cache(dtype=E4M3)(X), TypeError, "computes in float32"),
        (lambda: LinenAttention(4, num_kv_heads=3).init(KEY, X), ValueError, "num_kv_heads"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(call)


def sown_weights(layer, weights, x, **call):
    _, sown = layer.apply({"params": weights}, x, sow_weights=True, mutable="intermediates", **call)
    return sown["intermediates"]["attention_weights"][0]


def test_sown_weights_are_flaxs_and_follow_the_keywords():
    ours, theirs = LinenAttention(2), linen.MultiHeadAttention(2)
    weights = linen_weights(ours, X)

    def run(layer, x, **call):
        return output_and_gradients(lambda w: sown_weights(layer, w, x, **call))(weights)

    wanted = run(theirs, X, mask=PACKED)
    assert_close(run(ours, X, causal=True, segment_ids=IDS), wanted)
    packed, _ = run(ours, X[0], causal=True, cu_seqlens_q=[0, 4, 10], seqused_q=[4, 5])
    assert_close(packed[:, :9], wanted[0][0, :, :9])
    assert not packed[:, 9].any()


@pytest.mark.parametrize(("force", "dtype"), [(True, jnp.float32), (False, jnp.bfloat16)])
@pytest.mark.parametrize("kind", [LinenAttention, linen.MultiHeadAttention])
def test_the_dtype_of_sown_weights(kind, force, dtype):
    settings = {"force_fp32_for_softmax": force, "attention_fn": dot_product_attention}
    layer = kind(2, dtype=jnp.bfloat16, **settings)
    sown = jax.eval_shape(functools.partial(sown_weights, layer), linen_weights(layer, X), X)
    assert sown.dtype == dtype


def test_nnx_sows_weights_over_the_cache_only_when_asked():
    def sown(kind, **call):
        layer = nnx_layer(kind, decode=True, num_kv_heads=2)
        layer.init_cache(X.shape, np.float32)
        layer(X[:, :1])
        return nnx.capture(layer, nnx.Intermediate)(X[:, 1:2], **call)[1]

    got, wanted = sown(Attention, sow_weights=True), sown(nnx.MultiHeadAttention, sow_weights=True)
    assert_close(got["attention_weights"], wanted["attention_weights"])
    assert not sown(Attention)


@pytest.mark.broadcasts
def test_decode_in_float64():
    with jax.enable_x64():
        x, layer = normal(2, 3, 32, dtype=np.float64), nnx_layer()
        wanted = nnx_layer(nnx.MultiHeadAttention, decode=False)(x, mask=np.tri(3)[None, None])
        layer.init_cache(x.shape, np.float64)
        got = np.concatenate([layer(part, decode=True) for part in (x[:, :2], x[:, 2:])], axis=1)
    assert got.dtype == np.float64
    np.testing.assert_allclose(got, wanted, atol=1e-5)  # Flax's softmax is float32 here
    np.testing.assert_allclose(got[:, 0], np.asarray(wanted)[:, 0], atol=1e-12)
