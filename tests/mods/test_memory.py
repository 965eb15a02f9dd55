"""Temporaries, as XLA counts them for a program that is compiled and never run."""

import jax
import jax.numpy as jnp
import pytest

import jax_fa4
from tests.mods.helpers import temporary_bytes
from tests.places import keywords

# The simulator's calls have the operands, scratch arrays and plans that a GPU's have.
PLACES = pytest.mark.parametrize(
    "place",
    [
        "xla",
        pytest.param("sm90", marks=pytest.mark.sweep),
        pytest.param("gpu", marks=pytest.mark.gpu),
    ],
)


def array(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def step_bytes(place, x, learned=None, fixed=None, **options):
    """For the gradients of q, k, v and the `learned` keywords."""

    def loss(qkv, learned, fixed):
        return jax_fa4.attention(*qkv, **learned, **fixed, **options, **keywords(place)).sum()

    return temporary_bytes(jax.grad(loss, (0, 1)), [x] * 3, learned or {}, fixed or {})


@PLACES
def test_dropout_is_linear_at_16k_tokens(place):
    key = {"dropout_key": jax.random.key(0)}
    half, whole = (
        step_bytes(place, array(1, tokens, 8, 64), fixed=key, dropout_rate=0.1)
        for tokens in (2**13, 2**14)
    )
    assert whole < 2.1 * half
    assert whole < 8 * 2**14 * 2**14 / 8  # a bit for each weight


@PLACES
@pytest.mark.parametrize("shape", [(1, 1, 8192, 8192), (2, 4, 4096, 4096)], ids=["shared", "own"])
def test_a_dense_mask_takes_at_most_its_size_again(place, shape):
    x, mask = array(2, shape[-1], 4, 64), array(*shape, dtype=bool)
    assert step_bytes(place, x, fixed={"mask": mask}) - step_bytes(place, x) <= mask.size


@PLACES
def test_a_bias_is_not_expanded_over_a_batch_or_a_vmap(place):
    """As in AlphaFold, many rows share a bias, and each has a mask of its keys."""
    x, bias = array(8, 16, 1024, 2, 8), array(1, 2, 1024, 1024, dtype=jnp.float32)
    masks = array(8, 16, 1, 1, 1024, dtype=bool)

    def loss(x, bias, masks):
        def attend(x, mask):
            return jax_fa4.attention(x, x, x, bias=bias, mask=mask, **keywords(place))

        return jax.vmap(attend)(x, masks).sum()

    with_bias, without = (
        temporary_bytes(jax.grad(loss, (0, 1)), x, b, masks) for b in (bias, None)
    )
    assert with_bias - without < 4 * 4 * bias.size  # half of what the smaller axis would take
