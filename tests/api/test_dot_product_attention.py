"""`dot_product_attention` against `jax.nn.dot_product_attention`."""

import functools
import inspect
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fa4
from jax_fa4._backends import choice
from jax_fa4._runtime import toolkit
from tests.flax.helpers import assert_close, equations, normal, slow
from tests.places import keywords, places

B, T, S, N, K, H = 2, 12, 20, 6, 2, 8
RANDOM = np.random.default_rng(0)


def inputs(t=T, s=S, kv_heads=K, dtype=np.float32, batch=(B,), dim=H):
    shapes = [(*batch, t, N, dim), (*batch, s, kv_heads, dim), (*batch, s, kv_heads, dim)]
    return [np.random.default_rng(i).normal(size=x).astype(dtype) for i, x in enumerate(shapes)]


def intervals(*rows, keys=S):
    start, end = np.sort(RANDOM.integers(0, keys + 1, (2, *rows, 1)), axis=0)
    return (start <= np.arange(keys)) & (np.arange(keys) < end)


def with_gradients(function, arrays, options):
    """`(out, residual, gradients)`. The rows that see no key are given API's values."""

    def loss(arrays):
        out, lse = function(*arrays, return_residual=True, **options)
        if function is jax.nn.dot_product_attention:
            out, lse = (
                jnp.where(lse[..., None] < -1e30, 0, out),
                jnp.where(lse < -1e30, -jnp.inf, lse),
            )
        weights = jnp.cos(jnp.arange(out.size)).reshape(out.shape)
        return (out * weights).sum() + jnp.where(lse > -jnp.inf, lse, 0).sum(), (out, lse)

    gradients, results = jax.jit(jax.grad(loss, has_aux=True))(arrays)
    return *results, *gradients


def assert_equals_jax(arrays, **options):
    ours = with_gradients(jax_fa4.dot_product_attention, arrays, options)
    options.pop("mask_is_intervals", None)
    theirs = with_gradients(jax.nn.dot_product_attention, arrays, options)
    for got, wanted in zip(ours, theirs, strict=True):
        assert got.shape == wanted.shape
        np.testing.assert_allclose(got, wanted, atol=2e-5, rtol=2e-5)


LENGTHS = {
    "query_seq_lengths": np.array([7, 99], np.int32),
    "key_value_seq_lengths": np.array([15, 3], np.int32),
}
CASES = {
    "one sequence": (inputs(batch=(), kv_heads=N), {"scale": -0.3, "implementation": "xla"}),
    "square causal window": (inputs(s=T), {"is_causal": True, "local_window_size": (3, 2)}),
    "causal is top-left": (inputs(kv_heads=1), {"is_causal": True}),
    "more queries than keys": (inputs(s=5), {"local_window_size": 2}),
    "negative window": (inputs(s=T), {"local_window_size": (-1, 4)}),
    "lengths do not move the diagonal": (inputs(s=T), {"is_causal": True, **LENGTHS}),
    "interval mask": (inputs(), {"mask": intervals(B, 1, T), "is_causal": True, **LENGTHS}),
    "intervals by head": (inputs(), {"mask": intervals(N, T), "mask_is_intervals": True}),
    "mask of keys": (inputs(), {"mask": intervals(B, 1, 1), "mask_is_intervals": True}),
    "mask of queries": (inputs(), {"mask": np.arange(T)[:, None] % 3 > 0}),
    "mask with gaps": (inputs(), {"mask": RANDOM.random((B, N, T, S)) < 0.2, **LENGTHS}),
    "bias": (
        [*inputs(), RANDOM.normal(size=(N, T, S)).astype(np.float32)],
        {"mask": intervals(B, 1, T), "local_window_size": (5, 9), "scale": 0.5, **LENGTHS},
    ),
    "several blocks": (
        [*inputs(t=301), RANDOM.normal(size=(B, 1, 1, S)).astype(np.float32)],
        {"mask": RANDOM.random((301, S)) < 0.5, "is_causal": True},
    ),
}
SLOW = (
    "one sequence",
    "more queries than keys",
    "mask of keys",
    "mask of queries",
    "mask with gaps",
)


@pytest.mark.parametrize("case", [slow(name) if name in SLOW else name for name in CASES])
def test_equals_jax(case):
    arrays, options = CASES[case]
    assert_equals_jax(arrays, **options)


@pytest.mark.smoke
def test_has_every_argument_of_jax():
    ours, theirs = (
        [(p.name, p.kind, p.default) for p in inspect.signature(f).parameters.values()]
        for f in (jax_fa4.dot_product_attention, jax.nn.dot_product_attention)
    )
    assert ours[: len(theirs)] == theirs


@pytest.mark.parametrize("mask", [intervals(B, 1, T), RANDOM.random((T, S)) < 0.5])
def test_bfloat16_has_a_float32_residual(mask):
    arrays = inputs(dtype=jnp.bfloat16)
    out, lse = jax_fa4.dot_product_attention(*arrays, mask=mask, return_residual=True)
    assert (out.dtype, lse.dtype) == (jnp.bfloat16, jnp.float32)
    wanted = jax.nn.dot_product_attention(*(x.astype(np.float32) for x in arrays), mask=mask)
    wanted = np.where(np.isfinite(lse)[..., None], wanted, 0)
    assert np.linalg.norm(out.astype(np.float32) - wanted) < 0.01 * np.linalg.norm(wanted)


@pytest.mark.broadcasts
def test_float64_and_a_traced_scale():
    with jax.enable_x64(True):
        ours, theirs = (
            jax.jit(functools.partial(f, is_causal=True))(*inputs(dtype=np.float64), scale=0.25)
            for f in (jax_fa4.dot_product_attention, jax.nn.dot_product_attention)
        )
        assert ours.dtype == np.float64
        np.testing.assert_allclose(ours, theirs, atol=1e-6)  # jax.nn's softmax is float32


def test_padding_is_inert_beside_a_bias():
    def run(filler):
        q, k, v = inputs()
        cotangent = np.ones_like(q)
        q[0, 7:] = cotangent[0, 7:] = k[0, 15:] = v[1, 3:] = filler
        attend = functools.partial(jax_fa4.dot_product_attention, bias=np.ones(S), **LENGTHS)
        out, pullback = jax.vjp(attend, q, k, v)
        return out, *pullback(cotangent)

    for dirty, clean in zip(run(np.nan), run(0), strict=True):
        np.testing.assert_array_equal(dirty, clean)
        assert np.isfinite(dirty).all()


@pytest.mark.parametrize(("t", "s"), [(0, S), (T, 0)])
@pytest.mark.parametrize("argument", ["mask", "bias"])
def test_empty_axes(t, s, argument):
    out = jax_fa4.dot_product_attention(*inputs(t, s), **{argument: np.ones((t, s), bool)})
    np.testing.assert_array_equal(out, np.zeros((B, t, N, H)))


@pytest.mark.smoke
@pytest.mark.parametrize("promise", [False, True])
def test_a_traced_mask_and_a_bias_take_one_path(promise):
    attend = functools.partial(jax_fa4.dot_product_attention, mask_is_intervals=promise)
    program = jax.make_jaxpr(attend)(*inputs(), np.ones(S), intervals(B, 1, T))
    names = [x.primitive.name for x in equations(program.jaxpr)]
    assert names.count("jax_fa4_forward") == 1
    assert not {"cond", "dot_general"} & set(names)


def bfloat16_gradients(place, shape, mask):
    """Of the bias: ours, and that of `jax.nn` in float32."""
    q, k, v, dout = (normal(2, 128, 4, 64, seed=i, dtype=jnp.bfloat16) for i in range(4))
    backend, interpret = keywords(place).values()

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def dbias(function, dtype):
        def attend(bias):
            return function(*(x.astype(dtype) for x in (q, k, v)), bias, mask)

        bias = normal(*shape, seed=4, dtype=jnp.bfloat16).astype(dtype)
        with jax.default_matmul_precision("highest"):
            return jax.vjp(attend, bias)[1](dout.astype(dtype))[0]

    named = {"implementation": backend, "interpret": interpret}
    ours = dbias(functools.partial(jax_fa4.dot_product_attention, **named), jnp.bfloat16)
    assert (ours.shape, ours.dtype) == (shape, jnp.bfloat16)
    return np.float32(ours), np.asarray(dbias(jax.nn.dot_product_attention, np.float32))


@pytest.mark.broadcasts
@pytest.mark.parametrize("place", places(simulated_marks=pytest.mark.sweep))
def test_the_gradient_of_a_shared_bias_in_bfloat16(place):
    got, wanted = bfloat16_gradients(place, (1, 4, 128, 128), np.tri(128, dtype=bool))
    assert_close(got, wanted, 0.01)
    assert np.abs(got - wanted).max() < 0.03 * np.abs(wanted).max()
    assert not np.triu(got, 1).any()
    # The first query has one key, whose probability is 1 whatever the bias.
    np.testing.assert_allclose(got[:, :, 0], 0, atol=1e-4)


@pytest.mark.verify
def test_a_mask_takes_less_than_its_own_size():
    def loss(q, mask):
        return jax_fa4.dot_product_attention(q, q, q, mask=mask).sum()

    q = jax.ShapeDtypeStruct((1, 8192, 4, 8), np.float32)
    mask = jax.ShapeDtypeStruct((8192, 8192), bool)
    memory = jax.jit(jax.grad(loss)).lower(q, mask).compile().memory_analysis()
    assert memory.temp_size_in_bytes < mask.size


def test_float64_warns_once_and_only_on_a_gpu(monkeypatch):
    def lower(platform, **options):
        attend = jax.jit(functools.partial(jax_fa4.dot_product_attention, **options))
        attend.trace(*inputs(dtype=np.float64), np.ones(S)).lower(lowering_platforms=(platform,))

    monkeypatch.setenv("JAX_FA4_ARCH", "sm_100a")
    choice.warn_of_fallback.cache_clear()
    with warnings.catch_warnings(action="error"), jax.enable_x64():
        lower("cpu")
        lower("cuda", implementation="xla")
        with pytest.warns(UserWarning, match="float64.*implementation="):
            lower("cuda")
        lower("cuda", is_causal=True)
        with pytest.raises(ValueError, match='float64.*implementation="xla" can'):
            lower("cuda", implementation="sm100")


GAPS = np.arange(S) % 2 == 0


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"implementation": "cudnn"}, ValueError, "implementation is 'cudnn'"),
        ({"mask": np.ones(S)}, TypeError, "must be bool"),
        ({"mask": np.ones((S, T), bool)}, ValueError, r"broadcast to \(2, 6, 12, 20\)"),
        ({"bias": np.ones((1,) * 5)}, ValueError, "bias has shape"),
        ({"mask": GAPS, "mask_is_intervals": "yes"}, TypeError, "mask_is_intervals"),
        ({"query_seq_lengths": [1, 2, 3]}, ValueError, "query_seq_lengths has shape"),
        ({"key_value_seq_lengths": [1.0, 2.0]}, TypeError, "key_value_seq_lengths has dtype"),
        ({"local_window_size": (1, 2, 3)}, ValueError, "local_window_size"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        jax_fa4.dot_product_attention(*inputs(dtype=jnp.bfloat16), **options)


@pytest.mark.parametrize(
    ("arch", "platform", "dtype", "options"),
    [
        ("sm_90a", "cuda", np.float32, {"dim": 640}),  # wider than any kernel's
        ("sm_90a", "cuda", np.float32, {"dim": 640, "bias": np.ones(S)}),
        ("sm_90a", "cuda", jnp.bfloat16, {"implementation": "sm100"}),
        ("", "cuda", jnp.bfloat16, {}),
        ("", "cpu", jnp.bfloat16, {"implementation": "sm90"}),
        ("", "cpu", jnp.bfloat16, {"interpret": True}),
        ("", "cpu", np.float32, {"implementation": "sm90"}),
        ("", "cpu", jnp.bfloat16, {"implementation": "sm90", "bias": np.ones(S)}),
        ("", "cpu", jnp.bfloat16, {"implementation": "sm90", "mask": GAPS}),
    ],
)
def test_warnings_and_errors_name_this_functions_keyword(
    arch, platform, dtype, options, monkeypatch
):
    monkeypatch.setenv("JAX_FA4_ARCH", arch)
    monkeypatch.setattr(toolkit, "gpu_architecture", lambda: None)
    choice.warn_of_fallback.cache_clear()
    options = dict(options)
    arrays = inputs(dtype=dtype, dim=options.pop("dim", H))
    attend = jax.jit(functools.partial(jax_fa4.dot_product_attention, **options))
    with (
        warnings.catch_warnings(action="error"),
        pytest.raises((UserWarning, TypeError, ValueError), match="implementation=") as raised,
    ):
        attend.trace(*arrays).lower(lowering_platforms=(platform,))
    assert "backend=" not in str(raised.value)
