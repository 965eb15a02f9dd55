"""JAX's debugging and strictness flags are meant for the caller's code, and change no result."""

import contextlib
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.experimental import checkify

import jax_fa4
from jax_fa4.flax import Attention, LinenAttention
from tests.flax.helpers import assert_close, normal, random_like

X = normal(2, 6, 2, 8)
LENGTHS = np.array([6, 3], np.int32)
PADDING = (np.arange(6) >= LENGTHS[:, None])[..., None, None]
BIAS = normal(6, 6, seed=1)
CAUSAL = np.tri(6, k=-1, dtype=bool)  # The first row sees no key, so its lse is -inf.
GAPS = CAUSAL & (np.arange(6) != 2)
SINKS = np.array([0.5, -1], np.float32)


def with_nan_in_padding(x):
    """NaN that is no primitive's result, which `debug_nans` would rightly report."""
    return x if isinstance(x, jax.core.Tracer) else np.where(PADDING, np.float32("nan"), x)


def attention(x):
    x = with_nan_in_padding(x)
    return jax_fa4.attention(x, x, x, seqused_q=LENGTHS, seqused_k=LENGTHS, sinks=SINKS)


def lengths(x):
    x = with_nan_in_padding(x)
    return jax_fa4.dot_product_attention(
        x, x, x, query_seq_lengths=LENGTHS, key_value_seq_lengths=LENGTHS, is_causal=True
    )


def bias(x):
    return jax_fa4.dot_product_attention(x, x, x, BIAS, CAUSAL, query_seq_lengths=LENGTHS)


def mask_by_head(x):
    return jax_fa4.dot_product_attention(x, x, x, mask=np.stack([CAUSAL, CAUSAL.T]))


def flax_function(x):
    return jax_fa4.flax.dot_product_attention(x, x, x, mask=GAPS, is_causal=True)


def merge(x):
    lse = normal(2, 6, 2)
    return jax_fa4.merge_attention([x, x[::-1]], [lse, np.where(PADDING[..., 0], -np.inf, lse)])[0]


def quantize(x):
    return [jax_fa4.quantize_kv(x, per=per) for per in ("tensor", "head", "token")]


def paged_cache(x):
    x = x.astype(jnp.bfloat16)
    cache = jax_fa4.PagedKVCache.create(
        2, 16, 2, 8, dtype=jnp.float8_e4m3fn, page_size=16, k_scale=0.5
    )
    cache = cache.append(x, x, seqused=jnp.asarray(LENGTHS)).reset(np.array([True, False]))
    return cache.attend(x), cache.capacity


def linen_layer(x):
    layer, x = LinenAttention(2), x.reshape(2, 6, 16)
    weights = random_like(jax.eval_shape(layer.init, jax.random.key(0), x))
    return layer.apply(weights, x, seqused_q=LENGTHS, bias=BIAS)


def nnx_decode(x):
    settings = {"kernel_init": nnx.initializers.constant(0.1), "dtype": jnp.bfloat16}
    layer = Attention(2, 16, decode=True, rngs=nnx.Rngs(0), keep_rngs=False, **settings)
    layer.init_cache((2, 8, 16), jnp.float8_e4m3fn)
    return layer(x.reshape(2, 6, 16), seqused_q=LENGTHS)


DIFFERENTIABLE = [attention, lengths, bias, mask_by_head, flax_function, merge, linen_layer]
FORWARD_ONLY = [quantize, paged_cache, nnx_decode]
FLAGS = {
    "debug": (jax.debug_nans, jax.debug_infs),
    "x64": (jax.enable_x64,),
    "disable_jit": (jax.disable_jit,),
}


@contextlib.contextmanager
def strict_and(*flags):
    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.numpy_rank_promotion("raise"))
        stack.enter_context(jax.numpy_dtype_promotion("strict"))
        for flag in flags:
            stack.enter_context(flag(True))
        yield


def gradient(function):
    return jax.grad(lambda x: function(x).sum())


def ways_to_run(function):
    if function in FORWARD_ONLY:
        return function, jax.jit(function)
    return function, gradient(function), gradient(jax.jit(function))


@functools.cache
def usual_results(function):
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        forward = jax.jit(function)(X)
        if function in FORWARD_ONLY:
            return forward, forward
        return forward, *[jax.jit(gradient(function))(X)] * 2


def functions_and_flags():
    for function, flags in itertools.product(DIFFERENTIABLE + FORWARD_ONLY, FLAGS):
        marks = () if flags == "debug" else pytest.mark.verify
        if flags == "disable_jit" and function not in (attention, bias):
            marks = pytest.mark.sweep
        yield pytest.param(function, flags, marks=marks)


@pytest.mark.parametrize(("function", "flags"), list(functions_and_flags()))
def test_the_result_is_the_usual_one(function, flags):
    usual = usual_results(function)
    with strict_and(*FLAGS[flags]):
        results = [run(X) for run in ways_to_run(function)]
    for got, wanted in zip(results, usual, strict=True):
        assert jax.tree.map(jnp.result_type, got) == jax.tree.map(jnp.result_type, wanted)
        is_16_bit = function in (paged_cache, nnx_decode)
        assert_close(got, wanted, 1e-2 if is_16_bit else 1e-5)


@pytest.mark.verify
@pytest.mark.parametrize("function", DIFFERENTIABLE + FORWARD_ONLY)
def test_no_tracer_leaks(function):
    traced = jax.jit(gradient(function) if function in DIFFERENTIABLE else function)
    with jax.check_tracer_leaks(True):
        assert "stablehlo" in traced.lower(X).as_text()


@pytest.mark.parametrize("flags", ["debug", "x64"])
def test_check_metadata_reports_as_usual(flags):
    def check(lengths):
        jax_fa4.check_metadata(X, X, X, seqused_q=lengths, segment_ids=np.eye(2, 6, 3, np.int8))

    with strict_and(*FLAGS[flags]):
        error, _ = jax.jit(checkify.checkify(check))(np.array([9, 3]))
    assert "seqused_q[0] is 9" in error.get()


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("attend", [jax_fa4.attention, jax_fa4.dot_product_attention])
def test_debug_nans_still_finds_nan_in_a_result(attend, wrap):
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="nan"):
        wrap(attend)(X, X, with_nan_in_padding(X))


def test_debug_nans_still_finds_nan_in_a_gradient():
    _, pull_back = jax.vjp(lambda x: jax_fa4.attention(x, x, x), X)
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="nan"):
        pull_back(with_nan_in_padding(X))


def test_debug_infs_finds_an_lse_that_was_asked_for():
    with jax.debug_infs(True), pytest.raises(FloatingPointError, match="inf"):
        jax_fa4.attention(X, X, X, seqused_q=LENGTHS, return_lse=True)


def test_the_flags_hold_in_the_callers_own_function():
    def rotate(q, k):
        return q * jnp.ones(8), k

    with jax.numpy_rank_promotion("raise"), pytest.raises(ValueError, match="rank_promotion"):
        LinenAttention(2).init(jax.random.key(0), X.reshape(2, 6, 16), transform_qk=rotate)
