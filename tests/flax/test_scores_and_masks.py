"""Score functions, mask functions and dropout, through the layers and their cache."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import jax_fa4
from jax_fa4.flax import Attention, LinenAttention, dot_product_attention
from tests.flax.helpers import assert_close, normal, output_and_gradients, random_like

pytestmark = pytest.mark.broadcasts  # Flax's own layers, with a bias
sweep = pytest.mark.sweep

X = normal(2, 10, 16)
KEY = np.array([1, 2], np.uint32)
ROWS = np.arange(10)
WEIGHTS = random_like(jax.eval_shape(linen.MultiHeadAttention(2).init, KEY, X))


def sink_and_window(b, h, q, k):
    return (k <= q) & ((k == 0) | (q - k < 3))


def flax_layer(weights, x, bias=None, kept=None, **call):
    """Flax's own, with a bias and with the factors of a given dropout."""

    def attention_fn(query, key, value, mask=None, module=None):
        p = linen.dot_product_attention_weights(query, key, bias, mask, module=module)
        return jnp.einsum("...hqk,...khd->...qhd", p if kept is None else p * kept, value)

    return linen.MultiHeadAttention(2, attention_fn=attention_fn).apply(weights, x, **call)


def test_functions_and_their_sown_weights_over_two_batch_axes():
    """The bias is shared along one batch axis, and `b` counts through both."""
    call = {"sow_weights": True, "mutable": "intermediates"}

    def joined(out, sown):
        return jnp.append(out, sown["intermediates"]["attention_weights"][0])

    def ours(x, bias, table):
        def score_mod(s, b, h, q, k):
            return s + table[b, q - k]

        mods = {"score_mod": score_mod, "mask_mod": sink_and_window}
        return joined(*LinenAttention(2).apply(WEIGHTS, x, bias=bias, **mods, **call))

    def theirs(x, bias, table):
        bias += table[:, ROWS[:, None] - ROWS].reshape(2, 3, 1, 10, 10)
        mask = sink_and_window(0, 0, ROWS[:, None], ROWS)
        return joined(*flax_layer(WEIGHTS, x, bias, mask=mask, **call))

    arguments = normal(2, 3, 10, 16), normal(2, 1, 2, 10, 10), normal(6, 10, seed=1)
    assert_close(*(output_and_gradients(f)(*arguments) for f in (ours, theirs)))


@sweep
@pytest.mark.parametrize("batch", [(), (1, 2)])
def test_pairs_of_arrays_start_with_the_batch_axes(batch):
    x, order = normal(*batch, 10, 16), np.random.default_rng(0).permutation(10)
    ids, positions = (np.broadcast_to(a, (*batch, 10)) for a in (ROWS // 4, ROWS))
    apply = functools.partial(LinenAttention(2).apply, WEIGHTS, causal=True)
    pairs = {"segment_ids": (ids[..., order],) * 2, "positions": (positions[..., order],) * 2}
    assert_close(apply(x[..., order, :], **pairs), apply(x, segment_ids=ids)[..., order, :])


@pytest.mark.parametrize("broadcast", [True, False])
def test_dropout_is_that_of_dropout_mask(broadcast):
    layer = LinenAttention(2, dropout_rate=0.25, broadcast_dropout=broadcast, deterministic=False)
    kept = jax_fa4.dropout_mask(KEY, 0.25, (1, 1, 10, 10) if broadcast else (2, 2, 10, 10))
    ours = functools.partial(layer.apply, dropout_rng=KEY)
    theirs = functools.partial(flax_layer, kept=kept / 0.75)
    assert_close(*(output_and_gradients(f)(WEIGHTS, X) for f in (ours, theirs)))


def test_the_calls_rate_and_key_replace_the_layers():
    layer = Attention(2, 16, dropout_rate=0.25, deterministic=False, rngs=nnx.Rngs(0))
    wanted = layer(X, dropout_key=KEY)
    np.testing.assert_array_equal(layer(X, dropout_key=KEY), wanted)
    assert not np.allclose(layer(X), layer(X))
    layer.dropout_rate, layer.deterministic = 0.0, None
    np.testing.assert_array_equal(layer(X, dropout_rate=0.25, dropout_key=KEY), wanted)
    turned_off = layer(X, dropout_rate=0.25, dropout_key=KEY, deterministic=True)
    np.testing.assert_array_equal(turned_off, layer(X))


def test_the_layers_dropout_takes_linear_memory():
    layer = LinenAttention(2, dropout_rate=0.1, deterministic=False)

    def loss(x):
        return layer.apply(WEIGHTS, x, rngs={"dropout": KEY}, backend="xla").sum()

    x = jax.ShapeDtypeStruct((1, 2**14, 16), np.float32)
    memory = jax.jit(jax.grad(loss)).lower(x).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 2**28 / 8  # one bit for each query and key


def score_mod(s, b, h, q, k):
    return s * (1 + q) / 8 - (b + h) * (q - k) / 4


MODS = {"score_mod": score_mod, "mask_mod": sink_and_window}


def test_one_function_serves_training_and_the_decode_cache():
    layer = Attention(2, 16, rngs=nnx.Rngs(0))
    wanted, lengths = layer(X, **MODS), np.array([9, 4])
    layer.init_cache(X.shape)
    step = nnx.jit(lambda layer, x, n: layer(x, decode=True, seqused_q=n, **MODS))
    step(layer, X, lengths)
    got = step(
        layer, np.stack([np.roll(x, -n, 0) for x, n in zip(X, lengths, strict=True)]), [1, 2]
    )
    assert_close((got[0, :1], got[1, :2]), (wanted[0, 9:], wanted[1, 4:6]))


def test_one_function_serves_training_and_a_paged_cache():
    x, lengths = X.reshape(2, 10, 2, 8), np.array([10, 5])
    cache = jax_fa4.PagedKVCache.create(2, 16, 2, 8, dtype=np.float32, page_size=16)
    last = np.arange(2), lengths - 1
    got = cache.append(x, x, seqused=lengths).attend(x[last][:, None], return_lse=True, **MODS)
    wanted = jax_fa4.attention(x, x, x, return_lse=True, **MODS)
    assert_close([x[:, 0] for x in got], [x[last] for x in wanted])


def test_float64_keeps_its_precision_with_a_bias_a_mask_and_dropout():
    with jax.enable_x64():
        x, bias = normal(2, 2, 10, 2, 8, dtype=float), normal(2, 1, 2, 10, 10, dtype=float)
        mask, key = sink_and_window(0, 0, ROWS[:, None], ROWS), jax.random.key(0)

        def run(function):
            attend = functools.partial(function, mask=mask, dropout_rng=key, dropout_rate=0.25)
            return output_and_gradients(lambda x, bias: attend(x, x, x, bias))(x, bias)

        results = run(dot_product_attention), run(linen.dot_product_attention)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-12, rtol=0), *results)


def test_a_bias_that_does_not_fit_the_batch_axes_is_refused():
    x = normal(2, 3, 10, 2, 8)
    for shape in (3, 2, 1, 1, 1), (2, 1, 1, 9, 10):
        with pytest.raises(ValueError, match="bias has shape .* must broadcast to"):
            dot_product_attention(x, x, x, np.ones(shape))
