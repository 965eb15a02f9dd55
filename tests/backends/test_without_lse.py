"""A forward pass whose lse nobody reads gives the same `out`, and takes no memory for lse."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fa4
import jax_fa4.flax
from jax_fa4._conformance.recipe import Recipe
from jax_fa4._conformance.runner import as_keywords
from tests.places import keywords, places

recipe = functools.partial(Recipe, gradients=False)
CALLS = {
    "padded": recipe("dense", (200, 0, 131), slack=3, causal=True),
    "packed": recipe("packed", (150, 0, 1, 260), slack=5),
    "prompts and steps": recipe("packed-paged", (1, 140, 2), (1030, 300, 77), causal=True),
    "no keys": recipe("dense", (9,), (0,), sinks=True),
}
SLICED = pytest.param(recipe("dense", (140,), dims=(320, 320)), marks=pytest.mark.sweep, id="wide")


@pytest.mark.parametrize("place", places())
@pytest.mark.parametrize("call", [*(pytest.param(x, id=name) for name, x in CALLS.items()), SLICED])
def test_out_has_the_same_bits(call, place):
    if call.dims[0] > 256 and place == "sm100":
        pytest.skip("wider than the Blackwell kernels")
    call = call.call()
    attend = functools.partial(
        jax_fa4.attention, **as_keywords(call.arrays, call.options), **keywords(place)
    )
    assert np.asarray(attend()).tobytes() == np.asarray(attend(return_lse=True)[0]).tobytes()


@pytest.mark.parametrize(
    "backend", ["sm90", "sm100", pytest.param("sm80", marks=pytest.mark.sweep)]
)
@pytest.mark.parametrize(
    ("function", "keyword"),
    [
        (jax_fa4.attention, "backend"),
        (jax_fa4.dot_product_attention, "implementation"),
        (jax_fa4.flax.dot_product_attention, "backend"),
    ],
)
def test_only_a_gradient_takes_memory_for_lse(function, keyword, backend):
    def attend(x):
        return function(x, x, x, **{keyword: backend})

    def holds_lse(program):
        x = jax.ShapeDtypeStruct((3, 256, 2, 64), jnp.bfloat16)
        lowered = jax.jit(program).trace(x).lower(lowering_platforms=("cuda",))
        return "tensor<768x2xf32>" in lowered.as_text()

    assert not holds_lse(attend)
    assert holds_lse(lambda x: jax.vjp(attend, x))
