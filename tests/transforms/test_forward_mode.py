"""`forward_mode=True`: tangents and second derivatives against float64, under every mask."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fa4
import jax_fa4.flax
from jax_fa4._conformance import functions, reference
from jax_fa4._conformance.recipe import Recipe
from jax_fa4._conformance.runner import as_keywords

sweep = pytest.mark.sweep
SIZES = {"dims": (8, 4), "dtype": jnp.float32, "slack": 2, "lse_gradient": True}
SELF, CROSS = {"queries": (140, 0, 9)}, {"queries": (140, 0, 9), "keys": (150, 3, 5)}
# Padding holds NaN, and some rows see no key.
RECIPES = {
    "causal-ranges": Recipe("cache", **CROSS, **SIZES, causal=True, ranges=(True, True)),
    "none": Recipe("dense", **CROSS, **SIZES),
    "causal-softcap-sinks": Recipe(
        "packed", **CROSS, **SIZES, causal=True, softcap=2.0, sinks=True
    ),
    "window-segments": Recipe("packed", **SELF, **SIZES, window_size=(20, 3), segments=True),
    "positions": Recipe("dense", **CROSS, **SIZES, causal=True, positions=True),
    "id-pairs": Recipe("cache", **CROSS, **SIZES, id_pairs=True),
    "mask-bias-dropout": Recipe(
        "dense", **CROSS, **SIZES, mask="b1qk", bias="1hqk", dropout_rate=0.25
    ),
    "functions": Recipe(
        "packed", **CROSS, **SIZES, score_mod=functions.alibi, mask_mod=functions.sinks_and_window
    ),
    "block-mask": Recipe(
        "dense", **CROSS, **SIZES, mask_mod=functions.as_block_mask(functions.draft_tree, "bh")
    ),
}
STEP = 1e-5


def slopes_in_float64(call, direction):
    """Of the reference's results. Those of its gradients are the Hessian times `direction`."""

    def moved(step):
        arrays = {x: np.float64(call.arrays[x]) + step * d for x, d in direction.items()}
        return reference.compute(call.with_arrays(**arrays)).results

    up, down = moved(STEP), moved(-STEP)
    finite = functools.partial(np.nan_to_num, neginf=0)  # lse, where a row sees no key
    return {name: (finite(up[name]) - finite(down[name])) / (2 * STEP) for name in up}


def assert_close(got, wanted):
    assert np.linalg.norm(np.ravel(got) - wanted.ravel()) < 1e-5 * np.linalg.norm(wanted)


def check_derivatives(recipe, orders, **options):
    call, random = recipe.call(), np.random.default_rng(1)
    arrays, options = dict(call.arrays), {**call.options, **options, "forward_mode": True}
    cotangents = arrays.pop("dout"), arrays.pop("dlse")
    qkv = {name: arrays[name] for name in "qkv"}
    direction = {name: random.standard_normal(x.shape, np.float32) for name, x in qkv.items()}

    def attend(qkv):
        return jax_fa4.attention(**as_keywords(arrays | qkv, options), return_lse=True)

    def gradient(qkv):
        return jax.vjp(attend, qkv)[1](cotangents)[0]

    second = {
        "jvp of grad": lambda x: jax.jvp(gradient, (x,), (direction,))[1],
        "grad of grad": lambda x: jax.vjp(gradient, x)[1](direction)[0],
    }
    wanted = slopes_in_float64(call, {name: np.float64(x) for name, x in direction.items()})
    out, lse = jax.jit(lambda x: jax.jvp(attend, (x,), (direction,))[1])(qkv)
    assert_close(out, wanted["out"])
    assert_close(lse, wanted["lse"])
    for order in orders:
        for name, product in jax.jit(second[order])(qkv).items():
            assert_close(product, wanted[f"d{name}"])


@pytest.mark.verify
def test_tangents_and_gradients_of_gradients_match_float64():
    check_derivatives(RECIPES["causal-ranges"], ["grad of grad"])


@sweep
@pytest.mark.parametrize("name", RECIPES)
def test_under_every_mask(name):
    check_derivatives(RECIPES[name], ["jvp of grad", "grad of grad"])


@sweep
def test_beside_named_kernels():
    check_derivatives(RECIPES["none"], ["jvp of grad"], backend="sm80", interpret=True)


@pytest.mark.broadcasts
@pytest.mark.parametrize(
    ("attend", "causal"),
    [
        (jax_fa4.attention, "causal"),
        pytest.param(jax_fa4.dot_product_attention, "is_causal", marks=sweep),
        pytest.param(jax_fa4.flax.dot_product_attention, "is_causal", marks=sweep),
    ],
)
def test_the_hessian_matches_float64(attend, causal):
    def hessian(attend, x):
        return np.asarray(jax.jit(jax.hessian(lambda x: jnp.sin(attend(x)).sum()))(x))

    def textbook(x):
        scores = jnp.einsum("bqhd,bkhd->bhqk", x, x) / 2
        return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores, where=np.tri(5) > 0), x)

    x = np.random.default_rng(0).standard_normal((1, 5, 2, 4), np.float32)
    with jax.enable_x64():
        wanted = hessian(textbook, np.float64(x))
    assert_close(hessian(lambda x: attend(x, x, x, **{causal: True}, forward_mode=True), x), wanted)


def tangent(**options):
    return jax.jit(lambda x: jax.jvp(lambda x: jax_fa4.attention(x, x, x, **options), (x,), (x,)))


def test_a_jvp_takes_linear_memory():
    def temporaries(tokens):
        x = jax.ShapeDtypeStruct((1, tokens, 1, 16), jnp.float32)
        lowered = tangent(causal=True, forward_mode=True).lower(x)
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert temporaries(32768) < 4.2 * temporaries(8192) < 32768**2 / 4


def test_it_is_what_was_asked_for_so_a_gpu_does_not_warn(monkeypatch):
    monkeypatch.setenv("JAX_FA4_ARCH", "sm_80")
    x = jax.ShapeDtypeStruct((1, 300, 2, 128), jnp.bfloat16)
    with warnings.catch_warnings(action="error"):
        text = tangent(forward_mode=True).trace(x).lower(lowering_platforms=("cuda",)).as_text()
    assert "sm80_forward" in text


def test_without_it_the_errors_name_it():
    x = jnp.ones((1, 4, 1, 8))
    with pytest.raises(TypeError, match="forward_mode=True"):
        tangent()(x)
    with pytest.raises(TypeError, match="forward_mode=True"):
        jax.jvp(lambda x: jax_fa4.attention(x, x, x), (x,), (x,))
    with pytest.raises(NotImplementedError, match="forward_mode=True"):
        jax.hessian(lambda x: jax_fa4.attention(x, x, x).sum())(x)
