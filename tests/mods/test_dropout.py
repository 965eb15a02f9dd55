"""Dropout's statistics, and what decides which weights are kept.

Each bound on a mean of n independent draws is 5 standard deviations.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fa4
from tests.mods.helpers import normal

SHAPE = (4, 4, 512, 512)


def kept(seed=0, rate=0.5, shape=SHAPE):
    return np.asarray(jax_fa4.dropout_mask(jax.random.key(seed), rate, shape))


def assert_fair(bits):
    assert abs(bits.mean() - 0.5) < 5 * 0.5 / np.sqrt(bits.size)


@pytest.mark.parametrize("rate", [0.0, 0.003, 0.1, 0.37, 0.5, 0.9, 0.999])
def test_the_share_dropped_is_the_rate(rate):
    mask = kept(rate=rate)
    assert (mask.dtype, mask.shape) == (bool, SHAPE)
    assert abs(1 - mask.mean() - rate) <= (0.002 if rate else 0)


@pytest.mark.parametrize("axis", range(4))
def test_every_slice_gets_its_share(axis):
    mask = np.moveaxis(kept(rate=0.1), axis, 0).reshape(SHAPE[axis], -1)
    deviations = (mask.mean(1) - mask.mean()) / np.sqrt(0.09 / mask.shape[1])
    assert np.abs(deviations).max() < 5


@pytest.mark.parametrize(
    ("axis", "lag"), [(0, 1), (1, 1), (2, 1), (2, 128), (3, 1), (3, 2), (3, 32)]
)
def test_neighbours_are_independent(axis, lag):
    mask = np.moveaxis(kept(), axis, 0)
    assert_fair(mask[lag:] ^ mask[:-lag])


def test_no_symmetry_links_weights():
    """A hash of `q ^ k` would mirror itself, and a sum of two hashes fix a rectangle's corners."""
    mask = kept()
    rows, columns = np.triu_indices(512, 1)
    assert_fair(mask[..., rows, columns] ^ mask[..., columns, rows])
    assert_fair(mask[..., 1:, 1:] ^ mask[..., :-1, :-1])
    pairs = mask[..., ::2] ^ mask[..., 1::2]
    assert_fair(pairs[:, :, ::2] ^ pairs[:, :, 1::2])
    assert_fair(mask[0, 1] ^ mask[1, 0])


def test_no_two_rows_or_columns_are_alike():
    signs = np.where(kept(shape=(1, 1, 2048, 2048))[0, 0], np.float32(1), np.float32(-1))
    for vectors in (signs, signs.T):
        # Among two million pairs, the largest is about 5 standard deviations.
        assert np.abs(np.triu(vectors @ vectors.T, 1)).max() < 6.5 * np.sqrt(2048)


def test_other_keys_give_independent_masks():
    assert_fair(kept(0) ^ kept(1))


def test_a_weight_depends_on_its_indices_and_not_on_the_shape():
    np.testing.assert_array_equal(kept(shape=(3, 2, 77, 131)), kept()[:3, :2, :77, :131])


def test_a_key_may_be_traced_or_raw():
    draw = jax.jit(lambda key: jax_fa4.dropout_mask(key, 0.5, (1, 1, 64, 64)))
    for key in (jax.random.key(3), jax.random.PRNGKey(3)):
        np.testing.assert_array_equal(draw(key), kept(3, shape=(1, 1, 64, 64)))


@pytest.mark.parametrize("rate", [0.1, 0.99])
def test_kept_weights_are_divided_by_the_true_share_and_lse_ignores_them(rate):
    """With equal scores and V = I, `out` holds the weights themselves."""
    zeros, identity = np.zeros((64, 1, 64), np.float32), np.eye(64, dtype=np.float32)[:, None]
    dropout = {"dropout_rate": rate, "dropout_key": jax.random.key(0)}
    out, lse = jax_fa4.attention(zeros, zeros, identity, **dropout, return_lse=True)
    weights, mask = np.asarray(out)[:, 0], kept(rate=rate)
    np.testing.assert_array_equal(weights != 0, mask[0, 0, :64, :64])
    np.testing.assert_allclose(lse, np.log(64), rtol=1e-6)
    error = np.abs(1 / (64 * weights[weights != 0]) - mask.mean())
    assert error.max() < 5 * np.sqrt(rate * (1 - rate) / mask.size)


def test_a_rate_of_zero_changes_no_bit():
    x = jnp.asarray(normal(0, 40, 2, 8))
    out = jax_fa4.attention(x, x, x, dropout_rate=0.0, dropout_key=jax.random.key(0))
    np.testing.assert_array_equal(out, jax_fa4.attention(x, x, x))
