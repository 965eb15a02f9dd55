"""What compiles, what compiles again, and what becomes of the rest."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fa4
from jax_fa4._backends import choice, dispatch
from jax_fa4._conformance import reference
from jax_fa4._conformance.case import Function
from jax_fa4._conformance.recipe import Recipe
from jax_fa4._runtime import toolkit
from tests.mods.helpers import (
    assert_right,
    kernel_symbols,
    lowered_for_cuda,
    normal,
    relative_error,
)
from tests.places import keywords, places

X = jax.ShapeDtypeStruct((1, 200, 2, 64), jnp.bfloat16)


def alibi(slopes):
    return lambda s, b, h, q, k: s + slopes[h] * jnp.float32(k - q)


def window(widths):
    return lambda b, h, q, k: jnp.abs(q - k) <= widths[h]


def test_new_values_and_new_lambdas_are_lowered_once(monkeypatch):
    lowered, run_pass = [], dispatch.run_pass
    monkeypatch.setattr(dispatch, "run_pass", lambda *x: lowered.append(x) or run_pass(*x))
    x = jnp.zeros((1, 11, 1, 8))
    for width in range(1, 5):
        mods = {"score_mod": alibi(jnp.full(1, width / 4)), "mask_mod": window(jnp.full(1, width))}
        _, lse = jax_fa4.attention(x, x, x, **mods, return_lse=True, backend="xla")
        wanted = np.logaddexp.reduce(width / 4 * np.arange(width + 1))
        assert np.asarray(lse)[0, 0, 0] == pytest.approx(wanted, rel=1e-5)
    assert len(lowered) == 1


def test_a_function_reads_the_array_that_its_variable_holds_at_each_call():
    def shifted(s, b, h, q, k):
        return s + shift[h]

    x = jnp.zeros((1, 1, 8))
    for value in (1.0, 2.0):
        shift = jnp.full(1, value)
        assert jax_fa4.attention(x, x, x, score_mod=shifted, return_lse=True)[1].item() == value


@pytest.mark.verify
def test_values_sizes_and_lambdas_share_a_kernel_but_bodies_do_not():
    def symbols(x, score_mod):
        attend = functools.partial(jax_fa4.attention, score_mod=score_mod, backend="sm90")
        return kernel_symbols(lowered_for_cuda(attend, x, x, x))

    first = symbols(X, alibi(jnp.ones(5)))
    assert len(first) == 1
    assert symbols(X, alibi(jnp.arange(5.0))) == first
    assert symbols(X.update(shape=(1, 333, 5, 64)), alibi(jnp.ones(5))) == first
    assert symbols(X, None) != first


def with_a_sort(s, b, h, q, k):
    """The larger of the score and a line through the distance."""
    return jnp.sort(jnp.where(jnp.array([True, False]), s, (jnp.float32(k - q) + 0.5) / 8))[1]


def with_a_loop(b, h, q, k):
    """Whether the distance is 0 or a power of two."""
    odd = jax.lax.while_loop(lambda x: (x > 0) & (x % 2 == 0), lambda x: x // 2, jnp.abs(q - k))
    return odd <= 1


UNSUPPORTED = [({"score_mod": with_a_sort}, "sort"), ({"mask_mod": with_a_loop}, "while")]


def step(**options):
    return jax.grad(lambda x: jax_fa4.attention(x, x, x, **options).sum())


@pytest.fixture
def hopper(monkeypatch):
    monkeypatch.setattr(toolkit, "gpu_architecture", lambda: None)
    monkeypatch.setenv("JAX_FA4_ARCH", "sm_90a")
    choice.warn_of_fallback.cache_clear()


@pytest.mark.parametrize(("mod", "primitive"), UNSUPPORTED)
def test_an_unsupported_primitive_takes_xla_with_one_warning(hopper, mod, primitive):
    with pytest.warns(UserWarning, match=f'"xla" backend.*{primitive}') as caught:
        texts = [lowered_for_cuda(step(**mod, causal=causal), X) for causal in (True, False)]
    assert sum("jax_fa4" in str(warning.message) for warning in caught) == 1
    assert not any(map(kernel_symbols, texts))


@pytest.mark.parametrize("backend", ["sm90", "sm100"])
@pytest.mark.parametrize(("mod", "primitive"), UNSUPPORTED)
def test_an_unsupported_primitive_is_an_error_on_named_kernels(backend, mod, primitive):
    with pytest.raises(ValueError, match=f'backend="{backend}".*{primitive}'):
        jax.eval_shape(step(**mod, backend=backend), X)


def results(call, **options):
    """With the call's array "@w" as the first argument of `score_mod`."""

    def attend(primals):
        mods = dict(options)
        mods["score_mod"] = functools.partial(mods["score_mod"], primals["@w"])
        return jax_fa4.attention(*(primals[x] for x in "qkv"), **mods, return_lse=True)

    @jax.jit
    def run(dout, **primals):
        out, pull_back, lse = jax.vjp(attend, primals, has_aux=True)
        return {"out": out, "lse": lse} | {f"d{x}": a for x, a in pull_back(dout)[0].items()}

    return run(**call.arrays)


def call_with(score, mask=None):
    """A call whose reference takes those functions, and whose "@w" has a weight for each head."""
    weights = {"w": lambda extents, random: normal(0, extents.heads)}
    mods = {"score_mod": Function(score, weights), "mask_mod": mask and Function(mask)}
    return Recipe("single", (130,), **mods).call()


def test_xla_computes_what_does_not_compile_and_does_not_warn(hopper):
    call = call_with(
        lambda xp, x, s, b, h, q, k: xp.maximum(s * x.w[h], (k - q + 0.5) / 8),
        lambda xp, x, b, h, q, k: abs(q - k) & (abs(q - k) - 1) == 0,
    )

    def score_mod(w, s, b, h, q, k):
        return with_a_sort(s * w[h], b, h, q, k)

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "jax_fa4")
        assert_right(call, results(call, score_mod=score_mod, mask_mod=with_a_loop))


@jax.custom_jvp
def reversing(x):
    return x


@reversing.defjvp
def reversing_jvp(primals, tangents):
    return primals[0], -3 * tangents[0]


@pytest.mark.parametrize("place", places(pytest.mark.sweep))
def test_custom_jvp_and_stop_gradient_decide_the_gradients(place):
    """Both are the identity, so only the factors of the gradients tell that they were honoured."""

    @jax.jit
    def score_mod(w, s, b, h, q, k):
        return reversing(s) * (w[h] + jax.lax.stop_gradient(w[h]))

    call = call_with(lambda xp, x, s, b, h, q, k: s * 2 * x.w[h])
    found = jax.device_get(results(call, score_mod=score_mod, **keywords(place)))
    for name, factor in {"dq": -3, "dk": -3, "d@w": 0.5}.items():
        found[name] = (np.float32(found[name]) / factor).astype(found[name].dtype)
    assert_right(call, found)


def test_64_bit_arrays_compute_in_32_bits():
    call = call_with(lambda xp, x, s, b, h, q, k: s + x.w[h] * ((k - q) % 5))
    truth = reference.compute(call).results
    q, k, v, dout = (call.arrays[name] for name in ("q", "k", "v", "dout"))
    with jax.enable_x64():
        distances = jnp.arange(-200, 200, dtype=jnp.int64)

        def attend(w):
            def score_mod(s, b, h, q, k):
                return jnp.float64(s) + w[h] * jnp.float64(distances[k - q + 200] % 5)

            return jax_fa4.attention(q, k, v, score_mod=score_mod)

        out, pull_back = jax.vjp(attend, jnp.asarray(call.arrays["@w"], jnp.float64))
        (gradient,) = pull_back(dout)
    assert (out.dtype, gradient.dtype) == (jnp.bfloat16, jnp.float64)
    assert relative_error(out, truth["out"]) < 0.01
    assert relative_error(gradient, truth["d@w"]) < 0.01
